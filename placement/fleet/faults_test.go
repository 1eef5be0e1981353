package fleet_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement/fleet"
)

var seeds = flag.Uint64("seeds", 1, "how many schedules of faults to try")

// A usurper is the raft of a Controller that never learns that its term has ended.
type usurper struct {
	autopilot.Raft
	term uint64
}

type done struct{}

func (done) Error() error                         { return nil }
func (usurper) State() raft.RaftState             { return raft.Leader }
func (u usurper) CurrentTerm() uint64             { return u.term }
func (usurper) Barrier(time.Duration) raft.Future { return done{} }
func (usurper) VerifyLeader() raft.Future         { return done{} }

// forwarding is the Backend of a follower that passes its writes on to the leader.
type forwarding struct {
	fleet.Backend
	rig *rig
}

func (f forwarding) SetRoster(ctx context.Context, fence fleet.Fence, r fleet.Roster) error {
	for _, n := range f.rig.Control.Nodes() {
		if n.Up() && n.Raft.State() == raft.Leader {
			err := f.rig.Backend(n).SetRoster(ctx, fence, r)
			assert.True(f.rig.t, err != nil || n.Raft.CurrentTerm() == fence.Term, "an old term has set a roster")
			return err
		}
	}
	return raft.ErrNotLeader
}

// unreliable loses some writes, loses the answers to others, and delivers some long after they failed.
func (r *rig) unreliable(seed uint64) {
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(seed, 0))
	r.inject(func(_ context.Context, w write, deliver func() error) error {
		mu.Lock()
		luck, delay := random.IntN(12), time.Duration(random.IntN(30))*time.Second
		mu.Unlock()
		switch {
		case luck > 2 || w.kind == "leader":
			return deliver()
		case luck == 1:
			_ = deliver()
		case luck == 2:
			r.late.Go(func() {
				time.Sleep(delay)
				_ = deliver()
			})
		}
		return errInjected
	})
}

func (r *rig) someReplicaIs(phase fleet.Phase) func() bool {
	return func() bool {
		return slices.ContainsFunc(r.shards, func(shard string) bool {
			return slices.ContainsFunc(r.Roster(shard).Replicas, func(r fleet.Replica) bool { return r.Phase == phase })
		})
	}
}

func TestHostIsLostAndControllersDieAndLinger(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			options := fleet.Options{DownWait: 5 * time.Second, MaxMoves: 3}
			virtual(t, options, "a1 a2 b1 b2 c1 c2", func(t *testing.T, r *rig) {
				r.add(8, threeZones)
				r.settle()
				r.keepQuorums()
				r.unreliable(seed)

				// The first controller goes on for good, with all that it needs to do harm.
				first := r.Control.Leader()
				oldTerm, writes := first.Raft.CurrentTerm(), r.since()
				r.RunController(usurper{first.Raft, oldTerm}, wire{forwarding{r.Backend(first), r}, r}, options)
				r.SetHost(down("a1"))
				r.SetHost(draining("b1"))
				r.until("move", r.someReplicaIs(fleet.PhaseJoining))
				r.until("transfer", func() bool { return r.Control.Leader() != first || first.Autopilot.Transfer(t.Context(), "") == nil })
				replaced := time.Now()

				// The second is killed with a removal half done.
				r.until("removal", r.someReplicaIs(fleet.PhaseRemoving))
				second := r.Control.Leader().ID
				r.Control.Restart(second)
				r.runController(second)

				r.wait(func(s fleet.Progress) bool {
					return len(s.Moving)+len(s.Waiting) == 0 && r.load()["a2"] == 8 && r.load()["b1"] == 0
				})
				assert.Equal(t, 4, r.load()["a1"], "its disk is out of reach")
				r.SetHost(draining("a1"))
				r.wait(fleet.Progress.Settled)
				r.inject(nil)
				r.late.Wait()
				r.settle()
				assert.Equal(t, map[string]int{"a1": 0, "a2": 8, "b1": 0, "b2": 8, "c1": 4, "c2": 4}, r.load())
				assert.True(t, slices.ContainsFunc(writes(), func(w write) bool { return w.Term == oldTerm && w.at.After(replaced) }), "the old controller did try")
				assert.False(t, slices.ContainsFunc(writes(), func(w write) bool { return w.kind == "bootstrap" }))
			})
		})
	}
}

