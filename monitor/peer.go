package monitor

import (
	"bytes"
	"io"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// outOfTouchAfter is the number of failed appends in a row after which a server's log is no longer taken to be known.
// Heartbeats resume at once when it is back, but until an append gets through it can help commit nothing.
const outOfTouchAfter = 8

// A peer is what one term's traffic to one server at one address has shown.
type peer struct {
	monitor  *Monitor
	id       raft.ServerID
	address  raft.ServerAddress
	retired  atomic.Bool          // the term or the address has changed, so its replies mean nothing
	absent   bool                 // from the members at the last sweep; under monitor.mu
	lastNote atomic.Pointer[note] // most are the same as the one before
	refill   refill               // the fence's part

	mu            sync.Mutex
	stats         autopilot.Stats // LastIndex is the match index: what it is known to share with the leader
	rawAddr       []byte          // stats.Address as it came
	usurper       raft.ServerID   // who sent the last reply, if not this server
	answered      bool            // the last call was answered by this server
	bit           bit
	passedCheck   *diskCheck // the last that it passed
	passedAt      time.Time
	failures      int // of appends, in a row
	stall         stall
	catchUp       catchUp
	identity      string   // that it has said it has stored
	install       *install // the snapshot under way
	installFailed bool     // an install counted as contact and failed, and nothing has replied since
}

// peer returns the record for a call that raft is about to make. What was known of the server in
// another term or at another address is dropped. It is kept whether or not anybody watches, as an
// idle follower may not confirm its log again for a while.
func (m *Monitor) peer(id raft.ServerID, address raft.ServerAddress, term uint64) *peer {
	m.mu.RLock()
	p, current := m.peers[id], m.term == term
	m.mu.RUnlock()
	if p != nil && current && p.address == address {
		return p
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	fresh := &peer{monitor: m, id: id, address: address}
	if term < m.term {
		fresh.retired.Store(true) // a straggler from an earlier term
		return fresh
	}
	if term > m.term {
		m.term = term
		m.retire(func(raft.ServerID) bool { return true })
	}
	p = m.peers[id]
	if p != nil && p.address == address {
		return p
	} else if p != nil {
		p.retired.Store(true)
	}
	m.sweep()
	m.peers[id] = fresh
	return fresh
}

// knownPeer returns the record of a server that raft has called in its latest term as leader, or nil.
func (m *Monitor) knownPeer(id raft.ServerID) *peer {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.peers[id]
}

// sweep drops the servers that have left, as raft does not tell its transport.
func (m *Monitor) sweep() {
	ws := *m.watchers.Load()
	if len(m.peers) < m.sweepAt || len(ws) == 0 {
		return
	}
	// A server that has only just joined may be missing from Members, so none goes at first sight.
	stays := map[raft.ServerID]bool{}
	for _, s := range ws[len(ws)-1].Members() {
		stays[s.ID] = true
	}
	m.retire(func(id raft.ServerID) bool {
		p := m.peers[id]
		gone := p.absent && !stays[id]
		p.absent = !stays[id]
		return gone
	})
	m.sweepAt = len(m.peers) + len(stays) + 64
}

func (m *Monitor) retire(gone func(raft.ServerID) bool) {
	maps.DeleteFunc(m.peers, func(id raft.ServerID, p *peer) bool {
		if !gone(id) {
			return false
		}
		p.retired.Store(true)
		return true
	})
}

// A callStart is what was known of a peer when a call to it began.
type callStart struct {
	at      time.Time
	match   uint64
	install *install // if its data was flowing
}

// send records a heartbeat or an append that is about to go out.
func (p *peer) send(req *raft.AppendEntriesRequest) callStart {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if len(req.Entries) > 0 {
		p.stall.send(req, now)
	}
	return callStart{at: now, match: p.stats.LastIndex, install: p.install}
}

// awaitAnswer records that a call is about to be made again. Raft has no chance to add entries to it meanwhile, so even
// an empty one counts as work that the server owes.
func (p *peer) awaitAnswer() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stall.start(time.Now())
}

func (p *peer) answersHeartbeats() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return !p.stall.answered.IsZero()
}

// isHeartbeat tells heartbeats from appends. Their Success says nothing about the log.
func isHeartbeat(req *raft.AppendEntriesRequest) bool {
	return len(req.Entries) == 0 && req.PrevLogEntry == 0 && req.LeaderCommitIndex == 0
}

