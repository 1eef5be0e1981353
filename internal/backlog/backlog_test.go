package backlog_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/backlog"
	"github.com/autopilot/autopilot/testing/cluster"
)

const ms = time.Millisecond

func TestLevels(t *testing.T) {
	const stuck = time.Hour
	for name, tc := range map[string]struct {
		perEntry, every time.Duration
		atOnce          int
		want            backlog.Level
	}{
		"quick, with few writes":           {0, 500 * ms, 1, backlog.None},
		"nearly always at work":            {9 * ms, 10 * ms, 1, backlog.None},
		"bursts that it clears in time":    {ms, 400 * ms, 300, backlog.None},
		"slower than two writes a second":  {600 * ms, 500 * ms, 1, backlog.Moving},
		"slower than 250 writes a second":  {5 * ms, 4 * ms, 1, backlog.Moving},
		"slower than batches that come in": {3 * ms, 25 * ms, 10, backlog.Moving},
		"stuck":                            {stuck, 490 * ms, 1, backlog.Stuck}, // a write at the instant of a look blurs it
		"stuck, with raft's queue full":    {stuck, 10 * ms, 1, backlog.Stuck},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a"), Unmanaged: []raft.ServerID{"a"}})
				r := c.Leader().Raft
				c.SlowFSM(tc.perEntry)
				g, seen := backlog.NewGauge(r), map[backlog.Level]int{}
				for end := time.Now().Add(12 * time.Second); time.Now().Before(end); time.Sleep(tc.every) {
					for range tc.atOnce {
						r.Apply(nil, time.Microsecond)
					}
					if level := g.Level(t.Context()); time.Until(end) < 3*time.Second || tc.want == backlog.None {
						seen[level]++
					}
				}
				if tc.want == backlog.Moving {
					delete(seen, backlog.Stuck) // it may finish nothing between two looks
				}
				assert.Len(t, seen, 1, seen)
				assert.Contains(t, seen, tc.want)

				c.MendFSM()
				time.Sleep(3 * backlog.Limit)
				assert.Equal(t, backlog.None, g.Level(t.Context()))
				time.Sleep(backlog.Limit)
			})
		})
	}
}

type counted struct {
	*raft.Raft
	looks int
}

func (c *counted) Stats() map[string]string {
	c.looks++
	return c.Raft.Stats()
}

func TestIdleFSMIsLookedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{Unmanaged: []raft.ServerID{"a", "b", "c"}})
		time.Sleep(time.Second)
		r := &counted{Raft: c.Leader().Raft}
		g := backlog.NewGauge(r)
		for range 100 {
			assert.Equal(t, backlog.None, g.Level(t.Context()))
			time.Sleep(time.Second)
		}
		synctest.Wait()
		assert.Equal(t, 1, r.looks)
	})
}
