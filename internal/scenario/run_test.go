package scenario_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

// run runs a node's autopilot, and returns a function that stops it and checks that this is prompt.
func run(t *testing.T, n *cluster.Node) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- n.Autopilot.Run(ctx) }()
	return func() {
		t.Helper()
		start := time.Now()
		cancel()
		require.NoError(t, <-done)
		assert.Less(t, time.Since(start), 50*time.Millisecond) // of virtual time
	}
}

var (
	alone = cluster.Servers("a")
	onlyA = []raft.ServerID{"a"}
)

func TestRunReturnsDespiteAFutureThatNeverResolves(t *testing.T) {
	var (
		running atomic.Pointer[cluster.Cluster]
		jam     sync.Once
	)
	virtual(t, cluster.Options{
		Servers: alone, Unmanaged: onlyA,
		FSM: func(raft.ServerID) raft.FSM { return &gatedFSM{gate: make(chan struct{})} },
		// Raft answers a change only after the FSM has applied all that came before it.
		BeforeChange: func(cluster.Change) {
			jam.Do(func() { running.Load().Node("a").Raft.Apply([]byte("block"), 0) })
		},
	}, func(t *testing.T, c *cluster.Cluster) {
		running.Store(c)
		a := c.Node("a")
		stop := run(t, a)
		b := c.Add(alive("b"))
		close(b.FSM.(*gatedFSM).gate)
		c.Wait(time.Second, is("b", healthy))
		require.Empty(t, a.FSM.(*gatedFSM).Logs(), "raft cannot have answered")
		c.Kill("b")
		c.Wait(time.Second, is("b", silent)) // health is tracked all the same
		stop()

		stop = run(t, a)
		assert.Contains(t, c.State().Problem, "waiting for the FSM")
		assertHeld(t, a.Autopilot.Remove(t.Context(), "b"), autopilot.RuleDelegate, "waiting for the FSM")
		stop() // with the barrier unanswered too

		stop = run(t, a)
		close(a.FSM.(*gatedFSM).gate)
		close(c.Restart("b").FSM.(*gatedFSM).gate)
		c.WaitForVoters(time.Minute, "a", "b")
		stop()
	})
}

func TestNoCallbackStartsAfterRunHasReturned(t *testing.T) {
	var stopped, late atomic.Bool
	var calls atomic.Int32
	callback := func() { // slow, and deaf to its context
		late.CompareAndSwap(false, stopped.Load())
		calls.Add(1)
		time.Sleep(70 * time.Millisecond)
	}
	virtual(t, cluster.Options{
		Servers: alone, Unmanaged: onlyA, Config: zeroWait,
		Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
			return delegate{
				List:    l,
				config:  func(ctx context.Context) (autopilot.Config, error) { callback(); return l.Config(ctx) },
				servers: func(ctx context.Context) ([]autopilot.Server, error) { callback(); return l.KnownServers(ctx) },
				remove:  func(context.Context, autopilot.Server) error { callback(); return nil },
			}
		},
		Monitor: func(*cluster.Node) autopilot.Monitor {
			return monitor.Poll(func(context.Context, raft.Server) (autopilot.Stats, error) {
				callback()
				return autopilot.Stats{}, raft.ErrTransportShutdown
			})
		},
		Autopilot: []autopilot.Option{autopilot.WithPromoter(proposing{propose: func(s autopilot.State) autopilot.Proposal {
			callback()
			return autopilot.DefaultPromoter{}.Propose(s)
		}})},
	}, func(t *testing.T, c *cluster.Cluster) {
		c.List.Set(autopilot.Server{ID: "ghost", Address: "ghost:1"})
		for d := time.Duration(0); d < 3*time.Second; d += 37 * time.Millisecond {
			stopped.Store(false)
			stop := run(t, c.Node("a"))
			time.Sleep(d)
			stop()
			stopped.Store(true)
			time.Sleep(2 * time.Second)
		}
		assert.False(t, late.Load())
		assert.Greater(t, calls.Load(), int32(1000))
	})
}