// recordAppend takes in the outcome of an append, or of a heartbeat and its note.
//
// The follower's LastLog alone would pass a divergent log, however long, and the match index alone
// a wiped disk. So only an accepted append raises the match index, and any sign of loss resets it.
func (p *peer) recordAppend(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse, err error, before callStart, n *note) {
	p.mu.Lock()
	defer p.mu.Unlock()
	heartbeat := isHeartbeat(req)
	p.answered = false
	if err != nil {
		p.monitor.rememberRefusal(p.address, err)
		if heartbeat {
			p.stall.heartbeatFailed()
			p.catchUp.stuck = false
			p.stats.BacklogKnown = false // it may come back as another release
			return
		}
		p.failures++
		if p.failures >= outOfTouchAfter {
			p.stats.LastIndex = 0
		}
		return
	}
	if !p.identify(&resp.RPCHeader) {
		p.stats.LastIndex, p.stall = 0, stall{}
		p.report(autopilot.Stats{ID: p.usurper})
		return
	}

	p.stats.Term, p.catchUp.lastLog, p.answered, p.installFailed = resp.Term, resp.LastLog, true, false
	switch {
	case !resp.Success, heartbeat && resp.LastLog < before.match:
		p.stats.LastIndex = 0
	case !heartbeat:
		p.stats.LastIndex, p.stats.FailedLoads = max(p.stats.LastIndex, lastIndexIn(req)), 0
		p.catchUp.needs, p.catchUp.divergentAt, p.catchUp.rolledBack = p.stats.LastIndex, 0, false
		p.stats.Outpaced = p.stats.Outpaced && p.stats.LastIndex < req.LeaderCommitIndex
	}
	now := time.Now()
	if heartbeat {
		p.stall.heartbeatAnswered(before.at, now)
		p.recordNote(req, resp, n, now)
	} else {
		p.stall.appendAnswered(req, resp, now)
		p.failures = 0
	}
	p.stats.StalledFor, p.stats.Empty = p.stall.duration(now), p.refill.isEmpty()
	if before.install != nil {
		before.install.heartbeatAnswered = true
	}
	p.report(p.stats)
}

// recordProbe takes in the note on the reply to a probe. The append that follows reports it.
func (p *peer) recordProbe(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse, n *note) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.identify(&resp.RPCHeader) {
		p.catchUp.lastLog = resp.LastLog
		p.recordNote(req, resp, n, time.Now())
	}
}

func (p *peer) recordNote(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse, n *note, now time.Time) {
	s, passes := &p.stats, n.DiskWorks
	if n.StartID == "" {
		passes = p.readBit(req, resp.NoRetryBackoff)
	} else {
		s.Backlogged, s.BacklogKnown = n.Backlogged, n.BacklogKnown
	}
	p.identity, s.StartID, s.Replaying, s.FSMProgress, s.Unprotected = n.Name, n.StartID, n.Replaying, n.FSMProgress, n.unprotected
	s.WriteTime = n.WriteTime
	if len(resp.ID) == 0 || len(resp.Addr) == 0 {
		s.Unprotected = faultIncompleteReplies.explain()
	}

	check := p.monitor.diskCheck.Load()
	if passes {
		p.passedCheck, p.passedAt = check, now
	}
	s.DiskWorks = check != nil && p.passedCheck == check && now.Sub(p.passedAt) < check.limit
}

// question returns what to ask in a heartbeat's field, or the field as it is.
func (p *peer) question(field []byte) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stats.StartID == "" {
		return p.askBit(field)
	}
	return p.monitor.diskCheck.Load().question(field)
}

// identify reports whether a reply is this server's own. Raft itself never checks.
func (p *peer) identify(h *raft.RPCHeader) bool {
	switch {
	case len(h.ID) == 0: // too old a raft to tell
		p.stats.ID = ""
	case string(h.ID) == string(p.id):
		p.stats.ID = p.id
	default:
		if string(h.ID) != string(p.usurper) {
			p.usurper = raft.ServerID(h.ID)
		}
		return false
	}
	p.usurper = ""
	if !bytes.Equal(h.Addr, p.rawAddr) {
		p.rawAddr = bytes.Clone(h.Addr)
		p.stats.Address = p.monitor.inner.DecodePeer(h.Addr)
	}
	return true
}

func (p *peer) storedIdentity() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.identity
}

func (p *peer) usurperID() raft.ServerID {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.usurper
}

func (p *peer) usurped() bool { return p.usurperID() != "" }

func (p *peer) answersAtOwnAddress() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.answered
}

// report is called with p.mu held, so that a heartbeat and an append cannot overtake each other.
func (p *peer) report(stats autopilot.Stats) {
	if p.retired.Load() {
		return
	}
	for _, w := range *p.monitor.watchers.Load() {
		w.Report(p.id, p.address, stats)
	}
}

// A stall is the time for which a server has answered, and stored none of the entries it was sent.
//
// An outage stops the clock until entries are sent again, as raft's back-off may send a healthy server
// nothing for seconds afterwards. It does not reset it, so a blip does not hide a disk that hangs.
type stall struct {
	sent     uint64        // the last index that it was sent
	since    time.Time     // zero while the clock stands
	earlier  time.Duration // before the clock last stood
	answered time.Time     // its last heartbeat; zero if that failed
}

