package autopilot

import (
	"context"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
)

// A sample is one round of statistics.
type sample struct {
	at      time.Time
	replies map[raft.ServerID]reply
	trails  bool // no follower's figures show what raft had committed before they were asked for
	slow    bool // it took roundLimit or longer
	empty   bool // it has no figures, not even the leader's
}

type reply struct {
	ServerStats
	inTouch  bool          // with the leader, within LastContactThreshold; figures that are all zero do not show that
	caughtUp bool          // in the leader's term, and within MaxTrailingLogs
	gone     bool          // by the application's word, whatever the figures say
	pace     time.Duration // between the last two contacts that the samples have shown; 0 if not known
}

// overdue reports whether a contact has been missed. LastContactThreshold may allow for many.
func (r reply) overdue() bool { return r.pace > 0 && r.LastContact > r.pace+time.Second }

// hears reports whether s, which may be nil, has a server in touch and not overdue.
func (s *sample) hears(id raft.ServerID) bool {
	return s != nil && s.replies[id].inTouch && !s.replies[id].overdue()
}

func (s *sample) contactSince(id raft.ServerID, t time.Time) bool {
	return s.replies[id].inTouch && !s.at.Add(-s.replies[id].LastContact).Before(t)
}

// fromCache reports whether s is older than an entry that was written at t, and had committed before s
// was asked for. That was a contact with a majority. One of whom s has no figures may have been in it.
func (a *Autopilot) fromCache(s *sample, t time.Time, voters []raft.ServerID, leader raft.ServerID) bool {
	return !majority(voters, leader, func(id raft.ServerID) bool {
		if r := s.replies[id]; r.ServerStats != (ServerStats{}) {
			return r.LastContact >= 0 && !s.at.Add(-r.LastContact).Before(t)
		}
		return !a.unreachable(id)
	})
}

// paceAfter returns the pace of a server whose last contact is so old at a time after s.
func (s *sample) paceAfter(id raft.ServerID, at time.Time, age time.Duration) time.Duration {
	if s == nil || !s.replies[id].inTouch {
		return 0
	}
	last, between := s.replies[id], at.Sub(s.at)
	if age >= between { // it is the same contact
		return last.pace
	}
	return last.LastContact + between - age
}

// takeSample gives FetchServerStats a limit, which it may ignore.
func (a *Autopilot) takeSample(ctx context.Context, config *Config, c *census, limit time.Duration) *sample {
	if a.monitor != nil {
		if s, err := a.core.State(); err == nil {
			return sampleOf(&s)
		}
	}
	// The leader's figures are read first, so that writes during the fetch count against nobody.
	leader, leads := a.leader(c), a.raft.State() == raft.Leader
	standard := &ServerStats{LastTerm: a.raft.CurrentTerm(), LastIndex: a.raft.LastIndex()}
	committed, last := a.gauges.CommitIndex(), a.surveyor.sample.Load()

	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	began := time.Now()
	fetched := a.app.FetchServerStats(ctx, c.toAsk())

	s := &sample{at: time.Now(), replies: map[raft.ServerID]reply{}, trails: leads, empty: len(fetched) == 0}
	s.slow = s.at.Sub(began) >= roundLimit
	if leads {
		s.replies[leader] = reply{ServerStats: *standard, inTouch: true, caughtUp: standard.hasEntry()}
	} else {
		standard = fetched[leader]
	}
	for id, stats := range fetched {
		if stats == nil || leads && id == leader {
			continue
		}
		s.trails = s.trails && stats.LastIndex < committed
		s.replies[id] = reply{
			ServerStats: *stats, pace: last.paceAfter(id, s.at, stats.LastContact),
			inTouch: *stats != ServerStats{} && stats.LastContact >= 0 && stats.LastContact <= config.LastContactThreshold,
			caughtUp: standard.hasEntry() && stats.LastTerm == standard.LastTerm &&
				standard.LastIndex-min(standard.LastIndex, stats.LastIndex) <= config.MaxTrailingLogs,
		}
	}
	for _, m := range c.members {
		r := s.replies[m.ID]
		// A step would wait for the figures of one that has left and stopped, until they are too old.
		stopped := c.listed[m.ID] && c.records[m.ID].NodeStatus == NodeLeft && (r.overdue() || leads && a.unreachable(m.ID))
		if (stopped || c.gone(m)) && (!leads || m.ID != leader) {
			r.inTouch, r.gone = false, true
			s.replies[m.ID] = r
		}
	}
	return s
}

// hasEntry reports whether s, which may be nil, names a log entry, as the figures of any leader do.
func (s *ServerStats) hasEntry() bool { return s != nil && s.LastTerm > 0 && s.LastIndex > 0 }

// toAsk returns the servers for FetchServerStats. A member that has left is among them, as its vote counts.
func (c *census) toAsk() map[raft.ServerID]*Server {
	servers := make(map[raft.ServerID]*Server, len(c.supplied))
	for id := range c.supplied {
		if c.records[id].NodeStatus != NodeLeft || indexOf(c.members, id) >= 0 {
			servers[id] = c.record(id)
		}
	}
	return servers
}

// gone reports whether a member's statistics must not count. Those of a failed server may be its
// last, from a cache. Where another has taken a departed server's address, they may be that one's.
func (c *census) gone(m raft.Server) bool {
	if c.failed[m.ID] || c.records[m.ID].NodeStatus != NodeLeft {
		return c.failed[m.ID]
	}
	for id := range c.listed {
		if c.records[id].NodeStatus == NodeAlive && c.records[id].Address == m.Address {
			return true
		}
	}
	return false
}

// sampleOf returns what the core has heard from its monitor.
func sampleOf(state *core.State) *sample {
	s := &sample{at: state.Time, replies: map[raft.ServerID]reply{}}
	for i := range state.Servers {
		srv := &state.Servers[i]
		stats := ServerStats{LastContact: -1, LastTerm: srv.Term, LastIndex: srv.LastIndex}
		if !srv.LastContact.IsZero() {
			stats.LastContact = max(0, state.Time.Sub(srv.LastContact))
		}
		s.replies[srv.ID] = reply{ServerStats: stats, inTouch: srv.Answering, caughtUp: !srv.Lagging}
	}
	return s
}
