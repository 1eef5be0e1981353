package scenario_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func quickPruning(c *autopilot.Config) {
	c.StaleGrace, c.DeadServerThreshold = 2*time.Second, 5*time.Second
}

func removals(ids ...raft.ServerID) (names []string) {
	for _, id := range ids {
		names = append(names, "remove "+string(id))
	}
	return names
}

func TestFourClassesArePrunedInOrder(t *testing.T) {
	virtual(t, cluster.Options{Servers: five, Config: quickPruning}, func(t *testing.T, c *cluster.Cluster) {
		// The order of the IDs is the reverse of the order of pruning, as far as it can be.
		failedVoter, staleVoter := c.Followers()[0], c.Followers()[1]
		const failedNonVoter, staleNonVoter = "x", "y"
		c.Add(alive(failedNonVoter))
		standby(c, staleNonVoter)

		c.Kill(failedVoter, staleVoter, failedNonVoter, staleNonVoter)
		c.List.SetStatus(autopilot.StatusFailed, failedVoter, failedNonVoter)
		c.List.Drop(staleVoter, staleNonVoter)
		time.Sleep(6 * time.Second)
		pause(c, false)

		s := c.Wait(time.Second, gone(failedVoter))
		assert.Equal(t, removals(staleNonVoter, staleVoter, failedNonVoter, failedVoter), c.Trace()[2:])
		assert.Equal(t, []raft.ServerID{failedNonVoter, failedVoter}, c.List.Released())
		assert.Equal(t, 1, s.FailureTolerance)
	})
}

func TestRemovalComesWhenDueAndTheDelegateIsToldFirst(t *testing.T) {
	var memberWhenTold atomic.Bool
	virtual(t, cluster.Options{Servers: five, Config: quickPruning, Delegate: func(n *cluster.Node, l *cluster.List) autopilot.Delegate {
		return delegate{List: l, remove: func(ctx context.Context, s autopilot.Server) error {
			memberWhenTold.Store(len(n.Raft.GetConfiguration().Configuration().Servers) == 5)
			return l.RemoveFailedServer(ctx, s)
		}}
	}}, func(t *testing.T, c *cluster.Cluster) {
		victim := c.Followers()[0]
		c.State()
		c.Kill(victim)
		c.List.SetStatus(autopilot.StatusUnknown, victim)
		s := c.Wait(time.Second, held(victim, autopilot.RuleGrace))
		due := server(s, victim).LastContact.Add(5 * time.Second)
		assert.Equal(t, due, holdOf(s, victim, autopilot.RuleGrace).Until)

		c.Wait(time.Minute, gone(victim))
		assert.Equal(t, due, when(t, c, "remove "+string(victim)))
		assert.True(t, memberWhenTold.Load())
	})
}

func TestMinQuorumHoldIsLoggedOnceAndTheDelegateIsNotTold(t *testing.T) {
	var log logBook
	virtual(t, cluster.Options{Config: quickPruning, Logger: log.logger()}, func(t *testing.T, c *cluster.Cluster) {
		victim := c.Followers()[0]
		c.Kill(victim)
		c.List.SetStatus(autopilot.StatusFailed, victim)
		time.Sleep(time.Minute)
		assert.Contains(t, holdOf(c.State(), victim, autopilot.RuleMinQuorum).Reason, "2 voters would remain and MinQuorum is 3")
		assert.Empty(t, c.Trace())
		assert.Empty(t, c.List.Released())

		c.Restart(victim)
		c.List.SetStatus(autopilot.StatusAlive, victim)
		c.WaitForVoters(time.Minute, "a", "b", "c")
		for _, event := range []string{"hold began", "hold ended"} {
			assert.Equal(t, 1, log.count(event+": action=remove id="+string(victim)+" rule=min-quorum"), event)
		}
	})
}

func TestServerPrunedInAPartitionComesBackAndVotes(t *testing.T) {
	for _, preVote := range []bool{true, false} { // without it, it comes back with a higher term
		virtual(t, cluster.Options{
			Servers: five, Config: quickPruning, Raft: func(c *raft.Config) { c.PreVoteDisabled = !preVote },
		}, func(t *testing.T, c *cluster.Cluster) {
			id := c.Followers()[0]
			c.Partition(id)
			c.List.SetStatus(autopilot.StatusFailed, id)
			c.Wait(time.Minute, gone(id))
			require.NoError(t, c.Apply([]byte("while it was away")))

			c.Heal()
			c.List.Set(autopilot.Server{ID: id, Address: c.Node(id).Address, Status: autopilot.StatusAlive})
			c.WaitForVoters(time.Minute, "a", "b", "c", "d", "e")
			// A higher term deposes the leader that adds it, and the next one may have to add it again.
			assert.Equal(t, []string{"remove " + string(id), "add " + string(id), "promote " + string(id)}, slices.Compact(c.Trace()))

			// The majority now needs its vote.
			others := slices.DeleteFunc(c.Followers(), func(other raft.ServerID) bool { return other == id })
			c.Kill(others[:2]...)
			assert.NoError(t, c.Apply([]byte("with its vote")))
		})
	}
}

