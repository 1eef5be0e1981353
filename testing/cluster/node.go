package cluster

import (
	"context"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
)

// Node is one run of a server's process. A restart makes a new one.
type Node struct {
	ID        raft.ServerID
	Address   raft.ServerAddress
	FSM       raft.FSM
	Raft      *raft.Raft
	Monitor   *monitor.Monitor // of its transport, whether or not its autopilot uses it
	Autopilot *autopilot.Autopilot

	disk    *disk
	link    *link
	kill    func()
	stopped chan struct{} // raft and the autopilot have finished
}

// Up reports whether the node has not been killed.
func (n *Node) Up() bool { return n.link.up() }

func (c *Cluster) start(id raft.ServerID, address raft.ServerAddress, d *disk) *Node {
	c.t.Helper()
	o := c.options
	link, err := c.net.attach(id, address)
	c.check(err)
	n := &Node{ID: id, Address: link.LocalAddr(), FSM: new(raft.MockFSM), disk: d, link: link, stopped: make(chan struct{})}
	if o.FSM != nil {
		n.FSM = o.FSM(id)
	}

	conf := raft.DefaultConfig()
	conf.LocalID, conf.Logger = id, hclog.NewNullLogger()
	if o.Raft != nil {
		o.Raft(conf)
	}
	n.Monitor = monitor.Wrap(link)
	if n.Raft, err = raft.NewRaft(conf, n.FSM, d.logs, d.logs, d, n.Monitor.Transport()); err != nil {
		link.detach()
		_ = link.Close() // the error from raft says more
		c.check(err)
	}

	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	n.kill = sync.OnceFunc(func() {
		link.detach()
		cancel()
		go func() {
			defer close(n.stopped)
			running.Wait()
			// Raft never answers a future that is between the log and the FSM when it shuts down.
			time.Sleep(10 * time.Millisecond)
			_ = n.Raft.Shutdown().Error() // always nil
		}()
	})

	if n.Autopilot, err = c.newAutopilot(n); err != nil {
		n.kill()
		<-n.stopped
		c.check(err)
	}
	if !slices.Contains(o.Unmanaged, id) {
		running.Go(func() { _ = n.Autopilot.Run(ctx) }) // it fails only if the test shuts raft down
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.nodes[id] = n
	return n
}

func (c *Cluster) newAutopilot(n *Node) (*autopilot.Autopilot, error) {
	o := c.options
	var mon autopilot.Monitor = n.Monitor
	var delegate autopilot.Delegate = c.List
	if o.Delegate != nil {
		delegate = o.Delegate(n, c.List)
	}
	if o.Monitor != nil {
		mon = o.Monitor(n)
	}
	options := append([]autopilot.Option{autopilot.WithLogger(o.Logger.Named(string(n.ID)))}, o.Autopilot...)
	return autopilot.New(recorder{n.Raft, c, n}, delegate, mon, options...)
}

// A disk is what outlasts a restart. It is also the snapshot store: raft's own in-memory one shows
// a snapshot before it is complete, which a kill would leave behind.
type disk struct {
	logs *raft.InmemStore

	mu       sync.Mutex
	snapshot *raft.InmemSnapshotStore
}

func newDisk() *disk {
	return &disk{logs: raft.NewInmemStore(), snapshot: raft.NewInmemSnapshotStore()}
}

func (d *disk) latest() *raft.InmemSnapshotStore {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.snapshot
}

func (d *disk) List() ([]*raft.SnapshotMeta, error) { return d.latest().List() }

func (d *disk) Open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) { return d.latest().Open(id) }

func (d *disk) Create(v raft.SnapshotVersion, index, term uint64, c raft.Configuration, cIndex uint64, t raft.Transport) (raft.SnapshotSink, error) {
	store := raft.NewInmemSnapshotStore()
	inner, err := store.Create(v, index, term, c, cIndex, t)
	return &sink{SnapshotSink: inner, disk: d, store: store}, err
}

type sink struct {
	raft.SnapshotSink
	disk  *disk
	store *raft.InmemSnapshotStore
}

func (s *sink) Close() error {
	s.disk.mu.Lock()
	defer s.disk.mu.Unlock()
	s.disk.snapshot = s.store
	return nil
}
