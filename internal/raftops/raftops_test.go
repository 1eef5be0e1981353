package raftops_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A stuckFSM applies no command until it is freed.
type stuckFSM struct {
	raft.MockFSM
	free chan struct{}
}

func (f *stuckFSM) Apply(l *raft.Log) any {
	<-f.free
	return f.MockFSM.Apply(l)
}

// bare runs a test on three real raft nodes with no autopilot, in virtual time. Their FSMs are stuck
// from the first command on, until free is called.
func bare(t *testing.T, test func(t *testing.T, c *cluster.Cluster, free func())) {
	synctest.Test(t, func(t *testing.T) {
		freed, free := context.WithCancel(context.Background())
		gate := make(chan struct{})
		context.AfterFunc(freed, func() { close(gate) })
		c := cluster.Start(t, cluster.Options{
			Unmanaged: []raft.ServerID{"a", "b", "c"},
			FSM:       func(raft.ServerID) raft.FSM { return &stuckFSM{free: gate} },
		})
		defer time.Sleep(10 * time.Second) // for the futures that were left behind, and raft's transfers
		defer free()
		time.Sleep(time.Second)
		test(t, c, free)
	})
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func TestAwaitLeavesAFutureBehindWithTheCause(t *testing.T) {
	bare(t, func(t *testing.T, c *cluster.Cluster, free func()) {
		write := func() raft.Future { return c.Leader().Raft.Apply(nil, 0) }
		overdue := errors.New("overdue")
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Minute, overdue)
		defer cancel()
		require.ErrorIs(t, raftops.Await(ctx, write), overdue)

		before := c.Leader().Raft.LastIndex()
		require.ErrorIs(t, raftops.Await(ctx, write), overdue)
		synctest.Wait()
		assert.Equal(t, before, c.Leader().Raft.LastIndex(), "nothing is submitted once the context has ended")

		free()
		require.NoError(t, raftops.Await(t.Context(), write))
		assert.ErrorIs(t, raftops.Await(t.Context(), c.Node(c.Followers()[0]).Raft.VerifyLeader), raft.ErrNotLeader)
	})
}

func TestAwaitFSM(t *testing.T) {
	bare(t, func(t *testing.T, c *cluster.Cluster, free func()) {
		r := c.Leader().Raft
		r.Apply(nil, 0)
		assert.False(t, raftops.AwaitFSM(within(t, time.Minute), r.Barrier))
		assert.False(t, raftops.AwaitFSM(within(t, time.Second), c.Node(c.Followers()[0]).Raft.Barrier))
		time.AfterFunc(time.Minute, free)
		assert.True(t, raftops.AwaitFSM(t.Context(), r.Barrier))
		assert.Len(t, c.Leader().FSM.(*stuckFSM).Logs(), 1)
	})
}

func TestConfigurationIndexWritesNothingAndWaitsForTheCommit(t *testing.T) {
	bare(t, func(t *testing.T, c *cluster.Cluster, _ func()) {
		r := c.Leader().Raft
		added := r.AddNonvoter("d", "d:1", 0, 0)
		require.NoError(t, added.Error())
		assert.Zero(t, r.GetConfiguration().Index(), "raft now tells the index itself")
		index, err := raftops.ConfigurationIndex(t.Context(), r)
		require.NoError(t, err)
		assert.Equal(t, added.Index(), index)
		assert.Equal(t, index, r.LastIndex())

		_, err = raftops.ConfigurationIndex(t.Context(), c.Node(c.Followers()[0]).Raft)
		require.ErrorIs(t, err, raft.ErrNotLeader)

		c.Slow(c.Followers()[0], 100*time.Millisecond)
		c.Slow(c.Followers()[1], 100*time.Millisecond)
		r.AddNonvoter("e", "e:1", 0, 0)
		began := time.Now()
		later, err := raftops.ConfigurationIndex(t.Context(), r)
		require.NoError(t, err)
		assert.Greater(t, later, index)
		assert.GreaterOrEqual(t, time.Since(began), 200*time.Millisecond)
	})
}

func TestCommitMakesEachChangeWithoutWaitingForTheFSM(t *testing.T) {
	for _, stuck := range []bool{false, true} {
		bare(t, func(t *testing.T, c *cluster.Cluster, _ func()) {
			r := c.Leader().Raft
			if stuck {
				r.Apply(nil, 0)
			}
			index, err := raftops.ConfigurationIndex(t.Context(), r)
			require.NoError(t, err)
			for _, step := range []struct {
				command raft.ConfigurationChangeCommand
				address raft.ServerAddress
				want    []raft.Server
			}{
				{raft.AddNonvoter, "d:1", []raft.Server{{Suffrage: raft.Nonvoter, ID: "d", Address: "d:1"}}},
				{raft.AddVoter, "d:1", []raft.Server{{Suffrage: raft.Voter, ID: "d", Address: "d:1"}}},
				{raft.AddNonvoter, "d:2", []raft.Server{{Suffrage: raft.Voter, ID: "d", Address: "d:2"}}},
				{raft.DemoteVoter, "d:2", []raft.Server{{Suffrage: raft.Nonvoter, ID: "d", Address: "d:2"}}},
				{raft.RemoveServer, "d:2", []raft.Server{}},
			} {
				index, err = raftops.Commit(within(t, time.Second), r, raftops.Change{Command: step.command, ID: "d", Address: step.address}, index)
				require.NoError(t, err)
				assert.Equal(t, r.LastIndex(), index)
				assert.Equal(t, step.want, raftops.Members(r)[3:])
			}
		})
	}
}

