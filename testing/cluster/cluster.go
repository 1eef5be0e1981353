// Package cluster runs real raft nodes with autopilots in one process, and injects faults. Use it
// to test a Delegate or a Promoter.
//
// By default the nodes talk over raft's in-memory transport. Inside synctest.Test they then run in
// virtual time, so the default timeouts cost nothing. Options.Pipes runs there too, and has raft's
// network transport, whose heartbeats bypass the disk as they do in production. With Options.TCP the
// nodes use loopback sockets and real time.
//
// The methods that break and mend disks and state machines take any number of IDs. None means every
// node that there is, all at once. Such a fault replaces the earlier one of that disk or state
// machine, and stays with the ID until it is mended, through Restart, Move and Wipe. It does not
// keep a node from starting.
package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// TB is the part of testing.TB that a Cluster uses.
type TB interface {
	Helper()
	Cleanup(func())
	Fatalf(format string, args ...any)
}

// Options describe a cluster. The zero value gives three voters, a, b and c, with default settings.
type Options struct {
	// Servers are the first voters. Their addresses are filled in.
	Servers []autopilot.Server
	// Config changes the default Config of the List.
	Config func(*autopilot.Config)
	// TCP has the nodes talk over loopback sockets, which needs real time.
	TCP bool
	// Pipes has the nodes talk through raft's NetworkTransport over connections in memory, which
	// also works in virtual time.
	Pipes bool
	// Transport makes a node's transport on the connections of TCP or Pipes. The default is raft's
	// NetworkTransport. It must be a raft.WithPreVote and a raft.WithClose.
	Transport func(raft.StreamLayer) raft.Transport
	// SetUp takes the place of a node's calls of monitor.Wrap, WatchDisk and SetIdentity.
	SetUp func(raft.ServerID, *Wiring) error
	// UnwatchedDisks leaves out the calls of Monitor.WatchDisk and SetIdentity.
	UnwatchedDisks bool
	// Unformed has Start return before there is a leader, so that faults can hit the first election.
	Unformed bool
	// Raft changes raft's default configuration.
	Raft func(*raft.Config)
	// FSM makes the state machine of a node that starts. The default is a *raft.MockFSM.
	FSM func(raft.ServerID) raft.FSM
	// Delegate makes the Delegate of a node that starts. The default is the List, which is passed in.
	Delegate func(*Node, *List) autopilot.Delegate
	// Monitor makes the Monitor of a node that starts. The default listens to its transport.
	Monitor func(*Node) autopilot.Monitor
	// Autopilot is passed to autopilot.New.
	Autopilot []autopilot.Option
	// Unmanaged names the nodes that do not run their autopilot.
	Unmanaged []raft.ServerID
	// BeforeChange is called just before an autopilot's change reaches raft. It may inject a fault.
	BeforeChange func(Change)
	// BeforeBarrier is called just before an autopilot asks raft for a barrier, as it does to prove a step.
	BeforeBarrier func(*Node)
	// AfterStore is called when a node's disk has taken log entries or a snapshot, with the index and
	// the term of the last entry in them. It must not wait.
	AfterStore func(id raft.ServerID, index, term uint64)
	// Logger gets the autopilots' logs.
	Logger hclog.Logger
}

// Cluster is a set of nodes. A method that is misused, or that waits in vain, fails the test.
type Cluster struct {
	// List is the Delegate that the nodes share, unless Options.Delegate gives them another.
	List *List

	t       TB
	options Options
	net     *network
	started time.Time

	diskFaults, fsmFaults faults

	mu      sync.Mutex
	nodes   map[raft.ServerID]*Node
	changes []Change
}

// Servers returns a record for each ID, listed as alive.
func Servers(ids ...raft.ServerID) []autopilot.Server {
	servers := make([]autopilot.Server, len(ids))
	for i, id := range ids {
		servers[i] = autopilot.Server{ID: id, Status: autopilot.StatusAlive}
	}
	return servers
}

