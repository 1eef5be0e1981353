package minifleet

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/placement/fleet"
)

// A host is one machine. All that is in this file is done under System.mu.
type host struct {
	id       string
	on       bool
	gate     fleet.Gate
	replicas map[string]*replica // by shard
}

// A replica is what a host has on disk for a shard.
type replica struct {
	shard     string
	id        raft.ServerID
	logs      *raft.InmemStore
	snapshots *raft.InmemSnapshotStore
	server    *server // nil while the host is off, or after a crash
}

// A server is a replica that runs.
type server struct {
	host      string
	id        raft.ServerID
	transport *raft.InmemTransport
	fsm       *raft.MockFSM
	raft      *raft.Raft
	pilot     *autopilot.Autopilot
	stop      context.CancelFunc
}

func (r *replica) config() *raft.Config {
	c := raft.DefaultConfig()
	c.LocalID, c.Logger = r.id, hclog.NewNullLogger()
	quiet(c)
	return c
}

func (s *System) create(h *host, shard string, id raft.ServerID, founders []raft.Server) error {
	r := &replica{shard: shard, id: id, logs: raft.NewInmemStore(), snapshots: raft.NewInmemSnapshotStore()}
	if len(founders) > 0 {
		if err := raft.BootstrapCluster(r.config(), r.logs, r.logs, r.snapshots, nil, raft.Configuration{Servers: founders}); err != nil {
			return err
		}
	}
	h.replicas[shard] = r
	return s.start(h, r)
}

func (s *System) start(h *host, r *replica) (err error) {
	srv := &server{host: h.id, id: r.id, fsm: new(raft.MockFSM)}
	_, srv.transport = raft.NewInmemTransport(addressOf(h.id))
	mon := monitor.Wrap(srv.transport)
	mon.InMemory()
	srv.raft, err = raft.NewRaft(r.config(), srv.fsm, r.logs, r.logs, r.snapshots, mon.Transport())
	if err != nil {
		return err
	}
	delegate := fleet.NewDelegate(s.config, func(context.Context) (fleet.Roster, error) { return s.Roster(r.shard), nil })
	srv.pilot, err = autopilot.New(srv.raft, delegate, mon, autopilot.WithPollInterval(250*time.Millisecond))
	if err != nil {
		return errors.Join(err, srv.raft.Shutdown().Error())
	}
	for _, peer := range s.servers(r.shard) {
		srv.transport.Connect(addressOf(peer.host), peer.transport)
		peer.transport.Connect(addressOf(h.id), srv.transport)
	}

	ctx, stop := context.WithCancel(context.Background())
	r.server, srv.stop = srv, stop
	s.running.Go(func() {
		_ = srv.pilot.Run(ctx) // raft outlives it
		// Raft never answers a future that is between the log and the FSM when it shuts down.
		time.Sleep(10 * time.Millisecond)
		_ = srv.raft.Shutdown().Error() // always nil
	})
	return nil
}

func (s *System) stop(r *replica) {
	srv := r.server
	if srv == nil {
		return
	}
	r.server = nil
	srv.transport.DisconnectAll()
	for _, peer := range s.servers(r.shard) {
		peer.transport.Disconnect(addressOf(srv.host))
	}
	srv.stop()
}

func (s *System) powerOn(h *host) (err error) {
	for _, r := range h.replicas {
		if r.server == nil {
			err = errors.Join(err, s.start(h, r))
		}
	}
	h.on = true
	return err
}

func (s *System) powerOff(h *host) {
	for _, r := range h.replicas {
		s.stop(r)
	}
	h.on = false
}

// servers returns the replicas of a shard that run.
func (s *System) servers(shard string) (servers []*server) {
	for _, h := range s.hosts {
		if r := h.replicas[shard]; r != nil && r.server != nil {
			servers = append(servers, r.server)
		}
	}
	return servers
}
