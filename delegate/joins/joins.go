// Package joins is an autopilot.Delegate for programs that have no list of servers. Raft's
// configuration is the membership, a server comes in by a call of Join, and it is pruned for silence.
//
// A member that has not come through Join stays what it is: a voter may vote, and a non-voter is a
// read replica. So a running cluster is adopted without a change.
//
// A [Joiner] makes the calls over HTTP, from any server, and again whenever a server has been pruned.
package joins

import (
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

// Members lists raft's members, each with the record that it joined with. Give autopilot.New the
// *Members itself or a type that embeds it, as it learns of raft's members that way.
type Members struct {
	config  autopilot.ConfigStore
	store   Store
	changed signal.Signal

	mu      sync.Mutex
	joining map[raft.ServerID]*join
	local   autopilot.Local // nil until Attach
}

// A join is a call of Join that is under way.
type join struct {
	address raft.ServerAddress
	listed  bool // the autopilot may act on it; under Members.mu
	done    chan struct{}
}

// New returns the Members of one server. It takes its Config from config, or uses the default one if
// that is nil.
func New(config autopilot.ConfigStore, store Store) (*Members, error) {
	if store == nil {
		return nil, errors.New("joins: the Store is nil")
	}
	if config == nil {
		config = autopilot.MemoryStore(autopilot.DefaultConfig())
	}
	return &Members{config: config, store: store, joining: map[raft.ServerID]*join{}}, nil
}

// Attach implements autopilot.Attacher.
func (m *Members) Attach(local autopilot.Local) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.local = local
	return nil
}

// MirrorsRaft implements autopilot.Mirror.
func (*Members) MirrorsRaft() bool { return true }

// Join makes s a non-voter, which gets a vote once it is stable unless it is a ReadReplica. For a
// member it changes the address and the record, if they differ. s.Status is not used.
//
// Call it on the leader, with the Autopilot that has m. It works while that is paused, and returns the
// errors of its Add. After any error the server may or may not have joined: call it again.
func (m *Members) Join(ctx context.Context, pilot *autopilot.Autopilot, s autopilot.Server) error {
	s.Status, s.Tags = autopilot.StatusUnknown, maps.Clone(s.Tags)
	if err := s.Validate(); err != nil {
		return fmt.Errorf("joins: %w", err)
	}
	if _, err := pilot.State(); err != nil && !errors.Is(err, autopilot.ErrNotReady) {
		return err
	}
	j, err := m.begin(ctx, s)
	if err != nil {
		return err
	}
	defer m.finish(s.ID, j)

	// A newcomer's record is stored first, so that no leader finds it a member and takes it for a
	// replica. A member's is stored last, so that a call that is refused changes nothing.
	if !slices.Contains(idsOf(pilot.Members()), s.ID) {
		if err := m.update(ctx, s); err != nil {
			return err
		}
	}
	m.mu.Lock()
	j.listed = true
	m.mu.Unlock()
	if err := pilot.Add(ctx, s.ID); err != nil {
		return err
	}
	// For a newcomer this writes nothing, unless the first look was at an FSM that had yet to catch up.
	return m.update(ctx, s)
}

// begin waits for any other join of the server to end.
func (m *Members) begin(ctx context.Context, s autopilot.Server) (*join, error) {
	j := &join{address: s.Address, done: make(chan struct{})}
	for {
		m.mu.Lock()
		other := m.joining[s.ID]
		if other == nil {
			m.joining[s.ID] = j
			m.mu.Unlock()
			return j, nil
		}
		m.mu.Unlock()
		select {
		case <-other.done:
		case <-ctx.Done():
			return nil, fmt.Errorf("joins: waiting for an earlier join of %q: %w", s.ID, ctx.Err())
		}
	}
}

func (m *Members) finish(id raft.ServerID, j *join) {
	m.mu.Lock()
	delete(m.joining, id)
	m.mu.Unlock()
	close(j.done)
	m.changed.Raise()
}

// present returns the joins that are under way and raft's members. Read in this order, a server whose
// join ends meanwhile is in one or the other.
func (m *Members) present() (map[raft.ServerID]join, []raft.Server, error) {
	joining := map[raft.ServerID]join{}
	m.mu.Lock()
	for id, j := range m.joining {
		joining[id] = *j
	}
	local := m.local
	m.mu.Unlock()
	if local == nil {
		return nil, nil, errors.New("joins: raft's members are not known; give autopilot.New the *Members, or a type that embeds it")
	}
	return joining, local.Members(), nil
}

// Config implements autopilot.Delegate.
func (m *Members) Config(ctx context.Context) (autopilot.Config, error) {
	c, _, err := m.config.Load(ctx)
	return c, err
}

// KnownServers implements autopilot.Delegate. Unless the autopilot is paused, it first stores a record
// for each voter that has none, which would otherwise be a replica for good once it is demoted.
func (m *Members) KnownServers(ctx context.Context) ([]autopilot.Server, error) {
	joining, members, err := m.present()
	if err != nil {
		return nil, err
	}
	known, _, err := m.load(ctx)
	if err != nil {
		return nil, err
	}
	if known.adopt(members) {
		config, err := m.Config(ctx)
		if err == nil && !config.Paused { // servers that know no Store may still be running
			err = m.update(ctx)
		}
		if err != nil {
			return nil, err
		}
	}

	addresses := make(map[raft.ServerID]raft.ServerAddress, len(members))
	for _, member := range members {
		addresses[member.ID] = member.Address
	}
	for id, j := range joining {
		if j.listed {
			addresses[id] = j.address
		}
	}
	servers := make([]autopilot.Server, 0, len(addresses))
	for _, id := range slices.Sorted(maps.Keys(addresses)) {
		s, found := known[id]
		if !found {
			s = autopilot.Server{ID: id, ReadReplica: true}
		}
		s.Address = addresses[id]
		servers = append(servers, s)
	}
	return servers, nil
}

// RemoveFailedServer implements autopilot.Delegate. A server leaves the list as it leaves raft.
func (*Members) RemoveFailedServer(context.Context, autopilot.Server) error { return nil }

// Changed implements autopilot.Notifier.
func (m *Members) Changed() <-chan struct{} { return m.changed.Next() }
