package monitor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/metadata"
)

// A request names its sender and never its target, and raft never looks at who replies. So it obeys any leader
// that reaches its port, and counts whoever answers at a member's address. Every call passes a gate instead,
// on its way in and on its way out.

// A process is one run of raft on the Monitor's Transport.
type process struct {
	id   string
	life context.Context
	end  context.CancelFunc
	turn chan struct{} // held by a heartbeat or a TimeoutNow
}

// takeTurn keeps a heartbeat, which bypasses raft's loop, from coming in the middle of a TimeoutNow. Raft would
// make the new candidate a follower again, and the transfer would block writes until it times out. The wait is
// short, as either may hang on the disk.
func (p *process) takeTurn() (done func()) {
	select {
	case p.turn <- struct{}{}:
	default:
		select {
		case p.turn <- struct{}{}:
		case <-time.After(10 * time.Millisecond):
			return func() {}
		}
	}
	return func() { <-p.turn }
}

// start is called as raft.NewRaft takes the transport.
func (m *Monitor) start() *process {
	last := m.process.Load()
	if last != nil && last.life.Err() == nil {
		return last
	}
	p := &process{id: metadata.RandomName(), turn: make(chan struct{}, 1)}
	p.life, p.end = context.WithCancel(context.Background())
	if !m.process.CompareAndSwap(last, p) {
		return m.process.Load()
	}
	go m.relay(p, m.inner.Consumer())
	return p
}

// Consumer returns the calls that the gate has let through.
func (t transport) Consumer() <-chan raft.RPC {
	t.monitor.start()
	if d := t.monitor.disk.Load(); d != nil {
		d.begin()
	}
	return t.monitor.admitted
}

// SetHeartbeatHandler has heartbeats pass the gate, though they bypass raft's loop.
func (t transport) SetHeartbeatHandler(handle func(raft.RPC)) {
	if handle == nil {
		t.Transport.SetHeartbeatHandler(nil)
		return
	}
	p := t.monitor.start()
	t.Transport.SetHeartbeatHandler(func(rpc raft.RPC) {
		defer p.takeTurn()()
		t.monitor.admit(p, rpc, handle)
	})
}

func (m *Monitor) relay(p *process, calls <-chan raft.RPC) {
	ended := p.life.Done()
	handToRaft := func(rpc raft.RPC) {
		select {
		case m.admitted <- rpc:
		case <-ended:
		}
	}
	for {
		select {
		case rpc := <-calls:
			m.admit(p, rpc, handToRaft)
		case <-ended:
			return
		}
	}
}

var errAwaitingIdentity = errors.New("autopilot: it has yet to learn which cluster it is to join")

// admit refuses a call or has raft handle it, and sees to what the reply must tell or leads to.
func (m *Monitor) admit(p *process, rpc raft.RPC, handle func(raft.RPC)) {
	c := readCall(rpc.Command)
	var err error
	switch own := m.meta.Record().Identity; {
	case m.meta.AwaitingIdentity():
		err = errAwaitingIdentity
	case own.Refuses(c.identity):
		address, _, _ := bytes.Cut(c.header.Addr, []byte("\n"))
		m.meta.AddStranger(metadata.Stranger{Address: string(m.inner.DecodePeer(address)), Identity: c.identity.Name, At: time.Now()})
		err = refuse(own)
	case m.isSelf(c.header.ID): // under an address that it does not know for its own
		err = wrongReplier("another server", raft.ServerID(c.header.ID))
	default:
		err = m.prepare(rpc.Command, c)
	}
	if err != nil {
		go reject(rpc, err)
		return
	}

	finish := m.replyHook(p, rpc.Command, c)
	switch req := rpc.Command.(type) {
	case *raft.AppendEntriesRequest:
		if d := m.watchedDisk(); d != nil {
			rpc.Command = d.afterSnapshot(req)
		}
	case *raft.RequestVoteRequest, *raft.RequestPreVoteRequest:
		m.forgetLostLeader(handle)
	}
	if finish == nil {
		handle(rpc)
		return
	}
	replies := make(chan raft.RPCResponse, 1)
	handle(raft.RPC{Command: rpc.Command, Reader: rpc.Reader, RespChan: replies})
	pass := func(reply raft.RPCResponse) {
		finish(reply)
		rpc.RespChan <- reply // transports leave room for it
	}
	if req, ok := rpc.Command.(*raft.AppendEntriesRequest); ok && isHeartbeat(req) && len(replies) > 0 {
		pass(<-replies) // it has bypassed raft's loop, and its note needs no disk
		return
	}
	go func() {
		select {
		case reply := <-replies:
			pass(reply)
		case <-p.life.Done():
		}
	}()
}

