package fleet_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement"
	"github.com/autopilot/autopilot/placement/fleet"
)

// compute is a host without a zone.
func compute(id string, down bool) placement.Host {
	return placement.Host{ID: id, Tags: map[string]string{"compute": ""}, Down: down}
}

var covering = map[string]string{"placement:member": "3;zone", "placement:cover": "compute"}

func (r *rig) votes(host string) func() bool {
	return func() bool {
		state, _ := r.Backend(r.Control.Leader()).State(context.Background(), "s0")
		for _, replica := range r.Roster("s0").Replicas {
			if srv, _ := state.Server(replica.ID); replica.Host == host && srv.Suffrage == autopilot.Voter {
				return true
			}
		}
		return false
	}
}

func TestHostWithANewDiskReturnsAtItsOldAddress(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 5 * time.Second}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		r.keepQuorums()
		r.SetHost(down("a1"))
		time.Sleep(5 * time.Second)
		p := r.wait(held(fleet.RuleHostDown))
		assert.Equal(t, `host "a1" is down, and its replica cannot be replaced; bring it back, or add a host`, p.Holds[0].Reason)

		r.Unlist("a1")
		r.SetHost(host("a1.2"))
		r.wait(fleet.Progress.Settled)
		assert.Equal(t, map[string]string{"a1.2": "member", "b1": "member", "c1": "member"}, r.groups("s0"))
		assert.True(t, r.votes("a1.2")())
	})
}

func TestRebootsOfOtherHostsDoNotHoldUpARepair(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 20 * time.Second}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.SetHost(compute("x1", false))
		r.SetHost(compute("x2", false))
		r.add(1, covering)
		r.settle()
		r.SetHost(host("a2"))
		r.SetHost(down("a1"))
		deletions := r.since("delete")
		for i := range 4 {
			r.SetHost(compute(fmt.Sprint("x", 1+i%2), true))
			r.SetHost(compute(fmt.Sprint("x", 2-i%2), false))
			time.Sleep(10 * time.Second)
		}
		assert.True(t, r.votes("a2")())
		assert.Empty(t, deletions())
	})
}

func TestCreationsThatKeepFailingDoNotHoldUpARepair(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 5 * time.Second, MaxMoves: 2}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(2, covering)
		r.settle()
		r.inject(func(_ context.Context, w write, deliver func() error) error {
			if w.host == "x1" {
				return errInjected
			}
			return deliver()
		})
		r.SetHost(compute("x1", false))
		r.wait(held(fleet.RuleRetry))
		r.SetHost(host("a2"))
		r.SetHost(down("a1"))
		r.until("repair", r.votes("a2"))
		assert.Zero(t, r.load()["x1"])
	})
}

func TestNonVoterTakesOverWhileAnotherWaitsForRoom(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 5 * time.Second, MaxMovesPerHost: 1}, "a1 b1 c1", func(t *testing.T, r *rig) {
		everywhere := map[string]string{"placement:member": "3;zone", "placement:cover": ""}
		r.add(2, threeZones)
		r.settle()
		r.inject(func(_ context.Context, w write, deliver func() error) error {
			if w.host == "x1" {
				return errInjected
			}
			return deliver()
		})
		r.SetHost(compute("x1", false))
		r.SetShard("s1", everywhere) // which takes the room on x1
		r.until("creation", r.someReplicaIs(fleet.PhaseCreating))
		r.SetShard("s0", everywhere)
		r.SetHost(host("a2"))
		r.wait(func(p fleet.Progress) bool {
			return slices.Equal(p.Waiting, []string{"s0"}) && r.groups("s0")["a2"] != ""
		})

		victim := "a1"
		if r.groups("s0")["a1"] != "member" {
			victim = "b1"
		}
		r.SetHost(down(victim))
		r.until("repair", func() bool { return r.groups("s0")["a2"] == "member" && r.votes("a2")() && !r.votes(victim)() })
		assert.Zero(t, r.load()["x1"])
	})
}

func TestCountRisesDuringADrain(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 b1 c1", func(t *testing.T, r *rig) {
		five, read := map[string]string{"placement:member": "5;zone"}, "placement:replica:read"
		r.SetHost(compute("x1", false))
		r.add(1, map[string]string{"placement:member": "3;zone", read: "1;compute"})
		r.settle()
		r.SetHost(host("a2"))
		r.SetHost(draining("a1"))
		r.until("move", r.someReplicaIs(fleet.PhaseJoining))
		r.SetShard("s0", with(five, read, "1;compute"))
		r.wait(func(p fleet.Progress) bool { return len(p.Unplaced) > 0 })
		r.SetShard("s0", five) // the drain waits for more members, which must not wait for the drain
		r.SetHost(host("d1"))
		r.SetHost(host("e1"))
		r.settle()
		assert.Equal(t, map[string]int{"a1": 0, "a2": 1, "b1": 1, "c1": 1, "d1": 1, "e1": 1, "x1": 0}, r.load())
	})
}

func TestSlowStatesOfABusyGroupStillEndARemoval(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		r.distortStates(func(s *autopilot.State) {
			time.Sleep(1500 * time.Millisecond)
			for i := range s.Servers {
				if srv := &s.Servers[i]; srv.ID != s.Leader && srv.LastIndex > 0 {
					srv.LastIndex--
				}
			}
		})
		r.SetHost(host("a2"))
		r.SetHost(draining("a1"))
		r.until("deletion", func() bool { return r.load()["a1"] == 0 })
		assert.True(t, r.votes("a2")())
	})
}

func TestBootstrapsThatHangStayWithinTheLimits(t *testing.T) {
	virtual(t, fleet.Options{MaxMoves: 1, MaxMovesPerHost: 1}, "a1 b1 c1", func(t *testing.T, r *rig) {
		var hanging atomic.Int32
		r.inject(func(ctx context.Context, w write, deliver func() error) error {
			if w.kind != "bootstrap" || w.host == "c1" {
				return deliver()
			}
			assert.EqualValues(t, 1, hanging.Add(1))
			defer hanging.Add(-1)
			<-ctx.Done()
			return ctx.Err()
		})
		r.add(3, threeZones)
		time.Sleep(time.Minute)
		p := r.wait(held(fleet.RuleBootstrap))
		assert.Contains(t, p.Holds[0].Reason, "its first members have elected no leader")
		assert.Equal(t, []string{"s1", "s2"}, p.Waiting)

		r.inject(nil)
		r.settle()
	})
}
