package joins

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// A Store keeps one value, in which Members remembers who may vote. The application replicates it,
// usually through its FSM and its snapshots, as it does a ConfigStore.
type Store interface {
	// Load returns the value, which is empty at first, and an index that changes whenever it does. It
	// may answer from this server's own copy.
	Load(ctx context.Context) (value []byte, index uint64, err error)
	// CompareAndSet stores value if the index is still the one given, and reports whether it did. It is
	// called on the leader, and Load must show what it has stored once it returns.
	CompareAndSet(ctx context.Context, value []byte, index uint64) (bool, error)
}

// stored is the JSON of the value. A record's address is the one that it joined with; raft's counts.
type stored struct {
	Servers []autopilot.Server `json:"servers"`
}

type records map[raft.ServerID]autopilot.Server

func (m *Members) load(ctx context.Context) (records, uint64, error) {
	value, index, err := m.store.Load(ctx)
	if err != nil {
		return nil, 0, fmt.Errorf("joins: loading the records: %w", err)
	}
	var s stored
	if len(value) > 0 {
		if err := json.Unmarshal(value, &s); err != nil {
			return nil, 0, fmt.Errorf("joins: the Store does not have what was put there: %w", err)
		}
	}
	r := make(records, len(s.Servers))
	for _, server := range s.Servers {
		r[server.ID] = server
	}
	return r, index, nil
}

func (r records) encode() []byte {
	var s stored
	for _, id := range slices.Sorted(maps.Keys(r)) {
		s.Servers = append(s.Servers, r[id])
	}
	value, _ := json.Marshal(s) // a Server always marshals
	return value
}

// adopt adds a record for each voter that has none, and reports whether there was one.
func (r records) adopt(members []raft.Server) (adopted bool) {
	for _, m := range members {
		if _, found := r[m.ID]; !found && m.Suffrage == raft.Voter {
			r[m.ID], adopted = autopilot.Server{ID: m.ID, Address: m.Address}, true
		}
	}
	return adopted
}

// update stores these records, and those of the voters that have none, unless they are there already.
// What it writes leaves out the servers that are gone.
func (m *Members) update(ctx context.Context, servers ...autopilot.Server) error {
	for ctx.Err() == nil {
		r, index, err := m.load(ctx)
		if err != nil {
			return err
		}
		// After the records, so that none is of a join that has begun since.
		joining, members, err := m.present()
		if err != nil {
			return err
		}
		before := r.encode()
		r.adopt(members)
		for _, s := range servers {
			r[s.ID] = s
		}
		if bytes.Equal(before, r.encode()) {
			return nil
		}
		kept := make(records, len(r))
		for _, id := range slices.AppendSeq(idsOf(members), maps.Keys(joining)) {
			if s, found := r[id]; found {
				kept[id] = s
			}
		}
		switch done, err := m.store.CompareAndSet(ctx, kept.encode(), index); {
		case err != nil:
			return fmt.Errorf("joins: storing the records: %w", err)
		case done:
			return nil
		}
	}
	return fmt.Errorf("joins: storing the records: %w", ctx.Err())
}

func idsOf(members []raft.Server) (ids []raft.ServerID) {
	for _, m := range members {
		ids = append(ids, m.ID)
	}
	return ids
}
