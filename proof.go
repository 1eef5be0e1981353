package autopilot

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/contact"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
)

// The guard goes by what servers last replied. One may have died since, or have a disk that hangs and
// has not been written to yet, or an FSM that is stuck with nothing waiting behind it. So a step that the guard allows waits for evidence that is newer than
// the step. RuleLiveQuorum holds it meanwhile.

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

// backedByFSMs reports whether a condition holds for the FSMs that m relies on: that of the next leader, or enough
// for a majority if m takes a working vote or gives one that may not work. HandOver settles for any FSM.
func (m move) backedByFSMs(s *State, works func(*ServerState) bool) bool {
	if m.action == ActionTransfer {
		return m.handingOver || works(m.server)
	}
	c := m.change(s)
	keepsUp := func(srv *ServerState) bool {
		return srv.Responsive && srv.BackloggedSince.IsZero() && (srv == c.Loser || works(srv))
	}
	doubtful := c.Weakens(keepsUp) || m.successor != nil && !works(m.successor)
	return !doubtful || c.MajorityAfter(keepsUp)
}

// evidence is what servers have shown since a step fell due. The executor has it from their replies,
// and a forecast supposes it.
type evidence struct {
	since     time.Time
	confirms  func(*ServerState) bool // it has replied since then, and has stored the proof if the step needs one
	hasConfig func(*ServerState) bool // it has raft's latest configuration
}

// confirmed reports whether enough servers have confirmed m.
func (e evidence) confirmed(s *State, m move) bool {
	return !m.needsReplies(s) || m.backedBy(s, e.confirms)
}

// shortWaitsOver reports whether m is done with the waits that end by themselves, and when they do.
func (e evidence) shortWaitsOver(s *State, m move) (over bool, end time.Time) {
	end = e.since.Add(s.Config.checkInterval())
	return !m.needsReplies(s) || !s.Time.Before(end) || e.configReplicated(s) && e.targetHadTimeToReport(s, m), end
}

// configReplicated reports whether the last change has reached every responsive voter, and not just
// a majority. One that is two changes behind may know none of the others as a voter. It would vote
// for none of them, and the leader's death would stop the cluster.
func (e evidence) configReplicated(s *State) bool {
	for voter := range s.voters {
		if voter.Responsive && !e.hasConfig(voter) {
			return false
		}
	}
	return true
}

// targetHadTimeToReport reports whether the server that is to lead has had the time to tell of a backlog. Only its
// reply to a heartbeat does, and a new leader's first replies may be to appends. The wait begins with a heartbeat.
func (e evidence) targetHadTimeToReport(s *State, m move) bool {
	return m.action != ActionTransfer || !e.since.Before(s.watchedEnoughAt(m.server))
}

// whyUnconfirmed names the servers that m waits for, or returns nothing if enough of them have confirmed it.
func (e evidence) whyUnconfirmed(s *State, m move) string {
	if e.confirmed(s, m) {
		return ""
	}
	var missing []raft.ServerID
	for _, srv := range m.change(s).Missing(e.confirms) {
		if !m.countsAsStopped(srv) {
			missing = append(missing, srv.ID)
		}
	}
	slices.Sort(missing)
	if m.needsProof() {
		return quorum.WaitingFor(missing, quorum.Stored)
	}
	return quorum.WaitingFor(missing, quorum.Replied)
}

// A proof is an entry that the leader has written to see who stores it. The zero value is none.
type proof struct {
	index    uint64
	fsmIndex uint64 // the entry that FSMs must get to: this one, or an earlier one for the same step
	written  time.Time
	stored   map[raft.ServerID]time.Time // when each member was first seen to have it

	committed time.Time // when a majority of the voters was
	// expires is a proofWindow after the first follower stored it, so that one who stores it much later
	// cannot complete a proof that rests on old news of the others.
	expires time.Time
}

func newProof(index uint64) proof {
	return proof{index: index, fsmIndex: index, stored: map[raft.ServerID]time.Time{}}
}

func (p *proof) expired(now time.Time) bool { return !p.expires.IsZero() && !now.Before(p.expires) }

// pending reports whether the entry has yet to commit. No other is written meanwhile.
func (p *proof) pending() bool { return p.index > 0 && p.committed.IsZero() }

func (p *proof) storedBy(srv *ServerState) bool { return !p.stored[srv.ID].IsZero() }

// tooOldFor reports whether p is too old for m: it was complete more than LastContactThreshold ago.
func (p *proof) tooOldFor(s *State, m move) bool {
	return p.index == 0 || p.expired(s.Time) || m.backedBy(s, func(srv *ServerState) bool {
		return p.storedBy(srv) && s.Time.Sub(p.stored[srv.ID]) >= s.Config.LastContactThreshold
	})
}

