package scenario_test

import (
	"context"
	"errors"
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

func onRequest(more ...autopilot.Option) cluster.Options {
	return cluster.Options{Autopilot: append(more, autopilot.WithJoinsOnRequest())}
}

func TestAServerJoinsOnlyOnRequest(t *testing.T) {
	virtual(t, onRequest(), func(t *testing.T, c *cluster.Cluster) {
		pilot, ctx := c.Leader().Autopilot, t.Context()
		c.Add(alive("d"))
		c.Wait(time.Second, held("d", autopilot.RuleOnRequest))
		outlook, err := pilot.Forecast()
		require.NoError(t, err)
		assert.Empty(t, outlook.Steps)
		assert.True(t, held("d", autopilot.RuleOnRequest)(outlook.End))
		time.Sleep(5 * time.Second)
		assert.Empty(t, c.Changes())

		require.ErrorIs(t, c.Node(c.Followers()[0]).Autopilot.Add(ctx, "d"), raft.ErrNotLeader)
		require.NoError(t, pilot.Add(ctx, "d"))
		assert.Len(t, pilot.Members(), 4)
		c.WaitForVoters(time.Minute, "a", "b", "c", "d")
		require.NoError(t, pilot.Add(ctx, "d"))
		assert.Equal(t, []string{"add d", "promote d"}, c.Trace())
	})
}

func TestAddPassesTheGuard(t *testing.T) {
	virtual(t, onRequest(), func(t *testing.T, c *cluster.Cluster) {
		pilot, ctx := c.Leader().Autopilot, t.Context()
		assertHeld(t, pilot.Add(ctx, "d"), autopilot.RuleDelegate, "not listed")
		c.List.Set(autopilot.Server{ID: "d", Address: "d:8300", Status: autopilot.StatusLeft})
		assertHeld(t, pilot.Add(ctx, "d"), autopilot.RuleDelegate, "not listed as alive")
		for _, id := range []raft.ServerID{"a", "b", "c"} {
			c.List.Set(autopilot.Server{ID: "d", Address: c.Node(id).Address})
			assertHeld(t, pilot.Add(ctx, "d"), autopilot.RuleAddressConflict, "belongs to "+string(id))
		}
		c.List.Drop("a", "b", "c", "d")
		assertHeld(t, pilot.Add(ctx, "d"), autopilot.RuleDelegate, "empty")
		assert.Empty(t, c.Changes())
	})
}

func TestOnlyARequestedServerSupersedesAnother(t *testing.T) {
	for _, paused := range []bool{false, true} {
		var hooked []raft.ServerID
		slowHook := func(_ context.Context, s autopilot.Server, _ []autopilot.Server) error {
			time.Sleep(time.Second)
			hooked = append(hooked, s.ID)
			return nil
		}
		virtual(t, onRequest(autopilot.WithLeaveHook(slowHook), autopilot.WithJoinHook(slowHook)), func(t *testing.T, c *cluster.Cluster) {
			c.List.Configure(func(c *autopilot.Config) { c.Paused, c.CleanupDeadServers = paused, !paused })
			old := c.Node(c.Followers()[0])
			c.Kill(old.ID)
			c.List.SetStatus(autopilot.StatusFailed, old.ID)
			c.Add(autopilot.Server{ID: "d", Address: old.Address})
			c.Wait(time.Minute, is(old.ID, func(s autopilot.ServerState) bool { return s.Usurper == "d" && !s.Answering }))
			time.Sleep(time.Second)
			assert.Empty(t, c.Changes())

			require.NoError(t, c.Leader().Autopilot.Add(t.Context(), "d"))
			assert.Equal(t, []string{"demote " + string(old.ID), "remove " + string(old.ID), "add d"}, c.Trace())
			assert.Equal(t, []raft.ServerID{old.ID, "d"}, hooked)
		})
	}
}

func TestAddEvictsNoMemberThatHasHadNoTimeToReply(t *testing.T) {
	o := onRequest()
	o.Monitor = func(n *cluster.Node) autopilot.Monitor { // its replies do not tell who sent them
		return monitor.Poll(func(_ context.Context, m raft.Server) (autopilot.Stats, error) {
			if m.Suffrage != raft.Voter {
				return autopilot.Stats{}, errors.New("no reply")
			}
			return autopilot.Stats{Term: n.Raft.CurrentTerm(), LastIndex: n.Raft.LastIndex()}, nil
		})
	}
	virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
		pilot, ctx := c.Leader().Autopilot, t.Context()
		c.List.Set(autopilot.Server{ID: "x", Address: "shared:8300"}, autopilot.Server{ID: "y", Address: "shared:8300"})
		require.NoError(t, pilot.Add(ctx, "x"))
		assertHeld(t, pilot.Add(ctx, "y"), autopilot.RuleAddressConflict, "belongs to x")
		time.Sleep(time.Second)
		require.NoError(t, pilot.Add(ctx, "y"))
		assert.Equal(t, []string{"add x", "remove x", "add y"}, c.Trace())
	})
}

