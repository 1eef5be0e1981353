package monitor

import (
	"io"
	"time"

	"github.com/hashicorp/raft"
)

// An install is a snapshot on its way to a server. It counts as contact, because a server that is
// loading one answers no heartbeats on some transports.
//
// Raft also sends snapshots to dead servers, again and again. So an install counts only once its
// data is being read, not after another has failed in silence, and not where heartbeats can speak
// for the server.
type install struct {
	io.Reader
	peer *peer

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
		p.installFailed = err != nil
		p.stats.FailedLoads++
	}
	// The reply has no ID, so it is left to the next heartbeat to report.
	if err == nil && resp.Success && p.usurper == "" {
		p.stats.LastIndex, p.stats.FailedLoads, p.failures = req.LastLogIndex, 0, 0
		p.stall.clear()
	} else {
		p.stats.LastIndex = 0
	}
}
