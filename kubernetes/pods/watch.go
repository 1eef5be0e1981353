package pods

import (
	"context"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/autopilot/autopilot/internal/signal"
)

// watchFor bounds how long a watch that has died unnoticed can hide a change.
const watchFor = 5 * time.Minute

// A watched value has been read from the API server, and is good for as long as a watch has nothing to report.
type watched[T any] struct {
	value T
	good  atomic.Bool
	stop  context.CancelFunc
}

// watching starts the watch, and has Run read the list again at a change that matters. Without Run, or once the watch
// has failed, the value is read afresh each time.
func watching[T any](d *Delegate, value T, start func(context.Context) (watch.Interface, error), matters func(watch.Event) bool) *watched[T] {
	w := &watched[T]{value: value, stop: func() {}}
	run := d.run.Load()
	if run == nil {
		return w
	}
	ctx, stop := context.WithTimeout(*run, watchFor)
	w.stop = stop
	w.good.Store(true)
	go func() {
		defer stop()
		defer w.good.Store(false)
		events, err := start(ctx)
		if err != nil {
			return
		}
		defer events.Stop()
		for event := range events.ResultChan() {
			if event.Type != watch.Error && matters(event) {
				w.good.Store(false)
				signal.Poke(d.wake)
			}
			if event.Type == watch.Error || !w.good.Load() {
				return
			}
		}
	}()
	return w
}

func (w *watched[T]) isGood() bool { return w != nil && w.good.Load() }
