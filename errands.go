package autopilot

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/raft"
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

func (b backoff) hold(action Action, id raft.ServerID, rule Rule, what string) Hold {
	return Hold{Action: action, ID: id, Rule: rule, Reason: what + ": " + b.cause, Until: b.until}
}

// errands is the work under way for one server.
type errands struct {
	release errand // Delegate.RemoveFailedServer
	retry   retry
}

// An errand is a call to the application that a step has to wait for.
type errand struct {
	backoff
	started       time.Time // zero if it was never tried
	running, done bool
}

// A retry is a step that raft failed.
type retry struct {
	backoff
	action Action
}

func (e *errands) busy(action Action) bool { return action == ActionRemove && e.release.running }

// released reports whether srv is off the list only because the autopilot asked for that. It then
// keeps its class, and does not wait out StaleGrace as well.
func (e *errands) released(srv *ServerState) bool {
	return !e.release.started.IsZero() && (srv.Status == StatusLeft || srv.Status != StatusAlive && !srv.Answering)
}

// errandsDone reports whether the application has done its part for a step, and starts it if not.
func (l *leadership) errandsDone(s *State, at *attempt) bool {
	srv, t := s.find(at.id), l.view.track(at.id)
	switch {
	case at.action != ActionRemove || !t.listed:
		return true
	case !t.release.done:
		record := srv.clone()
		l.start(&t.release, at, func() error {
			_, err := within(l.ctx, l.calls.Go, func(ctx context.Context) (bool, error) {
				return true, l.delegate.RemoveFailedServer(ctx, record)
			})
			return err
		})
		return false
	case srv.welcome():
		l.settle(&t.release, at, errStillListed)
		poke(l.contacts.wake)
		return false
	}
	return true
}

var errStillListed = errors.New("the Delegate still lists it, so it would be added again")

// start runs an errand off the loop. The step is planned afresh when it is over.
func (l *leadership) start(e *errand, at *attempt, call func() error) {
	e.started, e.running = time.Now(), true
	l.setAttempt(nil)
	l.calls.Go(func() {
		err := call()
		l.post(func() { l.settle(e, at, err) })
	})
}

func (l *leadership) settle(e *errand, at *attempt, err error) {
	e.running, e.done = false, err == nil
	if l.attempt == at {
		l.setAttempt(nil)
	}
	switch {
	case err == nil:
	case at.request != nil:
		at.request.answer(Hold{Action: at.action, ID: at.id, Rule: RuleDelegate, Reason: fmt.Sprintf("%s: %v", releaseFailed, err)})
	default:
		e.fail(err, time.Now(), firstRetry, lastRetry)
	}
}

const releaseFailed = "RemoveFailedServer did not succeed"

// reviewErrands tells the planner which steps wait for an errand or a retry.
func (l *leadership) reviewErrands(s *State) {
	for i, t := range l.view.tracks {
		srv := &s.Servers[i]
		if t.release.started.IsZero() && t.retry.failures == 0 {
			srv.block = nil
			continue
		}
		requested := l.request != nil && l.request.id == srv.ID
		if !srv.Failed && !t.release.running && !requested {
			t.release = errand{} // it is back
		}
		if h, held := t.block(srv.ID, s.Time); !held {
			srv.block = nil
		} else if srv.block == nil || *srv.block != h {
			srv.block = &h
		}
	}
}

func (t *track) block(id raft.ServerID, now time.Time) (Hold, bool) {
	switch e := &t.release; {
	case e.running && e.failures == 0 && now.Sub(e.started) < patience:
	case e.running && e.failures == 0:
		return Hold{Action: ActionRemove, ID: id, Rule: RuleDelegate, Reason: "RemoveFailedServer has not returned yet"}, true
	case e.running:
		h := e.hold(ActionRemove, id, RuleDelegate, releaseFailed)
		h.Until = time.Time{}
		return h, true
	case t.listed && now.Before(e.until):
		return e.hold(ActionRemove, id, RuleDelegate, releaseFailed), true
	}
	if now.Before(t.retry.until) {
		return t.retry.hold(t.retry.action, id, RuleRetry, "raft failed the last attempt"), true
	}
	return Hold{}, false
}
