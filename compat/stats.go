package autopilot

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
)

// A sample is one round of statistics.
type sample struct {
	at           time.Time
	replies      map[raft.ServerID]reply
	behindCommit bool // no follower's figures show what raft had committed before they were asked for
	slow         bool // it took roundLimit or longer
	empty        bool // it has no figures, not even the leader's
}

type reply struct {
	ServerStats
	inTouch        bool          // with the leader, within LastContactThreshold; figures that are all zero do not show that
	caughtUp       bool          // in the leader's term, and within MaxTrailingLogs
	gone           bool          // by the application's word, whatever the figures say
	reportInterval time.Duration // between the last two contacts that the samples have shown; 0 if not known
}

// overdue reports whether a contact has been missed. LastContactThreshold may allow for many.
func (r reply) overdue() bool {
	return r.reportInterval > 0 && r.LastContact > r.reportInterval+time.Second
}

// hears reports whether s, which may be nil, has a server in touch and not overdue.
func (s *sample) hears(id raft.ServerID) bool {
	return s != nil && s.replies[id].inTouch && !s.replies[id].overdue()
}

func (s *sample) contactSince(id raft.ServerID, t time.Time) bool {
	return s.replies[id].inTouch && !s.at.Add(-s.replies[id].LastContact).Before(t)
}

// fromCache reports whether s is older than an entry that was written at t, and had committed before s
// was asked for. That was a contact with a majority. One of whom s has no figures may have been in it.
func (a *Autopilot) fromCache(s *sample, t time.Time, members []raft.Server, leader raft.ServerID) bool {
	voters := quorum.Change[raft.ServerID]{Voters: slices.Values(raftops.Voters(members))}
	return !voters.MajorityAfter(func(id raft.ServerID) bool {
		if id == leader {
			return true
		}
		if r := s.replies[id]; r.ServerStats != (ServerStats{}) {
			return r.LastContact >= 0 && !s.at.Add(-r.LastContact).Before(t)
		}
		return !a.unreachable(id)
	})
}

// reportIntervalAfter returns the reportInterval of a server whose last contact is so old at a time after s.
func (s *sample) reportIntervalAfter(id raft.ServerID, at time.Time, age time.Duration) time.Duration {
	if s == nil || !s.replies[id].inTouch {
		return 0
	}
	last, between := s.replies[id], at.Sub(s.at)
	if age >= between { // it is the same contact
		return last.reportInterval
	}
	return last.LastContact + between - age
}

// takeSample gives FetchServerStats a limit, which it may ignore.
func (a *Autopilot) takeSample(ctx context.Context, config *Config, list *serverList, limit time.Duration) *sample {
	if a.monitor != nil {
		if s, err := a.core.State(); err == nil {
			return sampleOf(&s)
		}
	}
	// The leader's figures are read first, so that writes during the fetch count against nobody.
	leader, leads := a.leader(list), a.raft.State() == raft.Leader
	standard := &ServerStats{LastTerm: a.raft.CurrentTerm(), LastIndex: a.raft.LastIndex()}
	committed, last := a.gauges.CommitIndex(), a.sampler.sample.Load()

	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	began := time.Now()
	fetched := a.app.FetchServerStats(ctx, list.serversToAsk())

	s := &sample{at: time.Now(), replies: map[raft.ServerID]reply{}, behindCommit: leads, empty: len(fetched) == 0}
	s.slow = s.at.Sub(began) >= roundLimit
	if leads {
		s.replies[leader] = reply{ServerStats: *standard, inTouch: true, caughtUp: standard.hasEntry()}
	} else {
		standard = fetched[leader]
	}
	for id, stats := range fetched {
		if stats == nil || leads && id == leader {
			continue
		}
		s.behindCommit = s.behindCommit && stats.LastIndex < committed
		s.replies[id] = reply{
			ServerStats: *stats, reportInterval: last.reportIntervalAfter(id, s.at, stats.LastContact),
			inTouch: *stats != ServerStats{} && stats.LastContact >= 0 && stats.LastContact <= config.LastContactThreshold,
			caughtUp: standard.hasEntry() && stats.LastTerm == standard.LastTerm &&
				standard.LastIndex-min(standard.LastIndex, stats.LastIndex) <= config.MaxTrailingLogs,
		}
	}
	for _, m := range list.members {
		r := s.replies[m.ID]
		// A step would wait for the figures of one that has left and stopped, until they are too old.
		stopped := list.listed[m.ID] && list.records[m.ID].NodeStatus == NodeLeft && (r.overdue() || leads && a.unreachable(m.ID))
		if (stopped || list.gone(m)) && (!leads || m.ID != leader) {
			r.inTouch, r.gone = false, true
			s.replies[m.ID] = r
		}
	}
	return s
}

