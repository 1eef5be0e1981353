package autopilot

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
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

// A promoterAdapter is the application's Promoter as the core's. It leaves node types to the
// built-in one, which goes by the read replicas that the delegateAdapter marks.
type promoterAdapter struct {
	core.DefaultPromoter
	a *Autopilot
}

// Propose shows the Promoter the core's State, which may be that of a forecast, and adds the
// changes it wants to the present voters.
func (p promoterAdapter) Propose(state core.State) core.Proposal {
	a := p.a
	voters := state.With(core.Voter)
	own, list := a.config.Load(), a.list.Load()
	if own == nil || list == nil { // the Promoter may count on its Config.Ext, so it cannot be asked
		return core.Proposal{Voters: voters, Keep: slices.Concat(voters, state.With(core.NonVoter))}
	}
	config := own.withPlanned(state.Config)
	s := p.translate(&state, list)

	a.promoting.Lock()
	defer a.promoting.Unlock()
	s.complete(config, a.promoter)
	changes := a.promoter.CalculatePromotionsAndDemotions(config, s)
	proposal := core.Proposal{Voters: without(append(voters, changes.Promotions...), changes.Demotions), Leader: changes.Leader}
	proposal.KeepUntil = a.longGraces(&state)
	failed := failedServers(&state, s)
	if due := failed.ids(); len(due) > 0 {
		proposal.Keep = without(due, a.promoter.FilterFailedServerRemovals(config, s, failed).ids())
	}
	return proposal
}

// withPlanned returns list with the settings that the core plans with, which a forecast may only suppose.
func (c *Config) withPlanned(planned core.Config) *Config {
	config := *c
	config.CleanupDeadServers, config.MaxTrailingLogs = planned.CleanupDeadServers, planned.MaxTrailingLogs
	config.ServerStabilizationTime = planned.ServerStabilizationTime
	if planned.MinQuorum != c.minQuorum() {
		config.MinQuorum = uint(planned.MinQuorum)
	}
	return &config
}

// translate returns the members with the core's verdicts. A Promoter compares StableSince with its
// own clock, so the times of a forecast are moved back to make its present the real one.
func (p promoterAdapter) translate(state *core.State, list *serverList) *State {
	var replies map[raft.ServerID]reply
	if latest := p.a.sampler.sample.Load(); latest != nil {
		replies = latest.replies
	}
	s := &State{Leader: state.Leader, Servers: make(map[raft.ServerID]*ServerState, len(state.Servers))}
	now := time.Now()
	for i := range state.Servers {
		from := &state.Servers[i]
		m := raft.Server{ID: from.ID, Address: from.RaftAddress, Suffrage: raft.Nonvoter}
		switch _, counted := list.records[from.ID]; {
		case from.Suffrage == core.NonMember, !counted: // it has joined since the list was read
			continue
		case from.Suffrage == core.Voter:
			m.Suffrage = raft.Voter
		}
		srv := s.add(list.record(from.ID), m)
		srv.Stats = replies[from.ID].ServerStats
		srv.Health = ServerHealth{Healthy: from.Healthy, StableSince: now.Add(-unchangedFor(state, from))}
	}
	return s
}

// unchangedFor returns how long a member's health has been what it is. A new leader's clocks start
// at zero, and a Promoter that wants only stable voters would ask to demote them all. So a voter that
// has been healthy since the election is credited with the stabilization that earned it its vote.
func unchangedFor(state *core.State, srv *core.ServerState) time.Duration {
	switch {
	case srv.Healthy && srv.Suffrage == core.Voter && srv.HealthySince.Sub(state.Elected) <= state.Config.LastContactThreshold:
		return state.Time.Sub(srv.HealthySince) + state.Config.ServerStabilizationTime
	case srv.Healthy:
		return state.Time.Sub(srv.HealthySince)
	case !srv.Answering:
		return state.Time.Sub(srv.SilentSince)
	case srv.Stale:
		return state.Time.Sub(srv.StaleSince)
	default:
		return 0
	}
}

func failedServers(state *core.State, s *State) *FailedServers {
	f := new(FailedServers)
	for i := range state.Servers {
		from := &state.Servers[i]
		switch srv := s.Servers[from.ID]; {
		case srv == nil:
		case from.Stale && srv.HasVotingRights():
			f.StaleVoters = append(f.StaleVoters, from.ID)
		case from.Stale:
			f.StaleNonVoters = append(f.StaleNonVoters, from.ID)
		case from.Failed && srv.HasVotingRights():
			f.FailedVoters = append(f.FailedVoters, &srv.Server)
		case from.Failed:
			f.FailedNonVoters = append(f.FailedNonVoters, &srv.Server)
		}
	}
	return f
}

func without(ids, dropped []raft.ServerID) []raft.ServerID {
	return slices.DeleteFunc(ids, func(id raft.ServerID) bool { return slices.Contains(dropped, id) })
}
