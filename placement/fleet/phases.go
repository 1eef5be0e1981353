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
		h, listed := l.hosts[r.Host]
		r.Address, r.Lost = cmp.Or(h.Address, r.Address), !listed && (r.Lost || !l.recentlyDown(r.Host))
		switch srv, _ := g.state.Server(r.ID); {
		case r.Phase == PhaseRemoving && g.removed(*r):
			r.Phase = PhaseDeleting
		case r.retired():
		case r.Leaving && srv.Suffrage != autopilot.Voter && g.replaced(*r, srv):
			r.Phase = PhaseRemoving
		case r.Phase == PhaseJoining && srv.Healthy && (!r.member() || srv.Stable || srv.Suffrage == autopilot.Voter):
			r.Phase = PhaseActive
		}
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
func (g *group) replaced(leaving Replica, its autopilot.ServerState) bool {
	if !leaving.member() {
		return !its.Responsive || !slices.ContainsFunc(g.Roster.Replicas, func(r Replica) bool { return r.Group == leaving.Group && r.arriving() })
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