// hasEntry reports whether s, which may be nil, names a log entry, as the figures of any leader do.
func (s *ServerStats) hasEntry() bool { return s != nil && s.LastTerm > 0 && s.LastIndex > 0 }

// serversToAsk returns the servers for FetchServerStats. A member that has left is among them, as its vote counts.
func (list *serverList) serversToAsk() map[raft.ServerID]*Server {
	servers := make(map[raft.ServerID]*Server, len(list.supplied))
	for id := range list.supplied {
		if list.records[id].NodeStatus != NodeLeft || indexOf(list.members, id) >= 0 {
			servers[id] = list.record(id)
		}
	}
	return servers
}

// gone reports whether a member's statistics must not count. Those of a failed server may be its
// last, from a cache. Where another has taken a departed server's address, they may be that one's.
func (list *serverList) gone(m raft.Server) bool {
	if list.failed[m.ID] || list.records[m.ID].NodeStatus != NodeLeft {
		return list.failed[m.ID]
	}
	for id := range list.listed {
		if list.records[id].NodeStatus == NodeAlive && list.records[id].Address == m.Address {
			return true
		}
	}
	return false
}

// sampleOf returns what the core has heard from its monitor.
func sampleOf(state *core.State) *sample {
	s := &sample{at: state.Time, replies: map[raft.ServerID]reply{}}
	for i := range state.Servers {
		srv := &state.Servers[i]
		stats := ServerStats{LastContact: -1, LastTerm: srv.Term, LastIndex: srv.LastIndex}
		if !srv.LastContact.IsZero() {
			stats.LastContact = max(0, state.Time.Sub(srv.LastContact))
		}
		s.replies[srv.ID] = reply{ServerStats: stats, inTouch: srv.Answering, caughtUp: !srv.Lagging}
	}
	return s
}

// A sampler is the core's Monitor, fed by FetchServerStats. That is called once in each update
// interval, as applications expect, and out of turn when a step needs fresh replies.
type sampler struct {
	prompts  chan struct{}
	due      atomic.Bool   // an update waits for the next sample
	finished chan struct{} // and here it is
	failed   atomic.Bool   // or there is none, as the reading failed
	reporter atomic.Pointer[termReporter]
	sample   atomic.Pointer[sample]
	wanted   atomic.Pointer[evidence] // by the core's latest step
}

// evidence is what a step waits for: contact since a time, and the entry after an index.
type evidence struct {
	since time.Time
	after uint64
}

// A termReporter reports samples to the core, for one term as leader.
type termReporter struct {
	core.Reporter
	last map[raft.ServerID]reply // at the last report
}

// Watch implements the core's Monitor.
func (s *sampler) Watch(ctx context.Context, r core.Reporter) {
	w := &termReporter{Reporter: r}
	s.reporter.Store(w)
	s.prompt()
	<-ctx.Done()
	s.reporter.CompareAndSwap(w, nil)
}

func (s *sampler) prompt() { signal.Poke(s.prompts) }

// sampleForStep has samples taken out of turn until they show what a step waits for. Contact comes with the
// heartbeats that the core triggers, and the first sample leaves those a moment.
func (s *sampler) sampleForStep(lastIndex uint64) {
	s.wanted.Store(&evidence{time.Now(), lastIndex})
	time.AfterFunc(10*time.Millisecond, s.prompt)
}

// nextOutOfTurn returns when to ask again for what a step waits for, or nil. Where the statistics come
// from a cache, that takes until the servers next report.
func (a *Autopilot) nextOutOfTurn() <-chan time.Time {
	e, s := a.sampler.wanted.Load(), a.sampler.sample.Load()
	if e == nil || s == nil || a.monitor != nil || time.Since(e.since) >= a.silenceLimit(a.config.Load()) {
		return nil
	}
	entry := min(e.after+1, a.raft.LastIndex()) // a step may need no new one
	for id, r := range s.replies {
		if s.hears(id) && r.caughtUp && (!s.contactSince(id, e.since) || r.LastIndex < entry) {
			return time.After(min(a.updateInterval/2, 100*time.Millisecond))
		}
	}
	a.sampler.wanted.CompareAndSwap(e, nil)
	return nil
}

