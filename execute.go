package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/backlog"
	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/contact"
	"github.com/autopilot/autopilot/internal/raftops"
)

// An attempt is a step on its way to raft. It goes on only for as long as each pass plans that step
// again.
type attempt struct {
	stepKey
	request  *request // nil unless it was asked for by hand
	givesWay bool

	phase   attemptPhase
	since   time.Time // when it entered the phase
	reading uint64    // the reading of the Delegate that it needs
	askedAt time.Time // when it last asked for one
	index   uint64    // of raft's configuration, once that is known

	proving        context.Context // ends with that phase
	stopProving    context.CancelFunc
	fsmIndex       uint64    // of the first proof that has served it
	askedFSMs      bool      // it has had heartbeats sent, whose replies tell of them
	provedByCommit time.Time // when a commitProver said yes
}

// An attemptPhase is how far an attempt has come. From any phase it may end as idle.
//
//	idle ─▶ reading ─▶ proving ─┬─▶ submitted
//	           ▲                └─▶ calling
//	           └───── a new attempt ───┘
type attemptPhase uint8

const (
	attemptIdle attemptPhase = iota
	// The Delegate is read again, so that a pause counts at once, and so is the index of raft's configuration.
	attemptReading
	// The servers that the step relies on must reply after that, and store a proof.
	attemptProving
	// The application does its part, such as a hook. That may take any time, so the reading and the
	// proof do not outlast it.
	attemptCalling
	// Raft has the step, and nothing else begins until it has answered.
	attemptSubmitted
)

func (p attemptPhase) String() string {
	return [...]string{"idle", "reading", "proving", "calling", "submitted"}[p]
}

func (at *attempt) move(s *State) move {
	m := at.stepKey.move(s)
	m.handingOver = at.request != nil && at.request.handingOver
	return m
}

// stillMatches reports whether the attempt is for this decision, and can still lead to it.
func (at *attempt) stillMatches(d decision, req *request) bool {
	return at.stepKey == d.key() && at.request == req && at.givesWay == d.givesWay &&
		(at.phase == attemptReading || at.phase == attemptProving)
}

// stillWanted reports whether the planner's decision, or a request, still calls for the attempt.
func (at *attempt) stillWanted(s *State, d decision) bool {
	if at.request != nil {
		return at.request.open() && s.find(at.id) != nil
	}
	return at.stillMatches(d, nil)
}

// readsDelegate is false for a leader that must be able to hand over with its Delegate gone.
func (at *attempt) readsDelegate() bool {
	return at.action != ActionTransfer || at.request == nil && !at.givesWay
}

// An executor takes one step at a time through the phases of an attempt. Only the loop uses it.
type executor struct {
	callbacks callbacks
	submitter submitter
	reader    *delegateReader
	contacts  *contact.Table
	requests  *requestQueue
	memory    *memory
	gauge     *backlog.Gauge
	runner    *call.Runner
	log       hclog.Logger
	prover    commitProver // nil for most

	attempt         *attempt // the latest; never nil
	proof           *proof   // the latest; the observer notes who stores it
	proofIsRecommit bool     // that proof is a configuration, and no barrier
}

// execute moves the next step along as far as it can without waiting. A request by hand goes ahead
// of the planner's own step. It reports whether the next pass should follow at once.
func (e *executor) execute(o *observation, proposal Proposal, d decision) (again bool) {
	s, at := &o.state, e.attempt
	if d.step.Action == ActionResign { // a step that raft has is stuck on the same disk
		return e.resign(s, d.step)
	}
	if at.phase == attemptSubmitted {
		return false
	}
	req, byHand := e.nextRequest(o, proposal)
	if req != nil {
		d = byHand
	}
	if d.step.Action == "" || o.workFor(d.step.ID).busy(d.step.Action) {
		e.enter(attemptIdle, s.Time)
		return false
	}
	if !at.stillMatches(d, req) || o.wasSuspended {
		e.begin(o, d, req)
		return false
	}

	if at.phase == attemptReading && at.index != 0 && o.reading >= at.reading {
		e.startProving(s)
	}
	if at.phase != attemptProving {
		return false
	}
	if !e.prove(o, d.step) {
		return at.phase == attemptIdle
	}
	if req != nil {
		req.held.Store(nil)
	}
	if d.step.Action == ActionReserve {
		e.reserve(s, d.step, req)
		return false
	}
	steps := e.callbacks.prepare(o, d.steps(), req)
	if steps == nil {
		e.enter(attemptCalling, s.Time)
		return true
	}
	e.submit(o, steps)
	return false
}

