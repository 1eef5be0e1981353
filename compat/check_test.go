package autopilot_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/testing/cluster"
)

// lock has every callback wait until the test ends.
func (a *app) lock(t *testing.T) { a.set(func() { a.called = func(string) { <-t.Context().Done() } }) }

// overRPC has a fetch wait until its deadline for a server that is cut off, and leave that one out.
func (a *app) overRPC() {
	leader := a.Leader().ID
	a.fetched = func(ctx context.Context, all stats) stats {
		for id, s := range all {
			if s != nil && !a.Connected(leader, id) {
				<-ctx.Done()
				delete(all, id)
			}
		}
		return all
	}
}

// startWith starts an autopilot with one of the ways in which a call comes by its statistics.
func (a *app) startWith(t *testing.T, kind string) *autopilot.Autopilot {
	var options []autopilot.Option
	switch kind {
	case "rpc", "locked":
		a.overRPC()
	case "cached":
		a.cache(t, false)
	case "monitor":
		options = append(options, autopilot.WithMonitor(a.Leader().Monitor))
	}
	pilot := a.start(t, options...)
	time.Sleep(7 * time.Second)
	return pilot
}

func TestRemoveServerLeavesAWorkingMajority(t *testing.T) {
	for _, c := range []struct {
		fault        string
		inject       func(*app, ...raft.ServerID)
		kinds        []string
		since, limit time.Duration // from the fault to the call, and from that to its refusal
	}{
		{"killed", (*app).Kill, []string{"rpc", "cached", "locked", "monitor"}, 0, 500 * time.Millisecond},
		{"cut off", (*app).Partition, []string{"rpc"}, 0, 500 * time.Millisecond},
		{"cut off", (*app).Partition, []string{"monitor"}, 0, 700 * time.Millisecond},
		{"cut off for a report", (*app).Partition, []string{"cached", "locked"}, 3100 * time.Millisecond, 500 * time.Millisecond},
		{"hung disk", (*app).HangDisk, []string{"rpc", "monitor"}, 0, 5100 * time.Millisecond},
	} {
		for _, kind := range c.kinds {
			for _, voters := range []string{"abc", "abcde"} {
				t.Run(fmt.Sprint(c.fault, "/", kind, "/", voters), func(t *testing.T) {
					piped(t, voters, func(t *testing.T, a *app) {
						pilot, f := a.startWith(t, kind), a.Followers()
						c.inject(a, f[:len(voters)/2]...)
						time.Sleep(c.since)
						if kind == "locked" {
							a.lock(t)
						}
						for _, id := range []raft.ServerID{f[len(f)-1], a.Leader().ID} {
							began := time.Now()
							requireHeld(t, pilot.RemoveServer(id), core.RuleLiveQuorum)
							assert.Less(t, time.Since(began), c.limit)
						}
						require.NoError(t, pilot.RemoveServer(f[0]), "a faulty one may go")
						assert.NoError(t, a.Apply([]byte("x")))
					})
				})
			}
		}
	}
}

func TestRemoveServerUnderTheLockWantsACommit(t *testing.T) {
	piped(t, "abcd", func(t *testing.T, a *app) {
		pilot, f := a.startWith(t, "locked"), a.Followers()
		a.HangDisk(f[0], f[1])
		a.lock(t)
		requireHeld(t, pilot.RemoveServer(f[2]), core.RuleLiveQuorum)
	})
}

func TestRemoveServerGoesByNoStatisticsThatHaveLongBeenStuck(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot := a.startWith(t, "locked")
		a.lock(t)
		time.Sleep(10 * time.Second)
		requireHeld(t, pilot.RemoveServer(a.Followers()[0]), core.RuleLiveQuorum)
	})
}

// The voter that was lost in the election is still in touch in them.
func TestRemoveServerGoesByNoStatisticsOfAnEarlierTerm(t *testing.T) {
	piped(t, "abc", func(t *testing.T, a *app) {
		old, f, pilots := a.Leader(), a.Followers(), map[raft.ServerID]*autopilot.Autopilot{}
		for _, id := range f {
			pilots[id] = a.pilot(t, a.Node(id).Raft, autopilot.WithUpdateInterval(10*time.Second))
			pilots[id].Start(t.Context())
		}
		a.lock(t)
		a.Partition(old.ID)
		await(t, 15*time.Second, func() bool { return a.Leader() != old })
		if a.Leader().ID != f[0] {
			slices.Reverse(f)
		}
		requireHeld(t, pilots[f[0]].RemoveServer(f[1]), core.RuleLiveQuorum)
		assert.NoError(t, a.Apply([]byte("x")))
	})
}

