package autopilot

import (
	"context"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/contact"
	"github.com/autopilot/autopilot/internal/raftops"
)

// An executor takes one step at a time through the phases of an attempt. Only the loop uses it.
type executor struct {
	callbacks callbacks
	submitter submitter
	reader    *delegateReader
	contacts  *contact.Table
	requests  *requestQueue
	memory    *memory
	runner    *call.Runner
	log       hclog.Logger
	witness   witness // nil for most

	attempt         *attempt // the latest; never nil
	proof           *proof   // the latest; the observer notes who stores it
	byConfiguration bool     // that proof is a configuration, and no barrier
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
	if !at.stillMatches(d, req) || o.stoodStill {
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
		if at.dismissWitness != nil {
			at.dismissWitness()
		}
	}
	at.phase, at.since = phase, now
	e.log.Debug("attempt", "action", at.action, "id", at.id, "phase", phase)
}

// begin replaces the attempt, and has the Delegate and the index of raft's configuration read.
func (e *executor) begin(o *observation, d decision, req *request) {
	e.enter(attemptIdle, o.state.Time)
	at, w := &attempt{action: d.step.Action, id: d.step.ID, successor: d.successor, request: req, givesWay: d.givesWay}, o.workFor(d.step.ID)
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
	e.record(step)
	return true
}

// upToDate is false if this process has stood still, or lost and regained the lead, since it observed s.
// Nothing of the application's, not even its logger, may run between this check and the step.
func (e *executor) upToDate(s *State) bool {
	return time.Since(s.Time) <= 2*s.Config.checkInterval() && e.submitter.leads()
}

func (e *executor) record(step Step) { recordStep(e.memory, e.log, step) }

func recordStep(m *memory, log hclog.Logger, step Step) {
	m.addStep(step)
	log.Info("step", "action", step.Action, "id", step.ID, "reason", step.Reason)
}

// submit hands the step, or both halves of a swap, to raft.
func (e *executor) submit(o *observation, steps []Step) {
	s, at := &o.state, e.attempt
	e.enter(attemptSubmitted, s.Time)
	if !e.upToDate(s) {
		e.enter(attemptIdle, s.Time)
		return
	}
	targets, servers := targetsOf(s, steps), make([]*serverWork, len(steps))
	for i, step := range steps {
		servers[i] = o.workFor(step.ID)
	}
	e.runner.Go(func(ctx context.Context) {
		done, err := e.submitter.submit(ctx, steps, targets, at.index)
		if at.givesWay && !e.submitter.leads() { // whoever was elected
			e.memory.noteGaveWay()
		}
		for _, step := range steps[:done] {
			e.record(step)
		}
		// The request is answered from here, as a transfer ends the loop before it ends itself.
		if at.request != nil && (err != nil || at.request.completedBy(steps[0].Action)) {
			at.request.answer(err)
		}
		e.runner.Post(func() { e.conclude(steps, servers, done, err) })
		if at.request != nil && ctx.Err() != nil {
			at.request.answer(errOutcomeUnknown)
		}
	})
}

// conclude notes what became of the steps, of which so many were done.
func (e *executor) conclude(steps []Step, servers []*serverWork, done int, err error) {
	for i, w := range servers[:done] {
		w.retry = retry{}
		switch steps[i].Action {
		case ActionPromote:
			w.trusted = true
			e.memory.setFlapRecord(steps[i].ID, w.flapRecord)
		case ActionDemote:
			w.demoted = true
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

// accept queues a request by hand.
func (e *executor) accept(r *request) {
	r.arrived, r.reading = time.Now(), e.reader.ask()
	e.requests.add(r)
}

// nextRequest returns the first open request that is due, with its step. It answers those that
// need no step or are refused.
func (e *executor) nextRequest(o *observation, proposal Proposal) (*request, decision) {
	s := &o.state
	// The Delegate is told of one removal at a time, so that it drops none that the guard then holds.
	unlisting := false
	for _, r := range e.requests.open() {
		action, id := r.action, r.id
		if old := s.predecessor(id); old != nil && action == ActionAdd {
			action, id = ActionRemove, old.ID
		}
		w, removes := o.workFor(id), action == ActionRemove
		waitedEnough := (action == ActionTransfer || s.Problem != "") && s.Time.Sub(r.arrived) >= s.Config.LastContactThreshold
		if o.reading < r.reading && !waitedEnough || removes && unlisting || w != nil && w.busy(action) {
			unlisting = unlisting || removes && w != nil && w.removal.unlist.Busy()
			continue
		}
		d, err := planByHand(s, proposal, r.wish)
		if d.step.Action != "" {
			return r, d
		}
		r.answer(err)
	}
	return nil, decision{}
}

// refuseRequests answers all the requests but one that raft has, which gets raft's answer.
func (e *executor) refuseRequests(err error) {
	for _, r := range e.requests.open() {
		if e.attempt.phase != attemptSubmitted || e.attempt.request != r {
			r.answer(err)
		}
	}
}
