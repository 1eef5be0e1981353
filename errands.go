package autopilot

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

const (
	firstRetry = time.Second
	lastRetry  = time.Minute

	// patience is how long a call to the application keeps later removals waiting, so that they keep
	// their order. After that it holds its own server alone.
	patience = 250 * time.Millisecond
)

// A backoff spaces out the attempts at something that fails.
type backoff struct {
	failures int
	cause    string
	until    time.Time
}

func (b *backoff) fail(err error, now time.Time, first, limit time.Duration) {
	b.cause, b.until = err.Error(), now.Add(doubled(first, b.failures, limit))
	b.failures++
}

func (b *backoff) hold(action Action, id raft.ServerID, rule Rule, what string) Hold {
	return Hold{Action: action, ID: id, Rule: rule, Reason: what + ": " + b.cause, Until: b.until}
}

// errands is the work under way for one server.
type errands struct {
	release     errand // Delegate.RemoveFailedServer
	join, leave errand // the hooks
	retry       retry
}

// An errand is a call to the application that a step has to wait for.
type errand struct {
	backoff
	name          string
	rule          Rule      // of the Hold while it fails or is slow
	started       time.Time // zero if it was never tried
	running, done bool
	cancel        context.CancelFunc
}

// A retry is a step that raft failed.
type retry struct {
	backoff
	action Action
}

// busy reports whether the step must wait for a call that is running.
func (e *errands) busy(action Action) bool {
	switch action {
	case ActionAdd:
		return e.join.running || e.leave.running
	case ActionRemove:
		return e.join.running || e.leave.running || e.release.running
	default:
		return false
	}
}

// released reports whether srv is off the list only because the autopilot asked for that. It then
// keeps its class, and does not wait out StaleGrace as well.
func (e *errands) released(srv *ServerState) bool {
	return !e.release.started.IsZero() && (srv.Status == StatusLeft || srv.Status != StatusAlive && !srv.Answering)
}

// forget ends the errands of a server that is no longer a member, or no longer there.
func (e *errands) forget() {
	e.release.drop()
	e.join.drop()
	e.leave.drop()
	e.retry = retry{}
}

// drop forgets an errand. One that is running is told to stop, and counts until it has.
func (e *errand) drop() {
	if e.running {
		e.cancel()
	} else {
		*e = errand{}
	}
}

// withErrands returns what to submit for a step once the application has done its part. Until then
// it returns nothing, and starts that part.
func (l *leadership) withErrands(s *State, at *attempt, steps []Step) []Step {
	srv, t := s.find(at.id), l.view.track(at.id)
	switch {
	case at.action == ActionAdd && srv.unjoined:
		l.startJoinHook(s, srv, t)
	case at.action != ActionRemove:
		return steps
	case t.listed && !t.release.done:
		record := srv.clone()
		l.start(&t.release, "RemoveFailedServer", RuleDelegate, at.request, func(ctx context.Context) error {
			_, err := within(ctx, l.calls.Go, func(ctx context.Context) (bool, error) {
				return true, l.delegate.RemoveFailedServer(ctx, record)
			})
			return err
		})
	case t.listed && srv.welcome() && !l.joinsOnRequest:
		l.settle(&t.release, at.request, errStillListed)
	case t.listed && srv.welcome() && at.request == nil:
		l.settle(&t.release, nil, errStillWanted)
	case l.leaveHook == nil || t.leave.done && !srv.voter():
		return steps
	case srv.voter():
		t.leave, srv.leaving, srv.hadVote = errand{}, true, true
		return []Step{{Action: ActionDemote, ID: srv.ID, Reason: "it is to be removed after its leave hook, as " + steps[0].Reason}}
	default:
		l.startLeaveHook(s, srv, t, at.request)
	}
	l.setAttempt(nil)
	signal.Poke(l.contacts.wake)
	return nil
}

var (
	errStillListed = errors.New("the Delegate still lists it, so it would be added again")
	errStillWanted = errors.New("the Delegate still lists it as unknown; list it as failed, or remove it by hand")
)

// start runs an errand off the loop. The step is planned afresh when it is over.
func (l *leadership) start(e *errand, name string, rule Rule, req *request, call func(context.Context) error) {
	ctx, cancel := context.WithCancel(l.ctx)
	e.name, e.rule, e.started, e.running, e.cancel = name, rule, time.Now(), true, cancel
	l.calls.Go(func() {
		defer cancel()
		err := ctx.Err()
		if err == nil {
			err = call(ctx)
		}
		dropped := ctx.Err() != nil
		l.post(func() {
			if e.running = false; dropped {
				*e = errand{}
				return
			}
			l.settle(e, req, err)
		})
	})
}

// settle records how an errand went. A success keeps the count of failures, as it may yet turn out
// to have had no effect.
func (l *leadership) settle(e *errand, req *request, err error) {
	if e.done = err == nil; e.done {
		return
	}
	e.fail(err, time.Now(), firstRetry, lastRetry)
	if req != nil {
		h, _ := e.block(req.id, req.action, time.Now())
		req.answer(h)
	}
}

// reviewErrands drops what has been overtaken by events, and tells the planner which steps wait.
func (l *leadership) reviewErrands(s *State) {
	for i, t := range l.view.tracks {
		srv := &s.Servers[i]
		if !srv.leaving && t.release.started.IsZero() && t.join.started.IsZero() && t.leave.started.IsZero() && t.retry.failures == 0 {
			srv.block = nil
			continue
		}
		requested := l.requested(ActionRemove, srv.ID)
		if !srv.Failed && !requested && !t.release.running {
			t.release = errand{}
		}
		if srv.welcome() && !srv.Failed && !requested { // it is back
			t.leave.drop()
			srv.leaving, srv.hadVote = t.leave.running, false
		}
		if t.join.running && !l.worthJoining(s, srv) {
			t.join.drop() // it would keep the removal waiting
		}
		if h, held := t.block(srv, s.Time); !held {
			srv.block = nil
		} else if srv.block == nil || *srv.block != h {
			srv.block = &h
		}
	}
}

// block returns the Hold for whatever keeps the next step for srv waiting.
func (t *track) block(srv *ServerState, now time.Time) (Hold, bool) {
	arrival := ActionPromote
	if !srv.member() {
		arrival = ActionAdd
	}
	due := arrival
	if srv.member() && (!srv.welcome() || srv.Failed || !t.release.started.IsZero()) {
		due = ActionRemove
	}
	if t.listed || t.release.running {
		if h, held := t.release.block(srv.ID, ActionRemove, now); held {
			return h, true
		}
	}
	if h, held := t.leave.block(srv.ID, due, now); held {
		return h, true
	}
	if !t.join.running {
		due = arrival // a join hook that has failed is no reason to keep a server
	}
	if h, held := t.join.block(srv.ID, due, now); held {
		return h, true
	}
	if now.Before(t.retry.until) {
		return t.retry.hold(t.retry.action, srv.ID, RuleRetry, "raft failed the last attempt"), true
	}
	return Hold{}, false
}

func (e *errand) block(id raft.ServerID, action Action, now time.Time) (Hold, bool) {
	switch {
	case e.failures > 0 && (e.running || now.Before(e.until)):
		h := e.hold(action, id, e.rule, e.name+" did not succeed")
		if e.running {
			h.Until = time.Time{}
		}
		return h, true
	case e.running && (action != ActionRemove || now.Sub(e.started) >= patience):
		return Hold{Action: action, ID: id, Rule: e.rule, Reason: e.name + " has not returned yet"}, true
	}
	return Hold{}, false
}
