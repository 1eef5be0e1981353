package autopilot

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// foresee returns a decision's Holds as they are to be shown. The planner notes every wait, whether or not a
// step will follow it, and whoever reads a countdown expects the step. It decides nothing.
func (p *proposer) foresee(s *State, proposal Proposal, holds []Hold) []Hold {
	if len(holds) == 0 {
		return holds
	}
	var stabilizing, unready []int // positions in s.Servers, of non-voters with a StableAt and without
	var graces []*Hold
	// With potential voters to spare for every Hold, the guard keeps no non-voter that has failed.
	roomy := newVoterRegistry(s).potential-len(holds) >= s.Config.MinQuorum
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
		case h.Action == ActionRemove && h.Rule == RuleGrace && !srv.Retired && (!roomy || srv.voter() || srv.Stale):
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
	future.grant(proposal, wanted)
	for _, group := range byStableAt(s, stabilizing) {
		p.supposeStable(&future, group, wanted)
	}
	foreseeRefusals(&future, graces) // before the unready get votes, which they may never do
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

// grant gives the votes as proposed, in a State that is only supposed, and marks the servers that get one.
func (s *State) grant(proposal Proposal, wanted []bool) {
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
	future.grant(p.propose(future), wanted)
}

// foreseeRefusals takes the end off each grace after which the guard will keep the server, and says so
// instead. Each removal that it allows leaves less room for the next.
func foreseeRefusals(future *State, graces []*Hold) {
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
