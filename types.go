package autopilot

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/hashicorp/raft"
)

// Server is the application's record of one server.
type Server struct {
	ID      raft.ServerID      `json:"id"`
	Address raft.ServerAddress `json:"address"`
	Status  Status             `json:"status"`

	// Version is the semantic version that the server runs, for Config.UpgradeMigration.
	Version string `json:"version,omitempty"`
	// Tags are the application's own. Config.ZoneTag and Config.VersionTag name two of them.
	Tags map[string]string `json:"tags,omitempty"`
	// ReadReplica keeps the server from ever voting.
	ReadReplica bool `json:"read_replica,omitempty"`
	// Drain has the server hand over leadership and, if it can be spared, its vote.
	Drain bool `json:"drain,omitempty"`
	// LeaderPriority draws leadership to the stable voter that has the highest.
	LeaderPriority int `json:"leader_priority,omitempty"`
}

func (s Server) clone() Server {
	s.Tags = maps.Clone(s.Tags)
	return s
}

// Status is the application's word on whether a server is there.
type Status uint8

const (
	// StatusUnknown leaves the judgement to raft: the server is failed while it does not answer.
	StatusUnknown Status = iota
	// StatusAlive vouches for the server. It is never pruned.
	StatusAlive
	// StatusFailed has the server pruned after DeadServerThreshold of silence.
	StatusFailed
	// StatusLeft has the server pruned at once.
	StatusLeft
)

var statusNames = []string{"unknown", "alive", "failed", "left"}

func (s Status) String() string {
	if s > StatusLeft {
		return fmt.Sprintf("Status(%d)", uint8(s))
	}
	return statusNames[s]
}

// MarshalText returns the name of the status.
func (s Status) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText reads the name of a status, in any letter case.
func (s *Status) UnmarshalText(text []byte) error {
	i := slices.Index(statusNames, strings.ToLower(string(text)))
	if i < 0 {
		return fmt.Errorf("status %q is none of %s", text, strings.Join(statusNames, ", "))
	}
	*s = Status(i)
	return nil
}

// live reports whether the application wants a server with this status in the cluster.
func (s Status) live() bool { return s == StatusUnknown || s == StatusAlive }

// Suffrage is a server's place in raft's configuration.
type Suffrage string

// The places a server can have.
const (
	Voter     Suffrage = "voter"
	NonVoter  Suffrage = "non-voter"
	NonMember Suffrage = "none" // listed, and not in raft's configuration
)

// State is the cluster as its leader sees it.
type State struct {
	// Revision grows whenever this process publishes a change.
	Revision uint64        `json:"revision"`
	Time     time.Time     `json:"time"`
	Term     uint64        `json:"term"`
	Leader   raft.ServerID `json:"leader"`
	// Elected is when this leader began to watch. None of its clocks is older.
	Elected time.Time `json:"elected,omitzero"`
	Config  Config    `json:"config"`

	// Problem says why nothing is being changed when the Delegate fails or its answer is invalid.
	// Config and the servers' records are then the last good ones.
	Problem string `json:"problem,omitempty"`

	// Healthy is true if every member is healthy.
	Healthy bool `json:"healthy"`
	// FailureTolerance is the number of responsive voters beyond a majority.
	FailureTolerance int `json:"failure_tolerance"`
	// OptimisticFailureTolerance is healthy voters and standbys beyond a majority: how many servers
	// may fail one by one, with time for a standby to step in after each.
	OptimisticFailureTolerance int `json:"optimistic_failure_tolerance"`
	// Zones has the redundancy zones, sorted by name.
	Zones []Zone `json:"zones,omitempty"`
	// Upgrade is the Promoter's account of the migration between versions.
	Upgrade Upgrade `json:"upgrade"`

	// Servers has every server that is listed or in raft's configuration, sorted by ID.
	Servers []ServerState `json:"servers"`
	// Holds has what the autopilot would do and may not, sorted by ID.
	Holds []Hold `json:"holds"`
	// Steps has the last 64 changes that this process made, oldest first.
	Steps []Step `json:"steps"`

	identified bool          // the statistics tell who replies at an address
	transfers  backoff       // after a transfer of leadership has failed
	lastLeader raft.ServerID // before this one, if known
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
	// Lagging means it answers from another term or has not caught up.
	Lagging bool `json:"lagging"`

	// What follows from them. The flags stand together, as every pass reads them many times.

	// Responsive means answering and not lagging.
	Responsive bool `json:"responsive"`
	// Healthy means responsive, and listed as alive or unknown.
	Healthy bool `json:"healthy"`
	// Stable means healthy for the whole stabilization time.
	Stable bool `json:"stable"`
	// Failed means listed as failed or left, or as unknown and not answering.
	Failed bool `json:"failed"`
	// Superseded means gone, with another server at its address.
	Superseded bool `json:"superseded"`
	// Draining means named in Config.Drained, or set to Drain.
	Draining bool `json:"draining"`
	// Eligible means the Promoter accepts its type as a voter.
	Eligible bool `json:"eligible"`
	history
	NodeType NodeType `json:"node_type"`
	// Reason says why the server is not healthy.
	Reason string `json:"reason,omitempty"`

	// What replies tell of addresses.

	// OwnAddress is where the server says it is.
	OwnAddress raft.ServerAddress `json:"own_address,omitempty"`
	// Usurper is another server that replies at RaftAddress.
	Usurper raft.ServerID `json:"usurper,omitempty"`

	// What the record means under the Config.

	// Zone is the value of the tag that Config.ZoneTag names.
	Zone string `json:"zone,omitempty"`
	// Warning says what is wrong with its record, such as a version that does not parse.
	Warning string `json:"warning,omitempty"`
	version parsedVersion

	// The clocks. Each is zero unless its condition holds.

	HealthySince time.Time `json:"healthy_since,omitzero"`
	SilentSince  time.Time `json:"silent_since,omitzero"`
	StaleSince   time.Time `json:"stale_since,omitzero"`
	// StableAt is when a healthy server's stabilization time ends.
	StableAt time.Time `json:"stable_at,omitzero"`

	// The latest figures. LastContact is zero if the server has not replied to this leader.

	LastContact time.Time `json:"last_contact,omitzero"`
	Term        uint64    `json:"term"`
	LastIndex   uint64    `json:"last_index"`
	Lag         uint64    `json:"lag"` // entries behind the leader
}

