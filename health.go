package autopilot

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// judge works out everything that follows from the facts in s at s.Time. It is the one definition
// of the words in ServerState, for the live cluster and for forecasts.
func judge(s *State) {
	var (
		claimants map[raft.ServerAddress][]raft.ServerID
		votes     votes
		zoned     bool
	)
	s.Healthy = true
	for i := range s.Servers {
		srv := &s.Servers[i]
		zoned = zoned || srv.Zone != "" // it may have a role to lose
		readRecord(&s.Config, srv)
		srv.Responsive = srv.member() && srv.Answering && !srv.Lagging
		srv.Healthy = srv.Responsive && srv.welcome()
		srv.Failed = !srv.Stale && (!srv.Status.live() || srv.Status == StatusUnknown && srv.member() && !srv.Answering)
		runClock(&srv.HealthySince, srv.Healthy, s.Time)
		runClock(&srv.SilentSince, srv.member() && !srv.Answering, s.Time)
		runClock(&srv.StaleSince, srv.Stale, s.Time)
		srv.Reason = whyUnhealthy(s, srv)
		s.Healthy = s.Healthy && (srv.Healthy || !srv.member())
		if srv.voter() {
			votes = votes.plus(srv, 1)
		}
		if srv.claims() {
			if claimants == nil {
				claimants = map[raft.ServerAddress][]raft.ServerID{}
			}
			claimants[srv.Address] = append(claimants[srv.Address], srv.ID)
		}
	}

	s.FailureTolerance = max(0, votes.tolerance())
	shorthanded, orphaned, reserve := votes.voters < s.Config.MinQuorum, orphaned(s, votes), -votes.majority()
	for i := range s.Servers {
		srv := &s.Servers[i]
		srv.Superseded = claimants != nil && superseded(s, srv, claimants[srv.RaftAddress])
		srv.Stable, srv.StableAt = false, time.Time{}
		if srv.Healthy && !srv.conflict && !srv.unjoined && !srv.leaving {
			srv.StableAt = srv.HealthySince.Add(stabilization(s.Config, srv, shorthanded))
			if orphaned && readySinceElection(s, srv) {
				srv.StableAt = srv.HealthySince
			}
			srv.Stable = !s.Time.Before(srv.StableAt)
		}
		if couldServe(srv) {
			reserve++
		}
	}
	s.OptimisticFailureTolerance = max(0, reserve)
	if zoned || s.Config.ZoneTag != "" {
		nameZoneRoles(s)
	}
}

// readRecord works out what a server's record means under a Config.
func readRecord(c *Config, srv *ServerState) {
	srv.Draining, srv.Zone = srv.Drain, ""
	if len(c.Drained) > 0 && !srv.Drain {
		_, srv.Draining = slices.BinarySearch(c.Drained, srv.ID)
	}
	if c.ZoneTag != "" {
		srv.Zone = srv.Tags[c.ZoneTag]
	}
	if versionText(c, srv) != srv.version.text {
		noteVersion(c, srv)
	}
}

// orphaned reports whether a swap is due for the last leader. Its death is what set this leader's
// clocks to zero, and the standbys that it watched should not have to prove themselves again.
// Where every server votes, a non-voter is no standby but a joiner, which has proved nothing yet.
func orphaned(s *State, v votes) bool {
	if v.responsive == v.voters || v.voters%2 == 0 || s.Config.TargetVoters == 0 && s.Config.ZoneTag == "" {
		return false
	}
	last := s.find(s.lastLeader)
	return last != nil && last.voter() && !last.Answering && !s.unproven(last)
}

func readySinceElection(s *State, srv *ServerState) bool {
	return srv.veteran && !srv.voter() && srv.HealthySince.Sub(s.Elected) <= s.Config.LastContactThreshold
}

// departing reports whether the application has let srv go: it has left, or is stale past its grace.
func (s *State) departing(srv *ServerState) bool {
	if srv.Stale {
		return s.Time.Sub(srv.StaleSince) >= s.Config.StaleGrace
	}
	return srv.Status == StatusLeft
}

// runClock keeps since at the time when a condition began, and zero while it does not hold.
func runClock(since *time.Time, holds bool, now time.Time) {
	switch {
	case !holds:
		*since = time.Time{}
	case since.IsZero():
		*since = now
	}
}

// stabilization returns how long srv must be healthy to be stable. A cluster that is short of
// voters cannot afford to hold a grudge, or to keep waiting a server that voted a moment ago.
func stabilization(c Config, srv *ServerState, shorthanded bool) time.Duration {
	switch {
	case !shorthanded:
		return doubled(c.ServerStabilizationTime, int(srv.flaps), flapLimit)
	case srv.demoted:
		return 0
	default:
		return c.ServerStabilizationTime
	}
}

// doubled returns d doubled n times. Doubling stops at limit.
func doubled(d time.Duration, n int, limit time.Duration) time.Duration {
	for ; n > 0 && d < limit; n-- {
		d = min(2*d, limit)
	}
	return d
}

// superseded reports whether srv is gone for good because one of the claimants has its address.
func superseded(s *State, srv *ServerState, claimants []raft.ServerID) bool {
	vouchedFor := !srv.Stale && srv.Status == StatusAlive
	if !srv.member() || srv.Answering || vouchedFor || srv.claims() {
		return false
	}
	for _, id := range claimants {
		if !s.identified || id == srv.Usurper {
			return true
		}
	}
	return false
}

// unproven reports whether the leader has watched srv too briefly to call it unresponsive.
func (s *State) unproven(srv *ServerState) bool {
	return !srv.Responsive && s.Time.Before(srv.provenAt)
}

// whyUnhealthy has no figures in its text, so that it changes only when the cause does.
func whyUnhealthy(s *State, srv *ServerState) string {
	switch {
	case srv.Healthy:
		return ""
	case !srv.Stale && srv.Status == StatusLeft:
		return "it is listed as left"
	case !srv.Stale && srv.Status == StatusFailed:
		return "it is listed as failed"
	case !srv.member():
		return "it is not in raft's configuration"
	case srv.Responsive:
		return "it is not in the Delegate's list"
	case !srv.Answering && srv.Usurper != "":
		return "another server replies at its address"
	case !srv.Answering && s.unproven(srv):
		return "it has not replied yet"
	case !srv.Answering:
		return "it has not replied within LastContactThreshold"
	case srv.loading:
		return "it is loading a snapshot"
	case srv.Term == 0 && !srv.LastContact.IsZero():
		return "its latest statistics are missing or out of date"
	case srv.Term != s.Term:
		return "it is not in the leader's term"
	case srv.LastIndex == 0 && !srv.LastContact.IsZero():
		return "its log is not known to match the leader's: it may be new, wiped, divergent or just back"
	default:
		return "its log is more than MaxTrailingLogs behind the leader's"
	}
}
