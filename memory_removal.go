package autopilot

import "github.com/autopilot/autopilot/internal/call"

// A removal is the application's part in taking one server out of raft. The step is planned and
// proved afresh in each phase, so the guard may hold it in any of them.
type removal struct {
	phase   removalPhase
	hadVote bool          // when the removal began to demote it
	unlist  call.Callback // Delegate.RemoveFailedServer
	leave   call.Callback // the leave hook
}

// A removalPhase is how far a removal has come. It skips those that it does not need: a stale server
// is not listed, a non-voter has no vote, and without a leave hook raft removes it after unlisting.
//
//	none ─▶ unlisting ─▶ demoting ─▶ leave-hook ─▶ ready ─▶ (raft removes it)
//
// A server that is wanted again goes back to none, by way of cancelling if its leave hook is running.
type removalPhase uint8

const (
	removalNone       removalPhase = iota
	removalUnlisting               // the Delegate has been asked to stop listing it
	removalDemoting                // it loses its vote ahead of the leave hook
	removalLeaveHook               // the leave hook runs, or has failed
	removalReady                   // the leave hook has succeeded
	removalCancelling              // it is wanted again, and the leave hook has been told to stop
)

func (p removalPhase) String() string {
	return [...]string{"none", "unlisting", "demoting", "leave-hook", "ready", "cancelling"}[p]
}

type removalEvent uint8

const (
	unlistCalled   removalEvent = iota
	unlistOutdated              // it is neither failed nor to be removed by hand any more
	demotionBegun
	leaveHookCalled
	leaveHookSucceeded
	wantedAgain
	serverGone
)

// handle is the one place where a removal changes its phase.
func (r *removal) handle(event removalEvent) {
	switch event {
	case unlistCalled: // in a later phase too, if it was stale and is listed again as failed
		if r.phase == removalNone {
			r.phase = removalUnlisting
		}
	case unlistOutdated:
		r.unlist.Drop()
		if r.phase == removalUnlisting {
			r.phase = removalNone
		}
	case demotionBegun:
		r.leave.Drop() // whatever it did, it did before this vote
		r.phase, r.hadVote = removalDemoting, true
	case leaveHookCalled:
		r.phase = removalLeaveHook
	case leaveHookSucceeded:
		r.phase = removalReady
	case wantedAgain:
		r.leave.Drop()
		r.hadVote = false
		switch {
		case r.leave.Busy():
			r.phase = removalCancelling
		case r.unlist.Busy():
			r.phase = removalUnlisting
		default:
			r.phase = removalNone
		}
	case serverGone:
		r.unlist.Drop()
		r.leave.Drop()
		r.phase, r.hadVote = removalNone, false
	}
}

// leaving reports whether the server may have lost its vote or its data to the removal.
func (r *removal) leaving() bool { return r.phase > removalUnlisting }

func (r *removal) idle() bool {
	return r.phase == removalNone && r.unlist.Phase() == call.Idle && r.leave.Phase() == call.Idle
}

// causedUnlisting reports whether srv is off the list only because the removal asked for that. It
// then keeps its class in the order of pruning, and does not wait out StaleGrace as well.
func (r *removal) causedUnlisting(srv *ServerState) bool {
	return r.unlist.Phase() != call.Idle && (srv.Status == StatusLeft || srv.Status != StatusAlive && !srv.Answering)
}
