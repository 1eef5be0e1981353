package monitor

import (
	"cmp"
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
)

// Raft v1.7.3 can leave a follower behind for seconds, or for good:
//
//   - After failed appends it waits up to ten seconds before the next. So the monitor does the retrying.
//   - At each refusal it goes one entry back, also to entries that the follower has compacted and so refuses. So the
//     monitor also asks at the end of the follower's log.
//   - It compacts what a follower needs after its snapshot. So the leader's monitor keeps that.
//   - A follower looks for the entry before an append in its log alone, and not in its snapshot. So its own
//     monitor sees to that entry.
//
// Every success that raft is told of is that of a follower whose own raft has found its log to match.

// A catchUp is what a leader has learnt of one server for that. It is under peer.mu.
type catchUp struct {
	errors       int    // that raft has been given since its last success
	lastLog      uint64 // as the server last gave it
	divergentAt  uint64 // a lastLog that is known not to match
	rolledBack   bool   // a snapshot may have put its FSM behind a gap in its log, and no append has been accepted since
	needs        uint64 // the entry that its next append follows, or 0 if that is not known
	snapshotSize int64  // of the last that it was sent
	stuck        bool   // it has failed to install that, and has answered heartbeats all along
}

const (
	// loggedErrors is how many errors in a row raft is given, so that it logs them. It then waits 20 ms.
	loggedErrors = 3
	// maxRetryWait is also the longest that raft waits between failed heartbeats, at its defaults.
	maxRetryWait = 500 * time.Millisecond
	// refusalInterval is how often raft is given a refusal that looks like a store's failure. It may be for an entry
	// that is missing, and raft then gets past that by going back, which it does no faster by itself.
	refusalInterval = 10 * time.Second
)

// retry makes a call until it succeeds, or raft must have its failure. It must have that once the server answers
// and the call is outdated, as a snapshot may get through where the entries do not.
func (m *Monitor) retry(p *peer, h *raft.RPCHeader, outdated func() bool, call func() (failed bool, err error)) error {
	for wait := 10 * time.Millisecond; ; wait = min(2*wait, maxRetryWait) {
		failed, err := call()
		if !p.countError(failed, err) || !m.stillFeeds(p) || outdated() {
			return err
		}
		if !signal.Sleep(m.process.Load().life, wait) || !m.stillFeeds(p) {
			return err
		}
		if err := m.mayLead(h); err != nil {
			return err
		}
		p.awaitAnswer()
	}
}

// countError reports whether a call has failed and may be made again without raft's knowing.
func (p *peer) countError(failed bool, err error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch c := &p.catchUp; {
	case err != nil && c.errors < loggedErrors:
		c.errors++
		return false
	case !failed:
		c.errors = 0
	}
	return failed
}

// stillFeeds reports whether raft still wants to reach a server, and can wait. Raft does not say so: it goes on
// with its heartbeats until the call returns. A second transfer to that server would block writes until then.
func (m *Monitor) stillFeeds(p *peer) bool {
	local := m.local.Load()
	return local != nil && !p.retired.Load() && m.addressOf(p.id) == p.address && !(*local).Transferring()
}

// An addressBook is raft's configuration by ID, as each of thousands of silent members asks for its own.
type addressBook struct {
	members   []raft.Server
	addresses map[raft.ServerID]raft.ServerAddress
}

func (m *Monitor) addressOf(id raft.ServerID) raft.ServerAddress {
	members, book := m.members(), m.addresses.Load()
	if book == nil || !raftops.SameMembers(members, book.members) {
		book = &addressBook{members, make(map[raft.ServerID]raft.ServerAddress, len(members))}
		for _, s := range members {
			book.addresses[s.ID] = s.Address
		}
		m.addresses.Store(book)
	}
	return book.addresses[id]
}

// lacks reports whether this server's log has been compacted past an entry, or may have been.
func (m *Monitor) lacks(index uint64) bool {
	d := m.watchedDisk()
	if d == nil {
		return true
	}
	first, err := d.FirstIndex()
	return err != nil || first > index
}

