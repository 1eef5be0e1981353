package monitor_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestHungCallMakesOnlyThatServerUnhealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			running atomic.Pointer[cluster.Cluster]
			hung    atomic.Pointer[raft.ServerID]
			stuck   atomic.Int32
		)
		release := make(chan struct{})
		rpc := monitor.Poll(func(_ context.Context, m raft.Server) (autopilot.Stats, error) {
			if id := hung.Load(); id != nil && *id == m.ID {
				stuck.Add(1)
				<-release // deaf to its context
			}
			if running.Load() == nil {
				return autopilot.Stats{}, errors.New("starting")
			}
			r := running.Load().Node(m.ID).Raft
			return autopilot.Stats{ID: m.ID, Term: r.CurrentTerm(), LastIndex: r.LastIndex()}, nil
		})
		c := cluster.Start(t, cluster.Options{
			Servers: cluster.Servers("a", "b", "c", "d"),
			Config:  func(c *autopilot.Config) { c.MinQuorum = 4 }, // or the silent voter would be demoted
			Monitor: func(*cluster.Node) autopilot.Monitor { return rpc },
		})
		running.Store(c)
		c.WaitForVoters(time.Second, "a", "b", "c", "d")

		victim := c.Followers()[0]
		hung.Store(&victim)
		c.Add(autopilot.Server{ID: "e"})
		time.Sleep(11 * time.Second)
		for _, s := range c.State().Servers {
			assert.Equal(t, s.ID != victim, s.Healthy, s.ID)
		}
		assert.Equal(t, []string{"add e", "promote e"}, c.Trace())
		assert.EqualValues(t, 1, stuck.Load(), "calls do not pile up")

		close(release)
		c.WaitForVoters(time.Second, "a", "b", "c", "d", "e")
	})
}
