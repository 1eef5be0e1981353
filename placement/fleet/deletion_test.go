package fleet_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/placement/fleet"
)

func (r *rig) mark(shard string) {
	r.marked.Store(shard, true)
	r.SetShard(shard, with(threeZones, "placement:delete", shard))
}

func TestOnlyItsOwnMarkDeletesAShard(t *testing.T) {
	virtual(t, fleet.Options{MaxMoves: 1}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(4, threeZones)
		r.settle()
		var deleting atomic.Int32
		r.inject(func(_ context.Context, w write, deliver func() error) error {
			if w.kind == "delete" {
				assert.EqualValues(t, 1, deleting.Add(1))
				defer deleting.Add(-1)
				time.Sleep(time.Second)
			}
			return deliver()
		})
		creations := r.since("create", "bootstrap")
		for _, shard := range []string{"s0", "s1", "never begun"} {
			r.mark(shard)
		}
		r.SetShard("s2", with(threeZones, "placement:delete", "s1"))
		r.UnlistShard("s3")
		p := r.wait(func(p fleet.Progress) bool { return len(p.Moving)+len(p.Waiting)+len(p.Holds) == 0 })
		assert.Equal(t, `shard "s2": tag "placement:delete=s1": to delete the shard, the value must be its ID`, p.Unplaced[0].Reason)
		for shard, deleted := range map[string]bool{"s0": true, "s1": true, "never begun": true, "s2": false, "unknown": false} {
			assert.Equal(t, deleted, r.Roster(shard).Deleted(), shard)
		}
		for _, l := range r.Loads() {
			assert.Len(t, l.Replicas, 2)
			assert.Contains(t, l.Replicas, "s2")
			assert.Contains(t, l.Replicas, "s3")
		}
		assert.Empty(t, creations())
	})
}

func TestDeletionNeedsNoLeaderOutlivesItsControllerAndIsFinal(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 5 * time.Second}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		stuck := r.holdBackCreations()
		r.SetHost(host("a2"))
		r.SetHost(draining("a1"))
		r.wait(held(fleet.RuleRetry))
		r.SetHost(down("b1"))
		r.SetHost(down("c1"))
		r.wait(held(fleet.RuleNoQuorum))

		r.mark("s0")
		p := r.wait(func(p fleet.Progress) bool { return held(fleet.RuleHostDown)(p) && len(p.Moving) == 0 })
		assert.Equal(t, []fleet.Hold{{Shard: "s0", Rule: fleet.RuleHostDown, Reason: `host "b1" is down, with a replica to delete; bring it back, or take it off the list`}}, p.Holds)
		assert.False(t, r.Roster("s0").Deleted())
		assert.ErrorIs(t, (<-stuck)(), fleet.ErrFenced)

		creations := r.since("create", "bootstrap")
		r.SetShard("s0", threeZones)
		r.Control.Kill(r.Control.Leader().ID)
		r.SetHost(host("b1"))
		r.Unlist("c1")
		r.SetHost(host("c2"))
		r.until("deletion", func() bool { return r.Roster("s0").Deleted() })
		assert.Contains(t, r.wait(held(fleet.RuleDeleted)).Holds[0].Reason, "cannot be undone")
		assert.Equal(t, map[string]int{"a1": 0, "a2": 0, "b1": 0, "c1": 1, "c2": 0}, r.load())
		assert.Empty(t, creations())
	})
}
