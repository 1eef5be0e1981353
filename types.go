package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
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

// Validate returns an error if the record has no ID, no address or an invalid status.
func (s Server) Validate() error {
	switch {
	case s.ID == "":
		return fmt.Errorf("the server at %q has no ID", s.Address)
	case s.Address == "":
		return fmt.Errorf("server %q has no Address", s.ID)
	case s.Status > StatusLeft:
		return fmt.Errorf("server %q has the invalid %s", s.ID, s.Status)
	}
	return nil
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

// NodeType is a Promoter's name for a kind of server.
type NodeType string

// The built-in types. With Config.ZoneTag, the State shows a TypeVoter by its role in its zone.
const (
	TypeVoter          NodeType = "voter" // it votes, or may
	TypeReadReplica    NodeType = "read-replica"
	TypeZoneVoter      NodeType = "zone-voter"
	TypeZoneStandby    NodeType = "zone-standby"
	TypeZoneExtraVoter NodeType = "zone-extra-voter" // it holds a vote lent by another zone
)

func mayVote(t NodeType) bool {
	return t == TypeVoter || t == TypeZoneVoter || t == TypeZoneStandby || t == TypeZoneExtraVoter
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
	ActionResign    Action = "resign"  // the leader, whose disk hangs, goes silent so that another is elected
	ActionReserve   Action = "reserve" // only in a Hold: a Reservation changes the Config, and is no Step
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

// A wish is a step that is asked for by hand.
type wish struct {
	action  Action
	id      raft.ServerID
	parting bool // a transfer by a leader that is about to stop

	// For a Reservation. keep stores it, if the others are still those that it was judged beside.
	holder string
	keep   func(ctx context.Context, judged []Reservation) error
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

func (h Hold) endedBy(now time.Time) bool { return !h.Until.IsZero() && !now.Before(h.Until) }

func compareHolds(a, b Hold) int {
	if a.ID != b.ID {
		return cmp.Compare(a.ID, b.ID)
	}
	return cmp.Or(cmp.Compare(a.Action, b.Action), cmp.Compare(a.Rule, b.Rule))
}

func sortedHolds(holds []Hold) []Hold {
	slices.SortStableFunc(holds, compareHolds)
	return slices.CompactFunc(holds, func(a, b Hold) bool { return compareHolds(a, b) == 0 })
}

// Rule names what holds a step.
type Rule string

// The rules of the guard, in the order in which they apply.
const (
	RuleCleanupOff      Rule = "cleanup-off"      // CleanupDeadServers is false
	RuleStillAnswering  Rule = "still-answering"  // listed as failed, but raft reaches it
	RuleGrace           Rule = "grace"            // not stale, unresponsive or watched for long enough
	RuleListDoubt       Rule = "list-doubt"       // the list is more likely wrong than the cluster
	RuleAddressConflict Rule = "address-conflict" // the address is taken, or the old one is in use
	RuleLiveQuorum      Rule = "live-quorum"      // no responsive majority before or after, or no proof of one
	RuleMinQuorum       Rule = "min-quorum"       // fewer than MinQuorum would remain
	RuleLastSpare       Rule = "last-spare"       // the last failure to spare would be given up
	RuleReserved        Rule = "reserved"         // a Reservation counts on the vote, or is for this server
	RuleLeader          Rule = "leader"           // the leader cannot hand over or give way
)

// The other things a step can wait for.
const (
	RuleNotStable    Rule = "not-stable"    // the server is not fit for a vote or for leadership yet
	RuleBadProposal  Rule = "bad-proposal"  // the Promoter asks for what cannot be
	RuleKept         Rule = "kept"          // the Promoter names the server in Proposal.Keep
	RuleRetired      Rule = "retired"       // Add was called for a server in Config.Retired
	RuleOnRequest    Rule = "on-request"    // WithJoinsOnRequest is set, and Add has not been called
	RuleListConflict Rule = "list-conflict" // listed twice, with live records that disagree
	RuleDelegate     Rule = "delegate"      // the Delegate fails, is slow or keeps the server listed
	RuleHook         Rule = "hook"          // the join hook or the leave hook fails or is slow
	RuleRetry        Rule = "retry"         // raft failed the step, which will be tried again
	RulePaused       Rule = "paused"        // Config.Paused is set; this is the next step
)

// Counters are what this process has done since New, for metrics. They only grow.
type Counters struct {
	Steps    map[Action]uint64
	Passes   uint64
	PassTime time.Duration // of all passes together
}

var (
	// ErrNotRunning means that this server leads, but Run is not running.
	ErrNotRunning = errors.New("the autopilot is not running")
	// ErrNotReady means that this server has only just become leader, and has yet to hear from the
	// others. It lasts for at most LastContactThreshold.
	ErrNotReady = errors.New("the new leader has not heard from the other servers yet")
	// ErrUnknownServer means that no member has the given ID.
	ErrUnknownServer = errors.New("no such member")
)

// NotLeaderError is the answer of a follower. It matches raft.ErrNotLeader in errors.Is.
type NotLeaderError struct {
	// Leader and Address are empty if no leader is known.
	Leader  raft.ServerID
	Address raft.ServerAddress
}

func (e NotLeaderError) Error() string {
	if e.Leader == "" {
		return "not the leader, and no leader is known"
	}
	return fmt.Sprintf("not the leader: the leader is %q at %q", e.Leader, e.Address)
}

func (NotLeaderError) Unwrap() error { return raft.ErrNotLeader }
