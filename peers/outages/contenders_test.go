package outages_test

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
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

type contender struct {
	name  string
	setUp func(*world, *cluster.Options)
}

var contenders = [...]contender{{"raft alone", alone}, {"hashicorp/raft-autopilot", withPeer}, {"this autopilot", withOurs}}

// alone gives raft its transport and its stores as they are. A node must have an autopilot, which never runs.
func alone(w *world, o *cluster.Options) {
	o.Unmanaged = w.ids
	o.Monitor = func(*cluster.Node) autopilot.Monitor { return unused{} }
	o.SetUp = func(id raft.ServerID, wiring *cluster.Wiring) error {
		wiring.Monitor = monitor.Wrap(wiring.Transport)
		life, end := context.WithCancel(context.Background())
		w.endPipelines[id] = end
		wiring.Transport = mortal{wiring.Transport.(transport), life}
		return nil
	}
}

type transport interface {
	raft.Transport
	raft.WithPreVote
	raft.WithClose
}

// A mortal transport closes its pipelines when its process is killed. One that has deadlocked
// (hashicorp/raft#612) would keep raft from shutting down.
type mortal struct {
	transport
	life context.Context
}

func (m mortal) AppendEntriesPipeline(id raft.ServerID, at raft.ServerAddress) (raft.AppendPipeline, error) {
	p, err := m.transport.AppendEntriesPipeline(id, at)
	if err == nil {
		context.AfterFunc(m.life, func() { _ = p.Close() }) // raft may have closed it
	}
	return p, err
}

type unused struct{}

func (unused) Watch(context.Context, autopilot.Reporter) {}

// withOurs is the README's set-up, at the default settings.
func withOurs(w *world, o *cluster.Options) {
	o.Delegate = func(n *cluster.Node, _ *cluster.List) autopilot.Delegate { return &gossip{world: w, self: n} }
}

// gossip is one server's list. It forgets a failed server when it is told to, until that is back.
type gossip struct {
	world     *world
	self      *cluster.Node
	forgotten sync.Map
}

func (*gossip) Config(context.Context) (autopilot.Config, error) {
	return autopilot.DefaultConfig(), nil
}

func (g *gossip) KnownServers(context.Context) (list []autopilot.Server, _ error) {
	for _, id := range g.world.ids {
		s := autopilot.Server{ID: id, Address: raft.ServerAddress(id + ":8300"), Status: autopilot.StatusFailed}
		if !g.world.failed(id, g.self.ID) {
			s.Status = autopilot.StatusAlive
			g.forgotten.Delete(id)
		}
		if _, forgotten := g.forgotten.Load(id); !forgotten {
			list = append(list, s)
		}
	}
	return list, nil
}

func (g *gossip) RemoveFailedServer(_ context.Context, s autopilot.Server) error {
	g.forgotten.Store(s.ID, true)
	return nil
}

// withPeer wires the peer as Consul does: it runs on the leader, which adds the servers that gossip finds alive, and
// asks each for its statistics. The settings are Consul's defaults, but for a MinQuorum of 3 as ours has.
func withPeer(w *world, o *cluster.Options) {
	alone(w, o)
	o.Delegate = func(n *cluster.Node, l *cluster.List) autopilot.Delegate {
		go (&consul{gossip{world: w, self: n}}).run()
		return l
	}
}

type consul struct{ gossip gossip }

func (c *consul) run() {
	r := c.gossip.self.Raft
	var pilot *peer.Autopilot
	for stop := func() {}; ; time.Sleep(250 * time.Millisecond) {
		switch leads := c.gossip.self.Up() && r.State() == raft.Leader; {
		case leads && pilot == nil:
			ctx, cancel := context.WithCancel(context.Background())
			pilot, stop = peer.New(r, c, peer.WithLogger(hclog.NewNullLogger())), cancel
			pilot.Start(ctx)
			go c.addAlive(ctx, pilot)
		case !leads:
			stop()
			pilot = nil
			if !c.gossip.self.Up() {
				return
			}
		}
	}
}

func (c *consul) addAlive(ctx context.Context, pilot *peer.Autopilot) {
	for ; ctx.Err() == nil; time.Sleep(time.Second) {
		members := c.gossip.self.Raft.GetConfiguration().Configuration().Servers
		for id, s := range c.KnownServers() {
			if s.NodeStatus == peer.NodeAlive && !slices.ContainsFunc(members, func(m raft.Server) bool { return m.ID == id }) {
				_ = pilot.AddServer(s) // the next round tries again
			}
		}
	}
}

func (*consul) AutopilotConfig() *peer.Config {
	return &peer.Config{
		CleanupDeadServers: true, MinQuorum: 3, MaxTrailingLogs: 250,
		LastContactThreshold: 200 * time.Millisecond, ServerStabilizationTime: 10 * time.Second,
	}
}

func (*consul) NotifyState(*peer.State) {}

func (c *consul) RemoveFailedServer(s *peer.Server) { c.gossip.forgotten.Store(s.ID, true) }

func (c *consul) KnownServers() map[raft.ServerID]*peer.Server {
	list, _ := c.gossip.KnownServers(context.Background()) // it does not fail
	known := map[raft.ServerID]*peer.Server{}
	for _, s := range list {
		known[s.ID] = &peer.Server{
			ID: s.ID, Address: s.Address, NodeStatus: peer.NodeStatus(s.Status.String()), NodeType: peer.NodeVoter, IsLeader: s.ID == c.gossip.self.ID,
		}
	}
	return known
}

func (c *consul) FetchServerStats(_ context.Context, servers map[raft.ServerID]*peer.Server) map[raft.ServerID]*peer.ServerStats {
	stats, w := map[raft.ServerID]*peer.ServerStats{}, c.gossip.world.started()
	for id := range servers {
		if w == nil || !w.Connected(c.gossip.self.ID, id) {
			continue
		}
		r := w.Node(id).Raft
		term, _ := strconv.ParseUint(r.Stats()["last_log_term"], 10, 64) // raft has written it
		stats[id] = &peer.ServerStats{LastTerm: term, LastIndex: r.LastIndex()}
		if id != c.gossip.self.ID {
			stats[id].LastContact = time.Since(r.LastContact())
		}
	}
	return stats
}
