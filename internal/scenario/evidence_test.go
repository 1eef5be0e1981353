package scenario_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// piped runs a test on raft's network transport, with a leading and every server stable. The
// standbys join after that.
func piped(t *testing.T, o cluster.Options, standbys []raft.ServerID, test func(*testing.T, *cluster.Cluster)) {
	t.Helper()
	o.Pipes = true
	virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
		for _, id := range standbys {
			c.Add(alive(id))
			c.Wait(time.Second, is(id, healthy))
		}
		lead(t, c, "a")
		test(t, c)
	})
}

var standbyD = []raft.ServerID{"d"}

// A client begins two writes a second, whatever has become of the ones before.
type client struct {
	mu           sync.Mutex
	acknowledged []time.Time
}

func newClient(t *testing.T, c *cluster.Cluster) *client {
	cl := &client{acknowledged: []time.Time{time.Now()}}
	go func() {
		for ; t.Context().Err() == nil; time.Sleep(500 * time.Millisecond) {
			go func() {
				if c.Apply([]byte("x")) == nil {
					cl.mu.Lock()
					defer cl.mu.Unlock()
					cl.acknowledged = append(cl.acknowledged, time.Now())
				}
			}()
		}
	}()
	t.Cleanup(func() { time.Sleep(time.Second) }) // for it to see the end
	return cl
}

// outage adds up the gaps of more than a second between acknowledgements.
func (cl *client) outage() (total time.Duration) {
	cl.mu.Lock()
	defer cl.mu.Unlock()
	times := append(slices.Clone(cl.acknowledged), time.Now())
	for i, at := range times[1:] {
		if gap := at.Sub(times[i]); gap > time.Second {
			total += gap
		}
	}
	return total
}

func stalled(s autopilot.ServerState) bool    { return s.Stalled }
func backlogged(s autopilot.ServerState) bool { return s.Backlogged }

func drain(c *cluster.Cluster, id raft.ServerID) {
	c.List.Edit(id, func(s *autopilot.Server) { s.Drain = true })
}

func prefer(c *cluster.Cluster, id raft.ServerID) {
	c.List.Edit(id, func(s *autopilot.Server) { s.LeaderPriority = 1 })
}

// diskFaults are the ways in which a disk stores nothing for StallThreshold.
var diskFaults = map[string]func(*cluster.Cluster, ...raft.ServerID){
	"hangs":  (*cluster.Cluster).HangDisk,
	"fills":  (*cluster.Cluster).FillDisk,
	"crawls": func(c *cluster.Cluster, ids ...raft.ServerID) { c.SlowDisk(time.Minute, ids...) },
}

// eachDiskFault runs a test for each of the diskFaults.
func eachDiskFault(t *testing.T, o cluster.Options, standbys []raft.ServerID, test func(*testing.T, *cluster.Cluster, func(...raft.ServerID))) {
	for name, fault := range diskFaults {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			piped(t, o, standbys, func(t *testing.T, c *cluster.Cluster) {
				test(t, c, func(ids ...raft.ServerID) { fault(c, ids...) })
			})
		})
	}
}

var threeOfMany = cluster.Options{Config: func(c *autopilot.Config) { c.TargetVoters = 3 }}

func TestRestartBesideABrokenDiskCostsOnlyTheRestart(t *testing.T) {
	eachDiskFault(t, threeOfMany, standbyD, func(t *testing.T, c *cluster.Cluster, breakDisk func(...raft.ServerID)) {
		cl, changes := newClient(t, c), since(c)
		breakDisk("b")
		time.Sleep(2 * time.Second)
		c.Kill("c")
		time.Sleep(2 * time.Second)
		c.Restart("c")
		time.Sleep(long(2 * time.Minute))

		t.Log("writes stopped for", cl.outage())
		assert.LessOrEqual(t, cl.outage(), 8*time.Second)
		assert.Equal(t, []string{"demote b", "promote d"}, changes())
	})
}

