package monitor

import (
	"bytes"
	"errors"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/history"
	"github.com/autopilot/autopilot/internal/link"
)

// A heartbeat carries a question and its reply one bit, in fields that raft leaves free: the request's
// deprecated Leader, which it ignores when Addr is set, and the reply's NoRetryBackoff. With no question
// the bit says that the FSM has a backlog. A server that knows nothing of this never sets it.
//
// Only a leader that is in trouble itself asks a question.
const (
	// diskCheck is followed by a duration. The bit says that a durable write took no longer than that.
	diskCheck = "autopilot:disk-check="
	// backlogKnown has the bit say that the server would tell of a backlog.
	backlogKnown = "autopilot:backlog-known"
)

// question returns what to ask p in a heartbeat's field, or the field as it is.
func (p *peer) question(field []byte) []byte {
	if limit := link.Of(p.monitor).DiskCheckLimit(); limit > 0 && !p.skipsDiskCheck() {
		return []byte(diskCheck + limit.String())
	}
	if backlogged, _ := link.Of(p.monitor).Backlogged(); backlogged && !p.tellsOfBacklog() {
		return []byte(backlogKnown)
	}
	return field
}

// questionIn returns what a heartbeat asks, if anything, with the limit of a diskCheck.
func questionIn(req *raft.AppendEntriesRequest) (asked string, limit time.Duration) {
	field, _ := untagged(req.Leader) //nolint:staticcheck // deprecated, and so free
	if text, found := bytes.CutPrefix(field, []byte(diskCheck)); found {
		limit, _ = time.ParseDuration(string(text)) // no write passes a limit of 0
		return diskCheck, limit
	}
	if string(field) == backlogKnown {
		return backlogKnown, 0
	}
	return "", 0
}

// readBit takes in the answer that the reply to a heartbeat carries.
func (p *peer) readBit(req *raft.AppendEntriesRequest, set bool) {
	switch asked, _ := questionIn(req); {
	case asked == "":
		p.stats.Backlogged = set
	case asked == backlogKnown:
		p.stats.BacklogKnown = set
	case set && !p.retired.Load():
		link.Of(p.monitor).PassDiskCheck(p.id)
	}
}

// skipsDiskCheck leaves every other heartbeat free for a server to tell that its backlog has ended.
func (p *peer) skipsDiskCheck() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.skipped = p.stats.Backlogged && !p.skipped
	return p.skipped
}

func (p *peer) tellsOfBacklog() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats.BacklogKnown || p.stats.Backlogged
}

// SetHeartbeatHandler has heartbeats pass the gate, though they bypass raft's loop.
func (t transport) SetHeartbeatHandler(handle func(raft.RPC)) {
	if handle == nil {
		t.Transport.SetHeartbeatHandler(nil)
		return
	}
	t.Transport.SetHeartbeatHandler(func(rpc raft.RPC) { t.monitor.admit(rpc, handle) })
}

// heartbeatFinisher has the reply carry the bit, and a note if the leader has use for one.
func (m *Monitor) heartbeatFinisher(req *raft.AppendEntriesRequest, own note, leader history.Identity) func(raft.RPCResponse) {
	if leader.Name != "" {
		for _, s := range m.book().Strangers() {
			own.Strangers = append(own.Strangers, sighting{s.Address, s.Identity, time.Since(s.At)})
		}
	}
	bit, noted := m.bit(req), leader.Provisional || len(own.Strangers) > 0
	if !bit && !noted {
		return nil
	}
	return func(reply raft.RPCResponse) {
		if resp, ok := reply.Response.(*raft.AppendEntriesResponse); ok {
			if resp.NoRetryBackoff = bit; noted {
				own.addTo(&resp.RPCHeader)
			}
		}
	}
}

func (m *Monitor) bit(req *raft.AppendEntriesRequest) bool {
	asked, limit := questionIn(req)
	if asked == diskCheck {
		d := m.disk.Load()
		return d != nil && d.check(limit)
	}
	backlogged, known := link.Of(m).Backlogged()
	return backlogged || known && asked == backlogKnown
}

var (
	errSilent      = errors.New("this leader went silent, as its disk hangs")
	errSteppedDown = errors.New("this server has stepped down")
)

// awaitVoice holds a leader's call for as long as it is silent. Calls that failed at once would have
// raft back off, and send nothing for seconds after the silence has ended.
//
// It refuses the call of a leader that has stepped down. Raft stores the later term before it ends the
// heartbeats of its own, so with a disk that hangs they would keep the others from electing anyone.
func (m *Monitor) awaitVoice() error {
	if link.Of(m).SteppedDown() {
		return errSteppedDown
	}
	ended := link.Of(m).Silent()
	if ended == nil {
		return nil
	}
	<-ended
	return errSilent
}
