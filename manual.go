package autopilot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// Add makes a listed server a non-voter now, or gives a member the address that it is listed at,
// also while the autopilot is paused. A superseded member that has the address is removed first, as
// by Remove. It returns nil once raft has the server at that address, and a Hold if it refuses.
// Only WithJoinsOnRequest makes it necessary.
func (a *Autopilot) Add(ctx context.Context, id raft.ServerID) error {
	return a.byHand(ctx, ActionAdd, id)
}

// Remove takes a member out of raft's configuration now, also while the autopilot is paused. It
// skips the rules that only make pruning wait, from RuleCleanupOff to RuleListDoubt; a refusal by
// any other is returned as a Hold. A listed server is passed to Delegate.RemoveFailedServer first,
// and is kept if it stays listed as alive or unknown, since it would be added again, unless joins
// are on request.
func (a *Autopilot) Remove(ctx context.Context, id raft.ServerID) error {
	return a.byHand(ctx, ActionRemove, id)
}

// Transfer hands leadership to a healthy voter, or to the best placed one if id is empty, also
// while the autopilot is paused. It returns nil once that server leads, and a Hold if it refuses.
func (a *Autopilot) Transfer(ctx context.Context, id raft.ServerID) error {
	return a.byHand(ctx, ActionTransfer, id)
}

// HandOver has this server give up leadership, as it should before it shuts down. It returns nil
// once it does not lead, and so at once on a follower. While the guard holds the transfer it keeps
// trying until ctx ends, unless there is no other voter. Call it before you stop Run.
func (a *Autopilot) HandOver(ctx context.Context) error {
	var cause error // the last refusal, which says more than a deadline does
	for {
		err := a.Transfer(ctx, "")
		if a.raft.State() != raft.Leader {
			return nil
		}
		if ctx.Err() == nil {
			cause = err
		}
		if s, stateErr := a.State(); errors.Is(err, ErrNotRunning) || stateErr == nil && countVotes(&s).voters == 1 {
			return err
		}
		if !signal.Sleep(ctx, 50*time.Millisecond) {
			if cause == nil {
				return err
			}
			return fmt.Errorf("%w: %w", ctx.Err(), cause)
		}
	}
}

// A request is a step asked for by hand. The loop takes them in order, ahead of its own steps.
type request struct {
	ctx    context.Context
	action Action
	id     raft.ServerID

	taken    time.Time
	reading  uint64 // it is judged on a reading that began after it came
	answered atomic.Bool
	result   chan error
}

func (r *request) open() bool { return !r.answered.Load() && r.ctx.Err() == nil }

func (r *request) answer(err error) {
	if !r.answered.Swap(true) {
		r.result <- err
	}
}

// endsWith reports whether a step completes the request. A removal may begin with a demotion, and
// an addition with the removal of the server that had the address.
func (r *request) endsWith(step Action) bool {
	return step == r.action || step == ActionReaddress
}

func (a *Autopilot) byHand(ctx context.Context, action Action, id raft.ServerID) error {
	r := &request{ctx: ctx, action: action, id: id, result: make(chan error, 1)}
	for ctx.Err() == nil {
		changed := a.changed.Next()
		l, err := a.leadership()
		var requests chan *request
		if err == nil {
			requests = l.requests
		} else if !errors.Is(err, ErrNotReady) {
			return err
		}
		select {
		case requests <- r:
			select {
			case err := <-r.result:
				return err
			case <-ctx.Done():
			}
		case <-changed:
		case <-ctx.Done():
		}
	}
	return fmt.Errorf("%s %q: %w", action, id, ctx.Err())
}

// intake returns the channel of requests once the loop can judge them, and nil before.
func (l *leadership) intake() chan *request {
	if !l.published.shown {
		return nil
	}
	return l.requests
}

func (l *leadership) take(r *request) {
	r.taken, r.reading = time.Now(), l.askForReading()
	l.open = append(l.open, r)
}

