// Package cas edits the Config by compare-and-set. It cannot name that type, as the root imports it.
package cas

import (
	"context"
	"errors"
	"fmt"
)

// Tries is how often an edit is made before it gives up.
const Tries = 10

// ErrChanged means that a compare-and-set found another index, and changed nothing.
var ErrChanged = errors.New("the Config has changed since it was read")

// A Store is an autopilot.ConfigStore.
type Store[Config any] interface {
	Load(context.Context) (Config, uint64, error)
	CompareAndSet(context.Context, Config, uint64) (bool, error)
}

// Edit loads the Config, and stores it as edit leaves it if that says to write. If the Config has changed
// meanwhile, it starts over. The lists that edit is given may be the store's own, so it must replace them.
func Edit[Config any](ctx context.Context, store Store[Config], edit func(c *Config, index uint64) (write bool, err error)) error {
	for range Tries {
		c, index, err := store.Load(ctx)
		if err != nil {
			return fmt.Errorf("loading the Config: %w", err)
		}
		if write, err := edit(&c, index); err != nil || !write {
			return err
		}
		set, err := store.CompareAndSet(ctx, c, index)
		if err != nil {
			return fmt.Errorf("storing the Config: %w", err)
		}
		if set {
			return nil
		}
	}
	return ErrChanged
}
