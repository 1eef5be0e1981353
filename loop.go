package autopilot

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/contact"
	"github.com/autopilot/autopilot/internal/raftops"
)

// A leadership is the autopilot at work, for one term. Its loop never waits for raft or for the
// application: other goroutines do, and post their results to it.
type leadership struct {
	observer  observer
	proposer  proposer
	publisher publisher
	executor  executor

	// What wakes the loop.
	contacts *contact.Table
	runner   *call.Runner
	incoming chan *request
	deadline time.Time // of the last decision

	raft    Raft
	leader  raftops.Leader
	monitor Monitor
	reader  *delegateReader
	memory  *memory
	log     hclog.Logger
	runCtx  context.Context // of Run, which outlasts the term
	end     context.CancelFunc
}

// pass goes through the stages once, and returns when the next pass is due.
func (l *leadership) pass() time.Time {
	o := l.observer.observe()
	state := &o.state
	next := state.Time.Add(state.Config.checkInterval())
	if self := state.find(state.Leader); self == nil || !self.voter() {
		return next // other code has demoted this server, and it is about to step down
	}

	proposal := l.proposer.propose(state)
	decision := reconcile(state, proposal)
	decision.holds = l.proposer.holdsToShow(state, proposal, decision.holds)
	l.publisher.publish(o, proposal.Upgrade, l.executor.withProofHolds(state, decision), l.executor.submittedAt())
	again := l.executor.execute(o, proposal, decision)
	if l.publisher.published {
		l.executor.callbacks.startJoinHooks(o)
	}
	if o.mayGiveWay { // so that a pause keeps it from giving way, even if the FSM never catches up
		l.reader.readConfigAlone(state.Config.checkInterval(), l.observer.acceptConfig)
	}

	if again {
		return state.Time
	}
	l.deadline = decision.deadline
	if l.idle(o) {
		if wake := l.endOfRest(state.Time); l.contacts.Rest(state.Time, o.deadline, wake) {
			return wake
		}
	}
	return sooner(sooner(next, decision.deadline, state.Time), o.deadline, state.Time)
}

// run is the loop. It makes a pass whenever there is news or a deadline has come.
func (l *leadership) run(ctx context.Context) {
	l.log.Info("managing the cluster", "term", l.leader.Term)
	defer l.log.Info("no longer managing the cluster", "term", l.leader.Term)
	defer func() { l.executor.refuseRequests(l.whyEnded()) }()
	defer l.observer.self.disk.CheckDisks(0)
	defer l.end()

	l.memory.elected(&l.observer.state)
	l.observer.observe() // so that the Monitor finds the members
	l.runner.Go(func(ctx context.Context) { l.monitor.Watch(ctx, reporter{l.contacts, l.observer.self.unprotected}) })
	l.runner.Go(func(ctx context.Context) {
		// Until the FSM has caught up, a replicated Config may lack a pause or a higher MinQuorum.
		if raftops.AwaitFSM(ctx, l.raft.Barrier) {
			l.reader.poll(ctx)
		}
	})

	timer := time.NewTimer(0)
	defer timer.Stop()
	for news := true; ctx.Err() == nil && raftops.Leads(l.raft, l.leader.Term); news = l.await(ctx, timer) {
		news = l.takePending() || news
		began := time.Now()
		wake := l.endOfRest(began)
		if news || !l.canSkipPass(began, wake) {
			wake = l.pass()
			l.memory.countPass(time.Since(began))
		}
		timer.Reset(time.Until(wake))
	}
}

// await waits for one thing to happen, and reports whether it is news.
func (l *leadership) await(ctx context.Context, timer *time.Timer) bool {
	var incoming chan *request // none until there is a State to judge it by
	if l.publisher.published {
		incoming = l.incoming
	}
	select {
	case <-timer.C:
		return false
	case r := <-l.reader.readings:
		return l.observer.accept(r)
	case <-l.contacts.Changed():
	case result := <-l.runner.Results():
		result()
	case r := <-incoming:
		l.executor.accept(r)
	case <-ctx.Done():
	}
	return true
}

// takePending lets one pass serve for a result and a reading that came during the last, and reports
// whether there is news. It takes no more, so that nothing can keep the pass waiting.
func (l *leadership) takePending() (news bool) {
	select {
	case result := <-l.runner.Results():
		result()
		news = true
	default:
	}
	select {
	case r := <-l.reader.readings:
		return l.observer.accept(r) || news
	default:
		return news
	}
}

