package fleet_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement/fleet"
)

func TestQuietShardsAreAskedLessOftenAndStillInTime(t *testing.T) {
	virtual(t, fleet.Options{QuietInterval: 10 * time.Second}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(3, threeZones)
		r.settle()
		time.Sleep(20 * time.Second)
		var last sync.Map
		r.beforeStates(func(_ context.Context, shard string) error {
			if before, known := last.Swap(shard, time.Now()); known {
				assert.InDelta(t, 7, time.Since(before.(time.Time)).Seconds(), 3)
			}
			return nil
		})
		time.Sleep(20 * time.Second)
		r.beforeStates(nil)

		began := time.Now()
		r.Crash("a1", "s0")
		r.wait(func(p fleet.Progress) bool { return !p.Settled() })
		assert.LessOrEqual(t, time.Since(began), 11*time.Second)
	})
}

func TestNoWriteFollowsFromAnOldState(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		r.Control.Kill(r.Control.Leader().ID) // the next finds the group at rest, and leaves it alone for long
		r.settle()
		r.distortStates(func(s *autopilot.State) { s.Config.Paused = true })
		writes, began := r.since(), time.Now()
		r.SetHost(host("a2"))
		r.SetHost(draining("a1"))
		r.wait(held(fleet.RuleAutopilot))
		assert.Less(t, time.Since(began), 4*time.Second, "it is asked as soon as it is to move")
		assert.Empty(t, writes())
	})
}

func TestCallsToStateThatHangAreBoundedAndHoldUpNoRepair(t *testing.T) {
	virtual(t, fleet.Options{MaxStateCalls: 2, CallTimeout: 4 * time.Second}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(6, threeZones)
		r.settle()
		var inFlight, hanging atomic.Int32
		r.beforeStates(func(ctx context.Context, shard string) error {
			assert.LessOrEqual(t, inFlight.Add(1), int32(2))
			defer inFlight.Add(-1)
			if shard == "s0" {
				return nil
			}
			hanging.Add(1)
			defer hanging.Add(-1)
			<-ctx.Done()
			return ctx.Err()
		})
		r.wait(func(p fleet.Progress) bool { return len(p.Holds) == 5 })
		time.Sleep(4 * time.Second)
		r.throughout(func() { assert.LessOrEqual(t, hanging.Load(), int32(1)) })
		r.SetHost(host("a2"))
		r.SetHost(draining("a1"))
		r.until("move", func() bool { return r.groups("s0")["a1"] == "" })
		assert.Equal(t, 1, r.load()["a2"])
	})
}
