package scenario_test

import (
	"context"
	"errors"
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

func assertHeld(t *testing.T, err error, rule autopilot.Rule, reason string) {
	t.Helper()
	var h autopilot.Hold
	require.ErrorAs(t, err, &h)
	assert.Equal(t, rule, h.Rule)
	assert.Contains(t, h.Reason, reason)
}

func TestRemoveByHandSkipsTheWaitsButNotTheGuard(t *testing.T) {
	virtual(t, cluster.Options{
		Servers: five, Config: func(c *autopilot.Config) { c.CleanupDeadServers, c.Paused = false, true },
		Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate { return quiet{l} },
	}, func(t *testing.T, c *cluster.Cluster) {
		leader, f, ctx := c.Leader(), c.Followers(), t.Context()
		pilot := leader.Autopilot
		require.ErrorIs(t, pilot.Remove(ctx, "nobody"), autopilot.ErrUnknownServer)
		assertHeld(t, pilot.Remove(ctx, leader.ID), autopilot.RuleLeader, "transfer leadership first")

		c.Kill(f[0])
		c.Wait(time.Second, is(f[0], silent))
		assertHeld(t, pilot.Remove(ctx, f[1]), autopilot.RuleLastSpare, "another failure")
		require.NoError(t, pilot.Remove(ctx, f[0]))
		require.NoError(t, pilot.Remove(ctx, f[1]))
		assertHeld(t, pilot.Remove(ctx, f[2]), autopilot.RuleMinQuorum, "MinQuorum is 3")
		assert.Equal(t, f[:2], c.List.Released())

		c.List.Configure(func(c *autopilot.Config) { c.MinQuorum = 2 }) // it counts at once, with no signal
		require.NoError(t, pilot.Remove(ctx, f[2]))
		assert.Equal(t, removals(f[:3]...), c.Trace())
	})
}

func TestRemoveByHandIsRefusedIfTheServerStaysListed(t *testing.T) {
	for reason, answer := range map[string]error{"would be added again": nil, "read-only": errors.New("read-only")} {
		virtual(t, cluster.Options{Servers: five, Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
			return delegate{List: l, remove: func(context.Context, autopilot.Server) error { return answer }}
		}}, func(t *testing.T, c *cluster.Cluster) {
			assertHeld(t, c.Leader().Autopilot.Remove(t.Context(), c.Followers()[0]), autopilot.RuleDelegate, reason)
			time.Sleep(time.Minute)
			assert.Empty(t, c.Changes())
			assert.Empty(t, c.State().Holds)
		})
	}
}

func TestRemovalsByHandAtOnceAreGuardedOneByOne(t *testing.T) {
	virtual(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		var (
			callers sync.WaitGroup
			removed atomic.Int32
		)
		for _, id := range c.Followers() {
			callers.Go(func() {
				if c.Leader().Autopilot.Remove(t.Context(), id) == nil {
					removed.Add(1)
				}
			})
		}
		callers.Wait()
		assert.EqualValues(t, 2, removed.Load())
		assert.Len(t, c.List.Released(), 2)
	})
}

func TestRequestGivenUpOnIsNotCarriedOutLater(t *testing.T) {
	virtual(t, cluster.Options{Servers: five, Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
		return delegate{List: l, config: func(ctx context.Context) (autopilot.Config, error) {
			time.Sleep(300 * time.Millisecond)
			return l.Config(ctx)
		}}
	}}, func(t *testing.T, c *cluster.Cluster) {
		c.State()
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, c.Leader().Autopilot.Remove(ctx, c.Followers()[0]), context.DeadlineExceeded)
		time.Sleep(10 * time.Second)
		assert.Empty(t, c.Changes())
		assert.Empty(t, c.List.Released())
		c.Kill("a", "b", "c", "d", "e")
		time.Sleep(time.Second) // for the last slow call
	})
}

func TestTransferByHand(t *testing.T) {
	virtual(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		leader, f, ctx := c.Leader(), c.Followers(), t.Context()
		pilot := leader.Autopilot
		standby(c, "x")
		require.NoError(t, pilot.Transfer(ctx, leader.ID))
		require.ErrorIs(t, pilot.Transfer(ctx, "nobody"), autopilot.ErrUnknownServer)
		assertHeld(t, pilot.Transfer(ctx, "x"), autopilot.RuleLeader, "has no vote")

		c.Kill(f[0]) // it still counts as healthy
		time.Sleep(time.Millisecond)
		assertHeld(t, pilot.Transfer(ctx, f[0]), autopilot.RuleLeader, "has not replied")
		assert.Equal(t, []string{"add x"}, c.Trace())

		require.NoError(t, pilot.Transfer(ctx, ""))
		assert.Equal(t, f[1], c.Leader().ID)
	})
}

func TestTransferByHandNeedsNoDelegate(t *testing.T) {
	var d atomic.Pointer[distortion]
	virtual(t, cluster.Options{Delegate: distorted(&d)}, func(t *testing.T, c *cluster.Cluster) {
		leader, f := c.Leader(), c.Followers()
		c.State()
		hang := distortion(func(ctx context.Context, _ []autopilot.Server) ([]autopilot.Server, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		})
		d.Store(&hang)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.NoError(t, leader.Autopilot.Transfer(ctx, f[1]))
		assert.Equal(t, f[1], c.Leader().ID)
	})
}

func TestFailedTransferIsNotRepeatedAtOnce(t *testing.T) {
	var (
		running atomic.Pointer[cluster.Cluster]
		once    sync.Once
	)
	virtual(t, cluster.Options{Servers: five, BeforeChange: func(ch cluster.Change) {
		once.Do(func() { running.Load().Kill(ch.ID) })
	}}, func(t *testing.T, c *cluster.Cluster) {
		running.Store(c)
		pilot, f := c.Leader().Autopilot, c.Followers()
		err := pilot.Transfer(t.Context(), f[0])
		require.Error(t, err)
		assert.NotErrorIs(t, err, raft.ErrLeadershipLost)
		assertHeld(t, pilot.Transfer(t.Context(), f[1]), autopilot.RuleRetry, "the last transfer failed")
		time.Sleep(5 * time.Second)
		assert.NoError(t, pilot.Transfer(t.Context(), f[1]))
	})
}

// Raft makes the next leader a candidate, and only then notes that it was asked to stand.
func TestHeartbeatDoesNotUndoATransfer(t *testing.T) {
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		a := c.Node("a")
		c.Node("b").Raft.RegisterObserver(raft.NewObserver(nil, false, func(o *raft.Observation) bool {
			if o.Data == raft.Candidate {
				a.Raft.VerifyLeader() // which sends heartbeats
				time.Sleep(time.Millisecond)
			}
			return false
		}))
		require.NoError(t, a.Autopilot.Transfer(t.Context(), "b"))
	})
}
