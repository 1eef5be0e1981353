package autopilot

import "context"

// A Hook does the application's own work when a server joins or leaves. It runs on the leader.
//
// It must be idempotent: it is called until it succeeds, and again by each new leader. It may take
// as long as it needs, and must stop when ctx ends, as another leader may be at work by then. While
// it fails or runs it holds that server alone. Within one term and one Run, no two hooks for
// a server overlap.
type Hook func(ctx context.Context, server Server, others []Server) error

// WithJoinHook has h called before a server is added, with the healthy members to copy from. If
// none is healthy, as when the whole list has been replaced, it is given the responsive voters.
//
// A non-voter is not stable until h has succeeded for it under this leader and since any leave
// hook, so h is also called for non-voters that are members already.
func WithJoinHook(h Hook) Option { return func(a *Autopilot) { a.joinHook = h } }

// WithLeaveHook has h called after a server has lost its vote and before it leaves raft's
// configuration, with the members that stay or, if the list has none, the responsive voters. Go
// by its ID: its address may be another's by now.
func WithLeaveHook(h Hook) Option { return func(a *Autopilot) { a.leaveHook = h } }

// startJoinHook calls the join hook for srv.
func (l *leadership) startJoinHook(s *State, srv *ServerState, t *track) {
	sources := others(s, srv, func(o *ServerState) bool { return o.Healthy && !o.unjoined })
	record := srv.clone()
	l.start(&t.join, "the join hook", RuleHook, nil, func(ctx context.Context) error { return l.joinHook(ctx, record, sources) })
}

// startLeaveHook calls the leave hook for srv, which then needs the join hook before it votes again.
func (l *leadership) startLeaveHook(s *State, srv *ServerState, t *track, req *request) {
	staying := others(s, srv, func(o *ServerState) bool { return o.member() && !o.Stale && !o.Failed })
	record := srv.clone()
	t.join, srv.leaving = errand{}, true
	l.start(&t.leave, "the leave hook", RuleHook, req, func(ctx context.Context) error { return l.leaveHook(ctx, record, staying) })
}

// rejoin calls the join hook for the non-voters that this leader did not add itself, or that have
// been listed again after their leave hook.
func (l *leadership) rejoin(s *State) {
	if l.joinHook == nil || s.Config.Paused || s.Problem != "" || !l.published.shown {
		return
	}
	for i, t := range l.view.tracks {
		srv := &s.Servers[i]
		if srv.unjoined && srv.member() && !srv.leaving && !srv.conflict && !t.join.running && !s.Time.Before(t.join.until) && l.worthJoining(s, srv) {
			l.startJoinHook(s, srv, t)
		}
	}
}

// worthJoining reports whether srv is wanted, and not about to be removed.
func (l *leadership) worthJoining(s *State, srv *ServerState) bool {
	overdue := srv.Failed && !s.unproven(srv) && s.Time.Sub(srv.SilentSince) >= s.Config.DeadServerThreshold
	return srv.welcome() && !srv.Superseded && !overdue && !l.requested(ActionRemove, srv.ID)
}

// others returns the records of the other servers that are fit for a hook to rely on. If the list
// has disowned them all, the responsive voters will do.
func others(s *State, srv *ServerState, fit func(*ServerState) bool) []Server {
	var best, voters []Server
	for i := range s.Servers {
		switch o := &s.Servers[i]; {
		case o == srv || o.leaving:
		case fit(o):
			best = append(best, o.clone())
		case o.voter() && o.Responsive:
			voters = append(voters, o.clone())
		}
	}
	if len(best) == 0 {
		return voters
	}
	return best
}
