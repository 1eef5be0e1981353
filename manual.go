package autopilot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
)

// Remove takes a member out of raft's configuration now, also while the autopilot is paused. It
// skips the rules that only make pruning wait, from RuleCleanupOff to RuleListDoubt; a refusal by
// any other is returned as a Hold. A listed server is passed to Delegate.RemoveFailedServer first,
// and is kept if it stays listed as alive or unknown, since it would be added again.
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
		select {
		case <-time.After(50 * time.Millisecond):
		case <-ctx.Done():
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

func (r *request) answer(err error) {
	if !r.answered.Swap(true) {
		r.result <- err
	}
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
	l.open = slices.DeleteFunc(l.open, func(r *request) bool { return r.answered.Load() || r.ctx.Err() != nil })
	// The Delegate is told of one removal at a time, so that it drops none that the guard then holds.
	releasing := false
	for _, r := range l.open {
		t, removal := l.view.track(r.id), r.action == ActionRemove
		impatient := (!removal || s.Problem != "") && s.Time.Sub(r.taken) >= s.Config.LastContactThreshold
		if l.view.reading < r.reading && !impatient || removal && releasing || t != nil && t.busy(r.action) {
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

// beingRemoved reports whether a request by hand is under way to remove a server.
func (l *leadership) beingRemoved(id raft.ServerID) bool {
	return slices.ContainsFunc(l.open, func(r *request) bool { return r.action == ActionRemove && r.id == id && !r.answered.Load() })
}

// planByHand puts a requested step before the guard. With no step and no error, there is nothing to do.
func planByHand(s *State, proposal Proposal, action Action, id raft.ServerID) (decision, error) {
	p := newPlanner(s, proposal)
	m := move{action: action, server: s.find(id), byHand: true}
	switch {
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
	if h, held := p.obstacle(m); held {
		return decision{}, h
	}
	p.take(m, "it was asked for by hand")
	return p.decision, nil
}
