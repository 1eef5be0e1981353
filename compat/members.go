package autopilot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
)

// AddServer makes s a non-voter, which the Promoter may then promote, or gives a member its new
// address. It is the only way in: being listed is not enough. A member that has the address is removed
// first, as by RemoveServer, if it is silent. One that answers keeps it. A voter that answers is moved only
// while the others are a majority, which can undo a wrong address.
//
// Like RemoveServer, it needs neither Start nor reconciliation, and may be called with a lock that the
// delegate takes. A refusal is a Hold of the root package, which errors.As finds. Raft's own errors
// are returned as they are.
func (a *Autopilot) AddServer(s *Server) error {
	if s == nil {
		return errors.New("AddServer: the Server is nil")
	}
	if err := (core.Server{ID: s.ID, Address: s.Address}).Validate(); err != nil {
		return fmt.Errorf("AddServer: %w", err)
	}
	return a.change(func(members []raft.Server) *edit {
		holder := slices.IndexFunc(members, func(m raft.Server) bool { return m.Address == s.Address })
		switch i := indexOf(members, s.ID); {
		case holder >= 0 && holder == i:
			return nil
		case holder >= 0:
			return &edit{action: core.ActionRemove, server: members[holder], newcomer: s}
		case i >= 0:
			return &edit{action: core.ActionReaddress, server: members[i], newcomer: s}
		default:
			return &edit{action: core.ActionAdd, server: raft.Server{ID: s.ID, Suffrage: raft.Nonvoter}, newcomer: s}
		}
	})
}

// RemoveServer takes a server out of raft's configuration, if it is there, whatever the delegate, the
// Promoter and MinQuorum say. It refuses only if the voters that stay have no working majority.
//
// A leader may remove itself. Raft then steps down, or shuts down if ShutdownOnRemove is set, and the
// others hold an election.
func (a *Autopilot) RemoveServer(id raft.ServerID) error {
	return a.change(func(members []raft.Server) *edit {
		if i := indexOf(members, id); i >= 0 {
			return &edit{action: core.ActionRemove, server: members[i]}
		}
		return nil
	})
}

// NumVoters counts the voters in raft's configuration as it is now, healthy or not.
func (a *Autopilot) NumVoters() (int, error) {
	members, err := a.members()
	return len(raftops.Voters(members)), err
}

func (a *Autopilot) members() ([]raft.Server, error) {
	f := a.raft.GetConfiguration()
	if err := f.Error(); err != nil {
		return nil, err
	}
	return f.Configuration().Servers, nil
}

func indexOf(members []raft.Server, id raft.ServerID) int {
	return slices.IndexFunc(members, func(m raft.Server) bool { return m.ID == id })
}

// An edit is one change to raft's configuration that the application has called for. It does not go
// through the core's planner, which takes no step without a new word from the delegate.
type edit struct {
	action   core.Action
	server   raft.Server // as raft has it
	newcomer *Server     // what AddServer was given; nil for RemoveServer
}

// completes is false for the removal that makes room for a newcomer.
func (e *edit) completes() bool { return e.action != core.ActionRemove || e.newcomer == nil }

// callLimit ends a call that other changes keep overtaking.
const callLimit = 30 * time.Second

// change makes the edits that next returns for raft's members, until it returns nil or the last.
func (a *Autopilot) change(next func([]raft.Server) *edit) error {
	members, err := a.members()
	if err != nil || next(members) == nil {
		return err
	}
	a.turn <- struct{}{}
	defer func() { <-a.turn }()
	defer a.watchHeartbeats()()
	ctx, cancel := context.WithTimeout(context.Background(), callLimit)
	defer cancel()
	for {
		// Where the core has changed something meanwhile, the edit is planned again.
		if done, err := a.attempt(ctx, next); done || err != nil && !raftops.Outdated(err) {
			return raftError(err)
		}
	}
}

// attempt makes one edit, and reports whether the call is done.
func (a *Autopilot) attempt(ctx context.Context, next func([]raft.Server) *edit) (done bool, err error) {
	ctx, cancel := call.WithTimeout(ctx)
	defer cancel()
	leader, isLocal := raftops.CurrentLeader(a.raft)
	if !isLocal {
		return false, raft.ErrNotLeader
	}
	c := &check{a: a, leader: leader}
	c.configIndex, err = raftops.ConfigurationIndex(ctx, a.raft)
	if err != nil {
		return false, err
	}
	c.members, err = a.members()
	if err != nil {
		return false, err
	}
	c.edit = next(c.members)
	if c.edit == nil {
		return true, nil
	}
	if err := c.run(ctx); err != nil {
		return false, err
	}
	if err := a.commit(ctx, c.edit, c.configIndex, leader.ID); err != nil {
		return false, err
	}
	return c.completes(), nil
}

// commit gives raft an edit of the configuration at index, and shows it among the core's steps.
func (a *Autopilot) commit(ctx context.Context, e *edit, index uint64, self raft.ServerID) (err error) {
	change := raftops.Change{Command: raft.RemoveServer, ID: e.server.ID}
	reason := "the application called RemoveServer"
	switch {
	case !e.completes():
		reason = fmt.Sprintf("it is silent, and the application called AddServer for %s at its address", e.newcomer.ID)
	case e.newcomer != nil:
		change.Command, change.Address, reason = raft.AddNonvoter, e.newcomer.Address, "the application called AddServer"
		a.recentAdds.note(e.newcomer, a.longGrace())
	}
	if change.Command == raft.RemoveServer && change.ID == self {
		err = a.removeSelf(ctx, change, index)
	} else {
		_, err = raftops.Commit(ctx, a.raft, change, index)
	}
	if err != nil {
		return fmt.Errorf("%s %q: %w", e.action, change.ID, err)
	}
	a.local.RecordStep(core.Step{Time: time.Now(), Action: e.action, ID: change.ID, Address: change.Address, Reason: reason})
	a.sampler.prompt()
	return nil
}

// removeSelf does not wait for the answer that raft owes after it has stepped down. Raft fails what it
// has not committed by then; the rest waits for the FSM, which never answers once raft has shut down.
func (a *Autopilot) removeSelf(ctx context.Context, change raftops.Change, index uint64) error {
	errCommitted := errors.New("committed")
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for signal.Sleep(ctx, lookInterval) {
			if members, err := a.members(); err == nil && indexOf(members, change.ID) < 0 && a.raft.State() != raft.Leader {
				signal.Sleep(ctx, 100*time.Millisecond) // a failure follows the change of state at once
				cancel(errCommitted)
			}
		}
	}()
	if _, err := raftops.Commit(ctx, a.raft, change, index); !errors.Is(err, errCommitted) {
		return err
	}
	return nil
}

// raftError returns the error of raft's that err wraps, as callers compare those, or else err.
func raftError(err error) error {
	for _, known := range []error{
		raft.ErrNotLeader, raft.ErrLeadershipLost, raft.ErrLeadershipTransferInProgress, raft.ErrRaftShutdown, raft.ErrEnqueueTimeout,
	} {
		if errors.Is(err, known) {
			return known
		}
	}
	return err
}
