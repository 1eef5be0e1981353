package autopilot

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
)

// A request is a step asked for by hand.
type request struct {
	ctx context.Context
	wish

	arrived  time.Time
	reading  uint64               // it is judged on a reading of the Delegate that began after that
	held     atomic.Pointer[Hold] // what it last waited for, for a caller that gives up
	answered atomic.Bool
	result   chan error
}

func newRequest(ctx context.Context, w wish) *request {
	return &request{ctx: ctx, wish: w, result: make(chan error, 1)}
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