func TestRemoveServerWhenTheStatisticsRunOutOfTime(t *testing.T) {
	for _, cause := range []string{"they always take long", "they wait for the lock", "a voter is cut off"} {
		t.Run(cause, func(t *testing.T) {
			piped(t, "abc", func(t *testing.T, a *app) {
				leader, f := a.Leader().ID, a.Followers()
				inTurn := func(ctx context.Context, all stats) stats { // one server uses up the time of the rest
					if !signal.Sleep(ctx, 600*time.Millisecond) {
						return stats{leader: all[leader]}
					}
					return all
				}
				if cause == "they always take long" {
					a.fetched = inTurn
				}
				pilot := a.startWith(t, "")
				began := time.Now()
				switch cause {
				case "a voter is cut off":
					a.Partition(f[0])
					a.set(func() { a.fetched = inTurn })
					requireHeld(t, pilot.RemoveServer(f[1]), core.RuleLiveQuorum)
				case "they wait for the lock":
					a.set(func() { a.fetched = func(ctx context.Context, _ stats) stats { <-ctx.Done(); return nil } })
					fallthrough
				default:
					require.NoError(t, pilot.RemoveServer(f[1]))
				}
				assert.Less(t, time.Since(began), 500*time.Millisecond)
			})
		})
	}
}

func TestRemoveServerWaitsForSlowDisks(t *testing.T) {
	for _, kind := range []string{"rpc", "cached", "locked"} {
		piped(t, "abc", func(t *testing.T, a *app) {
			pilot, f := a.startWith(t, kind), a.Followers()
			a.SlowDisk(700*time.Millisecond, f...)
			if kind == "locked" {
				a.lock(t)
			}
			assert.NoError(t, pilot.RemoveServer(f[0]), kind)
		})
	}
}

func TestRemoveServerFreesAClusterThatCannotCommit(t *testing.T) {
	piped(t, "ab", func(t *testing.T, a *app) {
		pilot, hung := a.startWith(t, "rpc"), a.Followers()[0]
		a.HangDisk(hung)
		require.NoError(t, pilot.RemoveServer(hung))
		assert.NoError(t, a.Apply([]byte("x")))
	})
}

func TestRemoveServerLeansOnNoStuckFSM(t *testing.T) {
	piped(t, "abc", func(t *testing.T, a *app) {
		f := a.Followers()
		for _, id := range f { // so that they tell of a backlog
			a.pilot(t, a.Node(id).Raft, autopilot.WithMonitor(a.Node(id).Monitor)).Start(t.Context())
		}
		pilot := a.startWith(t, "monitor")
		a.StickFSM(f[0])
		for range 4 {
			require.NoError(t, a.Apply([]byte("x")))
			time.Sleep(time.Second)
		}
		requireHeld(t, pilot.RemoveServer(f[1]), core.RuleLiveQuorum)
		assert.NoError(t, pilot.RemoveServer(f[0]))
	})
}

// A partingRaft has another answer when it is told to remove itself.
type partingRaft struct {
	*raft.Raft
	id     raft.ServerID
	remove func(submit func() raft.IndexFuture) raft.IndexFuture
}

func (r partingRaft) RemoveServer(id raft.ServerID, prevIndex uint64, timeout time.Duration) raft.IndexFuture {
	submit := func() raft.IndexFuture { return r.Raft.RemoveServer(id, prevIndex, timeout) }
	if id == r.id {
		return r.remove(submit)
	}
	return submit()
}

// unanswered is what raft's future may stay once raft has shut down.
type unanswered struct{ t *testing.T }

func (f unanswered) Error() error { <-f.t.Context().Done(); return raft.ErrRaftShutdown }
func (unanswered) Index() uint64  { return 0 }

func TestTheLeaderRemovesItself(t *testing.T) {
	for _, shutsDown := range []bool{false, true} {
		o := cluster.Options{Raft: func(conf *raft.Config) { conf.ShutdownOnRemove = shutsDown }}
		virtualWith(t, "abc", o, func(t *testing.T, a *app) {
			old := a.Leader()
			pilot := a.pilot(t, partingRaft{old.Raft, old.ID, func(submit func() raft.IndexFuture) raft.IndexFuture {
				if f := submit(); !shutsDown {
					return f
				}
				return unanswered{t}
			}})
			pilot.Start(t.Context())
			time.Sleep(time.Second)
			began := time.Now()
			require.NoError(t, pilot.RemoveServer(old.ID))
			assert.Less(t, time.Since(began), 200*time.Millisecond)
			assert.Equal(t, []string{"remove " + string(old.ID)}, describe(pilot.Core().Steps()))
			time.Sleep(time.Millisecond)
			assert.Len(t, a.Leader().Raft.GetConfiguration().Configuration().Servers, 2)
			assert.NoError(t, a.Apply([]byte("x")))
		})
	}
}

func TestALeaderIsNotToldThatItHasLeftUnlessItHas(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		old := a.Leader()
		pilot := a.pilot(t, partingRaft{old.Raft, old.ID, func(submit func() raft.IndexFuture) raft.IndexFuture {
			a.Partition(old.ID)
			return submit()
		}})
		assert.Same(t, raft.ErrLeadershipLost, pilot.RemoveServer(old.ID))
	})
}

