package minifleet

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/placement/fleet"
)

// A registry is the control group's FSM.
type registry struct {
	mu     sync.Mutex
	Hosts  map[string]fleet.Host
	Shards map[string]fleet.Shard
}

func newRegistry() *registry {
	return &registry{Hosts: map[string]fleet.Host{}, Shards: map[string]fleet.Shard{}}
}

// A command does one of these.
type command struct {
	Host        *fleet.Host
	Unlist      string
	Shard       *fleet.Shard
	UnlistShard string
	Roster      *fleet.Roster
	Fence       fleet.Fence // of the Roster
}

func (r *registry) Apply(entry *raft.Log) any {
	var c command
	if err := json.Unmarshal(entry.Data, &c); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch shard, listed := r.Shards[c.Fence.Shard]; {
	case c.Host != nil:
		r.Hosts[c.Host.ID] = *c.Host
	case c.Shard != nil:
		c.Shard.Roster = r.Shards[c.Shard.ID].Roster
		r.Shards[c.Shard.ID] = *c.Shard
	case c.UnlistShard != "":
		delete(r.Shards, c.UnlistShard)
	case c.Roster == nil:
		delete(r.Hosts, c.Unlist)
	case !listed || c.Fence.Term != entry.Term || c.Fence.Revision != shard.Roster.Revision:
		return fmt.Errorf("%w: this is term %d, and the roster is at revision %d", fleet.ErrFenced, entry.Term, shard.Roster.Revision)
	default:
		shard.Roster = *c.Roster
		r.Shards[shard.ID] = shard
	}
	return nil
}

func (r *registry) Snapshot() (raft.FSMSnapshot, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	data, err := json.Marshal(r)
	return snapshot(data), err
}

func (r *registry) Restore(from io.ReadCloser) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.Hosts, r.Shards = nil, nil
	return json.NewDecoder(from).Decode(r)
}

type snapshot []byte

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	if _, err := sink.Write(s); err != nil {
		return err
	}
	return sink.Close()
}

func (snapshot) Release() {}

func apply(ctx context.Context, control *raft.Raft, c command) error {
	data, err := json.Marshal(c)
	if err != nil {
		return err
	}
	var f raft.ApplyFuture
	if err := raftops.Await(ctx, func() raft.Future { f = control.Apply(data, time.Second); return f }); err != nil {
		return err
	}
	err, _ = f.Response().(error)
	return err
}

// Roster returns a shard's latest Roster. Hosts on a network would ask the control group's leader.
func (s *System) Roster(shard string) (latest fleet.Roster) {
	for _, n := range s.Control.Nodes() {
		r := n.FSM.(*registry)
		r.mu.Lock()
		if roster := r.Shards[shard].Roster; roster.Revision > latest.Revision {
			latest = roster
		}
		r.mu.Unlock()
	}
	return latest
}