func TestCallbacksMayReadState(t *testing.T) {
	var (
		leader atomic.Pointer[cluster.Node]
		reads  sync.Map
	)
	read := func(caller string) {
		if n := leader.Load(); n != nil {
			if _, err := n.Autopilot.State(); err == nil {
				reads.Store(caller, true)
			}
		}
	}
	virtual(t, cluster.Options{
		Servers: five,
		Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
			return delegate{
				List:   l,
				config: func(ctx context.Context) (autopilot.Config, error) { read("Config"); return l.Config(ctx) },
				servers: func(ctx context.Context) ([]autopilot.Server, error) {
					read("KnownServers")
					return l.KnownServers(ctx)
				},
				remove: func(ctx context.Context, s autopilot.Server) error {
					read("RemoveFailedServer")
					return l.RemoveFailedServer(ctx, s)
				},
			}
		},
		Autopilot: []autopilot.Option{autopilot.WithPromoter(proposing{propose: func(s autopilot.State) autopilot.Proposal {
			read("Propose")
			return autopilot.DefaultPromoter{}.Propose(s)
		}})},
	}, func(t *testing.T, c *cluster.Cluster) {
		leader.Store(c.Leader())
		id := c.Followers()[0]
		c.State()
		c.List.SetStatus(autopilot.StatusLeft, id)
		for s, err := range c.Leader().Autopilot.Subscribe(t.Context()) {
			require.NoError(t, err)
			read("subscriber")
			if gone(id)(s) {
				break
			}
		}
		for _, caller := range []string{"Config", "KnownServers", "RemoveFailedServer", "Propose", "subscriber"} {
			_, ok := reads.Load(caller)
			assert.True(t, ok, caller)
		}
	})
}

func TestChangePlannedOnAnOutdatedConfigurationIsRefused(t *testing.T) {
	var (
		running atomic.Pointer[cluster.Cluster]
		once    sync.Once
	)
	// Between the plan and its step, somebody else takes a vote that the plan counted on.
	virtual(t, cluster.Options{Servers: cluster.Servers("a", "b", "c", "d"), BeforeChange: func(ch cluster.Change) {
		once.Do(func() {
			c := running.Load()
			other := c.Followers()[2]
			c.List.Drop(other)
			assert.NoError(t, c.Node(ch.By).Raft.RemoveServer(other, 0, 0).Error())
		})
	}}, func(t *testing.T, c *cluster.Cluster) {
		running.Store(c)
		leaving := c.Followers()[0]
		c.List.SetStatus(autopilot.StatusLeft, leaving)
		s := c.Wait(time.Second, held(leaving, autopilot.RuleMinQuorum))
		assert.Len(t, s.With(autopilot.Voter), 3)
		require.Len(t, c.Changes(), 1)
		assert.ErrorContains(t, c.Changes()[0].Err, "configuration changed since")
	})
}

func TestLearningTheConfigurationIndexWritesNothing(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		r := c.Leader().Raft
		c.State()
		assert.Zero(t, r.GetConfiguration().Index(), "raft now tells the index itself")
		before := r.LastIndex()
		c.Add(alive("d"))
		c.Wait(time.Second, is("d", healthy))
		assert.Equal(t, before+1, r.LastIndex())
	})
}

