package autopilot

import (
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/version"
)

// deriveHealth works out everything that follows from the facts in s at s.Time. It is the one
// definition of the words in ServerState, for the live cluster and for forecasts.
func deriveHealth(s *State) {
	var (
		claimants map[raft.ServerAddress][]raft.ServerID
		votes     votes
		zoned     bool
	)
	trackBacklogs(s)
	s.Healthy = true
	for i := range s.Servers {
		srv := &s.Servers[i]
		zoned = zoned || srv.Zone != "" // it may have a role to lose
		readRecord(s, srv)
		srv.Responsive = srv.member() && srv.Answering && !srv.Lagging && !srv.Stalled
		srv.Healthy = srv.Responsive && srv.wanted() && !s.longBacklogged(srv)
		srv.Failed = !srv.Stale && (!srv.Status.live() || srv.Status == StatusUnknown && srv.member() && !srv.Answering)
		trackSince(&srv.HealthySince, srv.Healthy, s.Time)
		trackSince(&srv.SilentSince, srv.member() && !srv.Answering, s.Time)
		trackSince(&srv.UnresponsiveSince, srv.member() && !srv.Responsive, s.Time)
		trackSince(&srv.StaleSince, srv.Stale, s.Time)
		srv.Reason = whyUnhealthy(s, srv)
		s.Healthy = s.Healthy && (srv.Healthy || !srv.member())
		if srv.voter() {
			votes = votes.plus(srv, 1)
		}
		if srv.claimsAddress() {
			if claimants == nil {
				claimants = map[raft.ServerAddress][]raft.ServerID{}
			}
			claimants[srv.Address] = append(claimants[srv.Address], srv.ID)
		}
	}

	startTogether(s)
	s.FailureTolerance = max(0, votes.tolerance())
	belowMinQuorum, lastLeaderDown, reserve := votes.voters < s.Config.MinQuorum, lastLeaderDown(s, votes), -votes.majority()
	for i := range s.Servers {
		srv := &s.Servers[i]
		srv.Superseded = claimants != nil && superseded(s, srv, claimants[srv.RaftAddress])
		srv.Stable, srv.StableAt = false, time.Time{}
		if srv.Healthy && !srv.ListConflict && !srv.AwaitsJoinHook && !srv.Leaving && !srv.Replaying {
			srv.StableAt = srv.HealthySince.Add(stabilization(s, srv, belowMinQuorum))
			if lastLeaderDown && readySinceElection(s, srv) {
				srv.StableAt = srv.HealthySince
			}
			srv.Stable = !s.Time.Before(srv.StableAt)
		}
		if healthyVoterOrStandby(srv) && (srv.voter() || !s.Config.Paused && s.Problem == "") {
			reserve++
		}
	}
	s.OptimisticFailureTolerance = max(0, reserve)
	if zoned || s.Config.ZoneTag != "" {
		nameZoneRoles(s)
	}
}

// trackBacklogs keeps the clocks of the backlogs that count. With a hundred writers and a slow FSM
// every server has one, and none is at fault.
func trackBacklogs(s *State) {
	var asked, count bool
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.Backlogged && !asked {
			asked, count = true, !s.Busy && majorityOf(s, func(voter *ServerState) bool { return !voter.Backlogged })
		}
		trackSince(&srv.BackloggedSince, srv.Backlogged && count, s.Time)
	}
}

// longBacklogged reports whether a backlog has counted against srv for StallThreshold.
func (s *State) longBacklogged(srv *ServerState) bool {
	return !srv.BackloggedSince.IsZero() && s.Time.Sub(srv.BackloggedSince) >= s.Config.stallThreshold()
}

// readRecord works out what a server's record means under the Config.
func readRecord(s *State, srv *ServerState) {
	c := &s.Config
	srv.Draining, srv.Retired, srv.Reserved, srv.Zone = srv.Drain, false, false, ""
	if len(c.Drained)+len(c.Retired)+len(c.Reserved) > 0 {
		_, drained := slices.BinarySearch(c.Drained, srv.ID)
		_, reserved := s.reservation(srv.ID)
		_, srv.Retired = slices.BinarySearch(c.Retired, srv.ID)
		srv.Draining, srv.Reserved = srv.Drain || drained || srv.Retired, reserved && srv.member()
	}
	if c.ZoneTag != "" {
		srv.Zone = srv.Tags[c.ZoneTag]
	}
}

func versionText(c *Config, srv *ServerState) string {
	if c.VersionTag != "" {
		return srv.Tags[c.VersionTag]
	}
	return srv.Version
}

// versionWarning is slow, so it is not part of deriveHealth: it is asked for when a version changes.
func versionWarning(text string) string {
	if text == "" {
		return ""
	}
	if _, ok := version.Parse(text); !ok {
		return fmt.Sprintf("its version %.80q does not parse, so it counts as not known", text)
	}
	return ""
}

