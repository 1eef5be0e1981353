package autopilot

import (
	"cmp"
	"time"

	"github.com/hashicorp/raft"
)

// These are the waits that the planner knows nothing of. They are short, but they decide what it sees next.

// stopping is the time between a supposed stop and the leader's noticing it. The leader goes on planning
// with the servers that have stopped, and only a proof shows that something is amiss.
type stopping struct {
	noticed      time.Time       // when it ends; zero once it has
	failing      []raft.ServerID // the Delegate lists them as failed from then on
	proved       time.Time       // when the first proof was committed without them
	missedChange bool            // raft's configuration has changed without them
}

// A forecastAttempt is the step that has been planned without a break since some time.
type forecastAttempt struct {
	action        Action
	id, successor raft.ServerID
	since         time.Time
}

// try does what execute does with a decision. It reports whether the step is made now and, if not, when to
// look again at the latest.
func (f *forecast) try(d decision) (ready bool, until time.Time) {
	s, at := &f.state, &f.attempt
	if at.action != d.step.Action || at.id != d.step.ID || at.successor != d.successor {
		*at = forecastAttempt{d.step.Action, d.step.ID, d.successor, s.Time}
	}
	if at.action == "" || f.down[s.Leader] {
		return false, until
	}
	t := trial{move: move{action: at.action, server: s.find(at.id), successor: s.find(at.successor)}, since: at.since}
	ready, until = t.backlogHeard(s), at.since.Add(s.Config.checkInterval())
	if f.stopping.noticed.IsZero() {
		return ready, until
	}

	up := func(srv *ServerState) bool { return srv.Responsive && !f.down[srv.ID] }
	if t.needsProof() && majorityOf(s, up) {
		f.stopping.proved = cmp.Or(f.stopping.proved, s.Time)
	}
	for id := range f.down { // as in configReplicated
		if srv := s.find(id); srv != nil && srv.voter() && srv.Responsive && f.stopping.missedChange && t.needsReplies(s) {
			ready = ready && !s.Time.Before(until)
		}
	}
	return ready && t.backedBy(s, up), until
}

// watchStopping gives the servers that have stopped the facts that the leader has found by now.
func (f *forecast) watchStopping() {
	switch s, w := &f.state, &f.stopping; {
	case !s.Time.Before(w.noticed):
		f.notice()
	case !w.proved.IsZero() && s.Time.Sub(w.proved) >= s.Config.checkInterval():
		for i := range s.Servers {
			srv := &s.Servers[i]
			srv.Unproven = srv.Unproven || srv.Answering && f.down[srv.ID]
		}
	}
}

// notice has the leader and the Delegate find the stopped servers silent.
func (f *forecast) notice() {
	if f.stopping.noticed.IsZero() {
		return
	}
	for i := range f.state.Servers {
		if srv := &f.state.Servers[i]; f.down[srv.ID] && srv.Answering {
			srv.fallSilent()
			srv.SilentSince = f.Start
		}
	}
	for _, id := range f.stopping.failing {
		if srv := f.state.find(id); srv != nil {
			srv.Status = StatusFailed
		}
	}
	f.stopping = stopping{}
}
