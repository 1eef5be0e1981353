package autopilot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// AddServer makes s a non-voter, which the Promoter may then promote, or gives a member its new
// address. It is the only way in: being listed is not enough. It needs neither Start nor reconciliation.
//
// A member that has the address is removed first, but only if it is silent and not listed as alive.
// A refusal by the guard is a Hold of the root package, which errors.As finds.
func (a *Autopilot) AddServer(s *Server) error {
	if s == nil {
		return errors.New("AddServer: the Server is nil")
	}
	if err := (core.Server{ID: s.ID, Address: s.Address}).Validate(); err != nil {
		return fmt.Errorf("AddServer: %w", err)
	}
	if m, ok := a.member(s.ID); ok && m.Address == s.Address {
		return nil
	}
	return a.submit(&request{action: core.ActionAdd, server: s.clone()}, a.core.Add)
}

// RemoveServer takes a server out of raft's configuration, if it is there, whatever the delegate
// and the Promoter say of it. It needs neither Start nor reconciliation.
//
// Inside RemoveFailedServer it returns at once, and the removal follows.
//
// The guard refuses to remove the leader, to go below MinQuorum and to risk the quorum. Its refusal
// is a Hold of the root package, which errors.As finds.
func (a *Autopilot) RemoveServer(id raft.ServerID) error {
	if _, ok := a.member(id); !ok {
		return nil
	}
	if _, pruning := a.releasing.Load(id); pruning {
		// This may be RemoveFailedServer calling, and the removal waits for that to return.
		go func() { _ = a.remove(id) }() // a refusal shows as the Hold on its pruning
		return nil
	}
	return a.remove(id)
}

func (a *Autopilot) remove(id raft.ServerID) error {
	if err := a.submit(&request{action: core.ActionRemove, server: Server{ID: id}}, a.core.Remove); !errors.Is(err, core.ErrUnknownServer) {
		return err
	}
	return nil // it was pruned meanwhile
}

// NumVoters counts the voters in raft's configuration as it is now, healthy or not.
func (a *Autopilot) NumVoters() (int, error) {
	f := a.raft.GetConfiguration()
	if err := f.Error(); err != nil {
		return 0, fmt.Errorf("reading raft's configuration: %w", err)
	}
	n := 0
	for _, m := range f.Configuration().Servers {
		if m.Suffrage == raft.Voter {
			n++
		}
	}
	return n, nil
}

func (a *Autopilot) member(id raft.ServerID) (raft.Server, bool) {
	for _, m := range a.core.Members() {
		if m.ID == id {
			return m, true
		}
	}
	return raft.Server{}, false
}

// A request is a call of AddServer or RemoveServer that is under way.
type request struct {
	action core.Action
	server Server
}

// requested returns the servers for which such a call is under way.
func (a *Autopilot) requested(action core.Action) (servers []Server) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, r := range a.requests {
		if r.action == action {
			servers = append(servers, r.server)
		}
	}
	return servers
}

// requestTimeout is how long a request may take beyond its wait for statistics. The core gives up
// on raft and on the delegate well before.
const requestTimeout = 30 * time.Second

// submit has the core carry out a request. Statistics trail the facts: a server that has just died
// still seems to answer, and one that is back does not yet. Callers do not expect to have to try
// again, so a Hold that rests on statistics is final only once they have had time to catch up.
func (a *Autopilot) submit(r *request, call func(context.Context, raft.ServerID) error) error {
	a.mu.Lock()
	a.requests = append(a.requests, r)
	a.mu.Unlock()
	s := a.joinShift()
	defer func() {
		a.mu.Lock()
		a.requests = slices.DeleteFunc(a.requests, func(other *request) bool { return other == r })
		a.mu.Unlock()
		a.leaveShift(s)
		a.core.Refresh()
	}()
	a.surveyor.prompt()

	patience := a.silenceLimit(a.config.Load()) + 2*a.updateInterval
	ctx, cancel := context.WithTimeout(context.Background(), patience+requestTimeout)
	defer cancel()
	for final := time.Now().Add(patience); ; {
		err, pause := call(ctx, r.server.ID), 5*time.Millisecond
		switch {
		case err == nil:
			return nil
		case a.raft.State() != raft.Leader:
			return err
		case s.ctx.Err() != nil: // Stop ends the autopilot's own work, and not the caller's
			a.leaveShift(s)
			s = a.joinShift()
		case errors.Is(err, core.ErrNotRunning), errors.Is(err, core.ErrNotReady):
		case restsOnStatistics(err) && time.Now().Before(final):
			pause = a.updateInterval / 4
		default:
			return err
		}
		if !signal.Sleep(ctx, pause) {
			return err
		}
	}
}

func restsOnStatistics(err error) bool {
	var h core.Hold
	return errors.As(err, &h) && (h.Rule == core.RuleAddressConflict || h.Rule == core.RuleLiveQuorum || h.Rule == core.RuleLastSpare)
}
