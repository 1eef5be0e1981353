package main

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	peer "github.com/hashicorp/raft-autopilot"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A manager is one library at work on the leader of a cluster.
type manager interface {
	join(id raft.ServerID)
	kill(id raft.ServerID)
	healthy(id raft.ServerID) bool
}

// A contender starts a manager that runs until ctx ends.
type contender func(ctx context.Context, c *cluster.Cluster, running *sync.WaitGroup) manager

// The contenders, by position.
const (
	atDefaults = iota
	at100ms
	oursAt
)

const quickInterval = 100 * time.Millisecond

var (
	peerOptions = [...][]peer.Option{at100ms: {peer.WithUpdateInterval(quickInterval), peer.WithReconcileInterval(quickInterval)}}
	contenders  = [...]contender{startPeer(peerOptions[atDefaults]...), startPeer(peerOptions[at100ms]...), startOurs}
)

// manage starts a cluster of real raft nodes, which is the same for every contender.
func manage(t cluster.TB, start contender, ids ...raft.ServerID) (*cluster.Cluster, manager) {
	c := cluster.Start(t, cluster.Options{
		Servers: cluster.Servers(ids...), Unmanaged: append(slices.Clone(ids), "new"),
		Config: func(c *autopilot.Config) {
			c.LastContactThreshold, c.ServerStabilizationTime = threshold, stabilization
		},
	})
	ctx, cancel := context.WithCancel(context.Background())
	running := new(sync.WaitGroup)
	t.Cleanup(func() { cancel(); running.Wait() })
	return c, start(ctx, c, running)
}

type ours struct {
	c     *cluster.Cluster
	pilot *autopilot.Autopilot
}

func startOurs(ctx context.Context, c *cluster.Cluster, running *sync.WaitGroup) manager {
	o := &ours{c: c, pilot: c.Leader().Autopilot}
	running.Go(func() { _ = o.pilot.Run(ctx) }) // a trial that goes wrong times out
	return o
}

func (o *ours) join(id raft.ServerID) { o.c.Add(cluster.Servers(id)[0]) }
func (o *ours) kill(id raft.ServerID) { o.c.Kill(id) }

func (o *ours) healthy(id raft.ServerID) bool {
	state, _ := o.pilot.State()
	s, _ := state.Server(id)
	return s.Healthy
}

// theirs is the peer and its ApplicationIntegration, with statistics that cost no round trip.
type theirs struct {
	c     *cluster.Cluster
	pilot *peer.Autopilot
}

func startPeer(options ...peer.Option) contender {
	return func(ctx context.Context, c *cluster.Cluster, running *sync.WaitGroup) manager {
		p := &theirs{c: c}
		p.pilot = peer.New(c.Leader().Raft, p, append([]peer.Option{peer.WithLogger(hclog.NewNullLogger())}, options...)...)
		p.pilot.Start(ctx)
		running.Go(func() { <-ctx.Done(); <-p.pilot.Stop() })
		return p
	}
}

func (p *theirs) join(id raft.ServerID) {
	_ = p.pilot.AddServer(&peer.Server{ID: id, Address: p.c.Add(cluster.Servers(id)[0]).Address}) // or the trial times out
}

// kill gives the peer a failure detector that knows at once. Ours gets no such help.
func (p *theirs) kill(id raft.ServerID) {
	p.c.Kill(id)
	p.c.List.SetStatus(autopilot.StatusFailed, id)
}

func (p *theirs) healthy(id raft.ServerID) bool {
	h := p.pilot.GetServerHealth(id)
	return h != nil && h.Healthy
}

func (*theirs) AutopilotConfig() *peer.Config {
	return &peer.Config{
		CleanupDeadServers: true, MinQuorum: 3, MaxTrailingLogs: 250, LastContactThreshold: threshold, ServerStabilizationTime: stabilization,
	}
}

func (p *theirs) NotifyState(*peer.State)           {}
func (p *theirs) RemoveFailedServer(s *peer.Server) { p.c.List.Drop(s.ID) }

// KnownServers leaves out a server that has left, which is the peer's quickest way to remove it.
func (p *theirs) KnownServers() map[raft.ServerID]*peer.Server {
	list, _ := p.c.List.KnownServers(context.Background()) // it does not fail
	known := map[raft.ServerID]*peer.Server{}
	for _, s := range list {
		if s.Status != autopilot.StatusLeft {
			known[s.ID] = &peer.Server{
				ID: s.ID, Address: s.Address, NodeStatus: peer.NodeStatus(s.Status.String()), NodeType: peer.NodeVoter,
				IsLeader: p.c.Node(s.ID).Raft.State() == raft.Leader,
			}
		}
	}
	return known
}

func (p *theirs) FetchServerStats(_ context.Context, servers map[raft.ServerID]*peer.Server) map[raft.ServerID]*peer.ServerStats {
	stats := map[raft.ServerID]*peer.ServerStats{}
	for id := range servers {
		if n := p.c.Node(id); n.Up() {
			term, _ := strconv.ParseUint(n.Raft.Stats()["last_log_term"], 10, 64)
			stats[id] = &peer.ServerStats{LastTerm: term, LastIndex: n.Raft.LastIndex()}
			if n.Raft.State() != raft.Leader {
				stats[id].LastContact = time.Since(n.Raft.LastContact())
			}
		}
	}
	return stats
}
