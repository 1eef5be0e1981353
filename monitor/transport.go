package monitor

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/raft"
)

// transport passes every call on. It is where the monitor's jobs meet: each call is put to the fence (gate.go,
// election.go, refill.go), a leader's calls and their replies are shown to the observer (peer.go), and those that
// fail are made again (catchup.go).
type transport struct {
	raft.Transport
	monitor *Monitor
}

type preVoteTransport struct {
	transport
	preVote raft.WithPreVote
}

func (t preVoteTransport) RequestPreVote(id raft.ServerID, target raft.ServerAddress, req *raft.RequestPreVoteRequest, resp *raft.RequestPreVoteResponse) error {
	t.monitor.learnOwnID(&req.RPCHeader)
	return t.monitor.askForVote(id, target, voteRequest{req.Term, req.LastLogTerm, false}, voteReply{&resp.RPCHeader, &resp.Granted}, func() error {
		return t.preVote.RequestPreVote(id, target, req, resp)
	})
}

func (t transport) RequestVote(id raft.ServerID, target raft.ServerAddress, req *raft.RequestVoteRequest, resp *raft.RequestVoteResponse) error {
	m := t.monitor
	m.learnOwnID(&req.RPCHeader)
	own := *req                                                                // raft sends the same one to every voter
	own.Candidate = m.tag(&req.RPCHeader, req.Candidate, m.foundersPermit(id)) //nolint:staticcheck // deprecated, and so free
	return m.askForVote(id, target, voteRequest{req.Term, req.LastLogTerm, true}, voteReply{&resp.RPCHeader, &resp.Granted}, func() error {
		return t.Transport.RequestVote(id, target, &own, resp)
	})
}

func (t transport) TimeoutNow(id raft.ServerID, target raft.ServerAddress, req *raft.TimeoutNowRequest, resp *raft.TimeoutNowResponse) error {
	if err := t.monitor.leaderMayCall(id, target); err != nil {
		return err
	}
	own := *req
	own.Addr = t.monitor.tag(&req.RPCHeader, req.Addr, nil)
	err := t.Transport.TimeoutNow(id, target, &own, resp)
	t.monitor.rememberRefusal(target, err)
	return err
}

// Close implements raft.WithClose, so that raft's Shutdown still closes the inner transport.
func (t transport) Close() error {
	if p := t.monitor.process.Load(); p != nil {
		p.end()
	}
	if c, ok := t.Transport.(raft.WithClose); ok {
		return c.Close()
	}
	return nil
}

func (t transport) AppendEntries(id raft.ServerID, target raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	m := t.monitor
	if err := m.mayLead(&req.RPCHeader); err != nil {
		return err
	}
	p := m.peer(id, target, req.Term)
	if m.loopsBack(id, target) { // a leader that hears from itself steps down
		p.recordAppend(req, &raft.AppendEntriesResponse{RPCHeader: req.RPCHeader}, nil, callStart{}, nil)
		return wrongReplier(id, raft.ServerID(req.ID))
	}
	if isHeartbeat(req) {
		return t.heartbeat(p, req, resp)
	}
	return t.feed(p, req, resp)
}

// tagged returns the append or the heartbeat to send. Raft uses its own again, so that stays as it is.
func (m *Monitor) tagged(req *raft.AppendEntriesRequest, field []byte, p *permit) *raft.AppendEntriesRequest {
	field = m.tag(&req.RPCHeader, field, p)
	if bytes.Equal(field, leaderField(req)) {
		return req
	}
	own := *req
	own.Leader = field //nolint:staticcheck // deprecated, and so free
	return &own
}

func leaderField(req *raft.AppendEntriesRequest) []byte { return req.Leader } //nolint:staticcheck // likewise

func (t transport) heartbeat(p *peer, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	m, field := t.monitor, leaderField(req)
	m.meta.ForgetAnswers()
	if len(req.Addr) > 0 {
		field = p.question(field)
	}
	req = m.tagged(req, field, nil)
	before := p.send(req)
	n, err := t.askForNote(p, req, resp)
	p.recordAppend(req, resp, err, before, n)
	if err == nil {
		err = m.checkReplier(p.id, &resp.RPCHeader)
	}
	if err == nil {
		// Any reply keeps the lease alive. One that cannot be sent entries would have this server lead for
		// good, and commit nothing.
		_, err = m.awaitPermit(p, false)
	}
	return err
}

