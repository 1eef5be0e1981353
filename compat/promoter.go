package autopilot

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// A Promoter decides who should vote and lead. It is asked again after each change, and the guard
// holds any step that would leave no working majority, or fewer voters than MinQuorum.
//
// Its methods are called one at a time, also for forecasts and while reconciliation is disabled.
// They must not wait, and must not edit the Config or the State.
type Promoter interface {
	// GetServerExt is called first, for each member. A result other than nil becomes its Server.Ext.
	GetServerExt(*Config, *ServerState) any
	// GetStateExt is called next, for State.Ext.
	GetStateExt(*Config, *State) any
	// GetNodeTypes completes a State. A server that it leaves out keeps the type that it is listed with.
	GetNodeTypes(*Config, *State) map[raft.ServerID]NodeType
	// CalculatePromotionsAndDemotions returns how the voters and the leader should change.
	CalculatePromotionsAndDemotions(*Config, *State) RaftChanges
	// FilterFailedServerRemovals is shown the servers that are stale or failed, and returns those
	// that may be pruned. With nil, none may.
	FilterFailedServerRemovals(*Config, *State, *FailedServers) *FailedServers
	// IsPotentialVoter reports whether a non-voter of this type is in reserve for a vote. Such a
	// server is not pruned while fewer than MinQuorum voters and reserves would remain.
	IsPotentialVoter(NodeType) bool
}

// RaftChanges is a Promoter's goal, as a difference from the State it was shown.
type RaftChanges struct {
	Promotions []raft.ServerID
	Demotions  []raft.ServerID
	// Leader is empty if any voter will do.
	Leader raft.ServerID
}

// FailedServers are the members that are up for pruning, each list sorted by ID.
type FailedServers struct {
	// The stale ones are missing from KnownServers.
	StaleNonVoters []raft.ServerID
	StaleVoters    []raft.ServerID
	// The failed ones are listed as failed or left, or as unknown while they do not answer.
	FailedNonVoters []*Server
	FailedVoters    []*Server
}

func (f *FailedServers) ids() []raft.ServerID {
	if f == nil {
		return nil
	}
	ids := slices.Concat(f.StaleNonVoters, f.StaleVoters)
	for _, s := range slices.Concat(f.FailedNonVoters, f.FailedVoters) {
		if s != nil {
			ids = append(ids, s.ID)
		}
	}
	return ids
}

// DefaultPromoter returns a StablePromoter.
func DefaultPromoter() Promoter { return new(StablePromoter) }

// StablePromoter wants every stable server to vote. Embed it to write only part of a Promoter.
type StablePromoter struct{}

// GetServerExt returns nil.
func (*StablePromoter) GetServerExt(*Config, *ServerState) any { return nil }

// GetStateExt returns nil.
func (*StablePromoter) GetStateExt(*Config, *State) any { return nil }

// GetNodeTypes calls every server a NodeVoter.
func (*StablePromoter) GetNodeTypes(_ *Config, s *State) map[raft.ServerID]NodeType {
	types := make(map[raft.ServerID]NodeType, len(s.Servers))
	for id := range s.Servers {
		types[id] = NodeVoter
	}
	return types
}

// CalculatePromotionsAndDemotions asks for the stable non-voters, sorted by ID, and for nothing else.
func (*StablePromoter) CalculatePromotionsAndDemotions(c *Config, s *State) RaftChanges {
	var changes RaftChanges
	now := time.Now()
	for id, srv := range s.Servers {
		if srv.State == RaftNonVoter && srv.Health.IsStable(now, s.ServerStabilizationTime(c)) {
			changes.Promotions = append(changes.Promotions, id)
		}
	}
	slices.Sort(changes.Promotions)
	return changes
}

// FilterFailedServerRemovals lets them all go.
func (*StablePromoter) FilterFailedServerRemovals(_ *Config, _ *State, failed *FailedServers) *FailedServers {
	return failed
}

// IsPotentialVoter accepts NodeVoter alone.
func (*StablePromoter) IsPotentialVoter(nodeType NodeType) bool { return nodeType == NodeVoter }
