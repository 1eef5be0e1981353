package monitor

import (
	"bytes"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// backsOffAfter is the number of failed appends in a row after which raft waits more than half a
// second, and up to ten, before the next. Heartbeats resume at once when the server is back, but
// until an append gets through it can help commit nothing.
const backsOffAfter = 8

// A peer is what one term's traffic to one server at one address has shown.
type peer struct {
	monitor *Monitor
	id      raft.ServerID
	address raft.ServerAddress
	retired atomic.Bool // the term or the address has changed, so its replies mean nothing
	absent  bool        // from the members at the last sweep; under monitor.mu

	mu            sync.Mutex
	stats         autopilot.Stats // LastIndex is the match index: what it is known to share with the leader
	rawAddr       []byte          // stats.Address as it came
	usurper       raft.ServerID   // who sent the last reply, if not this server
	answered      bool            // the last call was answered by this server
	skipped       bool            // the disk check, at the last heartbeat
	failures      int             // of appends, in a row
	stall         stall
	identity      string   // that it has said it has stored
	install       *install // the snapshot under way
	installFailed bool     // an install counted as contact and failed, and nothing has replied since
}

// A mark is what was known of a peer when a call to it began.
type mark struct {
	at      time.Time
	match   uint64
	install *install // if its data was flowing
	note    note     // on the reply to a heartbeat
}

// outgoing returns the append or the heartbeat to send. Raft uses its own again, so that stays as it is.
func (p *peer) outgoing(req *raft.AppendEntriesRequest) *raft.AppendEntriesRequest {
	field := req.Leader //nolint:staticcheck // deprecated, and so free
	if isHeartbeat(req) && len(req.Addr) > 0 {
		field = p.question(field)
	}
	if field = p.monitor.tag(&req.RPCHeader, field); bytes.Equal(field, req.Leader) { //nolint:staticcheck // likewise
		return req
	}
	own := *req
	own.Leader = field //nolint:staticcheck // likewise
	return &own
}

// send notes a heartbeat or an append that is about to go out.
func (p *peer) send(req *raft.AppendEntriesRequest) mark {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if len(req.Entries) > 0 {
		p.stall.send(req, now)
	}
	return mark{at: now, match: p.stats.LastIndex, install: p.install}
}

// isHeartbeat tells heartbeats from appends. Their Success says nothing about the log.
func isHeartbeat(req *raft.AppendEntriesRequest) bool {
	return len(req.Entries) == 0 && req.PrevLogEntry == 0 && req.LeaderCommitIndex == 0
}

// recordAppend takes in the outcome of a heartbeat or an append.
//
// The follower's LastLog alone would pass a divergent log, however long, and the match index alone
// a wiped disk. So only an accepted append raises the match index, and any sign of loss resets it.
func (p *peer) recordAppend(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse, err error, before mark) {
	p.mu.Lock()
	defer p.mu.Unlock()
	heartbeat := isHeartbeat(req)
	p.answered = false
	if err != nil {
		if p.monitor.noteRefusal(p.address, err); heartbeat {
			p.stall.heartbeatFailed()
			p.stats.BacklogKnown = false // it may come back as another release
		} else if p.failures++; p.failures >= backsOffAfter {
			p.stats.LastIndex = 0
		}
		return
	}
	if !p.identify(&resp.RPCHeader) {
		p.stats.LastIndex, p.stall = 0, stall{}
		p.report(autopilot.Stats{ID: p.usurper})
		return
	}

	p.stats.Term, p.answered, p.installFailed = resp.Term, true, false
	switch {
	case !resp.Success, heartbeat && resp.LastLog < before.match:
		p.stats.LastIndex = 0
	case !heartbeat:
		p.stats.LastIndex, p.stats.FailedLoads = max(p.stats.LastIndex, lastIndexIn(req)), 0
	}
	now := time.Now()
	if heartbeat {
		p.stall.heartbeatAnswered(before.at, now)
		p.readBit(req, resp.NoRetryBackoff)
		p.identity = before.note.Name
	} else {
		p.stall.appendAnswered(req, resp, now)
		p.failures = 0
	}
	p.stats.StalledFor = p.stall.duration(now)
	if before.install != nil {
		before.install.heartbeatAnswered = true
	}
	p.report(p.stats)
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
