package raftops

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/raft"
)

// Node is the part of *raft.Raft that tells who leads.
type Node interface {
	State() raft.RaftState
	CurrentTerm() uint64
	LeaderWithID() (raft.ServerAddress, raft.ServerID)
	RegisterObserver(*raft.Observer)
	DeregisterObserver(*raft.Observer)
}

// A Leader is one server at the head of one term. Leader, follower and leader again look unchanged
// but for the term.
type Leader struct {
	Term    uint64 // 0 unless it is this server
	ID      raft.ServerID
	Address raft.ServerAddress
}

// CurrentLeader returns who leads, and whether that is this server. The Leader is zero if nobody is
// known to, or if raft changed between the several calls that it takes to ask.
func CurrentLeader(n Node) (leader Leader, isLocal bool) {
	term, led := n.CurrentTerm(), n.State() == raft.Leader
	address, id := n.LeaderWithID()
	leads := n.State() == raft.Leader
	switch {
	case !led && !leads:
		return Leader{ID: id, Address: address}, false
	case led != leads || id == "" || term != n.CurrentTerm():
		return Leader{}, false
	default:
		return Leader{term, id, address}, true
	}
}

// Leads reports whether this server still leads in a term.
func Leads(n Node, term uint64) bool { return n.State() == raft.Leader && n.CurrentTerm() == term }

// Follow calls look now, and again whenever leadership may have changed. It returns nil when ctx
// ends, and raft.ErrRaftShutdown when raft shuts down.
func Follow(ctx context.Context, n Node, look func()) error {
	changes, stop := watch(n)
	defer stop()
	for ctx.Err() == nil {
		if n.State() == raft.Shutdown {
			return raft.ErrRaftShutdown
		}
		look()
		select {
		case <-changes:
		case <-ctx.Done():
		}
	}
	return nil
}

// watch leaves LeaderCh to the application. An Observer gives no initial state and drops events
// when full, so they serve only as a reason to look.
func watch(n Node) (changes <-chan raft.Observation, stop func()) {
	events := make(chan raft.Observation, 1)
	observer := raft.NewObserver(events, false, func(o *raft.Observation) bool {
		switch o.Data.(type) {
		case raft.RaftState, raft.LeaderObservation:
			return true
		}
		return false
	})
	n.RegisterObserver(observer)
	return events, func() { n.DeregisterObserver(observer) }
}

// AfterShutdown has f called when raft shuts down. An Observer's filter needs no goroutine.
func AfterShutdown(n Node, f func()) {
	n.RegisterObserver(raft.NewObserver(nil, false, func(o *raft.Observation) bool {
		if state, ok := o.Data.(raft.RaftState); ok && state == raft.Shutdown {
			f()
		}
		return false
	}))
}

// TimeToElect returns how long followers may need to replace a leader that has fallen silent. They
// notice within three heartbeat timeouts, and a split vote costs up to two election timeouts.
func TimeToElect(n Node) time.Duration {
	heartbeat, election := Timeouts(n)
	return 3*heartbeat + 4*election
}

// Timeouts returns raft's HeartbeatTimeout and ElectionTimeout, or their defaults if n does not show them.
func Timeouts(n Node) (heartbeat, election time.Duration) {
	if r, ok := n.(interface{ ReloadableConfig() raft.ReloadableConfig }); ok {
		return r.ReloadableConfig().HeartbeatTimeout, r.ReloadableConfig().ElectionTimeout
	}
	c := raft.DefaultConfig()
	return c.HeartbeatTimeout, c.ElectionTimeout
}

// Transferrer is the part of *raft.Raft that Transfer needs.
type Transferrer interface {
	Node
	LeadershipTransferToServer(raft.ServerID, raft.ServerAddress) raft.Future
}

// Transfer hands over the leadership of a term, and returns once it is known who leads. Raft reports
// success as soon as this server steps down, whoever wins the election that follows.
func Transfer(ctx context.Context, r Transferrer, term uint64, id raft.ServerID, address raft.ServerAddress) error {
	changes, stop := watch(r)
	defer stop()
	err := Await(ctx, func() raft.Future { return r.LeadershipTransferToServer(id, address) })
	// A leader with a slow disk may be so late to step down that raft reports a timeout.
	if err != nil && (r.State() != raft.Follower || errors.Is(err, raft.ErrNotLeader) || ctx.Err() != nil) {
		return err
	}
	for {
		switch _, leader := r.LeaderWithID(); {
		case leader == id:
			return nil
		case leader != "" && r.CurrentTerm() > term:
			return fmt.Errorf("%q was elected instead", leader)
		case ctx.Err() != nil:
			return fmt.Errorf("waiting for the election: %w", context.Cause(ctx))
		}
		select {
		case <-changes:
		case <-ctx.Done(): // one last look, as the election may be the reason why ctx has ended
		}
	}
}
