package autopilot

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
)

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
	own, c := a.config.Load(), a.census.Load()
	if own == nil || c == nil { // the Promoter may count on its Config.Ext, so it cannot be asked
		return core.Proposal{Voters: voters, Keep: slices.Concat(voters, state.With(core.NonVoter))}
	}
	config := own.under(state.Config)
	s := p.translate(&state, c)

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

// under returns c with the settings that the core plans with, which a forecast may only suppose.
func (c *Config) under(planned core.Config) *Config {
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
func (p promoterAdapter) translate(state *core.State, c *census) *State {
	var replies map[raft.ServerID]reply
	if latest := p.a.surveyor.sample.Load(); latest != nil {
		replies = latest.replies
	}
	s := &State{Leader: state.Leader, Servers: make(map[raft.ServerID]*ServerState, len(state.Servers))}
	now := time.Now()
	for i := range state.Servers {
		from := &state.Servers[i]
		m := raft.Server{ID: from.ID, Address: from.RaftAddress, Suffrage: raft.Nonvoter}
		switch _, counted := c.records[from.ID]; {
		case from.Suffrage == core.NonMember, !counted: // it has joined since the census
			continue
		case from.Suffrage == core.Voter:
			m.Suffrage = raft.Voter
		}
		srv := s.add(c.record(from.ID), m)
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