// enter is the one place where an attempt changes its phase.
func (e *executor) enter(phase attemptPhase, now time.Time) {
	at := e.attempt
	if at.phase == phase {
		return
	}
	if at.phase == attemptProving {
		e.contacts.SetEager(false)
		at.stopProving()
	}
	at.phase, at.since = phase, now
	e.log.Debug("attempt", "action", at.action, "id", at.id, "phase", phase)
}

// begin replaces the attempt, and has the Delegate and the index of raft's configuration read.
func (e *executor) begin(o *observation, d decision, req *request) {
	e.enter(attemptIdle, o.state.Time)
	at, w := &attempt{stepKey: d.key(), request: req, givesWay: d.givesWay}, o.workFor(d.step.ID)
	e.attempt = at
	e.enter(attemptReading, o.state.Time)
	if at.readsDelegate() {
		at.reading, at.askedAt = e.reader.ask(), o.state.Time
	}
	e.runner.Go(func(ctx context.Context) {
		index, err := e.submitter.configurationIndex(ctx)
		e.runner.Post(func() {
			at.index = index
			if err != nil && at.phase == attemptReading {
				e.fail(d.step, w, err)
			}
		})
	})
}

// resign has the leader go silent, which asks nothing of raft. It reports whether it did.
func (e *executor) resign(s *State, step Step) bool {
	if !e.upToDate(s) {
		return false
	}
	step.Time = time.Now()
	e.memory.noteGaveWay()
	e.runner.Go(e.submitter.keepSilent)
	recordStep(e.memory, e.log, step)
	return true
}

// upToDate is false if this process has stood still, or lost and regained the lead, since it observed s.
// Nothing of the application's, not even its logger, may run between this check and the step.
func (e *executor) upToDate(s *State) bool {
	return time.Since(s.Time) <= 2*s.Config.checkInterval() && e.submitter.leads()
}

func recordStep(m *memory, log hclog.Logger, step Step) {
	m.addStep(step)
	log.Info("step", "action", step.Action, "id", step.ID, "reason", step.Reason)
}

// beginSubmitting reports whether the attempt may still be made, and ends it if not.
func (e *executor) beginSubmitting(s *State) bool {
	e.enter(attemptSubmitted, s.Time) // it logs, so it comes before the check
	if !e.upToDate(s) {
		e.enter(attemptIdle, s.Time)
		return false
	}
	return true
}

// submit hands the step, or both halves of a swap, to raft.
func (e *executor) submit(o *observation, steps []Step) {
	s, at := &o.state, e.attempt
	if !e.beginSubmitting(s) {
		return
	}
	targets, servers := targetsOf(s, steps), make([]*serverWork, len(steps))
	for i, step := range steps {
		servers[i] = o.workFor(step.ID)
	}
	reinstates := s.find(steps[len(steps)-1].ID).VoteNeeded
	e.runner.Go(func(ctx context.Context) {
		done, err := e.submitter.submit(ctx, steps, targets, at.index)
		if at.givesWay && !e.submitter.leads() { // whoever was elected
			e.memory.noteGaveWay()
		}
		for _, step := range steps[:done] {
			recordStep(e.memory, e.log, step)
		}
		// The request is answered from here, as a transfer ends the loop before it ends itself.
		if at.request != nil && (err != nil || at.request.completedBy(steps[0].Action)) {
			at.request.answer(err)
		}
		e.runner.Post(func() { e.conclude(steps, servers, done, reinstates, err) })
		if at.request != nil && ctx.Err() != nil {
			at.request.answer(errOutcomeUnknown)
		}
	})
}