func TestUnlistedLeaderHandsOverAndIsRemoved(t *testing.T) {
	virtual(t, cluster.Options{Servers: five, Config: quickPruning}, func(t *testing.T, c *cluster.Cluster) {
		old, heir := c.Leader(), c.Followers()[0]
		c.List.Drop(old.ID)
		c.Wait(time.Minute, gone(old.ID))
		assert.Equal(t, []string{"transfer " + string(heir), "remove " + string(old.ID)}, c.Trace())
		assert.Equal(t, raft.Follower, old.Raft.State(), "a leader that removes itself shuts down")
	})
}

func TestLiveVoteIsNotTakenOnRepliesThatAreOutOfDate(t *testing.T) {
	virtual(t, cluster.Options{Servers: five, Config: quickPruning}, func(t *testing.T, c *cluster.Cluster) {
		f := c.Followers()
		c.State()
		c.List.Drop(f[0])
		time.Sleep(2*time.Second - time.Millisecond)
		c.Kill(f[1], f[2]) // they still count as answering when the removal is due
		time.Sleep(time.Minute)
		assert.Empty(t, c.Trace())
		assert.NoError(t, c.Apply([]byte("x")))
	})
}

func TestTroubleWithRemoveFailedServerHoldsThatServerAlone(t *testing.T) {
	for name, trouble := range map[string]struct {
		call   func(context.Context) error
		reason string
	}{
		"it fails":         {func(context.Context) error { return errors.New("disk full") }, "disk full"},
		"it hangs":         {func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }, "has not returned"},
		"it has no effect": {func(context.Context) error { return nil }, "would be added again"},
	} {
		t.Run(name, func(t *testing.T) {
			var (
				troubled atomic.Pointer[raft.ServerID]
				calls    atomic.Int32
			)
			virtual(t, cluster.Options{Servers: five, Config: quickPruning, Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
				return delegate{List: l, remove: func(ctx context.Context, s autopilot.Server) error {
					if id := troubled.Load(); id != nil && *id == s.ID {
						calls.Add(1)
						return trouble.call(ctx)
					}
					return l.RemoveFailedServer(ctx, s)
				}}
			}}, func(t *testing.T, c *cluster.Cluster) {
				f := c.Followers()
				troubled.Store(&f[0])
				c.Kill(f[0])
				time.Sleep(time.Second)
				c.Kill(f[1])
				c.List.SetStatus(autopilot.StatusUnknown, f[0], f[1])

				c.Wait(6*time.Second, gone(f[1]))
				s := c.Wait(time.Second, held(f[0], autopilot.RuleDelegate))
				assert.Contains(t, holdOf(s, f[0], autopilot.RuleDelegate).Reason, trouble.reason)
				time.Sleep(time.Minute)
				assert.InDelta(t, 6, calls.Load(), 1, "it is tried again with back-off")

				troubled.Store(nil)
				c.Wait(2*time.Minute, gone(f[0]))
				assert.Equal(t, []string{"remove " + string(f[1]), "demote " + string(f[0]), "remove " + string(f[0])}, c.Trace())
			})
		})
	}
}

func TestServerThatReturnsWhileTheDelegateIsToldIsKept(t *testing.T) {
	var running atomic.Pointer[cluster.Cluster]
	virtual(t, cluster.Options{Servers: five, Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
		return delegate{List: l, remove: func(ctx context.Context, s autopilot.Server) error {
			running.Load().Heal()
			time.Sleep(time.Second)
			return l.RemoveFailedServer(ctx, s)
		}}
	}, Config: func(c *autopilot.Config) { c.DeadServerThreshold = time.Second }}, func(t *testing.T, c *cluster.Cluster) {
		running.Store(c)
		id := c.Followers()[0]
		c.Partition(id)
		c.List.SetStatus(autopilot.StatusFailed, id)
		time.Sleep(10 * time.Second)
		assert.Equal(t, []raft.ServerID{id}, c.List.Released())
		assert.True(t, server(c.State(), id).Stale)
		assert.Empty(t, c.Trace())
	})
}

func TestLaggingVotersVoteIsNotTakenOnRepliesThatAreOutOfDate(t *testing.T) {
	virtual(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		c.Kill("c")
		time.Sleep(45 * time.Second)
		require.NoError(t, c.Apply([]byte("x")))
		c.FillDisk("c") // so that it lags for now
		c.Restart("c")
		c.Wait(time.Second, is("c", func(s autopilot.ServerState) bool { return s.Answering && s.Lagging }))
		time.AfterFunc(5*time.Second, func() { c.MendDisk() })
		c.Kill("b", "d")
		time.Sleep(20 * time.Millisecond)
		c.List.SetStatus(autopilot.StatusLeft, "c")
		time.Sleep(time.Minute)
		assert.NoError(t, c.Apply([]byte("x")), "a, c and e are three of five")
	})
}
