package cluster

import (
	"io"

	"github.com/hashicorp/raft"
)

// A machine is a node's FSM behind its faults. Once the node is killed it holds nothing back, as raft
// cannot shut down before the FSM returns.
type machine struct {
	node   *Node
	brakes *brakes
}

// newMachine returns an FSM with just the optional interfaces of the node's own.
func newMachine(n *Node, b *brakes) raft.FSM {
	m := machine{n, b}
	_, batches := n.FSM.(raft.BatchingFSM)
	_, configures := n.FSM.(raft.ConfigurationStore)
	switch {
	case batches && configures:
		return struct {
			machine
			batcher
			configurer
		}{m, batcher(m), configurer(m)}
	case batches:
		return struct {
			machine
			batcher
		}{m, batcher(m)}
	case configures:
		return struct {
			machine
			configurer
		}{m, configurer(m)}
	}
	return m
}

func (m machine) Apply(entry *raft.Log) any {
	m.brakes.wait(m.node, 1)
	return m.node.FSM.Apply(entry)
}

func (m machine) Snapshot() (raft.FSMSnapshot, error) { return m.node.FSM.Snapshot() }

func (m machine) Restore(snapshot io.ReadCloser) error {
	m.brakes.wait(m.node, 1)
	return m.node.FSM.Restore(snapshot)
}

type batcher machine

func (b batcher) ApplyBatch(entries []*raft.Log) []any {
	b.brakes.wait(b.node, len(entries))
	return b.node.FSM.(raft.BatchingFSM).ApplyBatch(entries)
}

type configurer machine

func (c configurer) StoreConfiguration(index uint64, configuration raft.Configuration) {
	c.brakes.wait(c.node, 1)
	c.node.FSM.(raft.ConfigurationStore).StoreConfiguration(index, configuration)
}