// reject reads what is left of a snapshot first, or the transport would take that for the next call.
func reject(rpc raft.RPC, err error) {
	if rpc.Reader != nil {
		_, _ = io.Copy(io.Discard, rpc.Reader) // a connection that fails needs no reply
	}
	rpc.Respond(nil, err)
}

// prepare stores what a call shows, before raft acts on it. Only an empty server, or one whose cluster has not
// formed, has anything to store.
func (m *Monitor) prepare(command any, c call) error {
	switch req := command.(type) {
	case *raft.AppendEntriesRequest:
		if len(req.Entries) > 0 && req.Term > m.appendTerm.Load() {
			m.appendTerm.Store(req.Term)
		}
		m.trackProofs(req.Entries)
	case *raft.RequestVoteRequest:
		m.noCandidate.Store(len(c.field) == 0)
	}
	record := m.meta.Record()
	if !m.meta.Opened() || record.Formed && !record.Empty {
		return nil
	}
	if !record.Empty {
		c.permit = nil // it is for others
	}
	switch req := command.(type) {
	case *raft.AppendEntriesRequest:
		if len(req.Entries) > 0 || record.Partial && !isHeartbeat(req) {
			return m.admitEntries(c, metadata.Goal{Term: req.Term, Index: max(1, req.LeaderCommitIndex)})
		}
	case *raft.InstallSnapshotRequest:
		return m.admitEntries(c, metadata.Goal{Term: req.Term})
	case *raft.RequestVoteRequest:
		if c.permit != nil {
			return m.admitFounders(c.permit)
		}
	}
	return nil
}

// replyHook returns what is to be done between raft's reply and its sending, or nil.
func (m *Monitor) replyHook(p *process, command any, c call) func(raft.RPCResponse) {
	d := m.disk.Load()
	switch req := command.(type) {
	case *raft.RequestVoteRequest, *raft.RequestPreVoteRequest:
		own := m.ownNote()
		own.Faults = m.ownFaults()
		return func(reply raft.RPCResponse) {
			switch resp := reply.Response.(type) {
			case *raft.RequestVoteResponse:
				own.addTo(&resp.RPCHeader)
			case *raft.RequestPreVoteResponse:
				own.addTo(&resp.RPCHeader)
			}
		}
	case *raft.TimeoutNowRequest:
		done := p.takeTurn()
		return func(raft.RPCResponse) { done() }
	case *raft.InstallSnapshotRequest:
		return func(reply raft.RPCResponse) {
			if resp, ok := reply.Response.(*raft.InstallSnapshotResponse); ok && resp.Success && d != nil {
				d.installed(req)
			}
		}
	case *raft.AppendEntriesRequest:
		if isHeartbeat(req) {
			return m.heartbeatReplyHook(c)
		}
		if record := m.meta.Record(); d != nil && (record.Empty || adoptsIdentity(record, c.identity) || d.mayBeBypassed()) {
			leader, readsNote := c.identity, c.permit != nil
			return func(reply raft.RPCResponse) {
				if resp, ok := reply.Response.(*raft.AppendEntriesResponse); ok && resp.Success {
					m.afterAppend(d, req, resp, leader)
					if readsNote && !m.meta.Record().Empty {
						m.ownNote().addTo(&resp.RPCHeader)
					}
				}
			}
		}
	}
	return nil
}

func (m *Monitor) heartbeatReplyHook(c call) func(raft.RPCResponse) {
	m.meta.ForgetAnswers()
	return func(reply raft.RPCResponse) {
		if resp, ok := reply.Response.(*raft.AppendEntriesResponse); ok {
			own := m.heartbeatNote(c)
			own.addTo(&resp.RPCHeader)
			resp.NoRetryBackoff = own.asBit(c)
		}
	}
}

