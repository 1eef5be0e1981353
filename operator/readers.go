package operator

import (
	"context"
	"encoding/json"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// Reads may need no token, so there is a bound on what they make a server do at once. Changes never
// wait for them. docs/guarantees.md states these figures.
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

// A broadcast lets any number of requests share one subscription to the State, and one encoding of it.
type broadcast struct {
	pilot   *autopilot.Autopilot
	changed signal.Signal

	mu       sync.Mutex
	watchers int
	latest   *latestCursor // of the subscription that runs while there are watchers
	stop     context.CancelFunc

	begun    atomic.Uint64 // encodings
	encoding chan struct{} // a lock on the rest that a request can give up on
	number   uint64        // of the encoding in body
	body     []byte
}

// latestCursor is what a subscription has yielded last. The cursor is empty if that was an error.
type latestCursor struct {
	known  bool
	cursor string
}

func newBroadcast(pilot *autopilot.Autopilot) *broadcast {
	return &broadcast{pilot: pilot, encoding: make(chan struct{}, 1)}
}

// await returns once this server has no State with that cursor, or the wait is over.
func (b *broadcast) await(ctx context.Context, cursor string, wait time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	latest := b.join()
	defer b.leave()
	for ctx.Err() == nil {
		changed := b.changed.Next()
		b.mu.Lock()
		over := latest.known && (latest.cursor != cursor || cursor == "")
		b.mu.Unlock()
		if over {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

func (b *broadcast) join() *latestCursor {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.watchers++
	if b.watchers == 1 {
		var ctx context.Context
		ctx, b.stop = context.WithCancel(context.Background())
		b.latest = new(latestCursor)
		go b.subscribe(ctx, b.latest)
	}
	return b.latest
}

func (b *broadcast) leave() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.watchers--
	if b.watchers == 0 {
		b.stop()
	}
}

func (b *broadcast) subscribe(ctx context.Context, latest *latestCursor) {
	for s, err := range b.pilot.Subscribe(ctx) {
		b.mu.Lock()
		*latest = (latestCursor{known: true})
		if err == nil {
			latest.cursor = cursorOf(s)
		}
		b.mu.Unlock()
		b.changed.Raise()
	}
}

// mark is for a request that is ready for its answer. Any State that is read from then on will do for it.
func (b *broadcast) mark() uint64 { return b.begun.Load() }

// encoded returns the Status of a State that was read after a mark.
func (b *broadcast) encoded(ctx context.Context, mark uint64, read func(context.Context) (autopilot.State, error)) ([]byte, error) {
	select {
	case b.encoding <- struct{}{}:
		defer func() { <-b.encoding }()
	case <-ctx.Done():
		return nil, autopilot.ErrNotReady // only that keeps a read waiting
	}
	if b.number > mark {
		return b.body, nil
	}
	number := b.begun.Add(1)
	s, err := read(ctx)
	if err != nil {
		return nil, err
	}
	body, err := json.Marshal(current(s))
	if err != nil {
		return nil, err
	}
	body = append(body, '\n')
	b.number, b.body = number, body
	return b.body, nil
}
