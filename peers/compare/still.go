package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	peer "github.com/hashicorp/raft-autopilot"

	"github.com/autopilot/autopilot"
)

// A stillApp is an application to which nothing happens, for either library at its default settings. All
// its answers are made beforehand, so that they cost neither library anything.
type stillApp struct {
	members []raft.Server
	ours    []autopilot.Server
	known   map[raft.ServerID]*peer.Server
	stats   map[raft.ServerID]*peer.ServerStats
	config  *peer.Config

	fetches, notifications atomic.Int64
}

func newStillApp(servers int) *stillApp {
	d := autopilot.DefaultConfig()
	a := &stillApp{known: map[raft.ServerID]*peer.Server{}, stats: map[raft.ServerID]*peer.ServerStats{}, config: &peer.Config{
		CleanupDeadServers: true, MinQuorum: 3, MaxTrailingLogs: d.MaxTrailingLogs,
		LastContactThreshold: d.LastContactThreshold, ServerStabilizationTime: d.ServerStabilizationTime,
	}}
	for i := range servers {
		m := raft.Server{ID: raft.ServerID(fmt.Sprint("server-", i)), Address: raft.ServerAddress(fmt.Sprint("host-", i, ":8300"))}
		a.members, a.ours = append(a.members, m), append(a.ours, autopilot.Server{ID: m.ID, Address: m.Address, Status: autopilot.StatusAlive})
		a.known[m.ID] = &peer.Server{ID: m.ID, Address: m.Address, NodeStatus: peer.NodeAlive, NodeType: peer.NodeVoter}
		a.stats[m.ID] = new(peer.ServerStats)
	}
	return a
}

// settle gives the figures that every server has from now on. It must come before a library starts.
func (a *stillApp) settle(leader raft.ServerID, term, index uint64) {
	a.known[leader].IsLeader = true
	for _, s := range a.stats {
		s.LastTerm, s.LastIndex = term, index
	}
}

func (a *stillApp) AutopilotConfig() *peer.Config                { return a.config }
func (a *stillApp) NotifyState(*peer.State)                      { a.notifications.Add(1) }
func (a *stillApp) RemoveFailedServer(*peer.Server)              {}
func (a *stillApp) KnownServers() map[raft.ServerID]*peer.Server { return a.known }

func (a *stillApp) FetchServerStats(_ context.Context, servers map[raft.ServerID]*peer.Server) map[raft.ServerID]*peer.ServerStats {
	a.fetches.Add(int64(len(servers) - 1)) // the leader's own need no call
	return a.stats
}

// A stillDelegate is the same application in our terms.
type stillDelegate struct{ app *stillApp }

func (stillDelegate) Config(context.Context) (autopilot.Config, error) {
	return autopilot.DefaultConfig(), nil
}
func (d stillDelegate) KnownServers(context.Context) ([]autopilot.Server, error) {
	return d.app.ours, nil
}
func (stillDelegate) RemoveFailedServer(context.Context, autopilot.Server) error { return nil }

// A stillRaft is a leader to which nothing happens. A real one with thousands of followers would spend
// the time that is being measured.
type stillRaft struct {
	autopilot.Raft // the calls that change something, of which there must be none
	raft.ConfigurationFuture
	members []raft.Server
	stats   map[string]string
}

const stillTerm, stillIndex = 1, 100

func (r *stillRaft) GetConfiguration() raft.ConfigurationFuture { return r }
func (r *stillRaft) Configuration() raft.Configuration          { return raft.Configuration{Servers: r.members} }
func (*stillRaft) Error() error                                 { return nil }
func (*stillRaft) State() raft.RaftState                        { return raft.Leader }
func (*stillRaft) CurrentTerm() uint64                          { return stillTerm }
func (*stillRaft) LastIndex() uint64                            { return stillIndex }
func (*stillRaft) AppliedIndex() uint64                         { return stillIndex }
func (*stillRaft) CommitIndex() uint64                          { return stillIndex }
func (r *stillRaft) Stats() map[string]string                   { return r.stats }
func (r *stillRaft) Leader() raft.ServerAddress                 { return r.members[0].Address }
func (*stillRaft) RegisterObserver(*raft.Observer)              {}
func (*stillRaft) DeregisterObserver(*raft.Observer)            {}
func (r *stillRaft) Barrier(time.Duration) raft.Future          { return r }

func (r *stillRaft) LeaderWithID() (raft.ServerAddress, raft.ServerID) {
	return r.members[0].Address, r.members[0].ID
}

// RemoveServer is asked only to see that raft's loop turns.
func (r *stillRaft) RemoveServer(raft.ServerID, uint64, time.Duration) raft.IndexFuture { return r }
