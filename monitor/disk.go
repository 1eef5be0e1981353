package monitor

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
)

// WatchDisk guards against a disk that hangs, and one that has been wiped. Call it on every server before
// raft.NewRaft, and give raft the LogStore that it returns in place of logs. It is for stores that outlast
// the process: for others, call InMemory.
//
// A server that starts with no state may have forgotten what it acknowledged. Until a leader has brought it up
// to date, its vote does not count toward a majority. So a new cluster forms once all of its first voters are
// up, and one that has lost half of its voters' disks may wait for a recovery by hand.
//
// A leader whose disk hangs cannot hand over, and its heartbeats keep the others from electing one of themselves.
// Once a write to logs has hung for StallThreshold, it asks them each to write one key to their
// stable stores. If a majority does so at once, it goes silent. A leader whose disk is only slow hands over.
//
// The LogStore also keeps what a follower needs while it loads a snapshot or catches up: at most 256 MiB
// beyond TrailingLogs, or the size of that snapshot if that is more.
func (m *Monitor) WatchDisk(logs raft.LogStore, stable raft.StableStore) (raft.LogStore, error) {
	switch {
	case logs == nil || stable == nil:
		return nil, errors.New("monitor: WatchDisk needs both the LogStore and the StableStore")
	case m.disk.Load() != nil:
		return nil, errors.New("monitor: WatchDisk has been called already; wrap a new transport for each raft")
	case m.process.Load() != nil:
		return nil, errors.New("monitor: raft has started already; call WatchDisk before raft.NewRaft, and give raft the LogStore that it returns")
	}
	if err := m.meta.Open(logs, stable); err != nil {
		return nil, fmt.Errorf("monitor: %w", err)
	}
	d := &disk{LogStore: logs, stable: stable, monitor: m, voters: voterLog{meta: &m.meta}}
	m.disk.Store(d)
	return d, nil
}

// InMemory takes the place of WatchDisk where raft's stores do not outlast the process. With WatchDisk, each
// restart would count as a wiped disk. Without either, the leader's State has the risk unprotected.
func (m *Monitor) InMemory() { m.inMemory.Store(true) }

// watchedDisk returns nil unless raft's writes pass a disk.
func (m *Monitor) watchedDisk() *disk {
	if d := m.disk.Load(); d != nil && !d.bypassed.Load() {
		return d
	}
	return nil
}

// checkKey is the one key that a disk check writes. Its value means nothing.
const checkKey = "autopilot-disk-check"

// A disk times the writes that block raft's loop. DeleteRange is not among them: compaction runs
// beside the loop, and a raft.Restore must be left to finish.
type disk struct {
	raft.LogStore
	stable  raft.StableStore
	monitor *Monitor
	voters  voterLog

	read, written atomic.Bool
	bypassed      atomic.Bool              // raft was given another store
	snapshot      atomic.Pointer[position] // the last that a leader has sent

	mu         sync.Mutex
	writing    time.Time        // when the write that is under way began; raft makes one at a time
	wrote      time.Time        // when the last one ended
	writeTimes [3]time.Duration // of the last ones, newest first
	checking   bool
	passed     time.Time     // when the last check that succeeded began
	took       time.Duration // that write
	asked      time.Time     // when a leader last asked for one
	failed     time.Time     // when the last write to the log failed; zero if it did not
	failure    error         // that write's

	leaderless   time.Time // since when it is known to have had no leader
	probed       time.Time // when the last check began that no leader had asked for
	checkFailure error     // of the last check, until there is a leader
}

// problem says what is wrong with the stores just now, or nothing.
func (d *disk) problem() string {
	const hung = 5 * time.Second
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case !d.writing.IsZero() && time.Since(d.writing) >= hung:
		return "a write to its log store hangs"
	case time.Since(d.failed) < failureWindow && !errors.Is(d.failure, errElectedAlone):
		return fmt.Sprintf("its log store fails with %.300q", d.failure.Error())
	case d.checkFailure != nil && time.Since(d.probed) < failureWindow:
		return fmt.Sprintf("its stable store fails with %.300q", d.checkFailure.Error())
	default:
		return ""
	}
}

// probe checks the stable store now and then while this server stands for election in vain. Where no vote can be
// stored nobody is elected, so no write to the log shows why.
func (d *disk) probe(leaderless, candidate bool) {
	const patience = 5 * time.Second
	now := time.Now()
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case !leaderless:
		d.leaderless, d.checkFailure = time.Time{}, nil
	case d.leaderless.IsZero():
		d.leaderless = now
	case candidate && !d.checking && now.Sub(d.leaderless) >= patience && now.Sub(d.probed) >= 2*patience:
		d.checking, d.probed = true, now
		go d.write(now)
	}
}

func (d *disk) LastIndex() (uint64, error) {
	d.read.Store(true)
	return d.LogStore.LastIndex()
}

// begin is called as raft.NewRaft takes the transport, just after it has read the last index. Until then the
// program may have used either store, to bootstrap or to recover.
func (d *disk) begin() {
	d.written.Store(false)
	d.bypassed.Store(!d.read.Load())
	d.voters.load(d.LogStore)
}

// mayBeBypassed reports whether it is still open which store raft writes to.
func (d *disk) mayBeBypassed() bool { return !d.written.Load() && !d.bypassed.Load() }

// expectWrite is told that raft has stored an entry since it started.
func (d *disk) expectWrite() {
	if d.mayBeBypassed() {
		d.bypassed.Store(true)
	}
}

