package main

import (
	"context"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/joins"
	"github.com/autopilot/autopilot/monitor"
)

type server struct {
	raft    *raft.Raft
	members *joins.Members
	pilot   *autopilot.Autopilot
	stop    context.CancelFunc
}

// start is what each server does.
func start(ctx context.Context, id raft.ServerID, transport raft.Transport, settings autopilot.ConfigStore) (*server, error) {
	conf, disk, machine, mon := raft.DefaultConfig(), raft.NewInmemStore(), new(fsm), monitor.Wrap(transport)
	conf.LocalID, conf.Logger = id, hclog.NewNullLogger()
	mon.InMemory() // stores on a disk need WatchDisk
	members, err := joins.New(settings, machine)
	if err != nil {
		return nil, err
	}
	r, err := raft.NewRaft(conf, machine, disk, disk, raft.NewInmemSnapshotStore(), mon.Transport())
	if err != nil {
		return nil, err
	}
	machine.raft = r
	pilot, err := autopilot.New(r, members, mon)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(ctx)
	go pilot.Run(ctx)
	return &server{r, members, pilot, stop}, nil
}

type cluster map[raft.ServerID]*server

// startServers connects them in memory, with their IDs for addresses.
func startServers(ctx context.Context, settings autopilot.ConfigStore, ids ...raft.ServerID) (cluster, error) {
	c, transports := cluster{}, []*raft.InmemTransport{}
	for _, id := range ids {
		address, transport := raft.NewInmemTransport(raft.ServerAddress(id))
		for _, other := range transports {
			transport.Connect(other.LocalAddr(), other)
			other.Connect(address, transport)
		}
		transports = append(transports, transport)
		s, err := start(ctx, id, transport, settings)
		if err != nil {
			return c, err
		}
		c[id] = s
	}
	return c, nil
}

func (c cluster) stop() {
	for _, s := range c {
		s.stop()
		_ = s.raft.Shutdown().Error() // always nil
	}
}
