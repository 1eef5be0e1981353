package autopilot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// Add makes a listed server a non-voter now, or gives a member the address that it is listed at,
// also while the autopilot is paused. A superseded member that has the address is removed first, as
// by Remove. It returns nil once raft has the server at that address, and a Hold if it refuses.
// Only WithJoinsOnRequest makes it necessary.
func (a *Autopilot) Add(ctx context.Context, id raft.ServerID) error {
	return a.byHand(ctx, manualStep{action: ActionAdd, id: id})
}

// Remove takes a member out of raft's configuration now, also while the autopilot is paused. It
// skips the rules that only make pruning wait, from RuleCleanupOff to RuleListDoubt; a refusal by
// any other is returned as a Hold. A listed server is passed to Delegate.RemoveFailedServer first,
// and is kept if it stays listed as alive or unknown, since it would be added again, unless joins
// are on request.
func (a *Autopilot) Remove(ctx context.Context, id raft.ServerID) error {
	return a.byHand(ctx, manualStep{action: ActionRemove, id: id})
}

// Transfer hands leadership to a voter that is fit to lead, or to the best placed one if id is empty,
// also while the autopilot is paused. It returns nil once that server leads, and a Hold if it refuses.
func (a *Autopilot) Transfer(ctx context.Context, id raft.ServerID) error {
	return a.byHand(ctx, manualStep{action: ActionTransfer, id: id})
}

// HandOver has this server give up leadership, as it should before it shuts down. It returns nil
// once it does not lead, and so at once on a follower. While the guard holds the transfer it keeps
// trying until ctx ends, unless there is no other voter. Call it before you stop Run.
//
// Unlike Transfer, it settles for a voter with a backlog if there is no other, and does not wait out
// the back-off of an earlier transfer that failed.
func (a *Autopilot) HandOver(ctx context.Context) error {
	var (
		err, cause error     // the last refusal says more than a deadline does
		next       time.Time // a transfer of its own that fails is not followed by another at once
	)
	for {
		if before := a.memory.transferBackoff(); !time.Now().Before(next) {
			err = a.byHand(ctx, manualStep{action: ActionTransfer, handingOver: true})
			if a.memory.transferBackoff() != before {
				next = time.Now().Add(transferPace.First)
			}
		}
		if a.raft.State() != raft.Leader {
			return nil
		}
		if ctx.Err() == nil {
			cause = err
		}
		if s, stateErr := a.State(); errors.Is(err, ErrNotRunning) || stateErr == nil && countVotes(&s).voters == 1 {
			return err
		}
		if !signal.Sleep(ctx, 50*time.Millisecond) {
			if cause == nil {
				return err
			}
			return fmt.Errorf("%w: %w", ctx.Err(), cause)
		}
	}
}

// byHand gives a request to the loop, and waits for its answer.
func (a *Autopilot) byHand(ctx context.Context, w manualStep) error {
	r := newRequest(ctx, w)
	for ctx.Err() == nil {
		changed := a.changed.Next()
		l, err := a.leadership()
		var requests chan *request
		if err == nil {
			requests = l.incoming
		} else if !errors.Is(err, ErrNotReady) {
			return err
		}
		select {
		case requests <- r:
			select {
			case err := <-r.result:
				return err
			case <-ctx.Done():
			}
		case <-changed:
		case <-ctx.Done():
		}
	}
	if h := r.held.Load(); h != nil {
		return fmt.Errorf("%w: %w", ctx.Err(), *h)
	}
	return fmt.Errorf("%s %q: %w", w.action, w.id, ctx.Err())
}

// A manualStep is a step that is asked for by hand.
type manualStep struct {
	action      Action
	id          raft.ServerID
	handingOver bool // a transfer by a leader that is about to stop

	// For a Reservation. storeReservation stores it, if the others are still those that it was judged beside.
	holder           string
	storeReservation func(ctx context.Context, judged []Reservation) error
}

// A request is a manualStep whose caller waits for the answer.
type request struct {
	ctx context.Context
	manualStep

	arrived  time.Time
	reading  uint64               // it is judged on a reading of the Delegate that began after that
	held     atomic.Pointer[Hold] // what it last waited for, for a caller that gives up
	answered atomic.Bool
	result   chan error
}

func newRequest(ctx context.Context, w manualStep) *request {
	return &request{ctx: ctx, manualStep: w, result: make(chan error, 1)}
}

func (r *request) open() bool { return !r.answered.Load() && r.ctx.Err() == nil }

// answer may be called from any goroutine. The first answer counts.
func (r *request) answer(err error) {
	if !r.answered.Swap(true) {
		r.result <- err
	}
}

// completedBy reports whether a step completes the request. A removal may begin with a demotion, and
// an addition with the removal of the server that had the address.
func (r *request) completedBy(step Action) bool {
	return step == r.action || step == ActionReaddress
}

// A requestQueue has the requests that one leader has taken, oldest first. Only the loop uses it.
type requestQueue struct{ requests []*request }