// dropRequests answers the requests that the end of the leadership has overtaken.
func (l *leadership) dropRequests() {
	_, err := currentTenure(l.raft)
	if err == nil {
		err = ErrNotRunning
		if l.runCtx.Err() == nil {
			err = ErrNotReady
		}
	}
	for _, r := range l.open {
		if !l.attempt.inFlight() || l.attempt.request != r {
			r.answer(err)
		}
	}
}

// nextRequest returns the first open request that is due, with its step. It answers those that
// need no step or are refused.
func (l *leadership) nextRequest(s *State, proposal Proposal) (*request, decision) {
	l.open = slices.DeleteFunc(l.open, func(r *request) bool { return !r.open() })
	// The Delegate is told of one removal at a time, so that it drops none that the guard then holds.
	releasing := false
	for _, r := range l.open {
		action, id := r.action, r.id
		if old := s.predecessor(id); old != nil && action == ActionAdd {
			action, id = ActionRemove, old.ID
		}
		t, removal := l.view.track(id), action == ActionRemove
		impatient := (action == ActionTransfer || s.Problem != "") && s.Time.Sub(r.taken) >= s.Config.LastContactThreshold
		if l.view.reading < r.reading && !impatient || removal && releasing || t != nil && t.busy(action) {
			releasing = releasing || removal && t != nil && t.release.running
			continue
		}
		d, err := planByHand(s, proposal, r.action, r.id)
		if d.step.Action != "" {
			return r, d
		}
		r.answer(err)
	}
	return nil, decision{}
}

// requested reports whether a request by hand is under way.
func (l *leadership) requested(action Action, id raft.ServerID) bool {
	return slices.ContainsFunc(l.open, func(r *request) bool { return r.action == action && r.id == id && r.open() })
}

// planByHand puts a requested step before the guard. With no step and no error, there is nothing to do.
func planByHand(s *State, proposal Proposal, action Action, id raft.ServerID) (decision, error) {
	p := newPlanner(s, proposal)
	m := move{action: action, server: s.find(id), byHand: true}
	switch {
	case action == ActionAdd:
		return p.addByHand(id)
	case action == ActionTransfer && id == "":
		if m.server = p.successor(); m.server == nil {
			return decision{}, Hold{Action: action, ID: s.Leader, Rule: RuleLeader, Reason: "no healthy voter that stays can take over"}
		}
	case m.server == nil || !m.server.member():
		return decision{}, fmt.Errorf("%s %q: %w", action, id, ErrUnknownServer)
	case action == ActionTransfer && id == s.Leader:
		return decision{}, nil
	case action == ActionTransfer:
		if h, unfit := p.unfitToLead(id); unfit {
			return decision{}, m.hold(RuleLeader, h.Reason)
		}
	case s.Problem != "":
		return decision{}, m.hold(RuleDelegate, s.Problem)
	}
	return p.grant(m, askedByHand)
}

const askedByHand = "it was asked for by hand"

// addByHand plans the next step toward having a server in raft's configuration at its listed address.
func (p *planner) addByHand(id raft.ServerID) (decision, error) {
	s := p.state
	srv, old := s.find(id), s.predecessor(id)
	switch {
	case s.Problem != "":
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleDelegate, Reason: s.Problem}
	case srv == nil || !srv.welcome():
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleDelegate, Reason: "it is not listed as alive or unknown; list it first"}
	case srv.conflict:
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleListConflict, Reason: listedTwice}
	case srv.Address == srv.RaftAddress:
		return decision{}, nil
	case old != nil && !s.unproven(old): // nobody has asked for this removal, so silence must be proven
		return p.grant(move{action: ActionRemove, server: old, byHand: true}, whySuperseded(old))
	case srv.member():
		return p.grant(move{action: ActionReaddress, server: srv, address: srv.Address, byHand: true}, askedByHand)
	default:
		return p.grant(move{action: ActionAdd, server: srv, address: srv.Address, byHand: true}, askedByHand)
	}
}

// grant makes m the step, or returns the Hold on it.
func (p *planner) grant(m move, reason string) (decision, error) {
	if h, held := p.obstacle(m); held {
		return decision{}, h
	}
	p.take(m, reason)
	return p.decision, nil
}
