package autopilot

import (
	"cmp"
	"fmt"
	"slices"
)

// moveVotes goes toward the proposal one vote at a time, in the order that keeps the number of
// voters closest to odd: an even number needs a larger majority and tolerates no more failures.
func (p *planner) moveVotes() {
	if p.voters%2 == 0 {
		p.demote(nil)
		p.promote(nil)
		return
	}
	outgoing := p.swapCandidate()
	if !p.promote(outgoing) {
		outgoing = nil
	}
	p.demote(outgoing)
}

// promote reports whether any promotion is due. If outgoing is not nil, each is a swap for it.
func (p *planner) promote(outgoing *ServerState) bool {
	var due []*ServerState
	for i := range p.state.Servers {
		srv := &p.state.Servers[i]
		if srv.voter() {
			continue
		}
		m := move{action: ActionPromote, server: srv}
		if h, held := p.blocked(m); held && h.Rule == RuleHook {
			p.note(h)
			continue
		}
		// A server that may be on its way to a vote is explained even before the Promoter asks for it.
		switch h, unfit := p.unfitToVote(m); {
		case unfit && (p.proposed[i] || h.Rule == RuleNotStable && srv.member() && srv.wanted() && !srv.Failed):
			p.note(h)
		case !unfit && p.proposed[i]:
			due = append(due, srv)
		}
	}
	p.sortByZone(due, 1)
	for _, srv := range due {
		if m := (move{action: ActionPromote, server: srv}); outgoing != nil {
			p.swap(outgoing, m)
		} else if p.passes(m) && p.undecided() {
			p.take(m, p.whyPromoted(srv))
		}
	}
	return len(due) > 0
}

func (p *planner) whyPromoted(srv *ServerState) string {
	switch {
	case p.upgrade.moving() && slices.Contains(p.upgrade.New, srv.ID):
		return "it is stable, and the votes are moving to its version"
	case srv.Zone != "":
		return fmt.Sprintf("it is stable and the Promoter wants it to vote in the zone %s", srv.Zone)
	default:
		return "it is stable and the Promoter wants it to vote"
	}
}

func (p *planner) unfitToVote(m move) (Hold, bool) {
	switch srv := m.server; {
	case !srv.Eligible:
		return m.hold(RuleBadProposal, "the Promoter wants it to vote, but does not accept its node type"), true
	case srv.Draining:
		return m.hold(RuleBadProposal, "the Promoter wants it to vote, but it is draining"), true
	case srv.Reserved:
		return p.state.reservedHold(m.action, srv.ID), true
	case srv.ListConflict:
		return m.hold(RuleListConflict, listedTwice), true
	case !srv.Healthy:
		return m.hold(RuleNotStable, srv.Reason), true
	case srv.AwaitsJoinHook || srv.Leaving:
		return m.hold(RuleNotStable, "the join hook has not succeeded for it yet"), true
	case srv.Replaying:
		return m.hold(RuleNotStable, "its FSM is still replaying its log"), true
	case !srv.Stable:
		h := m.hold(RuleNotStable, "it has been healthy for less than ServerStabilizationTime")
		if srv.Flaps > 0 {
			h.Reason = "it has been healthy for less than its stabilization time, which is longer because it has flapped"
		}
		h.Until = srv.StableAt
		return h, true
	}
	return Hold{}, false
}

// swapCandidate returns the unresponsive voter that is first to give up its vote, or nil.
func (p *planner) swapCandidate() (first *ServerState) {
	if p.responsive == p.voters {
		return nil
	}
	var best rank
	for i := range p.state.Servers {
		srv := &p.state.Servers[i]
		r := prefer(!p.state.watchedTooBriefly(srv), !p.proposed[i], srv.ID == p.state.LastLeader, !srv.Answering)
		if srv.voter() && !srv.Responsive && (first == nil || r < best) {
			first, best = srv, r
		}
	}
	return first
}

// swap demotes an unresponsive voter to make a promotion. Promoting first would raise the majority
// of three voters to three, and the cluster would stop if the newcomer died at that moment.
func (p *planner) swap(outgoing *ServerState, promotion move) {
	if !p.passes(promotion) {
		return
	}
	m := move{action: ActionDemote, server: outgoing, successor: promotion.server}
	if h, held := p.firstHold(m); held {
		p.note(onSuccessor(h, m))
		return
	}
	if p.undecided() {
		p.take(m, fmt.Sprintf("%s, and %s is ready to replace it", outgoing.Reason, m.successor.ID))
	}
}

// onSuccessor turns the Hold on the first half of a swap into that on the second.
func onSuccessor(h Hold, swap move) Hold {
	h.Action, h.ID = ActionPromote, swap.successor.ID
	h.Reason = fmt.Sprintf("it waits for the vote of %s: %s", swap.server.ID, h.Reason)
	return h
}

// demote demotes the voters that the proposal does not want, the unresponsive first. The leader is
// left to moveLeadership, and skip to its swap.
func (p *planner) demote(skip *ServerState) {
	var due []*ServerState
	for i := range p.state.Servers {
		if srv := &p.state.Servers[i]; srv.voter() && !p.proposed[i] && srv != skip && srv.ID != p.state.Leader {
			due = append(due, srv)
		}
	}
	p.sortByZone(due, -1)
	slices.SortStableFunc(due, unresponsiveFirst)
	for _, srv := range due {
		if m := (move{action: ActionDemote, server: srv}); p.passes(m) && p.undecided() {
			p.take(m, p.whyDemoted(srv))
		}
	}
}

func unresponsiveFirst(a, b *ServerState) int {
	return cmp.Compare(prefer(!a.Responsive), prefer(!b.Responsive))
}

func (p *planner) whyDemoted(srv *ServerState) string {
	switch {
	case srv.Retired:
		return "it is retired"
	case !srv.Eligible:
		return fmt.Sprintf("its node type, %s, may not vote", srv.NodeType)
	case !srv.Healthy:
		return srv.Reason
	case srv.Draining:
		return "it is draining"
	case p.upgrade.outgoing(srv.ID):
		return "the votes are moving to a newer version"
	case srv.Zone != "":
		return fmt.Sprintf("the Promoter wants it to stand by in the zone %s", srv.Zone)
	default:
		return "the Promoter wants it to stand by"
	}
}

// sortByZone orders the servers that are to gain (1) or lose (-1) a vote so that votes stay spread
// at every step on the way: the zone with the fewest gains first, and the one with the most loses
// first. The leader's zone gains last, as the leader's own vote is the last to go.
func (p *planner) sortByZone(servers []*ServerState, direction int) {
	if len(servers) < 2 || p.state.Config.ZoneTag == "" {
		return
	}
	weight := map[zoneKey]int{zoneOf(p.state.find(p.state.Leader)): 1}
	for i := range p.state.Servers {
		if srv := &p.state.Servers[i]; srv.voter() && srv.Responsive {
			weight[zoneOf(srv)] += 2
		}
	}
	slices.SortStableFunc(servers, func(a, b *ServerState) int { return direction * (weight[zoneOf(a)] - weight[zoneOf(b)]) })
}
