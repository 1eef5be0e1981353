package monitor

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// Poll is an autopilot.Monitor that asks each member for its statistics through the application's
// own RPC, four times in every LastContactThreshold. Each member is asked on its own, so a call
// that hangs or fails makes only that member unhealthy.
//
// The function should ask at the member's Address, and return what the server there says of itself:
// its ID, raft's CurrentTerm as Term, and raft's LastIndex. Its context ends after one
// LastContactThreshold. Unlike Wrap, Poll cannot tell a divergent log from one that has caught up, and
// sees a follower stalled or backlogged only if the function says so.
type Poll func(ctx context.Context, member raft.Server) (autopilot.Stats, error)

// Watch polls until ctx ends. The autopilot calls it.
func (p Poll) Watch(ctx context.Context, r autopilot.Reporter) {
	var calls sync.WaitGroup
	defer calls.Wait()
	var asking sync.Map // the members with a call under way

	for round := time.NewTimer(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-round.C:
		}
		interval, members := r.Interval(), r.Members()
		for _, m := range members {
			key := [2]string{string(m.ID), string(m.Address)}
			if _, busy := asking.LoadOrStore(key, true); !busy {
				calls.Go(func() {
					defer asking.Delete(key)
					p.ask(ctx, r, m, 4*interval)
				})
			}
		}
		round.Reset(interval)
	}
}

func (p Poll) ask(ctx context.Context, r autopilot.Reporter, m raft.Server, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if ctx.Err() != nil {
		return
	}
	// An answer that comes late describes a server that may be gone.
	if stats, err := p(ctx, m); err == nil && ctx.Err() == nil {
		r.Report(m.ID, m.Address, stats)
	}
}
