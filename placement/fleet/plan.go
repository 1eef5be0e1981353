package fleet

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement"
)

// A plan is the planner's answer, with its question.
type plan struct {
	hosts    []placement.Host
	shards   []placement.Shard
	moves    map[string][]placement.Move // by shard
	unplaced []placement.Unplaced
}

// plan asks the planner about the fleet as it will be once the moves under way are done.
func (l *leadership) plan() (plan, error) {
	p := plan{hosts: l.listed}
	groups := slices.DeleteFunc(slices.Clone(l.groups), (*group).deleting)
	for _, g := range groups {
		s := placement.Shard{ID: g.ID, Tags: g.Tags, Avoid: l.hostsToAvoid(g, l.avoided)}
		for _, r := range g.Roster.Replicas {
			if !r.Leaving {
				s.Replicas = append(s.Replicas, placement.Replica{Host: r.Host, Group: r.Group})
			}
		}
		if g.leaderless() {
			s.Tags = nil // its replicas weigh on their hosts, and stay there
		}
		p.shards = append(p.shards, s)
	}
	if reflect.DeepEqual(p.hosts, l.lastPlan.hosts) && reflect.DeepEqual(p.shards, l.lastPlan.shards) {
		return l.lastPlan, nil
	}
	if err := p.solve(p.shards); err != nil {
		return plan{}, err
	}

	// A host on which others have failed is still better than one on which this shard has.
	shards, again := slices.Clone(p.shards), false
	for i, g := range groups {
		if len(l.avoided) > 0 && len(l.unreplaced(g, p.moves[g.ID])) > 0 {
			shards[i].Avoid, again = l.hostsToAvoid(g, nil), true
		}
	}
	if again {
		if err := p.solve(shards); err != nil {
			return plan{}, err
		}
	}
	l.lastPlan = p
	return p, nil
}

func (p *plan) solve(shards []placement.Shard) error {
	result, err := placement.Plan(p.hosts, shards)
	p.moves, p.unplaced = map[string][]placement.Move{}, result.Unplaced
	for _, m := range result.Moves {
		p.moves[m.Shard] = append(p.moves[m.Shard], m)
	}
	slices.SortFunc(p.unplaced, compareUnplaced)
	return err
}

// withMoves returns the Roster with a shard's moves in it, all at once. Half of a group's moves
// would be a placement that nobody planned.
func (l *leadership) withMoves(roster Roster, moves []placement.Move) Roster {
	roster = roster.clone()
	for _, m := range moves {
		// A replica that is still there serves again, in whichever group, without a new copy.
		i := slices.IndexFunc(roster.Replicas, func(r Replica) bool { return r.Host == m.Host && !r.beingRemoved() })
		switch {
		case m.Action == placement.ActionDelete:
			roster.Replicas[i].Leaving = true
		case i >= 0:
			roster.Replicas[i].Leaving, roster.Replicas[i].Group = false, m.Group
		default:
			roster.Replicas = append(roster.Replicas, Replica{
				ID:   raft.ServerID(fmt.Sprintf("%s-r%d", m.Host, roster.Revision+1)),
				Host: m.Host, Address: l.hosts[m.Host].Address, Group: m.Group, Phase: PhaseQueued,
			})
		}
	}
	roster.Replicas = slices.DeleteFunc(roster.Replicas, func(r Replica) bool { return r.Leaving && r.Phase == PhaseQueued })
	return roster
}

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

// nextRoster returns the Roster with the planned moves in it if they may begin, and with as many queued
// replicas started as there is room for.
func (p *pass) nextRoster(g *group, roster Roster) Roster {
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
		srv := g.server(r.ID)
		return r.member() && !r.Leaving && !deletes[r.Host] && (r.arriving() || !srv.Healthy)
	})
}

// advancePhases returns the Roster of a group that has a leader, with each replica in the phase that the
// group's State has earned it.
func (l *leadership) advancePhases(g *group) Roster {
	next := g.Roster.clone()
	next.Bootstrapped = true
	for i := range next.Replicas {
		r := &next.Replicas[i]
		r.Address, r.Lost = cmp.Or(l.hosts[r.Host].Address, r.Address), l.lost(*r)
		switch srv := g.server(r.ID); {
		case r.Phase == PhaseRemoving && g.removed(*r):
			r.Phase = PhaseDeleting
		case r.beingRemoved():
		case r.Leaving && srv.Suffrage != autopilot.Voter && l.replaced(g, *r, srv):
			r.Phase = PhaseRemoving
		case r.Phase == PhaseJoining && srv.Healthy && (!r.member() || srv.Stable || srv.Suffrage == autopilot.Voter):
			r.Phase = PhaseActive
		}
		// The planner would keep it if its host was the last to match its group's filters.
		r.Leaving = r.Leaving || r.Lost && !r.member()
	}
	next.Replicas = slices.DeleteFunc(next.Replicas, func(r Replica) bool { return r.Phase == PhaseDeleting && r.Lost })
	return next
}

// votesPending reports whether some vote has yet to follow the groups in the Roster.
func (g *group) votesPending() bool {
	voters := 0
	for _, r := range g.Roster.Replicas {
		if srv := g.server(r.ID); srv.Suffrage == autopilot.Voter && !r.member() {
			return true
		} else if r.member() && (srv.Suffrage == autopilot.Voter || !srv.Healthy) {
			voters++
		}
	}
	return voters < min(g.Roster.Voters, g.Roster.members())
}

// replaced reports whether the replicas that stay have taken over from one that leaves. While it
// works, it is kept as a standby for any of them that does not.
func (l *leadership) replaced(g *group, leaving Replica, state autopilot.ServerState) bool {
	if !leaving.member() {
		mayRecover := leaving.Phase == PhaseActive && l.up(leaving.Host) && !l.hosts[leaving.Host].Drain
		return !state.Responsive && !mayRecover || !slices.ContainsFunc(g.Roster.Replicas, func(r Replica) bool { return r.Group == leaving.Group && r.arriving() })
	}
	voters := 0
	for _, r := range g.Roster.Replicas {
		if srv := g.server(r.ID); r.member() && !r.Leaving && srv.Suffrage == autopilot.Voter && (srv.Responsive || !state.Responsive) {
			voters++
		}
	}
	return voters >= g.Roster.Voters
}

// removed reports whether the leader knows that r has left, and a configuration without r is
// committed. A State shows the latest configuration, which the next leader may yet undo. It is
// committed once a majority has all that the leader had then.
func (g *group) removed(r Replica) bool {
	return slices.ContainsFunc([]*autopilot.State{g.state, g.previousState}, func(then *autopilot.State) bool {
		if then == nil || then.Term != g.state.Term {
			return false
		}
		srv, _ := then.Server(r.ID)
		leader, _ := then.Server(then.Leader)
		return srv.Status == autopilot.StatusLeft && srv.Suffrage == autopilot.NonMember &&
			majorityMeets(g.state, func(voter autopilot.ServerState) bool { return voter.LastIndex >= leader.LastIndex })
	})
}
