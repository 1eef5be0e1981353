package autopilot

import (
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/raft"
)

// An attempt is a step on its way to raft. The step is submitted only if the planner still gives
// it after all of this, in order:
//
//  1. The Delegate has been read again, and the index of raft's configuration learnt.
//  2. The servers that the step relies on have replied since then, and the voters have that configuration.
//  3. The application has done its part, such as a hook. That starts a new attempt.
type attempt struct {
	action   Action
	id, heir raft.ServerID
	request  *request // nil unless it was asked for by hand

	reading   uint64
	index     uint64
	confirmed time.Time // when stage 1 ended
	submitted time.Time
}

func (at *attempt) inFlight() bool { return at != nil && !at.submitted.IsZero() }

// advance moves the next step along as far as it can without waiting.
func (l *leadership) advance(s *State, proposal Proposal, d decision) {
	at := l.attempt
	if at.inFlight() {
		return
	}
	req, byHand := l.nextRequest(s, proposal)
	if req != nil {
		d = byHand
	}
	switch step := d.step; {
	case step.Action == "" || l.view.track(step.ID).busy(step.Action):
		l.setAttempt(nil)
	case at == nil || at.action != step.Action || at.id != step.ID || at.heir != d.heir || at.request != req,
		l.view.gap > 0,
		!at.confirmed.IsZero() && s.Time.Sub(at.confirmed) >= s.Config.LastContactThreshold:
		l.begin(d, req)
	case l.confirmed(s, at) && l.witnessed(s, at) && at.spread(s):
		if steps := l.withErrands(s, at, d.steps()); steps != nil {
			l.submit(s, at, steps)
		}
	}
}

func (l *leadership) setAttempt(at *attempt) {
	if l.attempt != nil {
		l.contacts.setEager(false)
	}
	l.attempt = at
}

func (l *leadership) begin(d decision, req *request) {
	at := &attempt{action: d.step.Action, id: d.step.ID, heir: d.heir, request: req}
	if req == nil || at.action != ActionTransfer { // a leader must be able to hand over with its Delegate gone
		at.reading = l.askForReading()
	}
	l.setAttempt(at)
	l.calls.Go(func() {
		index, err := await(l.ctx, func() (uint64, error) { return configurationIndex(l.raft) })
		l.post(func() {
			if at.index = index; err != nil && l.attempt == at {
				l.fail(at, err)
			}
		})
	})
}

// confirmed reports whether s was observed after the reading and the index that at waits for.
func (l *leadership) confirmed(s *State, at *attempt) bool {
	if at.index == 0 || l.view.reading < at.reading {
		return false
	}
	if at.confirmed.IsZero() {
		at.confirmed = s.Time
		if at.needsWitnesses(s) {
			l.contacts.setEager(true)
			go l.raft.VerifyLeader() // sends the next heartbeats now
		}
	}
	return true
}

// needsWitnesses reports whether the step would do harm if a server that counts as responsive has
// died since its last reply, which may be a whole LastContactThreshold ago. Even the vote of an
// unresponsive server may be the one that the cluster needs next.
func (at *attempt) needsWitnesses(s *State) bool {
	m := move{action: at.action, server: s.find(at.id)}
	return at.action == ActionPromote || at.action == ActionTransfer || m.takesVote() ||
		at.action == ActionReaddress && s.unconfirmed(m.server)
}

// witnessed reports whether the server that is to gain a vote or the lead has just replied, and so
// has a majority of those that will vote after the step.
func (l *leadership) witnessed(s *State, at *attempt) bool {
	if !at.needsWitnesses(s) {
		return true
	}
	gains := at.action == ActionPromote || at.action == ActionTransfer
	var fresh votes
	for i := range s.Servers {
		srv := &s.Servers[i]
		replied := srv.Responsive && !srv.LastContact.Before(at.confirmed)
		if !replied && (srv.ID == at.heir || srv.ID == at.id && gains) {
			return false
		}
		if srv.ID == at.id && (gains || at.action == ActionReaddress) || srv.ID != at.id && srv.voter() {
			fresh.voters++
			if replied {
				fresh.responsive++
			}
		}
	}
	return fresh.tolerance() >= 0
}