// Start bootstraps a cluster and waits until it has a leader. It is shut down when the test ends.
func Start(t TB, o Options) *Cluster {
	t.Helper()
	if o.TCP && o.Pipes {
		t.Fatalf("cluster: choose one of TCP and Pipes")
	}
	if o.Transport != nil && !o.TCP && !o.Pipes {
		t.Fatalf("cluster: Transport needs TCP or Pipes")
	}
	config := autopilot.DefaultConfig()
	if o.Config != nil {
		o.Config(&config)
	}
	if len(o.Servers) == 0 {
		o.Servers = Servers("a", "b", "c")
	}
	if o.Logger == nil {
		o.Logger = hclog.NewNullLogger()
	}
	c := &Cluster{
		List: NewList(config), t: t, options: o, net: newNetwork(o),
		started: time.Now(), nodes: map[raft.ServerID]*Node{},
	}
	t.Cleanup(c.close)

	var voters raft.Configuration
	var nodes []*Node
	for _, s := range o.Servers {
		n := c.Add(s)
		nodes = append(nodes, n)
		voters.Servers = append(voters.Servers, raft.Server{ID: n.ID, Address: n.Address})
	}
	for _, n := range nodes {
		// A node that the first leader has already reached needs no bootstrap.
		if err := n.Raft.BootstrapCluster(voters).Error(); !errors.Is(err, raft.ErrCantBootstrap) {
			c.check(err)
		}
	}
	if !o.Unformed {
		c.Leader()
	}
	return c
}

func (c *Cluster) close() {
	nodes := c.Nodes()
	for _, n := range nodes {
		n.kill()
	}
	for _, n := range nodes {
		<-n.stopped
	}
	c.net.close()
}

func (c *Cluster) check(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatalf("cluster: %v", err)
	}
}

// Add starts a node with an empty disk and lists it. The autopilot does the rest. It gets a new
// address, unless s has that of a node that was killed.
func (c *Cluster) Add(s autopilot.Server) *Node {
	c.t.Helper()
	c.mu.Lock()
	_, exists := c.nodes[s.ID]
	c.mu.Unlock()
	if exists {
		c.t.Fatalf("cluster: there already is a node %q", s.ID)
	}
	n := c.start(s.ID, s.Address, newDisk())
	s.Address = n.Address
	c.List.Set(s)
	return n
}

// Kill stops nodes at once, as a crash would. Their disks and their records in the List stay.
// It does not wait, so callbacks may use it.
func (c *Cluster) Kill(ids ...raft.ServerID) {
	c.t.Helper()
	for _, id := range ids {
		c.Node(id).kill()
	}
}

// Restart kills a node if it is up, and starts it again with its disk and its address.
func (c *Cluster) Restart(id raft.ServerID) *Node {
	c.t.Helper()
	old := c.stop(id)
	return c.start(id, old.Address, old.disk)
}

// Wipe restarts a node under the same ID and address with an empty disk.
func (c *Cluster) Wipe(id raft.ServerID) *Node {
	c.t.Helper()
	return c.start(id, c.stop(id).Address, newDisk())
}

// Move restarts a node with its disk at the address of a killed node, or at a new one if address is
// empty, and updates its record in the List.
func (c *Cluster) Move(id raft.ServerID, address raft.ServerAddress) *Node {
	c.t.Helper()
	n := c.start(id, address, c.stop(id).disk)
	c.List.Edit(id, func(s *autopilot.Server) { s.Address = n.Address })
	return n
}

// Recover follows the runbook for a lost quorum. It kills every node, starts one as a cluster of its own by
// raft.RecoverCluster, and wipes the others, which the autopilot then adds again.
func (c *Cluster) Recover(id raft.ServerID) *Node {
	c.t.Helper()
	nodes := c.Nodes()
	for _, n := range nodes {
		n.kill()
	}
	c.stop(id).disk.recovers = true
	for _, n := range nodes {
		if n.ID != id {
			c.Wipe(n.ID)
		}
	}
	return c.Restart(id)
}

func (c *Cluster) stop(id raft.ServerID) *Node {
	c.t.Helper()
	n := c.Node(id)
	n.kill()
	<-n.stopped
	return n
}

// Node returns the latest node that was started with an ID, whether it is up or not.
func (c *Cluster) Node(id raft.ServerID) *Node {
	c.t.Helper()
	c.mu.Lock()
	n := c.nodes[id]
	c.mu.Unlock()
	if n == nil {
		c.t.Fatalf("cluster: there is no node %q", id)
	}
	return n
}

// Nodes returns every node, up or not, sorted by ID.
func (c *Cluster) Nodes() []*Node {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.SortedFunc(maps.Values(c.nodes), func(a, b *Node) int { return cmp.Compare(a.ID, b.ID) })
}