// afterAppend stores what follows from an append that raft has accepted, and so from a leader that it obeys.
func (m *Monitor) afterAppend(d *disk, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse, leader metadata.Identity) {
	if len(req.Entries) > 0 && lastIndexIn(req) > resp.LastLog {
		d.expectWrite()
	}
	if record := m.meta.Record(); !reachesGoal(req, record.Goal) && !adoptsIdentity(record, leader) {
		return
	}
	_ = m.meta.Update(func(r *metadata.Record) { // the next append tries again
		if reachesGoal(req, r.Goal) {
			r.MarkSound()
		}
		if adoptsIdentity(r, leader) {
			r.Identity, r.Learned = metadata.Identity{Name: leader.Name, Provisional: leader.Provisional}, true
		}
	})
}

// The rest is the way out.

func wrongReplier(asked, replier raft.ServerID) error {
	return fmt.Errorf("asked %q, but %q replied", asked, replier)
}

// resolve returns where the transport will call a member. EncodePeer gives the address that a
// raft.ServerAddressProvider would use in place of target.
func (m *Monitor) resolve(id raft.ServerID, target raft.ServerAddress) raft.ServerAddress {
	return m.inner.DecodePeer(m.inner.EncodePeer(id, target))
}

// loopsBack reports whether a call would come back to this server, which has taken a member's address.
func (m *Monitor) loopsBack(id raft.ServerID, target raft.ServerAddress) bool {
	return target == m.address && m.resolve(id, target) == m.address
}

// mayCall returns an error for a call that would come back to this server, or that a copy would make to its original.
func (m *Monitor) mayCall(id raft.ServerID, target raft.ServerAddress) error {
	if m.loopsBack(id, target) {
		return fmt.Errorf("asked %q at %s, which is this server's own address", id, target)
	}
	return m.discovery.Load().mayCall(id, target)
}

// leaderMayCall is mayCall for a leader, which also knows who has last replied at an address.
func (m *Monitor) leaderMayCall(id raft.ServerID, target raft.ServerAddress) error {
	if p := m.knownPeer(id); p != nil && p.address == target {
		if other := p.usurperID(); other != "" && !m.countsAtOtherAddress(other) {
			return wrongReplier(id, other)
		}
	}
	return m.mayCall(id, target)
}

// checkReplier returns an error for a reply to a leader that raft must not count.
func (m *Monitor) checkReplier(id raft.ServerID, h *raft.RPCHeader) error {
	if len(h.ID) > 0 && string(h.ID) != string(id) && !m.countsAtOtherAddress(raft.ServerID(h.ID)) {
		return wrongReplier(id, raft.ServerID(h.ID))
	}
	return nil
}

// countsAtOtherAddress reports whether raft may count the replies of a server that is at another's
// address. Only a voter's copy of the log is one that the next election can rely on, and it must
// count once.
func (m *Monitor) countsAtOtherAddress(id raft.ServerID) bool {
	if p := m.knownPeer(id); p == nil || p.answersAtOwnAddress() {
		return false
	}
	if ws := *m.watchers.Load(); len(ws) > 0 {
		return slices.ContainsFunc(ws[len(ws)-1].Members(), func(s raft.Server) bool { return s.ID == id && s.Suffrage == raft.Voter })
	}
	m.ballot.mu.Lock()
	defer m.ballot.mu.Unlock()
	_, voter := m.ballot.counted[id]
	return voter
}

var (
	errSilent      = errors.New("this leader went silent, as it cannot serve")
	errSteppedDown = errors.New("this server has stepped down")
)

// Silence implements autopilot.DiskMonitor.
func (m *Monitor) Silence(ctx context.Context) {
	done := ctx.Done()
	m.silence.Store(&done)
}

// mayLead holds a leader's call for as long as it is silent. Calls that failed at once would have
// raft back off, and send nothing for seconds after the silence has ended.
//
// It refuses the call of a leader that has stepped down. Raft stores the later term before it ends the
// heartbeats of its own, so with a disk that hangs they would keep the others from electing anyone. A raft that
// has shut down tells nothing, as a Monitor may outlive it.
func (m *Monitor) mayLead(h *raft.RPCHeader) error {
	m.learnOwnID(h)
	if local := m.local.Load(); local != nil {
		if state := (*local).RaftState(); state == raft.Follower || state == raft.Candidate {
			return errSteppedDown
		}
	}
	if ended := m.silence.Load(); ended != nil {
		select {
		case <-*ended:
		default:
			<-*ended
			return errSilent
		}
	}
	if m.meta.Record().Partial { // raft begins its calls before it stores its first entry
		return errElectedAlone
	}
	return nil
}