// holdBackCreations has each creation fail, and returns the means to deliver it late.
func (r *rig) holdBackCreations() <-chan func() error {
	stuck := make(chan func() error, 100)
	r.inject(func(_ context.Context, w write, deliver func() error) error {
		if w.kind != "create" {
			return deliver()
		}
		stuck <- deliver
		return errInjected
	})
	return stuck
}

func TestCreationThatArrivesAfterTheDeletionLeavesNothing(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		r.keepQuorums()
		stuck := r.holdBackCreations()
		r.SetHost(host("a2"))
		r.SetHost(draining("a1"))
		r.wait(held(fleet.RuleRetry))

		// The drain is called off. The replica on a1 has not gone, and serves again.
		before := r.Roster("s0").Replicas[0]
		r.SetHost(host("a1"))
		r.SetHost(draining("a2"))
		r.settle()
		assert.ErrorIs(t, (<-stuck)(), fleet.ErrFenced)
		assert.Equal(t, map[string]int{"a1": 1, "a2": 0, "b1": 1, "c1": 1}, r.load())
		assert.Equal(t, before.ID, r.Roster("s0").Replicas[0].ID)
	})
}

func TestFailingWriteBacksOffAndHoldsUpNoOtherShard(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(3, threeZones)
		r.settle()
		r.inject(func(ctx context.Context, w write, deliver func() error) error {
			switch {
			case w.kind == "create" && w.Shard == "s0":
				return errInjected
			case w.kind == "create" && w.Shard == "s1":
				<-ctx.Done()
				return ctx.Err()
			}
			return deliver()
		})
		creations := r.since("create")
		r.SetHost(host("a2"))
		r.SetHost(draining("a1"))
		time.Sleep(40 * time.Second)
		assert.Equal(t, map[string]string{"a2": "member", "b1": "member", "c1": "member"}, r.groups("s2"))

		s := r.wait(held(fleet.RuleRetry))
		assert.Regexp(t, `^creating replica "a2-r\d+" failed: the disk is full$`, s.Holds[0].Reason)
		tries := slices.DeleteFunc(creations(), func(w write) bool { return w.Shard != "s0" })
		require.Len(t, tries, 6)
		assert.GreaterOrEqual(t, tries[5].at.Sub(tries[4].at), 16*time.Second)

		r.inject(nil)
		r.settle()
		assert.Zero(t, r.load()["a1"])
	})
}

func TestDataStaysUntilTheRemovalIsCommitted(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		r.distortStates(func(s *autopilot.State) {
			for i := range s.Servers {
				if s.Servers[i].ID != s.Leader {
					s.Servers[i].LastIndex = 1
				}
			}
		})
		deletions := r.since("delete")
		r.SetHost(host("a2"))
		r.SetHost(draining("a1"))
		r.until("removal", r.someReplicaIs(fleet.PhaseRemoving))
		time.Sleep(10 * time.Second)
		members, _ := r.Members("s0")
		assert.Len(t, members, 3)
		assert.Empty(t, deletions())

		r.distortStates(nil)
		r.settle()
		assert.Len(t, deletions(), 1)
	})
}

func TestGroupWithoutAQuorumIsReportedAndLeftAlone(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 5 * time.Second}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		writes := r.since()
		r.SetHost(host("a2"))
		r.SetHost(host("b2"))
		for _, id := range []string{"a1", "b1", "c1"} {
			r.SetHost(down(id))
		}
		s := r.wait(held(fleet.RuleNoQuorum))
		assert.Equal(t, "it has no leader, and is left alone: no replica leads; bring back a majority of its voters", s.Holds[0].Reason)
		r.SetHost(host("c1"))
		require.NoError(t, r.Control.Leader().Autopilot.Transfer(t.Context(), ""))
		time.Sleep(30 * time.Second)
		assert.Empty(t, writes())

		r.SetHost(host("b1"))
		r.wait(func(fleet.Progress) bool { return r.Roster("s0").Replicas[0].Phase == fleet.PhaseDeleting })
		r.SetHost(draining("a1"))
		r.settle()
		assert.Equal(t, map[string]string{"a2": "member", "b1": "member", "c1": "member"}, r.groups("s0"))
	})
}

