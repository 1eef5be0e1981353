package autopilot

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
)

// application is the executor's side toward the callbacks that steps wait for. Only the loop uses it.
type application struct {
	delegate            Delegate
	joinHook, leaveHook Hook
	joinsOnRequest      bool
	runner              *call.Runner
	log                 hclog.Logger
}

// prepare returns what to submit for a decision's steps once the application has done its part.
// Until then it returns nothing, and starts that part.
func (a *application) prepare(o *observation, steps []Step, req *request) []Step {
	switch step, srv := steps[0], o.state.find(steps[0].ID); {
	case step.Action == ActionAdd && srv.AwaitsJoinHook:
		a.callJoinHook(o, srv)
		return nil
	case step.Action == ActionRemove:
		return a.prepareRemoval(o, step, req)
	default:
		return steps
	}
}

var (
	errStillListed = errors.New("the Delegate still lists it, so it would be added again")
	errStillWanted = errors.New("the Delegate still lists it as unknown; list it as failed, or remove it by hand")
)

// prepareRemoval takes a removal into its next phase.
func (a *application) prepareRemoval(o *observation, step Step, req *request) []Step {
	srv, p := o.state.find(step.ID), o.progressOf(step.ID)
	r := &p.removal
	defer func() { a.log.Debug("removal", "id", step.ID, "phase", r.phase) }()
	switch {
	case p.listed && r.unlist.Phase() != call.Succeeded:
		a.callUnlist(srv, r, req)
	case p.listed && srv.wanted() && !a.joinsOnRequest:
		r.unlist.Reject(errStillListed)
		refuseIfFailed(req, unlistCall, &r.unlist)
	case p.listed && srv.wanted() && req == nil:
		r.unlist.Reject(errStillWanted)
	case a.leaveHook == nil || r.phase == removalReady && !srv.voter():
		return []Step{step}
	case srv.voter():
		r.handle(demotionBegun)
		return []Step{{Action: ActionDemote, ID: srv.ID, Reason: "it is to be removed after its leave hook, as " + step.Reason}}
	default:
		a.callLeaveHook(o, srv, req)
	}
	return nil
}

func (a *application) callUnlist(srv *ServerState, r *removal, req *request) {
	record := srv.clone()
	r.handle(unlistCalled)
	r.unlist.Start(a.runner, func(ctx context.Context) error {
		_, err := call.Bounded(ctx, a.runner, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, a.delegate.RemoveFailedServer(ctx, record)
		})
		return err
	}, func() { refuseIfFailed(req, unlistCall, &r.unlist) })
}

func (a *application) callLeaveHook(o *observation, srv *ServerState, req *request) {
	p, record := o.progressOf(srv.ID), srv.clone()
	staying := peersForHook(o, srv.ID, func(other *ServerState) bool { return other.member() && !other.Stale && !other.Failed })
	p.join.Drop() // it needs the join hook again before it votes
	r := &p.removal
	r.handle(leaveHookCalled)
	r.leave.Start(a.runner, func(ctx context.Context) error { return a.leaveHook(ctx, record, staying) }, func() {
		if r.leave.Phase() == call.Succeeded {
			r.handle(leaveHookSucceeded)
		}
		refuseIfFailed(req, leaveCall, &r.leave)
	})
}

func (a *application) callJoinHook(o *observation, srv *ServerState) {
	record := srv.clone()
	sources := peersForHook(o, srv.ID, func(other *ServerState) bool { return other.Healthy && !other.AwaitsJoinHook })
	o.progressOf(srv.ID).join.Start(a.runner, func(ctx context.Context) error { return a.joinHook(ctx, record, sources) }, func() {})
}

// joinMembers calls the join hook for the non-voters that this leader did not add itself, or that
// have been listed again after their leave hook.
func (a *application) joinMembers(o *observation, requests *requestQueue) {
	s := &o.state
	if a.joinHook == nil || s.Config.Paused || s.Problem != "" {
		return
	}
	for i, p := range o.progress {
		srv := &s.Servers[i]
		if srv.AwaitsJoinHook && srv.member() && !srv.ListConflict && !p.removal.leaving() &&
			!p.join.Busy() && !p.join.Waiting(s.Time) && worthJoining(s, srv, requests) {
			a.callJoinHook(o, srv)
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
	for i, p := range o.progress {
		switch other := &o.state.Servers[i]; {
		case other.ID == id || p.removal.leaving():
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
