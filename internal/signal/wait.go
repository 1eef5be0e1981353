package signal

import (
	"context"
	"time"
)

// Poke wakes the reader of a channel that has room for one, and never waits.
func Poke(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// Sleep reports whether d passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Await returns what call does, or abandons it when ctx ends. A raft future stays unanswered while
// the FSM is stuck, and may do so for good after Shutdown.
func Await(ctx context.Context, call func() error) error {
	answer := make(chan error, 1)
	go func() { answer <- call() }()
	select {
	case err := <-answer:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
