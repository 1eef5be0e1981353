package operator

import (
	"context"
	"net/http"
	"time"
)

// Reads may need no token, so there is a bound on what they make a server do at once. Changes never
// wait for them. docs/limits.md states these figures.
type readers struct {
	answers   *queue // copying and encoding a State
	forecasts *queue // a forecast can take seconds, so it must not hold up the answers
	polls     *queue // each holds a connection
}

func newReaders() readers {
	return readers{answers: newQueue(8, 1024), forecasts: newQueue(1, 32), polls: newQueue(1024, 0)}
}

// maxQueueTime is the longest wait for a turn.
const maxQueueTime = 5 * time.Second

var errBusy = failure(http.StatusServiceUnavailable, "this server has too many reads to answer; try again")

// A queue lets some requests work, and some more wait for that in order.
type queue struct{ working, admitted chan struct{} }

func newQueue(working, waiting int) *queue {
	return &queue{make(chan struct{}, working), make(chan struct{}, working+waiting)}
}

// enter waits for a turn, which leave ends.
func (q *queue) enter(ctx context.Context) (leave func(), err error) {
	select {
	case q.admitted <- struct{}{}:
	default:
		return nil, errBusy
	}
	ctx, cancel := context.WithTimeout(ctx, maxQueueTime)
	defer cancel()
	select {
	case q.working <- struct{}{}:
		return func() { <-q.working; <-q.admitted }, nil
	case <-ctx.Done():
		<-q.admitted
		return nil, errBusy
	}
}

// A turn is a request's place in a queue, if it has one. A request gives it up before it waits for
// anything else: the application, the leader, a change or its client.
type turn struct{ leave func() }

func (t *turn) take(ctx context.Context, q *queue) (err error) {
	t.end()
	t.leave, err = q.enter(ctx)
	return err
}

func (t *turn) end() {
	if t.leave != nil {
		t.leave()
		t.leave = nil
	}
}
