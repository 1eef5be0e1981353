package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// format is the version of each command in the log, and of snapshots.
const format = 1

func checkFormat(what string, version int) error {
	if version != format {
		return fmt.Errorf("%s has the format %d, and this kv reads only %d", what, version, format)
	}
	return nil
}

// A command is one entry in raft's log.
type command struct {
	Format int    `json:"format"`
	Op     string `json:"op"`
	entry
	Config json.RawMessage `json:"config,omitempty"`
	Index  uint64          `json:"index,omitempty"` // that the Config must have
}

const (
	opPut    = "put"
	opDelete = "delete"
	opConfig = "config"
)

type entry struct {
	Key   string `json:"key,omitempty"`
	Value []byte `json:"value,omitempty"`
}

// A snapshot is one line of JSON for itself, and then one for each entry.
type snapshot struct {
	Format int `json:"format"`
	// Config is kept as it came, so that a setting from a later release passes through this one.
	Config      json.RawMessage `json:"config,omitempty"`
	ConfigIndex uint64          `json:"config_index"`

	values map[string][]byte // a value is replaced, never changed
}

type fsm struct {
	mu    sync.RWMutex
	state snapshot
}

func newFSM() *fsm { return &fsm{state: snapshot{Format: format, values: map[string][]byte{}}} }

func (f *fsm) get(key string) ([]byte, bool) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	value, found := f.state.values[key]
	return value, found
}

// config returns the stored Config and its index, which is 0 if there is none.
func (f *fsm) config() (autopilot.Config, uint64, error) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	c := autopilot.DefaultConfig()
	if f.state.ConfigIndex == 0 {
		return c, 0, nil
	}
	err := json.Unmarshal(f.state.Config, &c)
	return c, f.state.ConfigIndex, err
}

// Apply returns whether the command took effect. It stops the process at one that it cannot read,
// since to skip it would leave this server silently different from the others.
func (f *fsm) Apply(l *raft.Log) any {
	var c command
	err := json.Unmarshal(l.Data, &c)
	if err == nil {
		err = checkFormat("it", c.Format)
	}
	if err != nil {
		panic(fmt.Sprintf("kv: log entry %d: %v", l.Index, err))
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	switch c.Op {
	case opPut:
		f.state.values[c.Key] = c.Value
	case opDelete:
		delete(f.state.values, c.Key)
	case opConfig:
		if c.Index != f.state.ConfigIndex {
			return false
		}
		f.state.Config, f.state.ConfigIndex = c.Config, l.Index
	default:
		panic(fmt.Sprintf("kv: log entry %d has the unknown operation %q", l.Index, c.Op))
	}
	return true
}

func (f *fsm) Snapshot() (raft.FSMSnapshot, error) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	s := f.state
	s.values = maps.Clone(s.values)
	return s, nil
}

func (f *fsm) Restore(r io.ReadCloser) error {
	decoder, s := json.NewDecoder(r), snapshot{values: map[string][]byte{}}
	if err := decoder.Decode(&s); err != nil {
		return fmt.Errorf("reading the snapshot: %w", err)
	}
	if err := checkFormat("the snapshot", s.Format); err != nil {
		return err
	}
	for {
		var e entry
		if err := decoder.Decode(&e); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return fmt.Errorf("reading the snapshot: %w", err)
		}
		s.values[e.Key] = e.Value
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.state = s
	return nil
}

// Persist leaves the sink to raft, which closes it or, after an error, cancels it.
func (s snapshot) Persist(sink raft.SnapshotSink) error {
	w := bufio.NewWriter(sink)
	encoder := json.NewEncoder(w)
	if err := encoder.Encode(s); err != nil {
		return err
	}
	for key, value := range s.values {
		if err := encoder.Encode(entry{key, value}); err != nil {
			return err
		}
	}
	return w.Flush()
}

func (snapshot) Release() {}
