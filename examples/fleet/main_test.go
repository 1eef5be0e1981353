package main

import (
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
)

func TestLoadSettles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		story(t, &out)
		assert.Regexp(t, `(?s)c4 is added.*a2 25 .*a3 25 .*b1  0 \n.*b2 25 .*b3 25 .*c1 1[23] .*c2 1[23] .*c3 1[23] .*c4 12 .*All \d+ acknowledged`, out.String())
	})
}
