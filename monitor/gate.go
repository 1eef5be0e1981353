package monitor

import (
	"errors"
	"io"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/history"
)

// A request names its sender and never its target, so raft obeys any leader that reaches its port. Once
// WatchDisk has been called, every call that comes in passes a gate first.

// Consumer returns the calls that the gate has let through.
func (t transport) Consumer() <-chan raft.RPC {
	m := t.monitor
	if !m.book().Opened() {
		return t.Transport.Consumer()
	}
	m.gateOnce.Do(func() { go m.relay(t.Transport.Consumer()) })
	return m.admitted
}

func (m *Monitor) relay(calls <-chan raft.RPC) {
	for {
		select {
		case rpc := <-calls:
			m.admit(rpc, m.handToRaft)
		case <-m.closed:
			return
		}
	}
}

func (m *Monitor) handToRaft(rpc raft.RPC) {
	select {
	case m.admitted <- rpc:
	case <-m.closed:
	}
}

var errAwaiting = errors.New("autopilot: it has yet to learn which cluster it is to join")

// admit refuses a call or has raft handle it, and sees to what the reply must tell or leads to.
func (m *Monitor) admit(rpc raft.RPC, handle func(raft.RPC)) {
	header, caller := callerOf(rpc.Command)
	record := m.book().Record()
	var err error
	switch {
	case m.book().Awaiting():
		err = errAwaiting
	case record.Refuses(caller):
		address, _ := untagged(header.Addr)
		m.book().NoteStranger(history.Stranger{Address: string(m.inner.DecodePeer(address)), Identity: caller.Name, At: time.Now()})
		err = refuse(record.Identity)
	case m.isSelf(header.ID): // under an address that it does not know for its own
		err = wrongReplier("another server", raft.ServerID(header.ID))
	default:
		err = m.noteSent(rpc.Command, record)
	}
	if err != nil {
		go turnAway(rpc, err)
		return
	}

	finish := m.finisher(rpc.Command, record, caller)
	if finish == nil {
		handle(rpc)
		return
	}
	replies := make(chan raft.RPCResponse, 1)
	handle(raft.RPC{Command: rpc.Command, Reader: rpc.Reader, RespChan: replies})
	go func() {
		select {
		case reply := <-replies:
			finish(reply)
			rpc.RespChan <- reply // transports leave room for it
		case <-m.closed:
		}
	}()
}

// turnAway reads what is left of a snapshot first, or the transport would take that for the next call.
func turnAway(rpc raft.RPC, err error) {
	if rpc.Reader != nil {
		_, _ = io.Copy(io.Discard, rpc.Reader) // a connection that fails needs no reply
	}
	rpc.Respond(nil, err)
}

func callerOf(command any) (h raft.RPCHeader, id history.Identity) {
	var field []byte
	switch req := command.(type) {
	case *raft.AppendEntriesRequest:
		h, field = req.RPCHeader, req.Leader //nolint:staticcheck // deprecated, and so free
	case *raft.InstallSnapshotRequest:
		h, field = req.RPCHeader, req.Leader
	case *raft.RequestVoteRequest:
		h, field = req.RPCHeader, req.Candidate //nolint:staticcheck // likewise
	case *raft.TimeoutNowRequest:
		h, field = req.RPCHeader, req.Addr
	}
	_, id = untagged(field)
	return h, id
}

// finisher returns what is to be done between raft's reply and its sending, or nil.
func (m *Monitor) finisher(command any, record history.Record, caller history.Identity) func(raft.RPCResponse) {
	own := note{Identity: record.Identity, Empty: record.Empty}
	switch req := command.(type) {
	case *raft.RequestVoteRequest, *raft.RequestPreVoteRequest:
		return func(reply raft.RPCResponse) {
			switch resp := reply.Response.(type) {
			case *raft.RequestVoteResponse:
				own.addTo(&resp.RPCHeader)
			case *raft.RequestPreVoteResponse:
				own.addTo(&resp.RPCHeader)
			}
		}
	case *raft.AppendEntriesRequest:
		if isHeartbeat(req) {
			m.book().ForgetAnswers()
			return m.heartbeatFinisher(req, own, caller)
		}
		if !record.Empty && (caller.Name == "" || record.Final() || record.Identity == caller) {
			return nil
		}
		return func(reply raft.RPCResponse) {
			if resp, ok := reply.Response.(*raft.AppendEntriesResponse); ok && resp.Success {
				m.follow(req, caller)
			}
		}
	}
	return nil
}

// follow stores what follows from an append that raft has accepted, and so from a leader that it obeys.
func (m *Monitor) follow(req *raft.AppendEntriesRequest, leader history.Identity) {
	lastTerm := req.PrevLogTerm
	if n := len(req.Entries); n > 0 {
		lastTerm = req.Entries[n-1].Term
	}
	// A new leader's commit index may be behind, but its own entries follow all that was ever committed.
	upToDate := lastTerm == req.Term && lastIndexIn(req) >= req.LeaderCommitIndex
	_ = m.book().Update(func(r *history.Record) { // the next append tries again
		if upToDate {
			r.Empty, r.Partial = false, false
		}
		if !r.Final() && history.CheckName(leader.Name) == nil {
			r.Identity = leader
		}
	})
}

// noteSent keeps track of what leaders send to an empty server, before raft can store it.
func (m *Monitor) noteSent(command any, record history.Record) error {
	if !record.Empty {
		return nil
	}
	var term uint64
	switch req := command.(type) {
	case *raft.AppendEntriesRequest:
		if len(req.Entries) == 0 {
			return nil
		}
		term = req.Term
	case *raft.InstallSnapshotRequest:
		term = req.Term
	default:
		return nil
	}
	m.ballot.mayStore(term)
	return m.book().Update(func(r *history.Record) { r.Partial = r.Empty })
}
