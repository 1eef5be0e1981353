package scenario_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestJoinerIsPromotedWhenStable(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		c.State()
		start := time.Now()
		c.Add(alive("d"))
		s := c.Wait(time.Second, is("d", healthy))
		assert.Equal(t, server(s, "d").StableAt, holdOf(s, "d", autopilot.RuleNotStable).Until)

		s = c.WaitForVoters(time.Minute, "a", "b", "c", "d")
		assert.Equal(t, []string{"add d", "promote d"}, c.Trace())
		assert.WithinRange(t, when(t, c, "promote d"), start.Add(stabilization), start.Add(stabilization+100*time.Millisecond))
		require.Len(t, s.Steps, 2)
		assert.Equal(t, c.Node("d").Address, s.Steps[0].Address)
		assert.EqualValues(t, 2, s.Steps[1].Number)
	})
}

func TestOneServerGrowsToThree(t *testing.T) {
	virtual(t, cluster.Options{Servers: cluster.Servers("a")}, func(_ *testing.T, c *cluster.Cluster) {
		c.Add(alive("b"))
		c.Add(alive("c"))
		c.WaitForVoters(11*time.Second, "a", "b", "c")
	})
}

func TestStabilizationStartsAgainAfterABreak(t *testing.T) {
	for name, interrupt := range map[string]func(*cluster.Cluster){
		"silence": func(c *cluster.Cluster) {
			c.Partition("d")
			time.Sleep(600 * time.Millisecond)
			c.Heal()
		},
		"listed as failed": func(c *cluster.Cluster) {
			c.List.SetStatus(autopilot.StatusFailed, "d")
			time.Sleep(time.Millisecond)
			c.List.SetStatus(autopilot.StatusAlive, "d")
		},
		"wiped within the threshold": func(c *cluster.Cluster) { c.Wipe("d") },
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
				c.Add(alive("d"))
				time.Sleep(8 * time.Second)
				interrupt(c)
				back := time.Now()
				c.Wait(time.Minute, is("d", voting))
				assert.WithinRange(t, when(t, c, "promote d"), back.Add(stabilization), back.Add(stabilization+time.Second))
			})
		})
	}
}

func TestStabilizationStartsAgainUnderANewLeader(t *testing.T) {
	for name, depose := range map[string]func(*testing.T, *cluster.Cluster){
		"transfer": func(t *testing.T, c *cluster.Cluster) {
			require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), ""))
		},
		"crash": func(_ *testing.T, c *cluster.Cluster) { c.Kill(c.Leader().ID) },
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
				c.Add(alive("d"))
				time.Sleep(9 * time.Second)
				depose(t, c)
				c.Leader()
				elected := time.Now()
				c.Add(alive("e"))
				c.Wait(time.Minute, func(s autopilot.State) bool { return is("d", voting)(s) && is("e", voting)(s) })
				for _, name := range []string{"promote d", "promote e"} {
					assert.GreaterOrEqual(t, when(t, c, name).Sub(elected), stabilization-10*time.Millisecond, name)
				}
			})
		})
	}
}

func TestDeadNonVoterIsNeverPromoted(t *testing.T) {
	// It is listed as alive throughout. At the shortest lead it still counts as answering when due.
	for _, lead := range []time.Duration{5 * time.Second, 400 * time.Millisecond, time.Millisecond} {
		virtual(t, cluster.Options{Servers: cluster.Servers("a")}, func(t *testing.T, c *cluster.Cluster) {
			c.Add(alive("b"))
			due := server(c.Wait(time.Second, is("b", healthy)), "b").StableAt
			time.Sleep(time.Until(due) - lead)
			c.Kill("b")
			time.Sleep(time.Minute)
			assert.Equal(t, []string{"add b"}, c.Trace())
			assert.NoError(t, c.Apply([]byte("x")))
			assert.Contains(t, holdOf(c.State(), "b", autopilot.RuleNotStable).Reason, "has not replied")
		})
	}
}

