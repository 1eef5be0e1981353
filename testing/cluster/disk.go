package cluster

import (
	"errors"
	"io"
	"sync"

	"github.com/hashicorp/raft"
)

var (
	errFull        = errors.New("no space left on device")
	errOldSnapshot = errors.New("the disk has a newer snapshot")
)

// A disk is what outlasts a restart.
type disk struct {
	logs     *raft.InmemStore
	recovers bool // at the next start

	mu       sync.Mutex
	snapshot *raft.InmemSnapshotStore
	index    uint64 // of the snapshot
}

func newDisk() *disk {
	return &disk{logs: raft.NewInmemStore(), snapshot: raft.NewInmemSnapshotStore()}
}

func (d *disk) latest() *raft.InmemSnapshotStore {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.snapshot
}

// A store is one node's way to its disk, behind the disk's faults. It is raft's LogStore, StableStore
// and SnapshotStore.
type store struct {
	*raft.InmemStore
	node   *Node
	faults *faults
	stored func(id raft.ServerID, index, term uint64)
	turn   chan struct{} // held for a write; a mutex would stop virtual time
}

func newStore(n *Node, f *faults, stored func(raft.ServerID, uint64, uint64)) *store {
	if stored == nil {
		stored = func(raft.ServerID, uint64, uint64) {}
	}
	return &store{InmemStore: n.disk.logs, node: n, faults: f, stored: stored, turn: make(chan struct{}, 1)}
}

// write does one write after another, as a bolt file does. Those of a killed node are lost.
func (s *store) write(needsRoom bool, do func() error) error {
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	switch on := s.faults.wait(s.node, 1); {
	case s.node.life.Err() != nil:
		return raft.ErrRaftShutdown
	case on.full && needsRoom:
		return errFull
	}
	return do()
}

func (s *store) StoreLog(entry *raft.Log) error { return s.StoreLogs([]*raft.Log{entry}) }

func (s *store) StoreLogs(entries []*raft.Log) error {
	err := s.write(true, func() error { return s.InmemStore.StoreLogs(entries) })
	if err == nil && len(entries) > 0 {
		last := entries[len(entries)-1]
		s.stored(s.node.ID, last.Index, last.Term)
	}
	return err
}

func (s *store) DeleteRange(first, last uint64) error {
	return s.write(true, func() error { return s.InmemStore.DeleteRange(first, last) })
}

func (s *store) Set(key, value []byte) error {
	return s.write(false, func() error { return s.InmemStore.Set(key, value) })
}

func (s *store) SetUint64(key []byte, value uint64) error {
	err := s.write(false, func() error { return s.InmemStore.SetUint64(key, value) })
	if errors.Is(err, raft.ErrRaftShutdown) {
		return nil // raft panics if it cannot write its term, and nobody hears from a killed node
	}
	return err
}

func (s *store) List() ([]*raft.SnapshotMeta, error) { return s.node.disk.latest().List() }

func (s *store) Open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	return s.node.disk.latest().Open(id)
}

func (s *store) Create(v raft.SnapshotVersion, index, term uint64, c raft.Configuration, cIndex uint64, t raft.Transport) (raft.SnapshotSink, error) {
	snapshot := raft.NewInmemSnapshotStore()
	inner, err := snapshot.Create(v, index, term, c, cIndex, t)
	// Raft closes a sink that the FSM has closed already.
	return sink{inner, sync.OnceValue(func() error { return s.keep(snapshot, index, term) })}, err
}

// keep refuses a snapshot that is older than the disk's own, unless the log has the entries between them.
// Raft v1.7.3 may send one, and the follower then panics, which would take every node with it.
func (s *store) keep(snapshot *raft.InmemSnapshotStore, index, term uint64) error {
	err := s.write(true, func() error {
		d := s.node.disk
		d.mu.Lock()
		defer d.mu.Unlock()
		if index < d.index && (s.GetLog(index+1, new(raft.Log)) != nil || s.GetLog(d.index, new(raft.Log)) != nil) {
			return errOldSnapshot
		}
		d.snapshot, d.index = snapshot, index
		return nil
	})
	if err == nil {
		s.stored(s.node.ID, index, term)
	}
	return err
}

// A sink shows its snapshot only once it is closed. Raft's own in-memory store shows one before it is
// complete, which a kill would leave behind.
type sink struct {
	raft.SnapshotSink
	close func() error
}

func (s sink) Close() error { return s.close() }
