package scenario_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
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

func reserve(c *cluster.Cluster, id raft.ServerID, d time.Duration, holder string) error {
	_, err := c.Leader().Autopilot.Reserve(context.Background(), c.List, id, d, holder)
	return err
}

func reserved(s autopilot.ServerState) bool { return s.Reserved }

func TestOnlyAsManyReserveAtOnceAsCanBeSpared(t *testing.T) {
	virtual(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		var (
			callers sync.WaitGroup
			granted atomic.Int32
		)
		for _, id := range []raft.ServerID{"b", "b", "c", "c", "d", "e"} {
			callers.Go(func() {
				if err := reserve(c, id, time.Minute, ""); err == nil {
					granted.Add(1)
				} else {
					assert.ErrorAs(t, err, new(autopilot.Hold))
				}
			})
		}
		callers.Wait()
		assert.EqualValues(t, 2, granted.Load())
		assert.Len(t, c.Wait(time.Second, func(s autopilot.State) bool { return len(s.Config.Reserved) > 1 }).Config.Reserved, 2)
	})
}

func TestReservationOutlastsItsLeaderUntilItExpires(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		c.List.Edit("a", func(s *autopilot.Server) { s.LeaderPriority = 1 })
		began, changes := time.Now(), since(c)
		require.NoError(t, reserve(c, "a", time.Minute, "script"))
		s := c.Wait(time.Minute, func(s autopilot.State) bool { return s.Leader != "a" && allStable(s) })
		assertHeld(t, reserve(c, "c", time.Minute, "script"), autopilot.RuleLiveQuorum, `"a" is reserved`)
		assertHeld(t, reserve(c, "a", time.Minute, "another"), autopilot.RuleReserved, `by "script"`)
		assertHeld(t, c.Leader().Autopilot.Transfer(t.Context(), "a"), autopilot.RuleLeader, "reserved")
		safe, reason := s.SafeToStop("c")
		assert.False(t, safe, reason)

		c.Wait(time.Minute, func(s autopilot.State) bool { return s.Leader == "a" })
		assert.WithinDuration(t, began.Add(time.Minute), when(t, c, "transfer a"), threshold)
		assert.Equal(t, []string{"transfer b", "transfer a"}, changes())
	})
}

func TestReservationIsRenewedAndReleased(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		pause(c, true)
		require.ErrorIs(t, reserve(c, "nobody", time.Minute, ""), autopilot.ErrUnknownServer)
		require.ErrorContains(t, reserve(c, "b", 0, ""), "must be positive")
		require.ErrorIs(t, c.Node("b").Autopilot.Release(t.Context(), c.List, "b"), raft.ErrNotLeader)

		require.NoError(t, reserve(c, "b", time.Second, "script"))
		require.NoError(t, reserve(c, "b", time.Hour, "script"))
		time.Sleep(time.Minute)
		assert.True(t, server(c.State(), "b").Reserved)
		require.NoError(t, c.Leader().Autopilot.Release(t.Context(), c.List, "b"))
		require.NoError(t, reserve(c, "c", time.Minute, ""))
	})
}

// Each of these passes for stable in the State.
func TestReservationNeedsAProofFromThoseThatStay(t *testing.T) {
	for name, fault := range map[string]func(*cluster.Cluster, ...raft.ServerID){"dead": (*cluster.Cluster).Kill, "disk hung": (*cluster.Cluster).HangDisk} {
		t.Run(name, func(t *testing.T) {
			virtual(t, cluster.Options{Pipes: true}, func(t *testing.T, c *cluster.Cluster) {
				lead(t, c, "a")
				fault(c, "b")
				safe, _ := c.State().SafeToStop("c")
				require.True(t, safe)
				assertHeld(t, reserve(c, "c", time.Minute, ""), autopilot.RuleLiveQuorum, "b")
				require.NoError(t, reserve(c, "b", time.Minute, ""))
			})
		})
	}
}

func TestReservedServerGainsNoVoteAndIsStillReplaced(t *testing.T) {
	threeZones(t, cluster.Options{}, []raft.ServerID{"b2"}, func(t *testing.T, c *cluster.Cluster) {
		changes := since(c)
		require.NoError(t, reserve(c, "b2", time.Hour, ""))
		require.NoError(t, reserve(c, "b1", time.Hour, ""))
		c.Kill("b1")
		time.Sleep(2 * stabilization)
		assert.Empty(t, changes())

		require.NoError(t, c.Leader().Autopilot.Release(t.Context(), c.List, "b2"))
		c.WaitForVoters(time.Second, "a1", "b2", "c1")
	})
}

func TestVoterThatAReservationCountsOnKeepsItsVote(t *testing.T) {
	virtual(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		require.NoError(t, reserve(c, "b", time.Minute, ""))
		require.NoError(t, reserve(c, "c", time.Hour, ""))
		c.List.Configure(func(c *autopilot.Config) { c.Drained = []raft.ServerID{"d"} })
		s := c.Wait(time.Second, held("d", autopilot.RuleReserved))
		assert.Contains(t, holdOf(s, "d", autopilot.RuleReserved).Reason, "the reservation of b, c")
		assertHeld(t, c.Leader().Autopilot.Remove(t.Context(), "e"), autopilot.RuleReserved, "a majority needs its vote")

		assert.False(t, server(c.WaitForVoters(time.Minute+time.Second, "a", "b", "c", "e"), "b").Reserved)
	})
}

// A slowStore takes its time over a write, as one that is replicated does.
type slowStore struct {
	autopilot.ConfigStore
	delay time.Duration
}

