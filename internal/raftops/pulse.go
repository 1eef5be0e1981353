package raftops

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// A Pulse tells whether a leader's main loop turns. Nothing else shows it: heartbeats go past the loop,
// and LastIndex has no entry that is still being written. It is safe for concurrent use.
type Pulse struct {
	mu    sync.Mutex
	since time.Time
}

// Take asks the loop a question that writes and sends nothing, again and again until ctx ends.
func (p *Pulse) Take(ctx context.Context, r Configurer, interval func() time.Duration) {
	for signal.Sleep(ctx, interval()) {
		p.set(time.Now())
		for err := raft.ErrEnqueueTimeout; errors.Is(err, raft.ErrEnqueueTimeout) && signal.Sleep(ctx, time.Millisecond); {
			_, err = ConfigurationIndex(ctx, r)
		}
		p.set(time.Time{})
	}
}

// WaitingSince returns when the question that is still open was asked, or zero. The loop also leaves
// it open while a configuration, or the first entry of its term, is not committed.
func (p *Pulse) WaitingSince() time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.since
}

func (p *Pulse) set(since time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.since = since
}
