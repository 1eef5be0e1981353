package switching

import (
	"context"
	"fmt"
	"slices"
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
	lock   chan struct{} // the application's, which its delegate takes; a mutex would stop virtual time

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

	fetchTime   time.Duration
	reportEvery time.Duration
	reports     map[raft.ServerID]report // if not nil, the statistics come from these
	asked       []raft.ServerID          // in the last call for statistics
	unreadable  error                    // what GetConfiguration fails with
	onRelease   func(raft.ServerID)

	editStats      func(statistics)
	calledLeader   raft.ServerID // listed with IsLeader, whoever leads
	lists, configs int           // calls of KnownServers and AutopilotConfig
}

func ids(letters string) (ids []raft.ServerID) {
	for _, letter := range letters {
		ids = append(ids, raft.ServerID(letter))
	}
	return ids
}

// boot starts and lists the voters. No autopilot runs yet.
func boot(t *testing.T, voters string) *program {
	return bootWith(t, voters, time.Second, true) // fewer idle appends to simulate
}

// bootWith sets how long an idle follower may not know that an entry has committed, and whether
// a leader that removes itself shuts down.
func bootWith(t *testing.T, voters string, commitTimeout time.Duration, shutsDown bool) *program {
	p := &program{
		t: t, pilots: map[raft.ServerID]*autopilot.Autopilot{}, known: map[raft.ServerID]autopilot.Server{},
		ended: make(chan struct{}), lock: make(chan struct{}, 1),
		config: autopilot.Config{
			CleanupDeadServers: true, MinQuorum: 3, MaxTrailingLogs: 250,
			LastContactThreshold: 500 * time.Millisecond, ServerStabilizationTime: 10 * time.Second,
		},
		nodes: cluster.Start(t, cluster.Options{
			Servers: cluster.Servers(ids(voters)...), Unmanaged: ids("abcdefgh"),
			Raft: func(c *raft.Config) { c.CommitTimeout, c.ShutdownOnRemove = commitTimeout, shutsDown },
			FSM:  func(raft.ServerID) raft.FSM { return new(fsm) },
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

// pilot makes a server's autopilot.
func (p *program) pilot(id raft.ServerID, options ...autopilot.Option) *autopilot.Autopilot {
	d := &delegate{program: p, self: id}
	options = append([]autopilot.Option{autopilot.WithLogger(hclog.NewNullLogger())}, options...)
	d.pilot = autopilot.New(watchedRaft{p.nodes.Node(id).Raft, p}, d, options...)
	p.pilots[id] = d.pilot
	return d.pilot
}

// start starts one, as the application does when that server is elected.
func (p *program) start(id raft.ServerID, options ...autopilot.Option) *autopilot.Autopilot {
	pilot := p.pilot(id, options...)
	pilot.Start(context.Background())
	return pilot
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

// locked runs f with the application's lock.
func (p *program) locked(f func()) {
	p.lock <- struct{}{}
	defer func() { <-p.lock }()
	f()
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
	slices.Sort(others)
	if len(others) > 0 {
		return fmt.Sprintf("%s+%s", voters, others)
	}
	return string(voters)
}

// read returns one of the program's fields under its lock.
func read[T any](p *program, field *T) T {
	p.mu.Lock()
	defer p.mu.Unlock()
	return *field
}

// show formats it.
func show[T any](p *program, field *T) string { return fmt.Sprint(read(p, field)) }

type delegate struct {
	*program
	self  raft.ServerID
	pilot *autopilot.Autopilot
}

func (d *delegate) AutopilotConfig() *autopilot.Config {
	d.locked(func() {})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.configs++
	config := d.config
	return &config
}

func (d *delegate) NotifyState(*autopilot.State) {
	var notified func(*autopilot.Autopilot)
	d.change(func() { d.updates++; notified = d.notified })
	if notified != nil {
		notified(d.pilot)
	}
}

func (d *delegate) KnownServers() map[raft.ServerID]*autopilot.Server {
	d.locked(func() {})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lists++
	known := map[raft.ServerID]*autopilot.Server{}
	for id, s := range d.known {
		s.IsLeader = id == d.calledLeader || d.calledLeader == "" && d.nodes.Node(id).Raft.State() == raft.Leader
		if id != d.self || id != d.unaware {
			known[id] = &s
		}
	}
	return known
}

func (d *delegate) RemoveFailedServer(s *autopilot.Server) {
	d.change(func() {
		delete(d.known, s.ID)
		d.released = append(d.released, s.ID)
		if d.onRelease != nil {
			go d.onRelease(s.ID)
		}
	})
}

type watchedRaft struct {
	*raft.Raft
	p *program
}

func (r watchedRaft) GetConfiguration() raft.ConfigurationFuture {
	r.p.mu.Lock()
	defer r.p.mu.Unlock()
	if r.p.unreadable != nil {
		return unread{r.p.unreadable}
	}
	return r.Raft.GetConfiguration()
}

type unread struct{ err error }

func (f unread) Error() error                    { return f.err }
func (unread) Index() uint64                     { return 0 }
func (unread) Configuration() raft.Configuration { return raft.Configuration{} }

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
