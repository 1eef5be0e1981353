package cluster

import (
	"cmp"
	"io"
	"time"

	"github.com/hashicorp/raft"
)

// A faultyFSM is a node's FSM behind its faults. Once the node is killed it holds nothing back, as raft
// cannot shut down before the FSM returns.
type faultyFSM struct {
	node   *Node
	faults *faults
}

// newFaultyFSM returns an FSM with just the optional interfaces of the node's own.
func newFaultyFSM(n *Node, f *faults) raft.FSM {
	m := faultyFSM{n, f}
	_, batches := n.FSM.(raft.BatchingFSM)
	_, configures := n.FSM.(raft.ConfigurationStore)
	switch {
	case batches && configures:
		return struct {
			faultyFSM
			batcher
			configurer
		}{m, batcher(m), configurer(m)}
	case batches:
		return struct {
			faultyFSM
			batcher
		}{m, batcher(m)}
	case configures:
		return struct {
			faultyFSM
			configurer
		}{m, configurer(m)}
	}
	return m
}

func (m faultyFSM) wait(operations int) {
	now := time.Now()
	m.node.fsmWaits.Store(&now)
	defer m.node.fsmWaits.Store(nil)
	m.faults.wait(m.node, operations)
}

// FSMWaitsSince returns when the call began that StickFSM or SlowFSM holds back, or zero if there is none. An FSM
// that is stuck shows nothing until raft gives it work.
func (n *Node) FSMWaitsSince() time.Time { return *cmp.Or(n.fsmWaits.Load(), new(time.Time)) }

func (m faultyFSM) Apply(entry *raft.Log) any {
	m.wait(1)
	return m.node.FSM.Apply(entry)
}

func (m faultyFSM) Snapshot() (raft.FSMSnapshot, error) { return m.node.FSM.Snapshot() }

func (m faultyFSM) Restore(snapshot io.ReadCloser) error {
	m.wait(1)
	return m.node.FSM.Restore(snapshot)
}

type batcher faultyFSM

func (b batcher) ApplyBatch(entries []*raft.Log) []any {
	faultyFSM(b).wait(len(entries))
	return b.node.FSM.(raft.BatchingFSM).ApplyBatch(entries)
}

type configurer faultyFSM

func (c configurer) StoreConfiguration(index uint64, configuration raft.Configuration) {
	faultyFSM(c).wait(1)
	c.node.FSM.(raft.ConfigurationStore).StoreConfiguration(index, configuration)
}
