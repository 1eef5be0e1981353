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

// promote reports whether any promotion is due. If outgoing is not nil, each takes its vote.
func (p *planner) promote(outgoing *ServerState) bool {
	var due []*ServerState
	for i := range p.state.Servers {
		srv := &p.state.Servers[i]
		if srv.voter() {
			continue
		}
		if b := srv.block; b != nil && b.Rule == RuleHook && b.Action == ActionPromote {
			p.note(*b)
			continue
		}
		// A server that may be on its way to a vote is explained even before the Promoter asks for it.
		switch h, unfit := unfitToVote(move{action: ActionPromote, server: srv}); {
		case unfit && (p.wanted[i] || h.Rule == RuleNotStable && srv.member() && srv.welcome() && !srv.Failed):
			p.note(h)
		case !unfit && p.wanted[i]:
			due = append(due, srv)
		}
	}
	p.sortByZone(due, 1)
	for _, srv := range due {
		if m := (move{action: ActionPromote, server: srv}); outgoing != nil {
			p.swap(outgoing, m)
		} else if p.passes(m) && p.undecided() {
			p.take(m, p.whyWanted(srv))
		}
	}
	return len(due) > 0
}

func (p *planner) whyWanted(srv *ServerState) string {
	switch {
	case p.upgrade.moving() && slices.Contains(p.upgrade.New, srv.ID):
		return "it is stable, and the votes are moving to its version"
	case srv.Zone != "":
		return fmt.Sprintf("it is stable and the Promoter wants it to vote in the zone %s", srv.Zone)
	default:
		return "it is stable and the Promoter wants it to vote"
	}
}

func unfitToVote(m move) (Hold, bool) {
	switch srv := m.server; {
	case !srv.Eligible:
		return m.hold(RuleBadProposal, "the Promoter wants it to vote, but does not accept its node type"), true
	case srv.Draining:
		return m.hold(RuleBadProposal, "the Promoter wants it to vote, but it is draining"), true
	case srv.conflict:
		return m.hold(RuleListConflict, listedTwice), true
	case !srv.Healthy:
		return m.hold(RuleNotStable, srv.Reason), true
	case srv.unjoined || srv.leaving:
		return m.hold(RuleNotStable, "the join hook has not succeeded for it yet"), true
	case !srv.Stable:
		h := m.hold(RuleNotStable, "it has been healthy for less than ServerStabilizationTime")
		if srv.flaps > 0 {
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
		r := prefer(!p.state.unproven(srv), !p.wanted[i], srv.ID == p.state.lastLeader, !srv.Answering)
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
	m := move{action: ActionDemote, server: outgoing, heir: promotion.server}
	if h, held := p.obstacle(m); held {
		h.Action, h.ID = ActionPromote, promotion.server.ID
		h.Reason = fmt.Sprintf("it waits for the vote of %s: %s", outgoing.ID, h.Reason)
		p.note(h)
		return
	}
	if p.undecided() {
		p.take(m, fmt.Sprintf("%s, and %s is ready to take its vote", outgoing.Reason, m.heir.ID))
	}
}

// demote takes the votes that the proposal does not want, the unresponsive first. The leader's is
// left to moveLeadership, and that of skip to its swap.
func (p *planner) demote(skip *ServerState) {
	var due []*ServerState
	for i := range p.state.Servers {
		if srv := &p.state.Servers[i]; srv.voter() && !p.wanted[i] && srv != skip && srv.ID != p.state.Leader {
			due = append(due, srv)
		}
	}
	p.sortByZone(due, -1)
	slices.SortStableFunc(due, unresponsiveFirst)
	for _, srv := range due {
		if m := (move{action: ActionDemote, server: srv}); p.passes(m) && p.undecided() {
			p.take(m, p.whyUnwanted(srv))
		}
	}
}

func unresponsiveFirst(a, b *ServerState) int {
	return cmp.Compare(prefer(!a.Responsive), prefer(!b.Responsive))
}

func (p *planner) whyUnwanted(srv *ServerState) string {
	switch {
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