// trackOwnAppend is told of each append that this server sends as leader.
func (m *Monitor) trackOwnAppend(req *raft.AppendEntriesRequest) {
	d := m.disk.Load()
	if d == nil {
		return
	}
	d.voters.committed(req.LeaderCommitIndex)
	if n := len(req.Entries); n > 0 && req.Entries[n-1].Term == req.Term {
		d.expectWrite()
	}
}

func (d *disk) StoreLog(log *raft.Log) error {
	return d.store([]*raft.Log{log}, func() error { return d.LogStore.StoreLog(log) })
}

func (d *disk) StoreLogs(logs []*raft.Log) error {
	if len(logs) == 0 {
		return d.LogStore.StoreLogs(logs)
	}
	return d.store(logs, func() error { return d.LogStore.StoreLogs(logs) })
}

func (d *disk) store(logs []*raft.Log, write func() error) error {
	d.written.Store(true)
	d.mu.Lock()
	d.writing = time.Now()
	d.mu.Unlock()

	err := d.prepare(logs[0])
	if err == nil {
		err = write()
	}
	if err == nil {
		d.voters.stored(logs)
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	if err == nil {
		d.wrote, d.failed = now, time.Time{}
		d.writeTimes = [...]time.Duration{now.Sub(d.writing), d.writeTimes[0], d.writeTimes[1]}
	} else {
		d.failed, d.failure = now, err
	}
	d.writing = time.Time{}
	return err
}

// prepare stores what must be known before a write that begins with an entry.
func (d *disk) prepare(first *raft.Log) error {
	m := d.monitor
	if m.process.Load() != nil && first.Term > max(1, m.appendTerm.Load()) && first.Term != m.meta.Record().LedTerms[0] {
		var last raft.Log
		_ = d.LogStore.GetLog(first.Index-1, &last) // it may be in a snapshot
		if err := m.admitOwnEntry(first.Term, last.Term); err != nil {
			return err
		}
	}
	return errors.Join(d.dropDivergent(first.Index), d.voters.overwrite(first.Index))
}

// IsMonotonic passes on raft.MonotonicLogStore, by which raft knows not to leave a gap in the log.
func (d *disk) IsMonotonic() bool {
	m, ok := d.LogStore.(raft.MonotonicLogStore)
	return ok && m.IsMonotonic()
}

// WritingSince implements autopilot.DiskMonitor.
func (m *Monitor) WritingSince() time.Time {
	d := m.disk.Load()
	if d == nil {
		return time.Time{}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.writing
}

// WriteTime implements autopilot.DiskMonitor. It is the median of the last three writes, and coarse, so that a
// note seldom changes. A slow time is forgotten after a minute, as an idle cluster has no write to disprove it with.
func (m *Monitor) WriteTime() time.Duration {
	d := m.disk.Load()
	if d == nil {
		return 0
	}
	d.mu.Lock()
	times, wrote := d.writeTimes, d.wrote
	d.mu.Unlock()
	slices.Sort(times[:])
	median := times[1].Round(10 * time.Millisecond)
	if wrote.IsZero() || median > 0 && time.Since(wrote) > time.Minute {
		return 0
	}
	return max(time.Millisecond, median)
}

// A diskCheck is a leader's asking the others for durable writes, from its start to its end.
type diskCheck struct{ limit time.Duration }

// CheckDisks implements autopilot.DiskMonitor. Each heartbeat then asks.
func (m *Monitor) CheckDisks(limit time.Duration) {
	if limit == 0 {
		m.diskCheck.Store(nil)
	} else if check := m.diskCheck.Load(); check == nil || check.limit != limit {
		m.diskCheck.Store(&diskCheck{limit})
	}
}

// question returns what asks for the check in a heartbeat's field, or the field as it is if there is none.
func (c *diskCheck) question(field []byte) []byte {
	if c == nil {
		return field
	}
	return []byte(diskCheckQuestion + c.limit.String())
}

// failureWindow is longer than the 10.24 s that raft waits at most before it sends a snapshot again.
// An older failure tells nothing, and a leader whose disk hangs has no new entry to disprove it with.
const failureWindow = 15 * time.Second

// check reports whether a durable write has begun and ended within the last limit, and starts the
// next. It does not wait, as a heartbeat must not.
func (d *disk) check(limit time.Duration) bool {
	now := time.Now()
	d.mu.Lock()
	defer d.mu.Unlock()
	// Over a slow link the leader asks so seldom that each write would be too old by its next question.
	answersLast := d.passed.Equal(d.asked) && d.took <= limit && now.Sub(d.passed) <= 2*limit
	d.asked = now
	// The log may be on another device than the stable store, and a full disk may have room for one key.
	if now.Sub(d.failed) < failureWindow || !d.writing.IsZero() && now.Sub(d.writing) > limit {
		return false
	}
	if !d.checking && now.Sub(d.passed) > limit/4 {
		d.checking = true
		go d.write(now)
	}
	return now.Sub(d.passed) <= limit || answersLast
}

func (d *disk) write(began time.Time) {
	err := d.stable.Set([]byte(checkKey), []byte(began.Format(time.RFC3339Nano)))
	d.mu.Lock()
	defer d.mu.Unlock()
	d.checking, d.checkFailure = false, err
	if err == nil {
		d.passed, d.took = began, time.Since(began)
	}
}