// whyEnded returns the answer to the requests that the end of the loop has overtaken.
func (l *leadership) whyEnded() error {
	switch _, err := localLeader(l.raft); {
	case err != nil:
		return err
	case l.runCtx.Err() != nil:
		return ErrNotRunning
	default:
		return ErrNotReady // it leads again, in a later term
	}
}

// localLeader returns a NotLeaderError unless this server leads.
func localLeader(r Raft) (raftops.Leader, error) {
	leader, isLocal := raftops.CurrentLeader(r)
	if !isLocal {
		return raftops.Leader{}, NotLeaderError{Leader: leader.ID, Address: leader.Address}
	}
	return leader, nil
}

// newLeadership hands each stage what it needs.
func (a *Autopilot) newLeadership(runCtx context.Context, leader raftops.Leader, calls *call.Group) *leadership {
	ctx, end := context.WithCancel(runCtx)
	config, requests, proof := a.memory.lastConfig(), new(requestQueue), new(proof)
	runner, contacts := call.NewRunner(ctx, calls), contact.NewTable(leader.Term, contactLimits(config))
	reader := newDelegateReader(a.delegate, a.pollInterval, runner)
	self := leaderWatch{
		ctx: ctx, gauge: a.gauge, probe: new(raftops.LoopProbe), standing: a.standing, disk: a.disk,
		silent: new(atomic.Bool), unprotected: new(atomic.Pointer[string]),
	}
	self.unprotected.Store(new(string))
	mirror, isMirror := a.delegate.(Mirror)
	prover, _ := a.delegate.(commitProver)
	locator, _ := a.monitor.(Locator)
	return &leadership{
		observer: observer{
			raft: a.raft, address: leader.Address, contacts: contacts, promoter: a.promoter, memory: a.memory, requests: requests,
			proof: proof, self: self, locator: locator, runner: runner,
			joinHook: a.joinHook != nil, joinsOnRequest: a.joinsOnRequest, neverGivesWay: a.neverGivesWay, log: a.log,
			observation: firstObservation(leader, a.lastLeader, config), departed: map[raft.ServerID]*serverWork{},
		},
		proposer:  proposer{Promoter: a.promoter},
		publisher: publisher{memory: a.memory, changed: &a.changed, log: a.log},
		executor: executor{
			callbacks: callbacks{
				delegate: a.delegate, joinHook: a.joinHook, leaveHook: a.leaveHook, joinsOnRequest: a.joinsOnRequest,
				mirrorsRaft: isMirror && mirror.MirrorsRaft(), requests: requests, runner: runner, log: a.log,
			},
			submitter: submitter{raft: a.raft, term: leader.Term, runCtx: runCtx, contacts: contacts, memory: a.memory, disk: a.disk, silent: self.silent},
			reader:    reader, contacts: contacts, requests: requests, memory: a.memory, gauge: a.gauge, runner: runner, log: a.log,
			attempt: new(attempt), proof: proof, prover: prover,
		},
		contacts: contacts, runner: runner, incoming: make(chan *request),
		raft: a.raft, leader: leader, monitor: a.monitor, reader: reader, memory: a.memory, log: a.log, runCtx: runCtx, end: end,
	}
}

// A loop with something amiss or under way makes a pass in each checkInterval. Otherwise it rests: the
// members' replies are watched for it, and it wakes only to look at the Delegate and at its own raft.

// idle reports whether only news or a deadline can change what the pass has found.
func (l *leadership) idle(o *observation) bool {
	return o.leaderIdle && o.state.Healthy && len(o.state.Blocked) == 0 && l.executor.idle(o) && l.publisher.shows(o)
}

// endOfRest comes a little after the leader's own raft is to be looked at, so that a poll of the Delegate
// at the default interval serves for both.
func (l *leadership) endOfRest(now time.Time) time.Time {
	c := &l.observer.state.Config
	return sooner(now.Add(max(c.probeInterval()*5/4, c.checkInterval())), l.deadline, now)
}

// canSkipPass reports whether a loop that was woken for no news can do without a pass until wake.
func (l *leadership) canSkipPass(now, wake time.Time) bool {
	// Another Propose may go by the time. So does the forgiving of flaps, which is in no hurry.
	const longest = 10 * time.Second
	due := !l.deadline.IsZero() && !now.Before(l.deadline) || !l.proposer.builtIn || now.Sub(l.observer.state.Time) >= longest
	return !due && l.contacts.StillResting(now, wake) && l.observer.leaderStillIdle(now)
}

