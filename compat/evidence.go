package autopilot

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
)

// The core's proof goes by raft's replies. Statistics may come from a cache or wait for a lock, so compat
// has more evidence: raft's commit of the proof, its heartbeats, and samples that it does not wait for.

// A provingAdapter is a delegateAdapter that the core also asks for evidence.
type provingAdapter struct{ delegateAdapter }

// ProveByCommit proves a step of the core's by raft's commit, where that is enough. Statistics from a cache
// would show the core's proof only when the servers next report.
//
// No majority then needs the server that gains. It is taken at its last report, if there can be no newer.
func (p provingAdapter) ProveByCommit(ctx context.Context, loser, gainer raft.ServerID) bool {
	a := p.a
	if !signal.Sleep(ctx, 50*time.Millisecond) { // by then other statistics have shown it
		return false
	}
	members, err := a.members()
	enough := func() bool {
		return quorum.CommitProves(len(raftops.Voters(members)), a.unreachable(loser) && !a.recentSample().hears(loser))
	}
	leader, isLocal := raftops.CurrentLeader(a.raft)
	if err != nil || !isLocal || !enough() {
		return false
	}

	written, entry := time.Now(), a.raft.LastIndex()+1
	go func() { _ = raftops.Barrier(ctx, a.raft.Barrier) }() // the index tells, and waits for no FSM
	for a.gauges.CommitIndex() < entry {
		if !signal.Sleep(ctx, lookInterval) {
			return false
		}
	}
	if gainer != "" {
		q := a.newQuickSampler()
		q.ask(ctx)
		select {
		case r := <-q.answers:
			if !a.fromCache(r.sample, written, members, leader.ID) || !r.hears(gainer) || !r.replies[gainer].caughtUp {
				return false
			}
		case <-ctx.Done():
		}
	}
	return signal.Sleep(ctx, heartbeatWait) && enough() && !a.unreachable(gainer)
}

// heartbeats knows whom the leader's raft fails to reach. That is the one thing that raft tells of a
// single follower, and it needs nothing of the application. It shows a process that is gone at once,
// and a host that has dropped off the network only after the transport's timeout.
type heartbeats struct {
	failed sync.Map // from raft.ServerID to the time.Time of the last, unless one has succeeded since
}

// watchHeartbeats has raft tell of them until stop is called.
func (a *Autopilot) watchHeartbeats() (stop func()) {
	// The filter does the work, as a channel would drop news when it is full.
	o := raft.NewObserver(nil, false, func(o *raft.Observation) bool {
		switch news := o.Data.(type) {
		case raft.FailedHeartbeatObservation:
			a.heartbeats.failed.Store(news.PeerID, time.Now())
		case raft.ResumedHeartbeatObservation:
			a.heartbeats.failed.Delete(news.PeerID)
		case raft.PeerObservation: // raft begins or ends its heartbeats to that one
			a.heartbeats.failed.Delete(news.Peer.ID)
		}
		return false
	})
	a.raft.RegisterObserver(o)
	return func() { a.raft.DeregisterObserver(o) }
}

// unreachable reports whether the last heartbeat to a member has failed. Raft tries again within its
// HeartbeatTimeout, so an older failure may be of an earlier term, which no success follows.
func (a *Autopilot) unreachable(id raft.ServerID) bool {
	at, failed := a.heartbeats.failed.Load(id)
	return failed && time.Since(at.(time.Time)) < 2*a.gauges.ReloadableConfig().HeartbeatTimeout
}

// A quickSampler takes the samples of one check, one at a time and without waiting for any. They have
// less time than the sampler's, so the core is not told of them.
type quickSampler struct {
	a       *Autopilot
	answers chan *round

	busy  bool
	pause time.Duration
	next  time.Time
}

// A round is a sample that a quickSampler has taken. A slow one was cut short, so a server that it lacks may be up.
type round struct {
	*sample
	began time.Time
}

// roundLimit ends a round that waits for a lost server early enough to tell of that within statsWait.
const roundLimit = statsWait * 3 / 4

func (a *Autopilot) newQuickSampler() *quickSampler {
	return &quickSampler{a: a, answers: make(chan *round, 1)}
}

// ask begins a round if one is due. It goes by the last list and Config, where Start keeps those current.
func (q *quickSampler) ask(ctx context.Context) {
	if q.busy || time.Now().Before(q.next) {
		return
	}
	a, first := q.a, q.next.IsZero()
	q.busy = true
	if first {
		a.core.Refresh() // a later round may have the newer list
	}
	go func() {
		if status, _ := a.IsRunning(); first && status != Running {
			a.read() // after an error the last ones stand
		}
		r := &round{sample: new(sample), began: time.Now()}
		if config, list := a.config.Load(), a.list.Load(); config != nil && list != nil && ctx.Err() == nil {
			r.sample = a.takeSample(ctx, config, list, roundLimit)
		}
		q.answers <- r
	}()
}

// answered must follow each round that is taken from answers.
func (q *quickSampler) answered() {
	q.busy, q.pause = false, min(max(2*q.pause, 5*time.Millisecond), statsWait/4)
	q.next = time.Now().Add(q.pause)
}

// recentSample returns the sampler's last, unless FetchServerStats has not answered for long.
func (a *Autopilot) recentSample() *sample {
	s := a.sampler.sample.Load()
	if s == nil || time.Since(s.at) >= max(a.silenceLimit(a.config.Load()), storeLimit) {
		return nil
	}
	return s
}
