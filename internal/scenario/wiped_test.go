package scenario_test

import (
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func leaders(c *cluster.Cluster) (ids []raft.ServerID) {
	for _, n := range c.Nodes() {
		if n.Up() && n.Raft.State() == raft.Leader {
			ids = append(ids, n.ID)
		}
	}
	return ids
}

func hasKey(t *testing.T, c *cluster.Cluster) bool {
	require.NoError(t, c.Leader().Raft.Barrier(0).Error())
	return slices.ContainsFunc(c.Leader().FSM.(*raft.MockFSM).Logs(), func(command []byte) bool { return string(command) == "key" })
}

// forget leaves a, which is down, as the only server that has an acknowledged write.
func forget(t *testing.T, c *cluster.Cluster) {
	lead(t, c, "a")
	c.Kill("c")
	require.NoError(t, c.Apply([]byte("key")))
	c.Kill("a", "b")
	c.Wipe("b")
	c.Restart("c")
}

func TestWipedVoterElectsNobodyWhoLacksAWrite(t *testing.T) {
	for name, o := range map[string]cluster.Options{
		"in memory":        {},
		"pipes":            {Pipes: true},
		"without pre-vote": {Pipes: true, Raft: func(c *raft.Config) { c.PreVoteDisabled = true }},
	} {
		t.Run(name, func(t *testing.T) {
			var log logBook
			o.Logger = log.logger()
			virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
				forget(t, c)
				time.Sleep(30 * time.Second)
				c.Restart("b") // with the term and the vote that it has stored meanwhile
				time.Sleep(30 * time.Second)
				require.Empty(t, leaders(c))

				s := c.Node("c").Autopilot.Standing()
				assert.Equal(t, []raft.ServerID{"a"}, s.Unreachable)
				assert.Equal(t, []raft.ServerID{"b"}, s.EmptyVoters)
				assert.Contains(t, s.Reason, "it cannot reach a; b started with an empty disk")
				assert.Contains(t, c.Node("b").Autopilot.Standing().Reason, "this server started with an empty disk")
				assert.Positive(t, log.count(`c: no leader: reason="it cannot reach a; b started`))
				assert.Positive(t, log.count(`b: no leader: reason="this server started`))

				c.Restart("a")
				assert.True(t, hasKey(t, c))
				c.Wait(time.Minute, allStable)
				assert.Equal(t, autopilot.Standing{
					Term: c.State().Term, LastTerm: c.State().Term, LastIndex: c.Leader().Raft.LastIndex(), Identity: "test",
				}, c.Node("b").Autopilot.Standing())
			})
		})
	}
}

func TestWithoutWatchDiskAWipedVoterLosesTheWrite(t *testing.T) {
	virtual(t, cluster.Options{UnwatchedDisks: true}, func(t *testing.T, c *cluster.Cluster) {
		forget(t, c)
		assert.False(t, hasKey(t, c))
	})
}

func TestWipedVoterBesideAMajorityCatchesUpAndVotesAgain(t *testing.T) {
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		cl := newClient(t, c)
		require.NoError(t, c.Apply([]byte("key")))
		c.Wipe("b")
		time.Sleep(5 * time.Second)
		assert.Zero(t, cl.outage())

		c.Kill("a")
		assert.True(t, hasKey(t, c))
	})
}

func TestSoundMajorityNeedsNoWipedVoter(t *testing.T) {
	piped(t, cluster.Options{Servers: five}, nil, func(t *testing.T, c *cluster.Cluster) {
		require.NoError(t, c.Apply([]byte("key")))
		c.Kill("a")
		c.Wipe("b")
		assert.True(t, hasKey(t, c))
	})
}

func TestHalfOfTheVotersWipedWaitForARecovery(t *testing.T) {
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		require.NoError(t, c.Apply([]byte("key")))
		c.Kill("a", "b", "c")
		c.Wipe("b")
		c.Wipe("c")
		c.Restart("a")
		time.Sleep(time.Minute)
		require.Empty(t, leaders(c))
		assert.Equal(t, "b, c started with an empty disk, and may have forgotten acknowledged writes; the other voters are no majority, "+
			"so the cluster waits for a recovery by hand; run autopilot recover", c.Node("a").Autopilot.Standing().Reason)

		c.Recover("a")
		c.WaitForVoters(time.Minute, "a", "b", "c")
		assert.True(t, hasKey(t, c))
	})
}

// halfRefilled wipes b, and kills the others when it has only the start of the log.
func halfRefilled(t *testing.T, c *cluster.Cluster) {
	c.Kill("b")
	c.SlowDisk(time.Second, "b")
	b := c.Wipe("b")
	c.Wait(time.Minute, func(autopilot.State) bool { return b.Raft.LastIndex() > 0 })
	c.Kill("a", "c")
	c.MendDisk()
	require.Less(t, b.Raft.LastIndex(), uint64(200))
}

func write(t *testing.T, c *cluster.Cluster, n int) {
	for range n {
		require.NoError(t, c.Apply([]byte("x")))
	}
}

func TestHalfRefilledVoterDoesNotCountItsOwnVote(t *testing.T) {
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		c.HangDisk("c") // so that b will have the longer log
		write(t, c, 300)
		require.NoError(t, c.Apply([]byte("key")))
		halfRefilled(t, c)
		term := c.Restart("c").Raft.CurrentTerm()
		time.Sleep(time.Minute)
		require.Equal(t, term, c.Node("c").Raft.CurrentTerm())

		c.Restart("a")
		assert.True(t, hasKey(t, c))
	})
}

func TestHalfRefilledFounderDoesNotLeadTheClusterOfOneThatItReplays(t *testing.T) {
	virtual(t, cluster.Options{Pipes: true, Servers: cluster.Servers("b")}, func(t *testing.T, c *cluster.Cluster) {
		write(t, c, 300)
		c.Add(alive("a"))
		c.Add(alive("c"))
		c.WaitForVoters(time.Minute, "a", "b", "c")
		lead(t, c, "a")
		require.NoError(t, c.Apply([]byte("key")))
		halfRefilled(t, c)
		time.Sleep(10 * time.Second)
		require.Error(t, c.Apply([]byte("fork")))
		c.Restart("b")
		for range 100 {
			time.Sleep(100 * time.Millisecond)
			require.Error(t, c.Apply([]byte("fork")))
		}

		c.Restart("a")
		c.Restart("c")
		c.WaitForVoters(time.Minute, "a", "b", "c")
		assert.True(t, hasKey(t, c))
	})
}