// late reports whether srv is well behind a majority in storing p.
func (p *proof) late(s *State, srv *ServerState) bool {
	due := later(p.committed, srv.WatchedSince) // it may have joined since
	return !p.committed.IsZero() && cmp.Or(p.stored[srv.ID], s.Time).Sub(due) >= s.Config.checkInterval()
}

// evidence returns what p and the replies show for a step that fell due at since, on the configuration at configIndex.
func (p *proof) evidence(s *State, m move, since time.Time, configIndex uint64) evidence {
	hasConfig := func(srv *ServerState) bool { return srv.LastIndex >= configIndex }
	current := m.needsProof() && !p.tooOldFor(s, m)
	return evidence{since: since, hasConfig: hasConfig, confirms: func(srv *ServerState) bool {
		// A proof may have served the step before, and that step's own entry is then the newer one.
		stored := !m.needsProof() || current && p.storedBy(srv) && hasConfig(srv)
		return stored && srv.Responsive && !srv.LastContact.Before(since)
	}}
}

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
		srv.Unproven = p.index > 0 && srv.Answering && (p.late(s, srv) || srv.Unproven && !p.storedBy(srv))
	}
}

// A commitProver is a Delegate whose Monitor may report late, as that of package compat does.
type commitProver interface {
	// ProveByCommit reports whether raft's commit of an entry shows that a step leaves a majority. The step
	// takes the vote of one server, gives one to another, or does both.
	ProveByCommit(ctx context.Context, loser, gainer raft.ServerID) bool
}

// startProving starts the wait for the evidence that the attempt needs.
func (e *executor) startProving(s *State) {
	e.enter(attemptProving, s.Time)
	e.attempt.proving, e.attempt.stopProving = context.WithCancel(context.Background())
	if m := e.attempt.move(s); m.needsReplies(s) {
		e.contacts.SetEager(true)
		raftops.TriggerHeartbeats(e.submitter.raft.VerifyLeader)
		if e.prover != nil && (m.action == ActionPromote || m.dropsVoter()) && len(s.Config.Reserved) == 0 {
			e.askProver(m.change(s))
		}
	}
}

// askProver has the Delegate look for evidence of its own, for as long as the attempt waits for any.
func (e *executor) askProver(c quorum.Change[*ServerState]) {
	var loser, gainer raft.ServerID
	if c.Loser != nil {
		loser = c.Loser.ID
	}
	if c.Gainer != nil {
		gainer = c.Gainer.ID
	}
	at := e.attempt
	e.runner.Go(func(ctx context.Context) {
		defer context.AfterFunc(ctx, at.stopProving)()
		if e.prover.ProveByCommit(at.proving, loser, gainer) {
			now := time.Now()
			e.runner.Post(func() { at.provedByCommit = now })
		}
	})
}

// prove reports whether the attempt may go on. Until then it writes a proof when there is none that
// could serve, and in time gives up, so that other steps get their turn.
func (e *executor) prove(o *observation, step Step) bool {
	s, at := &o.state, e.attempt
	if at.readsDelegate() && s.Time.Sub(at.askedAt) >= s.Config.checkInterval() {
		e.reader.ask() // a proof may take long, and a pause must still count at once
		at.askedAt = s.Time
	}
	m := at.move(s)
	if at.fsmIndex == 0 && !e.proof.tooOldFor(s, m) {
		at.fsmIndex = e.proof.fsmIndex
	}
	shown, fsmsWork := e.proof.evidence(s, m, at.since, at.index), m.backedByFSMs(s, e.fsmWorks(s))
	waited, _ := shown.shortWaitsOver(s, m)
	stored := waited && shown.confirmed(s, m) || s.Time.Sub(at.provedByCommit) < s.Config.checkInterval()
	if stored && fsmsWork && at.index != 0 && (!at.readsDelegate() || o.readLately()) {
		return true
	}

	switch {
	case s.Time.Sub(at.since) >= 2*s.Config.proofWindow():
		e.giveUp(m.hold(RuleLiveQuorum, e.whyUnproven(s, m)), o.workFor(at.id), s.Time)
	case m.needsProof() && at.index != 0 && e.proofIsDue(s, m):
		e.writeProof(o, step)
	case stored && !fsmsWork && !at.askedFSMs && !e.proof.pending():
		e.askFSMs(s)
	}
	return false
}

// fsmWorks returns whether a server's FSM has got to the attempt's proof. One that does not tell is trusted.
func (e *executor) fsmWorks(s *State) func(*ServerState) bool {
	return func(srv *ServerState) bool {
		heard, _ := e.contacts.Latest(contact.Endpoint{ID: srv.ID, Address: srv.RaftAddress}, s.Time)
		progress := heard.FSMProgress
		if srv.ID == s.Leader {
			progress = e.gauge.Progress()
		}
		return progress == 0 || e.attempt.fsmIndex > 0 && progress >= e.attempt.fsmIndex
	}
}