func TestOnlySomeNodesRunTheAutopilot(t *testing.T) {
	virtual(t, cluster.Options{Unmanaged: []raft.ServerID{"a", "b", "d"}, Config: quickPruning}, func(t *testing.T, c *cluster.Cluster) {
		lead := func(id raft.ServerID) {
			if old := c.Leader(); old.ID != id {
				require.NoError(t, old.Raft.LeadershipTransferToServer(id, c.Node(id).Address).Error())
				time.Sleep(time.Second)
			}
			require.Equal(t, id, c.Leader().ID)
		}
		lead("a")
		c.Add(alive("d"))
		time.Sleep(time.Minute)
		assert.Empty(t, c.Changes(), "a follower's autopilot does nothing")
		_, err := c.Node("a").Autopilot.State()
		require.ErrorIs(t, err, autopilot.ErrNotRunning)

		// The unmanaged leader changes things by hand while the work is half done.
		lead("c")
		c.Wait(time.Second, is("d", healthy))
		lead("b")
		require.NoError(t, c.Node("b").Raft.DemoteVoter("a", 0, 0).Error())
		time.Sleep(time.Minute)
		require.NoError(t, c.Apply([]byte("x")))

		lead("c")
		c.WaitForVoters(time.Minute, "a", "b", "c", "d")
		assert.ElementsMatch(t, []string{"add d", "promote a", "promote d"}, c.Trace())
	})
}

func TestNewLeaderReadsConfigOnlyAfterItsFSMHasCaughtUp(t *testing.T) {
	virtual(t, cluster.Options{
		FSM: func(raft.ServerID) raft.FSM { return &gatedFSM{gate: make(chan struct{})} },
		// The cluster is paused once the command has been applied.
		Delegate: func(n *cluster.Node, l *cluster.List) autopilot.Delegate {
			return delegate{List: l, config: func(ctx context.Context) (autopilot.Config, error) {
				config, err := l.Config(ctx)
				config.Paused = len(n.FSM.(*gatedFSM).Logs()) > 0
				return config, err
			}}
		},
	}, func(t *testing.T, c *cluster.Cluster) {
		old, f := c.Leader(), c.Followers()
		open := func(id raft.ServerID) { close(c.Node(id).FSM.(*gatedFSM).gate) }
		open(old.ID)
		open(f[1])
		require.NoError(t, c.Apply([]byte("block")))
		require.NoError(t, old.Raft.LeadershipTransferToServer(f[0], c.Node(f[0]).Address).Error()) // the autopilot would refuse
		open(c.Add(alive("d")).ID)
		time.Sleep(5 * time.Second)
		open(f[0])
		c.Wait(time.Second, held("d", autopilot.RulePaused))
		assert.Equal(t, f[0], c.Leader().ID)
		assert.Empty(t, c.Trace())
	})
}

func TestRunEndsWithRaftAndRunsOnlyOnce(t *testing.T) {
	virtual(t, cluster.Options{Servers: alone, Unmanaged: onlyA}, func(t *testing.T, c *cluster.Cluster) {
		a := c.Node("a")
		done := make(chan error, 1)
		go func() { done <- a.Autopilot.Run(t.Context()) }()
		c.State()
		assert.ErrorContains(t, a.Autopilot.Run(t.Context()), "already running")
		synctest.Wait()
		a.Raft.Shutdown()
		assert.ErrorIs(t, <-done, raft.ErrRaftShutdown)
		require.NoError(t, a.Raft.Shutdown().Error())
	})
}

func TestNewNamesWhatIsMissing(t *testing.T) {
	r, d, m := new(raft.Raft), cluster.NewList(autopilot.DefaultConfig()), monitor.Poll(nil)
	errorOf := func(_ *autopilot.Autopilot, err error) error { return err }
	assert.ErrorContains(t, errorOf(autopilot.New((*raft.Raft)(nil), d, m)), "raft is nil")
	assert.ErrorContains(t, errorOf(autopilot.New(r, nil, m)), "Delegate is nil")
	assert.ErrorContains(t, errorOf(autopilot.New(r, d, nil)), "Monitor is nil")
	assert.ErrorContains(t, errorOf(autopilot.New(r, d, m, autopilot.WithPromoter(nil))), "Promoter is nil")
	assert.ErrorContains(t, errorOf(autopilot.New(r, d, m, autopilot.WithLogger(nil))), "logger is nil")
	assert.ErrorContains(t, errorOf(autopilot.New(r, d, m, autopilot.WithPollInterval(0))), "poll interval")
}
