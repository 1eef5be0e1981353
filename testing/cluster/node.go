package cluster

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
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

	disk     *disk
	link     *link
	fsmWaits atomic.Pointer[time.Time]
	started  atomic.Bool     // raft.NewRaft has returned
	life     context.Context // ends when it is killed
	kill     func()
	stopped  chan struct{} // raft and the autopilot have finished
}

// Wiring is what raft.NewRaft is about to be given. Options.SetUp gets a node's own transport and stores, and
// puts the Monitor and what that wraps in their place.
type Wiring struct {
	Transport raft.Transport
	Logs      raft.LogStore
	Stable    raft.StableStore
	Monitor   *monitor.Monitor
}

// Up reports whether the node has not been killed.
func (n *Node) Up() bool { return n.link.up() }

func (c *Cluster) start(id raft.ServerID, address raft.ServerAddress, d *disk) *Node {
	c.t.Helper()
	o := c.options
	link, err := c.net.attach(id, address)
	c.check(err)
	n := &Node{ID: id, Address: link.LocalAddr(), FSM: c.newFSM(id), disk: d, link: link, stopped: make(chan struct{})}
	ctx, cancel := context.WithCancel(context.Background())
	n.life = ctx

	conf := raft.DefaultConfig()
	conf.LocalID, conf.Logger = id, hclog.NewNullLogger()
	if o.Raft != nil {
		o.Raft(conf)
	}
	store := newStore(n, &c.diskFaults, o.AfterStore)
	w := &Wiring{Transport: link, Logs: store, Stable: store}
	err = c.setUp(id, w)
	if err == nil && d.recovers {
		d.recovers = false
		err = c.recoverAlone(n, conf, store, w.Monitor)
	}
	if err == nil {
		n.Monitor = w.Monitor
		n.Raft, err = raft.NewRaft(conf, newFaultyFSM(n, &c.fsmFaults), w.Logs, w.Stable, store, w.Transport)
	}
	if err != nil {
		cancel()
		link.detach()
		_ = link.Close() // the error from raft says more
		c.check(err)
	}
	n.started.Store(true)

	var running sync.WaitGroup
	n.kill = sync.OnceFunc(func() {
		link.detach()
		cancel()
		go func() {
			defer close(n.stopped)
			running.Wait()
			// Raft never answers a future that is between the log and the FSM when it shuts down.
			time.Sleep(10 * time.Millisecond)
			_ = n.Raft.Shutdown().Error()                      // always nil
			_ = n.Monitor.Transport().(raft.WithClose).Close() // in case the test has shut raft down itself
		}()
	})

	n.Autopilot, err = c.newAutopilot(n)
	if err != nil {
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

func (c *Cluster) newFSM(id raft.ServerID) raft.FSM {
	if c.options.FSM != nil {
		return c.options.FSM(id)
	}
	return new(raft.MockFSM)
}

func (c *Cluster) setUp(id raft.ServerID, w *Wiring) (err error) {
	if c.options.SetUp != nil {
		err = c.options.SetUp(id, w)
		if err == nil && w.Monitor == nil {
			err = errors.New("SetUp has left the Monitor nil")
		}
		return err
	}
	w.Monitor = monitor.Wrap(w.Transport)
	w.Transport = w.Monitor.Transport()
	if c.options.UnwatchedDisks {
		return nil
	}
	w.Logs, err = w.Monitor.WatchDisk(w.Logs, w.Stable)
	if err != nil {
		return err
	}
	return w.Monitor.SetIdentity("test")
}

// recoverAlone keeps the cluster's name, as no server is left that has the old data.
func (c *Cluster) recoverAlone(n *Node, conf *raft.Config, s *store, mon *monitor.Monitor) error {
	alone := raft.Configuration{Servers: []raft.Server{{ID: n.ID, Address: n.Address}}}
	if err := raft.RecoverCluster(conf, c.newFSM(n.ID), s, s, s, n.link, alone); err != nil || c.options.UnwatchedDisks {
		return err
	}
	return mon.Recovered(mon.Standing().Identity)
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
