package autopilot

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/quorum"
)

// listRisks returns at most one Risk of each kind. A reason changes only with the facts that it names,
// and never with a clock.
func listRisks(s *State) []Risk {
	v, risks := countVotes(s), []Risk{}
	add := func(kind RiskKind, reason string) {
		if reason != "" {
			risks = append(risks, Risk{kind, reason})
		}
	}
	if v.voters < s.Config.MinQuorum {
		add(RiskBelowMinQuorum, fmt.Sprintf("the cluster has %s (%s), and MinQuorum is %d; add a server, or lower MinQuorum",
			plural(v.voters, "voter"), quorum.Some(s.With(Voter)), s.Config.MinQuorum))
	}
	add(RiskNoTolerance, whyNoTolerance(s, v))
	add(RiskZoneHoldsQuorum, whyZoneHoldsQuorum(s, v))
	add(RiskZoneDown, whyZoneDown(s))
	add(RiskTagUnused, whyTagUnused(s))
	add(RiskUnprotected, whyUnprotected(s))
	add(RiskStranger, whyStranger(s))
	return risks
}

func whyStranger(s *State) string {
	var names []string
	for _, stranger := range s.Strangers {
		names = append(names, fmt.Sprintf("%s, of the cluster %s", stranger.Address, stranger.Identity))
	}
	if len(names) == 0 {
		return ""
	}
	return "servers of another cluster are there: " + strings.Join(names, "; ") + ". They are ignored, but a client that finds them may read and write other data; stop them, or empty their folders"
}

func votersWhere(s *State, met func(*ServerState) bool) (ids []raft.ServerID) {
	for voter := range s.voters {
		if met(voter) {
			ids = append(ids, voter.ID)
		}
	}
	return ids
}

func whyNoTolerance(s *State, v votes) string {
	if v.tolerance() > 0 {
		return ""
	}
	reason := fmt.Sprintf("the responsive voters, %d of %d, are a bare majority, so the loss of any one stops the cluster", v.responsive, v.voters)
	if v.tolerance() < 0 {
		reason = fmt.Sprintf("the responsive voters, %d of %d, are no majority", v.responsive, v.voters)
	}
	if missing := votersWhere(s, func(srv *ServerState) bool { return !srv.Responsive }); len(missing) > 0 {
		return reason + "; not responsive: " + quorum.Some(missing)
	}
	return reason + "; the voters: " + quorum.Some(s.With(Voter))
}

// whyZoneHoldsQuorum fears the worst of a tag that is missing or is spelt in two ways. A slip must not hide the risk.
func whyZoneHoldsQuorum(s *State, v votes) string {
	if v.tolerance() < 0 || s.Config.ZoneTag == "" {
		return ""
	}
	voters, spellings := map[string][]raft.ServerID{}, map[string][]string{}
	for voter := range s.voters {
		if zone := strings.ToLower(strings.TrimSpace(voter.Zone)); voter.Responsive {
			voters[zone], spellings[zone] = append(voters[zone], voter.ID), append(spellings[zone], voter.Zone)
		}
	}
	var certain, possible []string
	doubts := ""
	for _, zone := range slices.Sorted(maps.Keys(voters)) {
		names := slices.Compact(slices.Sorted(slices.Values(spellings[zone])))
		text := fmt.Sprintf("%s (%s)", names[0], quorum.Some(voters[zone]))
		switch {
		case zone == "":
			continue
		case len(voters[zone]) > v.tolerance():
			certain = append(certain, text)
		case len(voters[zone])+len(voters[""]) > v.tolerance():
			possible = append(possible, text)
		default:
			continue
		}
		if len(names) > 1 {
			doubts += fmt.Sprintf("; the tags %q are taken for one zone here, but for several when votes are given, so spell them alike", names)
		}
	}
	const loss = "losing the zone %s %s leave no majority of the %s"
	switch {
	case len(certain) > 0:
		return fmt.Sprintf(loss, strings.Join(certain, " or "), "would", plural(v.voters, "voter")) + doubts
	case len(possible) > 0:
		return fmt.Sprintf(loss, strings.Join(possible, " or "), "may", plural(v.voters, "voter")) +
			fmt.Sprintf(", as the tag %q is missing on %s, which may be in it", s.Config.ZoneTag, quorum.Some(voters[""])) + doubts
	default:
		return ""
	}
}

