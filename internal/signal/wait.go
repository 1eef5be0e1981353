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

// Abandonable has start run f on a goroutine, and returns its error or, once ctx ends, the cause of
// that. f is then left behind. It is not called if ctx has ended already.
func Abandonable(ctx context.Context, start func(func()), f func() error) error {
	answer := make(chan error, 1)
	start(func() {
		if ctx.Err() == nil {
			answer <- f()
		}
	})
	select {
	case err := <-answer:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