// askFSMs has heartbeats sent now, and a few times more, as an FSM may need a moment.
func (e *executor) askFSMs(s *State) {
	at, longest := e.attempt, s.Config.checkInterval()
	at.askedFSMs = true
	e.runner.Go(func(ctx context.Context) {
		for wait := time.Millisecond; wait < longest && at.proving.Err() == nil && ctx.Err() == nil; wait *= 4 {
			raftops.TriggerHeartbeats(e.submitter.raft.VerifyLeader)
			signal.Sleep(ctx, wait)
		}
	})
}

// awaitedFSMs returns the servers that have stored the attempt's proof, and for whose FSMs it waits.
func (e *executor) awaitedFSMs(s *State, m move) (ids []raft.ServerID) {
	works, first := e.fsmWorks(s), e.attempt.fsmIndex
	notAwaited := func(srv *ServerState) bool { return srv.LastIndex < first || works(srv) }
	if first == 0 || m.backedByFSMs(s, notAwaited) {
		return nil
	}
	for _, srv := range m.change(s).Missing(notAwaited) {
		if m.action != ActionTransfer || srv == m.server {
			ids = append(ids, srv.ID)
		}
	}
	slices.Sort(ids)
	return ids
}

// whyUnproven names the servers that the attempt waits for, or returns nothing.
func (e *executor) whyUnproven(s *State, m move) string {
	if ids := e.awaitedFSMs(s, m); len(ids) > 0 {
		return fmt.Sprintf("the FSM of %s has not got to the entry that the leader wrote to test the step; "+
			"if that lasts, it is stuck or slow", quorum.List(ids))
	}
	return e.proof.evidence(s, m, e.attempt.since, e.attempt.index).whyUnconfirmed(s, m)
}

const commitTimeout = 50 * time.Millisecond // raft's default

func (e *executor) proofIsDue(s *State, m move) bool {
	switch p := e.proof; {
	case raftops.LacksBarriers(e.submitter.raft) && !e.proofIsRecommit:
		return true // a Monitor that turns out not to see a barrier would show it as pending for good
	case p.pending():
		return false
	case len(e.awaitedFSMs(s, m)) > 0:
		// Followers learn that an entry is committed with the next, or after CommitTimeout. So a second is written if that
		// is the quicker way, or no other has served. A third would only fill the queue of a stuck FSM.
		quick := p.committed.Sub(p.written) < commitTimeout && e.gauge.Committed(p.index)
		return p.index == e.attempt.fsmIndex && (quick || p.tooOldFor(s, m))
	default:
		return p.tooOldFor(s, m)
	}
}

func (e *executor) writeProof(o *observation, step Step) {
	at, w, index := e.attempt, o.workFor(step.ID), e.submitter.raft.LastIndex()+1
	*e.proof, e.proofIsRecommit = newProof(index), raftops.LacksBarriers(e.submitter.raft)
	at.fsmIndex, at.askedFSMs = cmp.Or(at.fsmIndex, index), false
	e.proof.fsmIndex, e.proof.written = at.fsmIndex, o.state.Time
	e.log.Debug("proof", "index", index)

	write := func(ctx context.Context) error { return raftops.Barrier(ctx, e.submitter.raft.Barrier) }
	if configIndex := at.index; e.proofIsRecommit {
		at.index = 0
		write = func(ctx context.Context) error {
			ctx, cancel := call.WithTimeout(ctx)
			defer cancel()
			next, err := raftops.Recommit(ctx, e.submitter.raft, configIndex)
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
func (e *executor) giveUp(h Hold, w *serverWork, now time.Time) {
	e.enter(attemptIdle, now)
	switch {
	case h.Reason == "": // it is the Delegate that is late, and the next attempt waits for that
	case e.attempt.request != nil:
		e.attempt.request.answer(h)
	default:
		w.retry.fail(h, now)
	}
}

// withProofHolds returns a decision's Holds, and those of an attempt that has waited for its evidence
// for longer than a round trip takes.
func (e *executor) withProofHolds(s *State, d decision) []Hold {
	at := e.attempt
	if at.phase != attemptProving || s.Time.Sub(at.since) < s.Config.checkInterval() || !at.stillWanted(s, d) {
		return d.holds
	}
	m := at.move(s)
	h := m.hold(RuleLiveQuorum, e.whyUnproven(s, m))
	if h.Reason == "" {
		return d.holds
	}
	holds := append(slices.Clone(d.holds), h)
	if m.successor != nil {
		holds = append(holds, onSuccessor(h, m))
	}
	if at.request != nil {
		at.request.held.Store(&h)
	}
	return sortedHolds(holds)
}
