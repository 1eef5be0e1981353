package autopilot

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
)

// State returns the cluster as this server sees it, with current figures. It never waits, so
// callbacks may call it. Only a leader knows: the error is a NotLeaderError, ErrNotReady or
// ErrNotRunning.
func (a *Autopilot) State() (State, error) {
	l, err := a.leadership()
	if err != nil {
		return State{}, err
	}
	s, shown := l.published.load()
	if !shown {
		return State{}, ErrNotReady
	}
	l.contacts.refresh(&s, a.raft.LastIndex())
	return s, nil
}

// Subscribe yields what State returns, now and whenever that changes by more than a clock or a log
// index, until ctx ends. On a follower it yields a NotLeaderError for each new leader, and goes on.
//
// A slow subscriber delays nobody and skips to the latest State. Step.Number tells which steps it
// has not seen.
func (a *Autopilot) Subscribe(ctx context.Context) iter.Seq2[State, error] {
	return func(yield func(State, error) bool) {
		var (
			revision uint64
			lastErr  error
		)
		for ctx.Err() == nil {
			changed := a.changed.Next()
			if s, err := a.State(); s.Revision != revision || !errors.Is(err, lastErr) {
				if revision, lastErr = s.Revision, err; !yield(s, err) {
					return
				}
			}
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}
}

// Members returns raft's configuration as this server has it, sorted by ID. It works without a
// leader, and may then be out of date.
func (a *Autopilot) Members() []raft.Server {
	return sortedByID(a.raft.GetConfiguration().Configuration().Servers)
}

// leadership returns the leadership of raft's current term, or the error that State gives.
func (a *Autopilot) leadership() (*leadership, error) {
	t, err := currentTenure(a.raft)
	switch l := a.current.Load(); {
	case err != nil:
		return nil, err
	case !a.running.Load():
		return nil, ErrNotRunning
	case l == nil || l.tenure != t:
		return nil, ErrNotReady
	default:
		return l, nil
	}
}

// A publication is the State of the last pass. The loop writes it under the lock, and may read it without.
type publication struct {
	mu      sync.Mutex
	state   State
	shown   bool
	edition uint64 // of the view

	overtaken time.Time // since when some member has replied from a later term
}

func (p *publication) load() (State, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state.clone(), p.shown
}

// publish shows the State of this pass. Subscribers hear of it only if it differs in substance, so
// that one who stores it and wakes the loop cannot spin the loop.
func (l *leadership) publish(s *State, holds []Hold) {
	p := &l.published
	if !p.shown && !l.view.settled() {
		return
	}
	// Raft shows a change before it confirms it. A moment later, the State has the Step to go with it.
	if l.attempt.inFlight() && s.Time.Sub(l.attempt.submitted) < 25*time.Millisecond {
		return
	}
	// A reply from a later term makes its sender look unhealthy just before raft steps down for it.
	runClock(&p.overtaken, overtaken(s), s.Time)
	if !p.overtaken.IsZero() && s.Time.Sub(p.overtaken) < s.Config.pulse() {
		return
	}
	s.Holds, s.Steps = holds, l.journal.recent()
	news := !p.shown || p.edition != l.view.edition || !sameInSubstance(&p.state, s)
	if news {
		s.Revision, s.Zones = l.revision.Add(1), listZones(s)
		logChanges(l.log, &p.state, s)
	}

	p.mu.Lock()
	buffer := p.state.Servers[:0]
	p.state, p.shown, p.edition = *s, true, l.view.edition
	p.state.Servers = buffer
	p.state.Servers = append(p.state.Servers, s.Servers...)
	p.mu.Unlock()
	if news {
		l.changed.Raise()
	}
}

func overtaken(s *State) bool {
	if s.Healthy {
		return false
	}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.Answering && srv.Term > s.Term {
			return true
		}
	}
	return false
}

// sameInSubstance compares two States of one list and one raft configuration, but for clocks and
// log indexes. The other words follow from those it compares.
func sameInSubstance(a, b *State) bool {
	if a.Problem != b.Problem || !a.Config.equal(b.Config) || lastNumber(a.Steps) != lastNumber(b.Steps) ||
		a.Upgrade.Status != b.Upgrade.Status || a.Upgrade.Reason != b.Upgrade.Reason || a.Upgrade.TargetVersion != b.Upgrade.TargetVersion {
		return false
	}
	for i := range a.Servers {
		x, y := &a.Servers[i], &b.Servers[i]
		if x.Answering != y.Answering || x.Lagging != y.Lagging || x.Stale != y.Stale || x.Stable != y.Stable ||
			x.Superseded != y.Superseded || x.NodeType != y.NodeType || x.Reason != y.Reason || x.Usurper != y.Usurper || x.OwnAddress != y.OwnAddress {
			return false
		}
	}
	return slices.EqualFunc(a.Holds, b.Holds, func(x, y Hold) bool { return compareHolds(x, y) == 0 && x.Reason == y.Reason })
}

func lastNumber(steps []Step) uint64 {
	if len(steps) == 0 {
		return 0
	}
	return steps[len(steps)-1].Number
}

// logChanges logs what begins and ends between two published States.
func logChanges(log hclog.Logger, old, s *State) {
	switch {
	case s.Problem == old.Problem:
	case s.Problem != "":
		log.Warn("changing nothing", "problem", s.Problem)
	default:
		log.Info("the Delegate answers again")
	}
	if u := s.Upgrade; u.Status != old.Upgrade.Status && u.Reason != "" {
		log.Info("upgrade", "status", u.Status, "version", u.TargetVersion, "reason", u.Reason)
	}
	for i := range s.Servers {
		srv := &s.Servers[i]
		was := old.find(srv.ID)
		if srv.Warning != "" && (was == nil || was.Warning != srv.Warning) {
			log.Warn("server has a bad record", "id", srv.ID, "warning", srv.Warning)
		}
		switch {
		case srv.Healthy && was != nil && !was.Healthy:
			log.Info("server is healthy", "id", srv.ID)
		case !srv.Healthy && srv.member() && (was == nil || was.Healthy):
			log.Warn("server is unhealthy", "id", srv.ID, "reason", srv.Reason)
		}
	}
	for was, now := old.Holds, s.Holds; len(was)+len(now) > 0; { // both are sorted
		switch {
		case len(now) == 0 || len(was) > 0 && compareHolds(was[0], now[0]) < 0:
			log.Info("hold ended", "action", was[0].Action, "id", was[0].ID, "rule", was[0].Rule)
			was = was[1:]
		case len(was) == 0 || compareHolds(was[0], now[0]) > 0:
			log.Info("hold began", "action", now[0].Action, "id", now[0].ID, "rule", now[0].Rule, "reason", now[0].Reason)
			now = now[1:]
		default:
			was, now = was[1:], now[1:]
		}
	}
}

// A journal has the steps that this process made last, in any term.
type journal struct {
	mu       sync.Mutex
	steps    []Step // replaced, never changed
	counters Counters
}

func (j *journal) add(step Step) {
	const keep = 64
	j.mu.Lock()
	defer j.mu.Unlock()
	j.counters.Steps[step.Action]++
	step.Number = lastNumber(j.steps) + 1
	j.steps = slices.Concat(j.steps[max(0, len(j.steps)-keep+1):], []Step{step})
}

func (j *journal) recent() []Step {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.steps
}
