package monitor

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/link"
)

// WatchDisk guards against a disk that hangs, and one that has been wiped. Call it on every server before
// raft.NewRaft, and give raft the LogStore that it returns in place of logs.
//
// A server that starts with no state may have forgotten what it acknowledged. Until a leader has brought
// it up to date, its vote counts only in an election in which every voter grants. So a new cluster forms
// once all of its first voters are up.
//
// A leader whose disk hangs cannot hand over, and its heartbeats keep the others from electing one of themselves.
// Once a write to logs has hung for StallThreshold, it asks them each to write one key to their
// stable stores. If a majority does so at once, it goes silent.
func (m *Monitor) WatchDisk(logs raft.LogStore, stable raft.StableStore) (raft.LogStore, error) {
	if logs == nil || stable == nil {
		return nil, errors.New("monitor: WatchDisk needs both the LogStore and the StableStore")
	}
	d := &disk{LogStore: logs, stable: stable, link: link.Of(m), monitor: m}
	if !m.disk.CompareAndSwap(nil, d) {
		return nil, errors.New("monitor: WatchDisk has been called already; wrap a new transport for each raft")
	}
	if err := m.book().Open(logs, stable); err != nil {
		m.disk.Store(nil)
		return nil, fmt.Errorf("monitor: %w", err)
	}
	return d, nil
}

// checkKey is the one key that a disk check writes. Its value means nothing.
const checkKey = "autopilot-disk-check"

// A disk times the writes that block raft's loop. DeleteRange is not among them: compaction runs
// beside the loop, and a raft.Restore must be left to finish.
type disk struct {
	raft.LogStore
	stable  raft.StableStore
	link    *link.Link
	monitor *Monitor

	mu       sync.Mutex
	checking bool
	passed   time.Time // when the last check that succeeded began
	failed   time.Time // when the last write to the log failed; zero if it did not
}

func (d *disk) StoreLog(log *raft.Log) error {
	return d.timed(log.Term, func() error { return d.LogStore.StoreLog(log) })
}

func (d *disk) StoreLogs(logs []*raft.Log) error {
	if len(logs) == 0 {
		return d.LogStore.StoreLogs(logs)
	}
	return d.timed(logs[len(logs)-1].Term, func() error { return d.LogStore.StoreLogs(logs) })
}

func (d *disk) timed(term uint64, write func() error) error {
	if err := d.monitor.checkOwnEntry(term); err != nil {
		return err
	}
	d.link.SetWriting(true)
	defer d.link.SetWriting(false)
	err := write()
	d.noteWrite(err)
	if err == nil && term > 1 && !d.monitor.book().Record().Partial { // nobody has sent it the entry
		d.monitor.noteLeading(term)
	}
	return err
}

func (d *disk) noteWrite(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err != nil {
		d.failed = time.Now()
	} else {
		d.failed = time.Time{}
	}
}

// lastConfiguration returns the members in the last configuration that is still in the log, or nil.
func (d *disk) lastConfiguration() []raft.Server {
	var entry raft.Log
	for i, err := d.LastIndex(); err == nil && i > 0; i-- {
		if err = d.GetLog(i, &entry); err == nil && entry.Type == raft.LogConfiguration {
			return raft.DecodeConfiguration(entry.Data).Servers
		}
	}
	return nil
}

// IsMonotonic passes on raft.MonotonicLogStore, by which raft knows not to leave a gap in the log.
func (d *disk) IsMonotonic() bool {
	m, ok := d.LogStore.(raft.MonotonicLogStore)
	return ok && m.IsMonotonic()
}

// failureCounts is longer than the 10.24 s that raft waits at most before it sends again what was not stored.
// An older failure tells nothing, and a leader whose disk hangs has no new entry to disprove it with.
const failureCounts = 15 * time.Second

// check reports whether a durable write has begun and ended within the last limit, and starts the
// next. It does not wait, as a heartbeat must not.
func (d *disk) check(limit time.Duration) bool {
	now := time.Now()
	since := d.link.WritingSince()
	d.mu.Lock()
	defer d.mu.Unlock()
	// The log may be on another device than the stable store, and a full disk may have room for one key.
	if now.Sub(d.failed) < failureCounts || !since.IsZero() && now.Sub(since) > limit {
		return false
	}
	if !d.checking && now.Sub(d.passed) > limit/4 {
		d.checking = true
		go d.write(now)
	}
	return now.Sub(d.passed) <= limit
}

func (d *disk) write(began time.Time) {
	err := d.stable.Set([]byte(checkKey), []byte(began.Format(time.RFC3339Nano)))
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.checking = false; err == nil {
		d.passed = began
	}
}