func TestDrainBesideTwoBrokenDisksStopsNoWrites(t *testing.T) {
	eachDiskFault(t, cluster.Options{Servers: five}, nil, func(t *testing.T, c *cluster.Cluster, breakDisk func(...raft.ServerID)) {
		cl := newClient(t, c)
		breakDisk("b", "c")
		drain(c, "d")
		time.Sleep(long(2 * time.Minute))

		assert.Zero(t, cl.outage())
		assert.True(t, held("d", autopilot.RuleLiveQuorum)(c.State()))
	})
}

func TestStepInAnIdleClusterFindsTheDisksThatHang(t *testing.T) {
	ask := map[string]func(*testing.T, *cluster.Cluster){
		"a drain": func(t *testing.T, c *cluster.Cluster) {
			drain(c, "d")
			h := holdOf(c.Wait(time.Second, held("d", autopilot.RuleLiveQuorum)), "d", autopilot.RuleLiveQuorum)
			assert.Contains(t, h.Reason, "b, c have not stored the entry")
		},
		"a removal by hand": func(t *testing.T, c *cluster.Cluster) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			assert.ErrorContains(t, c.Leader().Autopilot.Remove(ctx, "d"), "b, c have not stored the entry")
			assert.Empty(t, c.List.Released())
		},
		"a transfer by hand": func(t *testing.T, c *cluster.Cluster) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			assert.ErrorContains(t, c.Leader().Autopilot.Transfer(ctx, "b"), "b, c have not stored the entry")
		},
	}
	for name, step := range ask {
		t.Run(name, func(t *testing.T) {
			piped(t, cluster.Options{Servers: five}, nil, func(t *testing.T, c *cluster.Cluster) {
				changes := since(c)
				c.HangDisk("b", "c")
				time.Sleep(time.Minute)
				require.True(t, c.State().Healthy, "nothing has been written that could show it")

				step(t, c)
				assert.Empty(t, changes())
				assert.NoError(t, c.Apply([]byte("x")))
			})
		})
	}
}

func TestBrokenDiskShowsInTheState(t *testing.T) {
	eachDiskFault(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster, breakDisk func(...raft.ServerID)) {
		newClient(t, c)
		breakDisk("b")
		time.Sleep(stall - 100*time.Millisecond)
		assert.False(t, server(c.State(), "b").Stalled)
		s := c.Wait(time.Second, is("b", stalled))

		assert.False(t, s.Healthy)
		assert.Zero(t, s.FailureTolerance)
		assert.True(t, server(s, "b").Answering)
		assert.Contains(t, server(s, "b").Reason, "it is stalled")
		safe, _ := s.SafeToStop("c")
		assert.False(t, safe)
		safe, _ = s.SafeToStop("b")
		assert.True(t, safe)

		// Raft times out, backs off and tries again, none of which is progress.
		for range 50 {
			time.Sleep(time.Second)
			require.True(t, server(c.State(), "b").Stalled)
		}
		c.MendDisk("b")
		c.Wait(30*time.Second, func(s autopilot.State) bool { return s.Healthy })
	})
}

func TestServerThatWasDownIsNotTakenForStalled(t *testing.T) {
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		newClient(t, c)
		c.Kill("b")
		time.Sleep(time.Minute) // raft's back-off then sends it nothing for ten seconds
		c.Restart("b")
		c.Wait(time.Minute, func(s autopilot.State) bool {
			require.False(t, server(s, "b").Stalled)
			return s.Healthy
		})
	})
}

