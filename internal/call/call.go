// Package call runs calls to the application, which may fail, be slow or ignore its context. A
// loop that uses it never waits for one: each runs on a goroutine of its own, can be cancelled, and
// posts its result back. What fails is tried again after a Backoff.
package call

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/autopilot/autopilot/internal/signal"
)

// A Group is all the goroutines that may call the application.
type Group struct{ sync.WaitGroup }

// Drain gives the calls under way a moment to see that their context has ended. Any that is still
// running after that has long since started, and is left behind.
func (g *Group) Drain() {
	done := make(chan struct{})
	go func() {
		g.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(25 * time.Millisecond):
	}
}

// A Runner runs calls off one loop, and brings their results back to it.
type Runner struct {
	ctx     context.Context
	group   *Group
	results chan func()
}

// NewRunner returns a Runner for a loop that lasts as long as ctx.
func NewRunner(ctx context.Context, group *Group) *Runner {
	return &Runner{ctx: ctx, group: group, results: make(chan func())}
}

// Go runs f off the loop, with the loop's context.
func (r *Runner) Go(f func(context.Context)) { r.group.Go(func() { f(r.ctx) }) }

// Post has the loop run a function, unless the loop ends first.
func (r *Runner) Post(result func()) {
	select {
	case r.results <- result:
	case <-r.ctx.Done():
	}
}

// Results has what was posted. The loop runs each function that it receives.
func (r *Runner) Results() <-chan func() { return r.results }

const timeout = 10 * time.Second

var errTimeout = errors.New("no answer within " + timeout.String())

// WithTimeout returns a context that ends when an answer is overdue, with a cause that says so.
func WithTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, errTimeout)
}

// CallWithTimeout returns f's error, or gives up on it when it is overdue or ctx ends. It does not call f if
// ctx has ended already. After an error f may still be running, so read nothing that it sets.
func (r *Runner) CallWithTimeout(ctx context.Context, f func(context.Context) error) error {
	ctx, cancel := WithTimeout(ctx)
	defer cancel()
	return signal.Abandonable(ctx, r.group.Go, func() error { return f(ctx) })
}
