package route

import (
	"cmp"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
)

// The tags that a Feed gives. It also tags an instance with its zone, unless the zone has one of these names.
const (
	TagLeader      = "leader"
	TagVoter       = "voter" // the leader too
	TagNonVoter    = "non-voter"
	TagReadReplica = "read-replica"
)

// instanceOf returns a server as an instance at its raft address.
func instanceOf(service string, s *autopilot.State, srv autopilot.ServerState) Instance {
	in := Instance{Service: service, Node: string(srv.ID), Address: string(srv.Address), Tags: tagsOf(s, srv)}
	if host, port, err := net.SplitHostPort(in.Address); err == nil {
		if number, err := strconv.Atoi(port); err == nil {
			in.Address, in.Port = host, number
		}
	}
	status, reason := statusOf(s, srv)
	in.Checks = []Check{{Name: "autopilot", Status: status, Reason: reason}}
	return in
}

// sinceElection reports whether a clock is as old as a new leader's can be. Were that not enough, each
// election would take every read replica out of service for a whole stabilization time.
func sinceElection(s *autopilot.State, since time.Time) bool {
	return since.Sub(s.Elected) <= s.Config.LastContactThreshold
}

func statusOf(s *autopilot.State, srv autopilot.ServerState) (status Status, reason string) {
	switch unfit := unfit(s, &srv); {
	case srv.Draining && srv.ID != s.Leader: // until it has handed over, writes have nowhere else to go
		return Maintenance, "it is draining"
	case unfit && srv.ID != s.Leader:
		return Critical, srv.Reason
	case !unfit && stalledOrBacklogged(&srv) && !srv.Stale && srv.Status <= autopilot.StatusAlive: // or only passing would leave nobody
		return Passing, ""
	case srv.Healthy && (srv.Suffrage == autopilot.Voter || srv.Stable || sinceElection(s, srv.HealthySince) || stallsByTurns(s)):
		return Passing, ""
	case srv.Healthy:
		return Warning, "it is not stable yet"
	case srv.Answering:
		return Warning, srv.Reason
	default:
		return Critical, srv.Reason
	}
}

func tagsOf(s *autopilot.State, srv autopilot.ServerState) (tags []string) {
	if srv.ID == s.Leader {
		tags = append(tags, TagLeader)
	}
	switch srv.Suffrage {
	case autopilot.Voter:
		tags = append(tags, TagVoter)
	case autopilot.NonVoter:
		tags = append(tags, TagNonVoter)
	}
	if srv.ReadReplica {
		tags = append(tags, TagReadReplica)
	}
	if !slices.Contains([]string{"", TagLeader, TagVoter, TagNonVoter, TagReadReplica}, strings.ToLower(srv.Zone)) {
		tags = append(tags, srv.Zone)
	}
	return tags
}

// fillFromEarlier fills in the records that the leader lacks from an earlier State. A new leader whose
// Delegate is slow knows its members only from raft: not their tags, and so not where they serve
// clients, nor which of them are draining.
func fillFromEarlier(s, earlier autopilot.State) autopilot.State {
	s.Servers = slices.Clone(s.Servers)
	for i := range s.Servers {
		srv := &s.Servers[i]
		bare := srv.Status == autopilot.StatusUnknown && len(srv.Tags) == 0
		was, known := earlier.Server(srv.ID)
		keepStallOrBacklog(&s, srv, &was)
		if known && bare && (s.Problem != "" || srv.Stale) {
			srv.Tags, srv.ReadReplica, srv.Zone = was.Tags, srv.ReadReplica || was.ReadReplica, cmp.Or(srv.Zone, was.Zone)
			srv.Draining = srv.Draining || was.Draining && s.Problem != ""
		}
	}
	return s
}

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
	return stalledOrBacklogged(srv) && !clusterShares(s, srv)
}

// stalledOrBacklogged needs no clock, so it changes only with the State's Revision.
func stalledOrBacklogged(srv *autopilot.ServerState) bool {
	return srv.Answering && (srv.Stalled || !srv.Healthy && !srv.BackloggedSince.IsZero())
}

// clusterShares reports whether the others are no better off than a server that is stalled or backlogged.
func clusterShares(s *autopilot.State, srv *autopilot.ServerState) bool {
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
	switch {
	case !serving, srv.Stalled && storing < quorum.Majority(voters):
		return true
	case srv.Backlogged && srv.BackloggedSince.IsZero():
		return true // most have a backlog, and an FSM's full queue stalls raft's loop
	case srv.DiskHung: // followers are sent nothing meanwhile, so their disks show only in its checks
		return slices.ContainsFunc(s.Holds, func(h autopilot.Hold) bool {
			return h.Action == autopilot.ActionResign && h.Rule == autopilot.RuleLiveQuorum
		})
	default:
		return srv.Stalled && srv.ID != s.Leader && stallsByTurns(s)
	}
}

// stallsByTurns reports whether the leader is stalled or has just been. Where every write takes longer than
// StallThreshold, servers stall and recover by turns, the leader first.
func stallsByTurns(s *autopilot.State) bool {
	leader, _ := s.Server(s.Leader)
	return leader.Stalled || leader.Healthy && !leader.Stable && !sinceElection(s, leader.HealthySince)
}

// resigning reports whether the leader has gone silent. It then hears nobody, through no fault of theirs.
func resigning(s *autopilot.State) bool {
	leader, _ := s.Server(s.Leader)
	return (leader.Stalled || leader.SlowDisk) && s.Time.Sub(leader.WatchedSince) < s.Config.LastContactThreshold
}

// keepStallOrBacklog carries a stall or a backlog over an election. A new leader needs StallThreshold to find
// either, and would meanwhile send clients back to the very server that has given way to it.
func keepStallOrBacklog(s *autopilot.State, srv, was *autopilot.ServerState) {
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
