package monitor

import (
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
	t.monitor.ballot.ask(id, req.Term)
	if err := t.preVote.RequestPreVote(id, target, req, resp); err != nil {
		return err
	}
	return t.monitor.ballot.check(id, req.Term, &resp.RPCHeader, false)
}

func (t transport) RequestVote(id raft.ServerID, target raft.ServerAddress, req *raft.RequestVoteRequest, resp *raft.RequestVoteResponse) error {
	t.monitor.ballot.ask(id, req.Term)
	if err := t.Transport.RequestVote(id, target, req, resp); err != nil {
		return err
	}
	return t.monitor.ballot.check(id, req.Term, &resp.RPCHeader, true)
}

// Close implements raft.WithClose, so that raft's Shutdown still closes the inner transport.
func (t transport) Close() error {
	if c, ok := t.Transport.(raft.WithClose); ok {
		return c.Close()
	}
	return nil
}

func (t transport) AppendEntries(id raft.ServerID, target raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	if err := t.monitor.awaitVoice(); err != nil {
		return err
	}
	p := t.monitor.peer(id, target, req.Term)
	if isHeartbeat(req) && len(req.Addr) > 0 {
		req = p.withQuestion(req)
	}
	before := p.send(req)
	if t.monitor.loopsBack(id, target) { // a leader that hears from itself steps down
		*resp = raft.AppendEntriesResponse{RPCHeader: req.RPCHeader}
		p.recordAppend(req, resp, nil, before)
		return wrongReplier(id, raft.ServerID(req.ID))
	}
	err := t.Transport.AppendEntries(id, target, req, resp)
	p.recordAppend(req, resp, err, before)
	if replier := resp.ID; err == nil && len(replier) > 0 && string(replier) != string(id) && !t.monitor.countsAtOtherAddress(raft.ServerID(replier)) {
		return wrongReplier(id, raft.ServerID(replier))
	}
	return err
}

func (t transport) InstallSnapshot(id raft.ServerID, target raft.ServerAddress, req *raft.InstallSnapshotRequest, resp *raft.InstallSnapshotResponse, data io.Reader) error {
	if err := t.monitor.awaitVoice(); err != nil {
		return err
	}
	in := &install{Reader: data, peer: t.monitor.peer(id, target, req.Term), unread: req.Size}
	err := t.Transport.InstallSnapshot(id, target, req, resp, in)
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
