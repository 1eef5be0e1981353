package autopilot

import (
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/autopilot/autopilot/internal/signal"
)

// A publisher shows each pass to other goroutines, and to the log.
type publisher struct {
	memory  *memory
	changed *signal.Signal
	log     hclog.Logger

	// The loop writes these under the lock, and may read them without.
	mu        sync.Mutex
	state     State
	published bool

	// Only the loop uses these.
	membershipVersion uint64    // of the observation that is shown
	laterTermSince    time.Time // some member has replied from a later term since then
}

// load returns a copy of the State that is shown, if one is.
func (p *publisher) load() (State, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state.clone(), p.published
}

// publish shows an observation with what the pass made of it. Subscribers hear of it only if it
// differs in substance, so that one who stores it and wakes the loop cannot spin the loop.
//
// submitted is when the step that raft has yet to answer went to it, or zero.
func (p *publisher) publish(o *observation, upgrade Upgrade, holds []Hold, submitted time.Time) {
	if p.premature(o, submitted) {
		return
	}
	s := o.state
	s.Revision, s.Zones, s.Upgrade, s.Holds, s.Steps = p.state.Revision, p.state.Zones, upgrade, holds, p.memory.recentSteps()
	s.Risks = p.state.Risks
	news := !p.published || p.membershipVersion != o.membershipVersion || !equalButForClocks(&p.state, &s)
	if news {
		s.Revision, s.Zones, s.Risks, p.membershipVersion = p.memory.revision.Add(1), listZones(&s), listRisks(&s), o.membershipVersion
		logChanges(p.log, &p.state, &s)
	}

	p.mu.Lock()
	s.Servers = append(p.state.Servers[:0], s.Servers...)
	p.state, p.published = s, true
	p.mu.Unlock()
	if news {
		p.changed.Raise()
	}
}

// shows reports whether o is what was published last.
func (p *publisher) shows(o *observation) bool {
	return p.published && p.state.Time.Equal(o.state.Time)
}

// premature reports whether an observation would mislead, where one a moment later will not.
func (p *publisher) premature(o *observation, submitted time.Time) bool {
	s := &o.state
	if !p.published && !o.readyToPublish() {
		return true
	}
	// Raft shows a change before it confirms it. A moment later, the State has the Step to go with it.
	if !submitted.IsZero() && s.Time.Sub(submitted) < 25*time.Millisecond {
		return true
	}
	// A reply from a later term makes its sender look unhealthy just before raft steps down for it.
	trackSince(&p.laterTermSince, laterTermSeen(s), s.Time)
	return !p.laterTermSince.IsZero() && s.Time.Sub(p.laterTermSince) < s.Config.checkInterval()
}

func laterTermSeen(s *State) bool {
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

// equalButForClocks compares two States of one list and one raft configuration, but for clocks and
// log indexes. The other words follow from those it compares, but for AwaitsRequest: that flips
// during any call to Add, and a subscriber whose call is refused must not be woken by it.
func equalButForClocks(a, b *State) bool {
	if a.Problem != b.Problem || !a.Config.equal(b.Config) || lastNumber(a.Steps) != lastNumber(b.Steps) || a.RepliesIdentified != b.RepliesIdentified ||
		a.Busy != b.Busy || a.Identity != b.Identity || !slices.Equal(a.Strangers, b.Strangers) ||
		a.Upgrade.Status != b.Upgrade.Status || a.Upgrade.Reason != b.Upgrade.Reason || a.Upgrade.TargetVersion != b.Upgrade.TargetVersion {
		return false
	}
	for i := range a.Servers {
		x, y := &a.Servers[i], &b.Servers[i]
		if x.Answering != y.Answering || x.Lagging != y.Lagging || x.Loading != y.Loading || x.Stale != y.Stale || x.Stable != y.Stable || x.VoteNeeded != y.VoteNeeded ||
			x.Stalled != y.Stalled || x.Backlogged != y.Backlogged || x.Unproven != y.Unproven || x.DiskHung != y.DiskHung || x.DiskWorks != y.DiskWorks ||
			x.SlowDisk != y.SlowDisk || x.Outpaced != y.Outpaced || x.Empty != y.Empty || x.Replaying != y.Replaying || x.Unprotected != y.Unprotected ||
			x.Demoted != y.Demoted || x.Flaps != y.Flaps || x.AwaitsJoinHook != y.AwaitsJoinHook ||
			x.Leaving != y.Leaving || x.HadVote != y.HadVote || x.Superseded != y.Superseded || x.Reserved != y.Reserved ||
			x.NodeType != y.NodeType || x.Reason != y.Reason || x.Usurper != y.Usurper || x.OwnAddress != y.OwnAddress || x.NotFoundAt != y.NotFoundAt ||
			a.watchedTooBriefly(x) != b.watchedTooBriefly(y) {
			return false
		}
	}
	sameHold := func(x, y Hold) bool { return compareHolds(x, y) == 0 && x.Reason == y.Reason }
	return slices.EqualFunc(a.Holds, b.Holds, sameHold) && slices.EqualFunc(a.Blocked, b.Blocked, sameHold)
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
	logRisks(log, old.Risks, s.Risks)
	at := -1
	for i := range s.Servers {
		var was *ServerState
		srv := &s.Servers[i]
		at = old.indexAfter(at, srv.ID)
		if at >= 0 {
			was = &old.Servers[at]
		}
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

func logRisks(log hclog.Logger, old, risks []Risk) {
	for _, r := range old {
		if !slices.ContainsFunc(risks, func(now Risk) bool { return now.Kind == r.Kind }) {
			log.Info("risk ended", "kind", r.Kind)
		}
	}
	for _, r := range risks {
		if !slices.Contains(old, r) {
			log.Warn("risk", "kind", r.Kind, "reason", r.Reason)
		}
	}
}
