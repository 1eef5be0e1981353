package autopilot

import (
	"cmp"
	"slices"
	"sort"
	"time"

	"github.com/hashicorp/raft"
)

// State is the cluster as its leader sees it. Its JSON has all that the planner goes by, so a
// decoded State gives the same Forecast, unless the leader's wall clock was set while it led.
type State struct {
	// Revision grows whenever this process publishes a change.
	Revision uint64        `json:"revision"`
	Time     time.Time     `json:"time"`
	Term     uint64        `json:"term"`
	Leader   raft.ServerID `json:"leader"`
	// Elected is when this leader began to watch. None of its clocks is older.
	Elected time.Time `json:"elected,omitzero"`
	// LastLeader is the leader before this one, if this server knew it.
	LastLeader raft.ServerID `json:"last_leader,omitempty"`
	// Identity is that of the cluster, if it has one.
	Identity string `json:"identity,omitempty"`
	// Strangers has the servers of other clusters that any member has met lately.
	Strangers []Stranger `json:"strangers,omitempty"`
	// Busy means that the leader's FSM works through a backlog, and no majority of the voters is known to
	// have none. No backlog counts against a server then.
	Busy bool `json:"busy,omitempty"`
	// RepliesIdentified means that the Monitor's replies tell who sent them.
	RepliesIdentified bool   `json:"replies_identified,omitempty"`
	Config            Config `json:"config"`

	// Problem says why nothing is being changed when the Delegate fails or its answer is invalid.
	// Config and the servers' records are then the last good ones.
	Problem string `json:"problem,omitempty"`

	// Healthy is true if every member is healthy.
	Healthy bool `json:"healthy"`
	// Risks has what Healthy does not tell, with at most one of each kind.
	Risks []Risk `json:"risks"`
	// FailureTolerance is the number of responsive voters beyond a majority.
	FailureTolerance int `json:"failure_tolerance"`
	// OptimisticFailureTolerance is healthy voters and standbys beyond a majority: how many servers
	// may fail one by one, with time for a standby to step in after each. None can while the autopilot
	// is paused or has a Problem, so it then counts only voters.
	OptimisticFailureTolerance int `json:"optimistic_failure_tolerance"`
	// Zones has the redundancy zones, sorted by name.
	Zones []Zone `json:"zones,omitempty"`
	// Upgrade is the Promoter's account of the migration between versions.
	Upgrade Upgrade `json:"upgrade"`

	// Servers has every server that is listed or in raft's configuration, sorted by ID.
	Servers []ServerState `json:"servers"`
	// Holds has what the autopilot would do and may not, sorted by ID.
	Holds []Hold `json:"holds"`
	// Blocked has the steps that would wait for a callback or a retry if they were due, sorted by ID.
	// One without an ID stands for every server. It is in Holds too if it is due and the guard allows it.
	Blocked []Hold `json:"blocked,omitempty"`
	// Steps has the last 64 changes that this process made, oldest first.
	Steps []Step `json:"steps"`
}

