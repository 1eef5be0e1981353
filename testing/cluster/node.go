package cluster

import (
	"context"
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

	disk    *disk
	link    *link
	started atomic.Bool     // raft.NewRaft has returned
	life    context.Context // ends when it is killed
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
	ctx, cancel := context.WithCancel(context.Background())
	n.life = ctx
	if o.FSM != nil {
		n.FSM = o.FSM(id)
	}

	conf := raft.DefaultConfig()
	conf.LocalID, conf.Logger = id, hclog.NewNullLogger()
	if o.Raft != nil {
		o.Raft(conf)
	}
	n.Monitor = monitor.Wrap(link)
	store := newStore(n, &c.disks, o.AfterStore)
	logs := raft.LogStore(store)
	if !o.UnwatchedDisks {
		if logs, err = n.Monitor.WatchDisk(store, store); err == nil {
			err = n.Monitor.SetIdentity("test")
		}
	}
	if err == nil {
		n.Raft, err = raft.NewRaft(conf, newMachine(n, &c.machines), logs, store, store, n.Monitor.Transport())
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