// conclude notes what became of the steps, of which so many were done.
func (e *executor) conclude(steps []Step, servers []*serverWork, done int, reinstates bool, err error) {
	for i, w := range servers[:done] {
		w.retry = retry{}
		if steps[i].Action == ActionPromote {
			w.trusted = true
			if reinstates {
				w.reinstated = steps[i].Time
			}
			e.memory.setFlapRecord(steps[i].ID, w.flapRecord)
		}
	}
	if err != nil {
		failed := steps[done]
		if done == 0 {
			failed.Action = e.attempt.action // what the planner gave: a removal may begin with a demotion
		}
		e.fail(failed, servers[done], err)
		return
	}
	e.enter(attemptIdle, time.Now())
}

// fail ends an attempt that raft did not take. The step is then held for a while, so that others go on.
func (e *executor) fail(step Step, w *serverWork, err error) {
	now, req := time.Now(), e.attempt.request
	e.enter(attemptIdle, now)
	if req != nil {
		req.answer(err)
	}
	if raftops.Outdated(err) {
		e.log.Info("raft's configuration changed under a step; planning again", "action", step.Action, "id", step.ID)
		return
	}
	e.log.Warn("step failed", "action", step.Action, "id", step.ID, "error", err)
	if req == nil {
		w.retry.fail(Hold{Action: step.Action, ID: step.ID, Rule: RuleRetry, Reason: "raft failed the last attempt: " + err.Error()}, now)
	}
}

// submittedAt returns when the step that raft has yet to answer went to it, or zero.
func (e *executor) submittedAt() time.Time {
	if e.attempt.phase != attemptSubmitted {
		return time.Time{}
	}
	return e.attempt.since
}

// idle reports whether it has no attempt, request, proof or callback to see to.
func (e *executor) idle(o *observation) bool {
	return e.attempt.phase == attemptIdle && len(e.requests.open()) == 0 && e.proof.index == 0 &&
		!slices.ContainsFunc(o.work, func(w *serverWork) bool { return w.busy(ActionRemove) })
}

// serverWork is what one leader keeps on one server beside its ServerState. The executor records
// here what it has begun, and the next observation shows the planner what it needs of that. Only
// the loop uses it.
type serverWork struct {
	flapRecord
	join    call.Callback // the join hook
	removal removal
	retry   retry

	// The observer's own.
	listed         bool
	wasHealthy     bool          // at the last pass
	silentFrom     time.Time     // silence counts from here at the earliest
	checkedVersion string        // the one that ServerState.Warning is about
	writeTime      time.Duration // its Stats.WriteTime
	search         *search       // nil unless its address is in doubt
}

// A retry is a step that raft failed, or whose proof did not come.
type retry struct {
	call.Backoff
	hold Hold
}

func (r *retry) fail(h Hold, now time.Time) {
	r.Fail(h, now, call.DefaultPace)
	r.hold, r.hold.Until = h, r.Until
}

// idle reports whether nothing is under way for the server, and nothing has failed.
func (w *serverWork) idle() bool {
	return w.removal.idle() && w.join.Phase() == call.Idle && w.retry.Failures == 0
}

// busy reports whether a step must wait for a callback to return.
func (w *serverWork) busy(action Action) bool {
	switch action {
	case ActionAdd:
		return w.join.Busy() || w.removal.leave.Busy()
	case ActionRemove:
		return w.join.Busy() || w.removal.leave.Busy() || w.removal.unlist.Busy()
	default:
		return false
	}
}

// reset is for a server that is no longer a member, or no longer there. Its callbacks are told to
// stop, and keep it busy until they have.
func (w *serverWork) reset() {
	w.join.Drop()
	w.removal.handle(serverGone)
	w.retry, w.checkedVersion = retry{}, ""
}

// blocked returns the Hold for whatever would keep the next step for srv waiting.
func (w *serverWork) blocked(srv *ServerState, now time.Time) (Hold, bool) {
	arrival := ActionPromote
	if !srv.member() {
		arrival = ActionAdd
	}
	due := arrival
	if srv.member() && (!srv.wanted() || srv.Failed || srv.Retired || w.removal.unlist.Phase() != call.Idle) {
		due = ActionRemove
	}
	if w.listed || w.removal.unlist.Busy() {
		if h, held := unlistCall.hold(&w.removal.unlist, ActionRemove, srv.ID, now); held {
			return h, true
		}
	}
	if h, held := leaveCall.hold(&w.removal.leave, due, srv.ID, now); held {
		return h, true
	}
	if !w.join.Busy() {
		due = arrival // a join hook that has failed is no reason to keep a server
	}
	if h, held := joinCall.hold(&w.join, due, srv.ID, now); held {
		return h, true
	}
	return w.retry.hold, w.retry.Waiting(now)
}

