package node

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/backup"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/operator"
)

// A restore is in node's state from the entry that decides on it until the one that ends it.
//
// Raft's own Restore is not atomic: a leader that dies in the middle comes back with other data than the rest. So the
// file is first stored on a majority, and then the decision is committed. From there on, whoever leads calls raft's
// Restore, and then writes an entry that says so. A server can get that entry only by way of the snapshot before it, so
// once it is committed no leader has other data. A restore is never undone, as that could lose a later write.
type restore struct {
	ID     string      `json:"id"` // which names the staged file
	Backup backup.Info `json:"backup"`
	// Term is that of the entry that has decided on it. Index is at least that entry's and the backup's.
	Term  uint64 `json:"term"`
	Index uint64 `json:"index"`
	// Config and Joins are the running cluster's. An application's own stores are in the FSM that is replaced.
	Config json.RawMessage `json:"config"`
	Joins  []byte          `json:"joins,omitempty"`
	// Loaded means that the backup's data is the cluster's for good.
	Loaded bool `json:"loaded,omitempty"`
}

// snapshotIndex puts each leader's snapshot beyond whatever an earlier leader may have stored after its own.
func (r *restore) snapshotIndex(term uint64) uint64 { return r.Index + (term-r.Term)<<20 }

var errRestoring = fmt.Errorf("%w: a backup is being restored", autopilot.ErrNotReady)

// restoring reports whether the autopilot is to take no step, and whether a write would be replaced by the backup.
func (n *Node) restoring() (holdsSteps, holdsWrites bool) {
	r, trying := n.fsm.state.Load().Restore, n.trying.Load()
	return trying || r != nil, trying || r != nil && !r.Loaded
}

