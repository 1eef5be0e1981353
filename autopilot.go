package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/backlog"
	"github.com/autopilot/autopilot/internal/call"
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

	gauge    *backlog.Gauge  // nil if raft does not show its FSM's queue
	standing StandingMonitor // the Monitor, or a plainMonitor
	disk     DiskMonitor     // likewise
	local    *local

	running atomic.Bool
	current atomic.Pointer[leadership]
	changed signal.Signal // what State returns has changed
	memory  *memory

	leaderless atomic.Pointer[time.Time] // since when Run has known of no leader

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

// WithoutGivingWay keeps a leader in place whose FSM has a backlog, or whose disk hangs or is slow. The State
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
		log: hclog.NewNullLogger(), pollInterval: time.Second, memory: newMemory(),
		standing: plainMonitor{}, disk: plainMonitor{},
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
		if _, attaches := m.(Attacher); attaches {
			a.gauge.ExpectReplay(r.LastIndex())
		}
	}
	if standing, ok := m.(StandingMonitor); ok {
		a.standing = standing
	}
	if disk, ok := m.(DiskMonitor); ok {
		a.disk = disk
	}
	a.local = &local{pilot: a}
	if attacher, ok := m.(Attacher); ok {
		if err := attacher.Attach(a.local); err != nil {
			return nil, fmt.Errorf("autopilot: %w", err)
		}
	}
	if attacher, ok := d.(Attacher); ok {
		if err := attacher.Attach(a.local); err != nil {
			return nil, fmt.Errorf("autopilot: %w", err)
		}
	}
	return a, nil
}

// plainMonitor stands in for the optional abilities that a Monitor lacks.
type plainMonitor struct{}

func (plainMonitor) Standing() Standing               { return Standing{} }
func (plainMonitor) StandingChanged() <-chan struct{} { return nil }
func (plainMonitor) WritingSince() time.Time          { return time.Time{} }
func (plainMonitor) WriteTime() time.Duration         { return 0 }
func (plainMonitor) CheckDisks(time.Duration)         {}
func (plainMonitor) Silence(context.Context)          {}

// local is the Local that an Attacher gets.
type local struct {
	pilot *Autopilot
	probe raftops.LoopProbe
	run   atomic.Pointer[context.Context] // of Run, which bounds the watch on the FSM; nil if it is not running
}

func (l *local) Members() []raft.Server    { return raftops.Members(l.pilot.raft) }
func (l *local) RaftState() raft.RaftState { return l.pilot.raft.State() }
func (l *local) Replaying() bool           { return l.pilot.gauge.Replaying() }

func (l *local) Leader() (id raft.ServerID, term uint64) {
	term = l.pilot.raft.CurrentTerm()
	_, id = l.pilot.raft.LeaderWithID()
	return id, term
}

func (l *local) HeartbeatTimeout() time.Duration {
	timeout, _ := raftops.Timeouts(l.pilot.raft)
	return timeout
}

func (l *local) Transferring() bool     { return l.probe.Transferring(l.pilot.raft) }
func (l *local) TriggerHeartbeats()     { raftops.TriggerHeartbeats(l.pilot.raft.VerifyLeader) }
func (l *local) AfterShutdown(f func()) { raftops.AfterShutdown(l.pilot.raft, f) }

func (l *local) Backlog() (backlogged, known bool) {
	ctx := l.run.Load()
	known = ctx != nil && l.pilot.gauge != nil
	return known && l.pilot.gauge.Level(*ctx) != backlog.None, known
}

func (l *local) FSMProgress() uint64 { return l.pilot.gauge.Progress() }

