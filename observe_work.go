package autopilot

import "github.com/autopilot/autopilot/internal/call"

// readWork sets the facts that rest on what this leader remembers.
func (o *observer) readWork() {
	s := &o.state
	s.Revision = o.memory.revision.Load()
	for i, w := range o.work {
		srv := &s.Servers[i]
		srv.AwaitsRequest = o.joinsOnRequest && !srv.member() && !o.requests.has(ActionAdd, srv.ID)
		srv.AwaitsJoinHook = o.joinHook && !srv.voter() && w.join.Phase() != call.Succeeded
		srv.Demoted, srv.Leaving, srv.HadVote = w.demoted, w.removal.leaving(), w.removal.hadVote
		if srv.member() {
			srv.Stale, srv.Flaps = o.list != nil && !w.listed && !w.removal.causedUnlisting(srv), w.flaps
		}
		if text := versionText(&s.Config, srv); text != w.checkedVersion {
			w.checkedVersion, srv.Warning = text, versionWarning(text)
		}
	}
}

// countFlaps holds it against a trusted server that it has lost its health, and forgives in time.
func (o *observer) countFlaps() {
	s := &o.state
	for i, w := range o.work {
		srv := &s.Servers[i]
		lost := w.wasHealthy && !srv.Healthy
		w.wasHealthy = srv.Healthy
		switch {
		case lost && w.trusted && !s.watchedTooBriefly(srv) && countVotes(s).voters >= s.Config.MinQuorum:
			w.flapRecord = w.flapped()
		case w.flaps > 0 && srv.Healthy && s.Time.Sub(srv.HealthySince) >= flapLimit:
			w.flaps = 0
		default:
			continue
		}
		o.memory.setFlapRecord(srv.ID, w.flapRecord)
	}
}

// reviewWork drops the work that events have overtaken, and lists the steps that wait for the rest.
func (o *observer) reviewWork() {
	s := &o.state
	s.Blocked = nil // a new slice, as the last one has been published
	if b := o.memory.transferBackoff(); b.Waiting(s.Time) {
		s.Blocked = []Hold{{Action: ActionTransfer, Rule: RuleRetry, Reason: "the last transfer failed: " + b.Cause, Until: b.Until}}
	}
	for i, w := range o.work {
		if w.idle() {
			continue
		}
		srv := &s.Servers[i]
		if !srv.Failed && !srv.Retired && !o.requests.has(ActionRemove, srv.ID) {
			if !w.removal.unlist.Busy() {
				w.removal.handle(unlistOutdated)
			}
			if srv.wanted() {
				w.removal.handle(wantedAgain)
				srv.Leaving, srv.HadVote = w.removal.leaving(), w.removal.hadVote
			}
		}
		if w.join.Busy() && !worthJoining(s, srv, o.requests) {
			w.join.Drop() // it would keep the removal waiting
		}
		if h, held := w.blocked(srv, s.Time); held {
			s.Blocked = append(s.Blocked, h)
		}
	}
	if !o.ailing {
		return
	}
	if h, barred := o.barredFromGivingWay(); barred {
		s.Blocked = sortedHolds(append(s.Blocked, h))
	}
}

// worthJoining reports whether srv is wanted, and not about to be removed.
func worthJoining(s *State, srv *ServerState, requests *requestQueue) bool {
	threshold, _ := s.Config.deadThreshold(srv)
	overdue := srv.Failed && !s.watchedTooBriefly(srv) && s.Time.Sub(srv.SilentSince) >= threshold
	return srv.wanted() && !srv.Retired && !srv.Superseded && !overdue && !requests.has(ActionRemove, srv.ID)
}