func TestFounderThatCannotBeReachedIsReplacedAndNotBootstrappedLater(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 5 * time.Second}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.Power("a1", false)
		r.add(1, threeZones)
		r.until("leader", func() bool { return r.Roster("s0").Bootstrapped })
		bootstraps := r.since("bootstrap")
		r.SetHost(host("a2"))
		r.SetHost(down("a1"))
		r.wait(func(fleet.Progress) bool { return r.Roster("s0").Replicas[0].Phase == fleet.PhaseDeleting })
		r.Unlist("a1")
		r.settle()
		assert.Empty(t, bootstraps())
		assert.Equal(t, map[string]string{"a2": "member", "b1": "member", "c1": "member"}, r.groups("s0"))
	})
}

func TestTwoOfFiveAreReplaced(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 3 * time.Second}, "a1 b1 c1 d1 e1", func(t *testing.T, r *rig) {
		r.add(1, with(threeZones, "placement:member", "5"))
		r.settle()
		r.keepQuorums()

		// One dies while another is on its way out, so the first newcomer may get either vote.
		for _, id := range []string{"a2", "b2"} {
			r.SetHost(host(id))
		}
		r.SetHost(draining("a1"))
		r.until("move", r.someReplicaIs(fleet.PhaseJoining))
		r.SetHost(down("b1"))
		r.wait(func(s fleet.Progress) bool { return len(s.Moving) == 0 && r.load()["b2"] == 1 })
		r.SetHost(draining("b1"))
		r.settle()
		assert.Equal(t, map[string]int{"a1": 0, "a2": 1, "b1": 0, "b2": 1, "c1": 1, "d1": 1, "e1": 1}, r.load())
	})
}

func TestRandomChangesEndInAFleetAtRest(t *testing.T) {
	const hosts = "a1 a2 b1 b2 c1 c2 d1 e1"
	for seed := range 2 * *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			virtual(t, fleet.Options{DownWait: 4 * time.Second, MaxMoves: 3, MaxMovesPerHost: 2}, hosts, func(t *testing.T, r *rig) {
				r.add(3, threeZones)
				r.settle()
				r.keepQuorums()
				if seed%2 == 0 {
					r.unreliable(seed)
				}
				random := rand.New(rand.NewPCG(seed, 1))
				oneOf := func(words string) string { list := strings.Fields(words); return list[random.IntN(len(list))] }
				dead := "" // one at a time, so that a lost quorum is the Controller's doing
				for range 20 {
					switch id, what := oneOf(hosts), random.IntN(10); {
					case what == 0 && dead == "": // and nobody reports it
						dead = id
						r.Power(id, false)
					case what == 1 && dead == "":
						dead = id
						r.SetHost(down(id))
					case what < 2:
						r.SetHost(host(dead))
						dead = ""
					case what < 4 && id != dead:
						r.SetHost(draining(id))
					case what < 5 && id != dead:
						r.SetHost(host(id))
					case what < 9:
						tags := map[string]string{"placement:member": oneOf("3 3 4 5"), "placement:replica:read": oneOf("0 1 2 1;zone=a 1;zone=b")}
						if random.IntN(3) > 0 {
							tags["placement:vary"] = "zone"
						}
						if random.IntN(4) == 0 {
							tags["placement:cover"] = "zone=c"
						}
						r.SetShard(oneOf("s0 s1 s2"), tags)
					default:
						leader := r.Control.Leader().ID
						r.Control.Restart(leader)
						r.runController(leader)
					}
					time.Sleep(time.Duration(random.IntN(7000)) * time.Millisecond)
				}
				for _, id := range strings.Fields(hosts) {
					r.SetHost(host(id))
				}
				r.inject(nil)
				r.late.Wait()
				r.settle()
				writes := r.since("roster", "create", "delete")
				time.Sleep(10 * time.Second)
				assert.Empty(t, writes())
			})
		})
	}
}
