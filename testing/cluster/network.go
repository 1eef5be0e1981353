package cluster

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// timeout is how long a call may take.
const timeout = 2 * time.Second

var (
	errDown    = errors.New("connection refused")
	errTimeout = errors.New("timed out")
)

// A network has the addresses of one cluster, who is at each, and the faults between them.
type network struct {
	tcp, pipes bool
	transport  func(raft.StreamLayer) raft.Transport // nil for raft's own
	calls      sync.WaitGroup                        // raft's Shutdown does not wait for those of a transfer

	mu         sync.Mutex
	changed    signal.Signal
	ports      map[raft.ServerAddress]*port // every address given out; nil ports in memory
	links      map[raft.ServerAddress]*link // the nodes that are up
	partitions [][]raft.ServerID
	cuts       map[[2]raft.ServerID]bool
	delays     map[raft.ServerID]time.Duration
}

func newNetwork(o Options) *network {
	return &network{
		tcp: o.TCP, pipes: o.Pipes, transport: o.Transport,
		ports: map[raft.ServerAddress]*port{}, links: map[raft.ServerAddress]*link{},
		cuts: map[[2]raft.ServerID]bool{}, delays: map[raft.ServerID]time.Duration{},
	}
}

func (n *network) change(edit func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	edit()
	n.changed.Raise()
}

func (n *network) close() {
	n.calls.Wait()
	for _, p := range n.ports {
		if p != nil {
			p.close()
		}
	}
}

// attach gives a node a transport at a free address of this network, or at a new one.
func (n *network) attach(id raft.ServerID, address raft.ServerAddress) (l *link, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if address == "" {
		address, err = n.newAddress(id)
		if err != nil {
			return nil, err
		}
	}
	p, known := n.ports[address]
	switch {
	case !known:
		return nil, fmt.Errorf("no node has had the address %q; leave it empty for a new one", address)
	case n.links[address] != nil:
		return nil, fmt.Errorf("%q is still up at %q", n.links[address].id, address)
	}

	l = &link{net: n, id: id}
	if n.tcp {
		l.socket = p.open()
	} else if n.pipes {
		l.socket = n.openPipes(address)
	}
	switch {
	case n.transport != nil:
		var able bool
		l.transport, able = n.transport(l.socket).(transport)
		if !able {
			l.socket.closeAll()
			return nil, errors.New("the Transport must be a raft.WithPreVote and a raft.WithClose")
		}
	case l.socket != nil:
		l.transport = raft.NewNetworkTransportWithLogger(l.socket, 3, timeout, hclog.NewNullLogger())
	default:
		_, l.inmem = raft.NewInmemTransportWithTimeout(address, timeout)
		l.transport = l.inmem
		for at, other := range n.links {
			l.inmem.Connect(at, other.inmem)
			other.inmem.Connect(address, l.inmem)
		}
		l.inmem.Connect(address, l.inmem) // raft may still have another member at this address
	}
	n.links[address] = l
	return l, nil
}

func (n *network) newAddress(id raft.ServerID) (raft.ServerAddress, error) {
	if n.tcp {
		p, err := listen()
		if err != nil {
			return "", err
		}
		address := raft.ServerAddress(p.listener.Addr().String())
		n.ports[address] = p
		return address, nil
	}
	for port := 8300; ; port++ {
		address := raft.ServerAddress(fmt.Sprintf("%s:%d", id, port))
		if _, taken := n.ports[address]; !taken {
			n.ports[address] = nil
			return address, nil
		}
	}
}

// awaitDelivery waits for as long as a message from one node to another takes.
func (n *network) awaitDelivery(from, to *link) error {
	var deadline <-chan time.Time
	for {
		n.mu.Lock()
		down, blocked, changed := from.down || to.down, n.blocked(from, to), n.changed.Next()
		delay := n.delays[from.id] + n.delays[to.id]
		n.mu.Unlock()
		switch {
		case down:
			return errDown
		case !blocked:
			time.Sleep(delay)
			return nil
		case deadline == nil:
			deadline = time.After(timeout)
		}
		select {
		case <-changed:
		case <-deadline:
			return errTimeout
		}
	}
}

func (n *network) blocked(from, to *link) bool {
	return from.frozen || to.frozen || n.cuts[[2]raft.ServerID{from.id, to.id}] ||
		slices.ContainsFunc(n.partitions, func(side []raft.ServerID) bool {
			return slices.Contains(side, from.id) != slices.Contains(side, to.id)
		})
}

