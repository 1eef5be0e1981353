// Package fleet keeps many raft groups where package placement wants them.
//
// A [Controller] runs on every server of one small control group, and acts on its leader. It never
// changes a group's membership itself. It writes the group's [Roster], and the group's own
// autopilot, reading that through [NewDelegate], makes each change under its guard. The
// application stores hosts, shards and rosters, and starts and stops replicas: that is the [Backend].
//
// placement/README.md follows a move from beginning to end.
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
	"github.com/autopilot/autopilot/placement"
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

// Progress is what a Controller does, and what it does not.
type Progress struct {
	Term uint64 `json:"term"`
	// Problem says why nothing is being changed when the hosts or the shards cannot be used.
	Problem string `json:"problem,omitempty"`
	// Moving has the shards that are changing, or between two leaders. Every list is sorted by shard.
	Moving []string `json:"moving"`
	// Waiting has the shards whose next move waits for room under the limits, and those that have
	// yet to be asked for their State.
	Waiting []string `json:"waiting"`
	// Holds has the shards that wait for something else.
	Holds []Hold `json:"holds"`
	// Unplaced has what no move can mend.
	Unplaced []placement.Unplaced `json:"unplaced"`
	// Avoided says, by host, why it gets a new replica only for want of another.
	Avoided map[string]string `json:"avoided,omitempty"`
}

// Settled reports whether every shard is where it should be, with nothing left to do.
func (p Progress) Settled() bool {
	return p.Problem == "" && len(p.Moving)+len(p.Waiting)+len(p.Holds)+len(p.Unplaced) == 0
}

// Hold says what a shard waits for.
type Hold struct {
	Shard  string `json:"shard"`
	Rule   Rule   `json:"rule"`
	Reason string `json:"reason"`
}

// Rule names a kind of Hold.
type Rule string

// What a shard can wait for.
const (
	RuleNoQuorum      Rule = "no-quorum"     // its group has no leader, and is left alone
	RuleAutopilot     Rule = "autopilot"     // its autopilot is paused, cannot read the Roster, or holds a move
	RuleHostDown      Rule = "host-down"     // a host is down
	RuleUnhealthy     Rule = "unhealthy"     // a replica is not healthy, though its host is up
	RuleBootstrap     Rule = "bootstrap"     // it is new, and cannot begin
	RuleRetry         Rule = "retry"         // a write failed, and will be tried again
	RuleUnreplaceable Rule = "unreplaceable" // a replica has failed, and no other host can take it
	RuleDeleted       Rule = "deleted"       // its mark was taken off after its deletion had begun
)

func compareHolds(a, b Hold) int {
	return cmp.Or(cmp.Compare(a.Shard, b.Shard), cmp.Compare(a.Rule, b.Rule))
}

func compareUnplaced(a, b placement.Unplaced) int {
	return cmp.Or(cmp.Compare(a.Shard, b.Shard), cmp.Compare(a.Group, b.Group))
}

// logChanges logs what begins and ends between two passes.
func (p *Progress) logChanges(log hclog.Logger, old *Progress) {
	old = cmp.Or(old, new(Progress))
	if p.Problem != old.Problem && p.Problem != "" {
		log.Warn("changing nothing", "problem", p.Problem)
	}
	for _, h := range p.Holds {
		if _, was := slices.BinarySearchFunc(old.Holds, h, compareHolds); !was {
			log.Warn("hold began", "shard", h.Shard, "rule", h.Rule, "reason", h.Reason)
		}
	}
	for _, h := range old.Holds {
		if _, is := slices.BinarySearchFunc(p.Holds, h, compareHolds); !is {
			log.Info("hold ended", "shard", h.Shard, "rule", h.Rule)
		}
	}
	for host, reason := range p.Avoided {
		if old.Avoided[host] == "" {
			log.Warn("avoiding a host", "host", host, "reason", reason)
		}
	}
	for host := range old.Avoided {
		if p.Avoided[host] == "" {
			log.Info("no longer avoiding a host", "host", host)
		}
	}
	for _, u := range p.Unplaced {
		if _, was := slices.BinarySearchFunc(old.Unplaced, u, compareUnplaced); !was {
			log.Warn("not placed", "shard", u.Shard, "group", u.Group, "missing", u.Missing, "reason", u.Reason)
		}
	}
}
