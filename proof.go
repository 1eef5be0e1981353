package autopilot

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/quorum"
)

// The guard goes by what servers last replied. One may have died since, or have a disk that hangs and
// has not been written to yet. So the last rule of the guard, which is a part of RuleLiveQuorum, asks for
// evidence that is newer than the step.

// A trial is a move that waits for that evidence.
type trial struct {
	move
	since       time.Time // replies count from here on
	configIndex uint64    // of raft's configuration
}

// needsProof reports whether m gives, takes or reserves a vote, or moves leadership. Even the vote of an
// unresponsive server may be the one that the cluster needs next.
func (m move) needsProof() bool {
	return m.action == ActionPromote || m.action == ActionTransfer || m.dropsVoter() || m.action == ActionReserve && m.server.voter()
}

// needsReplies covers one move more: an address that may be wrong must leave a majority to undo it. It
// needs no proof, as it may be the very repair that lets an entry commit.
func (m move) needsReplies(s *State) bool {
	return m.needsProof() || m.action == ActionReaddress && s.moveUnconfirmed(m.server)
}

// lapsed reports whether p is too old for m: it was complete more than LastContactThreshold ago.
func (p *proof) lapsed(s *State, m move) bool {
	return p.index == 0 || p.expired(s.Time) || m.backedBy(s, func(srv *ServerState) bool {
		return p.storedBy(srv) && s.Time.Sub(p.stored[srv.ID]) >= s.Config.LastContactThreshold
	})
}

// unproven says why a trial must wait, or nothing if it may go ahead.
func (t trial) unproven(s *State, p *proof) string {
	if !t.needsReplies(s) {
		return ""
	}
	deed, current := "replied since the step fell due", !t.needsProof() || !p.lapsed(s, t.move)
	if t.needsProof() {
		deed = "stored the entry that the leader wrote to test the step"
	}
	witness := func(srv *ServerState) bool {
		// A proof may have served the step before, and that step's own entry is then the newer one.
		stored := !t.needsProof() || current && p.storedBy(srv) && srv.LastIndex >= t.configIndex
		return stored && srv.Responsive && !srv.LastContact.Before(t.since)
	}
	if t.backedBy(s, witness) {
		return ""
	}
	var missing []raft.ServerID
	for i := range s.Servers {
		if srv := &s.Servers[i]; (t.votesAfter(srv) || srv == t.gainer()) && !witness(srv) && !t.countsAsStopped(srv) {
			missing = append(missing, srv.ID)
		}
	}
	verb := "have"
	if len(missing) == 1 {
		verb = "has"
	}
	return fmt.Sprintf("%s %s not %s; if that lasts, look for a disk that is slow, full or hung", quorum.List(missing), verb, deed)
}

// configReplicated reports whether the last change has reached every responsive voter, and not just
// a majority. One that is two changes behind may know none of the others as a voter. It would vote
// for none of them, and the leader's death would stop the cluster. A voter that stays behind is not
// waited for.
func (t trial) configReplicated(s *State) bool {
	if !t.needsReplies(s) || s.Time.Sub(t.since) >= s.Config.checkInterval() {
		return true
	}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() && srv.Responsive && srv.LastIndex < t.configIndex {
			return false
		}
	}
	return true
}

// backlogHeard reports whether the server that is to lead has had the time to tell of a backlog. Only its
// reply to a heartbeat does, and a new leader's first replies may be to appends. A trial begins with one.
func (t trial) backlogHeard(s *State) bool {
	return t.action != ActionTransfer || !t.since.Before(s.watchedEnoughAt(t.server)) || s.Time.Sub(t.since) >= s.Config.checkInterval()
}

// A proof is an entry that the leader has written to see who stores it. The zero value is none.
type proof struct {
	index  uint64
	stored map[raft.ServerID]time.Time // when each member was first seen to have it

	committed time.Time // when a majority of the voters was
	// expires is a proofWindow after the first follower stored it, so that one who stores it much later
	// cannot complete a proof that rests on old news of the others.
	expires time.Time
}

func newProof(index uint64) proof { return proof{index: index, stored: map[raft.ServerID]time.Time{}} }

// proofWindow is how far apart servers may store a proof. A Monitor may report only once in a
// LastContactThreshold.
func (c Config) proofWindow() time.Duration { return max(c.stallThreshold(), 2*c.LastContactThreshold) }

func (p *proof) expired(now time.Time) bool { return !p.expires.IsZero() && !now.Before(p.expires) }

// pending reports whether the entry has yet to commit. No other is written meanwhile.
func (p *proof) pending() bool { return p.index > 0 && p.committed.IsZero() }

func (p *proof) storedBy(srv *ServerState) bool { return !p.stored[srv.ID].IsZero() }

// readProof notes who has stored the latest proof, and forgets it once it can serve no more.
func (o *observer) readProof() {
	s, p := &o.state, o.proof
	if p.index == 0 {
		return
	}
	if o.wasSuspended {
		p.expires = s.Time // there is no telling when they stored it
	}
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.member() && srv.LastIndex >= p.index && !p.storedBy(srv) {
			p.stored[srv.ID] = s.Time
			if p.expires.IsZero() && srv.ID != s.Leader {
				p.expires = s.Time.Add(s.Config.proofWindow())
			}
		}
	}
	trackSince(&p.committed, !p.pending() || majorityOf(s, p.storedBy), s.Time)
	if !p.pending() && p.expired(s.Time) {
		*p = proof{}
	}

	// A server that was late stays so until it is in time, or the choice of a successor would go to and fro.
	for i := range s.Servers {
		srv := &s.Servers[i]
		due := later(p.committed, srv.WatchedSince) // it may have joined since
		late := !p.committed.IsZero() && cmp.Or(p.stored[srv.ID], s.Time).Sub(due) >= s.Config.checkInterval()
		srv.Unproven = p.index > 0 && srv.Answering && (late || srv.Unproven && !p.storedBy(srv))
	}
}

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
