package autopilot

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/quorum"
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

	alignStabilization(s)
	s.FailureTolerance = max(0, votes.tolerance())
	belowMinQuorum, lastLeaderDown, spare := votes.voters < s.Config.MinQuorum, lastLeaderDown(s, votes), -votes.majority()
	for i := range s.Servers {
		srv := &s.Servers[i]
		srv.Superseded = claimants != nil && superseded(s, srv, claimants[srv.RaftAddress])
		srv.Stable, srv.StableAt, srv.VoteNeeded = false, time.Time{}, false
		if srv.Healthy && !srv.ListConflict && !srv.AwaitsJoinHook && !srv.Leaving && !srv.Replaying {
			srv.StableAt = srv.HealthySince.Add(stabilization(s, srv, belowMinQuorum))
			if lastLeaderDown && readySinceElection(s, srv) {
				srv.StableAt = srv.HealthySince
			}
			srv.Stable = !s.Time.Before(srv.StableAt)
			srv.VoteNeeded = !srv.Stable && srv.Demoted && voteNeeded(s, srv, votes)
		}
		if healthyVoterOrStandby(srv) && (srv.voter() || !s.Config.Paused && s.Problem == "") {
			spare++
		}
	}
	s.OptimisticFailureTolerance = max(0, spare)
	if zoned || s.Config.ZoneTag != "" {
		setZoneRoles(s)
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

// whyGoSilent says why a leader that should give way cannot do so by a transfer, or returns nothing. A restore
// blocks raft's loop too, and must be left to finish.
func (s *State) whyGoSilent(leader *ServerState) string {
	switch {
	case leader.DiskHung:
		return "its disk hangs"
	case leader.Stalled && s.longBacklogged(leader):
		return "its FSM has blocked raft's loop"
	case leader.SlowDisk && slices.ContainsFunc(s.Blocked, func(h Hold) bool { return h.Action == ActionTransfer && h.ID != "" && !h.endedBy(s.Time) }):
		return "its disk is slow and its attempt to hand over has failed"
	default:
		return ""
	}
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

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// sooner returns t if it is still to come and before deadline, where zero means never.
func sooner(deadline, t, now time.Time) time.Time {
	if t.After(now) && (deadline.IsZero() || t.Before(deadline)) {
		return t
	}
	return deadline
}

// waited returns the time since a wait began, if one has, leaving out what came before from.
func waited(since, from, now time.Time) time.Duration {
	if since.IsZero() {
		return 0
	}
	return now.Sub(later(since, from))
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

// reinstateInterval is how often one server may get its vote back without waiting. Two servers that restart
// in turn would otherwise pass a vote to and fro at each restart.
const reinstateInterval = 10 * time.Minute

// voteNeeded reports whether the vote of a demoted server would mend what its demotion may have caused: a
// cluster that the loss of one server, or of one zone, stops.
func voteNeeded(s *State, srv *ServerState, v votes) bool {
	if srv.voter() || !srv.Eligible || srv.drainingOrReserved() || v.tolerance() < 0 ||
		!srv.ReinstatedAt.IsZero() && s.Time.Sub(srv.ReinstatedAt) < reinstateInterval {
		return false
	}
	if v.tolerance() == 0 && (v.responsive < v.voters || v.voters == 2) {
		return true
	}
	if s.Config.ZoneTag == "" {
		return false
	}
	zones := responsiveVotersByZone(s)
	holding := zonesHoldingQuorum(zones, v)
	if len(holding) == 0 {
		return false
	}
	// It takes the place of an unresponsive voter if there is one, and otherwise of one in such a zone.
	zones[srv.Zone]++
	if v.responsive < v.voters {
		v.responsive++
	} else {
		zones[holding[0]]--
	}
	return len(zonesHoldingQuorum(zones, v)) == 0
}

// healthyVoterOrStandby reports whether srv is a healthy voter, or a healthy standby.
func healthyVoterOrStandby(srv *ServerState) bool {
	return srv.Healthy && (srv.voter() || srv.Eligible && !srv.drainingOrReserved())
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
	case srv.Outpaced:
		return "it needs one snapshot after another, as more is written meanwhile than the leader keeps for it; " +
			"raise TrailingLogs, write less, or give it a faster disk"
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

// alignStabilization has the waits of ServerStabilizationTime that begin with an election end together, with the
// last. The first replies come in the order of raft's timers, and the server that happened to be stable
// first would take a vote that is meant for another, only to pass it on a moment later.
func alignStabilization(s *State) {
	window := s.Config.LastContactThreshold / 2
	if s.Time.Sub(s.Elected) > window || s.Config.ServerStabilizationTime <= window {
		return
	}
	var latest time.Time
	for i := range s.Servers {
		latest = later(latest, s.Servers[i].HealthySince)
	}
	for i := range s.Servers {
		for _, since := range []*time.Time{&s.Servers[i].HealthySince, &s.Servers[i].UnresponsiveSince} {
			if !since.Before(s.Elected) {
				*since = later(*since, latest)
			}
		}
	}
}

// votes is the arithmetic of one configuration.
type votes struct {
	voters     int
	responsive int // of the voters
}

func countVotes(s *State) (v votes) {
	for voter := range s.voters {
		v = v.plus(voter, 1)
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
	return quorum.Change[*ServerState]{Voters: s.voters}.MajorityAfter(holds)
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
	reason = fmt.Sprintf("%s of %d would remain, and a majority is %d", plural(remaining, "stable voter"), v.voters, v.majority())
	switch {
	case remaining < v.majority():
		return false, reason + doubt
	case slices.Contains(ids, s.Leader) && !s.find(s.Leader).Stalled: // a stalled one cannot hand over
		return true, reason + fmt.Sprintf("; %q leads, so hand over first to avoid an election", s.Leader)
	default:
		return true, reason
	}
}

// plural returns "1 voter" or "2 voters".
func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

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

// givesBack reports whether a vote that goes from one server to another goes back to a zone that has lent it.
func givesBack(s *State, from, to *ServerState) bool {
	votes := votesByZone(s)
	return votes[zoneOf(from)]-votes[zoneOf(to)] >= 2
}

// zoneIsOwedVote reports whether another zone has two votes more than srv's, and so holds one of its.
func zoneIsOwedVote(s *State, srv *ServerState) bool {
	if s.Config.ZoneTag == "" {
		return false
	}
	votes := votesByZone(s)
	return slices.ContainsFunc(slices.Collect(maps.Values(votes)), func(n int) bool { return n-votes[zoneOf(srv)] >= 2 })
}

func votesByZone(s *State) map[zoneKey]int {
	votes := map[zoneKey]int{}
	for voter := range s.voters {
		votes[zoneOf(voter)]++
	}
	return votes
}

// setZoneRoles refines TypeVoter by what each server is to its zone. Of the voters beyond a zone's
// even share, those that would be the first to give their votes back count as holding lent ones.
func setZoneRoles(s *State) {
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
		case !isVotingType(srv.NodeType):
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
