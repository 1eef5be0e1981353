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

func TestIdleLeaderMakesAPassInTenSeconds(t *testing.T) {
	for _, ids := range [][]raft.ServerID{{"a"}, {"a", "b", "c"}} {
		virtual(t, cluster.Options{Servers: cluster.Servers(ids...)}, func(t *testing.T, c *cluster.Cluster) {
			time.Sleep(30 * time.Second)
			before := c.Leader().Autopilot.Counters().Passes
			time.Sleep(time.Minute)
			assert.InDelta(t, 6, c.Leader().Autopilot.Counters().Passes-before, 1)
		})
	}
}

func TestLeaderAtRestFindsSilenceInTime(t *testing.T) {
	for phase := time.Duration(0); phase < time.Second; phase += 130 * time.Millisecond {
		virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
			lead(t, c, "a")
			time.Sleep(30*time.Second + phase)
			c.Kill("c")
			time.Sleep(autopilot.DefaultConfig().LastContactThreshold + time.Millisecond)
			assert.False(t, server(c.State(), "c").Answering)
		})
	}
}

func TestLeaderDoesNotRestWhileAHookRuns(t *testing.T) {
	hook := autopilot.WithJoinHook(func(context.Context, autopilot.Server, []autopilot.Server) error {
		time.Sleep(2 * time.Second)
		return nil
	})
	virtual(t, cluster.Options{Autopilot: []autopilot.Option{hook}}, func(t *testing.T, c *cluster.Cluster) {
		pause(c, true)
		require.NoError(t, c.Leader().Raft.AddNonvoter("x", c.Add(alive("x")).Address, 0, 0).Error())
		time.Sleep(time.Minute)
		pause(c, false)
		c.Wait(200*time.Millisecond, held("x", autopilot.RuleHook))
		c.Wait(2500*time.Millisecond, is("x", voting))
	})
}
