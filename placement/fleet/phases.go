package fleet

import (
	"cmp"
	"slices"

	"github.com/autopilot/autopilot"
)

// advance returns the Roster of a group that has a leader, with each replica in the phase that the
// group's State has earned it.
func (l *leadership) advance(g *group) Roster {
	next := g.Roster.clone()
	next.Bootstrapped = true
	for i := range next.Replicas {
		r := &next.Replicas[i]
		r.Address, r.Lost = cmp.Or(l.hosts[r.Host].Address, r.Address), l.lost(*r)
		switch srv, _ := g.state.Server(r.ID); {
		case r.Phase == PhaseRemoving && g.removed(*r):
			r.Phase = PhaseDeleting
		case r.retired():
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
		if srv, _ := g.state.Server(r.ID); srv.Suffrage == autopilot.Voter && !r.member() {
			return true
		} else if r.member() && (srv.Suffrage == autopilot.Voter || !srv.Healthy) {
			voters++
		}
	}
	return voters < min(g.Roster.Voters, g.Roster.members())
}

// replaced reports whether the replicas that stay have taken over from one that leaves. While it
// works, it is kept as a standby for any of them that does not.
func (l *leadership) replaced(g *group, leaving Replica, its autopilot.ServerState) bool {
	if !leaving.member() {
		mayRecover := leaving.Phase == PhaseActive && l.up(leaving.Host) && !l.hosts[leaving.Host].Drain
		return !its.Responsive && !mayRecover || !slices.ContainsFunc(g.Roster.Replicas, func(r Replica) bool { return r.Group == leaving.Group && r.arriving() })
	}
	voters := 0
	for _, r := range g.Roster.Replicas {
		if srv, _ := g.state.Server(r.ID); r.member() && !r.Leaving && srv.Suffrage == autopilot.Voter && (srv.Responsive || !its.Responsive) {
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
			majorityIs(g.state, func(voter autopilot.ServerState) bool { return voter.LastIndex >= leader.LastIndex })
	})
}
