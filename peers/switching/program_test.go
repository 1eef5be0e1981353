package switching

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A program is an application written against raft-autopilot, on real raft nodes. Each ID is one
// letter, and a leads at first.
type program struct {
	t      *testing.T
	nodes  *cluster.Cluster
	pilots map[raft.ServerID]*autopilot.Autopilot
	ended  chan struct{}

	mu       sync.Mutex
	config   autopilot.Config
	known    map[raft.ServerID]autopilot.Server
	unaware  raft.ServerID // a server that is missing from its own list
	cutOff   raft.ServerID // a server that says it has lost the leader
	hang     bool          // raft never answers a promotion
	notified func(*autopilot.Autopilot)
	updates  int
	released []raft.ServerID
	promoted []raft.ServerID
}

func ids(letters string) (ids []raft.ServerID) {
	for _, letter := range letters {
		ids = append(ids, raft.ServerID(letter))
	}
	return ids
}

// boot starts and lists the voters. No autopilot runs yet.
func boot(t *testing.T, voters string) *program {
	p := &program{
		t: t, pilots: map[raft.ServerID]*autopilot.Autopilot{}, ended: make(chan struct{}), known: map[raft.ServerID]autopilot.Server{},
		config: autopilot.Config{
			CleanupDeadServers: true, MinQuorum: 3, MaxTrailingLogs: 250,
			LastContactThreshold: 500 * time.Millisecond, ServerStabilizationTime: 10 * time.Second,
		},
		nodes: cluster.Start(t, cluster.Options{
			Servers: cluster.Servers(ids(voters)...), Unmanaged: ids("abcdefgh"),
			Raft: func(c *raft.Config) { c.CommitTimeout = time.Second }, // fewer idle appends to simulate
		}),
	}
	for time.Sleep(time.Second); p.nodes.Leader().ID != "a"; time.Sleep(2 * time.Second) {
		_ = p.nodes.Leader().Raft.LeadershipTransferToServer("a", p.nodes.Node("a").Address).Error() // the loop checks
	}
	for _, id := range ids(voters) {
		p.list(id)
	}
	t.Cleanup(func() {
		close(p.ended)
		for _, pilot := range p.pilots {
			<-pilot.Stop()
		}
	})
	return p
}

// start starts a server's autopilot, as the application does when that server is elected.
func (p *program) start(id raft.ServerID, options ...autopilot.Option) *autopilot.Autopilot {
	d := &delegate{program: p, self: id}
	options = append([]autopilot.Option{autopilot.WithLogger(hclog.NewNullLogger())}, options...)
	d.pilot = autopilot.New(watchedRaft{p.nodes.Node(id).Raft, p}, d, options...)
	p.pilots[id] = d.pilot
	d.pilot.Start(context.Background())
	return d.pilot
}

// settle starts a's autopilot and lets it run in.
func (p *program) settle(options ...autopilot.Option) *autopilot.Autopilot {
	pilot := p.start("a", options...)
	time.Sleep(15 * time.Second)
	return pilot
}

func (p *program) change(edit func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	edit()
}

func (p *program) record(id raft.ServerID) autopilot.Server {
	return autopilot.Server{
		ID: id, Name: "node-" + string(id), Address: p.nodes.Node(id).Address, NodeStatus: autopilot.NodeAlive, NodeType: autopilot.NodeVoter,
	}
}

func (p *program) list(id raft.ServerID) { p.change(func() { p.known[id] = p.record(id) }) }

func (p *program) edit(letters string, edit func(*autopilot.Server)) {
	p.change(func() {
		for _, id := range ids(letters) {
			s := p.known[id]
			edit(&s)
			p.known[id] = s
		}
	})
}

func (p *program) mark(letters string, status autopilot.NodeStatus) {
	p.edit(letters, func(s *autopilot.Server) { s.NodeStatus = status })
}

func (p *program) forget(letters string) {
	p.change(func() {
		for _, id := range ids(letters) {
			delete(p.known, id)
		}
	})
}

func (p *program) fail(letters string) {
	p.nodes.Kill(ids(letters)...)
	p.mark(letters, autopilot.NodeFailed)
}