// leader returns the node that leads in the highest term, or nil.
func (c *Cluster) leader() (leader *Node) {
	for _, n := range c.Nodes() {
		if n.Up() && n.Raft.State() == raft.Leader && (leader == nil || n.Raft.CurrentTerm() > leader.Raft.CurrentTerm()) {
			leader = n
		}
	}
	return leader
}

// Leader returns the node that leads, and waits up to a minute for there to be one.
func (c *Cluster) Leader() (leader *Node) {
	c.t.Helper()
	if !poll(time.Minute, func() bool { leader = c.leader(); return leader != nil }) {
		c.t.Fatalf("cluster: no leader within a minute\n%s", c)
	}
	return leader
}

// Followers returns the IDs of the other nodes that are up, once there is a leader.
func (c *Cluster) Followers() (ids []raft.ServerID) {
	c.t.Helper()
	leader := c.Leader()
	for _, n := range c.Nodes() {
		if n != leader && n.Up() {
			ids = append(ids, n.ID)
		}
	}
	return ids
}

// Wait returns the leader's State as soon as it meets a condition.
func (c *Cluster) Wait(within time.Duration, met func(autopilot.State) bool) (s autopilot.State) {
	c.t.Helper()
	if !poll(within, func() (ok bool) {
		if leader := c.leader(); leader != nil {
			var err error
			s, err = leader.Autopilot.State()
			ok = err == nil && met(s)
		}
		return ok
	}) {
		c.t.Fatalf("cluster: the condition was not met within %s\n%s", within, c)
	}
	return s
}

// State returns the leader's State, and waits up to a minute for there to be one.
func (c *Cluster) State() autopilot.State {
	c.t.Helper()
	return c.Wait(time.Minute, func(autopilot.State) bool { return true })
}

// WaitForVoters waits until exactly these servers vote, and all of them are healthy.
func (c *Cluster) WaitForVoters(within time.Duration, ids ...raft.ServerID) autopilot.State {
	c.t.Helper()
	ids = slices.Sorted(slices.Values(ids))
	return c.Wait(within, func(s autopilot.State) bool {
		return slices.Equal(s.With(autopilot.Voter), ids) && !slices.ContainsFunc(s.Servers, func(srv autopilot.ServerState) bool {
			return srv.Suffrage == autopilot.Voter && !srv.Healthy
		})
	})
}

func poll(within time.Duration, met func() bool) bool {
	for end := time.Now().Add(within); !met(); time.Sleep(10 * time.Millisecond) {
		if !time.Now().Before(end) {
			return false
		}
	}
	return true
}

// Apply writes a command through the leader. An error means that it may or may not be committed.
func (c *Cluster) Apply(command []byte) error {
	leader := c.leader()
	if leader == nil {
		return raft.ErrNotLeader
	}
	return leader.Raft.Apply(command, time.Second).Error()
}

// String describes the changes so far and the leader's State, for the message of a failing test.
// Raft's own timing is random, so a failure may not come back.
func (c *Cluster) String() string {
	var b strings.Builder
	for _, ch := range c.Changes() {
		fmt.Fprintf(&b, "%10s  %s: %s", ch.Time.Sub(c.started).Round(time.Millisecond), ch.By, ch)
		if ch.Err != nil {
			fmt.Fprintf(&b, " (%v)", ch.Err)
		}
		b.WriteByte('\n')
	}
	fmt.Fprintf(&b, "%10s  ", time.Since(c.started).Round(time.Millisecond))
	leader := c.leader()
	if leader == nil {
		b.WriteString("no leader\n")
		for _, n := range c.Nodes() {
			fmt.Fprintf(&b, "  %s in term %d, with %d entries and the members %v\n",
				n.Raft, n.Raft.CurrentTerm(), n.Raft.LastIndex(), n.Raft.GetConfiguration().Configuration().Servers)
		}
		return b.String()
	}
	s, err := leader.Autopilot.State()
	if err != nil {
		return fmt.Sprintf("%s%s leads: %v", &b, leader.ID, err)
	}
	fmt.Fprintf(&b, "%s leads in term %d. %s\n", s.Leader, s.Term, s.Problem)
	for _, srv := range s.Servers {
		fmt.Fprintf(&b, "  %s: %s, %s\n", srv.ID, srv.Suffrage, cmp.Or(srv.Reason, "healthy"))
	}
	for _, h := range s.Holds {
		fmt.Fprintf(&b, "  %v\n", h)
	}
	return b.String()
}
