package main

import (
	"fmt"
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

// idle counts what a contender does in a minute in which nothing happens.
func idle(t *testing.T, start contender) (fetches, notifications int64) {
	synctest.Test(t, func(t *testing.T) {
		_, m := manage(t, start, "a", "b", "c", "d", "e")
		time.Sleep(15*time.Second + time.Millisecond)
		f, n := m.chatter()
		time.Sleep(time.Minute)
		fetches, notifications = m.chatter()
		fetches, notifications = fetches-f, notifications-n
	})
	return fetches, notifications
}

// TestIdleMinute also gives the table its row, as only a test can have virtual time.
func TestIdleMinute(t *testing.T) {
	var counts [len(contenders)]string
	for i, start := range contenders {
		fetches, notifications := idle(t, start)
		counts[i] = fmt.Sprintf("%d, %d", fetches, notifications)
		t.Log("idle:", counts[i])
	}
	assert.Equal(t, "150, 30", counts[0])
	assert.Equal(t, "0, 0", counts[2])
}
