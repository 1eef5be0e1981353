package autopilot

import (
	"cmp"
	"fmt"
	"slices"
	"time"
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
			p.addHold(h)
			continue
		}
		// A server that may be on its way to a vote is explained even before the Promoter asks for it.
		switch h, unfit := p.unfitToVote(m); {
		case unfit && (p.proposed[i] || h.Rule == RuleNotStable && srv.member() && srv.wanted() && !srv.Failed):
			p.addHold(h)
		case !unfit && p.proposed[i]:
			due = append(due, srv)
		}
	}
	if len(due) == 1 && outgoing == nil && p.needsPair() {
		p.addHold(move{action: ActionPromote, server: due[0]}.hold(RulePair, fmt.Sprintf("%d voters would survive no more failures than %d, "+
			"and %d are wanted, so it gets its vote together with the next stable server; add one", p.voters+1, p.voters, voterTarget(p.state))))
		return true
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

// needsPair reports whether one promotion would leave an even number of voters on the way to an odd target.
// That number needs a larger majority, so it only adds a server whose failure can stop the cluster.
func (p *planner) needsPair() bool {
	if p.voters%2 == 0 || p.voters < p.state.Config.MinQuorum {
		return false
	}
	for i := range p.state.Servers {
		if p.state.Servers[i].voter() && !p.proposed[i] {
			return false // a demotion follows
		}
	}
	target := voterTarget(p.state)
	return target%2 == 1 && p.voters < target
}

// dropDeadVoter demotes a silent or stalled voter of an even number. The odd number that remains survives
// whatever the even one could, and one failure more while that voter is away. It comes after pruning, whose
// order a demotion would change.
func (p *planner) dropDeadVoter() {
	if p.voters%2 == 1 || p.voters <= p.state.Config.MinQuorum || p.tolerance() < 0 {
		return
	}
	for voter := range p.state.voters {
		dead := (!voter.Answering || voter.Stalled) && voter.ID != p.state.Leader && !p.state.watchedTooBriefly(voter)
		if m := (move{action: ActionDemote, server: voter}); dead && p.undecided() && p.passes(m) {
			p.take(m, fmt.Sprintf("%s, and the other %d voters can take one more failure without its vote", voter.Reason, p.voters-1))
		}
	}
}

func (p *planner) whyPromoted(srv *ServerState) string {
	switch {
	case srv.VoteNeeded:
		return "it is healthy again and gets its vote back without waiting to be stable, as the cluster needs it"
	case p.upgrade.moving() && slices.Contains(p.upgrade.New, srv.ID):
		return "it is stable, and the votes are moving to its version"
	case srv.Zone != "":
		return fmt.Sprintf("it is stable and is chosen to vote in the zone %s", srv.Zone)
	default:
		return "it is stable and is chosen to vote"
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
		return m.hold(RuleListConflict, listedTwice(srv)), true
	case !srv.Healthy:
		return m.hold(RuleNotStable, srv.Reason), true
	case srv.AwaitsJoinHook || srv.Leaving:
		return m.hold(RuleNotStable, "the join hook has not succeeded for it yet"), true
	case srv.Replaying:
		return m.hold(RuleNotStable, "its FSM is still replaying its log"), true
	case !srv.readyToVote():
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
		p.addHold(onSuccessor(h, m))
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
		return fmt.Sprintf("others are chosen to vote, so it stands by in the zone %s", srv.Zone)
	default:
		return "others are chosen to vote, so it stands by"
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
	for srv := range p.state.voters {
		if srv.Responsive {
			weight[zoneOf(srv)] += 2
		}
	}
	slices.SortStableFunc(servers, func(a, b *ServerState) int { return direction * (weight[zoneOf(a)] - weight[zoneOf(b)]) })
}

// keepVotes sets aside the part of a proposal that would move a vote too soon: the demotion of a voter
// that keeps its vote for now, and the promotion of the server that was to replace it.
func (p *planner) keepVotes() {
	if p.responsive == p.voters {
		return
	}
	var outgoing, incoming []*ServerState
	for i := range p.state.Servers {
		switch srv := &p.state.Servers[i]; {
		case srv.voter() && !p.proposed[i]:
			outgoing = append(outgoing, srv)
		case !srv.voter() && p.proposed[i]:
			incoming = append(incoming, srv)
		}
	}
	replacement := func(suits func(*ServerState) bool) (srv *ServerState) {
		if i := slices.IndexFunc(incoming, suits); i >= 0 {
			srv = incoming[i]
			incoming = slices.Delete(incoming, i, i+1)
		}
		return srv
	}

	// Those that may go at once are the first to be given a replacement, and each zone sees to its own.
	keeps := func(srv *ServerState) rank { return prefer(!srv.Responsive, !srv.catchingUp()) }
	slices.SortStableFunc(outgoing, func(a, b *ServerState) int { return int(keeps(a) - keeps(b)) })
	moves := make([]move, len(outgoing))
	for i, voter := range outgoing {
		moves[i] = move{action: ActionDemote, server: voter, successor: replacement(func(srv *ServerState) bool { return srv.Zone == voter.Zone })}
	}
	for _, m := range moves {
		if m.successor == nil {
			m.successor = replacement(func(*ServerState) bool { return true })
		}
		if until, reason := p.state.voteKept(m); p.state.Time.Before(until) {
			p.keepVote(m, until, reason)
		}
	}
}

func (p *planner) keepVote(m move, until time.Time, reason string) {
	h := m.hold(RuleGrace, reason)
	h.Until = until
	p.addHold(h)
	p.proposed[p.state.index(m.server.ID)] = true
	if m.successor != nil {
		p.addHold(onSuccessor(h, m))
		p.proposed[p.state.index(m.successor.ID)] = false
	}
}