func TestAServerThatMayAnswerKeepsItsAddress(t *testing.T) {
	for name, spoil := range map[string]func(context.Context, stats, raft.ServerID) stats{
		"it answers":    func(_ context.Context, all stats, _ raft.ServerID) stats { return all },
		"no statistics": func(context.Context, stats, raft.ServerID) stats { return nil },
		"it is slow": func(ctx context.Context, all stats, holder raft.ServerID) stats {
			select {
			case <-time.After(600 * time.Millisecond):
			case <-ctx.Done():
				delete(all, holder)
			}
			return all
		},
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, "abcd", func(t *testing.T, a *app) {
				holder := a.Node(a.Followers()[0])
				a.fetched = func(ctx context.Context, all stats) stats { return spoil(ctx, all, holder.ID) }
				pilot := a.startWith(t, "")
				began := time.Now()
				requireHeld(t, pilot.AddServer(&autopilot.Server{ID: "x", Address: holder.Address}), core.RuleAddressConflict)
				assert.Less(t, time.Since(began), 500*time.Millisecond)
				assert.Empty(t, trace(t, pilot))
			})
		})
	}
}

func TestAFailedHeartbeatCostsNoServerItsAddress(t *testing.T) {
	for _, kind := range []string{"rpc", "cached", "locked", "monitor"} {
		virtual(t, "abc", func(t *testing.T, a *app) {
			pilot, holder := a.startWith(t, kind), a.Node(a.Followers()[0])
			if kind == "locked" {
				a.lock(t)
			}
			a.Kill(holder.ID)
			time.AfterFunc(50*time.Millisecond, func() { a.Restart(holder.ID) })
			requireHeld(t, pilot.AddServer(&autopilot.Server{ID: "x", Address: holder.Address}), core.RuleAddressConflict)
		})
	}
}

// On a plain transport, a new process takes raft's calls for the old ID at its address. So only the
// statistics tell that the old one is silent, and a commit tells nothing of the others.
func TestARebuiltMachineThatRaftTakesForTheOldOne(t *testing.T) {
	for _, c := range []struct {
		locked bool
		other  func(*app, ...raft.ServerID) // a fault of the third voter
		rule   core.Rule
	}{{}, {locked: true}, {other: (*app).HangDisk, rule: core.RuleLiveQuorum}, {other: (*app).Partition, rule: core.RuleAddressConflict}} {
		piped(t, "abc", func(t *testing.T, a *app) {
			f := a.Followers()
			a.fetched = func(_ context.Context, all stats) stats { delete(all, f[0]); return all }
			pilot := a.startWith(t, "")
			if c.locked {
				a.lock(t)
			}
			if c.other != nil {
				c.other(a, f[1])
			}
			began := time.Now()
			err := pilot.AddServer(&autopilot.Server{ID: "d", Address: a.Node(f[0]).Address})
			if c.other != nil {
				requireHeld(t, err, c.rule)
				assert.Empty(t, pilot.Core().Steps())
				return
			}
			require.NoError(t, err)
			assert.Less(t, time.Since(began), 500*time.Millisecond)
			assert.Equal(t, []string{"remove " + string(f[0]), "add d"}, describe(pilot.Core().Steps()))
		})
	}
}

func TestAMemberThatAnswersWhereItIsListedIsNotMoved(t *testing.T) {
	racy.Skip(t)
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot, id := startByAddress(t, a), a.Followers()[0]
		requireHeld(t, pilot.AddServer(&autopilot.Server{ID: id, Address: "elsewhere"}), core.RuleAddressConflict)
		requireHeld(t, pilot.AddServer(&autopilot.Server{ID: a.Leader().ID, Address: "elsewhere"}), core.RuleAddressConflict)
		n := a.Move(id, "")
		a.lock(t)
		require.NoError(t, pilot.AddServer(&autopilot.Server{ID: id, Address: n.Address}))
		assert.Contains(t, pilot.Core().Members(), raft.Server{ID: id, Address: n.Address, Suffrage: raft.Voter})
	})
}

// The list has no addresses, so nothing tells whether the new one is right.
func TestAVoterThatAnswersMovesOnlyIfTheOthersAreAMajority(t *testing.T) {
	racy.Skip(t)
	for _, othersWork := range []bool{true, false} {
		virtual(t, "abc", func(t *testing.T, a *app) {
			pilot, f := a.startWith(t, "rpc"), a.Followers()
			if !othersWork {
				a.Kill(f[0])
			}
			if err := pilot.AddServer(&autopilot.Server{ID: f[1], Address: "elsewhere"}); othersWork {
				require.NoError(t, err)
			} else {
				requireHeld(t, err, core.RuleLiveQuorum)
			}
			time.Sleep(2 * time.Second)
			assert.NoError(t, a.Apply([]byte("x")))
		})
	}
}

func TestCallsAtOnceAreJudgedOneAfterAnother(t *testing.T) {
	virtual(t, "abcde", func(t *testing.T, a *app) {
		pilot, f := a.startWith(t, "rpc"), a.Followers()
		a.Kill(f[0])
		var calls sync.WaitGroup
		for _, id := range f[1:] {
			calls.Go(func() { _ = pilot.RemoveServer(id) }) // one must be refused
		}
		calls.Wait()
		assert.True(t, voters(pilot, 3)())
		assert.NoError(t, a.Apply([]byte("x")))
	})
}
