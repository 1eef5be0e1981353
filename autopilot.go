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

	running  atomic.Bool
	current  atomic.Pointer[leadership]
	revision atomic.Uint64
	changed  signal.Signal // what State returns has changed
	journal  journal
	memory   memory

	lastLeader raft.ServerID // the latest that Run has seen; only Run's goroutine uses it
}

// An Option changes how an Autopilot works.
type Option func(*Autopilot)

// WithLogger logs every step, and the beginning and end of every Hold. The default logs nothing.
func WithLogger(log hclog.Logger) Option { return func(a *Autopilot) { a.log = log } }

// WithPromoter replaces DefaultPromoter.
func WithPromoter(p Promoter) Option { return func(a *Autopilot) { a.promoter = p } }

// WithPollInterval sets how often the leader asks the Delegate. The default is one second. The
// Delegate is also asked just before each step, and whenever it signals a change as a Notifier.
func WithPollInterval(d time.Duration) Option { return func(a *Autopilot) { a.pollInterval = d } }

// WithJoinsOnRequest keeps a listed server out of raft's configuration until Add is called for it.
// It suits a list that shows who is there, where something else decides who belongs.
func WithJoinsOnRequest() Option { return func(a *Autopilot) { a.joinsOnRequest = true } }

// New returns an Autopilot for r, which is normally a *raft.Raft. It does nothing until Run.
func New(r Raft, d Delegate, m Monitor, options ...Option) (*Autopilot, error) {
	a := &Autopilot{
		raft: r, delegate: d, monitor: m, promoter: DefaultPromoter{},
		log: hclog.NewNullLogger(), pollInterval: time.Second,
		memory:  memory{reputations: map[raft.ServerID]reputation{}},
		journal: journal{counters: Counters{Steps: map[Action]uint64{}}},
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
	return a, nil
}

// Run manages the cluster whenever this server leads it. Call it on every server. It returns nil
// when ctx ends, and raft.ErrRaftShutdown when raft shuts down.
//
// Run does not wait for a raft future or a callback that is stuck. Once it has returned, no
// callback starts and Run may be called again.
func (a *Autopilot) Run(ctx context.Context) error {
	if !a.running.CompareAndSwap(false, true) {
		return errors.New("autopilot: Run is already running")
	}
	ctx, cancel := context.WithCancel(ctx)
	var calls sync.WaitGroup
	defer func() {
		cancel()
		a.current.Store(nil)
		drain(&calls)
		a.running.Store(false)
		a.changed.Raise()
	}()

	// LeaderCh belongs to the application. An Observer gives no initial state and drops events when
	// full, so it serves only as a reason to look.
	events := make(chan raft.Observation, 1)
	observer := raft.NewObserver(events, false, concernsLeadership)
	a.raft.RegisterObserver(observer)
	defer a.raft.DeregisterObserver(observer)

	for ctx.Err() == nil {
		if a.raft.State() == raft.Shutdown {
			return raft.ErrRaftShutdown
		}
		a.follow(ctx, &calls)
		select {
		case <-events:
		case <-ctx.Done():
		}
	}
	return nil
}

// Refresh has the leader ask the Delegate now, and not at its next poll. It does not wait.
func (a *Autopilot) Refresh() {
	if l := a.current.Load(); l != nil {
		l.askForReading()
	}
}

func concernsLeadership(o *raft.Observation) bool {
	switch o.Data.(type) {
	case raft.RaftState, raft.LeaderObservation:
		return true
	}
	return false
}

// drain gives the callbacks under way a moment to see that their context has ended. Any that is
// still running after that has long since started, and is left behind.
func drain(calls *sync.WaitGroup) {
	done := make(chan struct{})
	go func() {
		calls.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(25 * time.Millisecond):
	}
}

// follow ends and begins leaderships to match raft.
func (a *Autopilot) follow(ctx context.Context, calls *sync.WaitGroup) {
	defer a.changed.Raise()
	t, err := currentTenure(a.raft)
	if l := a.current.Load(); l != nil {
		if l.tenure == t {
			return
		}
		l.end()
		a.current.Store(nil)
	}
	if follower := (NotLeaderError{}); errors.As(err, &follower) {
		a.lastLeader = cmp.Or(follower.Leader, a.lastLeader)
		return
	}
	l := a.newLeadership(ctx, t, calls)
	a.lastLeader = t.id
	a.current.Store(l)
	calls.Go(l.run)
}

// A leadership is the autopilot at work, for one term. Its loop never waits for raft or for the
// application: other goroutines do, and post their results to it.
type leadership struct {
	*Autopilot
	tenure
	runCtx context.Context // of Run, which outlasts the term
	ctx    context.Context
	end    context.CancelFunc
	calls  *sync.WaitGroup // the goroutines that may call the application

	contacts   *contacts
	posts      chan func()
	requests   chan *request
	reread     chan struct{}
	readsAsked atomic.Uint64
	published  publication

	// Only the loop uses these.
	view    *view
	attempt *attempt
	open    []*request
}

func (a *Autopilot) newLeadership(ctx context.Context, t tenure, calls *sync.WaitGroup) *leadership {
	l := &leadership{
		Autopilot: a, tenure: t, runCtx: ctx, calls: calls, contacts: newContacts(t.term),
		posts: make(chan func()), requests: make(chan *request), reread: make(chan struct{}, 1),
	}
	l.ctx, l.end = context.WithCancel(ctx)
	l.view = newView(l, time.Now())
	return l
}

// run is the loop. It makes a pass whenever there is news or a deadline has come.
func (l *leadership) run() {
	l.log.Info("managing the cluster", "term", l.term)
	defer l.log.Info("no longer managing the cluster", "term", l.term)
	defer l.dropRequests()
	defer l.end()

	l.memory.elected()
	l.observe() // so that the Monitor finds the members
	l.calls.Go(func() { l.monitor.Watch(l.ctx, l.contacts) })
	l.calls.Go(l.readDelegate)

	timer := time.NewTimer(0)
	defer timer.Stop()
	for l.leads() {
		began := time.Now()
		timer.Reset(time.Until(l.pass()))
		l.journal.countPass(time.Since(began))
		select {
		case <-timer.C:
		case <-l.contacts.wake:
		case news := <-l.posts:
			news()
		case r := <-l.intake():
			l.take(r)
		case <-l.ctx.Done():
		}
	}
}

// pass observes, proposes, plans and applies, and returns when the next one is due.
func (l *leadership) pass() time.Time {
	state := l.observe()
	next := state.Time.Add(state.Config.pulse())
	if self := state.find(l.id); self == nil || !self.voter() {
		return next // other code has taken this server's vote, and it is about to step down
	}
	proposal := l.view.promoter.propose(state)
	d := reconcile(state, proposal)
	l.publish(state, d.holds)
	l.advance(state, proposal, d)
	l.rejoin(state)
	return sooner(sooner(next, d.deadline, state.Time), l.view.deadline, state.Time)
}

func (l *leadership) observe() *State {
	// GetConfiguration answers at once, and never with an error.
	members := l.raft.GetConfiguration().Configuration().Servers
	lastIndex := l.raft.LastIndex()
	state := l.view.observe(time.Now(), members, lastIndex)
	if l.view.gap > 0 {
		l.log.Warn("this process stood still; no vote is taken for silence until it has watched again", "for", l.view.gap)
	}
	l.reviewErrands(state)
	return state
}

func (l *leadership) leads() bool {
	return l.ctx.Err() == nil && l.raft.State() == raft.Leader && l.raft.CurrentTerm() == l.term
}

// post has the loop call news, unless the leadership ends first.
func (l *leadership) post(news func()) {
	select {
	case l.posts <- news:
	case <-l.ctx.Done():
	}
}

// askForReading returns the number that a reading of the Delegate will have if it begins after now.
func (l *leadership) askForReading() uint64 {
	defer signal.Poke(l.reread)
	return l.readsAsked.Add(1)
}
