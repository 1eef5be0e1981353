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

// crowd has so many clients write one after another, until the test ends.
func crowd(t *testing.T, c *cluster.Cluster, clients int) {
	for i := range clients {
		go func() {
			time.Sleep(time.Duration(i) * time.Millisecond)
			for t.Context().Err() == nil {
				if c.Apply([]byte("x")) != nil {
					time.Sleep(10 * time.Millisecond)
				}
			}
		}()
	}
	t.Cleanup(func() { time.Sleep(time.Second) }) // for them to see the end
}

// slowEverywhere are the ways in which all servers are slow alike, and none is at fault.
var slowEverywhere = map[string]func(*testing.T, *cluster.Cluster){
	"100 writers and a 10 ms FSM": func(t *testing.T, c *cluster.Cluster) {
		c.SlowFSM(10 * time.Millisecond)
		crowd(t, c, 100)
	},
	"300 ms disks": func(t *testing.T, c *cluster.Cluster) {
		c.SlowDisk(300 * time.Millisecond)
		newClient(t, c)
	},
}

func TestClusterThatIsSlowEverywhereIsLeftAloneAndCanBeOperated(t *testing.T) {
	for name, slow := range slowEverywhere {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			piped(t, threeOfMany, standbyD, func(t *testing.T, c *cluster.Cluster) {
				changes, term := since(c), c.State().Term
				slow(t, c)
				for range 200 {
					time.Sleep(100 * time.Millisecond)
					require.True(t, c.State().Healthy)
				}
				assert.Empty(t, changes())
				assert.Equal(t, term, c.State().Term)

				drain(c, "c")
				c.WaitForVoters(7*time.Second, "a", "b", "d")

				ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
				defer cancel()
				assert.NoError(t, c.Node("a").Autopilot.HandOver(ctx))
				assert.True(t, ledByAnother(c.State()))
			})
		})
	}
}

// Without WatchDisk, raft's in-memory transport cannot carry a follower's backlog. Nor can an earlier release, or a Poll
// that does not ask for it.
func TestLeaderThatCannotSeeTheOthersFSMsGivesWayOnlyIfItsOwnIsStuck(t *testing.T) {
	t.Parallel()
	for name, o := range map[string]cluster.Options{
		"in memory":                  {UnwatchedDisks: true, Unmanaged: []raft.ServerID{"b", "c"}},
		"the others do not tell yet": {Pipes: true, Unmanaged: []raft.ServerID{"b", "c"}},
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
				for c.Leader().ID != "a" {
					_ = c.Leader().Raft.LeadershipTransferToServer("a", c.Node("a").Address).Error() // the loop sees to it
					time.Sleep(time.Second)
				}
				changes := since(c)
				c.SlowFSM(30 * time.Millisecond)
				crowd(t, c, 40)
				time.Sleep(20 * time.Second)
				assert.True(t, c.State().Healthy)
				assert.True(t, server(c.State(), "a").Backlogged)
				assert.Empty(t, changes())

				c.MendFSM()
				c.SlowFSM(100*time.Millisecond, "b", "c")
				c.StickFSM("a")
				time.Sleep(stall + 2*time.Second)
				assert.NotEqual(t, c.Node("a"), c.Leader())
			})
		})
	}
}

func TestClusterThatFreezesEverywhereMovesNothing(t *testing.T) {
	for name, freeze := range map[string]func(*cluster.Cluster){
		"disks": func(c *cluster.Cluster) {
			c.HangDisk()
			time.Sleep(time.Minute)
			c.MendDisk()
		},
		"disks, which then crawl": func(c *cluster.Cluster) {
			c.HangDisk()
			time.Sleep(30 * time.Second)
			c.SlowDisk(2 * time.Second)
			time.Sleep(30 * time.Second)
			c.MendDisk()
		},
		"the followers' disks": func(c *cluster.Cluster) {
			c.HangDisk(c.Followers()...)
			time.Sleep(time.Minute)
			c.MendDisk()
		},
		"FSMs": func(c *cluster.Cluster) {
			c.StickFSM()
			time.Sleep(30 * time.Second)
			c.MendFSM()
		},
		"FSMs, until raft's loop is blocked": func(c *cluster.Cluster) {
			c.StickFSM()
			time.Sleep(90 * time.Second)
			c.MendFSM()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			piped(t, threeOfMany, standbyD, func(t *testing.T, c *cluster.Cluster) {
				newClient(t, c)
				changes, term := since(c), c.State().Term
				freeze(c)
				time.Sleep(30 * time.Second)
				assert.Empty(t, changes())
				assert.Equal(t, term, c.State().Term)
				assert.True(t, c.State().Healthy)
			})
		})
	}
}

func TestHandOverDoesNotWaitOutTheBackOffOfAFailedTransfer(t *testing.T) {
	var c *cluster.Cluster
	piped(t, cluster.Options{BeforeChange: func(ch cluster.Change) {
		if ch.String() == "transfer b" {
			c.Partition("b")
		}
	}}, nil, func(t *testing.T, started *cluster.Cluster) {
		c = started
		leader := c.Leader().Autopilot
		require.Error(t, leader.Transfer(t.Context(), "b"))
		time.Sleep(time.Second) // until raft's call to b has timed out
		var h autopilot.Hold
		require.ErrorAs(t, leader.Transfer(t.Context(), "c"), &h)
		require.Greater(t, time.Until(h.Until), time.Second)

		began := time.Now()
		assert.NoError(t, leader.HandOver(t.Context()))
		assert.Less(t, time.Since(began), 100*time.Millisecond)
	})
}

func TestHandOverSettlesForAVoterWithABacklog(t *testing.T) {
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		newClient(t, c)
		c.Kill("c")
		c.SlowFSM(time.Second, "b")
		c.Wait(time.Minute, is("b", func(s autopilot.ServerState) bool { return !s.Healthy }))

		leader := c.Leader().Autopilot
		require.Error(t, leader.Transfer(t.Context(), ""))
		assert.NoError(t, leader.HandOver(t.Context()))
		assert.Equal(t, c.Node("b"), c.Leader())
	})
}
