package main

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// In virtual time the trials show what each library's design allows, whatever the machine is doing.
func TestTrialsInVirtualTime(t *testing.T) {
	for _, latency := range latencies {
		var took [len(contenders)]time.Duration
		for i, start := range contenders {
			synctest.Test(t, func(t *testing.T) {
				c, m := manage(t, start, "a", "b", "c", "d")
				time.Sleep(2500 * time.Millisecond)
				took[i] = latency.measure(c, m)
			})
		}
		assert.LessOrEqual(t, took[2], latency.target, latency.name)
		assert.Greater(t, took[0], took[1], "the peer's intervals matter")
	}
}
