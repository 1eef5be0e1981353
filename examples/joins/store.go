package main

import (
	"context"
	"encoding/json"
	"io"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// An fsm is a joins.Store. A real one would have the program's own data too.
type fsm struct {
	raft *raft.Raft

	mu     sync.Mutex
	stored entry
}

// An entry is the value with its index. As a command, it has the index that it replaces.
type entry struct {
	Value []byte
	Index uint64
}

func (f *fsm) Load(context.Context) ([]byte, uint64, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.stored.Value, f.stored.Index, nil
}

func (f *fsm) CompareAndSet(_ context.Context, value []byte, index uint64) (bool, error) {
	command, err := json.Marshal(entry{value, index})
	if err != nil {
		return false, err
	}
	future := f.raft.Apply(command, time.Second)
	if err := future.Error(); err != nil {
		return false, err
	}
	return future.Response() == true, nil
}

func (f *fsm) Apply(log *raft.Log) any {
	f.mu.Lock()
	defer f.mu.Unlock()
	var e entry
	if json.Unmarshal(log.Data, &e) != nil || e.Index != f.stored.Index {
		return false
	}
	f.stored = entry{e.Value, log.Index}
	return true
}

func (f *fsm) Snapshot() (raft.FSMSnapshot, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.stored, nil
}

func (f *fsm) Restore(snapshot io.ReadCloser) error {
	var e entry
	if err := json.NewDecoder(snapshot).Decode(&e); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stored = e
	return nil
}

func (e entry) Persist(sink raft.SnapshotSink) error {
	if err := json.NewEncoder(sink).Encode(e); err != nil {
		return err // raft cancels the sink
	}
	return sink.Close()
}

func (entry) Release() {}