// askForNote sends a heartbeat or a probe.
func (t transport) askForNote(p *peer, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) (n *note, err error) {
	m := t.monitor
	began := m.clock.Add(1)
	err = m.discovery.Load().mayCall(p.id, p.address)
	if err == nil {
		err = t.Transport.AppendEntries(p.id, p.address, req, resp)
	}
	if err == nil {
		n, err = m.readNote(p.address, &resp.RPCHeader, p.lastNote.Load())
	}
	if err != nil {
		p.refill.trackFailure(resp, err)
		return nil, err
	}
	p.lastNote.Store(n)
	m.trackHeartbeatReply(p, began, resp, n)
	return n, nil
}

// probe gets a server's note before its first append or snapshot in a term, and after a failure. These may
// come before any heartbeat, and an empty or restarted server must be known for what it is by then.
//
// A probe is a heartbeat but for its PrevLogTerm, which raft ignores and which has a transport hand it to raft's
// loop, as it would the append. Past the loop, a later term can reach a leader in the middle of a write.
func (t transport) probe(p *peer, h raft.RPCHeader, term uint64, leader []byte) error {
	if p.refill.noteIsFresh.Load() {
		return nil
	}
	req, resp := t.monitor.tagged(&raft.AppendEntriesRequest{RPCHeader: h, Term: term, PrevLogTerm: 1}, leader, nil), new(raft.AppendEntriesResponse)
	n, err := t.askForNote(p, req, resp)
	if err == nil {
		p.recordProbe(req, resp, n)
	}
	return err
}

// Locate implements autopilot.Locator. Its call is of no term and names no leader, so whoever is at the address
// only replies.
func (m *Monitor) Locate(id raft.ServerID, address raft.ServerAddress) bool {
	req := &raft.AppendEntriesRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}}
	var resp raft.AppendEntriesResponse
	if !m.isSelf([]byte(id)) && m.mayCall(id, address) != nil || m.inner.AppendEntries(id, address, req, &resp) != nil {
		return false
	}
	_, stranger := m.readNote(address, &resp.RPCHeader, nil)
	return stranger == nil && (len(resp.ID) == 0 || string(resp.ID) == string(id))
}

func (t transport) append(p *peer, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	m := t.monitor
	m.trackOwnAppend(req)
	if !p.refill.noteIsFresh.Load() {
		p.send(req) // a server that hangs on the probe would on the entries
	}
	err := t.probe(p, req.RPCHeader, req.Term, leaderField(req))
	if err == nil {
		err = m.discovery.Load().mayCall(p.id, p.address)
	}
	if err != nil {
		p.recordAppend(req, resp, err, callStart{}, nil)
		return err
	}
	permit, err := m.awaitPermit(p, req.PrevLogEntry <= 1)
	if err != nil {
		return err
	}
	req = m.tagged(req, leaderField(req), permit)
	before := p.send(req)
	err = t.Transport.AppendEntries(p.id, p.address, req, resp)
	m.trackAppendReply(p, resp, err)
	p.recordAppend(req, resp, err, before, nil)
	if err != nil {
		return err
	}
	return m.checkReplier(p.id, &resp.RPCHeader)
}

