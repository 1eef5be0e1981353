// Package fleet keeps many raft groups where package placement wants them.
//
// A [Controller] runs on every server of one small control group, and acts on its leader. It never
// changes a group's membership itself. It writes the group's [Roster], and the group's own
// autopilot, reading that through [NewDelegate], makes each change under its guard. The
// application stores hosts, shards and rosters, and starts and stops replicas: that is the [Backend].
//
// docs/placement.md follows a move from beginning to end.
package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// Options tune a Controller. A field that is zero has its default.
type Options struct {
	// Interval is how often it reads the hosts, the shards and the State of each shard that is
	// changing. The default is 1s.
	Interval time.Duration
	// QuietInterval is the longest that it leaves a shard unasked. The default is 30 times the Interval.
	QuietInterval time.Duration
	// MaxStateCalls limits the calls to Backend.State that are in flight. The default is 64.
	MaxStateCalls int
	// CallTimeout bounds each call to the Backend. The default is 10s.
	CallTimeout time.Duration
	// DownWait is how long it must see a host down, or a replica unhealthy on a host that is up, before
	// it replaces what is there. The default is 5m.
	DownWait time.Duration

	// MaxMoves limits the replicas that are being created or are catching up. The bootstrap or deletion
	// of a shard and a transfer of leadership count as one each, and one that has stalled as none. The
	// default is 64.
	MaxMoves int
	// MaxMovesPerHost limits those that go to one host. The default is 4.
	MaxMovesPerHost int
	// MaxMovesPerShard limits those of one shard. The default is 1.
	MaxMovesPerShard int

	// Logger gets every write with its reason, and the beginning and end of every Hold. The default logs nothing.
	Logger hclog.Logger
}

// Controller places, replaces and balances replicas, and spreads leaders. It is safe for concurrent use.
type Controller struct {
	control autopilot.Raft
	backend Backend
	options Options

	running  atomic.Bool
	progress atomic.Pointer[Progress]
}

// New returns a Controller for this server of the control group. It does nothing until Run.
func New(control autopilot.Raft, b Backend, o Options) (*Controller, error) {
	if control == nil || b == nil {
		return nil, errors.New("fleet: the control group's raft and a Backend are required")
	}
	err := cmp.Or(
		orDefault("Interval", &o.Interval, time.Second), orDefault("CallTimeout", &o.CallTimeout, 10*time.Second),
		orDefault("DownWait", &o.DownWait, 5*time.Minute), orDefault("MaxMoves", &o.MaxMoves, 64),
		orDefault("MaxMovesPerHost", &o.MaxMovesPerHost, 4), orDefault("MaxMovesPerShard", &o.MaxMovesPerShard, 1),
		orDefault("MaxStateCalls", &o.MaxStateCalls, 64),
	)
	if err := cmp.Or(err, orDefault("QuietInterval", &o.QuietInterval, 30*o.Interval)); err != nil {
		return nil, err
	}
	if o.Logger == nil {
		o.Logger = hclog.NewNullLogger()
	}
	return &Controller{control: control, backend: b, options: o}, nil
}

func orDefault[T int | time.Duration](name string, option *T, otherwise T) error {
	*option = cmp.Or(*option, otherwise)
	if *option < 0 {
		return fmt.Errorf("fleet: %s must not be negative, as %v is", name, *option)
	}
	return nil
}

// Run controls the fleet whenever this server leads the control group. Call it on every server. It
// returns nil when ctx ends, and raft.ErrRaftShutdown when raft shuts down.
func (c *Controller) Run(ctx context.Context) error {
	if !c.running.CompareAndSwap(false, true) {
		return errors.New("fleet: Run is already running")
	}
	defer c.running.Store(false)
	tick := time.NewTicker(c.options.Interval)
	defer tick.Stop()
	for ctx.Err() == nil {
		switch term := c.control.CurrentTerm(); c.control.State() {
		case raft.Shutdown:
			return raft.ErrRaftShutdown
		case raft.Leader:
			c.lead(ctx, term, tick.C)
		}
		select {
		case <-tick.C:
		case <-ctx.Done():
		}
	}
	return nil
}

// lead makes passes until the term ends, and then waits for its calls to the Backend.
func (c *Controller) lead(ctx context.Context, term uint64, tick <-chan time.Time) {
	l := newLeadership(c, term)
	c.options.Logger.Info("controlling the fleet", "term", term)
	defer c.options.Logger.Info("no longer controlling the fleet", "term", term)
	defer c.progress.Store(nil)
	defer l.calls.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	for ctx.Err() == nil && l.leads() {
		progress := l.pass(ctx)
		if ctx.Err() == nil {
			progress.logChanges(c.options.Logger, c.progress.Swap(&progress))
		}
		select {
		case <-tick:
		case <-ctx.Done():
		}
	}
}

// Progress returns what the last pass found. Only the control group's leader knows: the error is an
// autopilot.NotLeaderError, autopilot.ErrNotReady or autopilot.ErrNotRunning.
func (c *Controller) Progress() (Progress, error) {
	switch s := c.progress.Load(); {
	case c.control.State() != raft.Leader:
		address, id := c.control.LeaderWithID()
		return Progress{}, autopilot.NotLeaderError{Leader: id, Address: address}
	case !c.running.Load():
		return Progress{}, autopilot.ErrNotRunning
	case s == nil || s.Term != c.control.CurrentTerm():
		return Progress{}, autopilot.ErrNotReady
	default:
		own := *s
		own.Holds, own.Unplaced = slices.Clone(s.Holds), slices.Clone(s.Unplaced)
		own.Moving, own.Waiting = slices.Clone(s.Moving), slices.Clone(s.Waiting)
		own.Avoided = maps.Clone(s.Avoided)
		return own, nil
	}
}