func (l *local) RecordStep(step Step) {
	recordStep(l.pilot.memory, l.pilot.log, step)
	l.pilot.Refresh()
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
	if _, knows := a.monitor.(StandingMonitor); knows {
		logging.Go(func() { a.logStanding(ctx) })
	}
	a.local.run.Store(&ctx)
	defer func() {
		cancel()
		a.local.run.Store(nil)
		a.leaderless.Store(nil)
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
	a.memory.noteVoters(raftops.Members(a.raft)) // so that a new leader knows whom the last one has demoted
	leader, isLocal := raftops.CurrentLeader(a.raft)
	if now := time.Now(); leader.ID == "" {
		a.leaderless.CompareAndSwap(nil, &now)
	} else {
		a.leaderless.Store(nil)
	}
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

// State returns the cluster as this server sees it, with current figures. It never waits, so
// callbacks may call it. Only a leader knows: the error is a NotLeaderError, ErrNotReady or
// ErrNotRunning.
func (a *Autopilot) State() (State, error) {
	l, err := a.leadership()
	if err != nil {
		return State{}, err
	}
	s, published := l.publisher.load()
	if !published {
		return State{}, ErrNotReady
	}
	refreshFigures(&s, l.contacts, a.raft.LastIndex())
	return s, nil
}

// Subscribe yields what State returns, now and whenever that changes by more than a clock or a log
// index, until ctx ends. On a follower it yields a NotLeaderError for each new leader, and goes on.
//
// A slow subscriber delays nobody and skips to the latest State. Step.Number tells which steps it
// has not seen.
func (a *Autopilot) Subscribe(ctx context.Context) iter.Seq2[State, error] {
	return func(yield func(State, error) bool) {
		var (
			revision uint64
			lastErr  error
		)
		for ctx.Err() == nil {
			changed := a.changed.Next()
			if s, err := a.State(); s.Revision != revision || !errors.Is(err, lastErr) {
				revision, lastErr = s.Revision, err
				if !yield(s, err) {
					return
				}
			}
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}
}

// Members returns raft's configuration as this server has it, sorted by ID. It works without a
// leader, and may then be out of date.
func (a *Autopilot) Members() []raft.Server {
	return sortedByID(raftops.Members(a.raft))
}

// Counters works on any server, leader or not.
func (a *Autopilot) Counters() Counters { return a.memory.counts() }

// Forecast tells what the autopilot will do if nothing else changes or, while it is paused, what
// it would do once resumed. It returns the errors that State does.
func (a *Autopilot) Forecast() (Outlook, error) { return a.ForecastIf(WhatIf{}) }

// ForecastIf is Forecast after a change that is only supposed.
func (a *Autopilot) ForecastIf(w WhatIf) (Outlook, error) {
	s, err := a.State()
	if err != nil {
		return Outlook{}, err
	}
	config := *cmp.Or(w.Config, &s.Config)
	paused := s.Config.Paused || config.Paused
	config.Paused, w.Config = false, &config
	if d, ok := a.delegate.(Declarer); ok && d.Declared() {
		w.StayListed = true
	}
	outlook, err := ForecastIf(s, a.promoter, w)
	if paused && err == nil {
		outlook.Assumptions = slices.Insert(outlook.Assumptions, 0, "The autopilot is taken to be resumed now. While it is paused, it takes no step.")
	}
	return outlook, err
}

// Standing returns what this server knows by itself. It works on any server, and without Run.
func (a *Autopilot) Standing() Standing {
	s := observeStanding(a.raft, a.standing)
	_, timeout := raftops.Timeouts(a.raft)
	since := a.leaderless.Load()
	s.QuorumLost = s.Reason != "" && since != nil && time.Since(*since) >= 4*timeout && s.LastIndex > 1 && len(raftops.Members(a.raft)) > 0
	if s.QuorumLost && s.StoreProblem == "" && !s.Empty && len(s.EmptyVoters) == 0 { // those have their own remedies
		s.Reason += "; if the others have no leader either, the quorum is lost and writes have stopped: bring back a majority of the voters or, if that is gone for good, run autopilot recover"
	}
	return s
}

// Steps returns the last 64 changes that this process made, oldest first, as State does. It works on
// any server, so it also has the transfer that ended this one's leadership.
func (a *Autopilot) Steps() []Step { return slices.Clone(a.memory.recentSteps()) }

// standingLogDelay is how long a cause must last to be logged. Every new cluster's servers are empty at first.
const standingLogDelay = 5 * time.Second

// logStanding tells of strangers, and of an election that an empty disk or a move holds up, until ctx ends.
func (a *Autopilot) logStanding(ctx context.Context) {
	var told Standing
	for {
		changed := a.standing.StandingChanged()
		s := a.Standing()
		for _, stranger := range s.Strangers {
			if !slices.Contains(told.Strangers, stranger) {
				a.log.Warn("a server of another cluster is there, and is ignored", "address", stranger.Address, "identity", stranger.Identity)
			}
		}
		told.Strangers = s.Strangers
		if s.Reason != "" && s.Reason != told.Reason && (s.Empty || len(s.EmptyVoters) > 0 || len(s.Unmet) > 0) {
			if signal.Sleep(ctx, standingLogDelay) && a.Standing().Reason == s.Reason {
				a.log.Warn("no leader", "reason", s.Reason)
				told.Reason = s.Reason
			}
		} else if s.Reason == "" {
			told.Reason = ""
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// observeStanding is no part of a pass: it works on any server.
func observeStanding(r Raft, monitor StandingMonitor) Standing {
	s := monitor.Standing()
	s.Term = r.CurrentTerm()
	s.LastIndex, s.LastTerm = raftops.LastEntry(r)
	switch _, leader := r.LeaderWithID(); {
	case leader != "":
		s.Unreachable, s.EmptyVoters, s.Reason = nil, nil, ""
	case s.Reason != "":
	case len(raftops.Members(r)) > 0:
		// Raft tries once to send a server its removal, and later refuses it a vote as it would any other.
		s.Reason = "no leader is in touch with it; if the others have a leader, it is cut off or was removed while it was away"
	default:
		s.Reason = "it is no member of a cluster yet"
	}
	return s
}