// InstallSnapshot would roll back the FSM of a leader that sent it to itself. The reply does not tell
// who took it, so it goes only where the last reply was one that counts.
func (t transport) InstallSnapshot(id raft.ServerID, target raft.ServerAddress, req *raft.InstallSnapshotRequest, resp *raft.InstallSnapshotResponse, data io.Reader) error {
	m := t.monitor
	p := m.peer(id, target, req.Term)
	if err := errors.Join(m.mayLead(&req.RPCHeader), m.leaderMayCall(id, target)); err != nil {
		return err
	}
	if err := t.awaitServer(p, req); err != nil {
		m.rememberRefusal(target, err)
		return err
	}
	if has, err := t.hasSnapshot(p, req); has || err != nil {
		*resp = raft.InstallSnapshotResponse{Term: req.Term, Success: has}
		return err
	}
	permit, err := m.awaitPermit(p, true)
	if err != nil {
		return err
	}
	own := *req
	own.Leader = m.tag(&req.RPCHeader, req.Leader, permit)
	in := &install{Reader: data, peer: p, index: req.LastLogIndex, unread: req.Size}
	err = t.Transport.InstallSnapshot(id, target, &own, resp, in)
	if err != nil {
		p.refill.trackFailure(nil, err)
	}
	m.rememberRefusal(target, err)
	in.finish(req, resp, err)
	return err
}

func (t transport) AppendEntriesPipeline(id raft.ServerID, target raft.ServerAddress) (raft.AppendPipeline, error) {
	// Raft opens a pipeline only after a plain append, so the peer is known unless it has just moved.
	p := t.monitor.knownPeer(id)
	if p == nil || p.address != target || p.usurped() || t.monitor.mayCall(id, target) != nil {
		return nil, raft.ErrPipelineReplicationNotSupported
	}
	inner, err := t.Transport.AppendEntriesPipeline(id, target)
	if err != nil {
		return nil, err // unwrapped: raft compares it with ==
	}
	pipe := &pipeline{inner: inner, peer: p, replies: make(chan raft.AppendFuture, 1), closed: make(chan struct{})}
	pipe.close = sync.OnceValue(func() error {
		close(pipe.closed)
		return inner.Close()
	})
	go pipe.relay()
	return pipe, nil
}

// A pipeline relays the replies of an inner one, and ends it where raft would leave it stuck.
//
// Only raft closes the inner one. Some transports panic at a second Close, or at one during a send.
type pipeline struct {
	inner   raft.AppendPipeline
	peer    *peer
	replies chan raft.AppendFuture // never closed: raft would read a nil future from it
	failed  atomic.Bool
	closed  chan struct{}
	close   func() error
}

// AppendEntries returns an error to have raft go back to plain appends, and then open a new pipeline.
func (p *pipeline) AppendEntries(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) (raft.AppendFuture, error) {
	m := p.peer.monitor
	if err := m.mayLead(&req.RPCHeader); err != nil {
		return nil, err
	}
	// After a change of address raft moves its heartbeats, but keeps the pipeline at the old one for
	// as long as any process answers there.
	permit, cleared := m.issuePermit(p.peer, req.PrevLogEntry <= 1)
	if !cleared || p.peer.retired.Load() || p.failed.Load() {
		return nil, raft.ErrPipelineShutdown
	}
	m.trackOwnAppend(req)
	req.Leader = m.tag(&req.RPCHeader, leaderField(req), permit) //nolint:staticcheck // raft makes a new request for each of these
	p.peer.send(req)
	future, err := p.inner.AppendEntries(req, resp)
	if err != nil {
		p.peer.refill.trackFailure(nil, err)
	}
	return future, err
}

func (p *pipeline) Consumer() <-chan raft.AppendFuture { return p.replies }

func (p *pipeline) Close() error { return p.close() }

func (p *pipeline) relay() {
	for {
		select {
		case f := <-p.inner.Consumer():
			// Raft stops reading after a failed reply, while its sender may be waiting for room in the
			// pipeline, for good (hashicorp/raft#612). Reading on frees the sender.
			if !p.failed.Load() {
				p.deliver(f)
			}
		case <-p.closed:
			return
		}
	}
}

func (p *pipeline) deliver(f raft.AppendFuture) {
	err := f.Error() // Response is not valid before this
	p.peer.monitor.trackAppendReply(p.peer, f.Response(), err)
	p.peer.recordAppend(f.Request(), f.Response(), err, callStart{}, nil)
	if p.peer.usurped() {
		f.Response().Success = false // raft goes back to plain appends, which are checked
	}
	p.failed.Store(err != nil || !f.Response().Success)
	select {
	case p.replies <- f:
	case <-p.closed:
	}
}