func (s slowStore) CompareAndSet(ctx context.Context, c autopilot.Config, index uint64) (bool, error) {
	time.Sleep(s.delay)
	return s.ConfigStore.CompareAndSet(ctx, c, index)
}

func TestNoStepSlipsInWhileAReservationIsStored(t *testing.T) {
	virtual(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		require.NoError(t, reserve(c, "b", time.Hour, ""))
		time.AfterFunc(time.Second, func() { c.List.Edit("d", func(s *autopilot.Server) { s.Drain = true }) })
		_, err := c.Leader().Autopilot.Reserve(t.Context(), slowStore{c.List, 3 * time.Second}, "c", time.Hour, "")
		require.NoError(t, err)
		assert.Len(t, c.Wait(time.Second, held("d", autopilot.RuleReserved)).With(autopilot.Voter), 5)
	})
}

func TestOldLeadersLateReservationIsNotStoredBesideTheNewOnes(t *testing.T) {
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.ServerStabilizationTime = 0 }}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		old, outcome := c.Leader(), make(chan error)
		go func() {
			_, err := old.Autopilot.Reserve(t.Context(), slowStore{c.List, 5 * time.Second}, "b", time.Hour, "")
			outcome <- err
		}()
		time.Sleep(time.Second)
		require.NoError(t, old.Raft.LeadershipTransferToServer("c", c.Node("c").Address).Error())
		require.ErrorIs(t, <-outcome, raft.ErrLeadershipLost)
		c.Wait(time.Second, allStable)
		require.NoError(t, reserve(c, "a", time.Hour, ""))
		time.Sleep(10 * time.Second)
		assert.False(t, server(c.Wait(time.Second, is("a", reserved)), "b").Reserved)
	})
}

func TestReserveWithAStoreThatIsNotTheDelegates(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		pilot, other := c.Leader().Autopilot, autopilot.MemoryStore(autopilot.DefaultConfig())
		_, err := pilot.Reserve(t.Context(), other, "b", time.Hour, "")
		require.ErrorContains(t, err, "the Config is stored but not in effect")
		_, err = pilot.Reserve(t.Context(), other, "c", time.Hour, "")
		assert.ErrorContains(t, err, "not those in the Delegate's Config")
	})
}

var restartSeeds = flag.Int("restarts", 4, "how many seeds of rolling restarts at once to run")

// Three scripts restart every server, each in its own order, while servers are drained and undrained. What
// counts is raft's configuration and the processes, and not what the autopilot says of them.
func TestRollingRestartsAtOnceNeverCostTheQuorum(t *testing.T) {
	for seed := range *restartSeeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(uint64(seed), 0))
			servers, target := five[:3+random.IntN(3)], 3*random.IntN(2)
			virtual(t, cluster.Options{Servers: servers, Config: func(c *autopilot.Config) {
				c.TargetVoters, c.ServerStabilizationTime = target, time.Second
			}}, func(t *testing.T, c *cluster.Cluster) {
				writing(t, c, 250*time.Millisecond)
				var scripts sync.WaitGroup
				for n := range 3 {
					order, own := random.Perm(len(servers)), rand.New(rand.NewPCG(uint64(seed), uint64(n+1)))
					scripts.Go(func() {
						for _, i := range order {
							restartReserved(t, c, servers[i].ID, fmt.Sprint("script ", n), own)
						}
					})
				}
				for range 10 {
					time.Sleep(time.Duration(random.Int64N(int64(4 * time.Second))))
					c.List.Edit(servers[random.IntN(len(servers))].ID, func(s *autopilot.Server) { s.Drain = true })
					c.List.Edit(servers[random.IntN(len(servers))].ID, func(s *autopilot.Server) { s.Drain = false })
				}
				scripts.Wait()
			})
		})
	}
}

func restartReserved(t *testing.T, c *cluster.Cluster, id raft.ServerID, holder string, random *rand.Rand) {
	until := func(try func(*autopilot.Autopilot) error) bool {
		var err error
		for end := time.Now().Add(5 * time.Minute); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
			if err = try(c.Leader().Autopilot); err == nil {
				break
			}
		}
		return assert.NoError(t, err, id)
	}
	if !until(func(pilot *autopilot.Autopilot) error {
		_, err := pilot.Reserve(t.Context(), c.List, id, time.Hour, holder)
		return err
	}) {
		return
	}
	time.Sleep(time.Duration(random.Int64N(int64(time.Second))))
	c.Kill(id)
	for range 1 + random.IntN(30) {
		assertMajorityIsUp(t, c)
		time.Sleep(100 * time.Millisecond)
	}
	c.Restart(id)
	time.Sleep(2 * threshold)
	until(func(pilot *autopilot.Autopilot) error {
		if s, err := pilot.State(); err != nil || !server(s, id).Stable {
			return errors.New("it is not stable")
		}
		return pilot.Release(t.Context(), c.List, id)
	})
}

func assertMajorityIsUp(t *testing.T, c *cluster.Cluster) {
	latest := slices.MaxFunc(c.Nodes(), func(a, b *cluster.Node) int { return int(a.Raft.LastIndex()) - int(b.Raft.LastIndex()) })
	voters := slices.DeleteFunc(latest.Autopilot.Members(), func(m raft.Server) bool { return m.Suffrage != raft.Voter })
	up := slices.DeleteFunc(slices.Clone(voters), func(m raft.Server) bool { return !c.Node(m.ID).Up() })
	assert.Greater(t, 2*len(up), len(voters), "only %v of %v are up", up, voters)
}
