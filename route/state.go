package route

import (
	"cmp"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/autopilot/autopilot"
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
	case !unfit && ailing(&srv) && !srv.Stale && srv.Status <= autopilot.StatusAlive: // or only passing would leave nobody
		return Passing, ""
	case srv.Healthy && (srv.Suffrage == autopilot.Voter || srv.Stable || sinceElection(s, srv.HealthySince)):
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

// recall fills in the records that the leader lacks from an earlier State. A new leader whose
// Delegate is slow knows its members only from raft: not their tags, and so not where they serve
// clients, nor which of them are draining.
func recall(s, earlier autopilot.State) autopilot.State {
	s.Servers = slices.Clone(s.Servers)
	for i := range s.Servers {
		srv := &s.Servers[i]
		bare := srv.Status == autopilot.StatusUnknown && len(srv.Tags) == 0
		was, known := earlier.Server(srv.ID)
		recallTrouble(&s, srv, &was)
		if known && bare && (s.Problem != "" || srv.Stale) {
			srv.Tags, srv.ReadReplica, srv.Zone = was.Tags, srv.ReadReplica || was.ReadReplica, cmp.Or(srv.Zone, was.Zone)
			srv.Draining = srv.Draining || was.Draining && s.Problem != ""
		}
	}
	return s
}
