package autopilot

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// A surveyor is the core's Monitor, fed by FetchServerStats. That is called once in each update
// interval, as applications expect, and out of turn when a step needs fresh replies.
type surveyor struct {
	prompts  chan struct{}
	due      atomic.Bool   // an update waits for the next sample
	finished chan struct{} // and here it is
	watcher  atomic.Pointer[watcher]
	sample   atomic.Pointer[sample]
}

// A sample is one round of statistics.
type sample struct {
	at      time.Time
	replies map[raft.ServerID]reply
	trails  bool // no follower's figures show what raft had committed before they were asked for
}

type reply struct {
	ServerStats
	inTouch  bool               // with the leader, within LastContactThreshold
	caughtUp bool               // in the leader's term, and within MaxTrailingLogs
	gone     bool               // by the application's word, whatever the figures say
	address  raft.ServerAddress // where the application has the server
}

// A watcher is one leadership of the core.
type watcher struct {
	core.Reporter
	last map[raft.ServerID]reply // at the last report
}

// Watch implements the core's Monitor.
func (s *surveyor) Watch(ctx context.Context, r core.Reporter) {
	w := &watcher{Reporter: r}
	s.watcher.Store(w)
	s.prompt()
	<-ctx.Done()
	s.watcher.CompareAndSwap(w, nil)
}

func (s *surveyor) prompt() { signal.Poke(s.prompts) }

// poked takes a poke, if there is one.
func poked(wake chan struct{}) bool {
	select {
	case <-wake:
		return true
	default:
		return false
	}
}

// sampleLife is how long a sample counts. The next may come an interval later, and take two
// fetches of half an interval each.
func (a *Autopilot) sampleLife() time.Duration { return a.updateInterval * 5 / 2 }

// silenceLimit is the core's LastContactThreshold. Without a monitor it must span the time between
// two samples; the application's own threshold is then applied to the figures in each.
func (a *Autopilot) silenceLimit(c *Config) time.Duration {
	var threshold time.Duration
	if c != nil {
		threshold = c.LastContactThreshold
	}
	switch {
	case a.monitor == nil:
		return max(threshold+a.updateInterval*3/2, a.sampleLife())
	case threshold <= 0:
		return core.DefaultConfig().LastContactThreshold
	default:
		return threshold
	}
}

// survey takes samples until ctx ends.
func (a *Autopilot) survey(ctx context.Context) {
	s := &a.surveyor
	tick := time.NewTicker(a.updateInterval)
	defer tick.Stop()
	for ctx.Err() == nil {
		a.awaitMonitor(ctx)
		poked(s.prompts)
		publish := a.ask(ctx)
		if ctx.Err() == nil && poked(s.prompts) {
			publish = a.ask(ctx) // or replies from before the prompt would pass for fresh ones
		}
		if ctx.Err() != nil {
			return
		}
		if publish(); s.due.Swap(false) {
			signal.Poke(s.finished)
		}
		select {
		case <-tick.C:
			s.due.Store(true)
		case <-s.prompts:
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

// ask takes a sample, and returns the function that makes it known.
func (a *Autopilot) ask(ctx context.Context) (publish func()) {
	config := a.readConfig()
	if config == nil {
		return func() {}
	}
	w, c := a.surveyor.watcher.Load(), a.takeCensus()
	latest := a.takeSample(ctx, config, c)
	return func() {
		if a.surveyor.sample.Store(latest); w != nil {
			w.report(c.members, latest, a.silenceLimit(config))
		}
	}
}

// report tells the core of a sample. To the core a server without a report turns silent only after
// the silence limit. So one that has just lost touch is reported once more, without figures, which
// takes its health at once; and one that is gone is reported once as silent already.
//
// The ID stays empty, as the statistics do not tell who replied.
func (w *watcher) report(members []raft.Server, s *sample, silence time.Duration) {
	for _, m := range members {
		switch r, last := s.replies[m.ID], w.last[m.ID]; {
		case r.inTouch:
			if !r.caughtUp && m.Suffrage != raft.Voter {
				r.LastIndex = 0 // it gets a vote only within the application's limit; the core's is kinder to a busy cluster
			}
			// LastContact may be the age of a cached report, and a dead server must not pass for a witness.
			w.Report(m.ID, m.Address, core.Stats{Address: r.address, Term: r.LastTerm, LastIndex: r.LastIndex, Age: r.LastContact})
		case r.gone && !last.gone:
			w.Report(m.ID, m.Address, core.Stats{Age: silence})
		case last.inTouch:
			w.Report(m.ID, m.Address, core.Stats{})
		}
	}
	w.last = s.replies
}

func (a *Autopilot) takeSample(ctx context.Context, config *Config, c *census) *sample {
	if a.monitor != nil {
		if s, err := a.core.State(); err == nil {
			return sampleOf(&s)
		}
	}
	servers := make(map[raft.ServerID]*Server, len(c.records))
	for id := range c.supplied {
		servers[id] = c.record(id)
	}
	// The leader's figures are read first, so that writes during the fetch count against nobody.
	leader, leads := a.leader(c), a.raft.State() == raft.Leader
	standard := &ServerStats{LastTerm: a.raft.CurrentTerm(), LastIndex: a.raft.LastIndex()}
	committed := a.gauges.CommitIndex()

	ctx, cancel := context.WithTimeout(ctx, a.updateInterval/2)
	defer cancel()
	fetched := a.app.FetchServerStats(ctx, servers)

	s := &sample{at: time.Now(), replies: map[raft.ServerID]reply{}, trails: leads}
	if leads {
		s.replies[leader] = reply{ServerStats: *standard, inTouch: true, caughtUp: true}
	} else {
		standard = fetched[leader]
	}
	for id, stats := range fetched {
		if stats == nil || leads && id == leader {
			continue
		}
		s.trails = s.trails && stats.LastIndex < committed
		s.replies[id] = reply{
			ServerStats: *stats, address: c.whereabouts(id),
			inTouch: stats.LastContact >= 0 && stats.LastContact <= config.LastContactThreshold,
			caughtUp: standard != nil && stats.LastTerm == standard.LastTerm &&
				standard.LastIndex-min(standard.LastIndex, stats.LastIndex) <= config.MaxTrailingLogs,
		}
	}
	for _, m := range c.members {
		if r := s.replies[m.ID]; c.gone(m) && (!leads || m.ID != leader) {
			r.inTouch, r.gone = false, true
			s.replies[m.ID] = r
		}
	}
	return s
}

// gone reports whether a member's statistics must not count. Those of a failed server may be its
// last, from a cache. Where another has taken a departed server's address, they may be that one's.
func (c *census) gone(m raft.Server) bool {
	if c.failed[m.ID] || c.records[m.ID].NodeStatus != NodeLeft {
		return c.failed[m.ID]
	}
	for id := range c.listed {
		if c.records[id].NodeStatus == NodeAlive && c.whereabouts(id) == m.Address {
			return true
		}
	}
	return false
}

// whereabouts returns the address that a server's statistics stand for: the one it is listed at or,
// if the list has none, the one given to AddServer. A reply from there confirms that it has moved.
func (c *census) whereabouts(id raft.ServerID) raft.ServerAddress {
	if !c.listed[id] {
		return ""
	}
	address := c.records[id].Address
	for _, s := range c.joining {
		if s.ID == id && address == "" {
			address = s.Address
		}
	}
	return address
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
