package autopilot

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/raft"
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
		add(RiskBelowMinQuorum, fmt.Sprintf("the cluster has %s, and MinQuorum is %d; add a server, or lower MinQuorum",
			count(v.voters, "voter"), s.Config.MinQuorum))
	}
	add(RiskNoTolerance, whyNoTolerance(v))
	add(RiskZoneHoldsQuorum, whyZoneHoldsQuorum(s, v))
	add(RiskZoneDown, whyZoneDown(s))
	add(RiskTagUnused, whyTagUnused(s))
	add(RiskUnprotected, whyUnprotected(s))
	return risks
}

func whyNoTolerance(v votes) string {
	switch {
	case v.tolerance() > 0:
		return ""
	case v.tolerance() < 0:
		return fmt.Sprintf("the responsive voters, %d of %d, are no majority", v.responsive, v.voters)
	default:
		return fmt.Sprintf("the responsive voters, %d of %d, are a bare majority, so the loss of any one stops the cluster", v.responsive, v.voters)
	}
}

func whyZoneHoldsQuorum(s *State, v votes) string {
	responsive := map[string]int{}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.Zone != "" && srv.voter() && srv.Responsive {
			responsive[srv.Zone]++
		}
	}
	maps.DeleteFunc(responsive, func(_ string, n int) bool { return n <= v.tolerance() })
	if len(responsive) == 0 || v.tolerance() < 0 {
		return ""
	}
	return fmt.Sprintf("losing the zone %s would leave no majority of the %s",
		strings.Join(slices.Sorted(maps.Keys(responsive)), " or "), count(v.voters, "voter"))
}

// whyZoneDown leaves out the servers that have been let go, and those that are yet to be added.
func whyZoneDown(s *State) string {
	up := map[string]bool{}
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.Zone != "" && srv.Eligible && !srv.Retired && (srv.Stale || srv.Status != StatusLeft) && (srv.member() || srv.Failed) {
			up[srv.Zone] = up[srv.Zone] || srv.Answering && !srv.Stalled || s.watchedTooBriefly(srv)
		}
	}
	maps.DeleteFunc(up, func(_ string, isUp bool) bool { return isUp })
	if len(up) == 0 {
		return ""
	}
	return fmt.Sprintf("in the zone %s, every server that may vote is silent or stalled", strings.Join(slices.Sorted(maps.Keys(up)), " and in "))
}

func whyTagUnused(s *State) string {
	var causes []string
	for _, setting := range []struct{ name, tag, effect string }{
		{"ZoneTag", s.Config.ZoneTag, "each is a zone of its own"},
		{"VersionTag", s.Config.VersionTag, "no version is known"},
	} {
		has := func(srv ServerState) bool { return srv.Tags[setting.tag] != "" }
		if setting.tag != "" && !slices.ContainsFunc(s.Servers, has) && !unlisted(s) {
			causes = append(causes, fmt.Sprintf("%s is %q, and no server has that tag, so %s", setting.name, setting.tag, setting.effect))
		}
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
		causes = append(causes, fmt.Sprintf("on %s, %s", idList(ids), cause))
	}
	slices.Sort(causes)
	return strings.Join(causes, "; ")
}

// unlisted reports whether the State may lack every record, as the Delegate has yet to give a good list.
func unlisted(s *State) bool {
	return s.Problem != "" && !slices.ContainsFunc(s.Servers, func(srv ServerState) bool { return len(srv.Tags) > 0 })
}
