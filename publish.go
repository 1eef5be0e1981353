package autopilot

import (
	"cmp"
	"fmt"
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
	merges         uint64    // of the observation that is shown
	laterTermSince time.Time // some member has replied from a later term since then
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
	news := !p.published || p.merges != o.merges || !equalButForClocks(&p.state, &s)
	if news {
		s.Revision, s.Zones, s.Risks, p.merges = p.memory.revision.Add(1), listZones(&s), listRisks(&s), o.merges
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
		a.Busy != b.Busy || !slices.Equal(a.Strangers, b.Strangers) ||
		a.Upgrade.Status != b.Upgrade.Status || a.Upgrade.Reason != b.Upgrade.Reason || a.Upgrade.TargetVersion != b.Upgrade.TargetVersion {
		return false
	}
	for i := range a.Servers {
		x, y := &a.Servers[i], &b.Servers[i]
		if x.Answering != y.Answering || x.Lagging != y.Lagging || x.Loading != y.Loading || x.Stale != y.Stale || x.Stable != y.Stable ||
			x.Stalled != y.Stalled || x.Backlogged != y.Backlogged || x.Unproven != y.Unproven || x.DiskHung != y.DiskHung || x.DiskWorks != y.DiskWorks ||
			x.Empty != y.Empty || x.Replaying != y.Replaying || x.Unprotected != y.Unprotected ||
			x.Demoted != y.Demoted || x.Flaps != y.Flaps || x.AwaitsJoinHook != y.AwaitsJoinHook ||
			x.Leaving != y.Leaving || x.HadVote != y.HadVote || x.Superseded != y.Superseded || x.Reserved != y.Reserved ||
			x.NodeType != y.NodeType || x.Reason != y.Reason || x.Usurper != y.Usurper || x.OwnAddress != y.OwnAddress {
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

// holdsToShow returns a decision's Holds as they are to be shown. The planner notes every wait, whether or not a
// step will follow it, and whoever reads a countdown expects the step. It decides nothing.
func (p *proposer) holdsToShow(s *State, proposal Proposal, holds []Hold) []Hold {
	if len(holds) == 0 {
		return holds
	}
	var stabilizing, unready []int // positions in s.Servers, of non-voters with a StableAt and without
	var graces []*Hold
	// With potential voters to spare for every Hold, the guard keeps no non-voter that has failed.
	enoughToSpare := newVoterRegistry(s).potential-len(holds) >= s.Config.MinQuorum
	i := -1
	for n := range holds {
		h := &holds[n]
		i = s.indexAfter(i, h.ID)
		if i < 0 {
			continue
		}
		switch srv := &s.Servers[i]; {
		case awaitsStability(h) && srv.StableAt.IsZero():
			unready = append(unready, i)
		case awaitsStability(h):
			stabilizing = append(stabilizing, i)
		case h.Action == ActionRemove && h.Rule == RuleGrace && !srv.Retired && (!enoughToSpare || srv.voter() || srv.Stale):
			graces = append(graces, h)
		}
		if s.countsFromElection(&s.Servers[i], h) {
			h.Reason += ", counted from this leader's election"
		}
	}
	if len(stabilizing)+len(unready)+len(graces) == 0 {
		return holds
	}

	future, wanted := *s, make([]bool, len(s.Servers))
	p.supposed = append(p.supposed[:0], s.Servers...)
	future.Servers = p.supposed
	future.supposeVotes(proposal, wanted)
	for _, group := range byStableAt(s, stabilizing) {
		p.supposeStable(&future, group, wanted)
	}
	explainLastingHolds(&future, graces) // before the unready get votes, which they may never do
	p.supposeStable(&future, unready, wanted)
	return slices.DeleteFunc(holds, func(h Hold) bool {
		i = s.indexAfter(i, h.ID)
		return awaitsStability(&h) && !wanted[i]
	})
}

func awaitsStability(h *Hold) bool { return h.Action == ActionPromote && h.Rule == RuleNotStable }

// countsFromElection reports whether h waits on a clock that began only when this leader did.
func (s *State) countsFromElection(srv *ServerState, h *Hold) bool {
	var since time.Time
	switch {
	case h.Until.IsZero() || !srv.MemberBeforeElection || s.watchedTooBriefly(srv) && h.Until.Equal(s.watchedEnoughAt(srv)):
		return false
	case awaitsStability(h):
		since = srv.HealthySince
	case h.Action == ActionRemove && h.Rule == RuleGrace:
		since = cmp.Or(srv.StaleSince, srv.SilentSince)
	case h.Action == ActionDemote && h.Rule == RuleGrace:
		since = srv.UnresponsiveSince
	}
	return !since.IsZero() && since.Sub(s.Elected) < s.Config.LastContactThreshold
}

// supposeVotes gives the votes as proposed, in a State that is only supposed, and marks the servers that get one.
func (s *State) supposeVotes(proposal Proposal, wanted []bool) {
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() && srv.ID != s.Leader {
			srv.Suffrage = NonVoter
		}
	}
	i := -1
	for _, id := range proposal.Voters {
		i = s.indexAfter(i, id)
		if i < 0 {
			continue
		}
		wanted[i] = true
		if s.Servers[i].member() {
			s.Servers[i].Suffrage = Voter
		}
	}
}

// byStableAt groups servers in the order in which they become stable, as the first may take the only vote
// there is. Each group costs every pass a proposal, so the last of a few has all that are left.
func byStableAt(s *State, servers []int) (groups [][]int) {
	const most = 4
	at := func(i int) time.Time { return s.Servers[i].StableAt }
	slices.SortFunc(servers, func(a, b int) int { return at(a).Compare(at(b)) })
	for len(servers) > 0 {
		n := slices.IndexFunc(servers, func(i int) bool { return at(i).After(at(servers[0])) })
		if n < 0 || len(groups) == most-1 {
			n = len(servers)
		}
		groups, servers = append(groups, servers[:n]), servers[n:]
	}
	return groups
}

// supposeStable grants what the Promoter would propose if nothing had been wrong with these servers for a long time.
func (p *proposer) supposeStable(future *State, servers []int, wanted []bool) {
	if !slices.ContainsFunc(servers, func(i int) bool { return !wanted[i] }) {
		return
	}
	for _, i := range servers {
		srv := &future.Servers[i]
		srv.Answering, srv.Lagging, srv.Stalled, srv.Backlogged, srv.AwaitsJoinHook, srv.Leaving = true, false, false, false, false, false
		srv.Empty, srv.Replaying = false, false
		srv.HealthySince = future.Time.Add(-max(flapLimit, future.Config.ServerStabilizationTime))
	}
	deriveHealth(future)
	future.supposeVotes(p.propose(future), wanted)
}

// explainLastingHolds takes the end off each grace after which the guard will keep the server, and says so
// instead. Each removal that it allows leaves less room for the next.
func explainLastingHolds(future *State, graces []*Hold) {
	if len(graces) == 0 {
		return
	}
	slices.SortStableFunc(graces, func(a, b *Hold) int {
		if c := a.Until.Compare(b.Until); c != 0 {
			return c
		}
		return pruningOrder(future.find(a.ID), future.find(b.ID))
	})
	r := newVoterRegistry(future)
	r.nextVoter = func() *ServerState { return nil } // all that are to get a vote have it
	for _, h := range graces {
		m := move{action: ActionRemove, server: future.find(h.ID)}
		if rule, reason := r.lastingHold(m); reason != "" {
			h.Reason, h.Until = fmt.Sprintf("%s, and after that %s will keep it: %s", h.Reason, rule, reason), time.Time{}
			continue
		}
		r.forget(m)
	}
}

// lastingHold returns the first rule after the grace that holds m, of those that no time mends.
func (r *voterRegistry) lastingHold(m move) (Rule, string) {
	if reason := r.listDoubt(m); reason != "" {
		return RuleListDoubt, reason
	}
	return RuleMinQuorum, r.minQuorum(m)
}
