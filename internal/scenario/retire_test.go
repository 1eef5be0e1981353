package scenario_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func retire(c *cluster.Cluster, ids ...raft.ServerID) {
	c.List.Configure(func(c *autopilot.Config) { c.Retired = ids })
}

func TestRetiredLeaderGoesAndStaysOutUntilThatIsUndone(t *testing.T) {
	threeZones(t, cluster.Options{}, []raft.ServerID{"a2"}, func(t *testing.T, c *cluster.Cluster) {
		changes := since(c)
		c.List.Configure(func(c *autopilot.Config) { c.CleanupDeadServers = false })
		retire(c, "a1")
		c.Wait(time.Second, gone("a1"))
		c.Wait(time.Minute, is("b1", stable))
		require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "b1"))
		time.Sleep(time.Minute)
		s := c.State()
		assert.True(t, s.Healthy)
		assert.Empty(t, s.Holds)
		assert.Contains(t, server(s, "a1").Reason, "retired")
		assertHeld(t, c.Leader().Autopilot.Add(t.Context(), "a1"), autopilot.RuleRetired, "retired")
		assert.Empty(t, c.List.Released(), "it is alive, so the Delegate is not told that it has failed")

		retire(c)
		c.Wait(time.Minute, is("a1", stable))
		assert.Equal(t, []string{"promote a2", "transfer a2", "demote a1", "remove a1", "transfer b1", "add a1"}, changes())
	})
}

func TestRetiredVoterThatCannotBeSparedWaitsForItsSuccessor(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		changes := since(c)
		retire(c, "c")
		s := c.Wait(time.Second, held("c", autopilot.RuleMinQuorum))
		assert.Contains(t, holdOf(s, "c", autopilot.RuleMinQuorum).Reason, "add a server")
		assert.True(t, s.Healthy)

		c.Add(alive("d"))
		s = c.Wait(time.Second, is("d", healthy))
		assert.Contains(t, holdOf(s, "c", autopilot.RuleMinQuorum).Reason, "it waits for d to get a vote")
		c.Wait(time.Minute, gone("c"))
		assert.Equal(t, []string{"add d", "promote d", "demote c", "remove c"}, changes())
	})
}

func TestRetiredServerThatIsDeadGoesWithoutItsGrace(t *testing.T) {
	virtual(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		c.Kill("e")
		c.List.SetStatus(autopilot.StatusFailed, "e")
		retire(c, "e")
		c.Wait(2*time.Second, gone("e"))
		assert.Equal(t, []raft.ServerID{"e"}, c.List.Released())
	})
}

func TestRetiredServerHasItsLeaveHookOnce(t *testing.T) {
	var calls atomic.Int32
	hook := autopilot.WithLeaveHook(func(ctx context.Context, _ autopilot.Server, _ []autopilot.Server) error {
		calls.Add(1)
		time.Sleep(3 * time.Second)
		return ctx.Err()
	})
	virtual(t, cluster.Options{Servers: five, Autopilot: []autopilot.Option{hook}}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		retire(c, "e")
		c.Wait(time.Second, held("e", autopilot.RuleHook))
		c.Wait(5*time.Second, gone("e"))
		assert.EqualValues(t, 1, calls.Load())
	})
}