func TestJoinerIsPromotedUnderWritesFlatOut(t *testing.T) {
	c := cluster.Start(t, cluster.Options{TCP: true, Config: func(c *autopilot.Config) {
		c.MaxTrailingLogs, c.ServerStabilizationTime = 0, time.Second // it is never level with the leader for long
	}})
	ctx, stop := context.WithCancel(t.Context())
	var (
		writers sync.WaitGroup
		writes  atomic.Int64
	)
	defer writers.Wait()
	defer stop()
	for range 16 {
		writers.Go(func() {
			for ctx.Err() == nil {
				if c.Apply([]byte("x")) == nil {
					writes.Add(1)
				}
			}
		})
	}
	c.Wait(time.Minute, func(autopilot.State) bool { return writes.Load() > 1000 })

	c.Add(alive("d"))
	behind := false
	c.Wait(time.Minute, is("d", func(d autopilot.ServerState) bool {
		behind = behind || d.Healthy && d.Lag > 0
		return voting(d)
	}))
	assert.True(t, behind, "it counted as healthy while more than MaxTrailingLogs behind")
}

func TestJoinerLoadingASnapshotIsKept(t *testing.T) {
	const loading = 15 * time.Second
	virtual(t, cluster.Options{
		Config: func(c *autopilot.Config) { c.DeadServerThreshold = 3 * time.Second },
		Raft:   func(c *raft.Config) { c.TrailingLogs = 1 },
		FSM:    func(raft.ServerID) raft.FSM { return &gatedFSM{restore: loading} },
	}, func(t *testing.T, c *cluster.Cluster) {
		for range 10 {
			require.NoError(t, c.Apply([]byte("x")))
		}
		require.NoError(t, c.Leader().Raft.Snapshot().Error())
		start := time.Now()
		c.Add(autopilot.Server{ID: "d"}) // of unknown status, so silence would prune it

		time.Sleep(loading - time.Second)
		d := server(c.State(), "d")
		assert.True(t, d.Answering)
		assert.Equal(t, "it is loading a snapshot", d.Reason)

		c.Wait(time.Minute, is("d", voting))
		assert.Equal(t, []string{"add d", "promote d"}, c.Trace())
		assert.GreaterOrEqual(t, when(t, c, "promote d").Sub(start), loading+stabilization)
	})
}

// A pickyFSM refuses every snapshot for as long as it is told to.
type pickyFSM struct {
	raft.MockFSM
	refuses *atomic.Bool
}

func (f *pickyFSM) Restore(snapshot io.ReadCloser) error {
	time.Sleep(100 * time.Millisecond)
	if f.refuses.Load() {
		return errors.New("out of memory")
	}
	return f.MockFSM.Restore(snapshot)
}

func TestAServerThatFailsToInstallSnapshotsIsNamed(t *testing.T) {
	var refuses atomic.Bool
	virtual(t, cluster.Options{
		Raft: func(c *raft.Config) { c.TrailingLogs = 1 },
		FSM:  func(raft.ServerID) raft.FSM { return &pickyFSM{refuses: &refuses} },
	}, func(t *testing.T, c *cluster.Cluster) {
		for range 10 {
			require.NoError(t, c.Apply([]byte("x")))
		}
		require.NoError(t, c.Leader().Raft.Snapshot().Error())
		refuses.Store(true)
		c.Add(alive("d"))
		c.Wait(10*time.Second, is("d", func(d autopilot.ServerState) bool { return d.CannotLoad }))
		for range 200 { // during an install and between two
			time.Sleep(70 * time.Millisecond)
			require.Contains(t, server(c.State(), "d").Reason, "fails to install one again and again")
		}
		refuses.Store(false)
		assert.False(t, server(c.Wait(time.Minute, is("d", voting)), "d").CannotLoad)
	})
}

func TestSwapHalvesRunBackToBackWhateverTheApplicationDoes(t *testing.T) {
	var stuck atomic.Bool
	hang := func(ctx context.Context) {
		if stuck.Load() {
			<-ctx.Done()
		}
	}
	virtual(t, cluster.Options{
		Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
			return delegate{List: l, servers: func(ctx context.Context) ([]autopilot.Server, error) {
				hang(ctx)
				return l.KnownServers(ctx)
			}}
		},
		BeforeChange: func(ch cluster.Change) { stuck.Store(ch.Action != autopilot.ActionAdd) },
	}, func(t *testing.T, c *cluster.Cluster) {
		victim := c.Followers()[0]
		standby(c, "d")
		c.Kill(victim)
		c.Wait(time.Second, is(victim, silent))
		pause(c, false)
		c.Wait(time.Second, is("d", voting))
		assert.Equal(t, []string{"add d", "demote " + string(victim), "promote d"}, c.Trace())
		assert.Equal(t, when(t, c, "demote "+string(victim)), when(t, c, "promote d"))
	})
}

