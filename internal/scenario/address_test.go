package scenario_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

// onBothTransports runs a test in virtual time, and again on TCP.
func onBothTransports(t *testing.T, o cluster.Options, test func(*testing.T, *cluster.Cluster)) {
	o.Config = func(c *autopilot.Config) { c.ServerStabilizationTime = 500 * time.Millisecond }
	t.Run("in memory", func(t *testing.T) { virtual(t, o, test) })
	t.Run("TCP", func(t *testing.T) {
		t.Parallel()
		o.TCP = true
		test(t, cluster.Start(t, o))
	})
}

func TestNewIDAtADeadVotersAddressReplacesIt(t *testing.T) {
	onBothTransports(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		leader, f := c.Leader().ID, c.Followers()
		dead := c.Node(f[0])
		c.State()
		pause(c, true)
		c.Kill(dead.ID)
		lastHeard := server(c.Wait(time.Minute, is(dead.ID, silent)), dead.ID).LastContact
		c.List.SetStatus(autopilot.StatusUnknown, dead.ID)
		c.Add(autopilot.Server{ID: "d", Address: dead.Address})

		s := c.Wait(time.Minute, is(dead.ID, func(s autopilot.ServerState) bool { return s.Superseded }))
		old := server(s, dead.ID)
		assert.Equal(t, raft.ServerID("d"), old.Usurper)
		assert.Equal(t, "another server replies at its address", old.Reason)
		assert.Equal(t, lastHeard, old.LastContact)
		assert.Zero(t, s.FailureTolerance)

		pause(c, false)
		c.WaitForVoters(time.Minute, leader, f[1], "d")
		assert.Equal(t, []string{"remove " + string(dead.ID), "add d", "promote d"}, c.Trace())
	})
}

func TestNewIDInAnOtherwiseEqualRecordIsNoticed(t *testing.T) {
	var d atomic.Pointer[distortion]
	virtual(t, cluster.Options{Delegate: distorted(&d)}, func(t *testing.T, c *cluster.Cluster) {
		for _, id := range []raft.ServerID{"x", "y"} {
			extra := adding(autopilot.Server{ID: id, Address: "somewhere:8300", Status: autopilot.StatusFailed})
			d.Store(&extra)
			s := c.Wait(2*time.Second, is(id, silent))
			assert.Equal(t, []raft.ServerID{id}, s.With(autopilot.NonMember))
		}
	})
}

func TestClaimWithoutAReplyEvictsNobody(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		dead := c.Node(c.Followers()[0])
		c.Kill(dead.ID)
		c.List.SetStatus(autopilot.StatusFailed, dead.ID)
		c.List.Set(autopilot.Server{ID: "d", Address: dead.Address})
		time.Sleep(time.Minute)
		assert.Empty(t, c.Trace())
		assert.True(t, held("d", autopilot.RuleAddressConflict)(c.State()))
	})
}

func TestMovedServerKeepsItsVote(t *testing.T) {
	onBothTransports(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		id := c.Followers()[0]
		moved := c.Move(id, "")
		c.Wait(time.Minute, is(id, func(s autopilot.ServerState) bool { return s.Healthy && s.RaftAddress == moved.Address }))
		c.WaitForVoters(time.Minute, "a", "b", "c")
		assert.Equal(t, []string{"readdress " + string(id)}, c.Trace())
	})
}

func exchange(c *cluster.Cluster, x, y raft.ServerID) {
	atX, atY := c.Node(x).Address, c.Node(y).Address
	c.Kill(x, y)
	c.Move(x, atY)
	c.Move(y, atX)
}

func TestExchangedAddressesAreUntangled(t *testing.T) {
	racy.Skip(t)
	onBothTransports(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		f := c.Followers()
		exchange(c, f[0], f[1])
		c.Wait(time.Minute, func(s autopilot.State) bool {
			return s.Healthy && server(s, f[0]).RaftAddress == c.Node(f[0]).Address && server(s, f[1]).RaftAddress == c.Node(f[1]).Address
		})
		c.WaitForVoters(time.Minute, "a", "b", "c")
		assert.NoError(t, c.Apply([]byte("x")))
	})
}

func TestVoterIsNotParkedIfTheMajorityNeedsItsReplies(t *testing.T) {
	racy.Skip(t)
	virtual(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		f := c.Followers()
		pause(c, true)
		exchange(c, f[0], f[1])
		time.Sleep(2 * time.Second)
		c.Kill(f[2], f[3])
		time.Sleep(time.Second)
		pause(c, false)
		time.Sleep(time.Minute)
		assert.Empty(t, c.Trace())
		require.NoError(t, c.Apply([]byte("x")))
		assert.Contains(t, holdOf(c.State(), f[0], autopilot.RuleLiveQuorum).Reason, "parked")

		c.Restart(f[2])
		c.Wait(time.Minute, func(s autopilot.State) bool { return s.FailureTolerance == 1 })
	})
}

func TestWrongAddressForALiveServerIsHeld(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		leader, f := c.Leader(), c.Followers()
		for _, id := range []raft.ServerID{leader.ID, f[0]} {
			c.List.Edit(id, func(s *autopilot.Server) { s.Address = "typo-" + s.Address })
		}
		c.Slow(f[0], 50*time.Millisecond)
		require.NoError(t, leader.Autopilot.Transfer(t.Context(), f[1])) // a new leader has yet to hear from it
		time.Sleep(time.Minute)
		assert.Equal(t, []string{"transfer " + string(f[1])}, c.Trace())
		assert.Contains(t, holdOf(c.State(), f[0], autopilot.RuleAddressConflict).Reason, "still answers")
	})
}

