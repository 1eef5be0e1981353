package autopilot

import (
	"maps"
	"slices"

	"github.com/hashicorp/raft"
)

// A zoneKey names a zone. A server without a zone is a zone of its own.
type zoneKey struct {
	name   string
	server raft.ServerID
}

func zoneOf(srv *ServerState) zoneKey {
	if srv.Zone == "" {
		return zoneKey{server: srv.ID}
	}
	return zoneKey{name: srv.Zone}
}

// voterTarget returns how many voters the built-in Promoter wants, or 0 if it wants every candidate.
func voterTarget(s *State) int {
	switch c := &s.Config; {
	case c.TargetVoters > 0:
		return c.TargetVoters
	case c.ZoneTag != "":
		return max(countZones(s, (*ServerState).member), c.MinQuorum)
	default:
		return 0
	}
}

// countZones returns the number of zones that should have a vote. A dead zone counts until it is
// pruned, so that its vote is lent out. A zone whose servers are still on their way in keeps a vote
// that exists but earns no new one, which would be lent out only to be handed back.
func countZones(s *State, among func(*ServerState) bool) int {
	established := map[zoneKey]bool{}
	for i := range s.Servers {
		srv := &s.Servers[i]
		if !srv.member() || !among(srv) || !srv.Eligible || s.departing(srv) && (!srv.Stale || !srv.Answering) {
			continue
		}
		if srv.Stale && srv.Zone == "" && !srv.voter() {
			continue // it has no vote to keep, and would be a zone only to a new leader, who never saw its record
		}
		arriving := !srv.voter() && !srv.Stable && !srv.Draining && (srv.Answering || s.watchedTooBriefly(srv))
		doubtful := srv.zoneUnknown() || srv.Stale && s.departing(srv) // the list may be wrong about it
		established[zoneOf(srv)] = established[zoneOf(srv)] || !arriving && !doubtful
	}
	n := 0
	for _, counts := range established {
		if counts {
			n++
		}
	}
	return max(n, min(len(established), countVotes(s).voters))
}

// zoneUnknown reports whether s may have a zone that its record does not show. A stale server's tags may have
// gone with its record. Gossip has none for a member that it has not heard of, and lists it as failed.
func (s *ServerState) zoneUnknown() bool {
	return s.Zone == "" && (s.Stale || s.Status == StatusFailed && len(s.Tags) == 0)
}

// zoneIsOwedVote reports whether another zone has two votes more than srv's, and so holds one of its.
func zoneIsOwedVote(s *State, srv *ServerState) bool {
	if s.Config.ZoneTag == "" {
		return false
	}
	votes, most := map[zoneKey]int{}, 0
	for i := range s.Servers {
		if voter := &s.Servers[i]; voter.voter() {
			votes[zoneOf(voter)]++
			most = max(most, votes[zoneOf(voter)])
		}
	}
	return most-votes[zoneOf(srv)] >= 2
}

// nameZoneRoles refines TypeVoter by what each server is to its zone. Of the voters beyond a zone's
// even share, those that would be the first to give their votes back count as holding lent ones.
func nameZoneRoles(s *State) {
	share, voters := 0, map[string]int{}
	if s.Config.ZoneTag != "" {
		zones := max(1, countZones(s, (*ServerState).member))
		share = (voterTarget(s) + zones - 1) / zones
		if leader := s.find(s.Leader); leader != nil {
			voters[leader.Zone]++
		}
	}
	for i := range s.Servers {
		switch srv := &s.Servers[i]; {
		case !mayVote(srv.NodeType):
		case srv.Zone == "":
			srv.NodeType = TypeVoter
		case !srv.voter():
			srv.NodeType = TypeZoneStandby
		case srv.ID == s.Leader:
			srv.NodeType = TypeZoneVoter
		case voters[srv.Zone] < share:
			srv.NodeType = TypeZoneVoter
			voters[srv.Zone]++
		default:
			srv.NodeType = TypeZoneExtraVoter
		}
	}
}

// listZones returns the named zones, sorted.
func listZones(s *State) []Zone {
	byName := map[string]*Zone{}
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.Zone == "" || !srv.potentialVoter() {
			continue
		}
		z := byName[srv.Zone]
		if z == nil {
			z = &Zone{Name: srv.Zone, Voters: []raft.ServerID{}, FailureTolerance: -1}
			byName[srv.Zone] = z
		}
		z.Servers = append(z.Servers, srv.ID)
		if srv.voter() {
			z.Voters = append(z.Voters, srv.ID)
		}
		if healthyVoterOrStandby(srv) {
			z.FailureTolerance++
		}
	}
	var zones []Zone
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		z := byName[name]
		z.FailureTolerance = max(0, z.FailureTolerance)
		zones = append(zones, *z)
	}
	return zones
}
