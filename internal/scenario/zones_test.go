package scenario_test

import (
	"fmt"
	"strings"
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

// The defaults of LastContactThreshold, ServerStabilizationTime and StallThreshold.
const (
	threshold     = 500 * time.Millisecond
	stabilization = 10 * time.Second
	stall         = autopilot.DefaultStallThreshold
)

// zoned returns servers whose zone is the first letter of their ID.
func zoned(version string, ids ...raft.ServerID) []autopilot.Server {
	servers := cluster.Servers(ids...)
	for i := range servers {
		servers[i].Version, servers[i].Tags = version, map[string]string{"zone": string(ids[i][:1])}
	}
	return servers
}

// threeZones runs a test on the voters a1, b1 and c1 and the given standbys, all stable, with a1
// leading and a client writing.
func threeZones(t *testing.T, o cluster.Options, standbys []raft.ServerID, test func(*testing.T, *cluster.Cluster)) {
	t.Helper()
	o.Servers, o.Config = zoned("1.0.0", "a1", "b1", "c1"), func(c *autopilot.Config) { c.ZoneTag = "zone" }
	virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
		writing(t, c, 100*time.Millisecond)
		for _, s := range zoned("1.0.0", standbys...) {
			c.Add(s)
		}
		c.Wait(time.Second, func(s autopilot.State) bool { return len(s.With(autopilot.NonVoter)) == len(standbys) })
		lead(t, c, "a1")
		test(t, c)
	})
}

var oneStandbyEach = []raft.ServerID{"a2", "b2", "c2"}

func TestZoneLosesItsVoterThenItsStandbyAndComesBack(t *testing.T) {
	for name, zone := range map[string]string{"a follower's zone": "c", "the leader's zone": "a"} {
		t.Run(name, func(t *testing.T) {
			threeZones(t, cluster.Options{}, oneStandbyEach, func(t *testing.T, c *cluster.Cluster) {
				s := c.State()
				assert.Equal(t, 4, s.OptimisticFailureTolerance)
				assert.Equal(t, autopilot.Zone{Name: "b", Servers: []raft.ServerID{"b1", "b2"}, Voters: []raft.ServerID{"b1"}, FailureTolerance: 1}, s.Zones[1])
				assert.Equal(t, autopilot.TypeZoneVoter, server(s, "b1").NodeType)
				assert.Equal(t, autopilot.TypeZoneStandby, server(s, "b2").NodeType)
				voter, standby, changes := raft.ServerID(zone+"1"), raft.ServerID(zone+"2"), since(c)

				c.Kill(voter)
				c.Leader()
				s = c.Wait(threshold+100*time.Millisecond, is(standby, voting)) // even a new leader does not wait for stability
				assert.Equal(t, 1, s.FailureTolerance)

				c.Wait(time.Minute, is("b2", stable))
				c.Kill(standby)
				time.Sleep(stabilization)
				assert.Len(t, changes(), 2, "the vote is not lent for a blip")
				s = c.Wait(time.Second, func(s autopilot.State) bool { return !is(standby, voting)(s) && s.FailureTolerance == 1 })
				borrower := s.Steps[len(s.Steps)-1].ID
				assert.Equal(t, autopilot.TypeZoneExtraVoter, server(s, borrower).NodeType)

				c.Restart(voter)
				c.Wait(time.Minute, func(s autopilot.State) bool { return is(voter, voting)(s) && !is(borrower, voting)(s) })
				c.Restart(standby)
				time.Sleep(time.Minute)
				assert.Equal(t, strings.Split(fmt.Sprintf("demote %s,promote %s,demote %[2]s,promote %[3]s,promote %[1]s,demote %[3]s",
					voter, standby, borrower), ","), changes())
			})
		})
	}
}

func TestStandbyVotesWithinTheThresholdPlus100ms(t *testing.T) {
	for phase := time.Duration(0); phase < 200*time.Millisecond; phase += 40 * time.Millisecond {
		threeZones(t, cluster.Options{}, oneStandbyEach, func(t *testing.T, c *cluster.Cluster) {
			time.Sleep(phase)
			c.Kill("b1")
			killed := time.Now()
			s := c.Wait(time.Second, is("b2", voting))
			assert.LessOrEqual(t, s.Steps[len(s.Steps)-1].Time.Sub(killed), threshold+100*time.Millisecond)
		})
	}
}

func TestZoneThatDiesDuringTheSwapCostsNoLeader(t *testing.T) {
	survives := func(t *testing.T, c *cluster.Cluster, kill func()) {
		term := c.State().Term
		kill()
		s := c.WaitForVoters(stabilization+3*time.Second, "a1", "a2", "b1")
		assert.Equal(t, term, s.Term)
		assert.NoError(t, c.Apply([]byte("x")))
	}

	// The voter is missed 400 to 500 ms after its death, so these fall before, around and after the swap.
	for _, ms := range []int{-100, 0, 100, 300, 400, 450, 500, 600} {
		t.Run(fmt.Sprintf("the standby dies after %d ms", ms), func(t *testing.T) {
			threeZones(t, cluster.Options{}, oneStandbyEach, func(t *testing.T, c *cluster.Cluster) {
				survives(t, c, func() {
					first, second := raft.ServerID("c1"), raft.ServerID("c2")
					if ms < 0 {
						first, second = second, first
					}
					c.Kill(first)
					time.Sleep((time.Duration(ms) * time.Millisecond).Abs())
					c.Kill(second)
				})
			})
		})
	}

	for _, half := range []string{"demote c1", "promote c2"} {
		t.Run("the standby dies just before "+half, func(t *testing.T) {
			var (
				running atomic.Pointer[cluster.Cluster]
				once    sync.Once
			)
			threeZones(t, cluster.Options{BeforeChange: func(ch cluster.Change) {
				if ch.String() == half {
					once.Do(func() { running.Load().Kill("c2") })
				}
			}}, oneStandbyEach, func(t *testing.T, c *cluster.Cluster) {
				running.Store(c)
				survives(t, c, func() { c.Kill("c1") })
				assert.False(t, c.Node("c2").Up())
			})
		})
	}
}

