package fleet_test

import (
	"fmt"
	"maps"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement"
	"github.com/autopilot/autopilot/placement/fleet"
)

func TestSettledFleetIsEvenAndWritesNothing(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 a2 b1 b2 c1 c2", func(t *testing.T, r *rig) {
		r.add(6, threeZones)
		r.settle()
		time.Sleep(5 * time.Second) // a server leads only once it is stable
		r.settle()
		for _, l := range r.Loads() {
			assert.Len(t, l.Replicas, 3, l.Host)
			assert.Equal(t, 1, l.Leaders, l.Host)
		}
		state, err := r.Backend(r.Control.Leader()).State(t.Context(), "s0")
		require.NoError(t, err)
		assert.Equal(t, 3, state.Config.MinQuorum)

		writes, index := r.since(), r.Control.Leader().Raft.LastIndex()
		time.Sleep(15 * time.Second)
		assert.Equal(t, index, r.Control.Leader().Raft.LastIndex())
		r.Control.Kill(r.Control.Leader().ID)
		r.settle()
		assert.Empty(t, writes())
	})
}

func TestLimitsOnMoves(t *testing.T) {
	options := fleet.Options{MaxMoves: 3, MaxMovesPerHost: 2, MaxMovesPerShard: 1}
	virtual(t, options, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(4, threeZones)
		r.settle()
		r.keepQuorums()
		type peaks struct{ total, host, shard int }
		var most peaks
		r.throughout(func() {
			total, toHost := 0, map[string]int{}
			r.mu.Lock()
			defer r.mu.Unlock()
			for _, shard := range r.shards {
				n := 0
				for _, replica := range r.Roster(shard).Replicas {
					if replica.Phase == fleet.PhaseCreating || replica.Phase == fleet.PhaseJoining {
						toHost[replica.Host]++
						n, total = n+1, total+1
						most = peaks{max(most.total, total), max(most.host, toHost[replica.Host]), max(most.shard, n)}
					}
				}
			}
		})
		for _, id := range []string{"a", "b"} {
			r.SetHost(host(id + "2"))
			r.SetHost(draining(id + "1"))
		}
		r.wait(func(s fleet.Progress) bool { return len(s.Waiting) > 0 })
		r.settle()
		assert.Equal(t, map[string]int{"a1": 0, "a2": 4, "b1": 0, "b2": 4, "c1": 4}, r.load())
		r.mu.Lock()
		defer r.mu.Unlock()
		assert.Equal(t, peaks{3, 2, 1}, most)
	})
}

func TestHostThatIsBackInTimeKeepsItsReplicas(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 20 * time.Second}, "a1 a2 b1 c1", func(t *testing.T, r *rig) {
		r.add(2, threeZones)
		r.settle()
		writes := r.since("roster", "create", "delete")
		for range 2 { // the wait begins anew
			r.SetHost(down("a1"))
			time.Sleep(12 * time.Second)
			s := r.wait(held(fleet.RuleHostDown))
			assert.Equal(t, `host "a1" is down; its replica is replaced unless it is back within DownWait`, s.Holds[0].Reason)
			r.SetHost(host("a1"))
			r.settle()
		}
		assert.Empty(t, writes())

		r.Power("a1", false)
		s := r.wait(held(fleet.RuleUnhealthy))
		assert.Regexp(t, `^replica "a1-r1" is not healthy: it has not replied.*; once that has lasted for DownWait, it is replaced if another host can take it$`, s.Holds[0].Reason)
	})
}

