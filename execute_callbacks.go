package autopilot

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
)

// callbacks is the executor's side toward the application: the calls that steps wait for. Only the
// loop uses it.
type callbacks struct {
	delegate            Delegate
	joinHook, leaveHook Hook
	joinsOnRequest      bool
	listFollowsRaft     bool
	requests            *requestQueue
	runner              *call.Runner
	log                 hclog.Logger
}

// prepare returns what to submit for a decision's steps once the application has done its part.
// Until then it returns nothing, and starts that part.
func (c *callbacks) prepare(o *observation, steps []Step, req *request) []Step {
	switch step, srv := steps[0], o.state.find(steps[0].ID); {
	case step.Action == ActionAdd && srv.AwaitsJoinHook:
		c.callJoinHook(o, srv)
		return nil
	case step.Action == ActionRemove:
		return c.prepareRemoval(o, step, req)
	default:
		return steps
	}
}

var (
	errStillListed = errors.New("the Delegate still lists it, so it would be added again")
	errStillWanted = errors.New("the Delegate still lists it as unknown; list it as failed, or remove it by hand")
)

// prepareRemoval takes a removal into its next phase.
func (c *callbacks) prepareRemoval(o *observation, step Step, req *request) []Step {
	srv, w := o.state.find(step.ID), o.workFor(step.ID)
	r := &w.removal
	defer func() { c.log.Debug("removal", "id", step.ID, "phase", r.phase) }()
	// A retired server may stay listed, as it is never added. A list that follows raft drops it by itself.
	listed := w.listed && (!srv.Retired || !srv.wanted()) && !c.listFollowsRaft
	switch {
	case listed && r.unlist.Phase() != call.Succeeded:
		c.callUnlist(srv, r, req)
	case listed && srv.wanted() && !c.joinsOnRequest:
		r.unlist.Reject(errStillListed)
		refuseIfFailed(req, unlistCall, &r.unlist)
	case listed && srv.wanted() && req == nil:
		r.unlist.Reject(errStillWanted)
	case c.leaveHook == nil || r.phase == removalReady && !srv.voter():
		return []Step{step}
	case srv.voter():
		r.handle(demotionBegun)
		return []Step{{Action: ActionDemote, ID: srv.ID, Reason: "it is to be removed after its leave hook, as " + step.Reason}}
	default:
		c.callLeaveHook(o, srv, req)
	}
	return nil
}

func (c *callbacks) callUnlist(srv *ServerState, r *removal, req *request) {
	record := srv.clone()
	r.handle(unlistCalled)
	r.unlist.Start(c.runner, func(ctx context.Context) error {
		return c.runner.Bounded(ctx, func(ctx context.Context) error { return c.delegate.RemoveFailedServer(ctx, record) })
	}, func() { refuseIfFailed(req, unlistCall, &r.unlist) })
}

func (c *callbacks) callLeaveHook(o *observation, srv *ServerState, req *request) {
	w, record := o.workFor(srv.ID), srv.clone()
	staying := peersForHook(o, srv.ID, func(other *ServerState) bool { return other.member() && !other.Stale && !other.Failed })
	w.join.Drop() // it needs the join hook again before it votes
	r := &w.removal
	r.handle(leaveHookCalled)
	r.leave.Start(c.runner, func(ctx context.Context) error { return c.leaveHook(ctx, record, staying) }, func() {
		if r.leave.Phase() == call.Succeeded {
			r.handle(leaveHookSucceeded)
		}
		refuseIfFailed(req, leaveCall, &r.leave)
	})
}

func (c *callbacks) callJoinHook(o *observation, srv *ServerState) {
	record := srv.clone()
	sources := peersForHook(o, srv.ID, func(other *ServerState) bool { return other.Healthy && !other.AwaitsJoinHook })
	o.workFor(srv.ID).join.Start(c.runner, func(ctx context.Context) error { return c.joinHook(ctx, record, sources) }, func() {})
}

// startJoinHooks calls the join hook for the non-voters that this leader did not add itself, or that
// have been listed again after their leave hook.
func (c *callbacks) startJoinHooks(o *observation) {
	s := &o.state
	if c.joinHook == nil || s.Config.Paused || s.Problem != "" {
		return
	}
	for i, w := range o.work {
		srv := &s.Servers[i]
		if srv.AwaitsJoinHook && srv.member() && !srv.ListConflict && !w.removal.leaving() &&
			!w.join.Busy() && !w.join.Waiting(s.Time) && worthJoining(s, srv, c.requests) {
			c.callJoinHook(o, srv)
		}
	}
}

// refuseIfFailed answers the request, if there is one, that a callback has failed for.
func refuseIfFailed(req *request, kind callbackKind, c *call.Callback) {
	if req != nil && c.Phase() == call.Failed {
		h, _ := kind.hold(c, req.action, req.id, time.Now())
		req.answer(h)
	}
}

// peersForHook returns the records of the other servers that are fit for a hook to rely on. If the
// list has disowned them all, the responsive voters will do.
func peersForHook(o *observation, id raft.ServerID, fit func(*ServerState) bool) []Server {
	var best, voters []Server
	for i, w := range o.work {
		switch other := &o.state.Servers[i]; {
		case other.ID == id || w.removal.leaving():
		case fit(other):
			best = append(best, other.clone())
		case other.voter() && other.Responsive:
			voters = append(voters, other.clone())
		}
	}
	if len(best) == 0 {
		return voters
	}
	return best
}
