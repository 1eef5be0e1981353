package minifleet

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement/fleet"
	"github.com/autopilot/autopilot/testing/cluster"
)

// Backend returns the fleet.Backend of one node of the control group.
func (s *System) Backend(n *cluster.Node) fleet.Backend { return backend{s, n.Raft, n.FSM.(*registry)} }

type backend struct {
	*System
	control  *raft.Raft
	registry *registry
}

func (b backend) Hosts(context.Context) ([]fleet.Host, error) {
	b.registry.mu.Lock()
	defer b.registry.mu.Unlock()
	return slices.Collect(maps.Values(b.registry.Hosts)), nil
}

func (b backend) Shards(context.Context) ([]fleet.Shard, error) {
	b.registry.mu.Lock()
	defer b.registry.mu.Unlock()
	return slices.Collect(maps.Values(b.registry.Shards)), nil
}

func (b backend) SetRoster(ctx context.Context, f fleet.Fence, r fleet.Roster) error {
	return apply(ctx, b.control, command{Roster: &r, Fence: f})
}

func (b backend) CreateReplica(_ context.Context, f fleet.Fence, r fleet.Replica, founders []raft.Server) error {
	return b.on(r.Host, f, func(h *host) error {
		switch there := h.replicas[f.Shard]; {
		case there == nil:
			return b.create(h, f.Shard, r.ID, founders)
		case there.id != r.ID:
			return fmt.Errorf("%s still has the replica %s", h.id, there.id)
		default:
			return nil
		}
	})
}

func (b backend) DeleteReplica(_ context.Context, f fleet.Fence, r fleet.Replica) error {
	return b.on(r.Host, f, func(h *host) error {
		if there := h.replicas[f.Shard]; there != nil && there.id == r.ID {
			b.stop(there)
			delete(h.replicas, f.Shard)
		}
		return nil
	})
}

func (b backend) State(_ context.Context, shard string) (autopilot.State, error) {
	leader, err := b.leader(shard)
	if err != nil {
		return autopilot.State{}, err
	}
	return leader.pilot.State()
}

func (b backend) MoveLeader(ctx context.Context, f fleet.Fence, to fleet.Replica) error {
	leader, err := b.leader(f.Shard)
	if err != nil {
		return err
	}
	if err := b.on(leader.host, f, func(*host) error { return nil }); err != nil {
		return err
	}
	return leader.pilot.Transfer(ctx, to.ID)
}

// on stands for an RPC to a host.
func (b backend) on(id string, f fleet.Fence, do func(*host) error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	h := b.hosts[id]
	if h == nil || !h.on {
		return fmt.Errorf("%s does not answer", id)
	}
	if err := h.gate.Admit(f); err != nil {
		return err
	}
	return do(h)
}
