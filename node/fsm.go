package node

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// format is the version of node's own entries, and of its part of a snapshot.
const format = 1

const (
	// entryMark is the Extensions of node's own entries. A mark in the Data could be forged by a client whose bytes
	// the application applies as they come.
	entryMark = "autopilot/node"
	// snapshotMark begins a snapshot that has node's state, as one line of JSON. The application's bytes follow.
	snapshotMark = "\x00autopilot/node snapshot\n"
)

// An entry is the Data of one of node's own log entries, as JSON.
type entry struct {
	Format int    `json:"format"`
	Op     string `json:"op"`

	// For opSet: the Index is the one that the value must have.
	Key string `json:"key,omitempty"`
	value
	// For opRestore, opLoaded and opEndRestore.
	Restore *restore `json:"restore,omitempty"`
}

const (
	opSet        = "set"
	opTry        = "try" // changes nothing; it lets the leader that wrote it use its FSM for a while
	opRestore    = "restore"
	opLoaded     = "loaded"
	opEndRestore = "end-restore"
)

// A value is kept as it came, so that a setting of a later release passes through this one.
type value struct {
	JSON  json.RawMessage `json:"value,omitempty"`
	Index uint64          `json:"index,omitempty"`
}

// state is what node replicates. It is replaced, never changed.
type state struct {
	Format  int              `json:"format"`
	Values  map[string]value `json:"values,omitempty"`
	Restore *restore         `json:"restore,omitempty"`
}

func (s *state) isEmpty() bool { return len(s.Values) == 0 && s.Restore == nil }

// encode returns what comes before the application's bytes in a snapshot.
func (s *state) encode() ([]byte, error) {
	line, err := json.Marshal(s)
	return fmt.Appendf(nil, "%s%s\n", snapshotMark, line), err
}

func checkFormat(what string, version int) error {
	if version != format {
		return fmt.Errorf("%s has the format %d, and this release of node reads only %d", what, version, format)
	}
	return nil
}

// An fsm keeps node's own entries and state from the application's FSM.
type fsm struct {
	app     raft.FSM
	state   atomic.Pointer[state]
	changed signal.Signal

	trial    atomic.Pointer[func()] // for the next opTry
	restored func(id string)        // is told when a restore is over
}

func (f *fsm) set(next *state) {
	if old := f.state.Swap(next).Restore; old != nil && (next.Restore == nil || next.Restore.ID != old.ID) {
		f.restored(old.ID)
	}
	f.changed.Raise()
}

func newFSM(app raft.FSM) *fsm {
	f := &fsm{app: app, restored: func(string) {}}
	f.state.Store(&state{Format: format})
	return f
}

// forRaft has the optional abilities that the application's FSM has.
func (f *fsm) forRaft() raft.FSM {
	if app, batches := f.app.(raft.BatchingFSM); batches {
		return batchingFSM{f, app}
	}
	return f
}

func isOwn(l *raft.Log) bool { return l.Type == raft.LogCommand && string(l.Extensions) == entryMark }

func (f *fsm) Apply(l *raft.Log) any {
	if !isOwn(l) {
		return f.app.Apply(l)
	}
	applied, err := f.applyOwn(l)
	if err != nil { // to skip an entry would leave this server silently different from the others
		panic(fmt.Sprintf("node: log entry %d: %v", l.Index, err))
	}
	return applied
}

