package autopilot

import (
	"context"
	"fmt"
	"time"

	"github.com/autopilot/autopilot/internal/signal"
)

// A Delegate tells the autopilot what the application knows and raft does not. Only the leader
// calls it. Its methods may be called concurrently, and may call State.
type Delegate interface {
	// Config returns the current settings, which should be the same on every server.
	Config(context.Context) (Config, error)
	// KnownServers returns every server that should be in the cluster, this one included, in any
	// order. While it is unsure it should return an error: the autopilot then changes nothing.
	KnownServers(context.Context) ([]Server, error)
	// RemoveFailedServer is called before a listed server is removed from raft's configuration.
	// The Delegate should stop listing it until it returns. An error holds the removal.
	RemoveFailedServer(context.Context, Server) error
}

// A Notifier is a Delegate that tells when its answers change, so that the autopilot need not wait
// for its next poll.
type Notifier interface {
	// Changed returns a channel that is closed, or receives a value, at the next change. It is
	// called again before each read.
	Changed() <-chan struct{}
}

// A reading is one answer of the Delegate. A part that failed is nil.
type reading struct {
	number  uint64 // the latest request for a reading when this one began
	config  *Config
	list    *listing
	problem string
}

// readDelegate polls the Delegate for as long as this leadership lasts.
func (l *leadership) readDelegate() {
	if !l.awaitFSM() {
		return
	}
	var (
		last    *listing
		changed <-chan struct{}
	)
	poll := time.NewTimer(l.pollInterval)
	defer poll.Stop()
	for l.ctx.Err() == nil {
		if n, ok := l.delegate.(Notifier); ok {
			changed = n.Changed()
		}
		r := l.read(last)
		if r.list != nil {
			last = r.list
		}
		l.post(func() { l.view.accept(r) })

		poll.Reset(l.pollInterval)
		select {
		case <-poll.C:
		case <-changed:
		case <-l.reread:
		case <-l.ctx.Done():
		}
	}
}

// awaitFSM waits until the application has applied what earlier leaders committed. Before that, a
// replicated Config may lack a pause or a higher MinQuorum.
func (l *leadership) awaitFSM() bool {
	barrier := func() error { return l.raft.Barrier(enqueueTimeout).Error() }
	for l.ctx.Err() == nil {
		if signal.Await(l.ctx, barrier) == nil { // however long that takes
			return true
		}
		signal.Sleep(l.ctx, 100*time.Millisecond)
	}
	return false
}

// read asks for the list and then for the Config, so that a slow list does not hide a pause.
func (l *leadership) read(last *listing) reading {
	r := reading{number: l.readsAsked.Load()}

	list, listErr := within(l.ctx, l.calls.Go, func(ctx context.Context) (*listing, error) {
		servers, err := l.delegate.KnownServers(ctx)
		if err != nil {
			return nil, err
		}
		return last.update(servers)
	})
	if r.list = list; listErr != nil {
		r.problem = fmt.Sprintf("cannot use the Delegate's list of servers: %v", listErr)
	}

	config, configErr := within(l.ctx, l.calls.Go, func(ctx context.Context) (*Config, error) {
		c, err := l.delegate.Config(ctx)
		if err == nil {
			err = c.Validate()
		}
		if err != nil {
			return nil, err
		}
		c = c.clone()
		return &c, nil
	})
	if r.config = config; configErr != nil {
		r.problem = fmt.Sprintf("cannot use the Delegate's Config: %v", configErr)
	}
	return r
}
