package autopilot

import (
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
)

// serverWork is what one leader keeps on one server beside its ServerState. The executor records
// here what it has begun, and the next observation shows the planner what it needs of that. Only
// the loop uses it.
type serverWork struct {
	flapRecord
	demoted bool
	join    call.Callback // the join hook
	removal removal
	retry   retry

	// The observer's own.
	listed         bool
	wasHealthy     bool      // at the last pass
	silentFrom     time.Time // silence counts from here at the earliest
	checkedVersion string    // the one that ServerState.Warning is about
}

// A retry is a step that raft failed, or whose proof did not come.
type retry struct {
	call.Backoff
	hold Hold
}

func (r *retry) fail(h Hold, now time.Time) {
	r.Fail(h, now, call.Usual)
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
	w.retry, w.demoted, w.checkedVersion = retry{}, false, ""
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

// A callbackKind is how Holds speak of a callback.
type callbackKind struct {
	name string
	rule Rule
}

var (
	joinCall   = callbackKind{"the join hook", RuleHook}
	leaveCall  = callbackKind{"the leave hook", RuleHook}
	unlistCall = callbackKind{"RemoveFailedServer", RuleDelegate}
)

// removalOrderWait is how long a callback keeps later removals waiting, so that they keep their
// order. After that it holds its own server alone.
const removalOrderWait = 250 * time.Millisecond

// hold returns the Hold on a step that needs c, while that fails or is slow.
func (k callbackKind) hold(c *call.Callback, action Action, id raft.ServerID, now time.Time) (Hold, bool) {
	h := Hold{Action: action, ID: id, Rule: k.rule}
	switch {
	case c.Failures > 0 && c.Busy():
		h.Reason = k.name + " did not succeed: " + c.Cause
	case c.Waiting(now):
		h.Reason, h.Until = k.name+" did not succeed: "+c.Cause, c.Until
	case c.Busy() && (action != ActionRemove || now.Sub(c.Started()) >= removalOrderWait):
		h.Reason = k.name + " has not returned yet"
	default:
		return Hold{}, false
	}
	return h, true
}
