package autopilot

import (
	"cmp"

	"github.com/hashicorp/raft"
)

// moveLeadership transfers leadership if the leader must go, or the proposal names another.
func (p *planner) moveLeadership(named raft.ServerID) {
	reason, waiting := p.leaderMustGo()
	var target *ServerState
	if named != "" && named != p.state.Leader {
		if h, unfit := p.unfitToLead(named, (*ServerState).fitToLead); unfit {
			p.note(h)
		} else {
			target = p.state.find(named)
		}
	}
	if target != nil && reason == "" {
		reason = p.whyPreferred(target)
	}
	if reason == "" {
		return
	}
	if target == nil {
		// A backlog that most voters have is no reason to keep a leader that must go.
		target = p.nextLeader(func(srv *ServerState) bool { return p.stays(srv) && srv.Healthy && srv.BackloggedSince.IsZero() })
	}
	if m := (move{action: ActionTransfer, server: target}); target != nil && p.passes(m) {
		p.take(m, reason)
		return
	}
	p.holds = append(p.holds, waiting...)
}

func (p *planner) whyPreferred(srv *ServerState) string {
	if srv.LeaderPriority > p.state.find(p.state.Leader).LeaderPriority {
		return "it has a higher LeaderPriority than the leader"
	}
	return "the Promoter prefers it as leader"
}

// leaderMustGo says why the leader should hand over, if it should, with the steps that wait for
// that. It must go if it is draining or reserved, or if nothing but its leadership holds its removal or demotion.
func (p *planner) leaderMustGo() (reason string, waiting []Hold) {
	i := p.state.index(p.state.Leader)
	leader := &p.state.Servers[i]
	consider := func(action Action, why string) {
		switch h, held := p.firstHold(move{action: action, server: leader}); {
		case held && h.Rule == RuleLeader:
			reason, waiting = why, append(waiting, h)
		case held:
			p.note(h)
		}
	}
	if !p.proposed[i] {
		consider(ActionDemote, "the leader is to lose its vote: "+p.whyDemoted(leader))
	}
	if pruneClass(leader) > 0 || leader.Retired {
		consider(ActionRemove, "the leader is to be removed")
	}
	if leader.sidelined() {
		reason = "the leader is " + whySidelined(leader)
		if len(waiting) == 0 {
			waiting = []Hold{{Action: ActionTransfer, ID: leader.ID, Rule: RuleLeader,
				Reason: "it is " + whySidelined(leader) + ", and no healthy voter that stays can take over yet"}}
		}
	}
	return reason, waiting
}

func whySidelined(srv *ServerState) string {
	switch {
	case srv.Retired:
		return "retired"
	case srv.Draining:
		return "draining"
	default:
		return "reserved"
	}
}

// stays reports whether srv is to keep its vote, and to keep running.
func (p *planner) stays(srv *ServerState) bool {
	return p.proposed[p.state.index(srv.ID)] && !srv.sidelined()
}

// nextLeader returns the best placed of the voters that may take over from the leader, or nil. It is
// the one most likely to serve at once, and then the one least likely to have to hand over again.
func (p *planner) nextLeader(may func(*ServerState) bool) (best *ServerState) {
	lasting := func(srv *ServerState) rank {
		return prefer(srv.Healthy, !srv.Backlogged, !srv.Unproven, p.stays(srv), !p.upgrade.outgoing(srv.ID), srv.Stable)
	}
	for i := range p.state.Servers {
		srv := &p.state.Servers[i]
		if srv.ID == p.state.Leader || !srv.voter() || srv.ListConflict || !may(srv) {
			continue
		}
		if best == nil || cmp.Or(cmp.Compare(lasting(srv), lasting(best)), cmp.Compare(best.LeaderPriority, srv.LeaderPriority)) < 0 {
			best = srv
		}
	}
	return best
}

// unfitToLead checks a server that somebody else has named as the next leader. A transfer to a
// non-voter causes an election, one to a dead or lagging server blocks writes for seconds, and one to a
// server with a backlog blocks them for as long as that lasts.
func (p *planner) unfitToLead(id raft.ServerID, fit func(*ServerState) bool) (Hold, bool) {
	h := Hold{Action: ActionTransfer, ID: id, Rule: RuleBadProposal}
	switch i := p.state.index(id); {
	case i < 0:
		h.Reason = "it is named as leader, but is neither listed nor a member"
	case !p.state.Servers[i].voter():
		h.Reason = "it is named as leader, but has no vote"
	case !p.state.Servers[i].Healthy:
		h.Rule, h.Reason = RuleNotStable, p.state.Servers[i].Reason
	case !fit(&p.state.Servers[i]):
		h.Rule, h.Reason = RuleNotStable, "its FSM has a backlog, so it would serve no writes yet"
	case p.state.Servers[i].Draining:
		h.Reason = "it is named as leader, but is " + whySidelined(&p.state.Servers[i])
	case p.state.Servers[i].Reserved:
		h = p.state.reservedHold(ActionTransfer, id)
	case !p.proposed[i]:
		h.Reason = "it is named as leader, but the Promoter does not want it to vote"
	default:
		return Hold{}, false
	}
	return h, true
}
