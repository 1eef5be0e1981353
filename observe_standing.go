package autopilot

import "github.com/autopilot/autopilot/internal/raftops"

// observeStanding is no part of a pass: it works on any server.
func observeStanding(r Raft, monitor StandingMonitor) Standing {
	s := monitor.Standing()
	s.Term = r.CurrentTerm()
	s.LastIndex, s.LastTerm = raftops.LastEntry(r)
	switch _, leader := r.LeaderWithID(); {
	case leader != "":
		s.Unreachable, s.EmptyVoters, s.Reason = nil, nil, ""
	case s.Reason != "":
	case len(raftops.Members(r)) > 0:
		// Raft tries once to send a server its removal, and later refuses it a vote as it would any other.
		s.Reason = "no leader has reached it, and it has won no election; if the others have a leader, it is cut off or was removed while it was away"
	default:
		s.Reason = "it is no member of a cluster yet"
	}
	return s
}
