package autopilot

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// ApplicationIntegration is the delegate: what the application knows and raft does not. Its methods
// may be called concurrently, and may call GetState.
type ApplicationIntegration interface {
	// AutopilotConfig returns the settings. While it returns nil, the autopilot changes nothing and makes no State.
	AutopilotConfig() *Config
	// NotifyState gets a State at every update interval, changed or not. It must not edit it.
	NotifyState(*State)
	// FetchServerStats asks the given servers how far they are, and should return when the context
	// ends. They include members that have left or that KnownServers no longer has. One that is left
	// out is unhealthy.
	FetchServerStats(context.Context, map[raft.ServerID]*Server) map[raft.ServerID]*ServerStats
	// KnownServers lists every server, this one included. A member that is missing is stale. While
	// the list is empty, the autopilot changes nothing.
	KnownServers() map[raft.ServerID]*Server
	// RemoveFailedServer is called just before a listed server is pruned. The application should
	// stop listing it.
	RemoveFailedServer(*Server)
}

// Config has the settings that the application stores.
type Config struct {
	// CleanupDeadServers allows stale and failed servers to be pruned.
	CleanupDeadServers bool
	// LastContactThreshold is the highest ServerStats.LastContact that is healthy.
	LastContactThreshold time.Duration
	// MaxTrailingLogs is how many entries a healthy server may lack.
	MaxTrailingLogs uint64
	// MinQuorum is the fewest voters that demoting and pruning may leave. 0 means 1.
	MinQuorum uint
	// ServerStabilizationTime is how long a server must be healthy before it gets a vote.
	ServerStabilizationTime time.Duration
	// Ext is passed to the Promoter unread.
	Ext any
}

// Server is the application's record of one server.
type Server struct {
	ID   raft.ServerID
	Name string
	// Address is raft's in a State. Only AddServer changes the address that raft has.
	Address     raft.ServerAddress
	NodeStatus  NodeStatus
	Version     string
	Meta        map[string]string
	RaftVersion int
	// IsLeader names the leader in a State while raft knows none.
	IsLeader bool

	// NodeType and Ext stay as the application gave them, unless the Promoter has others.
	NodeType NodeType
	Ext      any
}

// NodeStatus is the word of the application's failure detector. Any value but these four counts as NodeUnknown.
type NodeStatus string

// The statuses.
const (
	NodeUnknown NodeStatus = "unknown" // the statistics decide
	NodeAlive   NodeStatus = "alive"   // never pruned
	NodeFailed  NodeStatus = "failed"  // pruned at once, unless a monitor hears from it
	NodeLeft    NodeStatus = "left"    // pruned at once; also how a State shows a stale server
)

// NodeType is a Promoter's name for a kind of server.
type NodeType string

// NodeVoter is a server that votes or may. An empty NodeType counts as this one.
const NodeVoter NodeType = "voter"

// ServerStats is what a server says of its own raft.
type ServerStats struct {
	// LastContact is how long ago it heard from the leader. It is negative if it never has.
	LastContact time.Duration
	// LastTerm and LastIndex are those of the last entry in its log.
	LastTerm  uint64
	LastIndex uint64
}

// State is the cluster at one update.
type State struct {
	// Healthy is true if every member is healthy.
	Healthy bool
	// FailureTolerance is the number of healthy voters beyond a majority.
	FailureTolerance int
	// Servers has the members of raft's configuration.
	Servers map[raft.ServerID]*ServerState
	Leader  raft.ServerID
	// Voters are in the order of SortServers.
	Voters []raft.ServerID
	// Ext comes from Promoter.GetStateExt.
	Ext any
}

// ServerStabilizationTime returns the one in c. A new leader grants no discount on it.
func (*State) ServerStabilizationTime(c *Config) time.Duration { return c.ServerStabilizationTime }

// ServerState is one member in a State.
type ServerState struct {
	Server Server
	State  RaftState
	// Stats are the last that it gave, which are old if it is silent.
	Stats  ServerStats
	Health ServerHealth
}

// HasVotingRights reports whether s is the leader or another voter.
func (s *ServerState) HasVotingRights() bool { return s.State == RaftLeader || s.State == RaftVoter }

// RaftState is a server's place in raft's configuration.
type RaftState string

// The places a server can have.
const (
	RaftNone     RaftState = "none"
	RaftLeader   RaftState = "leader"
	RaftVoter    RaftState = "voter"
	RaftNonVoter RaftState = "non-voter"
	RaftStaging  RaftState = "staging"
)

// IsPotentialVoter is true for RaftLeader, RaftVoter and RaftStaging.
func (s RaftState) IsPotentialVoter() bool {
	return s == RaftLeader || s == RaftVoter || s == RaftStaging
}

// ServerHealth is the verdict on one member.
type ServerHealth struct {
	// Healthy means listed as alive or unknown, in contact with the leader, in its term and caught up.
	Healthy bool
	// StableSince is how far back the verdict has been the same.
	StableSince time.Time
}

// IsStable reports whether, at now, h has been healthy for minStableDuration. A nil h has not.
func (h *ServerHealth) IsStable(now time.Time, minStableDuration time.Duration) bool {
	return h != nil && h.Healthy && now.Sub(h.StableSince) >= minStableDuration
}

// SortServers puts ids in the order of ServerLessThan.
func SortServers(ids []raft.ServerID, s *State) {
	slices.SortFunc(ids, func(a, b raft.ServerID) int { return compareServers(a, b, s) })
}

// ServerLessThan reports whether id1 comes before id2. The leader is first, and the other voters
// come before the non-voters. Among equals, health decides, then the older StableSince, then the
// ID. A server that is not in s comes last.
func ServerLessThan(id1 raft.ServerID, id2 raft.ServerID, s *State) bool {
	return compareServers(id1, id2, s) < 0
}

func compareServers(id1, id2 raft.ServerID, s *State) int {
	a, b := s.Servers[id1], s.Servers[id2]
	if a == nil || b == nil {
		return cmp.Or(trueFirst(a != nil, b != nil), cmp.Compare(id1, id2))
	}
	return cmp.Or(
		trueFirst(a.State == RaftLeader, b.State == RaftLeader),
		trueFirst(a.HasVotingRights(), b.HasVotingRights()),
		trueFirst(a.Health.Healthy, b.Health.Healthy),
		a.Health.StableSince.Compare(b.Health.StableSince),
		cmp.Compare(id1, id2),
	)
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	default:
		return 1
	}
}
