package fleet

import (
	"slices"

	"github.com/autopilot/autopilot/placement"
)

// firstRoster returns the first Roster of a new shard, if it can begin now. It waits for all its
// members, so that no write is ever kept on fewer hosts than was asked for.
func (p *pass) firstRoster(g *group) Roster {
	next := p.withMoves(g.Roster, p.plan.moves[g.ID])
	next.Voters = g.voters
	if g.tagErr != nil {
		return g.Roster // it is among the unplaced
	}
	if founders := len(next.founders()); founders < next.Voters {
		p.hold(g, RuleBootstrap, "only %d of its %d members can be placed; add hosts, or change its tags", founders, next.Voters)
		return g.Roster
	}
	if g.backsOff(setRoster, p.now) {
		return g.Roster
	}
	if !p.budget.startFounders(next) {
		p.markWaiting(g)
		return g.Roster
	}
	return next
}

// move returns the Roster with the planned moves in it if they may begin, and with as many queued
// replicas started as there is room for.
func (p *pass) move(g *group, roster Roster) Roster {
	if g.backsOff(setRoster, p.now) {
		return roster
	}
	next := roster
	if moves := p.withoutRecentlyDown(p.plan.moves[g.ID]); g.tagErr == nil && p.mayBegin(g, roster, moves) {
		next = p.withMoves(roster, moves)
		next.Voters = g.voters
	}
	if p.budget.startQueued(g, next) || !slices.ContainsFunc(next.Replicas, func(r Replica) bool { return r.Phase == PhaseQueued }) {
		return next
	}
	// A plan whose new replicas have to wait is better made again when its turn comes. But one that
	// finds its new members among the non-voters must not wait for copies of those.
	p.markWaiting(g)
	regroups := slices.ContainsFunc(p.plan.moves[g.ID], func(m placement.Move) bool { return m.Group == placement.GroupMember }) &&
		!slices.ContainsFunc(next.Replicas, func(r Replica) bool { return r.Phase == PhaseQueued && r.member() })
	if len(next.Replicas) > len(roster.Replicas) && !regroups {
		return roster
	}
	return next
}

// withoutRecentlyDown leaves out the moves that would replace a non-voter whose host may yet come
// back. They must not hold up the others: in a large fleet some host is always rebooting.
func (p *pass) withoutRecentlyDown(moves []placement.Move) []placement.Move {
	waits := map[string]bool{} // by group
	for _, m := range moves {
		waits[m.Group] = waits[m.Group] || p.recentlyDown(m.Host)
	}
	return slices.DeleteFunc(slices.Clone(moves), func(m placement.Move) bool {
		return m.Group != placement.GroupMember && waits[m.Group] && (m.Group != placement.GroupCover || p.recentlyDown(m.Host))
	})
}

// mayBegin holds a shard's moves while a member's host may yet come back. Moves that repair nothing
// also wait for every host, and for the members that stay to be active and healthy. They do not
// wait for a replica that is leaving, as that may be waiting for them.
func (p *pass) mayBegin(g *group, roster Roster, moves []placement.Move) bool {
	if slices.ContainsFunc(roster.Replicas, func(r Replica) bool { return r.member() && !r.Leaving && p.recentlyDown(r.Host) }) {
		return false
	}
	deletes, repairs := map[string]bool{}, p.withMoves(roster, moves).members() > roster.members()
	for _, m := range moves {
		if m.Action == placement.ActionDelete {
			deletes[m.Host] = true
			repairs = repairs || !p.up(m.Host) || p.hosts[m.Host].Drain || slices.Contains(p.hostsToAvoid(g, p.avoided), m.Host)
		}
	}
	if repairs || len(deletes) == 0 {
		return true
	}
	for host := range p.downSince {
		if p.recentlyDown(host) {
			p.hold(g, RuleHostDown, "a host is down; moves for balance wait until it is back or given up")
			return false
		}
	}
	return !slices.ContainsFunc(roster.Replicas, func(r Replica) bool {
		srv, _ := g.state.Server(r.ID)
		return r.member() && !r.Leaving && !deletes[r.Host] && (r.arriving() || !srv.Healthy)
	})
}