// Restore replaces the data of the whole cluster with a backup's. Call it on the leader. The members, the identity and
// the Config stay as they are, and no vote moves. Every member must run node.
//
// It first checks the file, and that the FSM can read it. An error that has backup.ErrInvalid, autopilot.ErrNotReady
// or raft.ErrNotLeader in it means that nothing has changed. After any other, the next leader may yet finish the restore.
// Meanwhile OnLeader answers 503, and a write that goes to raft in another way is replaced like the earlier ones.
func (n *Node) Restore(ctx context.Context, file io.Reader) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(n.life, cancel)()
	if n.raft.State() != raft.Leader {
		return raft.ErrNotLeader
	}
	if !n.preparing.TryLock() {
		return errRestoring
	}
	defer n.preparing.Unlock()
	r := &restore{ID: metadata.RandomName()}
	if err := n.prepareRestore(ctx, r, file); err != nil {
		n.staging.remove(r.ID)
		if !errors.Is(err, backup.ErrInvalid) {
			err = unchangedError{err}
		}
		return fmt.Errorf("%w; nothing has been changed", err)
	}
	err := n.decideRestore(ctx, r)
	for err == nil {
		changed := n.fsm.changed.Next()
		if now := n.fsm.state.Load().Restore; now == nil || now.ID != r.ID {
			n.edits.RLock() // the caller's next edit must not find the stores locked
			defer n.edits.RUnlock()
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

// An unchangedError has the operator API answer 503, whatever its cause.
type unchangedError struct{ cause error }

func (e unchangedError) Error() string { return e.cause.Error() }
func (unchangedError) Unwrap() error   { return autopilot.ErrNotReady }

func (n *Node) prepareRestore(ctx context.Context, r *restore, file io.Reader) (err error) {
	if r.Backup, err = n.staging.store(r.ID, file); err != nil {
		return err
	}
	if err := n.checkEntryIsSafe(ctx); err != nil {
		return err
	}
	if err := n.tryBackup(ctx, r.ID); err != nil {
		return err
	}
	return n.spread(ctx, r.ID)
}

// tryBackup has the leader's FSM read the backup, and then its own data again. Raft panics at a snapshot that the FSM
// refuses, and once a restore is decided on, each leader would in turn.
func (n *Node) tryBackup(ctx context.Context, id string) error {
	n.trying.Store(true)
	defer n.pilot.Refresh()
	defer n.trying.Store(false)
	if err := n.awaitPause(ctx); err != nil {
		return err
	}
	// An FSM that keeps its state on disk needs a snapshot to go back to, if this server crashes meanwhile.
	if all, err := n.folder.Snapshots.List(); err != nil || len(all) == 0 {
		if err := raftops.Await(ctx, func() raft.Future { return n.raft.Snapshot() }); err != nil {
			return fmt.Errorf("taking a snapshot: %w", err)
		}
	}
	outcome := make(chan error, 1)
	trial := func() { outcome <- n.staging.try(id, n.fsm.app) }
	n.fsm.trial.Store(&trial)
	_, err := n.apply(ctx, entry{Op: opTry})
	if n.fsm.trial.Swap(nil) != nil {
		return err
	}
	return errors.Join(<-outcome, err)
}

// awaitPause waits until the autopilot has seen that it is to take no step. It would take a leader that is busy with
// a large backup for a stuck one.
func (n *Node) awaitPause(ctx context.Context) error {
	n.pilot.Refresh()
	for s, err := range n.pilot.Subscribe(ctx) {
		if err == nil && s.Config.Paused || errors.Is(err, raft.ErrNotLeader) {
			return err
		}
	}
	return ctx.Err()
}

func (n *Node) decideRestore(ctx context.Context, r *restore) error {
	n.edits.Lock()
	defer n.edits.Unlock()
	if err := n.noteSettings(ctx, r); err != nil {
		return fmt.Errorf("%w; nothing has been changed", unchangedError{err})
	}
	_, err := n.apply(ctx, entry{Op: opRestore, Restore: r})
	return err
}

func (n *Node) noteSettings(ctx context.Context, r *restore) error {
	if err := Await(ctx, n.raft.Barrier(0)); err != nil { // for an edit whose caller has given up on it
		return err
	}
	c, _, err := n.store.Load(ctx)
	if err == nil {
		r.Config, err = json.Marshal(c)
	}
	if err == nil && n.members.joinStore != nil {
		r.Joins, _, err = n.members.joinStore.Load(ctx)
	}
	if err == nil {
		err = n.checkEntryIsSafe(ctx)
	}
	return err
}

// finishRestores does a leader's part in any restore that has been decided on, by this leader or an earlier one.
func (n *Node) finishRestores(ctx context.Context) {
	for logged := ""; ctx.Err() == nil; {
		changed := n.fsm.changed.Next()
		n.pilot.Refresh()
		if n.fsm.state.Load().Restore == nil {
			select {
			case <-changed:
			case <-ctx.Done():
			}
			continue
		}
		err := n.advanceRestore(ctx)
		if err == nil {
			continue
		}
		if err.Error() != logged && ctx.Err() == nil && !errors.Is(err, raft.ErrNotLeader) {
			logged = err.Error()
			n.log.Warn("the restore cannot go on yet", "reason", err)
		}
		signal.Sleep(ctx, 250*time.Millisecond)
	}
}

func (n *Node) advanceRestore(ctx context.Context) error {
	n.edits.Lock() // so that no other restore takes this one's place meanwhile
	defer n.edits.Unlock()
	term := n.raft.CurrentTerm()
	if err := Await(ctx, n.raft.Barrier(0)); err != nil {
		return err
	}
	switch s := n.fsm.state.Load(); {
	case s.Restore == nil:
		return nil
	case !s.Restore.Loaded:
		return n.loadBackup(ctx, *s, term)
	default:
		return n.endRestore(ctx, s.Restore)
	}
}

// loadBackup has raft replace the data with the backup's, and node's state with s.
func (n *Node) loadBackup(ctx context.Context, s state, term uint64) error {
	r := s.Restore
	if err := n.awaitPause(ctx); err != nil {
		return err
	}
	if err := n.fetch(ctx, r.ID); err != nil {
		return err
	}
	data, size, err := n.staging.open(r.ID)
	if err != nil {
		return err
	}
	defer data.Close()
	own, err := s.encode()
	if err != nil {
		return err
	}
	meta := &raft.SnapshotMeta{Version: raft.SnapshotVersionMax, Index: r.snapshotIndex(term), Size: int64(len(own)) + size}
	snapshot := io.MultiReader(termCheck{n.raft, term}, bytes.NewReader(own), data)
	n.log.Warn("replacing all data with a backup", "cluster", r.Backup.Cluster, "index", r.Backup.Index, "time", r.Backup.Time)
	err = signal.Abandonable(ctx, func(f func()) { go f() }, func() error { return n.raft.Restore(meta, snapshot, 0) })
	if err == nil {
		_, err = n.apply(ctx, entry{Op: opLoaded, Restore: &restore{ID: r.ID, Term: term}})
	} else if ctx.Err() == nil && n.staging.damaged(r.ID) {
		n.staging.remove(r.ID) // another server has it too
	}
	return err
}

// A termCheck is an empty reader that fails in another term. Raft reads it on its own loop. Had this server lost the
// lead and won it again, another might have finished the restore, and acknowledged writes since.
type termCheck struct {
	raft *raft.Raft
	term uint64
}

func (c termCheck) Read([]byte) (int, error) {
	if c.raft.CurrentTerm() != c.term {
		return 0, raft.ErrLeadershipLost
	}
	return 0, io.EOF
}

// restoreLogs lets a server follow another leader after its own call of raft's Restore has reached nobody. That leaves
// a gap in its log, and raft refuses for good the entries that fall into a gap. So it finds one there that conflicts
// with any, and drops what follows. A leader sends such entries only once it has found that nothing later matches.
type restoreLogs struct {
	raft.LogStore
	node *Node
}

func (l restoreLogs) GetLog(index uint64, entry *raft.Log) error {
	err := l.LogStore.GetLog(index, entry)
	if !errors.Is(err, raft.ErrLogNotFound) {
		return err
	}
	r, local := l.node.fsm.state.Load().Restore, l.node.members.local.Load()
	if r == nil || r.Loaded || local == nil || (*local).RaftState() != raft.Follower {
		return err
	}
	var last raft.Log
	end, _ := l.LastIndex() // 0 after an error
	if _, term := (*local).Leader(); index >= end || l.LogStore.GetLog(end, &last) != nil || last.Term >= term {
		return err
	}
	*entry = raft.Log{Index: index, Type: raft.LogNoop}
	return nil
}

func (l restoreLogs) IsMonotonic() bool {
	logs, ok := l.LogStore.(raft.MonotonicLogStore)
	return ok && logs.IsMonotonic()
}

func (n *Node) endRestore(ctx context.Context, r *restore) error {
	if err := errors.Join(n.store.writeBack(ctx, r), n.members.joinStore.writeBack(ctx, r)); err != nil {
		return fmt.Errorf("storing the cluster's own settings again: %w", err)
	}
	// A member that is still loading the data would lose its vote. One that cannot load it must not hold steps for good.
	const bytesPerSecond = 5 << 20
	loaded := n.raft.AppliedIndex()
	loading := func(s autopilot.ServerState) bool { return s.Answering && (!s.Responsive || s.LastIndex < loaded) }
	waiting, cancel := context.WithTimeout(ctx, time.Minute+time.Duration(r.Backup.Size/bytesPerSecond)*time.Second)
	defer cancel()
	for signal.Sleep(waiting, 50*time.Millisecond) {
		if s, err := n.pilot.State(); errors.Is(err, raft.ErrNotLeader) {
			return err
		} else if err == nil && !slices.ContainsFunc(s.Servers, loading) {
			break
		}
	}
	n.operator.Record(operator.Event{
		Kind: operator.EventRestore, Index: r.Backup.Index + 1, Summary: "all data is replaced with a backup",
		Reason: fmt.Sprintf("the backup is of the cluster %s, from %s; writes from index %d on may be missing",
			r.Backup.Cluster, r.Backup.Time.Format(time.RFC3339), r.Backup.Index+1),
	})
	_, err := n.apply(ctx, entry{Op: opEndRestore, Restore: &restore{ID: r.ID}})
	return err
}

// A heldStore is a ConfigStore or a joins.Store that keeps its value through a restore.
type heldStore[T any] struct {
	node  *Node
	inner interface {
		Load(context.Context) (T, uint64, error)
		CompareAndSet(context.Context, T, uint64) (bool, error)
	}
	noted func(*restore) (T, error)
}

func (s *heldStore[T]) Load(ctx context.Context) (T, uint64, error) {
	value, index, err := s.inner.Load(ctx)
	if r := s.node.fsm.state.Load().Restore; r != nil {
		value, err = s.noted(r)
	}
	return value, index, err
}

func (s *heldStore[T]) CompareAndSet(ctx context.Context, value T, index uint64) (bool, error) {
	if !s.node.edits.TryRLock() {
		return false, errRestoring
	}
	defer s.node.edits.RUnlock()
	if s.node.fsm.state.Load().Restore != nil {
		return false, errRestoring
	}
	return s.inner.CompareAndSet(ctx, value, index)
}

// writeBack is for the application's own stores. Node's keep their values, as those are no part of the backup's data.
func (s *heldStore[T]) writeBack(ctx context.Context, r *restore) error {
	if s == nil || s.node.options.ConfigStore == nil {
		return nil
	}
	value, err := s.noted(r)
	for set := false; !set && err == nil; {
		var index uint64
		if _, index, err = s.inner.Load(ctx); err == nil {
			set, err = s.inner.CompareAndSet(ctx, value, index)
		}
	}
	return err
}