// ServerState is one server as the leader sees it. Of a State built by hand, Forecast needs only the
// record, the facts and the clocks.
type ServerState struct {
	// Server is the record as listed. A stale server keeps its last one.
	Server

	// The facts.

	RaftAddress raft.ServerAddress `json:"raft_address,omitempty"`
	Suffrage    Suffrage           `json:"suffrage"`
	// Stale means in raft's configuration and not in the Delegate's list.
	Stale bool `json:"stale"`
	// Answering means it replied under its own ID within LastContactThreshold.
	Answering bool `json:"answering"`
	// Lagging means it answers from another term, has not caught up, or is empty.
	Lagging bool `json:"lagging"`
	// Empty means it answers, started with no state, and has not been brought up to date since. It may have
	// forgotten acknowledged writes, so its vote does not count toward a majority.
	Empty bool `json:"empty,omitempty"`
	// Replaying means its FSM has yet to apply the log that it started with. It is not stable until then.
	Replaying bool `json:"replaying,omitempty"`
	// Loading means it is installing a snapshot.
	Loading bool `json:"loading,omitempty"`
	// CannotLoad means it answers, and has failed to install the last three snapshots that it was sent.
	CannotLoad bool `json:"cannot_load,omitempty"`
	// Outpaced means it lags and needs another snapshot, as more was written while it loaded the last, or caught
	// up, than the leader keeps for it.
	Outpaced bool `json:"outpaced,omitempty"`
	// SlowDisk means its writes to the log take 100 ms or more, and eight times as long as those of a majority of the
	// voters. The leader has it once that has lasted for three StallThresholds. Only the monitor's WatchDisk tells.
	SlowDisk bool `json:"slow_disk,omitempty"`
	// Stalled means it answers, but has stored nothing for StallThreshold while it was sent entries.
	// The leader is stalled when raft's loop has been blocked for that long.
	Stalled bool `json:"stalled,omitempty"`
	// Backlogged means committed entries have waited for its FSM for more than half a second.
	Backlogged bool `json:"backlogged,omitempty"`
	// Unproven means it answers, but is well behind a majority in storing the leader's proofs.
	Unproven bool `json:"unproven,omitempty"`
	// DiskHung means it leads, and a write to its log store has hung for StallThreshold. Only the
	// monitor's WatchDisk tells.
	DiskHung bool `json:"disk_hung,omitempty"`
	// DiskWorks means it has just made a durable write, which only a leader that may go silent asks for.
	DiskWorks bool `json:"disk_works,omitempty"`
	// ListConflict means listed twice, with live records that disagree.
	ListConflict bool `json:"list_conflict,omitempty"`

	// Unprotected says which protection is off on this server and how to turn it on, if one is.
	Unprotected string `json:"unprotected,omitempty"`

	// What the leader remembers of it.

	// MemberBeforeElection means it has been a member for as long as this leader has led.
	MemberBeforeElection bool `json:"member_before_election,omitempty"`
	// Demoted means it has lost a vote that this process saw it have.
	Demoted bool `json:"demoted,omitempty"`
	// Flaps is how many times its stabilization time is doubled.
	Flaps uint8 `json:"flaps,omitempty"`
	// AwaitsRequest means it is no member, joins are on request, and no call to Add is under way.
	AwaitsRequest bool `json:"awaits_request,omitempty"`
	// AwaitsJoinHook means it has no vote, and the join hook has yet to succeed for it.
	AwaitsJoinHook bool `json:"awaits_join_hook,omitempty"`
	// Leaving means its removal has begun with a demotion or the leave hook.
	Leaving bool `json:"leaving,omitempty"`
	// HadVote means it was a voter then.
	HadVote bool `json:"had_vote,omitempty"`

	// What follows from them. The flags stand together, as every pass reads them many times.

	// Responsive means answering, and neither lagging nor stalled.
	Responsive bool `json:"responsive"`
	// Healthy means responsive, listed as alive or unknown, and with no backlog that has counted against
	// it for StallThreshold.
	Healthy bool `json:"healthy"`
	// Stable means healthy for the whole stabilization time, with no restart, and not replaying.
	Stable bool `json:"stable"`
	// VoteNeeded means demoted, healthy again, and not yet stable, while its vote would raise the failure
	// tolerance from 0 or end RiskZoneHoldsQuorum. It then gets the vote without waiting, once in ten minutes.
	VoteNeeded bool `json:"vote_needed,omitempty"`
	// Failed means listed as failed or left, or as unknown and not answering.
	Failed bool `json:"failed"`
	// Superseded means gone, with another server at its address.
	Superseded bool `json:"superseded"`
	// Draining means named in Config.Drained, retired, or set to Drain.
	Draining bool `json:"draining"`
	// Retired means named in Config.Retired.
	Retired bool `json:"retired,omitempty"`
	// Reserved means a member with a Reservation that has not expired.
	Reserved bool `json:"reserved,omitempty"`
	// Eligible means the Promoter accepts its type as a voter.
	Eligible bool     `json:"eligible"`
	NodeType NodeType `json:"node_type"`
	// Reason says why the server is not healthy.
	Reason string `json:"reason,omitempty"`

	// What replies tell of addresses.

	// ConflictAddress is that of the other record, if it has a ListConflict.
	ConflictAddress raft.ServerAddress `json:"conflict_address,omitempty"`
	// OwnAddress is where the server says it is.
	OwnAddress raft.ServerAddress `json:"own_address,omitempty"`
	// Usurper is another server that replies at RaftAddress.
	Usurper raft.ServerID `json:"usurper,omitempty"`
	// NotFoundAt is an address at which the leader has called it, and has had no reply from it. The leader tries
	// the new Address of a silent voter, and its own RaftAddress if that is not its OwnAddress.
	NotFoundAt raft.ServerAddress `json:"not_found_at,omitempty"`

	// What the record means under the Config.

	// Zone is the value of the tag that Config.ZoneTag names.
	Zone string `json:"zone,omitempty"`
	// Warning says what is wrong with its record, such as a version that does not parse.
	Warning string `json:"warning,omitempty"`

	// The clocks. Each is zero unless its condition holds.

	HealthySince time.Time `json:"healthy_since,omitzero"`
	SilentSince  time.Time `json:"silent_since,omitzero"`
	StaleSince   time.Time `json:"stale_since,omitzero"`
	// UnresponsiveSince is when a member was first found silent, lagging or stalled.
	UnresponsiveSince time.Time `json:"unresponsive_since,omitzero"`
	// BackloggedSince is when a backlog began to count against it. One counts only while a majority of
	// the voters has none, as the cluster is otherwise just busy.
	BackloggedSince time.Time `json:"backlogged_since,omitzero"`
	// WatchedSince is when the leader began or resumed watching a member at RaftAddress. Its silence
	// counts for nothing until LastContactThreshold after that.
	WatchedSince time.Time `json:"watched_since,omitzero"`
	// ReinstatedAt is when this process last gave it a vote for VoteNeeded.
	ReinstatedAt time.Time `json:"reinstated_at,omitzero"`
	// StableAt is when a healthy server's stabilization time ends.
	StableAt time.Time `json:"stable_at,omitzero"`

	// The latest figures. LastContact is zero if the server has not replied to this leader.

	LastContact time.Time `json:"last_contact,omitzero"`
	Term        uint64    `json:"term"`
	LastIndex   uint64    `json:"last_index"`
	Lag         uint64    `json:"lag"` // entries behind the leader
}

