package autopilot

import (
	"context"
	"errors"
	"fmt"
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

// A request is a step asked for by hand. The loop works on one at a time, ahead of its own steps.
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

// openRequests returns the channel of requests if the loop can take one, and else nil.
func (l *leadership) openRequests() chan *request {
	if l.request != nil || !l.published.shown {
		return nil
	}
	return l.requests
}

func (l *leadership) take(r *request) {
	r.taken, r.reading = time.Now(), l.askForReading()
	l.request = r
}

// dropRequest answers a request that the end of the leadership has overtaken.
func (l *leadership) dropRequest() {
	if at := l.attempt; l.request == nil || at.inFlight() && at.request == l.request {
		return
	}
	_, err := currentTenure(l.raft)
	if err == nil {
		err = ErrNotRunning
		if l.runCtx.Err() == nil {
			err = ErrNotReady
		}
	}
	l.request.answer(err)
}

// considerRequest returns the step for the open request if that is due, and answers a request that
// needs no step or is refused.
func (l *leadership) considerRequest(s *State, proposal Proposal) (decision, bool) {
	r := l.request
	if r == nil {
		return decision{}, false
	}
	if !r.answered.Load() && r.ctx.Err() == nil {
		impatient := r.action == ActionTransfer && s.Time.Sub(r.taken) >= s.Config.LastContactThreshold
		if t := l.view.track(r.id); l.view.reading < r.reading && !impatient || t != nil && t.busy(r.action) {
			return decision{}, false
		}
		d, err := planByHand(s, proposal, r.action, r.id)
		if d.step.Action != "" {
			return d, true
		}
		r.answer(err)
	}
	l.request = nil
	return decision{}, false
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
