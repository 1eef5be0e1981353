package autopilot

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// Add makes a listed server a non-voter now, or gives a member the address that it is listed at,
// also while the autopilot is paused. A superseded member that has the address is removed first, as
// by Remove. It returns nil once raft has the server at that address, and a Hold if it refuses.
// Only WithJoinsOnRequest makes it necessary.
func (a *Autopilot) Add(ctx context.Context, id raft.ServerID) error {
	return a.byHand(ctx, wish{action: ActionAdd, id: id})
}

// Remove takes a member out of raft's configuration now, also while the autopilot is paused. It
// skips the rules that only make pruning wait, from RuleCleanupOff to RuleListDoubt; a refusal by
// any other is returned as a Hold. A listed server is passed to Delegate.RemoveFailedServer first,
// and is kept if it stays listed as alive or unknown, since it would be added again, unless joins
// are on request.
func (a *Autopilot) Remove(ctx context.Context, id raft.ServerID) error {
	return a.byHand(ctx, wish{action: ActionRemove, id: id})
}

// Transfer hands leadership to a voter that is fit to lead, or to the best placed one if id is empty,
// also while the autopilot is paused. It returns nil once that server leads, and a Hold if it refuses.
func (a *Autopilot) Transfer(ctx context.Context, id raft.ServerID) error {
	return a.byHand(ctx, wish{action: ActionTransfer, id: id})
}

// HandOver has this server give up leadership, as it should before it shuts down. It returns nil
// once it does not lead, and so at once on a follower. While the guard holds the transfer it keeps
// trying until ctx ends, unless there is no other voter. Call it before you stop Run.
//
// Unlike Transfer, it settles for a voter with a backlog if there is no other, and does not wait out
// the back-off of an earlier transfer that failed.
func (a *Autopilot) HandOver(ctx context.Context) error {
	var (
		err, cause error     // the last refusal says more than a deadline does
		next       time.Time // a transfer of its own that fails is not followed by another at once
	)
	for {
		if before := a.memory.transferBackoff(); !time.Now().Before(next) {
			err = a.byHand(ctx, wish{action: ActionTransfer, parting: true})
			if a.memory.transferBackoff() != before {
				next = time.Now().Add(transferPace.First)
			}
		}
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

// byHand gives a request to the loop, and waits for its answer.
func (a *Autopilot) byHand(ctx context.Context, w wish) error {
	r := newRequest(ctx, w)
	for ctx.Err() == nil {
		changed := a.changed.Next()
		l, err := a.leadership()
		var requests chan *request
		if err == nil {
			requests = l.incoming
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
	if h := r.held.Load(); h != nil {
		return fmt.Errorf("%w: %w", ctx.Err(), *h)
	}
	return fmt.Errorf("%s %q: %w", w.action, w.id, ctx.Err())
}