func TestCommitIsRefusedOnAnotherConfiguration(t *testing.T) {
	bare(t, func(t *testing.T, c *cluster.Cluster, _ func()) {
		r := c.Leader().Raft
		index, err := raftops.ConfigurationIndex(t.Context(), r)
		require.NoError(t, err)
		require.NoError(t, r.AddNonvoter("d", "d:1", 0, 0).Error())
		_, err = raftops.Commit(t.Context(), r, raftops.Change{Command: raft.DemoteVoter, ID: c.Followers()[0]}, index)
		assert.True(t, raftops.Outdated(err), err)
		assert.True(t, raftops.Outdated(fmt.Errorf("demote: %w", err)))
		assert.False(t, raftops.Outdated(raft.ErrNotLeader))
		assert.False(t, raftops.Outdated(nil))
	})
}

func TestCommitWithoutAMajorityIsNoSuccess(t *testing.T) {
	bare(t, func(t *testing.T, c *cluster.Cluster, _ func()) {
		r := c.Leader().Raft
		index, err := raftops.ConfigurationIndex(t.Context(), r)
		require.NoError(t, err)
		c.Kill(c.Followers()...)
		_, err = raftops.Commit(t.Context(), r, raftops.Change{Command: raft.AddNonvoter, ID: "d", Address: "d:1"}, index)
		require.ErrorIs(t, err, raft.ErrLeadershipLost)
		assert.Len(t, raftops.Members(r), 4, "raft shows it all the same")
	})
}

func TestTransferReturnsOnceItIsKnownWhoLeads(t *testing.T) {
	bare(t, func(t *testing.T, c *cluster.Cluster, _ func()) {
		old, next := c.Leader(), c.Node(c.Followers()[0])
		before, isLocal := raftops.CurrentLeader(old.Raft)
		require.True(t, isLocal)
		assert.Equal(t, raftops.Leader{Term: old.Raft.CurrentTerm(), ID: old.ID, Address: old.Address}, before)

		require.NoError(t, raftops.Transfer(t.Context(), old.Raft, before.Term, next.ID, next.Address))
		after, isLocal := raftops.CurrentLeader(old.Raft)
		assert.False(t, isLocal)
		assert.Equal(t, raftops.Leader{ID: next.ID, Address: next.Address}, after)

		require.NoError(t, raftops.Transfer(t.Context(), next.Raft, next.Raft.CurrentTerm(), old.ID, old.Address))
		assert.False(t, raftops.Leads(old.Raft, before.Term), "it leads again, but not in that term")
		assert.True(t, raftops.Leads(old.Raft, old.Raft.CurrentTerm()))
	})
}

// misdirected hands leadership to one server, whichever is asked for.
type misdirected struct {
	*raft.Raft
	to *cluster.Node
}

func (m misdirected) LeadershipTransferToServer(raft.ServerID, raft.ServerAddress) raft.Future {
	return m.Raft.LeadershipTransferToServer(m.to.ID, m.to.Address)
}

func TestTransferFailsIfAnotherIsElected(t *testing.T) {
	bare(t, func(t *testing.T, c *cluster.Cluster, _ func()) {
		r, wanted, other := c.Leader().Raft, c.Node(c.Followers()[0]), c.Node(c.Followers()[1])
		err := raftops.Transfer(t.Context(), misdirected{r, other}, r.CurrentTerm(), wanted.ID, wanted.Address)
		assert.EqualError(t, err, fmt.Sprintf("%q was elected instead", other.ID))
	})
}

func TestFollowLooksAtOnceAndAtEachChange(t *testing.T) {
	bare(t, func(t *testing.T, c *cluster.Cluster, _ func()) {
		old, next := c.Leader(), c.Node(c.Followers()[0])
		var leads atomic.Bool
		ended := make(chan error)
		go func() {
			ended <- raftops.Follow(t.Context(), old.Raft, func() { _, isLocal := raftops.CurrentLeader(old.Raft); leads.Store(isLocal) })
		}()
		synctest.Wait()
		assert.True(t, leads.Load())
		require.NoError(t, raftops.Transfer(t.Context(), old.Raft, old.Raft.CurrentTerm(), next.ID, next.Address))
		synctest.Wait()
		assert.False(t, leads.Load())

		require.NoError(t, raftops.Follow(within(t, time.Second), next.Raft, func() {}))
		c.Kill(old.ID)
		assert.ErrorIs(t, <-ended, raft.ErrRaftShutdown)
	})
}