// memory is what a process carries from one of its terms to the next. It is safe for concurrent
// use, as a transfer ends after its term has.
type memory struct {
	revision atomic.Uint64 // of the State that was published last

	mu         sync.Mutex
	flapping   map[raft.ServerID]flapRecord
	voted      map[raft.ServerID]bool // the servers that it has seen vote, as a follower too
	madeLeader raft.ServerID          // the server that this process last handed leadership to
	transfers  call.Backoff
	gaveWay    time.Time
	config     *Config // the last that the Delegate gave; replaced, never changed
	steps      []Step  // the last that it made; replaced, never changed
	counters   Counters
}

func newMemory() *memory {
	return &memory{flapping: map[raft.ServerID]flapRecord{}, voted: map[raft.ServerID]bool{}, counters: Counters{Steps: map[Action]uint64{}}}
}

// A flapRecord is how a server has repaid this process's trust.
type flapRecord struct {
	trusted    bool      // this process promoted it or made it leader
	flaps      uint8     // times it has since lost its health or that leadership
	reinstated time.Time // when it last got a vote without waiting
}

func (r flapRecord) flapped() flapRecord {
	const enough = 64 // to double any time up to flapLimit
	r.trusted, r.flaps = true, min(r.flaps+1, enough)
	return r
}

func (m *memory) flapRecord(id raft.ServerID) flapRecord {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.flapping[id]
}

func (m *memory) setFlapRecord(id raft.ServerID, r flapRecord) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.flapping[id] = r
}

// noteVoters remembers who votes, and forgets the servers that are no members.
func (m *memory) noteVoters(members []raft.Server) {
	m.mu.Lock()
	defer m.mu.Unlock()
	voted := map[raft.ServerID]bool{}
	for _, member := range members {
		if member.Suffrage == raft.Voter || m.voted[member.ID] {
			voted[member.ID] = true
		}
	}
	m.voted = voted
}

func (m *memory) hasVoted(id raft.ServerID) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.voted[id]
}

// retain forgets the servers that are not in s.
func (m *memory) retain(s *State) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.flapping, func(id raft.ServerID, _ flapRecord) bool { return s.index(id) < 0 })
}

// elected notes that this process leads again, so the server it handed over to has lost the lead. If another
// has led since, that server may have handed over in good order.
func (m *memory) elected(s *State) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if last := cmp.Or(s.LastLeader, s.Leader); m.madeLeader != "" && (last == m.madeLeader || last == s.Leader) {
		m.flapping[m.madeLeader] = m.flapping[m.madeLeader].flapped()
	}
	m.madeLeader = ""
}

// transferPace is slow because a transfer that fails blocks writes while it lasts, and a second
// straight after can leave a later leader refusing them (hashicorp/raft#696).
var transferPace = call.Pace{First: 5 * time.Second, Limit: 10 * time.Minute}

// transferred records the outcome of a transfer.
func (m *memory) transferred(to raft.ServerID, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		m.transfers.Fail(err, time.Now(), transferPace)
		return
	}
	m.madeLeader, m.transfers = to, call.Backoff{}
}

func (m *memory) transferBackoff() call.Backoff {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.transfers
}

func (m *memory) noteGaveWay() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.gaveWay = time.Now()
}

func (m *memory) lastGaveWay() time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.gaveWay
}

func (m *memory) noteConfig(c *Config) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.config = c
}

// lastConfig returns what a new leader goes by until its Delegate answers.
func (m *memory) lastConfig() Config {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.config == nil {
		return DefaultConfig()
	}
	return *m.config
}

// addStep numbers and counts a step that was made.
func (m *memory) addStep(step Step) {
	const keep = 64
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counters.Steps[step.Action]++
	step.Number = lastNumber(m.steps) + 1
	m.steps = slices.Concat(m.steps[max(0, len(m.steps)-keep+1):], []Step{step})
}

func (m *memory) recentSteps() []Step {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.steps
}

func lastNumber(steps []Step) uint64 {
	if len(steps) == 0 {
		return 0
	}
	return steps[len(steps)-1].Number
}

func (m *memory) countPass(took time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counters.Passes++
	m.counters.PassTime += took
}

func (m *memory) counts() Counters {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.counters
	c.Steps = maps.Clone(c.Steps)
	return c
}
