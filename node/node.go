// Package node starts a whole server in one call: raft on a data folder, the autopilot, membership by gossip,
// encryption between the servers, and the operator API. The application brings its FSM.
//
//	n, err := node.Start(ctx, node.Options{Dir: dir, FSM: fsm, Address: address, Join: seeds, Expect: 3, Secret: secret})
//	if err != nil {
//		return err
//	}
//	defer n.Close(ctx)
//	mux.Handle("/", n.Handler())
//
// Start every server in the same way. They find each other, form one cluster, and take in any server that comes
// later. Write with [Node.Raft], and have [Node.OnLeader] bring clients' requests to the leader.
//
// The package only assembles what the others in this module export, and [Options] can replace each part.
// examples/counter is a whole service, and docs/node.md has the rules.
package node

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/folder"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/route"
)

// A Node is one running server. It is safe for concurrent use.
type Node struct {
	options Options
	self    autopilot.Server
	log     *slog.Logger
	hclog   hclog.Logger
	httpLog *log.Logger

	// The parts, in the order in which they start.
	port      *port
	peers     *peers
	transport raft.Transport
	folder    *folder.Folder
	monitor   *monitor.Monitor
	fsm       *fsm
	members   *members
	raft      *raft.Raft
	store     *heldStore[autopilot.Config]
	pilot     *autopilot.Autopilot
	operator  *operator.Handler
	feed      *route.Feed
	handler   http.Handler
	web       *http.Server

	// For bootstrapping.
	bootstrapping sync.Mutex
	met           atomic.Pointer[[]autopilot.Server] // those in Join, if there is no gossip

	// For restores and recoveries.
	staging   staging
	preparing sync.Mutex   // one restore at a time
	trying    atomic.Bool  // the FSM is trying a backup
	edits     sync.RWMutex // a restore locks out edits of the stores
	recovery  *recovery    // the last that this server has been through

	// For OnLeader.
	handlers sync.Map // by name
	requests requests
	uploads  chan struct{}
	buffers  bufferPool

	life     context.Context // ends when the work is to stop
	end      context.CancelFunc
	work     sync.WaitGroup
	left     atomic.Bool
	stopping atomic.Bool
	stop     sync.Once
	done     chan struct{}
	err      error // read it once done is closed
}

// Start opens the data folder, restores the FSM from it and starts the server. It does not wait for a cluster: see
// Ready. The server runs until Close, whatever becomes of ctx.
//
// An error in the options names the field, and comes before anything is written to the folder.
func Start(ctx context.Context, o Options) (*Node, error) {
	if err := o.prepare(); err != nil {
		return nil, fmt.Errorf("node: %w", err)
	}
	n := &Node{
		options: o, log: o.Logger, hclog: asHCLog(o.Logger), httpLog: slog.NewLogLogger(o.Logger.Handler(), slog.LevelWarn),
		fsm: newFSM(o.FSM), uploads: make(chan struct{}, largeBodies), done: make(chan struct{}),
	}
	n.members = &members{node: n, list: o.Delegate}
	n.staging = staging{filepath.Join(o.Dir, "restore"), n.fsm}
	n.fsm.restored = n.staging.remove
	n.life, n.end = context.WithCancel(context.WithoutCancel(ctx))
	for _, step := range []func() error{func() error { return n.listen(ctx) }, n.readRecovery, n.openFolder, n.startRaft, n.assemble} {
		err := ctx.Err()
		if err == nil {
			err = step()
		}
		if err != nil {
			return nil, errors.Join(fmt.Errorf("node: %w", err), n.release())
		}
	}
	n.run()
	return n, nil
}

func (n *Node) listen(ctx context.Context) (err error) {
	o := &n.options
	if n.port, err = listen(ctx, o); err != nil {
		return err
	}
	n.peers = newPeers(n.port)
	if o.Raft.Logger == nil {
		o.Raft.Logger = n.hclog.Named("raft")
	}
	config := &raft.NetworkTransportConfig{Stream: n.port.raft, MaxPool: 3, Timeout: 10 * time.Second, Logger: o.Raft.Logger}
	if o.providesAddresses() {
		config.ServerAddressProvider = n.members
	}
	if o.Transport == nil {
		n.transport = raft.NewNetworkTransportWithConfig(config)
		return nil
	}
	transport, err := o.Transport(config)
	switch {
	case err != nil:
		return badOption("Transport", "%w", err)
	case transport == nil:
		return badOption("Transport", "it has returned nil")
	}
	n.transport = transport
	if string(transport.LocalAddr()) != n.port.address && !o.gossips() && o.PeerAddress == nil {
		return badOption("PeerAddress", "it is needed to find the other servers' Address, as raft is at %s and there is no gossip", transport.LocalAddr())
	}
	return nil
}

