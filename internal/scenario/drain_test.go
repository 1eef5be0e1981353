package scenario_test

import (
	"context"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestDrainedLeaderHandsOverAndStaysAMember(t *testing.T) {
	threeZones(t, cluster.Options{}, []raft.ServerID{"a2"}, func(t *testing.T, c *cluster.Cluster) {
		changes := since(c)
		c.List.Configure(func(c *autopilot.Config) { c.Drained = []raft.ServerID{"gone", "a1"} })
		s := c.WaitForVoters(time.Second, "a2", "b1", "c1")
		assert.True(t, server(s, "a1").Draining)
		assert.True(t, server(s, "a1").Healthy)

		c.List.Configure(func(c *autopilot.Config) { c.Drained = nil })
		time.Sleep(time.Minute)
		assert.Equal(t, []string{"promote a2", "transfer a2", "demote a1"}, changes(), "and nothing moves back for no gain")
	})
}

func TestHandOver(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		leader, f := c.Leader(), c.Followers()
		require.NoError(t, c.Node(f[0]).Autopilot.HandOver(t.Context()))
		assert.Empty(t, c.Changes())

		c.List.Configure(func(c *autopilot.Config) { c.Drained = f })
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		start, err := time.Now(), leader.Autopilot.HandOver(ctx)
		assert.Equal(t, 2*time.Second, time.Since(start))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		assertHeld(t, err, autopilot.RuleLeader, "no healthy voter")

		time.AfterFunc(time.Second, func() { c.List.Configure(func(c *autopilot.Config) { c.Drained = f[:1] }) })
		require.NoError(t, leader.Autopilot.HandOver(t.Context()))
		assert.Equal(t, f[1], c.Leader().ID)
	})
}

func TestOnlyVoterDoesNotWaitToHandOver(t *testing.T) {
	virtual(t, cluster.Options{Servers: alone}, func(t *testing.T, c *cluster.Cluster) {
		assertHeld(t, c.Leader().Autopilot.HandOver(t.Context()), autopilot.RuleLeader, "no healthy voter")
	})
}

func TestSafeToStop(t *testing.T) {
	virtual(t, cluster.Options{Servers: five, Config: func(c *autopilot.Config) { c.TargetVoters = 5 }}, func(t *testing.T, c *cluster.Cluster) {
		c.Add(alive("x"))
		c.Wait(time.Second, is("x", healthy))
		lead(t, c, "a")
		pause(c, true)
		check := func(want bool, why string, ids ...raft.ServerID) {
			t.Helper()
			safe, reason := c.State().SafeToStop(ids...)
			assert.Equal(t, want, safe, reason)
			assert.Contains(t, reason, why)
		}
		check(true, "3 stable voters of 5 would remain, and a majority is 3", "b", "c", "c", "x")
		check(true, `"a" leads`, "a")
		check(false, "2 stable voters of 5", "b", "c", "d")
		check(false, `there is no server "z"`, "b", "z")

		c.Kill("e")
		c.Wait(time.Second, is("e", silent))
		check(false, `"e" is unhealthy, as it has not replied`, "b", "c")
		check(true, "3 stable voters", "b", "e")

		c.Restart("e")
		c.Wait(time.Minute, is("e", healthy))
		check(false, `"e" is healthy but not yet stable`, "b", "c")
		check(true, "no voter would stop", "x")
		time.Sleep(stabilization)
		check(true, "3 stable voters", "b", "c")
	})
}
