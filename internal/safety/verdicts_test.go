package safety_test

import (
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

const (
	// toNotice is how long the leader may take to find a server stalled, or long backlogged.
	toNotice = autopilot.DefaultStallThreshold + 2*time.Second
	// toNoticeBatches is toNotice for an FSM under a leader with a slow disk.
	toNoticeBatches = 45 * time.Second
	// toResume is how long raft may send a server no snapshot after a fault, as it backs off.
	toResume = 13 * time.Second
)

// watchVerdicts holds what the leader says of each server against the faults that are in force.
func (s *simulation) watchVerdicts() {
	leader, then := s.leader(), time.Now().Add(-toNotice)
	if leader == nil || s.failed.Load() {
		return
	}
	state, err := leader.Autopilot.State()
	if err != nil || state.Elected.After(then) {
		return
	}
	history := s.truth.history()
	lasting, recent := history.throughout(then), history.since(then.Add(-toResume))
	wrote := s.truth.lastBefore(leader.ID, then.Add(threshold)).index > s.truth.lastBefore(leader.ID, then).index
	s.truth.noteConfigurations(s.c.Nodes()) // the members may have changed since the last look
	// A backlog counts only for as long as most voters are known to have none, which a new one is not at once.
	busy := len(s.truth.configurationsSince(leader.ID, then)) > 1 ||
		!most(membersOf(leader), func(v raft.Server) bool { return !recent.harm(v.ID, badFSM) })
	for _, srv := range state.Servers {
		n := s.c.Node(srv.ID)
		reached := !recent.part(leader.ID, srv.ID) && !recent.harm(srv.ID, down|slowLink) && !recent.harm(leader.ID, slowLink) && srv.WatchedSince.Before(then)
		asked := wrote || n == leader && s.client.began.Before(then) && !recent.harm(n.ID, badFSM)
		switch {
		case !reached:
		case srv.Responsive && asked && lasting.harm(srv.ID, hungDisk|fullDisk):
			s.fail("%s is said to be responsive, and its disk has stored nothing for %s", srv.ID, toNotice)
		// A heartbeat of a new term waits for the disk.
		case srv.Healthy && !busy && !recent.harm(srv.ID, badDisk) && lasting.harm(srv.ID, stuckFSM) && lasted(s.truth.queuedSince(n), toNotice):
			if recent.harm(leader.ID, slowDisk) && !lasted(s.truth.queuedSince(n), toNoticeBatches) {
				s.explain(loss{lateVerdict, largeBatches}, "%s is said to be healthy", srv.ID)
			} else {
				s.fail("%s is said to be healthy, and its FSM has applied nothing for %s", srv.ID, toNotice)
			}
		case (srv.Backlogged || srv.Stalled) && !recent.harm(srv.ID, anyHarm):
			s.fail("%s is said to be stalled or backlogged, and nothing is wrong with it", srv.ID)
		}
	}
}
