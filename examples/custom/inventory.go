package main

import (
	"context"
	"errors"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// A machine is a row in the application's own inventory.
type machine struct {
	address string
	disk    string // "ssd" or "hdd"
	retired bool
}

// An inventory is a Delegate over the application's own records.
type inventory struct {
	config autopilot.Config

	mu       sync.Mutex
	machines map[string]machine // nil until loaded
}

func (inv *inventory) put(name string, m machine) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if inv.machines == nil {
		inv.machines = map[string]machine{}
	}
	inv.machines[name] = m
}

func (inv *inventory) Config(context.Context) (autopilot.Config, error) { return inv.config, nil }

func (inv *inventory) KnownServers(context.Context) ([]autopilot.Server, error) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if inv.machines == nil {
		// An error changes nothing, where a short list would make the missing servers stale.
		return nil, errors.New("the inventory is not loaded yet")
	}
	var servers []autopilot.Server
	for name, m := range inv.machines {
		// The inventory does not know who is up, so the status stays unknown and raft judges.
		s := autopilot.Server{ID: raft.ServerID(name), Address: raft.ServerAddress(m.address), Tags: map[string]string{"disk": m.disk}}
		if m.retired {
			s.Status = autopilot.StatusLeft
		}
		servers = append(servers, s)
	}
	return servers, nil
}

func (inv *inventory) RemoveFailedServer(_ context.Context, s autopilot.Server) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	delete(inv.machines, string(s.ID))
	return nil
}