func TestNextLeaderFinishesASwap(t *testing.T) {
	var (
		running atomic.Pointer[cluster.Cluster]
		once    sync.Once
	)
	virtual(t, cluster.Options{Servers: five, BeforeChange: func(ch cluster.Change) {
		if ch.Action == autopilot.ActionPromote {
			once.Do(func() { running.Load().Kill(ch.By) })
		}
	}}, func(t *testing.T, c *cluster.Cluster) {
		running.Store(c)
		first, victim := c.Leader().ID, c.Followers()[0]
		standby(c, "f")
		c.Kill(victim)
		c.Wait(time.Second, is(victim, silent))
		pause(c, false)

		s := c.Wait(time.Minute, is("f", voting))
		assert.Equal(t, []string{"add f", "demote " + string(victim), "demote " + string(first), "promote f"}, c.Trace())
		changes := c.Changes()
		assert.Equal(t, first, changes[1].By)
		assert.NotEqual(t, first, changes[3].By)
		assert.Len(t, s.With(autopilot.Voter), 4)
		assert.Equal(t, 1, s.FailureTolerance)
	})
}

func TestNoSwapForANewcomerThatHasJustDied(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		victim := c.Followers()[0]
		standby(c, "d")
		c.Kill(victim)
		c.Wait(time.Second, is(victim, silent))
		c.Kill("d")
		time.Sleep(time.Millisecond)
		require.True(t, server(c.State(), "d").Stable)
		pause(c, false)
		time.Sleep(time.Minute)
		assert.Equal(t, []string{"add d"}, c.Trace())
	})
}

// zeroWait makes every doubt count: a standby is stable at once, and silence prunes at once.
func zeroWait(c *autopilot.Config) {
	c.ServerStabilizationTime, c.DeadServerThreshold, c.MinQuorum = 0, 0, 1
	c.LastContactThreshold = 400 * time.Millisecond
}

// threeResponsive wants the first three responsive servers, voters first.
var threeResponsive = autopilot.WithPromoter(proposing{propose: func(s autopilot.State) (p autopilot.Proposal) {
	for _, id := range slices.Concat(s.With(autopilot.Voter), s.With(autopilot.NonVoter)) {
		if len(p.Voters) < 3 && server(s, id).Responsive {
			p.Voters = append(p.Voters, id)
		}
	}
	return p
}})

func TestNewLeaderDemotesNobodyWhoIsThere(t *testing.T) {
	virtual(t, cluster.Options{Config: zeroWait, Autopilot: []autopilot.Option{threeResponsive}}, func(t *testing.T, c *cluster.Cluster) {
		followers := c.Followers()
		c.Add(alive("d"))
		c.Wait(time.Second, is("d", stable))
		c.List.SetStatus(autopilot.StatusUnknown, "a", "b", "c")

		c.Slow(followers[1], 60*time.Millisecond) // its log is confirmed after three round trips, just within the threshold
		require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), followers[0]))
		time.Sleep(5 * time.Second)
		assert.Equal(t, []string{"add d", "transfer " + string(followers[0])}, c.Trace())
	})
}

func TestPausedProcessDemotesNobodyWhoIsThere(t *testing.T) {
	var log logBook
	virtual(t, cluster.Options{
		Config: zeroWait, Autopilot: []autopilot.Option{threeResponsive}, Logger: log.logger(),
		Raft: func(c *raft.Config) { c.LeaderLeaseTimeout = c.HeartbeatTimeout },
	}, func(t *testing.T, c *cluster.Cluster) {
		leader, late := c.Leader(), c.Followers()[0]
		c.Add(alive("d"))
		c.Wait(time.Second, is("d", stable))
		c.List.SetStatus(autopilot.StatusUnknown, "a", "b", "c")
		term := c.State().Term

		c.Partition(late) // of all the replies that are overdue, this one comes last
		c.Freeze(leader.ID, 600*time.Millisecond)
		time.Sleep(200 * time.Millisecond)
		require.False(t, server(c.State(), late).Answering)
		c.Heal()
		time.Sleep(5 * time.Second)

		assert.Equal(t, term, c.State().Term)
		assert.Equal(t, []string{"add d"}, c.Trace())
		assert.Equal(t, 1, log.count("stood still"))
	})
}

