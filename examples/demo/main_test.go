package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestDemoTellsItsStory(t *testing.T) {
	var out strings.Builder
	demo(t, &out)
	assert.Regexp(t, `(?s)add b .*promote b .*unhealthy c .*promote d .*remove b +it is stale.*`+
		`hold remove e +\[min-quorum\] 2 voters would remain`, out.String())
	assert.Contains(t, out.String(), "remove c")
}
