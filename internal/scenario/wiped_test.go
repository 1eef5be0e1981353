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

func TestEmptyVoterCountsForNothingUntilItIsRefilled(t *testing.T) {
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		write(t, c, 200) // fewer than MaxTrailingLogs, so that its lag tells nothing
		c.Kill("b")
		c.SlowDisk(time.Second, "b")
		b := c.Wipe("b")
		s := c.Wait(time.Minute, is("b", func(srv autopilot.ServerState) bool { return srv.Answering && b.Raft.LastIndex() > 100 }))
		require.True(t, b.Autopilot.Standing().Empty)
		assert.True(t, server(s, "b").Empty)
		assert.Equal(t, "it started with an empty disk, and has not been brought up to date yet", server(s, "b").Reason)
		assert.Zero(t, s.FailureTolerance)
		safe, _ := s.SafeToStop("c")
		assert.False(t, safe)
		_, err := c.Node("a").Autopilot.Reserve(t.Context(), c.List, "c", time.Minute, "")
		assertHeld(t, err, autopilot.RuleLiveQuorum, "empty disk")

		s = c.Wait(time.Minute, is("b", healthy))
		assert.False(t, b.Autopilot.Standing().Empty)
		assert.Equal(t, 1, s.FailureTolerance)
	})
}

// c votes in the first election, and is then away while the cluster runs and gives its vote to d. To c that would
// look like a crash during the bootstrap, had it not been told before it voted that the cluster has formed.
func TestVoterThatSawOnlyTheFirstElectionFormsNoSecondCluster(t *testing.T) {
	for _, preVote := range []bool{true, false} {
		virtual(t, cluster.Options{
			Pipes: true, Unformed: true, Config: threeVote,
			Raft: func(c *raft.Config) { c.PreVoteDisabled = !preVote },
		}, func(t *testing.T, c *cluster.Cluster) {
			c.FillDisk("c") // it can vote, and stores no entry
			c.Add(alive("d"))
			c.WaitForVoters(time.Minute, "a", "b", "d")
			require.NoError(t, c.Apply([]byte("key")))
			require.EqualValues(t, 1, c.Node("c").Raft.LastIndex())
			c.Kill("a", "b", "c", "d")
			c.MendDisk()
			c.Wipe("a")
			c.Wipe("b")
			c.Restart("c")
			time.Sleep(time.Minute)
			assert.Empty(t, leaders(c))
		})
	}
}

func threeVote(c *autopilot.Config) { c.TargetVoters = 3 }

// Each write of the bootstrap takes 20 ms, so the crashes fall between all of them.
func TestClusterFormsAfterACrashAtAnyMomentOfItsBootstrap(t *testing.T) {
	for after := time.Duration(0); after < 400*time.Millisecond; after += 15 * time.Millisecond {
		for _, preVote := range []bool{true, false} {
			o := cluster.Options{Pipes: true, Unformed: true, Raft: func(c *raft.Config) { c.PreVoteDisabled = !preVote }}
			virtual(t, o, func(_ *testing.T, c *cluster.Cluster) {
				c.SlowDisk(20 * time.Millisecond)
				for !slices.ContainsFunc(c.Nodes(), func(n *cluster.Node) bool { return !n.Autopilot.Standing().Empty }) {
					time.Sleep(5 * time.Millisecond)
				}
				time.Sleep(after)
				c.Kill("a", "b", "c")
				for _, n := range c.Nodes() {
					c.Restart(n.ID)
				}
				c.WaitForVoters(time.Minute, "a", "b", "c")
			})
		}
	}
}

// a is cut off just as it demotes c, so that it is half of the voters that it knows, and wrote its own last entry.
// The others never hear of that change, and go on without it.
func TestLeaderIsNoHalfOfVotersThatTheOthersNeverHeardOf(t *testing.T) {
	piped(t, cluster.Options{Config: paused}, nil, func(t *testing.T, c *cluster.Cluster) {
		c.Partition("a")
		c.Node("a").Raft.DemoteVoter("c", 0, 0)
		time.Sleep(10 * time.Second)
		require.NoError(t, c.Apply([]byte("key")))
		time.Sleep(time.Second)
		c.Kill("b", "c")
		c.Wipe("b")
		c.Heal()
		time.Sleep(30 * time.Second)
		require.Empty(t, leaders(c))

		// c has the writes, and a does not know that c still votes.
		c.Restart("c")
		time.Sleep(30 * time.Second)
		require.Empty(t, leaders(c))
		assert.Contains(t, c.Node("c").Autopilot.Standing().Reason, "run autopilot recover")
		c.Recover("c")
		assert.True(t, hasKey(t, c))
	})
}

