package scenario_test

import (
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"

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