func (s *stall) duration(now time.Time) time.Duration {
	if s.since.IsZero() {
		return s.earlier
	}
	return s.earlier + now.Sub(s.since)
}

func lastIndexIn(req *raft.AppendEntriesRequest) uint64 {
	return req.PrevLogEntry + uint64(len(req.Entries))
}

// send records entries on their way.
func (s *stall) send(req *raft.AppendEntriesRequest, now time.Time) {
	s.sent = max(s.sent, lastIndexIn(req))
	s.start(now)
}

func (s *stall) start(now time.Time) {
	if s.since.IsZero() && !s.answered.IsZero() {
		s.since = now
	}
}

// maxRoundTrip is how much of the wait for a heartbeat's reply counts. The rest is silence, which may
// end before the transport gives up.
const maxRoundTrip = 500 * time.Millisecond

func (s *stall) heartbeatAnswered(sent, now time.Time) {
	if silence := now.Sub(sent) - maxRoundTrip; silence > 0 && !s.since.IsZero() {
		s.since = s.since.Add(min(silence, now.Sub(s.since)))
	}
	s.answered = now
}

// heartbeatFailed stops the clock as of the last heartbeat that did not.
func (s *stall) heartbeatFailed() {
	s.earlier = max(s.earlier, s.duration(s.answered))
	s.since, s.answered = time.Time{}, time.Time{}
}

// appendAnswered takes in a reply. A store that fails shows as a refusal that lets raft back off,
// and raft then sends older entries, whose acceptance is no progress.
func (s *stall) appendAnswered(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse, now time.Time) {
	switch last := lastIndexIn(req); {
	case resp.Success && last >= s.sent, !resp.Success && resp.NoRetryBackoff: // or raft looks for where the logs agree
		s.clear()
	case resp.Success && last > resp.LastLog:
		s.progress(now)
	}
}

func (s *stall) progress(now time.Time) { s.since, s.earlier = now, 0 }

// clear is for a server that owes nothing.
func (s *stall) clear() { s.since, s.earlier = time.Time{}, 0 }

// An install is a snapshot on its way to a server. It counts as contact, because a server that is
// loading one answers no heartbeats on some transports.
//
// Raft also sends snapshots to dead servers, again and again. So an install counts only once its
// data is being read, not after another has failed in silence, and not where heartbeats can speak
// for the server.
type install struct {
	io.Reader
	peer  *peer
	index uint64

	// Under peer.mu.
	unread            int64 // bytes
	over              bool
	timer             *time.Timer
	heartbeatAnswered bool
}

func (in *install) Read(b []byte) (int, error) {
	p := in.peer
	p.mu.Lock()
	if in.timer == nil && !in.over {
		p.install, p.stats.Loading = in, true
		p.beginInstall(in.index, in.unread)
		in.timer = time.AfterFunc(0, in.reportLoading)
	}
	p.mu.Unlock()
	n, err := in.Reader.Read(b)

	p.mu.Lock()
	defer p.mu.Unlock()
	// Data that flows is progress. Once it has all gone, the FSM may take any time to load it.
	in.unread -= int64(n)
	switch {
	case in.over:
	case in.unread > 0:
		p.stall.progress(time.Now())
	default:
		p.stall.clear()
	}
	return n, err
}

// reportLoading reports the server as answering, and does so again before that wears off.
func (in *install) reportLoading() {
	p := in.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if in.over || in.heartbeatAnswered || p.installFailed || p.usurper != "" {
		return
	}
	p.stats.StalledFor = p.stall.duration(time.Now())
	p.report(p.stats)
	next := 50 * time.Millisecond // until somebody watches
	for _, w := range *p.monitor.watchers.Load() {
		next = min(next, w.Interval())
	}
	in.timer.Reset(next)
}

func (in *install) finish(req *raft.InstallSnapshotRequest, resp *raft.InstallSnapshotResponse, err error) {
	p := in.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	in.over, p.install, p.stats.Loading = true, nil, false
	if in.timer != nil {
		in.timer.Stop()
		p.installFailed, p.catchUp.stuck = err != nil, err != nil && in.heartbeatAnswered
		p.stats.FailedLoads++
	}
	// The reply has no ID, so it is left to the next heartbeat to report.
	if err == nil && resp.Success && p.usurper == "" {
		p.stats.LastIndex, p.stats.FailedLoads, p.failures = req.LastLogIndex, 0, 0
		p.stall.clear()
	} else {
		p.stats.LastIndex, p.catchUp.needs = 0, 0
	}
}
