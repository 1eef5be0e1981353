// Package roster is an autopilot.Delegate for membership that is declared, as in a configuration
// file or an orchestrator's spec. The cluster is made to match the list.
//
// Give every server the same list, as any of them may come to lead.
package roster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// Roster is a list of servers that can be replaced at any time. Only IDs matter, not their order.
// It is also a raft.ServerAddressProvider, with which raft finds a server that has moved even
// while there is no leader to readdress it.
type Roster struct {
	store   autopilot.ConfigStore
	changed signal.Signal

	mu      sync.RWMutex
	servers map[raft.ServerID]autopilot.Server
	detects bool // SetStatus has been called
}

// New returns a Roster that takes its Config from store, or uses the default one if store is nil.
func New(store autopilot.ConfigStore, servers ...autopilot.Server) (*Roster, error) {
	if store == nil {
		store = autopilot.MemoryStore(autopilot.DefaultConfig())
	}
	r := &Roster{store: store}
	if err := r.Set(servers...); err != nil {
		return nil, err
	}
	return r, nil
}

// Set replaces the list. A server whose record has no Status keeps the one it had, and is alive if
// it is new. A list with a missing or repeated ID or address is refused whole, and the old one stays.
func (r *Roster) Set(servers ...autopilot.Server) error {
	next, at := make(map[raft.ServerID]autopilot.Server, len(servers)), map[raft.ServerAddress]raft.ServerID{}
	for _, s := range servers {
		if err := s.Validate(); err != nil {
			return fmt.Errorf("roster: %w", err)
		}
		if _, twice := next[s.ID]; twice {
			return fmt.Errorf("roster: server %q is listed twice", s.ID)
		}
		if other, taken := at[s.Address]; taken {
			return fmt.Errorf("roster: servers %q and %q both have the address %q", other, s.ID, s.Address)
		}
		s.Tags = maps.Clone(s.Tags)
		next[s.ID], at[s.Address] = s, s.ID
	}

	defer r.changed.Raise()
	r.mu.Lock()
	defer r.mu.Unlock()
	for id, s := range next {
		if old, known := r.servers[id]; s.Status == autopilot.StatusUnknown {
			s.Status = old.Status
			if !known {
				s.Status = autopilot.StatusAlive
			}
			next[id] = s
		}
	}
	r.servers = next
	return nil
}

// SetStatus passes on what the application's own failure detector says. A failed or left server is
// pruned from raft and stays in the list, so it is added again when it is set alive.
func (r *Roster) SetStatus(id raft.ServerID, status autopilot.Status) error {
	defer r.changed.Raise()
	r.mu.Lock()
	defer r.mu.Unlock()
	s, listed := r.servers[id]
	if !listed {
		return notListed(id)
	}
	s.Status = status
	if err := s.Validate(); err != nil {
		return fmt.Errorf("roster: %w", err)
	}
	r.servers[id], r.detects = s, true
	return nil
}

func notListed(id raft.ServerID) error { return fmt.Errorf("roster: server %q is not listed", id) }

// Config implements autopilot.Delegate.
func (r *Roster) Config(ctx context.Context) (autopilot.Config, error) {
	c, _, err := r.store.Load(ctx)
	return c, err
}

// KnownServers implements autopilot.Delegate. The list is sorted by ID.
func (r *Roster) KnownServers(context.Context) ([]autopilot.Server, error) {
	r.mu.RLock()
	servers := slices.Collect(maps.Values(r.servers))
	r.mu.RUnlock()
	for i := range servers {
		servers[i].Tags = maps.Clone(servers[i].Tags)
	}
	slices.SortFunc(servers, func(a, b autopilot.Server) int { return cmp.Compare(a.ID, b.ID) })
	return servers, nil
}

// RemoveFailedServer implements autopilot.Delegate. It drops nobody, as only Set does that, and so
// refuses the removal of a server that would be added again.
func (r *Roster) RemoveFailedServer(_ context.Context, s autopilot.Server) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if now, listed := r.servers[s.ID]; listed && now.Status != autopilot.StatusFailed && now.Status != autopilot.StatusLeft {
		return errors.New("it is in the roster; take it out, or set its status to failed or left")
	}
	return nil
}

// Declared implements autopilot.Declarer. It is true until the first call of SetStatus, which shows that
// the application has a failure detector.
func (r *Roster) Declared() bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return !r.detects
}

// Changed implements autopilot.Notifier.
func (r *Roster) Changed() <-chan struct{} { return r.changed.Next() }

// ServerAddr implements raft.ServerAddressProvider. For a server that is not listed, raft falls
// back on the address in its configuration.
func (r *Roster) ServerAddr(id raft.ServerID) (raft.ServerAddress, error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	s, listed := r.servers[id]
	if !listed {
		return "", notListed(id)
	}
	return s.Address, nil
}