func (q *requestQueue) add(r *request) { q.requests = append(q.requests, r) }

// open returns the requests that still want an answer, and forgets the others.
func (q *requestQueue) open() []*request {
	q.requests = slices.DeleteFunc(q.requests, func(r *request) bool { return !r.open() })
	return q.requests
}

// has reports whether a request is under way.
func (q *requestQueue) has(action Action, id raft.ServerID) bool {
	return slices.ContainsFunc(q.requests, func(r *request) bool { return r.action == action && r.id == id && r.open() })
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
		locating := action == ActionAdd && w != nil && w.search.openSince(r.arrived) && s.Time.Sub(r.arrived) < 2*s.Config.LastContactThreshold
		if o.reading < r.reading && !waitedEnough || locating || removes && unlisting || w != nil && w.busy(action) {
			unlisting = unlisting || removes && w != nil && w.removal.unlist.Busy()
			continue
		}
		d, err := planByHand(s, proposal, r.manualStep)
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

// planByHand puts a requested step before the guard. With no step and no error, there is nothing to do.
func planByHand(s *State, proposal Proposal, w manualStep) (decision, error) {
	p, action, id := newPlanner(s, proposal), w.action, w.id
	m := move{action: action, server: s.find(id), byHand: true, handingOver: w.handingOver}
	switch {
	case action == ActionAdd:
		return p.addByHand(id)
	case action == ActionTransfer && id == "":
		// For a leader that is about to stop, any backlog is better than an election.
		may := func(srv *ServerState) bool {
			return p.stays(srv) && (p.noWorseThanLeader(srv) || w.handingOver && srv.Responsive && srv.wanted())
		}
		m.server = p.nextLeader(may)
		if m.server == nil {
			return decision{}, Hold{Action: action, ID: s.Leader, Rule: RuleLeader, Reason: "no healthy voter that stays can take over"}
		}
	case m.server == nil || !m.server.member():
		return decision{}, fmt.Errorf("%s %q: %w", action, id, ErrUnknownServer)
	case action == ActionTransfer && id == s.Leader:
		return decision{}, nil
	case action == ActionTransfer:
		if h, unfit := p.unfitToLead(id, p.noWorseThanLeader); unfit {
			return decision{}, m.hold(RuleLeader, h.Reason)
		}
	case s.Problem != "":
		return decision{}, m.hold(RuleDelegate, s.Problem)
	case action == ActionReserve:
		return p.reserve(m, w.holder)
	}
	if w.handingOver {
		return p.takeOrRefuse(m, "the leader is about to stop or to leave, and hands over first")
	}
	return p.takeOrRefuse(m, askedByHand)
}

// noWorseThanLeader reports whether srv is fit to lead, or would be if the whole cluster were not busy.
func (p *planner) noWorseThanLeader(srv *ServerState) bool {
	return srv.fitToLead() || srv.Healthy && srv.BackloggedSince.IsZero() && p.state.find(p.state.Leader).Backlogged
}

const askedByHand = "it was asked for by hand"

// addByHand plans the next step toward having a server in raft's configuration at its listed address.
func (p *planner) addByHand(id raft.ServerID) (decision, error) {
	s := p.state
	srv, old := s.find(id), s.predecessor(id)
	switch {
	case s.Problem != "":
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleDelegate, Reason: s.Problem}
	case srv != nil && srv.Retired && !srv.member():
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleRetired, Reason: "it is retired; undo that first"}
	case srv == nil || !srv.wanted():
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleDelegate, Reason: "it is not listed as alive or unknown; list it first"}
	case srv.ListConflict:
		return decision{}, Hold{Action: ActionAdd, ID: id, Rule: RuleListConflict, Reason: listedTwice(srv)}
	case srv.Address == srv.RaftAddress:
		return decision{}, nil
	case old != nil && !s.watchedTooBriefly(old): // nobody has asked for this removal, so silence must be proven
		return p.takeOrRefuse(move{action: ActionRemove, server: old, byHand: true}, whySuperseded(old))
	case srv.member():
		return p.takeOrRefuse(move{action: ActionReaddress, server: srv, address: srv.Address, byHand: true}, askedByHand)
	default:
		return p.takeOrRefuse(move{action: ActionAdd, server: srv, address: srv.Address, byHand: true}, askedByHand)
	}
}

// predecessor returns the superseded member that has the address which a server claims, or nil.
func (s *State) predecessor(id raft.ServerID) *ServerState {
	claimant := s.find(id)
	if claimant == nil || !claimant.claimsAddress() {
		return nil
	}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.Superseded && srv.RaftAddress == claimant.Address {
			return srv
		}
	}
	return nil
}

// takeOrRefuse makes m the step, or returns the Hold on it.
func (p *planner) takeOrRefuse(m move, reason string) (decision, error) {
	if h, held := p.firstHold(m); held {
		return decision{}, h
	}
	p.take(m, reason)
	return p.decision, nil
}