// A program may wait for its first leader before it makes an autopilot, and its log may have no configuration.
func TestVotersAreKnownAfterCompactionWithoutAnAutopilot(t *testing.T) {
	piped(t, cluster.Options{
		Servers: cluster.Servers("a", "b"), Raft: func(c *raft.Config) { c.TrailingLogs = 1 },
		Monitor: func(n *cluster.Node) autopilot.Monitor { return struct{ autopilot.Monitor }{n.Monitor} }, // never attached
	}, nil, func(t *testing.T, c *cluster.Cluster) {
		require.NoError(t, c.Apply([]byte("key")))
		write(t, c, 5)
		require.NoError(t, c.Node("a").Raft.Snapshot().Error())
		c.Kill("a", "b")
		c.Wipe("b")
		c.Restart("a")
		c.WaitForVoters(time.Minute, "a", "b")
		assert.True(t, hasKey(t, c))
	})
}

func TestRestartedServerIsNotStableWhileItReplays(t *testing.T) {
	o := cluster.Options{Config: func(c *autopilot.Config) { c.ServerStabilizationTime, c.StallThreshold = time.Second, time.Minute }}
	piped(t, o, nil, func(t *testing.T, c *cluster.Cluster) {
		write(t, c, 1000)
		c.Wait(time.Minute, is("c", func(c autopilot.ServerState) bool { return c.Lag == 0 }))
		c.SlowFSM(10*time.Millisecond, "c")
		fsm := c.Restart("c").FSM.(*raft.MockFSM)
		time.Sleep(5 * time.Second)
		s := c.State()
		assert.True(t, server(s, "c").Healthy)
		assert.True(t, server(s, "c").Replaying)
		safe, reason := s.SafeToStop("b")
		assert.False(t, safe)
		assert.Contains(t, reason, "replaying its log")

		c.Wait(time.Minute, is("c", stable))
		assert.GreaterOrEqual(t, len(fsm.Logs()), 1000-raft.DefaultConfig().MaxAppendEntries, "raft does not show the last batch")
	})
}

func paused(c *autopilot.Config) { c.Paused = true }

func TestLastLeaderKnowsAfterARestartThatItsChangeWasCommitted(t *testing.T) {
	piped(t, cluster.Options{Config: paused}, nil, func(t *testing.T, c *cluster.Cluster) {
		require.NoError(t, c.Node("a").Raft.RemoveServer("c", 0, 0).Error())
		require.NoError(t, c.Apply([]byte("key")))
		time.Sleep(time.Second)
		c.Kill("a", "b", "c")
		c.Wipe("b")
		c.Restart("a")
		assert.True(t, hasKey(t, c))
	})
}

// Each write takes 20 ms, so the crashes fall between all of them: at AddVoter, and at the election that follows.
func TestClusterOfOneSurvivesACrashAtAnyMomentOfAddVoter(t *testing.T) {
	for after := 10 * time.Millisecond; after < 200*time.Millisecond; after += 20 * time.Millisecond {
		piped(t, cluster.Options{Servers: cluster.Servers("a"), Config: paused}, nil, func(t *testing.T, c *cluster.Cluster) {
			require.NoError(t, c.Apply([]byte("key")))
			b := c.Add(alive("b"))
			c.Kill("b")
			c.SlowDisk(20 * time.Millisecond)
			c.Node("a").Raft.AddVoter("b", b.Address, 0, 0)
			time.Sleep(after)
			a := c.Restart("a")
			c.Restart("b")
			for term, end := a.Raft.CurrentTerm(), time.Now().Add(time.Minute); a.Raft.CurrentTerm() == term; time.Sleep(time.Millisecond) {
				require.True(t, time.Now().Before(end), "there is no election")
			}
			time.Sleep(after)
			c.Restart("a")
			assert.True(t, hasKey(t, c))
		})
	}
}

func TestRecoveryIsAdvisedOnlyOnceEveryVoterIsUp(t *testing.T) {
	piped(t, cluster.Options{Servers: cluster.Servers("a", "b", "c", "d")}, nil, func(t *testing.T, c *cluster.Cluster) {
		pause(c, true)
		c.Kill("d")
		require.NoError(t, c.Apply([]byte("key")))
		c.Kill("a", "b", "c")
		c.Wipe("b")
		c.Wipe("c")
		d := c.Restart("d")
		time.Sleep(30 * time.Second)
		assert.Equal(t, "it cannot reach a; b, c started with an empty disk, and may have forgotten acknowledged writes; "+
			"such a vote does not count, so bring the other voters back", d.Autopilot.Standing().Reason)
		c.Restart("a")
		assert.True(t, hasKey(t, c))
	})
}

// The configuration that it has replayed so far is an old one.
func TestHalfRefilledServerAdvisesNoRecovery(t *testing.T) {
	virtual(t, cluster.Options{Pipes: true, Servers: cluster.Servers("a")}, func(t *testing.T, c *cluster.Cluster) {
		write(t, c, 300)
		c.Add(alive("b"))
		c.Add(alive("c"))
		c.WaitForVoters(time.Minute, "a", "b", "c")
		halfRefilled(t, c)
		time.Sleep(10 * time.Second)
		reason := c.Node("b").Autopilot.Standing().Reason
		assert.Contains(t, reason, "it waits for a leader")
		assert.NotContains(t, reason, "recover")
	})
}