// Zone is one redundancy zone: the potential voters that share a value of Config.ZoneTag.
type Zone struct {
	Name    string          `json:"name"`
	Servers []raft.ServerID `json:"servers"`
	Voters  []raft.ServerID `json:"voters"`
	// FailureTolerance is how many of its healthy servers it can lose and still have one.
	FailureTolerance int `json:"failure_tolerance"`
}

// Upgrade is how far the votes have moved to the highest version.
type Upgrade struct {
	Status UpgradeStatus `json:"status"`
	// Reason says what the migration is doing or waiting for, or why there is none.
	Reason string `json:"reason,omitempty"`
	// TargetVersion is the highest version among the servers that may vote.
	TargetVersion string `json:"target_version,omitempty"`
	// New and Old are the members on that version or above, and below it. One whose version is not
	// known is in neither.
	New []raft.ServerID `json:"new,omitempty"`
	Old []raft.ServerID `json:"old,omitempty"`
}

// UpgradeStatus is a stage of an upgrade, in the words of Consul and Vault.
type UpgradeStatus string

// The stages of an upgrade.
const (
	UpgradeDisabled           UpgradeStatus = "disabled"
	UpgradeIdle               UpgradeStatus = "idle"             // no member is on an old version
	UpgradeAwaitNewVoters     UpgradeStatus = "await-new-voters" // too few new servers to replace the voters
	UpgradePromoting          UpgradeStatus = "promoting"
	UpgradeDemoting           UpgradeStatus = "demoting"
	UpgradeLeaderTransfer     UpgradeStatus = "leader-transfer"
	UpgradeAwaitNewServers    UpgradeStatus = "await-new-servers"    // no voter is on an old version; the new servers are fewer than the old
	UpgradeAwaitServerRemoval UpgradeStatus = "await-server-removal" // the old servers can go
)

