package autopilot

import (
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
)

// progress is what one leader keeps on one server beside its ServerState. The executor records
// here what it has begun, and the next observation shows the planner what it needs of that. Only
// the loop uses it.
type progress struct {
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

// A retry is a step that raft failed.
type retry struct {
	call.Backoff
	action Action
}

// idle reports whether nothing is under way for the server, and nothing has failed.
func (p *progress) idle() bool {
	return p.removal.idle() && p.join.Phase() == call.Idle && p.retry.Failures == 0
}

// busy reports whether a step must wait for a callback to return.
func (p *progress) busy(action Action) bool {
	switch action {
	case ActionAdd:
		return p.join.Busy() || p.removal.leave.Busy()
	case ActionRemove:
		return p.join.Busy() || p.removal.leave.Busy() || p.removal.unlist.Busy()
	default:
		return false
	}
}

// reset is for a server that is no longer a member, or no longer there. Its callbacks are told to
// stop, and keep it busy until they have.
func (p *progress) reset() {
	p.join.Drop()
	p.removal.handle(serverGone)
	p.retry, p.demoted, p.checkedVersion = retry{}, false, ""
}

// blocked returns the Hold for whatever would keep the next step for srv waiting.
func (p *progress) blocked(srv *ServerState, now time.Time) (Hold, bool) {
	arrival := ActionPromote
	if !srv.member() {
		arrival = ActionAdd
	}
	due := arrival
	if srv.member() && (!srv.wanted() || srv.Failed || p.removal.unlist.Phase() != call.Idle) {
		due = ActionRemove
	}
	if p.listed || p.removal.unlist.Busy() {
		if h, held := unlistCall.hold(&p.removal.unlist, ActionRemove, srv.ID, now); held {
			return h, true
		}
	}
	if h, held := leaveCall.hold(&p.removal.leave, due, srv.ID, now); held {
		return h, true
	}
	if !p.join.Busy() {
		due = arrival // a join hook that has failed is no reason to keep a server
	}
	if h, held := joinCall.hold(&p.join, due, srv.ID, now); held {
		return h, true
	}
	if r := p.retry; r.Waiting(now) {
		return Hold{Action: r.action, ID: srv.ID, Rule: RuleRetry, Reason: "raft failed the last attempt: " + r.Cause, Until: r.Until}, true
	}
	return Hold{}, false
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