func TestLoneLeaderMovesToItsOwnAddress(t *testing.T) {
	virtual(t, cluster.Options{Servers: cluster.Servers("a")}, func(t *testing.T, c *cluster.Cluster) {
		moved := c.Move("a", "")
		c.Wait(time.Minute, is("a", func(s autopilot.ServerState) bool { return s.RaftAddress == moved.Address }))
		assert.Equal(t, []string{"readdress a"}, c.Trace())
	})
}

func TestNewIDAtAVotersAddressElectsNoLeaderThatLacksAWrite(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		c.Partition("c")
		require.NoError(t, c.Apply([]byte("on a and b only")))
		c.Kill("a", "b")
		c.Heal()
		c.Add(autopilot.Server{ID: "d", Address: c.Node("b").Address})
		time.Sleep(30 * time.Second)
		require.NotEqual(t, raft.Leader, c.Node("c").Raft.State())

		c.Restart("a")
		require.NoError(t, c.Leader().Raft.Barrier(0).Error())
		assert.Len(t, c.Leader().FSM.(*raft.MockFSM).Logs(), 1)
	})
}

func TestSilentVoterGetsANewAddressOnlyOnceItAnswersThere(t *testing.T) {
	racy.Skip(t)
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		changes := since(c)
		c.List.Edit("c", func(s *autopilot.Server) { s.Address = "typo-" + s.Address })
		c.Kill("c")
		time.Sleep(time.Minute)
		assert.Contains(t, holdOf(c.State(), "c", autopilot.RuleAddressConflict).Reason, "has not answered there")
		assert.Empty(t, changes())

		c.Move("c", "")
		c.Wait(time.Second, is("c", func(s autopilot.ServerState) bool { return s.Answering }))
		assert.Equal(t, []string{"readdress c"}, changes())
	})
}

// A Monitor that cannot look for a server goes by the list, as long as a majority could undo that.
func TestWrongListDoesNotMakeAnOutagePermanent(t *testing.T) {
	virtual(t, cluster.Options{
		Config:  func(c *autopilot.Config) { c.LastContactThreshold = 300 * time.Millisecond },
		Monitor: func(n *cluster.Node) autopilot.Monitor { return struct{ autopilot.Monitor }{n.Monitor} },
	}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		changes := since(c)
		c.Kill("b", "c")
		for _, id := range []raft.ServerID{"b", "c"} {
			c.List.Edit(id, func(s *autopilot.Server) { s.Address = "typo-" + s.Address })
		}
		// While only one of them is known to be silent, the step waits for a reply from the other.
		s := c.Wait(time.Second, func(s autopilot.State) bool { return silent(server(s, "b")) && silent(server(s, "c")) })
		assert.Contains(t, holdOf(s, "b", autopilot.RuleLiveQuorum).Reason, "nothing confirms that it has moved")
		time.Sleep(10 * time.Second)
		assert.Empty(t, changes())
	})
}

func TestNonVoterAtAVotersAddressAcknowledgesNoWrite(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		standby(c, "x")
		lead(t, c, "a")
		exchange(c, "b", "x")
		time.Sleep(2 * time.Second)
		c.Partition("c")
		assert.Error(t, c.Apply([]byte("on a and x only")), "b and c could elect a leader without it")
	})
}

func TestLeaderAtAnotherMembersAddressDoesNotDeposeItself(t *testing.T) {
	racy.Skip(t)
	virtual(t, cluster.Options{Servers: alone}, func(t *testing.T, c *cluster.Cluster) {
		standby(c, "x")
		exchange(c, "a", "x")
		term := c.State().Term
		pause(c, false)
		assert.Equal(t, term, c.WaitForVoters(time.Minute, "a", "x").Term)
	})
}

// The data is from before the Monitor stored its address, so only raft's configuration shows the move.
func TestServerThatHasMovedCallsOnlyWhereItHasMetOthers(t *testing.T) {
	racy.Skip(t)
	var discovery *monitor.Discovery
	discovers := false
	o := cluster.Options{SetUp: func(id raft.ServerID, w *cluster.Wiring) (err error) {
		if err = wire(w); err == nil && discovers && id == "a" {
			discovery, err = w.Monitor.Discovery(raft.Server{ID: id, Address: w.Transport.LocalAddr()})
		}
		return err
	}}
	piped(t, o, nil, func(t *testing.T, c *cluster.Cluster) {
		c.Kill("b", "c")
		_ = c.Apply([]byte("x")) // so that only a can win
		discovers = true
		a, b := c.Move("a", ""), c.Restart("b")
		for range 2 {
			time.Sleep(20 * time.Second)
			require.Empty(t, leaders(c))
			assert.Equal(t, []raft.ServerID{"b", "c"}, a.Autopilot.Standing().Unmet)
			a = c.Restart("a")
		}

		require.NoError(t, discovery.Meet(map[raft.ServerID]raft.ServerAddress{"b": b.Address}))
		a = c.Restart("a")
		assert.Equal(t, a, c.Leader())
		assert.Equal(t, []raft.ServerID{"c"}, a.Autopilot.Standing().Unmet)
	})
}