func responsiveVotersByZone(s *State) map[string]int {
	zones := map[string]int{}
	for voter := range s.voters {
		if voter.Responsive {
			zones[voter.Zone]++
		}
	}
	return zones
}

// zonesHoldingQuorum returns the named zones that have more responsive voters than can be lost, sorted.
func zonesHoldingQuorum(responsive map[string]int, v votes) (zones []string) {
	for _, zone := range slices.Sorted(maps.Keys(responsive)) {
		if zone != "" && responsive[zone] > v.tolerance() {
			zones = append(zones, zone)
		}
	}
	return zones
}

// whyZoneDown leaves out the servers that have been let go, and those that are yet to be added.
func whyZoneDown(s *State) string {
	up, servers := map[string]bool{}, map[string][]raft.ServerID{}
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.Zone != "" && srv.Eligible && !srv.Retired && (srv.Stale || srv.Status != StatusLeft) && (srv.member() || srv.Failed) {
			up[srv.Zone] = up[srv.Zone] || srv.Answering && !srv.Stalled || s.watchedTooBriefly(srv)
			servers[srv.Zone] = append(servers[srv.Zone], srv.ID)
		}
	}
	var down []string
	for _, zone := range slices.Sorted(maps.Keys(up)) {
		if !up[zone] {
			down = append(down, fmt.Sprintf("%s (%s)", zone, quorum.Some(servers[zone])))
		}
	}
	if len(down) == 0 {
		return ""
	}
	return fmt.Sprintf("in the zone %s, every server that may vote is silent or stalled", strings.Join(down, " and in "))
}

func tagsInUse(s *State) string {
	found := map[string]bool{}
	for i := range s.Servers {
		for key, value := range s.Servers[i].Tags {
			if value != "" && !strings.HasPrefix(key, "autopilot.") {
				found[key] = true
			}
		}
	}
	keys := slices.Sorted(maps.Keys(found))
	if len(keys) == 0 {
		return "the servers have no tags"
	}
	return "the tags that they have: " + quorum.Some(keys)
}

func whyTagUnused(s *State) string {
	var causes []string
	for _, setting := range []struct{ name, tag, effect string }{
		{"ZoneTag", s.Config.ZoneTag, "each is a zone of its own"},
		{"VersionTag", s.Config.VersionTag, "no version is known"},
	} {
		has := func(srv ServerState) bool { return srv.Tags[setting.tag] != "" }
		if setting.tag != "" && !slices.ContainsFunc(s.Servers, has) && !awaitsFirstList(s) {
			causes = append(causes, fmt.Sprintf("%s is %q, and no server has that tag, so %s", setting.name, setting.tag, setting.effect))
		}
	}
	if len(causes) > 0 {
		causes = append(causes, tagsInUse(s))
	}
	return strings.Join(causes, "; ")
}

// whyUnprotected names together the servers that have the same fault, as they mostly run one program.
func whyUnprotected(s *State) string {
	servers := map[string][]raft.ServerID{}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.Unprotected != "" {
			servers[srv.Unprotected] = append(servers[srv.Unprotected], srv.ID)
		}
	}
	var causes []string
	for cause, ids := range servers {
		causes = append(causes, fmt.Sprintf("on %s, %s", quorum.List(ids), cause))
	}
	slices.Sort(causes)
	return strings.Join(causes, "; ")
}

// awaitsFirstList reports whether the State may lack every record, as the Delegate has yet to give a good list.
func awaitsFirstList(s *State) bool {
	return s.Problem != "" && !slices.ContainsFunc(s.Servers, func(srv ServerState) bool { return len(srv.Tags) > 0 })
}
