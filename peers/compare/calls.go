package main

import (
	"errors"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/cpu"
	"github.com/autopilot/autopilot/monitor"
)

// What an idle follower is sent in a second, at raft's defaults.
const heartbeats, appends = 7, 13

// costOfMonitor returns the CPU time that the monitor adds to one second of raft's calls to an idle follower, at
// both their ends. It is the difference between the same calls with and without it, on a wire that costs little.
func costOfMonitor() (time.Duration, error) {
	plain, err := newLink(false)
	monitored, monitorErr := newLink(true)
	if err := errors.Join(err, monitorErr); err != nil {
		return 0, err
	}
	const seconds = 2000
	var added []time.Duration
	for range 9 {
		without, err := plain.cost(seconds)
		with, monitorErr := monitored.cost(seconds)
		if err := errors.Join(err, monitorErr); err != nil {
			return 0, err
		}
		added = append(added, (with-without)/seconds)
	}
	slices.Sort(added)
	return added[len(added)/2], nil
}

// A link is a leader's transport, with a follower at its other end that accepts every call.
type link struct {
	leader   raft.Transport
	follower raft.Server
	pipeline raft.AppendPipeline
	header   raft.RPCHeader
}

func newLink(monitored bool) (l *link, err error) {
	app := newStillApp(2)
	w := &wire{calls: make(chan raft.RPC), replies: make(chan raft.AppendFuture, 1)}
	_, w.Transport = raft.NewInmemTransport("")
	ends := [...]raft.Transport{w, w}
	for i := 0; monitored && i < len(ends); i++ {
		ends[i], err = wrap(w, app, i == 1)
		if err != nil {
			return nil, err
		}
	}
	header := func(s raft.Server) raft.RPCHeader {
		return raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte(s.ID), Addr: []byte(s.Address)}
	}
	own := header(app.members[1])
	accept := func(rpc raft.RPC) {
		rpc.Respond(&raft.AppendEntriesResponse{RPCHeader: own, Term: stillTerm, LastLog: stillIndex, Success: true}, nil)
	}
	ends[1].SetHeartbeatHandler(accept)
	calls := ends[1].Consumer()
	go func() {
		for rpc := range calls {
			accept(rpc)
		}
	}()

	l = &link{leader: ends[0], follower: app.members[1], header: header(app.members[0])}
	if err := l.heartbeat(); err != nil {
		return nil, err
	}
	l.pipeline, err = l.leader.AppendEntriesPipeline(l.follower.ID, l.follower.Address)
	return l, err
}

// wrap is the README's set-up. The autopilot does not run, as what it does with the replies is measured apart.
func wrap(w *wire, app *stillApp, receives bool) (raft.Transport, error) {
	var inner raft.Transport = sender{w}
	if receives {
		inner = w
	}
	store, mon := raft.NewInmemStore(), monitor.Wrap(inner)
	last := &raft.Log{Index: stillIndex, Term: stillTerm}
	if err := errors.Join(store.StoreLog(last), store.SetUint64([]byte("CurrentTerm"), stillTerm)); err != nil {
		return nil, err
	}
	logs, err := mon.WatchDisk(store, store)
	if err != nil {
		return nil, err
	}
	// As raft does when it starts, and at its first write.
	_, err = logs.LastIndex()
	mon.Transport().Consumer()
	_, pilotErr := autopilot.New(&stillRaft{members: app.members}, stillDelegate{app}, mon)
	return mon.Transport(), errors.Join(err, pilotErr, logs.StoreLog(last), mon.SetIdentity("orders-prod"))
}

func (l *link) heartbeat() error {
	return l.leader.AppendEntries(l.follower.ID, l.follower.Address, l.request(), new(raft.AppendEntriesResponse))
}

func (l *link) request() *raft.AppendEntriesRequest {
	return &raft.AppendEntriesRequest{RPCHeader: l.header, Term: stillTerm, Leader: l.header.Addr} //nolint:staticcheck // raft sets it
}

func (l *link) cost(seconds int) (time.Duration, error) {
	before := cpu.Used()
	for range seconds {
		for range heartbeats {
			if err := l.heartbeat(); err != nil {
				return 0, err
			}
		}
		for range appends {
			req := l.request()
			req.PrevLogEntry, req.PrevLogTerm, req.LeaderCommitIndex = stillIndex, stillTerm, stillIndex
			if _, err := l.pipeline.AppendEntries(req, new(raft.AppendEntriesResponse)); err != nil {
				return 0, err
			}
			<-l.pipeline.Consumer()
		}
	}
	return cpu.Used() - before, nil
}

// A wire hands calls over as raft's network transport does, heartbeats past raft's loop, and encodes nothing.
type wire struct {
	raft.Transport
	heartbeat func(raft.RPC)
	calls     chan raft.RPC
	replies   chan raft.AppendFuture
}

// A sender is the end of a wire that is sent nothing.
type sender struct{ *wire }

func (sender) Consumer() <-chan raft.RPC { return nil }

func (w *wire) Consumer() <-chan raft.RPC                 { return w.calls }
func (w *wire) SetHeartbeatHandler(handle func(raft.RPC)) { w.heartbeat = handle }

func (w *wire) AppendEntries(_ raft.ServerID, _ raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	replies := make(chan raft.RPCResponse, 1)
	if rpc := (raft.RPC{Command: req, RespChan: replies}); req.PrevLogEntry == 0 {
		w.heartbeat(rpc)
	} else {
		w.calls <- rpc
	}
	reply := <-replies
	if reply.Error == nil {
		*resp = *reply.Response.(*raft.AppendEntriesResponse)
	}
	return reply.Error
}

func (w *wire) AppendEntriesPipeline(raft.ServerID, raft.ServerAddress) (raft.AppendPipeline, error) {
	return pipeline{w}, nil
}

type pipeline struct{ wire *wire }

func (p pipeline) Consumer() <-chan raft.AppendFuture { return p.wire.replies }
func (pipeline) Close() error                         { return nil }

func (p pipeline) AppendEntries(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) (raft.AppendFuture, error) {
	f := &answered{req, resp}
	err := p.wire.AppendEntries("", "", req, resp)
	p.wire.replies <- f
	return f, err
}

type answered struct {
	req  *raft.AppendEntriesRequest
	resp *raft.AppendEntriesResponse
}

func (*answered) Error() error                            { return nil }
func (*answered) Start() time.Time                        { return time.Time{} }
func (f *answered) Request() *raft.AppendEntriesRequest   { return f.req }
func (f *answered) Response() *raft.AppendEntriesResponse { return f.resp }