// history is what only a running leader knows of a server.
type history struct {
	unasked  bool      // it is no member, may join only on request, and there is none
	flaps    uint8     // times its stabilization time was doubled
	conflict bool      // listed twice, with live records that disagree
	veteran  bool      // a member since before the election
	demoted  bool      // by this leader
	unjoined bool      // it has no vote, and the join hook has yet to succeed for it
	leaving  bool      // its removal has begun with a demotion or the leave hook
	hadVote  bool      // until that demotion
	loading  bool      // a snapshot
	block    *Hold     // a step that failed or waits for the application
	provenAt time.Time // from then on, the leader has watched long enough to hold silence against it
}

func (s *ServerState) voter() bool  { return s.Suffrage == Voter }
func (s *ServerState) member() bool { return s.Suffrage != NonMember }

// welcome reports whether the application wants s in the cluster.
func (s *ServerState) welcome() bool { return !s.Stale && s.Status.live() }

// claims reports whether s is listed at an address that raft does not have for it, and is to get it.
func (s *ServerState) claims() bool {
	return s.welcome() && !s.conflict && !s.unasked && s.Address != s.RaftAddress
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

// index returns the position of a server in s.Servers, or -1.
func (s State) index(id raft.ServerID) int {
	i, found := sort.Find(len(s.Servers), func(i int) int { return cmp.Compare(id, s.Servers[i].ID) })
	if !found {
		return -1
	}
	return i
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
	s.Config = s.Config.clone()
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
	s.Holds = append([]Hold{}, s.Holds...)
	s.Steps = append([]Step{}, s.Steps...)
	return s
}

// Action is a kind of change to the cluster.
type Action string

// The changes that the autopilot makes.
const (
	ActionAdd       Action = "add" // as a non-voter
	ActionReaddress Action = "readdress"
	ActionPromote   Action = "promote"
	ActionDemote    Action = "demote"
	ActionTransfer  Action = "transfer" // leadership, to the server named
	ActionRemove    Action = "remove"
)

// Step is one change to the cluster.
type Step struct {
	// Number counts the steps of one process, or of one forecast, from 1.
	Number  uint64             `json:"number"`
	Time    time.Time          `json:"time"`
	Action  Action             `json:"action"`
	ID      raft.ServerID      `json:"id"`
	Address raft.ServerAddress `json:"address,omitempty"` // for add and readdress
	Reason  string             `json:"reason"`
}

// Hold is a step that is due and may not be taken. It is also the error for a refused request.
type Hold struct {
	Action Action        `json:"action"`
	ID     raft.ServerID `json:"id"`
	Rule   Rule          `json:"rule"`
	Reason string        `json:"reason"`
	// Until is when the hold ends by itself, if it does.
	Until time.Time `json:"until,omitzero"`
}

func (h Hold) Error() string {
	return fmt.Sprintf("%s %q is held by %s: %s", h.Action, h.ID, h.Rule, h.Reason)
}

// Rule names what holds a step.
type Rule string

// The rules of the guard, in the order in which they apply.
const (
	RuleCleanupOff      Rule = "cleanup-off"      // CleanupDeadServers is false
	RuleStillAnswering  Rule = "still-answering"  // listed as failed, but raft reaches it
	RuleGrace           Rule = "grace"            // not stale, silent or watched for long enough
	RuleListDoubt       Rule = "list-doubt"       // the list is more likely wrong than the cluster
	RuleAddressConflict Rule = "address-conflict" // the address is taken, or the old one is in use
	RuleLiveQuorum      Rule = "live-quorum"      // no responsive majority before or after
	RuleMinQuorum       Rule = "min-quorum"       // fewer than MinQuorum would remain
	RuleLastSpare       Rule = "last-spare"       // the last failure to spare would be given up
	RuleLeader          Rule = "leader"           // the leader cannot hand over
)

// The other things a step can wait for.
const (
	RuleNotStable    Rule = "not-stable"    // the server is not fit for a vote or for leadership yet
	RuleBadProposal  Rule = "bad-proposal"  // the Promoter asks for what cannot be
	RuleKept         Rule = "kept"          // the Promoter names the server in Proposal.Keep
	RuleOnRequest    Rule = "on-request"    // WithJoinsOnRequest is set, and Add has not been called
	RuleListConflict Rule = "list-conflict" // listed twice, with live records that disagree
	RuleDelegate     Rule = "delegate"      // the Delegate fails, is slow or keeps the server listed
	RuleHook         Rule = "hook"          // the join hook or the leave hook fails or is slow
	RuleRetry        Rule = "retry"         // raft failed the step, which will be tried again
	RulePaused       Rule = "paused"        // Config.Paused is set; this is the next step
)
