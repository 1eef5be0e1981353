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
	failed   atomic.Bool   // or there is none, as the reading failed
	watcher  atomic.Pointer[watcher]
	sample   atomic.Pointer[sample]
	wanted   atomic.Pointer[evidence] // by the core's latest step
}

// evidence is what a step waits for: contact since a time, and the entry after an index.
type evidence struct {
	since time.Time
	after uint64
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

// hurry has samples taken out of turn until they show what a step waits for. Contact comes with the
// heartbeats that the core triggers, and the first sample leaves those a moment.
func (s *surveyor) hurry(lastIndex uint64) {
	s.wanted.Store(&evidence{time.Now(), lastIndex})
	time.AfterFunc(10*time.Millisecond, s.prompt)
}

// nextOutOfTurn returns when to ask again for what a step waits for, or nil. Where the statistics come
// from a cache, that takes until the servers next report.
func (a *Autopilot) nextOutOfTurn() <-chan time.Time {
	e, s := a.surveyor.wanted.Load(), a.surveyor.sample.Load()
	if e == nil || s == nil || a.monitor != nil || time.Since(e.since) >= a.silenceLimit(a.config.Load()) {
		return nil
	}
	entry := min(e.after+1, a.raft.LastIndex()) // a step may need no new one
	for id, r := range s.replies {
		if s.hears(id) && r.caughtUp && (!s.contactSince(id, e.since) || r.LastIndex < entry) {
			return time.After(min(a.updateInterval/2, 100*time.Millisecond))
		}
	}
	a.surveyor.wanted.CompareAndSwap(e, nil)
	return nil
}

// poked takes a poke, if there is one.
func poked(wake chan struct{}) bool {
	select {
	case <-wake:
		return true
	default:
		return false
	}
}

// fetchLimit is the deadline of FetchServerStats.
func (a *Autopilot) fetchLimit() time.Duration { return a.updateInterval / 2 }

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
		publish()
		if s.due.Swap(false) {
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

// ask takes a sample, and returns the function that makes it known.
func (a *Autopilot) ask(ctx context.Context) (publish func()) {
	w, r := a.surveyor.watcher.Load(), a.readWithCore(ctx)
	if r.err != nil {
		return func() {
			failedBefore := a.surveyor.failed.Swap(true)
			if !failedBefore {
				a.log.Warn("cannot update the State", "error", r.err)
			}
		}
	}
	latest := a.takeSample(ctx, r.config, r.list, a.fetchLimit())
	return func() {
		a.surveyor.failed.Store(false)
		a.surveyor.sample.Store(latest)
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
func (w *watcher) report(members []raft.Server, s *sample, silence time.Duration) {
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
