package fleet

import (
	"context"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement"
)

// A Roster is all that a Controller knows of a shard. It records each step before taking it, so
// the next Controller carries on by looking. Only a Controller changes it.
type Roster struct {
	// Revision counts the changes. It is 0 until the shard's first members are chosen.
	Revision uint64 `json:"revision"`
	// Voters is how many replicas vote. It is the group's MinQuorum and TargetVoters. It is 0 once
	// the shard's deletion has begun.
	Voters int `json:"voters"`
	// Bootstrapped is true once the group has had a leader. No replica is bootstrapped after that.
	Bootstrapped bool      `json:"bootstrapped"`
	Replicas     []Replica `json:"replicas"`
}

// Replica is one raft server of a shard.
type Replica struct {
	// ID is never used again in this shard, so a server that has lost its data has lost its name too.
	ID      raft.ServerID      `json:"id"`
	Host    string             `json:"host"`
	Address raft.ServerAddress `json:"address"`
	// Group is as in placement.Replica. Only placement.GroupMember votes.
	Group string `json:"group"`
	Phase Phase  `json:"phase"`
	// Leaving means that it is to go once the shard can do without it.
	Leaving bool `json:"leaving"`
	// Lost means that its host has been off the list for DownWait. Another may then take its address.
	Lost bool `json:"lost"`
}

// Phase is how far a replica has come.
type Phase string

// The phases, in order.
const (
	PhaseQueued   Phase = "queued"   // it waits for room under the limits on moves
	PhaseCreating Phase = "creating" // its host is asked to create it
	PhaseJoining  Phase = "joining"  // it catches up
	PhaseActive   Phase = "active"
	PhaseRemoving Phase = "removing" // the group's autopilot takes it out of raft
	PhaseDeleting Phase = "deleting" // raft has removed it, or the whole shard goes; its host is asked to delete it
)

func (r Replica) member() bool { return r.Group == placement.GroupMember }

// copying reports whether r is a move in flight.
func (r Replica) copying() bool {
	return !r.Leaving && (r.Phase == PhaseCreating || r.Phase == PhaseJoining)
}

// arriving reports whether r is wanted and not yet active.
func (r Replica) arriving() bool { return r.copying() || r.Phase == PhaseQueued }

// beingRemoved reports whether r is past the point at which it could be called back.
func (r Replica) beingRemoved() bool { return r.Phase == PhaseRemoving || r.Phase == PhaseDeleting }

// Deleted reports whether the shard was marked for deletion and has no replica left. It can then be
// taken off the list.
func (r Roster) Deleted() bool { return r.deletionBegun() && len(r.Replicas) == 0 }

// deletionBegun reports whether the shard's deletion has begun.
func (r Roster) deletionBegun() bool {
	return r.Bootstrapped && r.Voters == 0 && !slices.ContainsFunc(r.Replicas, func(r Replica) bool { return r.Phase != PhaseDeleting })
}

func (r Roster) clone() Roster {
	r.Replicas = slices.Clone(r.Replicas)
	return r
}

func (r Roster) equal(o Roster) bool {
	return r.Voters == o.Voters && r.Bootstrapped == o.Bootstrapped && slices.Equal(r.Replicas, o.Replicas)
}

// moving reports whether the group's membership has yet to become what the Roster asks for.
func (r Roster) moving() bool {
	return slices.ContainsFunc(r.Replicas, func(r Replica) bool {
		return r.Phase != PhaseDeleting && (r.Phase != PhaseActive || r.Leaving)
	})
}

// members counts those that are to stay.
func (r Roster) members() (n int) {
	for _, replica := range r.Replicas {
		if replica.member() && !replica.Leaving {
			n++
		}
	}
	return n
}

// founders returns the configuration with which the group begins, or nil once it has begun. The
// members do not change until then, so every replica that is bootstrapped gets the same.
func (r Roster) founders() (servers []raft.Server) {
	for _, replica := range r.Replicas {
		if !r.Bootstrapped && replica.member() {
			servers = append(servers, raft.Server{Suffrage: raft.Voter, ID: replica.ID, Address: replica.Address})
		}
	}
	return servers
}

// NewDelegate returns the Delegate for the autopilot of a replica. read returns its shard's latest
// Roster, or an error if it cannot be sure to have that. The Config is base, but for MinQuorum,
// TargetVoters and CleanupDeadServers.
func NewDelegate(base autopilot.Config, read func(context.Context) (Roster, error)) autopilot.Delegate {
	return delegate{base, read}
}

type delegate struct {
	base autopilot.Config
	read func(context.Context) (Roster, error)
}

func (d delegate) Config(ctx context.Context) (autopilot.Config, error) {
	roster, err := d.read(ctx)
	c := d.base
	c.MinQuorum, c.TargetVoters, c.CleanupDeadServers = roster.Voters, roster.Voters, true
	return c, err
}

// KnownServers vouches for every replica until the Controller gives it up, so that the group prunes
// none by itself.
func (d delegate) KnownServers(ctx context.Context) (servers []autopilot.Server, err error) {
	roster, err := d.read(ctx)
	for _, r := range roster.Replicas {
		s := autopilot.Server{ID: r.ID, Address: r.Address, Status: autopilot.StatusAlive, ReadReplica: !r.member(), Drain: r.Leaving}
		if r.Lost {
			s.Status = autopilot.StatusFailed
		}
		if r.Phase == PhaseRemoving {
			s.Status, s.ReadReplica = autopilot.StatusLeft, true // MinQuorum is not to count on it
		}
		if r.Phase != PhaseQueued && r.Phase != PhaseDeleting {
			servers = append(servers, s)
		}
	}
	return servers, err
}

func (delegate) RemoveFailedServer(context.Context, autopilot.Server) error { return nil }
