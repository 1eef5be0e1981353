package backlog_test

import (
	"fmt"
	"sync/atomic"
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

func TestProgressPassesAnEntryOnlyIfTheFSMWorks(t *testing.T) {
	for name, tc := range map[string]struct {
		perEntry time.Duration
		passes   bool
	}{
		"quick":                                  {0, true},
		"slow, with a queue that is never empty": {300 * ms, true},
		"stuck":                                  {time.Hour, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a"), Unmanaged: []raft.ServerID{"a"}})
				r := c.Leader().Raft
				c.SlowFSM(tc.perEntry)
				g, proof := backlog.NewGauge(r), r.LastIndex()+10
				for range 20 {
					r.Apply(nil, 0)
					time.Sleep(100 * ms)
					g.Progress()
					time.Sleep(100 * ms)
					g.Progress()
				}
				assert.Equal(t, tc.passes, g.Progress() >= proof)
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

// A posed raft shows the queue that a test gives it.
type posed struct{ index, batches atomic.Uint64 }

func (p *posed) AppliedIndex() uint64 { return p.index.Load() }
func (p *posed) CommitIndex() uint64  { return p.index.Load() }
func (p *posed) Stats() map[string]string {
	return map[string]string{"fsm_pending": fmt.Sprint(p.batches.Load())}
}

func TestBacklogEndsWithAnEmptyQueueOrAtTheSecondLook(t *testing.T) {
	type look struct {
		arrived, batches uint64
		want             backlog.Level
	}
	for name, looks := range map[string][]look{
		"it finishes one entry and falls further behind": {{0, 1, backlog.Stuck}, {1, 1, backlog.Moving}, {1, 2, backlog.Stuck}, {1, 2, backlog.Moving}},
		"it keeps up, and is never idle":                 {{0, 1, backlog.Stuck}, {9, 1, backlog.Moving}, {9, 1, backlog.None}, {9, 2, backlog.None}},
		"it keeps up, with a queue that varies":          {{0, 1, backlog.Stuck}, {9, 1, backlog.Moving}, {9, 2, backlog.Moving}, {9, 1, backlog.None}},
		"it catches up":                                  {{0, 1, backlog.Stuck}, {1, 0, backlog.None}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := new(posed)
				r.index.Store(2)
				r.batches.Store(1)
				g := backlog.NewGauge(r)
				g.Level(t.Context())
				time.Sleep(ms)
				for i, l := range looks {
					r.index.Add(l.arrived)
					r.batches.Store(l.batches)
					time.Sleep(backlog.Limit)
					assert.Equal(t, l.want, g.Level(t.Context()), "look %d", i+1)
				}
			})
		})
	}
}
