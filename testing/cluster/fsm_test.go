package cluster_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/testing/cluster"
)

func TestStickFSM(t *testing.T) {
	onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, leader *cluster.Node) {
		id := c.Followers()[0]
		applied := func() int {
			time.Sleep(20 * time.Second)
			return len(c.Node(id).FSM.(*raft.MockFSM).Logs())
		}
		c.StickFSM(id)
		require.NoError(t, c.Apply([]byte("x")))
		assert.Equal(t, 1, applied())
		assert.Equal(t, leader.Raft.LastIndex(), c.Node(id).Raft.LastIndex(), "it still stores")
		c.Restart(id)
		assert.Zero(t, applied(), "the fault outlasts a restart")
		c.MendFSM(id)
		assert.Equal(t, 2, applied())

		require.NoError(t, c.Node(id).Raft.Snapshot().Error())
		c.StickFSM()
		c.Restart(id)
		leader.Raft.Apply([]byte("x"), 0)
		assert.Equal(t, 2, applied(), "a node starts from its snapshot all the same")
	}) // and the test can end while they are stuck
}

func TestSlowFSM(t *testing.T) {
	onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, _ *cluster.Node) {
		c.SlowFSM(time.Second)
		assert.Equal(t, time.Second, timed(t, write(c)))
		c.MendFSM()
		assert.Zero(t, timed(t, write(c)))
	})
}

// calls counts what raft gives to an FSM through each optional interface.
type calls struct{ batches, configurations atomic.Int64 }

type batching struct{ *calls }

func (b batching) ApplyBatch(entries []*raft.Log) []any {
	b.batches.Add(1)
	return make([]any, len(entries))
}

type configuring struct{ *calls }

func (c configuring) StoreConfiguration(uint64, raft.Configuration) { c.configurations.Add(1) }

func TestAnFSMKeepsItsOptionalInterfaces(t *testing.T) {
	for name, test := range map[string]struct {
		fsm                     func(*calls) raft.FSM
		batches, configurations bool
	}{
		"batching": {batches: true, fsm: func(c *calls) raft.FSM {
			return struct {
				raft.FSM
				batching
			}{new(raft.MockFSM), batching{c}}
		}},
		"configuring": {configurations: true, fsm: func(c *calls) raft.FSM {
			return struct {
				raft.FSM
				configuring
			}{new(raft.MockFSM), configuring{c}}
		}},
		// Raft puts configurations into the batches.
		"both": {batches: true, fsm: func(c *calls) raft.FSM {
			return struct {
				raft.FSM
				batching
				configuring
			}{new(raft.MockFSM), batching{c}, configuring{c}}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			var got calls
			o := cluster.Options{FSM: func(raft.ServerID) raft.FSM { return test.fsm(&got) }}
			onPipes(t, o, func(t *testing.T, c *cluster.Cluster, leader *cluster.Node) {
				assert.Equal(t, test.batches, got.batches.Load() > 0)
				assert.Equal(t, test.configurations, got.configurations.Load() > 0)

				c.SlowFSM(time.Second)
				assert.Equal(t, time.Second, timed(t, write(c)))
				assert.Equal(t, time.Second, timed(t, func() error { return leader.Raft.DemoteVoter(c.Followers()[0], 0, 0).Error() }))
			})
		})
	}
}