// A submitter is the executor's side toward raft. What takes a context waits, and runs off the loop.
type submitter struct {
	raft     Raft
	term     uint64
	runCtx   context.Context // of Run: a transfer outlasts the term
	contacts *contact.Table
	memory   *memory
	disk     DiskMonitor
	silent   *atomic.Bool
}

// commands has what raft is told for each step that changes its configuration.
var commands = map[Action]raft.ConfigurationChangeCommand{
	ActionAdd:       raft.AddNonvoter,
	ActionReaddress: raft.AddNonvoter,
	ActionPromote:   raft.AddVoter,
	ActionDemote:    raft.DemoteVoter,
	ActionRemove:    raft.RemoveServer,
}

func (s submitter) leads() bool { return raftops.Leads(s.raft, s.term) }

func (s submitter) configurationIndex(ctx context.Context) (uint64, error) {
	ctx, cancel := call.WithTimeout(ctx)
	defer cancel()
	return raftops.ConfigurationIndex(ctx, s.raft)
}

// keepSilent has the monitor send nothing until another leads, or has had the time to be elected.
func (s submitter) keepSilent(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, raftops.TimeToElect(s.raft))
	defer cancel()
	s.silent.Store(true)
	defer s.silent.Store(false)
	s.disk.Silence(ctx)
	<-ctx.Done()
}

// targetsOf returns the server of each step, at the address that it is to have.
func targetsOf(s *State, steps []Step) []contact.Endpoint {
	targets := make([]contact.Endpoint, len(steps))
	for i, step := range steps {
		targets[i] = contact.Endpoint{ID: step.ID, Address: cmp.Or(step.Address, s.find(step.ID).RaftAddress)}
	}
	return targets
}

// submit makes the steps on the configuration at index, sets their Times, and returns how many it
// made. It runs them back to back, with no call to the application or the logger between them: half
// a swap leaves three voters with no failure to spare.
func (s submitter) submit(ctx context.Context, steps []Step, targets []contact.Endpoint, index uint64) (done int, err error) {
	for i, to := range targets {
		switch action := steps[i].Action; {
		case action == ActionTransfer:
			err = s.transfer(to)
		case i > 0 && !s.responsive(to):
			return i, nil // the first half took so long that the newcomer is gone
		default:
			index, err = s.commit(ctx, action, to, index)
		}
		if errors.Is(err, raft.ErrLeadershipLost) || ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			err = errOutcomeUnknown
		}
		if err != nil {
			return i, fmt.Errorf("%s %q: %w", steps[i].Action, to.ID, err)
		}
		steps[i].Time = time.Now()
	}
	return len(steps), nil
}

var errOutcomeUnknown = fmt.Errorf("this server stopped leading before the change was confirmed; ask the leader whether it was made: %w",
	raft.ErrLeadershipLost)

func (s submitter) responsive(to contact.Endpoint) bool {
	_, verdict := s.contacts.Latest(to, time.Now())
	return verdict == contact.Responsive
}

func (s submitter) commit(ctx context.Context, action Action, to contact.Endpoint, index uint64) (uint64, error) {
	command, known := commands[action]
	if !known {
		return 0, errors.New("raft has no command for it") // and the zero command would give a vote
	}
	ctx, cancel := call.WithTimeout(ctx)
	defer cancel()
	if action == ActionPromote {
		// Raft sends the entry before it counts the new voter, and drops an acknowledgement that comes in
		// between. If the majority needs that one, the change commits only with the next entry.
		defer time.AfterFunc(time.Second, func() { _ = raftops.Barrier(ctx, s.raft.Barrier) }).Stop()
	}
	return raftops.Commit(ctx, s.raft, raftops.Change{Command: command, ID: to.ID, Address: to.Address}, index)
}

func (s submitter) transfer(to contact.Endpoint) error {
	ctx, cancel := call.WithTimeout(s.runCtx)
	defer cancel()
	err := raftops.Transfer(ctx, s.raft, s.term, to.ID, to.Address)
	s.memory.transferred(to.ID, err)
	return err
}