func (n *Node) openFolder() (err error) {
	o := &n.options
	n.folder, err = folder.Open(o.Dir, o.ID, folder.Stores{Logs: o.Logs, Stable: o.Stable, Snapshots: o.Snapshots}, n.hclog.Named("snapshots"))
	if err != nil {
		return err
	}
	o.Raft.LocalID = n.folder.ID
	n.self = o.record(n.folder.ID, n.transport.LocalAddr(), n.port.address)
	return nil
}

func (n *Node) startRaft() error {
	o, f := &n.options, n.folder
	n.monitor = monitor.Wrap(n.transport)
	logs, err := n.monitor.WatchDisk(restoreLogs{f.Logs, n}, f.Stable)
	if err != nil {
		return err
	}
	var keepsState raft.FSM
	if o.Raft.NoSnapshotRestoreOnStart {
		keepsState, err = o.FSM, n.fsm.restoreOwn(f.Snapshots)
	}
	if err := errors.Join(err, n.staging.undo(keepsState)); err != nil {
		return err
	}
	if err := n.recoverCluster(); err != nil {
		return err
	}
	if o.Cluster != "" && !recoveredFrom(n.monitor.Standing().Identity, o.Cluster) {
		err = n.monitor.SetIdentity(o.Cluster)
	} else if o.gossips() {
		err = n.members.startGossip()
	}
	if err != nil {
		return err
	}
	n.raft, err = raft.NewRaft(o.Raft, n.fsm.forRaft(), logs, f.Stable, f.Snapshots, n.monitor.Transport())
	if err != nil {
		return fmt.Errorf("starting raft: %w", err)
	}
	return nil
}

// assemble makes the parts that need raft.
func (n *Node) assemble() (err error) {
	o := &n.options
	var store autopilot.ConfigStore = configStore{valueStore{n, configKey}}
	if o.ConfigStore != nil {
		if store = o.ConfigStore(n.raft); store == nil {
			return badOption("ConfigStore", "it has returned nil")
		}
	}
	n.store = &heldStore[autopilot.Config]{n, store, func(r *restore) (autopilot.Config, error) { return decodeConfig(r.Config) }}
	if o.WithoutGossip {
		if err := n.members.prepareJoins(); err != nil {
			return err
		}
	}
	n.pilot, err = autopilot.New(n.raft, n.members, n.monitor, append([]autopilot.Option{autopilot.WithLogger(n.hclog.Named("autopilot"))}, o.Autopilot...)...)
	if err != nil {
		return err
	}
	if o.WithoutGossip {
		if err := n.members.prepareJoiner(); err != nil {
			return err
		}
	}
	n.operator, err = operator.NewHandler(n.pilot, operator.Options{
		ID: n.self.ID, Version: o.Version, Store: n.store, URL: n.members.urlOf, Authorize: n.authorize, Transport: n.peers,
		History: operator.HistoryFile(filepath.Join(o.Dir, "history.jsonl")), Raft: n.raft, Restore: n.Restore, Recoverer: recoverer{n},
	})
	if err != nil {
		return err
	}
	n.recordRecovery()
	n.feed, err = route.NewFeed(n.operator, route.FeedOptions{Service: "node"})
	n.handler = n.routes()
	n.web = n.peerServer()
	return err
}

func (n *Node) run() {
	o := &n.options
	jobs := []func(context.Context){n.operator.Run, n.feed.Run, n.shunLeadership, n.finishRestores}
	if o.ConfigStore == nil {
		jobs = append(jobs, n.storeFirstConfig)
	}
	if o.Expect > 0 && n.recovery == nil {
		jobs = append(jobs, n.bootstrap)
	}
	if o.Cluster != "" {
		jobs = append(jobs, n.learnRecoveredName)
	}
	if o.WithoutGossip {
		jobs = append(jobs, n.members.joiner.Run)
	}
	for _, job := range jobs {
		n.work.Go(func() { job(n.life) })
	}
	n.work.Go(func() { _ = n.web.Serve(n.port.http) }) // until release
	n.work.Go(func() {
		if err := n.pilot.Run(n.life); err != nil {
			n.shutDown(n.life, err)
		}
	})
	if o.Token == "" && o.Authorize == nil {
		n.log.Warn("there is no token, so the operator API refuses every request that needs one; set $AUTOPILOT_TOKEN")
	}
	if o.Insecure {
		n.log.Warn("Insecure is set, so whoever reaches this server can read and change all data", "address", n.port.address)
	}
}

