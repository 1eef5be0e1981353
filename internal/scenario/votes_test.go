package scenario_test

import (
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

var four = cluster.Servers("a", "b", "c", "d")

func nonVoting(s autopilot.ServerState) bool { return s.Suffrage == autopilot.NonVoter }

// outlives requires writes to go on once some more servers are killed.
func outlives(t *testing.T, c *cluster.Cluster, ids ...raft.ServerID) {
	t.Helper()
	c.Kill(ids...)
	c.State()
	require.NoError(t, c.Apply([]byte("x")))
}

func TestFourVotersDropOneThatIsSilentOrStalled(t *testing.T) {
	for name, fault := range map[string]struct {
		begin  func(*cluster.Cluster, ...raft.ServerID)
		within time.Duration
	}{
		"silent":  {(*cluster.Cluster).Kill, 2 * threshold},
		"stalled": {(*cluster.Cluster).HangDisk, stall + 2*threshold},
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, cluster.Options{Servers: four, Pipes: true}, func(t *testing.T, c *cluster.Cluster) {
				lead(t, c, "a")
				writing(t, c, 100*time.Millisecond) // a stall shows only under writes
				fault.begin(c, "d")
				assert.Equal(t, 1, c.Wait(fault.within, is("d", nonVoting)).FailureTolerance)
				outlives(t, c, "a")
				c.MendDisk()
				c.Restart("a")
				c.Restart("d")
			})
		})
	}
}

func TestDeadVoterKeepsItsVoteAmongAnOddNumberOrAtMinQuorum(t *testing.T) {
	for _, o := range []cluster.Options{{Servers: five}, {Servers: four, Config: func(c *autopilot.Config) { c.MinQuorum = 4 }}} {
		virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
			lead(t, c, "a")
			changes := since(c)
			c.Kill("d")
			time.Sleep(time.Minute)
			assert.Empty(t, changes())
		})
	}
}

func TestVotesAreGivenInPairsTowardAnOddTarget(t *testing.T) {
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.TargetVoters = 5 }}, func(t *testing.T, c *cluster.Cluster) {
		c.Add(alive("d"))
		time.Sleep(time.Minute)
		assert.Equal(t, []string{"add d"}, c.Trace())
		assert.Contains(t, holdOf(c.State(), "d", autopilot.RulePair).Reason, "4 voters would survive no more failures than 3")

		c.Add(alive("e"))
		c.WaitForVoters(time.Minute, "a", "b", "c", "d", "e")
		assert.WithinDuration(t, when(t, c, "promote d"), when(t, c, "promote e"), threshold)
	})
}

func TestOneVoteIsGivenAloneBelowMinQuorum(t *testing.T) {
	virtual(t, cluster.Options{Servers: alone, Config: func(c *autopilot.Config) { c.TargetVoters = 3 }}, func(_ *testing.T, c *cluster.Cluster) {
		c.Add(alive("b"))
		c.WaitForVoters(time.Minute, "a", "b")
	})
}

// swapped runs a test on three voters, of which c has just restarted and been swapped for d. a leads.
func swapped(t *testing.T, test func(*testing.T, *cluster.Cluster)) {
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.TargetVoters = 3 }}, func(t *testing.T, c *cluster.Cluster) {
		c.Add(alive("d"))
		c.Wait(time.Second, is("d", healthy))
		lead(t, c, "a")
		c.Kill("c")
		c.WaitForVoters(2*threshold, "a", "b", "d")
		c.Restart("c")
		c.Wait(5*time.Second, is("c", healthy))
		test(t, c)
	})
}

func TestVoteComesBackAtOnceWhenNoFailureCanBeSpared(t *testing.T) {
	swapped(t, func(t *testing.T, c *cluster.Cluster) {
		assert.False(t, server(c.State(), "c").VoteNeeded, "the cluster can spare a voter as it is")
		c.Kill("d")
		s := c.WaitForVoters(2*threshold, "a", "b", "c")

		// Only the wait for the vote is waived.
		assert.False(t, server(s, "c").Stable)
		safe, reason := s.SafeToStop("b")
		assert.False(t, safe, reason)
		_, err := c.Leader().Autopilot.Reserve(t.Context(), c.List, "b", time.Minute, "")
		require.ErrorAs(t, err, new(autopilot.Hold))
		steps := c.State().Steps
		assert.Contains(t, steps[len(steps)-1].Reason, "without waiting to be stable")

		outlives(t, c, "a")
	})
}

func TestNextLeaderGivesBackAVoteThatTheLastOneTook(t *testing.T) {
	swapped(t, func(t *testing.T, c *cluster.Cluster) {
		require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "b"))
		time.Sleep(2 * threshold)
		c.Kill("d")
		c.WaitForVoters(2*threshold, "a", "b", "c")
		outlives(t, c, "b")
	})
}

func TestServerThatNeverVotedMustBeStableEvenWhenNoFailureCanBeSpared(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		c.Add(alive("d"))
		joined := c.Wait(time.Second, is("d", healthy)).Time
		c.Kill("c")
		c.WaitForVoters(time.Minute, "a", "b", "d")
		assert.WithinDuration(t, joined.Add(stabilization), when(t, c, "promote d"), 50*time.Millisecond)
	})
}

func TestVoteGoesBackToItsZoneAtOnceWhenItsHolderDies(t *testing.T) {
	threeZones(t, cluster.Options{}, []raft.ServerID{"a2"}, func(_ *testing.T, c *cluster.Cluster) {
		c.Kill("c1")
		c.WaitForVoters(time.Minute, "a1", "a2", "b1")
		pause(c, true)
		c.Restart("c1")
		c.Wait(time.Minute, is("c1", healthy))
		c.Kill("a2")
		c.Wait(2*threshold, is("a2", silent))
		pause(c, false)
		c.WaitForVoters(threshold, "a1", "b1", "c1")
	})
}

func TestVotesDoNotFollowEveryRestart(t *testing.T) {
	swapped(t, func(t *testing.T, c *cluster.Cluster) {
		changes := since(c)
		for range 15 {
			for _, id := range []raft.ServerID{"d", "c"} {
				c.Kill(id)
				time.Sleep(2 * time.Second)
				c.Restart(id)
				time.Sleep(2 * time.Second)
			}
		}
		assert.Equal(t, []string{"demote d", "promote c", "demote c", "promote d"}, changes(), "each has its vote back once")
	})
}