func TestLeadershipDoesNotGoToAnFSMThatIsBehind(t *testing.T) {
	for name, fault := range map[string]func(*cluster.Cluster){
		"stuck": func(c *cluster.Cluster) { c.StickFSM("b") },
		"slow":  func(c *cluster.Cluster) { c.SlowFSM(time.Second, "b") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
				cl, changes := newClient(t, c), since(c)
				fault(c)
				s := c.Wait(2500*time.Millisecond, is("b", backlogged))
				assert.True(t, server(s, "b").Healthy, "not before StallThreshold")
				prefer(c, "b")
				assert.ErrorContains(t, c.Leader().Autopilot.Transfer(t.Context(), "b"), "its FSM has a backlog")

				s = c.Wait(stall+time.Second, is("b", func(srv autopilot.ServerState) bool { return !srv.Healthy }))
				assert.Contains(t, server(s, "b").Reason, "its FSM has had a backlog")
				assert.Equal(t, 1, s.FailureTolerance, "it stores, so its vote counts")
				time.Sleep(long(2 * time.Minute))
				assert.Zero(t, cl.outage())
				assert.Empty(t, changes())

				c.MendFSM("b")
				c.Wait(time.Minute, func(s autopilot.State) bool { return s.Leader == "b" })
			})
		})
	}
}

// A stuck FSM shows only once an entry has waited behind the one that it is stuck on.
// Raft shows nothing of the batch that an FSM is stuck on, so in an idle cluster only the proof finds it.
func TestStepFindsAnFSMThatIsStuckOnTheLastWrite(t *testing.T) {
	for name, tc := range map[string]struct {
		step   func(*cluster.Cluster)
		id     raft.ServerID
		reason string
	}{
		"a transfer": {func(c *cluster.Cluster) { prefer(c, "b") }, "b", "the FSM of b has not"},
		"a demotion": {func(c *cluster.Cluster) { drain(c, "d") }, "d", "the FSM of b, c has not"},
	} {
		t.Run(name, func(t *testing.T) {
			piped(t, cluster.Options{Servers: five}, nil, func(t *testing.T, c *cluster.Cluster) {
				changes := since(c)
				c.StickFSM("b", "c")
				require.NoError(t, c.Apply([]byte("x")))
				time.Sleep(time.Minute)
				require.False(t, server(c.State(), "b").Backlogged)

				tc.step(c)
				assert.Contains(t, holdOf(c.Wait(time.Second, held(tc.id, autopilot.RuleLiveQuorum)), tc.id, autopilot.RuleLiveQuorum).Reason, tc.reason)
				time.Sleep(time.Minute)
				assert.Empty(t, changes())

				c.MendFSM()
				time.Sleep(15 * time.Second) // b must be stable again
				assert.Len(t, changes(), 1)
			})
		})
	}
}

func TestFSMThatSticksAsItGetsTheLeadGivesItBack(t *testing.T) {
	var c *cluster.Cluster
	piped(t, cluster.Options{BeforeChange: func(ch cluster.Change) {
		if ch.String() == "transfer b" {
			c.StickFSM("b")
		}
	}}, nil, func(t *testing.T, started *cluster.Cluster) {
		c = started
		cl, changes := newClient(t, c), since(c)
		prefer(c, "b")
		time.Sleep(long(2 * time.Minute))
		assert.LessOrEqual(t, cl.outage(), stall+2*time.Second)
		assert.Len(t, changes(), 2)
	})
}

func TestIdleClusterWritesNothing(t *testing.T) {
	piped(t, threeOfMany, standbyD, func(t *testing.T, c *cluster.Cluster) {
		last := c.Leader().Raft.LastIndex()
		time.Sleep(long(2 * time.Minute))
		assert.Equal(t, last, c.Leader().Raft.LastIndex())
	})
}

// A server whose FSM is stuck stores only until raft's queue is full.
func TestDrainBesideTwoStuckFSMsStopsNoWrites(t *testing.T) {
	t.Parallel()
	piped(t, cluster.Options{Servers: five}, nil, func(t *testing.T, c *cluster.Cluster) {
		cl := newClient(t, c)
		c.StickFSM("b", "c")
		time.Sleep(3 * time.Second)
		drain(c, "d")
		h := holdOf(c.Wait(time.Second, held("d", autopilot.RuleLiveQuorum)), "d", autopilot.RuleLiveQuorum)
		assert.Contains(t, h.Reason, "FSM")
		time.Sleep(long(2 * time.Minute))
		assert.Zero(t, cl.outage())
	})
}