// flapping takes c1 down for 1 s in every 12, for ten minutes.
func flapping(c *cluster.Cluster) {
	for range long(10*time.Minute) / (12 * time.Second) {
		next := time.Now().Add(12 * time.Second)
		c.Kill("c1")
		time.Sleep(time.Second)
		c.Restart("c1")
		time.Sleep(time.Until(next))
	}
}

func TestFlappingVoterThatIsAloneInItsZoneKeepsItsVote(t *testing.T) {
	t.Parallel()
	threeZones(t, cluster.Options{}, []raft.ServerID{"a2"}, func(t *testing.T, c *cluster.Cluster) {
		changes := since(c)
		flapping(c)
		assert.Empty(t, changes())
	})
}

func TestZoneKeepsItsVoteThroughBlipsOfItsLink(t *testing.T) {
	t.Parallel()
	threeZones(t, cluster.Options{Pipes: true}, oneStandbyEach, func(t *testing.T, c *cluster.Cluster) {
		changes := since(c)
		for range 6 {
			c.Partition("b1", "b2")
			time.Sleep(700 * time.Millisecond)
			s := c.State()
			assert.Equal(t, server(s, "b1").UnresponsiveSince.Add(stabilization), holdOf(s, "b1", autopilot.RuleGrace).Until)
			assert.Equal(t, holdOf(s, "b1", autopilot.RuleGrace).Until, holdOf(s, "a2", autopilot.RuleGrace).Until, "the promotion is held too")
			c.Heal()
			time.Sleep(long(100 * time.Second))
		}
		assert.Empty(t, changes())

		c.Kill("a1", "a2")
		c.Leader()
		assert.NoError(t, c.Apply([]byte("x")), "the cluster outlives a zone")
	})
}

func TestLentVoteGoesBackAtOnceAndThenAfterThePlainWaitHoweverOftenItWasLent(t *testing.T) {
	t.Parallel()
	threeZones(t, cluster.Options{}, []raft.ServerID{"a2"}, func(t *testing.T, c *cluster.Cluster) {
		for _, wait := range []time.Duration{0, stabilization, stabilization, stabilization} {
			c.Kill("c1")
			lost := c.Wait(time.Second, is("c1", silent)).Time
			c.Wait(stabilization+time.Second, is("a2", voting))
			assert.WithinDuration(t, lost.Add(stabilization), when(t, c, "demote c1"), 50*time.Millisecond)

			c.Restart("c1")
			back := c.Wait(time.Minute, is("c1", healthy)).Time
			c.WaitForVoters(stabilization+time.Second, "a1", "b1", "c1")
			if wait == 0 {
				assert.WithinDuration(t, back, when(t, c, "promote c1"), 2*time.Second, "it waits only for its FSM to replay")
			} else {
				assert.WithinDuration(t, back.Add(wait), when(t, c, "promote c1"), 50*time.Millisecond)
			}
			c.Wait(time.Minute, is("a2", stable))
		}
	})
}

func TestFlappingVoterWithTheHighestPriorityCausesFewTransfers(t *testing.T) {
	t.Parallel()
	threeZones(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		changes := since(c)
		c.List.Edit("c1", func(s *autopilot.Server) { s.LeaderPriority = 1 })
		c.Wait(time.Second, func(s autopilot.State) bool { return s.Leader == "c1" })
		flapping(c)
		t.Log(changes())
		assert.LessOrEqual(t, len(changes()), 4)
	})
}

func TestTopologyIsSwitchedOnARunningCluster(t *testing.T) {
	virtual(t, cluster.Options{Servers: zoned("", "a1", "a2", "b1", "b2", "c1")}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a2")
		replica := zoned("", "d1")[0]
		replica.ReadReplica = true
		c.Add(replica)

		c.List.Configure(func(c *autopilot.Config) { c.ZoneTag = "zone" })
		c.WaitForVoters(time.Second, "a2", "b1", "c1")
		c.List.Configure(func(c *autopilot.Config) { c.TargetVoters = 4 })
		c.WaitForVoters(time.Second, "a1", "a2", "b1", "c1")
		c.List.Configure(func(c *autopilot.Config) { c.TargetVoters, c.ZoneTag = 0, "" })
		time.Sleep(time.Minute)
		s := c.WaitForVoters(time.Second, "a1", "a2", "b1", "b2", "c1")

		assert.Empty(t, s.Zones)
		assert.Equal(t, autopilot.TypeVoter, server(s, "a1").NodeType)
		assert.Equal(t, autopilot.TypeReadReplica, server(s, "d1").NodeType)
		require.Equal(t, raft.ServerID("a2"), s.Leader)
	})
}

// Gossip lists so the members that it has not heard of since a cold start.
func TestFailedMembersWithoutTagsAreNoZones(t *testing.T) {
	threeZones(t, cluster.Options{}, oneStandbyEach, func(t *testing.T, c *cluster.Cluster) {
		changes := since(c)
		c.Kill("b2", "c2")
		for _, id := range []raft.ServerID{"b2", "c2"} {
			c.List.Edit(id, func(s *autopilot.Server) { s.Status, s.Tags = autopilot.StatusFailed, nil })
		}
		time.Sleep(3 * stabilization)
		assert.Empty(t, changes())
	})
}
