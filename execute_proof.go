package autopilot

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// A witness is a Delegate whose Monitor may report late, as that of package compat does.
type witness interface {
	// Witness reports whether there is other evidence that a step leaves a majority. The step takes the
	// vote of one server, gives one to another, or does both.
	Witness(ctx context.Context, loses, gains raft.ServerID) bool
}

// startProving starts the wait for the evidence that the attempt needs.
func (e *executor) startProving(s *State) {
	e.enter(attemptProving, s.Time)
	if t := e.attempt.trial(s); t.needsReplies(s) {
		e.contacts.SetEager(true)
		e.submitter.triggerHeartbeats()
		if e.witness != nil && (t.action == ActionPromote || t.dropsVoter()) && len(s.Config.Reserved) == 0 {
			e.askWitness(t.move)
		}
	}
}

// askWitness has the Delegate look for evidence of its own, for as long as the attempt waits for any.
func (e *executor) askWitness(m move) {
	var loses, gains raft.ServerID
	if m.dropsVoter() {
		loses = m.server.ID
	}
	if m.gainer() != nil {
		gains = m.gainer().ID
	}
	at := e.attempt
	proving, dismiss := context.WithCancel(context.Background())
	at.dismissWitness = dismiss
	e.runner.Go(func(ctx context.Context) {
		defer context.AfterFunc(ctx, dismiss)()
		if e.witness.Witness(proving, loses, gains) {
			now := time.Now()
			e.runner.Post(func() { at.witnessed = now })
		}
	})
}

// prove reports whether the attempt may go on. Until then it writes a proof when there is none that
// could serve, and in time gives up, so that other steps get their turn.
func (e *executor) prove(o *observation, step Step) bool {
	s, at := &o.state, e.attempt
	t := at.trial(s)
	if at.readsDelegate() && s.Time.Sub(at.askedAt) >= s.Config.checkInterval() {
		e.reader.ask() // a proof may take long, and a pause must still count at once
		at.askedAt = s.Time
	}
	reason := t.unproven(s, e.proof)
	proven := reason == "" && t.configReplicated(s) && t.backlogHeard(s) || s.Time.Sub(at.witnessed) < s.Config.checkInterval()
	if proven && at.index != 0 && (!at.readsDelegate() || o.readLately()) {
		return true
	}

	switch {
	case s.Time.Sub(at.since) >= 2*s.Config.proofWindow():
		e.giveUp(t, o.workFor(at.id), reason, s)
	case t.needsProof() && at.index != 0 && e.proofIsDue(s, t):
		e.writeProof(o, step)
	}
	return false
}

func (e *executor) proofIsDue(s *State, t trial) bool {
	// A Monitor that turns out not to see a barrier would show it as pending for good.
	return !e.proof.pending() && e.proof.lapsed(s, t.move) || e.submitter.provesByConfiguration() && !e.byConfiguration
}

func (e *executor) writeProof(o *observation, step Step) {
	// Raft tells an entry's index only once the FSM has it. Any entry from here on is as good.
	at, w, index := e.attempt, o.workFor(step.ID), e.submitter.raft.LastIndex()+1
	*e.proof, e.byConfiguration = newProof(index), e.submitter.provesByConfiguration()
	e.log.Debug("proof", "index", index)

	write := e.submitter.writeBarrier
	if configIndex := at.index; e.byConfiguration {
		at.index = 0
		write = func(ctx context.Context) error {
			next, err := e.submitter.rewriteConfiguration(ctx, configIndex)
			e.runner.Post(func() { at.index = next })
			return err
		}
	}
	e.runner.Go(func(ctx context.Context) {
		err := write(ctx)
		if err == nil {
			return
		}
		e.runner.Post(func() {
			if e.proof.index == index && e.submitter.raft.LastIndex() < index {
				*e.proof = proof{} // it was never written
			}
			if e.attempt == at && at.phase == attemptProving {
				e.fail(step, w, fmt.Errorf("writing an entry to test the step: %w", err))
			}
		})
	})
}

// giveUp ends an attempt whose evidence has not come. Each time, the step is held for longer.
func (e *executor) giveUp(t trial, w *serverWork, reason string, s *State) {
	e.enter(attemptIdle, s.Time)
	switch h := t.hold(RuleLiveQuorum, reason); {
	case reason == "": // it is the Delegate that is late, and the next attempt waits for that
	case e.attempt.request != nil:
		e.attempt.request.answer(h)
	default:
		w.retry.fail(h, s.Time)
	}
}

// withProofHolds returns a decision's Holds, and those of an attempt that has waited for its evidence
// for longer than a round trip takes.
func (e *executor) withProofHolds(s *State, d decision) []Hold {
	at := e.attempt
	if at.phase != attemptProving || s.Time.Sub(at.since) < s.Config.checkInterval() || !at.stillWanted(s, d) {
		return d.holds
	}
	t := at.trial(s)
	h := t.hold(RuleLiveQuorum, t.unproven(s, e.proof))
	if h.Reason == "" {
		return d.holds
	}
	holds := append(slices.Clone(d.holds), h)
	if t.successor != nil {
		holds = append(holds, onSuccessor(h, t.move))
	}
	if at.request != nil {
		at.request.held.Store(&h)
	}
	return sortedHolds(holds)
}
