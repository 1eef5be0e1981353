package cluster

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// List is a Delegate that says whatever the test tells it to, true or not.
type List struct {
	mu       sync.Mutex
	config   autopilot.Config
	index    uint64 // of the Config
	servers  map[raft.ServerID]autopilot.Server
	released []raft.ServerID
	changed  signal.Signal
}

// NewList returns a List with no servers.
func NewList(config autopilot.Config) *List {
	return &List{config: config, index: 1, servers: map[raft.ServerID]autopilot.Server{}}
}

// Set adds records, or replaces those with the same IDs.
func (l *List) Set(servers ...autopilot.Server) {
	l.change(func() {
		for _, s := range servers {
			l.servers[s.ID] = s
		}
	})
}

// Edit changes a server's record, if it is listed.
func (l *List) Edit(id raft.ServerID, edit func(*autopilot.Server)) {
	l.change(func() {
		if s, listed := l.servers[id]; listed {
			s.Tags = maps.Clone(s.Tags)
			edit(&s)
			l.servers[id] = s
		}
	})
}

// SetStatus changes the status of listed servers, all at once.
func (l *List) SetStatus(status autopilot.Status, ids ...raft.ServerID) {
	l.change(func() {
		for _, id := range ids {
			if s, listed := l.servers[id]; listed {
				s.Status = status
				l.servers[id] = s
			}
		}
	})
}

// Drop takes servers off the list, all at once.
func (l *List) Drop(ids ...raft.ServerID) {
	l.change(func() {
		for _, id := range ids {
			delete(l.servers, id)
		}
	})
}

// Configure changes the Config.
func (l *List) Configure(edit func(*autopilot.Config)) {
	l.change(func() { edit(&l.config); l.index++ })
}

// Released returns the IDs that were passed to RemoveFailedServer, in order.
func (l *List) Released() []raft.ServerID {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.released)
}

func (l *List) change(edit func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	edit()
	l.changed.Raise()
}

// Config implements autopilot.Delegate.
func (l *List) Config(context.Context) (autopilot.Config, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.config, nil
}

// Load implements autopilot.ConfigStore.
func (l *List) Load(context.Context) (autopilot.Config, uint64, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.config, l.index, nil
}

// CompareAndSet implements autopilot.ConfigStore.
func (l *List) CompareAndSet(_ context.Context, c autopilot.Config, index uint64) (set bool, _ error) {
	l.change(func() {
		set = index == l.index
		if set {
			l.config, l.index = c, index+1
		}
	})
	return set, nil
}

// KnownServers implements autopilot.Delegate. The order is random.
func (l *List) KnownServers(context.Context) ([]autopilot.Server, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Values(l.servers)), nil
}

// RemoveFailedServer implements autopilot.Delegate. It drops the server.
func (l *List) RemoveFailedServer(_ context.Context, s autopilot.Server) error {
	l.change(func() {
		delete(l.servers, s.ID)
		l.released = append(l.released, s.ID)
	})
	return nil
}

// Changed implements autopilot.Notifier.
func (l *List) Changed() <-chan struct{} { return l.changed.Next() }
