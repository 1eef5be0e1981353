package autopilot

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/signal"
)

// A reading is one answer of the Delegate. A part that failed is nil.
type reading struct {
	number  uint64 // the latest that had been asked for when this one began
	config  *Config
	list    *listing
	problem string
}

// A delegateReader reads the Delegate off the loop.
type delegateReader struct {
	delegate Delegate
	interval time.Duration
	runner   *call.Runner

	readings chan reading
	asked    atomic.Uint64
	wake     chan struct{}
	alone    atomic.Bool // the Config is being read without the list
}

func newDelegateReader(d Delegate, interval time.Duration, runner *call.Runner) *delegateReader {
	return &delegateReader{delegate: d, interval: interval, runner: runner, readings: make(chan reading), wake: make(chan struct{}, 1)}
}

// ask returns the number that a reading will have if it begins after now, and has one begin. It may
// be called from any goroutine.
func (d *delegateReader) ask() uint64 {
	defer signal.Poke(d.wake)
	return d.asked.Add(1)
}

// poll sends readings until ctx ends.
func (d *delegateReader) poll(ctx context.Context) {
	var (
		last    *listing
		changed <-chan struct{}
	)
	timer := time.NewTimer(d.interval)
	defer timer.Stop()
	for ctx.Err() == nil {
		if n, ok := d.delegate.(Notifier); ok {
			changed = n.Changed()
		}
		r := d.read(ctx, last)
		if r.list != nil {
			last = r.list
		}
		select {
		case d.readings <- r:
		case <-ctx.Done():
		}

		timer.Reset(d.untilNextPoll(time.Now()))
		select {
		case <-timer.C:
		case <-changed:
		case <-d.wake:
		case <-ctx.Done():
		}
	}
}

// untilNextPoll cuts the interval by up to an eighth, so that it ends on a round time and the autopilots
// of one process wake together. Rarer polls would gain little, and reach a shared store in bursts.
func (d *delegateReader) untilNextPoll(now time.Time) time.Duration {
	if d.interval > time.Second {
		return d.interval
	}
	return now.Add(d.interval).Truncate(d.interval / 8).Sub(now)
}

// read asks for the list and then for the Config, so that a slow list does not hide a pause.
func (d *delegateReader) read(ctx context.Context, last *listing) reading {
	r := reading{number: d.asked.Load()}

	var list *listing
	err := d.runner.Bounded(ctx, func(ctx context.Context) error {
		servers, err := d.delegate.KnownServers(ctx)
		if err == nil {
			list, err = last.update(servers)
		}
		return err
	})
	if err == nil {
		r.list = list
	} else {
		r.problem = fmt.Sprintf("cannot use the Delegate's list of servers: %v", err)
	}

	r.config, err = d.readConfig(ctx)
	if err != nil {
		r.problem = fmt.Sprintf("cannot use the Delegate's Config: %v", err)
	}
	return r
}

// readConfigAlone has the loop accept a Config that waits neither for the FSM nor for the list, unless
// one was read within the last pause.
func (d *delegateReader) readConfigAlone(pause time.Duration, accept func(*Config)) {
	if d.alone.Swap(true) {
		return
	}
	d.runner.Go(func(ctx context.Context) {
		defer d.alone.Store(false)
		if config, err := d.readConfig(ctx); err == nil {
			d.runner.Post(func() { accept(config) })
		}
		signal.Sleep(ctx, pause)
	})
}

func (d *delegateReader) readConfig(ctx context.Context) (*Config, error) {
	var config Config
	err := d.runner.Bounded(ctx, func(ctx context.Context) error {
		c, err := d.delegate.Config(ctx)
		if err != nil {
			return err
		}
		config = c.clone()
		return config.Validate()
	})
	if err != nil {
		return nil, err
	}
	return &config, nil
}
