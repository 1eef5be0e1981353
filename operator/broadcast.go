package operator

import (
	"context"
	"encoding/json"
	"sync"
	"sync/atomic"
	"time"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// A broadcast lets any number of requests share one subscription to the State, and one encoding of it.
type broadcast struct {
	pilot   *autopilot.Autopilot
	changed signal.Signal

	mu       sync.Mutex
	watchers int
	latest   *sighted // of the subscription that runs while there are watchers
	stop     context.CancelFunc

	begun    atomic.Uint64 // encodings
	encoding chan struct{} // a lock on the rest that a request can give up on
	number   uint64        // of the encoding in body
	body     []byte
}

// sighted is what a subscription has yielded last. The cursor is empty if that was an error.
type sighted struct {
	yet    bool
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
		over := latest.yet && (latest.cursor != cursor || cursor == "")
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

func (b *broadcast) join() *sighted {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.watchers++
	if b.watchers == 1 {
		var ctx context.Context
		ctx, b.stop = context.WithCancel(context.Background())
		b.latest = new(sighted)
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

func (b *broadcast) subscribe(ctx context.Context, latest *sighted) {
	for s, err := range b.pilot.Subscribe(ctx) {
		b.mu.Lock()
		*latest = (sighted{yet: true})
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