// feed is an append that does not make raft back off.
func (t transport) feed(p *peer, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	var firstRefusal time.Time
	outdated := func() bool { return p.answersHeartbeats() && t.monitor.lacks(req.PrevLogEntry+1) }
	return t.monitor.retry(p, &req.RPCHeader, outdated, func() (failed bool, err error) {
		if err := t.append(p, req, resp); err != nil || resp.Success || resp.Term > req.Term {
			return err != nil, err
		}
		if resp.LastLog > req.PrevLogEntry {
			if _, err := t.appendAtEnd(p, req, resp); err != nil {
				return true, err
			}
		}
		firstRefusal = cmp.Or(firstRefusal, time.Now())
		if time.Since(firstRefusal) >= refusalInterval {
			resp.NoRetryBackoff = true
		}
		return !resp.Success && !resp.NoRetryBackoff, nil
	})
}

// appendAtEnd makes an append again, from the end of the server's log. If that is accepted, the server has all
// the entries of req, and resp becomes that reply.
func (t transport) appendAtEnd(p *peer, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) (accepted bool, _ error) {
	p.mu.Lock()
	known := p.catchUp
	p.mu.Unlock()
	end, rest := known.lastLog, *req
	if known.rolledBack || end == known.divergentAt || end < req.PrevLogEntry {
		return false, nil
	}
	if end > req.PrevLogEntry {
		term, found := t.monitor.termAt(end)
		if !found {
			return false, nil
		}
		rest.PrevLogEntry, rest.PrevLogTerm = end, term
		rest.Entries = req.Entries[min(end, lastIndexIn(req))-req.PrevLogEntry:]
	}
	var reply raft.AppendEntriesResponse
	if err := t.append(p, &rest, &reply); err != nil {
		return false, err
	}
	if reply.Success {
		*resp = reply
	} else if reply.NoRetryBackoff {
		p.mu.Lock()
		p.catchUp.divergentAt = end
		p.mu.Unlock()
	}
	return reply.Success, nil
}

func (m *Monitor) termAt(index uint64) (term uint64, found bool) {
	var entry raft.Log
	d := m.watchedDisk()
	found = d != nil && d.LogStore.GetLog(index, &entry) == nil
	return entry.Term, found
}

var errWaited = errors.New("it answers again, and there may be a newer snapshot by now")

// awaitServer returns nil if a server that is to get a snapshot answers at once, under its own ID. Raft keeps the
// snapshot open during a wait, so that ends when compaction has made the snapshot useless.
func (t transport) awaitServer(p *peer, req *raft.InstallSnapshotRequest) error {
	m, calls := t.monitor, 0
	err := m.retry(p, &req.RPCHeader, func() bool { return m.lacks(req.LastLogIndex + 1) }, func() (bool, error) {
		calls++
		err := t.probe(p, req.RPCHeader, req.Term, req.Leader)
		return err != nil, err
	})
	switch {
	case err != nil:
		return err
	case calls > 1:
		return errWaited
	default:
		return m.leaderMayCall(p.id, p.address)
	}
}

// hasSnapshot reports whether a server's log already has all that a snapshot covers. Raft would have it install
// even one that is older than its own, and it would then panic at the first entry that it has compacted.
func (t transport) hasSnapshot(p *peer, req *raft.InstallSnapshotRequest) (bool, error) {
	return t.appendAtEnd(p, &raft.AppendEntriesRequest{
		RPCHeader: req.RPCHeader, Term: req.Term, PrevLogEntry: req.LastLogIndex, PrevLogTerm: req.LastLogTerm,
		Leader: req.Leader, //nolint:staticcheck // deprecated, and so free for the tags
	}, new(raft.AppendEntriesResponse))
}

// DeleteRange deletes less than a compaction asks for, which raft allows as it asks for the first index each time.
// Raft also calls it to cut off a divergent suffix and to empty a MonotonicLogStore, and those pass whole.
func (d *disk) DeleteRange(first, last uint64) error {
	_ = d.voters.save() // a full disk needs the room, and load finds the gap
	start, err := d.FirstIndex()
	end, endErr := d.LogStore.LastIndex()
	if errors.Join(err, endErr) == nil && 0 < first && first <= start && last < end {
		// The last may be the snapshot's own entry, which a leader's next append may follow.
		last = d.firstNeeded(last) - 1
	}
	if last < first {
		return nil
	}
	return d.LogStore.DeleteRange(first, last)
}

const (
	// keptBytes bounds the log that is kept for followers. The bound is the size of the snapshot that one was
	// sent, if that is larger.
	keptBytes = 256 << 20
	// entryBytes is about what an entry takes in a store, beside its data.
	entryBytes = 128
)

