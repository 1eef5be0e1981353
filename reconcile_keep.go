package autopilot

import (
	"slices"
	"time"
)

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
			p.setAside(m, until, reason)
		}
	}
}

func (p *planner) setAside(m move, until time.Time, reason string) {
	h := m.hold(RuleGrace, reason)
	h.Until = until
	p.note(h)
	p.proposed[p.state.index(m.server.ID)] = true
	if m.successor != nil {
		p.note(onSuccessor(h, m))
		p.proposed[p.state.index(m.successor.ID)] = false
	}
}