func TestChangesOfTags(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 b1 c1 d1 e1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		r.keepQuorums()
		change := func(tags map[string]string) (groups map[string]int) {
			r.SetShard("s0", tags)
			r.settle()
			groups = map[string]int{}
			for group := range maps.Values(r.groups("s0")) {
				groups[group]++
			}
			state, err := r.Backend(r.Control.Leader()).State(t.Context(), "s0")
			require.NoError(t, err)
			assert.Equal(t, groups["member"], state.Config.MinQuorum)
			return groups
		}
		assert.Equal(t, map[string]int{"member": 3, "read": 2}, change(with(threeZones, "placement:replica:read", "2")))

		copies := r.since("create", "delete")
		assert.Equal(t, map[string]int{"member": 5}, change(with(threeZones, "placement:member", "5")))
		assert.Equal(t, map[string]int{"member": 3, "cover": 2}, change(with(threeZones, "placement:cover", "zone")))
		assert.Empty(t, copies(), "a replica changes its group where it is")

		writes := r.since()
		r.SetShard("s0", with(threeZones, "placement:member", "one"))
		s := r.wait(func(s fleet.Progress) bool { return len(s.Unplaced) > 0 })
		assert.Contains(t, s.Unplaced[0].Reason, `shard "s0": tag "placement:member=one"`)
		assert.Empty(t, writes())

		assert.Equal(t, map[string]int{"member": 1}, change(map[string]string{"placement:member": "1;zone=e"}))
		assert.Equal(t, map[string]int{"member": 1}, change(map[string]string{"placement:member": "1;zone=a"}))
		assert.Equal(t, map[string]string{"a1": "member"}, r.groups("s0"))
	})
}

func TestNewShardWaitsForAllItsMembers(t *testing.T) {
	virtual(t, fleet.Options{}, "", func(t *testing.T, r *rig) {
		writes := r.since()
		r.add(1, with(threeZones, "placement:replica:read", "1"))
		assert.Equal(t, "cannot use the list of hosts: it is empty", r.wait(func(fleet.Progress) bool { return true }).Problem)

		r.SetHost(host("a1"))
		r.SetHost(host("a2"))
		r.SetHost(host("b1"))
		s := r.wait(held(fleet.RuleBootstrap))
		assert.Equal(t, "only 2 of its 3 members can be placed; add hosts, or change its tags", s.Holds[0].Reason)
		assert.Equal(t, placement.CauseImpossible, s.Unplaced[0].Cause)
		assert.Empty(t, writes())

		r.SetHost(host("c1"))
		r.settle()
		assert.Len(t, r.groups("s0"), 4)
	})
}

func TestOnlyTheLeaderKnowsTheProgress(t *testing.T) {
	virtual(t, fleet.Options{}, "a1", func(t *testing.T, r *rig) {
		r.wait(fleet.Progress.Settled)
		leader := r.Control.Leader()
		_, err := r.controllers[r.Control.Followers()[0]].Progress()
		assert.Equal(t, autopilot.NotLeaderError{Leader: leader.ID, Address: leader.Address}, err)
		assert.EqualError(t, r.controllers[leader.ID].Run(t.Context()), "fleet: Run is already running")

		idle, err := fleet.New(leader.Raft, r.Backend(leader), fleet.Options{})
		require.NoError(t, err)
		_, err = idle.Progress()
		assert.ErrorIs(t, err, autopilot.ErrNotRunning)
		r.Control.Kill(leader.ID)
		assert.ErrorIs(t, idle.Run(t.Context()), raft.ErrRaftShutdown)

		_, err = fleet.New(leader.Raft, r.Backend(leader), fleet.Options{DownWait: -time.Second})
		assert.EqualError(t, err, "fleet: DownWait must not be negative, as -1s is")
		_, err = fleet.New(leader.Raft, nil, fleet.Options{})
		assert.Error(t, err)
	})
}

func ExampleGate() {
	var gate fleet.Gate // one on each host
	fmt.Println(gate.Admit(fleet.Fence{Shard: "orders", Term: 4, Revision: 12}))
	fmt.Println(gate.Admit(fleet.Fence{Shard: "users", Term: 4, Revision: 2}))
	fmt.Println(gate.Admit(fleet.Fence{Shard: "orders", Term: 4, Revision: 9}))
	fmt.Println(gate.Admit(fleet.Fence{Shard: "users", Term: 3, Revision: 2}))
	// Output:
	// <nil>
	// <nil>
	// fenced off: revision 12 of the roster has followed 9
	// fenced off: the controller of term 4 has followed that of term 3
}
