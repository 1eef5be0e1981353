// Package minifleet is a small sharded system in one process, on real raft: a control group that
// stores hosts, shards and rosters, and hosts that run the replicas. It is the fleet.Backend of
// examples/fleet and of the tests, and shows what an application has to supply.
package minifleet

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement"
	"github.com/autopilot/autopilot/placement/fleet"
	"github.com/autopilot/autopilot/testing/cluster"
)

// System is the hosts and the control group. A method that fails or waits in vain fails the test.
type System struct {
	// Control is the control group. Each node's FSM is a registry.
	Control *cluster.Cluster

	t       cluster.TB
	config  autopilot.Config
	running sync.WaitGroup

	mu           sync.Mutex
	hosts        map[string]*host
	acknowledged map[string][]string // the writes, by shard
}

// Start starts the control group. The autopilots of the shards get config.
func Start(t cluster.TB, config autopilot.Config) *System {
	s := &System{t: t, config: config, hosts: map[string]*host{}, acknowledged: map[string][]string{}}
	s.Control = cluster.Start(t, cluster.Options{FSM: func(raft.ServerID) raft.FSM { return newRegistry() }, Raft: quiet})
	t.Cleanup(func() {
		s.mu.Lock()
		for _, h := range s.hosts {
			s.powerOff(h)
		}
		s.mu.Unlock()
		s.running.Wait()
	})
	return s
}

// quiet spares an idle group most of its empty appends.
func quiet(c *raft.Config) { c.CommitTimeout = 200 * time.Millisecond }

// RunController runs a Controller until the test ends or stop is called.
func (s *System) RunController(control autopilot.Raft, b fleet.Backend, o fleet.Options) (c *fleet.Controller, stop func()) {
	s.t.Helper()
	c, err := fleet.New(control, b, o)
	s.check(err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = c.Run(ctx) }) // it fails only when its node is killed
	stop = func() {
		cancel()
		running.Wait()
	}
	s.t.Cleanup(stop)
	return c, stop
}

// SetHost adds a host or changes its record. One that is Down loses its power and keeps its disk.
func (s *System) SetHost(record placement.Host) {
	s.t.Helper()
	s.Power(record.ID, !record.Down)
	s.store(command{Host: &fleet.Host{Host: record, Address: addressOf(record.ID)}})
}

// Power starts or stops a host, and does not tell the control group.
func (s *System) Power(id string, on bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := cmp.Or(s.hosts[id], &host{id: id, replicas: map[string]*replica{}})
	s.hosts[id] = h
	if on {
		s.check(s.powerOn(h))
	} else {
		s.powerOff(h)
	}
}

// Crash stops one replica of a host, until Power starts that host again.
func (s *System) Crash(host, shard string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stop(s.hosts[host].replicas[shard])
}

// addressOf gives a1.2, the machine a1 with its second disk, the address of a1.
func addressOf(host string) raft.ServerAddress {
	machine, _, _ := strings.Cut(host, ".")
	return raft.ServerAddress(machine + ":7000")
}

// Unlist takes a host off the list.
func (s *System) Unlist(id string) { s.store(command{Unlist: id}) }

// SetShard adds a shard or changes its tags.
func (s *System) SetShard(id string, tags map[string]string) {
	s.store(command{Shard: &fleet.Shard{ID: id, Tags: tags}})
}

// UnlistShard takes a shard off the list.
func (s *System) UnlistShard(id string) { s.store(command{UnlistShard: id}) }

func (s *System) store(c command) {
	s.t.Helper()
	var err error
	for range 100 {
		if err = apply(context.Background(), s.Control.Leader().Raft, c); err == nil {
			return
		}
		time.Sleep(100 * time.Millisecond)
	}
	s.check(err)
}

func (s *System) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatalf("minifleet: %v", err)
	}
}