func TestAddReturnsTheFailureOfTheJoinHook(t *testing.T) {
	failing := func(context.Context, autopilot.Server, []autopilot.Server) error { return errors.New("disk full") }
	virtual(t, onRequest(autopilot.WithJoinHook(failing)), func(t *testing.T, c *cluster.Cluster) {
		c.Add(alive("d"))
		assertHeld(t, c.Leader().Autopilot.Add(t.Context(), "d"), autopilot.RuleHook, "disk full")
		c.Wait(time.Second, held("d", autopilot.RuleOnRequest))
		assert.Empty(t, c.Changes())
	})
}

func TestAddWorksWhilePausedAndMovesAMember(t *testing.T) {
	racy.Skip(t)
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.Paused = true }}, func(t *testing.T, c *cluster.Cluster) {
		id := c.Followers()[0]
		c.Move(id, "")
		c.Wait(time.Second, is(id, silent))
		require.NoError(t, c.Leader().Autopilot.Add(t.Context(), id))
		c.WaitForVoters(time.Minute, "a", "b", "c")
		assert.Equal(t, []string{"readdress " + string(id)}, c.Trace())
	})
}

func TestWithJoinsOnRequestOnlyARemovalByHandLeavesAServerListed(t *testing.T) {
	o := onRequest()
	o.Servers, o.Config = five, func(c *autopilot.Config) { c.DeadServerThreshold = 0 }
	o.Delegate = func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
		return delegate{List: l, remove: func(context.Context, autopilot.Server) error { return nil }}
	}
	virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
		f := c.Followers()
		require.NoError(t, c.Leader().Autopilot.Remove(t.Context(), f[0]))
		c.Wait(time.Second, held(f[0], autopilot.RuleOnRequest))

		c.List.SetStatus(autopilot.StatusUnknown, f[1])
		c.Kill(f[1])
		s := c.Wait(time.Minute, held(f[1], autopilot.RuleDelegate))
		assert.Contains(t, holdOf(s, f[1], autopilot.RuleDelegate).Reason, "list it as failed")
		c.Wait(time.Second, is(f[1], func(srv autopilot.ServerState) bool { return srv.Suffrage == autopilot.NonVoter }))
		assert.Equal(t, append(removals(f[0]), "demote "+string(f[1])), c.Trace(), "one of four voters is dead")
	})
}

func TestRefusedAddWakesNoSubscriber(t *testing.T) {
	virtual(t, onRequest(), func(t *testing.T, c *cluster.Cluster) {
		c.List.Set(autopilot.Server{ID: "d", Address: "d:8300", Status: autopilot.StatusFailed})
		before := c.Wait(time.Second, is("d", silent))
		assertHeld(t, c.Leader().Autopilot.Add(t.Context(), "d"), autopilot.RuleDelegate, "not listed as alive")
		time.Sleep(time.Second)
		assert.Equal(t, before.Revision, c.State().Revision)
	})
}