func TestFlappingDoublesTheWaitAndGoodHealthResetsIt(t *testing.T) {
	slowRaft := func(c *raft.Config) { c.CommitTimeout = 200 * time.Millisecond }
	virtual(t, cluster.Options{Raft: slowRaft}, func(t *testing.T, c *cluster.Cluster) {
		leader := c.Leader()
		c.Add(alive("d"))
		c.Wait(time.Minute, is("d", voting))
		wait := func() time.Duration {
			d := server(c.Wait(5*time.Second, is("d", healthy)), "d")
			return d.StableAt.Sub(d.HealthySince)
		}
		flap := func(id raft.ServerID) {
			c.Partition(id)
			c.Wait(time.Second, is(id, silent))
			c.Heal()
		}
		for _, want := range []float64{20, 40, 80, 160, 320, 600, 600} {
			flap("d")
			assert.Equal(t, want, wait().Seconds())
		}

		other := slices.DeleteFunc(c.Followers(), func(id raft.ServerID) bool { return id == "d" })[0]
		require.NoError(t, leader.Autopilot.Transfer(t.Context(), other))
		assert.Equal(t, stabilization, wait(), "another process has nothing against it")
		require.NoError(t, c.Node(other).Autopilot.Transfer(t.Context(), leader.ID))
		assert.Equal(t, 10*time.Minute, wait(), "this one remembers")

		c.List.Configure(func(c *autopilot.Config) { c.MinQuorum = 5 })
		time.Sleep(time.Millisecond)
		assert.Equal(t, stabilization, wait(), "a cluster short of voters holds no grudge")
		c.List.Configure(func(c *autopilot.Config) { c.MinQuorum = 3 })

		time.Sleep(10*time.Minute + time.Second)
		assert.Equal(t, stabilization, wait())
	})
}

func TestShorthandedClusterTakesBackTheVoterItDemoted(t *testing.T) {
	var running atomic.Pointer[cluster.Cluster]
	virtual(t, cluster.Options{BeforeChange: func(ch cluster.Change) {
		if ch.Action == autopilot.ActionDemote { // the newcomer dies, and is known dead before the second half
			running.Load().Kill("d")
			time.Sleep(time.Second)
		}
	}}, func(t *testing.T, c *cluster.Cluster) {
		running.Store(c)
		victim := c.Followers()[0]
		standby(c, "d")
		c.Partition(victim)
		c.Wait(time.Second, is(victim, silent))
		pause(c, false)
		c.Wait(5*time.Second, func(s autopilot.State) bool { return len(s.With(autopilot.Voter)) == 2 })
		c.Heal()
		c.WaitForVoters(time.Second, "a", "b", "c")
		assert.Equal(t, []string{"add d", "demote " + string(victim), "promote " + string(victim)}, c.Trace())
	})
}

func TestSwapDoesNotWaitForTheLeadersFSM(t *testing.T) {
	var gate chan struct{}
	virtual(t, cluster.Options{
		Config: func(c *autopilot.Config) { c.TargetVoters, gate = 3, make(chan struct{}) },
		FSM: func(id raft.ServerID) raft.FSM {
			if id != "a" {
				return new(raft.MockFSM)
			}
			return &gatedFSM{gate: gate}
		},
	}, func(t *testing.T, c *cluster.Cluster) {
		defer close(gate)
		c.Add(alive("x"))
		c.Wait(time.Second, is("x", healthy))
		lead(t, c, "a")
		c.Leader().Raft.Apply([]byte("block"), 0)
		c.Kill("c")
		time.Sleep(time.Second)
		assert.Equal(t, 10*time.Millisecond, when(t, c, "promote x").Sub(when(t, c, "demote c")))
		steps := c.State().Steps
		assert.Equal(t, autopilot.ActionPromote, steps[len(steps)-1].Action)
	})
}
