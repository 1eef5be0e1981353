package autopilot

import (
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/quorum"
)

// votes is the arithmetic of one configuration.
type votes struct {
	voters     int
	responsive int // of the voters
}

func countVotes(s *State) (v votes) {
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() {
			v = v.plus(srv, 1)
		}
	}
	return v
}

// plus returns the votes with srv's vote added (1) or dropped (-1).
func (v votes) plus(srv *ServerState, n int) votes {
	v.voters += n
	if srv.Responsive {
		v.responsive += n
	}
	return v
}

// majorityOf reports whether a condition holds for a majority of the voters.
func majorityOf(s *State, holds func(*ServerState) bool) bool {
	voters, n := 0, 0
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() {
			voters++
			if holds(srv) {
				n++
			}
		}
	}
	return n >= quorum.Majority(voters)
}

func (v votes) majority() int { return quorum.Majority(v.voters) }

// tolerance is negative without a responsive majority.
func (v votes) tolerance() int { return quorum.Tolerance(v.voters, v.responsive) }

// SafeToStop tells whether the cluster keeps a quorum if these servers stop now, and why. It counts
// only stable voters, so a server that has just restarted must prove itself before the next may go.
//
// A reserved server counts as stopped. SafeToStop itself reserves nothing, so two callers may each be
// told that their own server can stop: see Autopilot.Reserve.
func (s State) SafeToStop(ids ...raft.ServerID) (safe bool, reason string) {
	stopsVoter := false
	for _, id := range ids {
		srv := s.find(id)
		if srv == nil {
			return false, fmt.Sprintf("there is no server %q", id)
		}
		stopsVoter = stopsVoter || srv.voter()
	}
	if len(ids) > 0 && !stopsVoter {
		return true, "no voter would stop"
	}

	v, remaining, doubt := countVotes(&s), 0, ""
	for i := range s.Servers {
		switch srv := &s.Servers[i]; {
		case !srv.voter() || slices.Contains(ids, srv.ID):
		case srv.Reserved:
			doubt += fmt.Sprintf("; %q is reserved", srv.ID)
		case srv.Stable:
			remaining++
		case srv.Healthy && srv.Replaying:
			doubt += fmt.Sprintf("; %q is healthy but not yet stable, as it is replaying its log", srv.ID)
		case srv.Healthy:
			doubt += fmt.Sprintf("; %q is healthy but not yet stable", srv.ID)
		default:
			doubt += fmt.Sprintf("; %q is unhealthy, as %s", srv.ID, srv.Reason)
		}
	}
	reason = fmt.Sprintf("%s of %d would remain, and a majority is %d", count(remaining, "stable voter"), v.voters, v.majority())
	switch {
	case remaining < v.majority():
		return false, reason + doubt
	case slices.Contains(ids, s.Leader) && !s.find(s.Leader).Stalled: // a stalled one cannot hand over
		return true, reason + fmt.Sprintf("; %q leads, so hand over first to avoid an election", s.Leader)
	default:
		return true, reason
	}
}

// count returns "1 voter" or "2 voters".
func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func idList(ids []raft.ServerID) string {
	names := make([]string, len(ids))
	for i, id := range ids {
		names[i] = string(id)
	}
	return strings.Join(names, ", ")
}
