package autopilot

import (
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/contact"
)

// A reporter is the Monitor's side of the table of contacts.
type reporter struct {
	contacts *contact.Table
	own      *atomic.Pointer[string] // the leader's own Stats.Unprotected
}

func (r reporter) Members() []raft.Server  { return r.contacts.Members() }
func (r reporter) Interval() time.Duration { return r.contacts.Limits().Interval }

func (r reporter) Report(id raft.ServerID, address raft.ServerAddress, reply Stats) {
	if id == "" {
		unprotected := reply.Unprotected
		r.own.Store(&unprotected)
		return
	}
	r.contacts.Report(contact.Endpoint{ID: id, Address: address}, contact.Reply(reply))
}

func contactLimits(c Config) contact.Limits {
	return contact.Limits{Silence: c.LastContactThreshold, Stall: c.stallThreshold(), Trailing: c.MaxTrailingLogs, Interval: c.checkInterval()}
}

// readReplies turns the replies into the facts of each member. It reports whether a majority of the
// voters, without the leader, is known to have no backlog.
func (o *observer) readReplies(lastIndex uint64) (othersKeepUp bool) {
	s, keeping := &o.state, votes{}
	survey := o.contacts.Survey(s.Time, lastIndex, contactLimits(s.Config))
	s.RepliesIdentified, o.deadline = survey.Identified, survey.Deadline
	others := survey.Members // in the order of s.Servers
	for i, w := range o.work {
		srv := &s.Servers[i]
		if srv.voter() {
			keeping.voters++
		}
		switch {
		case !srv.member():
		case srv.ID == s.Leader:
			srv.Answering, srv.OwnAddress = true, o.address
			srv.setFigures(s.Time, s.Term, lastIndex, lastIndex)
		default:
			f := &others[0]
			others = others[1:]
			srv.Answering = f.Verdict != contact.Silent
			srv.Lagging, srv.Loading = srv.Answering && f.Verdict != contact.Responsive, f.Loading
			srv.Stalled, srv.Backlogged = f.Verdict == contact.Stalled, srv.Answering && f.Backlogged
			srv.CannotLoad = srv.Lagging && f.FailedLoads >= 3
			srv.Empty, srv.Replaying = srv.Answering && f.Empty, srv.Answering && f.Replaying
			srv.DiskWorks = srv.Answering && f.DiskWorks && o.self.checksDisks
			srv.OwnAddress, srv.Usurper, srv.Unprotected = f.Address, f.Usurper, f.Unprotected
			srv.setFigures(f.At, f.Term, f.LastIndex, lastIndex)
			if srv.voter() && !srv.Backlogged && (f.BacklogKnown || !srv.Answering) {
				keeping.responsive++
			}
			if f.Interrupted {
				srv.HealthySince = time.Time{}
			}
			if !srv.Answering {
				srv.SilentSince = later(w.silentFrom, f.At)
			}
		}
	}
	return keeping.tolerance() >= 0
}

// refreshFigures brings the clock and the figures of a copy of the State up to date, between passes.
func refreshFigures(s *State, contacts *contact.Table, leaderIndex uint64) {
	s.Time = time.Now()
	for i := range s.Servers {
		switch srv := &s.Servers[i]; {
		case !srv.member():
		case srv.ID == s.Leader:
			srv.setFigures(s.Time, s.Term, leaderIndex, leaderIndex)
		default:
			if h, _ := contacts.Latest(contact.Endpoint{ID: srv.ID, Address: srv.RaftAddress}, s.Time); !h.At.IsZero() {
				srv.setFigures(h.At, h.Term, h.LastIndex, leaderIndex)
			} else {
				srv.setFigures(srv.LastContact, srv.Term, srv.LastIndex, leaderIndex)
			}
		}
	}
}

func (s *ServerState) setFigures(at time.Time, term, index, leaderIndex uint64) {
	s.LastContact, s.Term, s.LastIndex, s.Lag = at, term, index, leaderIndex-min(leaderIndex, index)
}