// lastLeaderDown reports whether a swap is due for the last leader. Its death is what set this
// leader's clocks to zero, and the standbys that it watched should not have to prove themselves
// again. Where every server votes, a non-voter is no standby but a joiner, which has proved nothing
// yet.
func lastLeaderDown(s *State, v votes) bool {
	if v.responsive == v.voters || v.voters%2 == 0 || s.Config.TargetVoters == 0 && s.Config.ZoneTag == "" {
		return false
	}
	last := s.find(s.LastLeader)
	return last != nil && last.voter() && !last.Answering && !s.watchedTooBriefly(last)
}

func readySinceElection(s *State, srv *ServerState) bool {
	return srv.MemberBeforeElection && !srv.voter() && srv.HealthySince.Sub(s.Elected) <= s.Config.LastContactThreshold
}

// departing reports whether the application has let srv go: it has left, or is stale past its grace.
func (s *State) departing(srv *ServerState) bool {
	if srv.Stale {
		return s.Time.Sub(srv.StaleSince) >= s.Config.StaleGrace
	}
	return srv.Status == StatusLeft
}

// trackSince keeps since at the time when a condition began, and zero while it does not hold.
func trackSince(since *time.Time, holds bool, now time.Time) {
	switch {
	case !holds:
		*since = time.Time{}
	case since.IsZero():
		*since = now
	}
}

// flapLimit is both the longest that flapping makes a stabilization time, and how long a server
// must be healthy to be forgiven.
const flapLimit = 10 * time.Minute

// stabilization returns how long srv must be healthy to be stable. A cluster that is short of
// voters cannot afford to hold a grudge, or to keep waiting a server that voted a moment ago. Nor can
// one in which a zone has lent its vote.
func stabilization(s *State, srv *ServerState, belowMinQuorum bool) time.Duration {
	switch plain := s.Config.ServerStabilizationTime; {
	case belowMinQuorum && srv.Demoted:
		return 0
	case belowMinQuorum, srv.Flaps == 0, !srv.voter() && zoneIsOwedVote(s, srv):
		return plain
	default:
		return call.Pace{First: plain, Limit: flapLimit}.Doubled(int(srv.Flaps))
	}
}

// healthyVoterOrStandby reports whether srv is a healthy voter, or a healthy standby.
func healthyVoterOrStandby(srv *ServerState) bool {
	return srv.Healthy && (srv.voter() || srv.Eligible && !srv.sidelined())
}

// superseded reports whether srv is gone for good because one of the claimants has its address.
func superseded(s *State, srv *ServerState, claimants []raft.ServerID) bool {
	vouchedFor := !srv.Stale && srv.Status == StatusAlive
	if !srv.member() || srv.Answering || vouchedFor || srv.claimsAddress() {
		return false
	}
	for _, id := range claimants {
		if !s.RepliesIdentified || id == srv.Usurper {
			return true
		}
	}
	return false
}

// watchedTooBriefly reports whether the leader has watched srv too briefly to call it unresponsive.
func (s *State) watchedTooBriefly(srv *ServerState) bool {
	return !srv.Responsive && s.Time.Before(s.watchedEnoughAt(srv))
}

func (s *State) watchedEnoughAt(srv *ServerState) time.Time {
	return srv.WatchedSince.Add(s.Config.LastContactThreshold)
}

// whyUnhealthy has no figures in its text, so that it changes only when the cause does.
func whyUnhealthy(s *State, srv *ServerState) string {
	switch {
	case srv.Healthy:
		return ""
	case srv.Retired && !srv.member():
		return "it is retired, and is kept out of raft's configuration"
	case !srv.Stale && srv.Status == StatusLeft:
		return "it is listed as left"
	case !srv.Stale && srv.Status == StatusFailed:
		return "it is listed as failed"
	case !srv.member():
		return "it is not in raft's configuration"
	case srv.Responsive && srv.Stale:
		return "it is not in the Delegate's list"
	case srv.Responsive:
		return "its FSM has had a backlog for StallThreshold: it is stuck, slow or replaying"
	case !srv.Answering && srv.Usurper != "":
		return "another server replies at its address"
	case !srv.Answering && s.watchedTooBriefly(srv):
		return "it has not replied yet"
	case !srv.Answering:
		return "it has not replied within LastContactThreshold"
	case srv.CannotLoad:
		return "it needs a snapshot, and fails to install one again and again; see its log, its disk and the transport's timeout"
	case srv.DiskHung:
		return "it is stalled: a write to its log store has hung for StallThreshold"
	case srv.Stalled && srv.ID == s.Leader:
		return "it is stalled: raft's loop has been blocked for StallThreshold, by its disk, its FSM or a restore"
	case srv.Stalled:
		return "it is stalled: it answers, but has stored nothing for StallThreshold; its disk may hang or be full"
	case srv.Loading:
		return "it is loading a snapshot"
	case srv.Empty:
		return "it started with an empty disk, and has not been brought up to date yet"
	case srv.lacksStats():
		return "its latest statistics are missing or out of date"
	case srv.Term != s.Term:
		return "it is not in the leader's term"
	case srv.LastIndex == 0 && !srv.LastContact.IsZero():
		return "its log is not known to match the leader's: it may be new, wiped, divergent, just back or unable to store"
	default:
		return "its log is more than MaxTrailingLogs behind the leader's"
	}
}