// spread reports whether the last change has reached every responsive voter, and not just a majority.
// One that is two changes behind may know none of the others as a voter. It would vote for none of
// them, and the leader's death would stop the cluster. A voter that stays behind is not waited for.
func (at *attempt) spread(s *State) bool {
	if !at.needsWitnesses(s) || s.Time.Sub(at.confirmed) >= s.Config.pulse() {
		return true
	}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() && srv.Responsive && srv.LastIndex < at.index {
			return false
		}
	}
	return true
}

// submit hands the step, or both halves of a swap, to raft.
func (l *leadership) submit(s *State, at *attempt, steps []Step) {
	// This process may have stood still, or lost and regained the lead, since it observed s.
	if time.Since(s.Time) > 2*s.Config.pulse() || !l.leads() {
		return
	}
	at.submitted = s.Time
	l.contacts.setEager(false)
	targets := make([]endpoint, len(steps))
	for i, step := range steps {
		if targets[i] = (endpoint{step.ID, step.Address}); step.Address == "" {
			targets[i].address = s.find(step.ID).RaftAddress
		}
	}
	l.calls.Go(func() {
		done, err := l.carryOut(steps, targets, at.index)
		for _, step := range steps[:done] {
			l.journal.add(step)
			l.log.Info("step", "action", step.Action, "id", step.ID, "reason", step.Reason)
		}
		if err != nil {
			err = fmt.Errorf("%s %q: %w", steps[done].Action, steps[done].ID, err)
		}
		if at.request != nil && (err != nil || at.request.endsWith(steps[0].Action)) {
			at.request.answer(err)
		}
		l.post(func() { l.conclude(at, steps, done, err) })
		if at.request != nil && l.ctx.Err() != nil {
			at.request.answer(l.explain(raft.ErrLeadershipLost))
		}
	})
}

// carryOut returns how many of the steps it made. It runs them back to back, with no call to the
// application or the logger between them: half a swap leaves three voters with no failure to spare.
func (l *leadership) carryOut(steps []Step, targets []endpoint, index uint64) (done int, err error) {
	for i, to := range targets {
		switch {
		case steps[i].Action == ActionTransfer:
			err = transfer(l.runCtx, l.raft, &l.changed, l.tenure, to)
			l.memory.transferred(to.id, err, time.Now())
		case i > 0 && !l.contacts.responsive(to):
			return i, nil // the first half took so long that the newcomer is gone
		default:
			index, err = change(l.ctx, l.raft, steps[i].Action, to, index)
		}
		if err != nil {
			return i, l.explain(err)
		}
		steps[i].Time = time.Now()
	}
	return len(steps), nil
}

var errOutcomeUnknown = errors.New("this server stopped leading before the change was confirmed; ask the leader whether it was made")

func (l *leadership) explain(err error) error {
	if errors.Is(err, raft.ErrLeadershipLost) || l.ctx.Err() != nil && errors.Is(err, l.ctx.Err()) {
		return fmt.Errorf("%w: %w", errOutcomeUnknown, raft.ErrLeadershipLost)
	}
	return err
}

// conclude notes what became of an attempt.
func (l *leadership) conclude(at *attempt, steps []Step, done int, err error) {
	for _, step := range steps[:done] {
		i := l.view.state.index(step.ID)
		if i < 0 {
			continue
		}
		t := l.view.tracks[i]
		t.retry = retry{}
		switch step.Action {
		case ActionPromote:
			t.trusted = true
			l.memory.remember(step.ID, t.reputation)
		case ActionDemote:
			l.view.state.Servers[i].demoted = true
		}
	}
	if err != nil {
		if done > 0 { // the second half of a swap
			at.action, at.id = steps[done].Action, steps[done].ID
		}
		l.fail(at, err)
	}
	l.setAttempt(nil)
}

// fail ends an attempt that raft did not take. The step is then held for a while, so that others go on.
func (l *leadership) fail(at *attempt, err error) {
	l.setAttempt(nil)
	if at.request != nil {
		at.request.answer(err)
	}
	if _, stale := outdated(errors.Unwrap(err)); stale {
		l.log.Info("raft's configuration changed under a step; planning again", "action", at.action, "id", at.id)
		return
	}
	l.log.Warn("step failed", "action", at.action, "id", at.id, "error", err)
	if t := l.view.track(at.id); t != nil && at.request == nil {
		t.retry.action = at.action
		t.retry.fail(err, time.Now(), firstRetry, lastRetry)
	}
}