// applyOwn reports whether the entry took effect.
func (f *fsm) applyOwn(l *raft.Log) (bool, error) {
	var e entry
	if err := json.Unmarshal(l.Data, &e); err != nil {
		return false, err
	}
	if err := checkFormat("it", e.Format); err != nil {
		return false, err
	}
	next := *f.state.Load()
	switch e.Op {
	case opSet:
		if next.Values[e.Key].Index != e.Index || next.Restore != nil {
			return false, nil
		}
		values := map[string]value{}
		maps.Copy(values, next.Values)
		values[e.Key] = value{e.JSON, l.Index}
		next.Values = values
	case opTry:
		if trial := f.trial.Swap(nil); trial != nil {
			(*trial)()
		}
	case opRestore:
		e.Restore.Term, e.Restore.Index = l.Term, max(l.Index, e.Restore.Backup.Index)
		if old := next.Restore; old != nil {
			e.Restore.Index = max(e.Restore.Index, old.snapshotIndex(l.Term+1))
		}
		next.Restore = e.Restore
	case opLoaded: // in a later term, its writer may have got another leader's log, without the snapshot
		if next.Restore != nil && next.Restore.ID == e.Restore.ID && e.Restore.Term == l.Term {
			loaded := *next.Restore
			loaded.Loaded, next.Restore = true, &loaded
		}
	case opEndRestore:
		if next.Restore != nil && next.Restore.ID == e.Restore.ID {
			next.Restore = nil
		}
	default:
		return false, fmt.Errorf("its operation %q is not known", e.Op)
	}
	f.set(&next)
	return true, nil
}

// StoreConfiguration is there even if the application's FSM lacks it. Raft can then take a snapshot straight
// after a change of members.
func (f *fsm) StoreConfiguration(index uint64, c raft.Configuration) {
	if app, stores := f.app.(raft.ConfigurationStore); stores {
		app.StoreConfiguration(index, c)
	}
}

type batchingFSM struct {
	*fsm
	app raft.BatchingFSM
}

func (f batchingFSM) ApplyBatch(logs []*raft.Log) []any {
	i := slices.IndexFunc(logs, isOwn)
	if i < 0 {
		return f.app.ApplyBatch(logs)
	}
	var responses []any
	if i > 0 {
		responses = slices.Clone(f.app.ApplyBatch(logs[:i:i]))
	}
	responses = append(responses, f.Apply(logs[i]))
	if rest := logs[i+1:]; len(rest) > 0 {
		responses = append(responses, f.ApplyBatch(rest)...)
	}
	return responses
}

func (f *fsm) Snapshot() (raft.FSMSnapshot, error) {
	s := f.state.Load()
	app, err := f.app.Snapshot()
	if err != nil || s.isEmpty() { // a server without node can then read it
		return app, err
	}
	return snapshot{app, s}, nil
}

type snapshot struct {
	raft.FSMSnapshot
	state *state
}

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	own, err := s.state.encode()
	if err == nil {
		_, err = sink.Write(own)
	}
	if err != nil {
		return err
	}
	return s.FSMSnapshot.Persist(sink)
}

func (f *fsm) Restore(from io.ReadCloser) error {
	s, _, rest, err := splitSnapshot(from)
	if err != nil {
		return err
	}
	if err := f.app.Restore(readCloser{rest, from}); err != nil {
		return err
	}
	f.set(s)
	return nil
}

type readCloser struct {
	io.Reader
	io.Closer
}

// splitSnapshot returns node's state, which is empty in a snapshot from before node, its size, and the application's bytes.
func splitSnapshot(from io.Reader) (_ *state, size int, app io.Reader, _ error) {
	s, r := &state{Format: format}, bufio.NewReader(from)
	mark, err := r.Peek(len(snapshotMark))
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, 0, nil, err
	}
	if !bytes.Equal(mark, []byte(snapshotMark)) {
		return s, 0, r, nil
	}
	_, _ = r.Discard(len(snapshotMark)) // it is in the buffer
	line, err := r.ReadBytes('\n')
	if err == nil {
		err = json.Unmarshal(line, s)
	}
	if err != nil {
		return nil, 0, nil, fmt.Errorf("reading node's part of the snapshot: %w", err)
	}
	return s, len(snapshotMark) + len(line), r, checkFormat("the snapshot", s.Format)
}

// restoreOwn reads node's state alone, where raft restores no snapshot at its start.
func (f *fsm) restoreOwn(snapshots raft.SnapshotStore) error {
	all, err := snapshots.List()
	if err != nil || len(all) == 0 {
		return err
	}
	_, from, err := snapshots.Open(all[0].ID)
	if err != nil {
		return err
	}
	defer from.Close()
	s, _, _, err := splitSnapshot(from)
	if err == nil {
		f.set(s)
	}
	return err
}
