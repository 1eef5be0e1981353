package fleet

import (
	"context"
	"errors"
	"fmt"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement"
)

// A Backend is the application's side of a Controller. Every value that passes can be serialized,
// so its methods may be RPCs. They are called concurrently, must return when ctx ends, and must not
// change what they have returned. A write may be repeated, and may arrive late: its Fence tells.
type Backend interface {
	// Hosts returns every host. Take one off the list only when its disk is gone for good, as its
	// replicas are then forgotten and not deleted. With a new disk it needs a new ID.
	Hosts(ctx context.Context) ([]Host, error)
	// Shards returns every shard, each with the last Roster that was set. One that is no longer
	// listed is left as it is: to delete one, tag it placement:delete and wait for Roster.Deleted.
	// Never use an ID again.
	Shards(ctx context.Context) ([]Shard, error)
	// SetRoster stores a shard's Roster, where the shard's replicas can read it. It must refuse,
	// atomically, unless f.Term is the control group's current term and f.Revision is that of the
	// stored Roster.
	SetRoster(ctx context.Context, f Fence, r Roster) error

	// CreateReplica starts an empty raft server with an autopilot on r.Host, unless it is there
	// already, and bootstraps it if any founders are given and it has no state. The host must keep
	// it running from then on, across restarts, and must first pass f to its Gate.
	CreateReplica(ctx context.Context, f Fence, r Replica, founders []raft.Server) error
	// DeleteReplica stops the replica with r.ID and deletes its data, if it is there. The host must
	// first pass f to its Gate.
	DeleteReplica(ctx context.Context, f Fence, r Replica) error

	// State returns the State of the autopilot that leads a shard, or an error if none does.
	State(ctx context.Context, shard string) (autopilot.State, error)
	// MoveLeader calls Transfer on that autopilot. Its host must first pass f to its Gate.
	MoveLeader(ctx context.Context, f Fence, to Replica) error
}

// Host is a placement.Host that can be reached. Set Down as soon as it seems so: the Controller
// waits before it acts on that.
type Host struct {
	placement.Host
	// Address is the raft address of every replica on the host. Where each has a port of its own,
	// give its transport a raft.ServerAddressProvider.
	Address raft.ServerAddress `json:"address"`
}

// Shard is one raft group, with the tags of package placement. A new one has the zero Roster.
type Shard struct {
	ID     string            `json:"id"`
	Tags   map[string]string `json:"tags,omitempty"`
	Roster Roster            `json:"roster"`
}

// A Fence says which shard a write is for, and on whose word.
type Fence struct {
	Shard string `json:"shard"`
	// Term is the one in which the Controller leads the control group.
	Term uint64 `json:"term"`
	// Revision is that of the Roster from which the write follows.
	Revision uint64 `json:"revision"`
}

// ErrFenced means that a later write has overtaken this one.
var ErrFenced = errors.New("fenced off")

// A Gate keeps a host from acting on a write that has been overtaken, such as the creation of a
// replica that has been deleted since. The zero value is ready. The host keeps it on disk, and
// holds one lock across Admit and the creation or deletion. A control group that is built anew
// begins at a low term, so every Gate must then be reset.
type Gate struct {
	Term      uint64            `json:"term"`
	Revisions map[string]uint64 `json:"revisions,omitempty"` // by shard, in that term
}

// Admit records f, or returns an error that matches ErrFenced.
func (g *Gate) Admit(f Fence) error {
	switch {
	case f.Term < g.Term:
		return fmt.Errorf("%w: the controller of term %d has followed that of term %d", ErrFenced, g.Term, f.Term)
	case f.Term > g.Term || g.Revisions == nil:
		g.Term, g.Revisions = f.Term, map[string]uint64{}
	case f.Revision < g.Revisions[f.Shard]:
		return fmt.Errorf("%w: revision %d of the roster has followed %d", ErrFenced, g.Revisions[f.Shard], f.Revision)
	}
	g.Revisions[f.Shard] = f.Revision
	return nil
}
