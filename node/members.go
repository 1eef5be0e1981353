package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	"github.com/hashicorp/serf/serf"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/gossip"
	"github.com/autopilot/autopilot/delegate/joins"
	"github.com/autopilot/autopilot/internal/signal"
)

// members is the autopilot's Delegate. Its list is gossip's, that of package joins or the application's. Its Config
// always comes from the store that the operator API edits.
type members struct {
	node      *Node
	list      autopilot.Delegate
	gossip    *gossip.Gossip // nil unless it is the list
	joins     *joins.Members // likewise
	joiner    *joins.Joiner
	joinStore *heldStore[[]byte]

	local  atomic.Pointer[autopilot.Local] // nil until the autopilot is there
	voters sync.Map                        // of the IDs that it has seen vote before they ran node
}

// startGossip comes before raft's start.
func (m *members) startGossip() error {
	n, o := m.node, &m.node.options
	keys := gossipKeysOf(o)
	options := gossip.Options{
		Self: n.self, Bind: o.GossipAddress, Advertise: hostOf(o.Address), Join: o.Join, Key: keys.first, OtherKeys: keys.others,
		Logger: n.hclog.Named("gossip"),
		Alone:  func() bool { return n.isMember() && len(n.pilot.Members()) == 1 },
		Tune: func(c *serf.Config) {
			c.MemberlistConfig.GossipVerifyOutgoing, c.MemberlistConfig.GossipVerifyIncoming = !keys.sendsPlain, !keys.acceptsPlain
			if o.GossipAddress == "" {
				c.MemberlistConfig.Transport = gossipTransport{n.port}
			}
		},
	}
	if o.GossipAddress == "" { // gossip binds nothing then, and advertises this port
		_, number, _ := net.SplitHostPort(n.port.address)
		options.Bind = net.JoinHostPort(n.port.bound().IP.String(), number)
	} else if o.Bind == "" && !isEveryInterface(o.GossipAddress) {
		options.Advertise = ""
	}
	m.gossip = gossip.New(options)
	m.list = m.gossip
	return m.gossip.Start(n.monitor)
}

// prepareJoins comes between raft's start and the autopilot's.
func (m *members) prepareJoins() (err error) {
	n := m.node
	var store joins.Store = valueStore{n, joinsKey}
	if n.options.JoinStore != nil {
		if store = n.options.JoinStore(n.raft); store == nil {
			return badOption("JoinStore", "it has returned nil")
		}
	}
	m.joinStore = &heldStore[[]byte]{n, store, func(r *restore) ([]byte, error) { return r.Joins, nil }}
	m.joins, err = joins.New(n.store, m.joinStore)
	m.list = m.joins
	return err
}

func (m *members) prepareJoiner() (err error) {
	n := m.node
	var seeds []string
	for _, address := range n.options.Join {
		seeds = append(seeds, "http://"+address)
	}
	m.joiner, err = joins.NewJoiner(m.joins, n.pilot, joins.JoinerOptions{
		Self: n.self, URL: "http://" + n.port.address, Seeds: seeds, Transport: n.peers, Logger: n.hclog.Named("joins"),
		Token: "node", // the Joiner is served only on node's port, which admits whom raft admits
	})
	return err
}

func (m *members) Config(ctx context.Context) (autopilot.Config, error) {
	c, _, err := m.node.store.Load(ctx)
	if held, _ := m.node.restoring(); held { // a Problem alone would still let the leader give way
		c.Paused = true
	}
	return c, err
}

// KnownServers vouches for the members that have yet to adopt node. Gossip takes them for failed, and one that was
// pruned would have no way back.
func (m *members) KnownServers(ctx context.Context) ([]autopilot.Server, error) {
	if held, _ := m.node.restoring(); held {
		return nil, errors.New("a backup is being restored")
	}
	servers, err := m.list.KnownServers(ctx)
	if err != nil || m.gossip == nil || m.node.options.ConfigStore != nil || m.node.adopted() {
		return servers, err
	}
	for _, member := range m.node.pilot.Members() {
		if member.Suffrage == raft.Voter {
			m.voters.Store(member.ID, true)
		}
	}
	for i, s := range servers {
		if _, gossips := m.gossip.Server(s.ID); !gossips {
			_, hasVoted := m.voters.Load(s.ID)
			servers[i].Status, servers[i].ReadReplica = autopilot.StatusAlive, !hasVoted
		}
	}
	return servers, nil
}

