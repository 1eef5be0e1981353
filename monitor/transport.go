package monitor

import (
	"errors"
	"io"
	"sync"

	"github.com/hashicorp/raft"
)

// transport passes every call on, and shows the monitor the leader's calls and their replies.
type transport struct {
	raft.Transport
	monitor *Monitor
}

type preVoteTransport struct {
	transport
	preVote raft.WithPreVote
}

func (t preVoteTransport) RequestPreVote(id raft.ServerID, target raft.ServerAddress, req *raft.RequestPreVoteRequest, resp *raft.RequestPreVoteResponse) error {
	return t.monitor.askForVote(id, target, req.Term, false, vote{&resp.RPCHeader, &resp.Granted}, func() error {
		return t.preVote.RequestPreVote(id, target, req, resp)
	})
}

func (t transport) RequestVote(id raft.ServerID, target raft.ServerAddress, req *raft.RequestVoteRequest, resp *raft.RequestVoteResponse) error {
	own := *req                                                  // raft sends the same one to every voter
	own.Candidate = t.monitor.tag(&req.RPCHeader, req.Candidate) //nolint:staticcheck // deprecated, and so free
	return t.monitor.askForVote(id, target, req.Term, true, vote{&resp.RPCHeader, &resp.Granted}, func() error {
		return t.Transport.RequestVote(id, target, &own, resp)
	})
}

func (t transport) TimeoutNow(id raft.ServerID, target raft.ServerAddress, req *raft.TimeoutNowRequest, resp *raft.TimeoutNowResponse) error {
	if err := t.monitor.mayReach(id, target); err != nil {
		return err
	}
	own := *req
	own.Addr = t.monitor.tag(&req.RPCHeader, req.Addr)
	err := t.Transport.TimeoutNow(id, target, &own, resp)
	t.monitor.noteRefusal(target, err)
	return err
}

// Close implements raft.WithClose, so that raft's Shutdown still closes the inner transport.
func (t transport) Close() error {
	t.monitor.close()
	if c, ok := t.Transport.(raft.WithClose); ok {
		return c.Close()
	}
	return nil
}

func (t transport) AppendEntries(id raft.ServerID, target raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	m := t.monitor
	if err := m.awaitVoice(); err != nil {
		return err
	}
	p := m.peer(id, target, req.Term)
	if isHeartbeat(req) {
		m.book().ForgetAnswers()
	} else {
		m.noteLeading(req.Term)
	}
	req = p.outgoing(req)
	before := p.send(req)
	if m.loopsBack(id, target) { // a leader that hears from itself steps down
		*resp = raft.AppendEntriesResponse{RPCHeader: req.RPCHeader}
		p.recordAppend(req, resp, nil, before)
		return wrongReplier(id, raft.ServerID(req.ID))
	}
	err := t.Transport.AppendEntries(id, target, req, resp)
	if err == nil && isHeartbeat(req) {
		before.note, err = m.readNote(target, &resp.RPCHeader)
	}
	p.recordAppend(req, resp, err, before)
	if replier := resp.ID; err == nil && len(replier) > 0 && string(replier) != string(id) && !m.countsAtOtherAddress(raft.ServerID(replier)) {
		return wrongReplier(id, raft.ServerID(replier))
	}
	return err
}

// InstallSnapshot would roll back the FSM of a leader that sent it to itself. The reply does not tell
// who took it, so it goes only where the last reply was one that counts.
func (t transport) InstallSnapshot(id raft.ServerID, target raft.ServerAddress, req *raft.InstallSnapshotRequest, resp *raft.InstallSnapshotResponse, data io.Reader) error {
	p := t.monitor.peer(id, target, req.Term)
	if err := errors.Join(t.monitor.awaitVoice(), t.monitor.mayReach(id, target)); err != nil {
		return err
	}
	own := *req
	own.Leader = t.monitor.tag(&req.RPCHeader, req.Leader)
	in := &install{Reader: data, peer: p, unread: req.Size}
	err := t.Transport.InstallSnapshot(id, target, &own, resp, in)
	t.monitor.noteRefusal(target, err)
	in.finish(req, resp, err)
	return err
}

func (t transport) AppendEntriesPipeline(id raft.ServerID, target raft.ServerAddress) (raft.AppendPipeline, error) {
	// Raft opens a pipeline only after a plain append, so the peer is known unless it has just moved.
	p := t.monitor.known(id)
	if p == nil || p.address != target || p.usurped() {
		return nil, raft.ErrPipelineReplicationNotSupported
	}
	inner, err := t.Transport.AppendEntriesPipeline(id, target)
	if err != nil {
		return nil, err // unwrapped: raft compares it with ==
	}
	pipe := &pipeline{inner: inner, peer: p, replies: make(chan raft.AppendFuture, 1), closed: make(chan struct{})}
	go pipe.relay()
	return pipe, nil
}

// A pipeline relays the replies of an inner one, and ends it where raft would leave it stuck.
type pipeline struct {
	inner   raft.AppendPipeline
	peer    *peer
	replies chan raft.AppendFuture // never closed: raft would read a nil future from it
	closed  chan struct{}
	once    sync.Once
}

func (p *pipeline) AppendEntries(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) (raft.AppendFuture, error) {
	// After a change of address raft moves its heartbeats, but keeps the pipeline at the old one for
	// as long as any process answers there. An error makes it open a new one.
	if p.peer.retired.Load() {
		return nil, raft.ErrPipelineShutdown
	}
	if err := p.peer.monitor.awaitVoice(); err != nil {
		return nil, err
	}
	req = p.peer.outgoing(req)
	p.peer.send(req)
	return p.inner.AppendEntries(req, resp)
}

func (p *pipeline) Consumer() <-chan raft.AppendFuture { return p.replies }

func (p *pipeline) Close() error {
	p.once.Do(func() { close(p.closed) })
	return p.inner.Close()
}

func (p *pipeline) relay() {
	for {
		select {
		case f := <-p.inner.Consumer():
			err := f.Error() // Response is not valid before this
			p.peer.recordAppend(f.Request(), f.Response(), err, mark{})
			if p.peer.usurped() {
				f.Response().Success = false // raft goes back to plain appends, which are checked
			}
			// Raft stops reading after a failed reply, while its sender may be waiting for room in the
			// pipeline, for good (hashicorp/raft#612). Closing the inner one frees the sender.
			if err != nil || !f.Response().Success {
				_ = p.inner.Close() // the failed reply is what raft acts on
			}
			select {
			case p.replies <- f:
			case <-p.closed:
				return
			}
		case <-p.closed:
			return
		}
	}
}
