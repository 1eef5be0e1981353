package monitor

import (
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
	needs        uint64 // the entry that its next append follows, or 0 if that is not known
	snapshotSize int64  // of the last that it was sent
	stuck        bool   // it has failed to install that, and has answered heartbeats all along
}

const (
	// loggedErrors is how many errors in a row raft is given, so that it logs them. It then waits 20 ms.
	loggedErrors = 3
	// maxRetryWait is also the longest that raft waits between failed heartbeats, at its defaults.
	maxRetryWait = 500 * time.Millisecond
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
	outdated := func() bool { return p.answersHeartbeats() && t.monitor.lacks(req.PrevLogEntry+1) }
	return t.monitor.retry(p, &req.RPCHeader, outdated, func() (failed bool, err error) {
		if err := t.append(p, req, resp); err != nil {
			return true, err
		}
		if !resp.Success && resp.Term <= req.Term && resp.LastLog > req.PrevLogEntry {
			t.appendAtEnd(p, req, resp)
		}
		return !resp.Success && !resp.NoRetryBackoff && resp.Term <= req.Term, nil // its store has failed
	})
}

// appendAtEnd makes an append again, from the end of the server's log. If that is accepted, the server has all
// the entries of req, and resp becomes that reply.
func (t transport) appendAtEnd(p *peer, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) bool {
	p.mu.Lock()
	end, divergent := p.catchUp.lastLog, p.catchUp.lastLog == p.catchUp.divergentAt
	p.mu.Unlock()
	if divergent || end < req.PrevLogEntry {
		return false
	}
	rest := *req
	if end > req.PrevLogEntry {
		var last raft.Log
		if d := t.monitor.watchedDisk(); d == nil || d.LogStore.GetLog(end, &last) != nil {
			return false
		}
		rest.PrevLogEntry, rest.PrevLogTerm = end, last.Term
		rest.Entries = req.Entries[min(end, lastIndexIn(req))-req.PrevLogEntry:]
	}
	var reply raft.AppendEntriesResponse
	if t.append(p, &rest, &reply) != nil {
		return false
	}
	if reply.Success {
		*resp = reply
	} else if reply.NoRetryBackoff {
		p.mu.Lock()
		p.catchUp.divergentAt = end
		p.mu.Unlock()
	}
	return reply.Success
}

// hasSnapshot reports whether a server's log already has all that a snapshot covers. Raft would have it install
// even one that is older than its own, and it would then panic at the first entry that it has compacted.
func (t transport) hasSnapshot(p *peer, req *raft.InstallSnapshotRequest) bool {
	return t.appendAtEnd(p, &raft.AppendEntriesRequest{
		RPCHeader: req.RPCHeader, Term: req.Term, Leader: req.Leader, PrevLogEntry: req.LastLogIndex, PrevLogTerm: req.LastLogTerm,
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
	p.catchUp.needs, p.catchUp.snapshotSize = index, size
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
	silent := p.install == nil && time.Since(p.stall.answered) >= autopilot.DefaultStallThreshold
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

// installed is told of a snapshot that raft has taken from a leader. Raft keeps a divergent log beside it, and as
// leader could send those entries to others.
func (d *disk) installed(req *raft.InstallSnapshotRequest) {
	_ = d.voters.installed(req) // the next compaction tries again
	var own raft.Log
	if d.LogStore.GetLog(req.LastLogIndex, &own) == nil && own.Term != req.LastLogTerm {
		first, err := d.FirstIndex()
		if err != nil || d.LogStore.DeleteRange(first, req.LastLogIndex) != nil {
			return // the leader sends the snapshot again
		}
	}
	d.snapshot.Store(&position{req.LastLogIndex, req.LastLogTerm})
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