// launch starts a node, and neither lists nor adds it.
func (p *program) launch(id raft.ServerID) *autopilot.Server {
	p.nodes.Add(cluster.Servers(id)[0])
	s := p.record(id)
	return &s
}

func (p *program) join(letters string) {
	for _, id := range ids(letters) {
		s := p.launch(id)
		p.list(id)
		require.NoError(p.t, p.pilots["a"].AddServer(s))
	}
}

func (p *program) leader() *cluster.Node {
	for _, n := range p.nodes.Nodes() {
		if n.Up() && n.Raft.State() == raft.Leader {
			return n
		}
	}
	return nil
}

// after waits, and describes raft's configuration as in "abc+d": the voters, and any non-voters.
func (p *program) after(d time.Duration) string {
	time.Sleep(d)
	leader := p.leader()
	if leader == nil {
		return "no leader"
	}
	var voters, others []byte
	for _, m := range leader.Raft.GetConfiguration().Configuration().Servers {
		if m.Suffrage == raft.Voter {
			voters = append(voters, m.ID...)
		} else {
			others = append(others, m.ID...)
		}
	}
	slices.Sort(voters)
	if slices.Sort(others); len(others) > 0 {
		return fmt.Sprintf("%s+%s", voters, others)
	}
	return string(voters)
}

// show formats one of the program's fields under its lock.
func show[T any](p *program, field *T) string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return fmt.Sprint(*field)
}

type delegate struct {
	*program
	self  raft.ServerID
	pilot *autopilot.Autopilot
}

func (d *delegate) AutopilotConfig() *autopilot.Config {
	d.mu.Lock()
	defer d.mu.Unlock()
	config := d.config
	return &config
}

func (d *delegate) NotifyState(*autopilot.State) {
	var notified func(*autopilot.Autopilot)
	if d.change(func() { d.updates++; notified = d.notified }); notified != nil {
		notified(d.pilot)
	}
}

func (d *delegate) KnownServers() map[raft.ServerID]*autopilot.Server {
	d.mu.Lock()
	defer d.mu.Unlock()
	known := map[raft.ServerID]*autopilot.Server{}
	for id, s := range d.known {
		if s.IsLeader = d.nodes.Node(id).Raft.State() == raft.Leader; id != d.self || id != d.unaware {
			known[id] = &s
		}
	}
	return known
}

func (d *delegate) RemoveFailedServer(s *autopilot.Server) {
	d.change(func() {
		delete(d.known, s.ID)
		d.released = append(d.released, s.ID)
	})
}

func (d *delegate) FetchServerStats(_ context.Context, servers map[raft.ServerID]*autopilot.Server) map[raft.ServerID]*autopilot.ServerStats {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := map[raft.ServerID]*autopilot.ServerStats{}
	for _, n := range d.nodes.Nodes() {
		if servers[n.ID] == nil || !n.Up() {
			continue
		}
		stats := &autopilot.ServerStats{LastIndex: n.Raft.LastIndex()}
		stats.LastTerm, _ = strconv.ParseUint(n.Raft.Stats()["last_log_term"], 10, 64)
		if n.ID == d.cutOff {
			stats.LastContact = time.Minute
		} else if n.Raft.State() != raft.Leader {
			stats.LastContact = time.Since(n.Raft.LastContact())
		}
		all[n.ID] = stats
	}
	return all
}

type watchedRaft struct {
	*raft.Raft
	p *program
}

func (r watchedRaft) AddVoter(id raft.ServerID, address raft.ServerAddress, prevIndex uint64, timeout time.Duration) raft.IndexFuture {
	r.p.mu.Lock()
	r.p.promoted = append(r.p.promoted, id)
	hang := r.p.hang
	r.p.mu.Unlock()
	if hang {
		return unanswered(r.p.ended)
	}
	return r.Raft.AddVoter(id, address, prevIndex, timeout)
}

type unanswered chan struct{}

func (f unanswered) Error() error { <-f; return raft.ErrRaftShutdown }
func (unanswered) Index() uint64  { return 0 }
