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

// byHand gives a request to the loop, and waits for its answer.
func (a *Autopilot) byHand(ctx context.Context, action Action, id raft.ServerID) error {
	r := newRequest(ctx, action, id)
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
	return fmt.Errorf("%s %q: %w", action, id, ctx.Err())
}