type transport interface {
	raft.Transport
	raft.WithPreVote
	raft.WithClose
}

// A link is one node's real transport, behind the network's faults.
type link struct {
	transport
	inmem  *raft.InmemTransport // or
	socket *socket

	net          *network
	id           raft.ServerID
	down, frozen bool // under net.mu
}

func (l *link) up() bool {
	l.net.mu.Lock()
	defer l.net.mu.Unlock()
	return !l.down
}

func (l *link) detach() {
	l.net.change(func() {
		l.down, l.frozen = true, false
		delete(l.net.links, l.LocalAddr())
		if l.socket != nil {
			l.socket.closeAll()
			return
		}
		for _, other := range l.net.links {
			other.inmem.Disconnect(l.LocalAddr())
		}
	})
}

func (l *link) awaitThaw() {
	for {
		l.net.mu.Lock()
		frozen, changed := l.frozen, l.net.changed.Next()
		l.net.mu.Unlock()
		if !frozen {
			return
		}
		<-changed
	}
}

// peer returns the node that is up at an address. Nothing outside the cluster is ever dialled.
func (l *link) peer(address raft.ServerAddress) (*link, error) {
	l.net.mu.Lock()
	defer l.net.mu.Unlock()
	if peer := l.net.links[address]; peer != nil && !l.down {
		return peer, nil
	}
	return nil, errDown
}

func (l *link) call(address raft.ServerAddress, rpc func() error) error {
	l.net.mu.Lock()
	if l.down {
		l.net.mu.Unlock()
		return errDown
	}
	l.net.calls.Add(1)
	l.net.mu.Unlock()
	defer l.net.calls.Done()

	peer, err := l.peer(address)
	if err == nil {
		err = l.net.awaitDelivery(l, peer)
	}
	if err == nil {
		err = rpc()
	}
	if err == nil {
		err = l.net.awaitDelivery(peer, l)
	}
	return err
}

func (l *link) AppendEntries(id raft.ServerID, at raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	return l.call(at, func() error { return l.transport.AppendEntries(id, at, req, resp) })
}

func (l *link) RequestVote(id raft.ServerID, at raft.ServerAddress, req *raft.RequestVoteRequest, resp *raft.RequestVoteResponse) error {
	return l.call(at, func() error { return l.transport.RequestVote(id, at, req, resp) })
}

func (l *link) RequestPreVote(id raft.ServerID, at raft.ServerAddress, req *raft.RequestPreVoteRequest, resp *raft.RequestPreVoteResponse) error {
	return l.call(at, func() error { return l.transport.RequestPreVote(id, at, req, resp) })
}

func (l *link) TimeoutNow(id raft.ServerID, at raft.ServerAddress, req *raft.TimeoutNowRequest, resp *raft.TimeoutNowResponse) error {
	return l.call(at, func() error { return l.transport.TimeoutNow(id, at, req, resp) })
}

func (l *link) InstallSnapshot(id raft.ServerID, at raft.ServerAddress, req *raft.InstallSnapshotRequest, resp *raft.InstallSnapshotResponse, data io.Reader) error {
	// Raft can send one snapshot after another to a follower whose log conflicts with it. If that
	// took no time, virtual time would stand still.
	time.Sleep(20 * time.Millisecond)
	return l.call(at, func() error { return l.transport.InstallSnapshot(id, at, req, resp, data) })
}

func (l *link) AppendEntriesPipeline(id raft.ServerID, at raft.ServerAddress) (raft.AppendPipeline, error) {
	peer, err := l.peer(at)
	if err != nil {
		return nil, err
	}
	inner, err := l.transport.AppendEntriesPipeline(id, at)
	if err != nil {
		return nil, err
	}
	return pipeline{inner, l, peer}, nil
}

// A pipeline pays for both ways before it sends, so its replies need no handling.
type pipeline struct {
	raft.AppendPipeline
	from, to *link
}

func (p pipeline) AppendEntries(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) (raft.AppendFuture, error) {
	if err := p.from.net.awaitDelivery(p.to, p.from); err != nil {
		return nil, err
	}
	if err := p.from.net.awaitDelivery(p.from, p.to); err != nil {
		return nil, err
	}
	return p.AppendPipeline.AppendEntries(req, resp)
}