func (m *members) RemoveFailedServer(ctx context.Context, s autopilot.Server) error {
	return m.list.RemoveFailedServer(ctx, s)
}

// The list's optional abilities.

func (m *members) Changed() <-chan struct{} {
	if list, ok := m.list.(autopilot.Notifier); ok {
		return list.Changed()
	}
	return nil
}

func (m *members) MirrorsRaft() bool {
	list, ok := m.list.(autopilot.Mirror)
	return ok && list.MirrorsRaft()
}

func (m *members) Declared() bool {
	list, ok := m.list.(autopilot.Declarer)
	return ok && list.Declared()
}

func (m *members) Attach(local autopilot.Local) error {
	m.local.Store(&local)
	if list, ok := m.list.(autopilot.Attacher); ok {
		return list.Attach(local)
	}
	return nil
}

// ServerAddr lets raft elect a leader even if every server has moved. It falls back on raft's own address, as raft
// would after a warning for each call.
func (m *members) ServerAddr(id raft.ServerID) (raft.ServerAddress, error) {
	if list, ok := m.list.(raft.ServerAddressProvider); ok {
		if address, err := list.ServerAddr(id); err == nil {
			return address, nil
		}
	}
	if local := m.local.Load(); local != nil {
		for _, member := range (*local).Members() {
			if member.ID == id {
				return member.Address, nil
			}
		}
	}
	return "", fmt.Errorf("no address is known for %q", id)
}

// providesAddresses is known before the list is there.
func (o *Options) providesAddresses() bool {
	_, provides := o.Delegate.(raft.ServerAddressProvider)
	return provides || o.gossips()
}

// urlOf returns where a server takes this one's requests.
func (m *members) urlOf(id raft.ServerID) (string, error) {
	if m.joiner != nil {
		if url, err := m.joiner.URL(id); err == nil {
			return url, nil
		}
	}
	s := autopilot.Server{ID: id}
	if m.gossip != nil {
		s, _ = m.gossip.Server(id)
	} else {
		s.Address, _ = m.ServerAddr(id)
	}
	if address := m.addressOf(s); address != "" {
		return "http://" + address, nil
	}
	return "", fmt.Errorf("no address is known for requests to %q; it may not run package node yet", id)
}

func (m *members) addressOf(s autopilot.Server) string {
	switch peerAddress := m.node.options.PeerAddress; {
	case s.Address == "":
		return ""
	case m.gossip != nil && s.Tags[addressTag] != "":
		return s.Tags[addressTag]
	case peerAddress != nil:
		return peerAddress(s)
	default:
		return string(s.Address)
	}
}

// Leave takes this server out of the cluster for good, and returns nil once it has been removed. If ctx ends first,
// the removal still follows when the guard allows. Keep the server running until then, as its vote may be needed.
// A server that has left joins again if it is started again. For a restart, call only Close.
func (n *Node) Leave(ctx context.Context) error {
	m := n.members
	if m.gossip == nil && m.joiner == nil {
		return errors.New("the Delegate's list says who belongs; take this server off it, or retire it")
	}
	if err := n.pilot.HandOver(ctx); err != nil {
		return err
	}
	if m.gossip == nil {
		m.joiner.Leave()
	} else if err := m.gossip.Leave(); err != nil {
		return err
	}
	n.left.Store(true)
	for n.isMember() {
		if !signal.Sleep(ctx, 50*time.Millisecond) {
			return fmt.Errorf("%w: %w", errStillMember, ctx.Err())
		}
	}
	return nil
}

var errStillMember = errors.New("it has left, but is still a member; the leader's holds say why. Keep it running")

func (n *Node) isMember() bool {
	return slices.ContainsFunc(n.pilot.Members(), func(m raft.Server) bool { return m.ID == n.self.ID })
}

// shunLeadership hands over whenever this server is elected after it has left. It could neither remove itself nor,
// without gossip, add the replacement that its removal waits for.
func (n *Node) shunLeadership(ctx context.Context) {
	for signal.Sleep(ctx, time.Second) {
		if !n.left.Load() {
			continue
		}
		if err := n.pilot.HandOver(ctx); err != nil && ctx.Err() == nil {
			n.log.Warn("this server has left, and still leads", "error", err)
		}
	}
}