func (s *ServerState) voter() bool  { return s.Suffrage == Voter }
func (s *ServerState) member() bool { return s.Suffrage != NonMember }

// wanted reports whether the application wants s in the cluster.
func (s *ServerState) wanted() bool { return !s.Stale && s.Status.live() }

// drainingOrReserved reports whether s is to get neither a vote nor the lead.
func (s *ServerState) drainingOrReserved() bool { return s.Draining || s.Reserved }

// readyToVote reports whether s has no more to wait for before it may get a vote.
func (s *ServerState) readyToVote() bool { return s.Stable || s.VoteNeeded }

// fitToLead reports whether s would serve writes at once if it led.
func (s *ServerState) fitToLead() bool { return s.voter() && s.Healthy && !s.Backlogged && !s.SlowDisk }

// catchingUp reports whether s is behind, and not for want of a disk that works.
func (s *ServerState) catchingUp() bool {
	return s.Answering && s.Lagging && !s.Stalled && !s.lacksStats()
}

// lacksStats reports whether the Monitor's latest report of s had no figures in it.
func (s *ServerState) lacksStats() bool { return s.Term == 0 && !s.Loading && !s.LastContact.IsZero() }

// claimsAddress reports whether s is listed at an address that raft does not have for it, and is to
// get it.
func (s *ServerState) claimsAddress() bool {
	return s.wanted() && !s.ListConflict && !s.AwaitsRequest && s.Address != s.RaftAddress && (s.member() || !s.Retired)
}

// potentialVoter leaves out a server that is half removed, so that slow hooks cannot together pass
// MinQuorum.
func (s *ServerState) potentialVoter() bool {
	return s.voter() || s.member() && s.Eligible && !s.Leaving
}

// Server returns the server with the given ID.
func (s State) Server(id raft.ServerID) (ServerState, bool) {
	if i := s.index(id); i >= 0 {
		return s.Servers[i], true
	}
	return ServerState{}, false
}

// With returns the IDs of the servers that have the given suffrage.
func (s State) With(suffrage Suffrage) []raft.ServerID {
	ids := []raft.ServerID{}
	for i := range s.Servers {
		if s.Servers[i].Suffrage == suffrage {
			ids = append(ids, s.Servers[i].ID)
		}
	}
	return ids
}

func (s *State) voters(yield func(*ServerState) bool) {
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() && !yield(srv) {
			return
		}
	}
}

// index returns the position of a server in s.Servers, or -1.
func (s State) index(id raft.ServerID) int {
	i, found := sort.Find(len(s.Servers), func(i int) int { return cmp.Compare(id, s.Servers[i].ID) })
	if !found {
		return -1
	}
	return i
}

// indexAfter is index, and quicker if the server is the next after position i. Proposals tend to be in that order.
func (s *State) indexAfter(i int, id raft.ServerID) int {
	i++
	if i < len(s.Servers) && s.Servers[i].ID == id {
		return i
	}
	return s.index(id)
}

// find returns the server with the given ID, or nil.
func (s State) find(id raft.ServerID) *ServerState {
	if i := s.index(id); i >= 0 {
		return &s.Servers[i]
	}
	return nil
}

