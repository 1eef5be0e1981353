package autopilot

import "github.com/autopilot/autopilot/internal/call"

// readProgress sets the facts that rest on what this leader remembers.
func (o *observer) readProgress() {
	s := &o.state
	s.Revision = o.memory.revision.Load()
	for i, p := range o.progress {
		srv := &s.Servers[i]
		srv.AwaitsRequest = o.joinsOnRequest && !srv.member() && !o.requests.has(ActionAdd, srv.ID)
		srv.AwaitsJoinHook = o.joinHook && !srv.voter() && p.join.Phase() != call.Succeeded
		srv.Demoted, srv.Leaving, srv.HadVote = p.demoted, p.removal.leaving(), p.removal.hadVote
		if srv.member() {
			srv.Stale, srv.Flaps = o.list != nil && !p.listed && !p.removal.explainsAbsence(srv), p.flaps
		}
		if text := versionText(&s.Config, srv); text != p.checkedVersion {
			p.checkedVersion, srv.Warning = text, versionWarning(text)
		}
	}
}

// countFlaps holds it against a trusted server that it has lost its health, and forgives in time.
func (o *observer) countFlaps() {
	s := &o.state
	for i, p := range o.progress {
		srv := &s.Servers[i]
		lost := p.wasHealthy && !srv.Healthy
		p.wasHealthy = srv.Healthy
		switch {
		case lost && p.trusted && !s.watchedTooBriefly(srv) && countVotes(s).voters >= s.Config.MinQuorum:
			p.flapRecord = p.flapped()
		case p.flaps > 0 && srv.Healthy && s.Time.Sub(srv.HealthySince) >= flapLimit:
			p.flaps = 0
		default:
			continue
		}
		o.memory.setFlapRecord(srv.ID, p.flapRecord)
	}
}

// reviewProgress drops the work that events have overtaken, and lists the steps that wait for the rest.
func (o *observer) reviewProgress() {
	s := &o.state
	s.Blocked = nil // a new slice, as the last one has been published
	if b := o.memory.transferBackoff(); b.Waiting(s.Time) {
		s.Blocked = []Hold{{Action: ActionTransfer, Rule: RuleRetry, Reason: "the last transfer failed: " + b.Cause, Until: b.Until}}
	}
	for i, p := range o.progress {
		if p.idle() {
			continue
		}
		srv := &s.Servers[i]
		if !srv.Failed && !o.requests.has(ActionRemove, srv.ID) {
			if !p.removal.unlist.Busy() {
				p.removal.handle(unlistOutdated)
			}
			if srv.wanted() {
				p.removal.handle(wantedAgain)
				srv.Leaving, srv.HadVote = p.removal.leaving(), p.removal.hadVote
			}
		}
		if p.join.Busy() && !worthJoining(s, srv, o.requests) {
			p.join.Drop() // it would keep the removal waiting
		}
		if h, held := p.blocked(srv, s.Time); held {
			s.Blocked = append(s.Blocked, h)
		}
	}
}

// worthJoining reports whether srv is wanted, and not about to be removed.
func worthJoining(s *State, srv *ServerState, requests *requestQueue) bool {
	overdue := srv.Failed && !s.watchedTooBriefly(srv) && s.Time.Sub(srv.SilentSince) >= s.Config.DeadServerThreshold
	return srv.wanted() && !srv.Superseded && !overdue && !requests.has(ActionRemove, srv.ID)
}
