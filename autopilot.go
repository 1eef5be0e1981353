package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/backlog"
	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/link"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
)

// Autopilot manages one raft cluster while this server leads it. It is safe for concurrent use.
type Autopilot struct {
	raft                Raft
	delegate            Delegate
	monitor             Monitor
	promoter            Promoter
	log                 hclog.Logger
	pollInterval        time.Duration
	joinHook, leaveHook Hook
	joinsOnRequest      bool
	neverGivesWay       bool

	gauge *backlog.Gauge // nil if raft does not show its FSM's queue
	link  *link.Link     // to nobody, unless the Monitor is from monitor.Wrap

	delegateLink *link.Link // to nobody, unless the Delegate is one of this module's

	running atomic.Bool
	current atomic.Pointer[leadership]
	changed signal.Signal // what State returns has changed
	memory  *memory

	lastLeader raft.ServerID // the latest that Run has seen; only Run's goroutine uses it
}

// An Option changes how an Autopilot works.
type Option func(*Autopilot)

// WithLogger logs every step, and the beginning and end of every Hold. The default logs nothing.
func WithLogger(log hclog.Logger) Option { return func(a *Autopilot) { a.log = log } }

// WithPromoter replaces DefaultPromoter.
func WithPromoter(p Promoter) Option { return func(a *Autopilot) { a.promoter = p } }

// WithPollInterval sets the longest wait between two readings of the Delegate. The default is one second.
// The Delegate is also asked just before each step, and whenever it signals a change as a Notifier.
func WithPollInterval(d time.Duration) Option { return func(a *Autopilot) { a.pollInterval = d } }

// WithJoinsOnRequest keeps a listed server out of raft's configuration until Add is called for it.
// It suits a list that shows who is there, where something else decides who belongs.
func WithJoinsOnRequest() Option { return func(a *Autopilot) { a.joinsOnRequest = true } }

// WithoutGivingWay keeps a leader in place whose FSM has a backlog or whose disk hangs. The State
// still says so.
func WithoutGivingWay() Option { return func(a *Autopilot) { a.neverGivesWay = true } }

// WithJoinHook has h called before a server is added, with the healthy members to copy from. If
// none is healthy, as when the whole list has been replaced, it is given the responsive voters.
//
// A non-voter is not stable until h has succeeded for it under this leader and since any leave
// hook, so h is also called for non-voters that are members already.
func WithJoinHook(h Hook) Option { return func(a *Autopilot) { a.joinHook = h } }

// WithLeaveHook has h called after a server has lost its vote and before it leaves raft's
// configuration, with the members that stay or, if the list has none, the responsive voters. Go
// by its ID: its address may be another's by now.
func WithLeaveHook(h Hook) Option { return func(a *Autopilot) { a.leaveHook = h } }

// New returns an Autopilot for r, which is normally a *raft.Raft. It does nothing until Run.
func New(r Raft, d Delegate, m Monitor, options ...Option) (*Autopilot, error) {
	a := &Autopilot{
		raft: r, delegate: d, monitor: m, promoter: DefaultPromoter{},
		log: hclog.NewNullLogger(), pollInterval: time.Second, memory: newMemory(), link: new(link.Link), delegateLink: new(link.Link),
	}
	for _, option := range options {
		option(a)
	}
	switch {
	case r == nil || r == Raft((*raft.Raft)(nil)):
		return nil, errors.New("autopilot: raft is nil")
	case d == nil:
		return nil, errors.New("autopilot: the Delegate is nil")
	case m == nil:
		return nil, errors.New("autopilot: the Monitor is nil")
	case a.promoter == nil:
		return nil, errors.New("autopilot: the Promoter is nil")
	case a.log == nil:
		return nil, errors.New("autopilot: the logger is nil")
	case a.pollInterval <= 0:
		return nil, fmt.Errorf("autopilot: the poll interval must be positive, not %s", a.pollInterval)
	}
	if gauged, ok := r.(backlog.Raft); ok {
		a.gauge = backlog.NewGauge(gauged)
	}
	members := func() []raft.Server { return raftops.Members(r) }
	if wrapped, ok := m.(link.Holder); ok {
		a.link = link.Of(wrapped)
		a.link.SetMembers(members)
		a.link.SetState(r.State)
	}
	if ours, ok := d.(link.Holder); ok {
		a.delegateLink = link.Of(ours)
		a.delegateLink.SetMembers(members)
		a.delegateLink.SetRecorder(a.record)
	}
	return a, nil
}

// record makes a Step of a change that the application has made by itself.
func (a *Autopilot) record(c link.Change) {
	recordStep(a.memory, a.log, Step{Time: time.Now(), Action: Action(c.Action), ID: c.ID, Address: c.Address, Reason: c.Reason})
	a.Refresh()
}

// Run manages the cluster whenever this server leads it, and otherwise tells the leader of a backlog.
// Call it on every server. It returns nil when ctx ends, and raft.ErrRaftShutdown when raft shuts down.
//
// Run does not wait for a raft future or a callback that is stuck. Once it has returned, no
// callback starts and Run may be called again.
func (a *Autopilot) Run(ctx context.Context) error {
	if !a.running.CompareAndSwap(false, true) {
		return errors.New("autopilot: Run is already running")
	}
	ctx, cancel := context.WithCancel(ctx)
	calls := new(call.Group)
	var logging sync.WaitGroup
	if a.link.History.Opened() {
		logging.Go(func() { a.logStanding(ctx) })
	}
	if a.gauge != nil {
		a.link.SetGauge(func() bool { return a.gauge.Level(ctx) != backlog.None })
	}
	defer func() {
		cancel()
		a.link.SetGauge(nil)
		a.current.Store(nil)
		calls.Drain()
		logging.Wait()
		a.running.Store(false)
		a.changed.Raise()
	}()
	return raftops.Follow(ctx, a.raft, func() { a.follow(ctx, calls) })
}

// follow ends and begins leaderships to match raft.
func (a *Autopilot) follow(ctx context.Context, calls *call.Group) {
	defer a.changed.Raise()
	leader, isLocal := raftops.CurrentLeader(a.raft)
	if l := a.current.Load(); l != nil {
		if l.leader == leader {
			return
		}
		l.end()
		a.current.Store(nil)
	}
	if isLocal {
		l := a.newLeadership(ctx, leader, calls)
		a.current.Store(l)
		l.runner.Go(l.run)
	}
	a.lastLeader = cmp.Or(leader.ID, a.lastLeader)
}

// leadership returns the leadership of raft's current term, or the error that State gives.
func (a *Autopilot) leadership() (*leadership, error) {
	leader, err := localLeader(a.raft)
	switch l := a.current.Load(); {
	case err != nil:
		return nil, err
	case !a.running.Load():
		return nil, ErrNotRunning
	case l == nil || l.leader != leader:
		return nil, ErrNotReady
	default:
		return l, nil
	}
}

// Refresh has the leader ask the Delegate now, and not at its next poll. It does not wait.
func (a *Autopilot) Refresh() {
	if l := a.current.Load(); l != nil {
		l.reader.ask()
	}
}