// clone returns a State that shares nothing a caller could change.
func (s State) clone() State {
	s.Config, s.Strangers = s.Config.clone(), slices.Clone(s.Strangers)
	s.Servers = slices.Clone(s.Servers)
	for i := range s.Servers {
		s.Servers[i].Server = s.Servers[i].clone()
	}
	s.Zones = slices.Clone(s.Zones)
	for i := range s.Zones {
		z := &s.Zones[i]
		z.Servers, z.Voters = slices.Clone(z.Servers), slices.Clone(z.Voters)
	}
	s.Upgrade.New, s.Upgrade.Old = slices.Clone(s.Upgrade.New), slices.Clone(s.Upgrade.Old)
	s.Holds, s.Blocked = append([]Hold{}, s.Holds...), slices.Clone(s.Blocked)
	s.Steps, s.Risks = append([]Step{}, s.Steps...), append([]Risk{}, s.Risks...)
	return s
}

// A Risk is a way in which the cluster is less safe than its operator is likely to think, however
// healthy its members are. The autopilot cannot mend it alone, or has not yet.
type Risk struct {
	Kind   RiskKind `json:"kind"`
	Reason string   `json:"reason"`
}

// RiskKind names a Risk.
type RiskKind string

// The kinds of Risk, in the order in which a State has them.
const (
	RiskBelowMinQuorum  RiskKind = "below-min-quorum"  // there are fewer voters than MinQuorum
	RiskNoTolerance     RiskKind = "no-tolerance"      // losing one responsive voter loses the majority
	RiskZoneHoldsQuorum RiskKind = "zone-holds-quorum" // losing one zone loses the majority
	RiskZoneDown        RiskKind = "zone-down"         // a zone's potential voters are all silent or stalled
	RiskTagUnused       RiskKind = "tag-unused"        // no server has the tag that ZoneTag or VersionTag names
	RiskUnprotected     RiskKind = "unprotected"       // a server is set up so that a protection of the monitor's is off
	RiskStranger        RiskKind = "stranger"          // a server of another cluster has called, or has answered
)

// Standing is what one server knows by itself, with or without a leader. All but the term and the last
// entry come from monitor.Wrap.
type Standing struct {
	// Term is raft's current term.
	Term uint64 `json:"term"`
	// LastIndex and LastTerm are those of its last entry, or of its snapshot. Of two logs, the one with
	// the higher LastTerm is the more recent, and then the one with the higher LastIndex.
	LastIndex uint64 `json:"last_index"`
	LastTerm  uint64 `json:"last_term"`
	// Identity is that of its cluster, if it has one.
	Identity string `json:"identity,omitempty"`
	// Empty means that it started with no state, and no leader has brought it up to date since. It may have
	// forgotten acknowledged writes, so its vote does not count toward a majority.
	Empty bool `json:"empty,omitempty"`
	// Unreachable and EmptyVoters are what it has found by asking for votes. They are given only while it
	// knows of no leader. A server without a vote asks nobody.
	Unreachable []raft.ServerID `json:"unreachable,omitempty"`
	EmptyVoters []raft.ServerID `json:"empty_voters,omitempty"`
	// Unmet has the members that it does not call, as it has a new address and has not met them by gossip
	// since. Its data may be a copy, and they may be the originals.
	Unmet     []raft.ServerID `json:"unmet,omitempty"`
	Strangers []Stranger      `json:"strangers,omitempty"`
	// Unprotected says which protection is off on this server and how to turn it on, if one is.
	Unprotected string `json:"unprotected,omitempty"`
	// StoreProblem has the error of its log or stable store, or says that a write hangs. It is empty once a write has succeeded,
	// or 15 seconds after the last failure.
	StoreProblem string `json:"store_problem,omitempty"`
	// QuorumLost means that it is in a cluster, and has known of no leader for four election timeouts. Writes have
	// stopped, unless it is only cut off or was removed. It needs Run.
	QuorumLost bool `json:"quorum_lost,omitempty"`
	// Reason says why it knows of no leader, as far as it can tell. It is empty if it knows of one.
	Reason string `json:"reason,omitempty"`
}

// A Stranger is a server of another cluster that has called one of this cluster's, or has answered a
// call, within the last five minutes. Nothing that it sent was acted on.
type Stranger struct {
	// Address is its address for raft, or for gossip.
	Address string `json:"address"`
	// Identity is that of its cluster.
	Identity string `json:"identity"`
}