// Close hands over leadership, lets the requests in OnLeader finish, and stops the server. Each of the first two
// gets five seconds. The server keeps its place in the cluster, as for a restart: see Leave.
//
// Close returns early if ctx ends meanwhile, since raft cannot stop while its disk hangs. A ctx that has ended
// before the call is ignored, so the one that a signal has ended will do. It returns what Err then does.
func (n *Node) Close(ctx context.Context) error {
	if ctx.Err() != nil {
		ctx = context.WithoutCancel(ctx)
	}
	n.shutDown(ctx, nil)
	select {
	case <-n.done:
		return n.err
	case <-ctx.Done():
		return fmt.Errorf("node: waiting for the server to stop: %w", ctx.Err())
	}
}

// shutDown does not wait. The first call's cause counts.
func (n *Node) shutDown(ctx context.Context, cause error) {
	n.stop.Do(func() {
		n.stopping.Store(true)
		go func() {
			defer close(n.done)
			for _, step := range []struct {
				do      func(context.Context) error
				failure string
			}{{n.pilot.HandOver, "stopping as the leader"}, {n.requests.drain, "cutting off requests"}} {
				ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
				if err := step.do(ctx); err != nil {
					n.log.Warn(step.failure, "error", err)
				}
				cancel()
			}
			if n.err = errors.Join(cause, n.release()); n.err != nil {
				n.err = fmt.Errorf("node: %w", n.err)
			}
		}()
	})
}

// release stops the parts that have started.
func (n *Node) release() (err error) {
	n.end()
	if n.web != nil {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second) // for the answers that are on their way
		defer cancel()
		_ = n.web.Shutdown(ctx) // the port ends the rest
	}
	n.work.Wait()
	if n.members.gossip != nil {
		err = n.members.gossip.Close()
	}
	var stopped raft.Future
	if n.raft != nil {
		stopped = n.raft.Shutdown()
	}
	if n.port != nil {
		n.port.close() // before the wait for raft, whose calls to a server that hangs would take ten seconds
	}
	if stopped != nil {
		err = errors.Join(err, stopped.Error())
	}
	if transport, closes := n.transport.(raft.WithClose); closes {
		_ = transport.Close() // raft has done that already, unless it has not started or was shut down by another
	}
	if n.folder != nil {
		err = errors.Join(err, n.folder.Close())
	}
	return err
}

// Done is closed when the server has stopped: after Close, or by itself, as when its raft has shut down. The
// process should then end, for its supervisor to start it again.
func (n *Node) Done() <-chan struct{} { return n.done }

// Err returns why the server has stopped by itself, or any failure in stopping. It is nil until Done is closed.
func (n *Node) Err() error {
	select {
	case <-n.done:
		return n.err
	default:
		return nil
	}
}

// ID returns this server's.
func (n *Node) ID() raft.ServerID { return n.self.ID }

// Address returns where the other servers reach this one, with the port that was picked if Options.Address had none.
func (n *Node) Address() string { return n.port.address }

// GossipAddress returns the address that another server's Join can have, or nothing if there is no gossip.
func (n *Node) GossipAddress() string {
	if n.members.gossip == nil {
		return ""
	}
	return n.members.gossip.Addr()
}

// Raft returns this server's raft, for writes and reads. Leave its members and its shutdown to node.
func (n *Node) Raft() *raft.Raft { return n.raft }

// Autopilot returns this server's autopilot.
func (n *Node) Autopilot() *autopilot.Autopilot { return n.pilot }

// ConfigStore returns the store that has the Config, as for Autopilot.Reserve.
func (n *Node) ConfigStore() autopilot.ConfigStore { return n.store }

// Status returns the leader's State as this server last saw it. It makes a Node a route.Mirror.
func (n *Node) Status() operator.Status { return n.operator.Status() }
