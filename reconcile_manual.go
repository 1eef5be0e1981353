package autopilot

import (
	"fmt"

	"github.com/hashicorp/raft"
)

// planByHand puts a requested step before the guard. With no step and no error, there is nothing to do.
func planByHand(s *State, proposal Proposal, w wish) (decision, error) {
	p, action, id := newPlanner(s, proposal), w.action, w.id
	m := move{action: action, server: s.find(id), byHand: true, parting: w.parting}
	switch {
	case action == ActionAdd:
		return p.addByHand(id)
	case action == ActionTransfer && id == "":
		// For a leader that is about to stop, any backlog is better than an election.
		may := func(srv *ServerState) bool {
			return p.stays(srv) && (p.noWorseThanLeader(srv) || w.parting && srv.Responsive && srv.wanted())
		}
		m.server = p.nextLeader(may)
		if m.server == nil {
			return decision{}, Hold{Action: action, ID: s.Leader, Rule: RuleLeader, Reason: "no healthy voter that stays can take over"}
		}
	case m.server == nil || !m.server.member():
		return decision{}, fmt.Errorf("%s %q: %w", action, id, ErrUnknownServer)
	case action == ActionTransfer && id == s.Leader:
		return decision{}, nil
	case action == ActionTransfer:
		if h, unfit := p.unfitToLead(id, p.noWorseThanLeader); unfit {
			return decision{}, m.hold(RuleLeader, h.Reason)
		}
	case s.Problem != "":
		return decision{}, m.hold(RuleDelegate, s.Problem)
	case action == ActionReserve:
		return p.reserve(m, w.holder)
	}
	return p.takeOrRefuse(m, askedByHand)
}

// reserve allows one holder at a time. With two, the first to finish would release the server under the other.
func (p *planner) reserve(m move, holder string) (decision, error) {
	s, id := p.state, m.server.ID
	if r, taken := s.reservation(id); taken && (holder == "" || holder != r.Holder) {
		return decision{}, s.reservedHold(m.action, id)
	}
	safe, reason := s.SafeToStop(id)
	if !safe {
		return decision{}, m.hold(RuleLiveQuorum, reason)
	}
	return p.takeOrRefuse(m, reason)
}

// noWorseThanLeader reports whether srv is fit to lead, or would be if the whole cluster were not busy.
func (p *planner) noWorseThanLeader(srv *ServerState) bool {
	return srv.fitToLead() || srv.Healthy && srv.BackloggedSince.IsZero() && p.state.find(p.state.Leader).Backlogged
}

const askedByHand = "it was asked for by hand"

// addByHand plans the next step toward having a server in raft's configuration at its listed address.
func (p *planner) addByHand(id raft.ServerID) (decision, error) {
	s := p.state
	srv, old := s.find(id), s.predecessor(id)
	switch {
	case s.Problem != "":
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleDelegate, Reason: s.Problem}
	case srv != nil && srv.Retired && !srv.member():
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleRetired, Reason: "it is retired; undo that first"}
	case srv == nil || !srv.wanted():
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleDelegate, Reason: "it is not listed as alive or unknown; list it first"}
	case srv.ListConflict:
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleListConflict, Reason: listedTwice}
	case srv.Address == srv.RaftAddress:
		return decision{}, nil
	case old != nil && !s.watchedTooBriefly(old): // nobody has asked for this removal, so silence must be proven
		return p.takeOrRefuse(move{action: ActionRemove, server: old, byHand: true}, whySuperseded(old))
	case srv.member():
		return p.takeOrRefuse(move{action: ActionReaddress, server: srv, address: srv.Address, byHand: true}, askedByHand)
	default:
		return p.takeOrRefuse(move{action: ActionAdd, server: srv, address: srv.Address, byHand: true}, askedByHand)
	}
}

// takeOrRefuse makes m the step, or returns the Hold on it.
func (p *planner) takeOrRefuse(m move, reason string) (decision, error) {
	if h, held := p.firstHold(m); held {
		return decision{}, h
	}
	p.take(m, reason)
	return p.decision, nil
}
