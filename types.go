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

func (s *Server) equal(o *Server) bool { return s.ID == o.ID && s.Status == o.Status && s.agrees(o) }

// agrees reports whether two records of one ID say the same, apart from the status.
func (s *Server) agrees(o *Server) bool {
	return s.Address == o.Address && s.Version == o.Version && s.ReadReplica == o.ReadReplica &&
		s.Drain == o.Drain && s.LeaderPriority == o.LeaderPriority &&
		(len(s.Tags)+len(o.Tags) == 0 || maps.Equal(s.Tags, o.Tags))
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

func isVotingType(t NodeType) bool {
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
	ActionResign    Action = "resign"  // the leader, whose raft is blocked, goes silent so that another is elected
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
	RulePair         Rule = "pair"          // one more vote would make an even number, short of an odd target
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

// Raft is the part of *raft.Raft that the autopilot needs. Tests wrap it to inject faults. A wrapper
// should embed the *raft.Raft: without its Stats, AppliedIndex and CommitIndex no backlog is seen.
type Raft interface {
	State() raft.RaftState
	CurrentTerm() uint64
	LastIndex() uint64
	LeaderWithID() (raft.ServerAddress, raft.ServerID)
	GetConfiguration() raft.ConfigurationFuture
	RegisterObserver(*raft.Observer)
	DeregisterObserver(*raft.Observer)

	Barrier(timeout time.Duration) raft.Future
	VerifyLeader() raft.Future
	AddVoter(id raft.ServerID, address raft.ServerAddress, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	AddNonvoter(id raft.ServerID, address raft.ServerAddress, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	DemoteVoter(id raft.ServerID, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	RemoveServer(id raft.ServerID, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	LeadershipTransferToServer(id raft.ServerID, address raft.ServerAddress) raft.Future
}

// A Delegate tells the autopilot what the application knows and raft does not. Only the leader
// calls it. Its methods may be called concurrently, and may call State.
type Delegate interface {
	// Config returns the current settings, which should be the same on every server.
	Config(context.Context) (Config, error)
	// KnownServers returns every server that should be in the cluster, this one included, in any
	// order. While it is unsure it should return an error: the autopilot then changes nothing.
	KnownServers(context.Context) ([]Server, error)
	// RemoveFailedServer is called before a listed server is removed from raft's configuration.
	// The Delegate should stop listing it until it returns. An error holds the removal.
	RemoveFailedServer(context.Context, Server) error
}

// A Notifier is a Delegate that tells when its answers change, so that the autopilot need not wait
// for its next poll.
type Notifier interface {
	// Changed returns a channel that is closed, or receives a value, at the next change. It is
	// called again before each read.
	Changed() <-chan struct{}
}

// A Mirror is a Delegate whose list may be raft's own configuration.
type Mirror interface {
	// MirrorsRaft reports whether a server leaves the list only as it leaves raft. A removal then does
	// not wait for the Delegate to drop the server.
	MirrorsRaft() bool
}

// A Declarer is a Delegate that may have no failure detector. Only forecasts ask.
type Declarer interface {
	// Declared reports whether a server that stops stays listed as it is, until somebody changes the list.
	Declared() bool
}

// A Hook does the application's own work when a server joins or leaves. It runs on the leader.
//
// It must be idempotent: it is called until it succeeds, and again by each new leader. It may take
// as long as it needs, and must stop when ctx ends, as another leader may be at work by then. While
// it fails or runs it holds that server alone. Within one term and one Run, no two hooks for
// a server overlap.
type Hook func(ctx context.Context, server Server, others []Server) error

// A Monitor tells the leader what the other members reply. Package monitor has one that listens to
// raft's own traffic, and one that polls an RPC of the application's.
//
// A Monitor may also be an [Attacher], a [StandingMonitor], a [DiskMonitor] and a [Locator]. The one from
// monitor.Wrap is all four, so a type that wraps it must embed the *monitor.Monitor, and not this interface.
type Monitor interface {
	// Watch reports every reply until ctx ends, which it does with this server's leadership.
	// A member with no report for LastContactThreshold is not answering.
	Watch(ctx context.Context, r Reporter)
}

// An Attacher is a Monitor or a Delegate that needs to know about the server that it runs on.
type Attacher interface {
	// Attach is called once, by New, which fails if it returns an error.
	Attach(Local) error
}

// Local is the server that an autopilot runs on, whether it leads or not. Its methods are safe for
// concurrent use and do not wait.
type Local interface {
	// Members returns raft's latest configuration. The slice must not be changed.
	Members() []raft.Server
	// RaftState returns what raft's State does.
	RaftState() raft.RaftState
	// Leader returns the leader that raft names, if any, and raft's term.
	Leader() (id raft.ServerID, term uint64)
	// HeartbeatTimeout returns raft's.
	HeartbeatTimeout() time.Duration
	// Transferring reports whether raft was transferring leadership when it was last asked, and asks again.
	Transferring() bool
	// TriggerHeartbeats has raft send its next heartbeats now, if this server leads.
	TriggerHeartbeats()
	// AfterShutdown has f called when raft shuts down. It must not wait.
	AfterShutdown(f func())
	// Backlog returns this server's Stats.Backlogged and Stats.BacklogKnown.
	Backlog() (backlogged, known bool)
	// Replaying returns this server's Stats.Replaying.
	Replaying() bool
	// FSMProgress returns this server's Stats.FSMProgress. It costs a call of raft's Stats.
	FSMProgress() uint64
	// RecordStep shows a change that the application has made by itself among the autopilot's Steps.
	RecordStep(Step)
}

// A StandingMonitor is a Monitor that knows things about its own server. Its methods must not wait.
type StandingMonitor interface {
	// Standing returns what the Monitor knows. The autopilot adds the term and the last entry, and drops
	// Unreachable, EmptyVoters and Reason while there is a leader.
	Standing() Standing
	// StandingChanged returns a channel that is closed at the next change of the Standing.
	StandingChanged() <-chan struct{}
}

// A DiskMonitor is a Monitor that lets a leader give way whose disk hangs or is slow, or whose raft is blocked by its FSM.
// Its methods must not wait.
type DiskMonitor interface {
	// WritingSince returns when the write to the log store that is under way began, or zero if there is none.
	WritingSince() time.Time
	// WriteTime returns this server's Stats.WriteTime.
	WriteTime() time.Duration
	// CheckDisks has the other members asked for a durable write within limit, again and again, and their
	// answers reported as Stats.DiskWorks. A limit of 0 ends that.
	CheckDisks(limit time.Duration)
	// Silence has this leader send nothing until ctx ends.
	Silence(ctx context.Context)
}

// A Locator is a Monitor that can call a server at an address of the autopilot's choice. With one, a wrong
// address in the list costs no vote.
type Locator interface {
	// Locate reports whether the server answers at the address. It may wait for as long as a call takes.
	Locate(id raft.ServerID, address raft.ServerAddress) bool
}

// A Reporter is the autopilot's side of a Monitor. Its methods are safe for concurrent use and do
// not wait.
type Reporter interface {
	// Members returns the members other than the leader. The slice must not be changed.
	Members() []raft.Server
	// Interval returns how often a member should be heard from to count as answering throughout.
	Interval() time.Duration
	// Report records that the member was asked at its address, and what it replied. A report with
	// an empty id is about the leader itself, and only its Unprotected counts.
	Report(id raft.ServerID, address raft.ServerAddress, reply Stats)
}

// Stats is what one reply tells of a server.
type Stats struct {
	// ID is who replied, if the reply tells. The reply counts for no other member.
	ID raft.ServerID
	// Address is where the server says it is, if the reply tells.
	Address raft.ServerAddress
	// Term is the server's raft term.
	Term uint64
	// LastIndex is the last entry that the server shares with the leader, or 0 if none is known.
	LastIndex uint64
	// Loading is true while it installs a snapshot.
	Loading bool
	// FailedLoads is how many snapshots in a row it has been sent and has not installed.
	FailedLoads int
	// Outpaced is true if the log that it needed has been compacted while it was loading a snapshot or catching up.
	Outpaced bool
	// WriteTime is how long its recent writes to the log store have taken, or 0 if that is not known.
	WriteTime time.Duration
	// StalledFor is how long it has stored nothing while it was sent entries, or 0 if that is not known.
	StalledFor time.Duration
	// Backlogged is true while committed entries have waited for its FSM for more than half a second.
	Backlogged bool
	// BacklogKnown is true if Backlogged would tell of one. Unless it is for most voters, a leader takes
	// its own backlog for the sign of a busy cluster, and gives way only if its FSM is stuck.
	BacklogKnown bool
	// FSMProgress is an index such that its FSM has been seen at work since that entry was queued for it, or 0 if
	// that is not told. It need only keep up with barriers and configurations. A proof waits for it.
	FSMProgress uint64
	// StartID is made anew at each start of the server's process. A change is a break in its health.
	StartID string
	// Replaying is true from its start until its FSM has applied the log that it started with.
	Replaying bool
	// Empty is true if it started with no state, and no leader has brought it up to date since.
	Empty bool
	// DiskWorks is true if it has just made the durable write that DiskMonitor.CheckDisks asks for.
	DiskWorks bool
	// Unprotected says which protection is off on that server and how to turn it on, if one is.
	Unprotected string
	// Age is how old the figures are, if they come from a cache. The server is heard from as of then,
	// so that old figures do not pass for the fresh reply that a change of votes waits for.
	Age time.Duration
}
