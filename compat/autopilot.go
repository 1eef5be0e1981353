package autopilot

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
)

// The intervals that New begins with.
const (
	DefaultUpdateInterval    = 2 * time.Second
	DefaultReconcileInterval = 10 * time.Second
)

// Autopilot manages one raft cluster. It may be started on the leader alone or on every server: it
// makes States anywhere, and changes only while this server leads. It is safe for concurrent use.
type Autopilot struct {
	raft              core.Raft
	gauges            gauges
	app               ApplicationIntegration
	promoter          Promoter
	monitor           core.Monitor // nil unless WithMonitor gave one
	log               hclog.Logger
	clock             TimeProvider
	updateInterval    time.Duration
	reconcileInterval time.Duration
	staleGrace        time.Duration // 0 unless WithStaleGrace gave one
	givesWay          bool

	core       *core.Autopilot
	polled     bool // raft takes no Observer
	disabled   atomic.Bool
	promoting  sync.Mutex // the core and the updates would otherwise be in the Promoter at once
	sampler    sampler
	recentAdds recentAdds
	awaited    atomic.Pointer[chan reading] // gets the next reading that the core begins

	// For AddServer and RemoveServer.
	turn       chan struct{} // has one at work
	heartbeats heartbeats
	local      core.Local // records them among the core's steps

	// The latest of each. They are replaced, never changed.
	config atomic.Pointer[Config]
	list   atomic.Pointer[serverList]
	state  atomic.Pointer[State]

	mu  sync.Mutex
	run *run
}

// An Option changes how an Autopilot works. One that is given nil, or an interval that is not
// positive, changes nothing.
type Option func(*Autopilot)

// WithLogger logs to logger, under the name "autopilot", and not to hclog's default.
func WithLogger(logger hclog.Logger) Option {
	return func(a *Autopilot) {
		if logger != nil {
			a.log = logger
		}
	}
}

// WithPromoter replaces DefaultPromoter.
func WithPromoter(promoter Promoter) Option {
	return func(a *Autopilot) {
		if promoter != nil {
			a.promoter = promoter
		}
	}
}

// WithUpdateInterval sets how often FetchServerStats and NotifyState are called.
func WithUpdateInterval(t time.Duration) Option {
	return func(a *Autopilot) {
		if t > 0 {
			a.updateInterval = t
		}
	}
}

// WithReconcileInterval has the leader read the delegate's list and Config this often, if that is
// more often than it updates. It is also how long a silent member may be missing from the list. It
// delays no other change: a step is taken as soon as it is due.
func WithReconcileInterval(t time.Duration) Option {
	return func(a *Autopilot) {
		if t > 0 {
			a.reconcileInterval = t
		}
	}
}

// WithStaleGrace sets how long any member may be missing from the list before it is pruned. Without it
// that is the reconcile interval if it is silent, and 30 s if it answers or AddServer has just added it.
func WithStaleGrace(t time.Duration) Option {
	return func(a *Autopilot) {
		if t > 0 {
			a.staleGrace = t
		}
	}
}

// WithReconciliationDisabled is DisableReconciliation from the start.
func WithReconciliationDisabled() Option { return (*Autopilot).DisableReconciliation }

// A TimeProvider is a clock for tests.
type TimeProvider interface {
	Now() time.Time
}

type systemClock struct{}

func (systemClock) Now() time.Time { return time.Now() }

// WithTimeProvider takes StableSince from provider, in the States that the application gets. What is
// done to the cluster, and when, goes by the system's clock.
func WithTimeProvider(provider TimeProvider) Option {
	return func(a *Autopilot) {
		if provider != nil {
			a.clock = provider
		}
	}
}

// WithMonitor has the leader learn health from m, usually a monitor.Wrap of raft's transport.
// FetchServerStats is then called only for the States of a follower, and may return nil.
//
// New panics if m is from monitor.Wrap and raft was not given its Transport.
func WithMonitor(m core.Monitor) Option { return func(a *Autopilot) { a.monitor = m } }

// WithGivingWay lets a leader hand over when its FSM is stuck. With a monitor.Wrap given to WithMonitor
// on every server, it does so also when its FSM is slow, and with WatchDisk goes silent when its disk hangs.
func WithGivingWay() Option { return func(a *Autopilot) { a.givesWay = true } }

// New returns an Autopilot for raft, which is normally a *raft.Raft. It calls nothing yet.
func New(raft Raft, delegate ApplicationIntegration, options ...Option) *Autopilot {
	a := &Autopilot{
		app: delegate, promoter: DefaultPromoter(), log: hclog.Default(), clock: systemClock{},
		updateInterval: DefaultUpdateInterval, reconcileInterval: DefaultReconcileInterval,
		turn: make(chan struct{}, 1), sampler: sampler{prompts: make(chan struct{}, 1), finished: make(chan struct{}, 1)},
	}
	for _, option := range options {
		option(a)
	}
	a.log = a.log.Named("autopilot")
	a.raft, a.polled = asCoreRaft(raft)
	a.gauges = gaugesOf(raft)
	monitor := a.monitor
	if monitor == nil {
		monitor = &a.sampler
	}
	coreOptions := []core.Option{
		core.WithJoinsOnRequest(), core.WithPromoter(promoterAdapter{a: a}), core.WithLogger(a.log),
		core.WithPollInterval(min(a.sampleLifetime(), a.reconcileInterval)), // each update has it read, and so puts off its poll
	}
	if !a.givesWay {
		coreOptions = append(coreOptions, core.WithoutGivingWay())
	}
	var adapter core.Delegate = a.delegate()
	if a.monitor == nil && !a.polled {
		adapter = provingAdapter{a.delegate()}
	}
	var err error
	a.core, err = core.New(a.raftForCore(), adapter, monitor, coreOptions...)
	if err != nil {
		panic(err) // only the monitor can be at fault, and there is no error to return
	}
	return a
}

// Core returns the autopilot that does the work, for its Holds, forecasts and changes by hand, and
// for the packages operator and metrics. Start and Stop run it: do not call its Run.
func (a *Autopilot) Core() *core.Autopilot { return a.core }

// GetState returns the State of the latest update, which must not be edited. It is empty before the
// first and after Stop. It never waits.
func (a *Autopilot) GetState() *State {
	if s := a.state.Load(); s != nil {
		return s
	}
	return new(State)
}

// GetServerHealth returns a member's health in GetState, or nil if it is not there.
func (a *Autopilot) GetServerHealth(id raft.ServerID) *ServerHealth {
	srv := a.GetState().Servers[id]
	if srv == nil {
		return nil
	}
	health := srv.Health
	return &health
}

// DisableReconciliation pauses promoting, demoting, pruning and transfers, also across Stop and
// Start. Updates, AddServer and RemoveServer go on.
func (a *Autopilot) DisableReconciliation() { a.setDisabled(true) }

// EnableReconciliation undoes DisableReconciliation.
func (a *Autopilot) EnableReconciliation() { a.setDisabled(false) }

// ReconciliationEnabled reports which of the two was called last.
func (a *Autopilot) ReconciliationEnabled() bool { return !a.disabled.Load() }

func (a *Autopilot) setDisabled(disabled bool) {
	a.disabled.Store(disabled)
	if a.core != nil { // it is nil while New applies the options
		a.core.Refresh()
	}
}

// RemoveDeadServers has the leader read the delegate's list now, and so prune what is due. It does not wait.
func (a *Autopilot) RemoveDeadServers() { a.core.Refresh() }