// takePoke takes a poke, if there is one.
func takePoke(wake chan struct{}) bool {
	select {
	case <-wake:
		return true
	default:
		return false
	}
}

// fetchLimit is the deadline of FetchServerStats.
func (a *Autopilot) fetchLimit() time.Duration { return a.updateInterval / 2 }

// sampleLifetime is how long a sample counts. The next may come an interval later, and take two
// fetches of half an interval each.
func (a *Autopilot) sampleLifetime() time.Duration { return a.updateInterval * 5 / 2 }

// silenceLimit is the core's LastContactThreshold. Without a monitor it must span the time between
// two samples; the application's own threshold is then applied to the figures in each.
func (a *Autopilot) silenceLimit(c *Config) time.Duration {
	var threshold time.Duration
	if c != nil {
		threshold = c.LastContactThreshold
	}
	switch {
	case a.monitor == nil:
		return max(threshold+a.updateInterval*3/2, a.sampleLifetime())
	case threshold <= 0:
		return core.DefaultConfig().LastContactThreshold
	default:
		return threshold
	}
}

// runSampler takes samples until ctx ends.
func (a *Autopilot) runSampler(ctx context.Context) {
	s := &a.sampler
	tick := time.NewTicker(a.updateInterval)
	defer tick.Stop()
	for ctx.Err() == nil {
		a.awaitMonitor(ctx)
		takePoke(s.prompts)
		publish := a.nextSample(ctx)
		prompted := takePoke(s.prompts)
		if prompted && ctx.Err() == nil {
			publish = a.nextSample(ctx) // or replies from before the prompt would pass for fresh ones
		}
		if ctx.Err() != nil {
			return
		}
		publish()
		due := s.due.Swap(false)
		if due {
			signal.Poke(s.finished)
		}
		select {
		case <-tick.C:
			s.due.Store(true)
		case <-s.prompts:
		case <-a.nextOutOfTurn():
		case <-ctx.Done():
		}
	}
}

// awaitMonitor gives a new leader's monitor time to hear from the members.
func (a *Autopilot) awaitMonitor(ctx context.Context) {
	if a.monitor == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, a.updateInterval)
	defer cancel()
	for _, err := range a.core.Subscribe(ctx) {
		if !errors.Is(err, core.ErrNotReady) && !errors.Is(err, core.ErrNotRunning) {
			return
		}
	}
}

// nextSample takes a sample, and returns the function that makes it known.
func (a *Autopilot) nextSample(ctx context.Context) (publish func()) {
	w, r := a.sampler.reporter.Load(), a.readWithCore(ctx)
	if r.err != nil {
		return func() {
			failedBefore := a.sampler.failed.Swap(true)
			if !failedBefore {
				a.log.Warn("cannot update the State", "error", r.err)
			}
		}
	}
	latest := a.takeSample(ctx, r.config, r.list, a.fetchLimit())
	return func() {
		a.sampler.failed.Store(false)
		a.sampler.sample.Store(latest)
		if w != nil {
			w.report(r.list.members, latest, a.silenceLimit(r.config))
		}
	}
}

// report tells the core of a sample. To the core a server without a report turns silent only after
// the silence limit. So one that has just lost touch is reported once more, without figures, which
// takes its health at once; and one that is gone is reported once as silent already.
//
// The ID stays empty, as the statistics do not tell who replied.
func (w *termReporter) report(members []raft.Server, s *sample, silence time.Duration) {
	for _, m := range members {
		switch r, last := s.replies[m.ID], w.last[m.ID]; {
		case r.inTouch:
			if !r.caughtUp && m.Suffrage != raft.Voter {
				r.LastIndex = 0 // it gets a vote only within the application's limit; the core's is kinder to a busy cluster
			}
			// LastContact may be the age of a cached report, and a dead server must not pass for a witness.
			w.Report(m.ID, m.Address, core.Stats{Term: r.LastTerm, LastIndex: r.LastIndex, Age: r.LastContact})
		case r.gone && !last.gone:
			w.Report(m.ID, m.Address, core.Stats{Age: silence})
		case last.inTouch:
			w.Report(m.ID, m.Address, core.Stats{})
		}
	}
	w.last = s.replies
}