// firstNeeded returns the first entry, from last down, that is to be kept for the followers that are catching up.
func (d *disk) firstNeeded(last uint64) uint64 {
	m := d.monitor
	m.mu.RLock()
	peers := slices.Collect(maps.Values(m.peers))
	m.mu.RUnlock()

	needs, lowest, room := map[*peer]uint64{}, last, m.keptBytes
	for _, p := range peers {
		if index, snapshotSize := p.needsLog(last); index > 0 {
			needs[p], lowest, room = index, min(lowest, index), max(room, snapshotSize)
		}
	}
	affordable := last
	for entry := new(raft.Log); affordable > lowest && d.LogStore.GetLog(affordable-1, entry) == nil; affordable-- {
		room -= int64(entryBytes + len(entry.Data) + len(entry.Extensions))
		if room < 0 {
			break
		}
	}
	first := last
	for p, index := range needs {
		if index >= affordable {
			first = min(first, index)
		} else if room < 0 {
			p.setOutpaced()
		}
	}
	return first
}

// beginInstall is told of a snapshot whose data has begun to flow. A small one flows even to a disk that hangs.
func (p *peer) beginInstall(index uint64, size int64) {
	p.catchUp.needs, p.catchUp.snapshotSize, p.catchUp.rolledBack = index, size, true
	if p.catchUp.stuck || p.stalled() {
		p.catchUp.needs = 0
	}
}

func (p *peer) stalled() bool { return p.stall.duration(time.Now()) >= autopilot.DefaultStallThreshold }

// needsLog returns the entry from which a server needs the log, if that is before last. A silent or stalled server
// gets none.
func (p *peer) needsLog(last uint64) (index uint64, snapshotSize int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// On some transports a server answers no heartbeat while it loads.
	loads := p.install != nil && p.install.unread <= 0 && !p.install.heartbeatAnswered
	silent := !loads && time.Since(p.stall.answered) >= autopilot.DefaultStallThreshold
	if silent || p.stalled() || p.catchUp.needs >= last {
		p.stats.Outpaced = p.stats.Outpaced && p.install != nil
		return 0, 0
	}
	return p.catchUp.needs, p.catchUp.snapshotSize
}

func (p *peer) setOutpaced() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stats.Outpaced = true
}

// The rest is the follower's side.

// A position names an entry.
type position struct{ index, term uint64 }

// installed is told of a snapshot that raft has taken from a leader.
func (d *disk) installed(req *raft.InstallSnapshotRequest) {
	d.snapshot.Store(&position{req.LastLogIndex, req.LastLogTerm})
	_ = d.voters.installed(req) // the next compaction tries again
}

// dropDivergent comes before a write. Raft keeps a divergent log beside a snapshot. Once the entries after the
// snapshot join that log, this server could send it to others as their leader.
func (d *disk) dropDivergent(next uint64) error {
	s := d.snapshot.Load()
	if s == nil || next != s.index+1 {
		return nil
	}
	if term, found := d.monitor.termAt(s.index); !found || term == s.term {
		return nil
	}
	first, err := d.FirstIndex()
	if err != nil {
		return err
	}
	return d.LogStore.DeleteRange(first, s.index)
}

// afterSnapshot returns an append that follows the installed snapshot in a form that raft does not check against
// its log, or else req. Raft still cuts off the entries that conflict with it.
func (d *disk) afterSnapshot(req *raft.AppendEntriesRequest) *raft.AppendEntriesRequest {
	if s := d.snapshot.Load(); s == nil || *s != (position{req.PrevLogEntry, req.PrevLogTerm}) {
		return req
	}
	own := *req
	own.PrevLogEntry, own.PrevLogTerm = 0, 0
	own.LeaderCommitIndex = min(req.LeaderCommitIndex, lastIndexIn(req)) // what it has beyond that may be divergent
	return &own
}

// GetLog makes up for raft's emptying a MonotonicLogStore after a snapshot and keeping its old last index. Raft
// would refuse every entry up to that index, as it cannot compare them with its own. So a follower finds one
// that conflicts with any, and that raft would not apply.
func (d *disk) GetLog(index uint64, entry *raft.Log) error {
	err := d.LogStore.GetLog(index, entry)
	if s := d.snapshot.Load(); s == nil || index != s.index+1 || !errors.Is(err, raft.ErrLogNotFound) {
		return err
	}
	local := d.monitor.local.Load()
	if last, lastErr := d.LogStore.LastIndex(); last > 0 || lastErr != nil || local == nil || (*local).RaftState() != raft.Follower {
		return err
	}
	*entry = raft.Log{Index: index, Type: math.MaxUint8}
	return nil
}
