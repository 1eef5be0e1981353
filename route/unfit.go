package route

import (
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
)

// Unfit reports whether clients should keep away from a server for the sake of its disk or its FSM,
// and why: it is stalled, or unhealthy with a backlog. A Feed goes by it, and so may a readiness probe.
//
// Trouble that the cluster shares makes no server unfit, as clients would fare no better elsewhere.
func Unfit(s autopilot.State, id raft.ServerID) (unfit bool, reason string) {
	if srv, _ := s.Server(id); ailing(&srv) && !shared(&s, &srv) {
		return true, srv.Reason
	}
	return false, ""
}

// ailing needs no clock, so it changes only with the State's Revision.
func ailing(srv *autopilot.ServerState) bool {
	return srv.Stalled || !srv.Healthy && !srv.BackloggedSince.IsZero()
}

// shared reports whether the others are no better off than an ailing server.
func shared(s *autopilot.State, srv *autopilot.ServerState) bool {
	voters, storing, serving := 0, 0, false
	for i := range s.Servers {
		if other := &s.Servers[i]; other.Suffrage == autopilot.Voter {
			if voters++; !other.Stalled {
				storing++
			}
			serving = serving || other.Healthy && !other.Draining
		}
	}
	switch leader, _ := s.Server(s.Leader); {
	case !serving, srv.Stalled && storing < quorum.Majority(voters):
		return true
	case srv.Backlogged && srv.BackloggedSince.IsZero():
		return true // most have a backlog, and an FSM's full queue stalls raft's loop
	case srv.DiskHung: // followers are sent nothing meanwhile, so their disks show only in its checks
		return slices.ContainsFunc(s.Holds, func(h autopilot.Hold) bool {
			return h.Action == autopilot.ActionResign && h.Rule == autopilot.RuleLiveQuorum
		})
	default: // where every write takes longer than StallThreshold, servers stall by turns, the leader first
		justRecovered := leader.Healthy && !leader.Stable && !healthySinceElection(s, &leader)
		return srv.Stalled && srv.ID != s.Leader && (leader.Stalled || justRecovered)
	}
}

// resigning reports whether the leader has gone silent. It then hears nobody, through no fault of theirs.
func resigning(s *autopilot.State) bool {
	leader, _ := s.Server(s.Leader)
	return leader.DiskHung && s.Time.Sub(leader.WatchedSince) < s.Config.LastContactThreshold
}
