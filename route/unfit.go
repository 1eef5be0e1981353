package route

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
)

// Unfit reports whether clients should keep away from a server for the sake of its disk or its FSM,
// and why: it is stalled, or unhealthy with a backlog. It is meant for a readiness probe.
//
// Trouble that the cluster shares makes no server unfit, as clients would fare no better elsewhere.
// Nor is any while the Feed is outdated.
func (f *Feed) Unfit(id raft.ServerID) (bool, string) {
	r := f.latest.Load()
	if srv, _ := r.state.Server(id); time.Until(r.expires) >= 0 && unfit(&r.state, &srv) {
		return true, srv.Reason
	}
	return false, ""
}

func unfit(s *autopilot.State, srv *autopilot.ServerState) bool {
	return ailing(srv) && !shared(s, srv)
}

// ailing needs no clock, so it changes only with the State's Revision.
func ailing(srv *autopilot.ServerState) bool {
	return srv.Answering && (srv.Stalled || !srv.Healthy && !srv.BackloggedSince.IsZero())
}

// shared reports whether the others are no better off than an ailing server.
func shared(s *autopilot.State, srv *autopilot.ServerState) bool {
	voters, storing, serving := 0, 0, false
	for i := range s.Servers {
		if other := &s.Servers[i]; other.Suffrage == autopilot.Voter {
			voters++
			if !other.Stalled {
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
		justRecovered := leader.Healthy && !leader.Stable && !sinceElection(s, leader.HealthySince)
		return srv.Stalled && srv.ID != s.Leader && (leader.Stalled || justRecovered)
	}
}

// resigning reports whether the leader has gone silent. It then hears nobody, through no fault of theirs.
func resigning(s *autopilot.State) bool {
	leader, _ := s.Server(s.Leader)
	return leader.DiskHung && s.Time.Sub(leader.WatchedSince) < s.Config.LastContactThreshold
}

// recallTrouble carries a stall or a backlog over an election. A new leader needs StallThreshold to find
// either, and would meanwhile send clients back to the very server that has given way to it.
func recallTrouble(s *autopilot.State, srv, was *autopilot.ServerState) {
	if was.Stalled && !srv.Stalled && !srv.Responsive && srv.Suffrage != autopilot.NonMember {
		srv.Stalled = true
		if srv.Answering {
			srv.Reason = "it was stalled, and has yet to catch up"
		}
	}
	if srv.Healthy && srv.ID != s.Leader && !srv.BackloggedSince.IsZero() && sinceElection(s, srv.BackloggedSince) {
		srv.Healthy, srv.Reason = false, "its FSM has had a backlog since before this leader was elected"
	}
}
