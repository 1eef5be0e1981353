package route_test

import (
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/route"
)

// write has the leader of the moment take a write at each interval, however many wait already.
func (c *routed) write(interval time.Duration) {
	var writer sync.WaitGroup
	c.t.Cleanup(writer.Wait)
	nodes := c.Nodes()
	writer.Go(func() {
		for ; c.t.Context().Err() == nil; time.Sleep(interval) {
			for _, n := range nodes {
				if n.Raft.State() == raft.Leader {
					n.Raft.Apply([]byte("x"), interval)
				}
			}
		}
	})
}

func TestAFollowerWhoseDiskOrFSMFailsGetsNoTraffic(t *testing.T) {
	for name, fault := range map[string]func(*routed, ...raft.ServerID){
		"hung disk": (*routed).HangDisk, "full disk": (*routed).FillDisk, "stuck FSM": (*routed).StickFSM,
	} {
		t.Run(name, func(t *testing.T) {
			withRouted(t, func(_ *testing.T, c *routed) {
				c.neverEmpty("", route.TagLeader)
				c.write(200 * time.Millisecond)
				victim := c.aVotingFollower()
				fault(c, victim, "r")
				for range 2 {
					time.Sleep(autopilot.DefaultStallThreshold + time.Second)
					c.expect(map[raft.ServerID]route.Status{victim: route.Critical, "r": route.Critical})
					time.Sleep(10 * time.Second) // past the transport's timeout
				}
				c.MendDisk()
				c.MendFSM()
				c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
				c.expect(map[raft.ServerID]route.Status{"r": route.Warning})
			})
		})
	}
}

func TestALeaderThatCannotServeIsLeftToThoseWhoNeedTheLeader(t *testing.T) {
	for name, fault := range map[string]func(*routed, ...raft.ServerID){"hung disk": (*routed).HangDisk, "stuck FSM": (*routed).StickFSM} {
		t.Run(name, func(t *testing.T) {
			withRouted(t, func(t *testing.T, c *routed) {
				c.neverEmpty("", route.TagReadReplica)
				c.List.Configure(func(config *autopilot.Config) { config.Paused = true })
				c.write(200 * time.Millisecond)
				old := c.Leader().ID
				fault(c, old)
				c.awaitUnhealthy(old)
				c.expect(map[raft.ServerID]route.Status{old: route.Warning})
				for _, feed := range c.feeds {
					anybody := route.NewPicker(feed, route.Query{})
					for range 100 {
						in, err := anybody.Pick()
						require.NoError(t, err)
						require.NotEqual(t, string(old), in.Node)
					}
					in, err := route.NewPicker(feed, route.Query{Tags: []string{route.TagLeader}}).Pick()
					require.NoError(t, err)
					assert.Equal(t, string(old), in.Node)
				}

				c.List.Configure(func(config *autopilot.Config) { config.Paused = false })
				c.Wait(time.Minute, func(s autopilot.State) bool { srv, _ := s.Server(old); return s.Leader != old && !srv.Healthy })
				c.Kill(old) // it may know of no leader, so its own Feed has no news
				c.expect(map[raft.ServerID]route.Status{old: route.Critical})
			})
		})
	}
}

func TestALeaderThatHasGivenWayGetsNoTrafficUnderTheNext(t *testing.T) {
	for name, fault := range map[string]func(*routed, ...raft.ServerID){"hung disk": (*routed).HangDisk, "stuck FSM": (*routed).StickFSM} {
		t.Run(name, func(t *testing.T) {
			withRouted(t, func(t *testing.T, c *routed) {
				c.neverEmpty("", route.TagReadReplica)
				c.write(200 * time.Millisecond)
				old, feed := c.Leader().ID, c.feeds["r"]
				fault(c, old)
				c.Wait(time.Minute, func(s autopilot.State) bool { return s.Leader != old })
				time.Sleep(time.Second)
				for range 70 {
					got, err := summary(feed)
					require.NoError(t, err)
					require.Equal(t, "critical voter", got[string(old)], c.Cluster)
					time.Sleep(100 * time.Millisecond)
				}
			})
		})
	}
}

func TestAClusterThatIsSlowOrFrozenEverywhereStaysInService(t *testing.T) {
	for name, fault := range map[string]func(*routed){
		"slow FSMs":      func(c *routed) { c.SlowFSM(150 * time.Millisecond) },
		"stuck FSMs":     func(c *routed) { c.StickFSM() },
		"hung disks":     func(c *routed) { c.HangDisk() },
		"slow disks":     func(c *routed) { c.SlowDisk(700 * time.Millisecond) },
		"crawling disks": func(c *routed) { c.SlowDisk(6 * time.Second) },
	} {
		t.Run(name, func(t *testing.T) {
			withRouted(t, func(t *testing.T, c *routed) {
				c.neverEmpty("", route.TagLeader, route.TagReadReplica)
				c.write(100 * time.Millisecond)
				fault(c)
				for range 250 {
					time.Sleep(100 * time.Millisecond)
					for id, feed := range c.feeds {
						unfit, reason := feed.Unfit(id)
						require.False(t, unfit, "%s: %s\n%s", id, reason, c.Cluster)
					}
				}
			})
		})
	}
}
