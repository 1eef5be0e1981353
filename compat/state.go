package autopilot

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
)

// ComputeState asks the delegate and the Promoter, and returns the State that an update would make
// of their answers. GetState and NotifyState do not see it. It needs no Start. It fails if the Config is
// nil, or if raft does not tell its configuration or its term.
func (a *Autopilot) ComputeState(ctx context.Context) (*State, error) {
	r := a.read()
	if r.err != nil {
		return nil, r.err
	}
	latest := a.takeSample(ctx, r.config, r.list, a.fetchLimit())
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return a.stateOf(r.config, r.list, latest), nil
}

// update makes a State of each sample that is due, until ctx ends. It has a goroutine of its own,
// so that a slow NotifyState delays no sample, and a stuck FetchServerStats no State.
func (a *Autopilot) update(ctx context.Context, updated func()) {
	s := &a.sampler
	takePoke(s.finished) // of an earlier run
	s.due.Store(true)
	s.prompt()
	overdue := time.NewTimer(a.sampleLifetime())
	defer overdue.Stop()
	for {
		select {
		case <-s.finished:
			if s.failed.Load() { // the last State stands until its sample is overdue
				updated()
				continue
			}
			overdue.Reset(a.sampleLifetime())
		case <-overdue.C:
			overdue.Reset(a.updateInterval)
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return
		}
		config, list := a.config.Load(), a.list.Load()
		if config == nil || list == nil {
			updated()
			continue
		}
		state := a.stateOf(config, list, s.sample.Load())
		a.state.Store(state)
		updated()
		a.app.NotifyState(state)
	}
}

// stateOf returns the State for the application. Unlike the core's, it can be made on a follower.
func (a *Autopilot) stateOf(config *Config, list *serverList, latest *sample) *State {
	var replies map[raft.ServerID]reply
	if latest != nil && time.Since(latest.at) < a.sampleLifetime() {
		replies = latest.replies
	}
	s := &State{Leader: a.leader(list), Servers: make(map[raft.ServerID]*ServerState, len(list.members))}
	last, now := a.GetState(), a.clock.Now()
	for _, m := range list.members {
		r, replied := replies[m.ID]
		srv := s.add(list.record(m.ID), m)
		status := statusOf(srv.Server.NodeStatus)
		srv.Stats, srv.Health = r.ServerStats, ServerHealth{
			Healthy:     r.inTouch && r.caughtUp && (status == core.StatusAlive || status == core.StatusUnknown),
			StableSince: now,
		}
		if was := last.Servers[m.ID]; was != nil {
			if !replied || r.gone && r.ServerStats == (ServerStats{}) {
				srv.Stats = was.Stats
			}
			if was.Health.Healthy == srv.Health.Healthy {
				srv.Health.StableSince = was.Health.StableSince
			}
		}
	}
	a.promoting.Lock()
	defer a.promoting.Unlock()
	s.complete(config, a.promoter)
	return s
}

// leader returns the one that raft knows, or else the one that the application names.
func (a *Autopilot) leader(list *serverList) raft.ServerID {
	if _, id := a.raft.LeaderWithID(); id != "" {
		return id
	}
	for _, m := range list.members {
		if list.records[m.ID].IsLeader {
			return m.ID
		}
	}
	return ""
}

// add puts a member into a State that has its Leader.
func (s *State) add(record *Server, m raft.Server) *ServerState {
	srv := &ServerState{Server: *record, State: RaftStaging}
	srv.Server.Address, srv.Server.IsLeader = m.Address, m.ID == s.Leader
	switch {
	case m.Suffrage == raft.Voter && m.ID == s.Leader:
		srv.State = RaftLeader
	case m.Suffrage == raft.Voter:
		srv.State = RaftVoter
	case m.Suffrage == raft.Nonvoter:
		srv.State = RaftNonVoter
	}
	s.Servers[m.ID] = srv
	return srv
}

// complete adds the totals, and what the Promoter has to say.
func (s *State) complete(config *Config, p Promoter) {
	s.Healthy = true
	healthyVoters := 0
	for _, id := range slices.Sorted(maps.Keys(s.Servers)) {
		srv := s.Servers[id]
		s.Healthy = s.Healthy && srv.Health.Healthy
		if srv.HasVotingRights() {
			s.Voters = append(s.Voters, id)
			if srv.Health.Healthy {
				healthyVoters++
			}
		}
		if ext := p.GetServerExt(config, srv); ext != nil {
			srv.Server.Ext = ext
		}
	}
	SortServers(s.Voters, s)
	s.FailureTolerance = max(0, quorum.Tolerance(len(s.Voters), healthyVoters))
	s.Ext = p.GetStateExt(config, s)
	for id, nodeType := range p.GetNodeTypes(config, s) {
		if srv := s.Servers[id]; srv != nil {
			srv.Server.NodeType = nodeType
		}
	}
}
