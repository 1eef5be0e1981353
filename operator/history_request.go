package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// NameCaller tells the history who makes a request. Call it from an Authorizer. Whoever may read can
// see the name, so it must be no secret.
func NameCaller(r *http.Request, name string) {
	if c := changeIn(r.Context()); c != nil {
		c.caller = name
	}
}

// A change is a request for one, with what the history is to say of it.
type change struct {
	route, verb string
	id          raft.ServerID
	caller      string
	reason      string      // if nobody asked
	token       string      // only to keep it out of the history
	edited      atomic.Bool // it has changed the Config, and that event speaks for it

	// Where it stands: ahead of the steps that it causes.
	arrived     time.Time
	term, order uint64
}

type changeKey struct{}

func changeIn(ctx context.Context) *change {
	c, _ := ctx.Value(changeKey{}).(*change)
	return c
}

// track returns the context in which to serve a request for a change, and what to call if it is served.
func (h history) track(r *http.Request, route string) (context.Context, func(outcome error)) {
	h.recorder.catchUp() // the last request's step comes before this one
	c := &change{
		route: route, verb: path.Base(route), id: raft.ServerID(r.URL.Query().Get("id")), token: tokenOf(r),
		arrived: time.Now(), term: h.pilot.Standing().Term, order: h.log.nextOrder(),
	}
	return context.WithValue(r.Context(), changeKey{}, c), func(outcome error) { h.recordRequest(c, outcome) }
}

// because returns the context for an edit of the Config that the Handler makes unasked.
func because(ctx context.Context, reason string) context.Context {
	return context.WithValue(ctx, changeKey{}, &change{reason: reason})
}

// A requestStore is the Store for a request whose edit is made under another context, such as the loop's.
type requestStore struct {
	autopilot.ConfigStore
	request context.Context
}

func (s requestStore) CompareAndSet(ctx context.Context, c autopilot.Config, index uint64) (bool, error) {
	return s.ConfigStore.CompareAndSet(context.WithValue(ctx, changeKey{}, changeIn(s.request)), c, index)
}

// removeByHand is for the routes that name the server in their own way.
func (h *Handler) removeByHand(x exchange, id raft.ServerID) error {
	c := changeIn(x.Context())
	c.verb, c.id = string(autopilot.ActionRemove), id
	return h.pilot.Remove(x.Context(), id)
}

// event returns an Event that says who asked, and how.
func (c *change) event(kind EventKind) Event {
	e := Event{Kind: kind, Request: c.route, Caller: c.caller}
	if c.token != "" {
		e.Caller = strings.ReplaceAll(e.Caller, c.token, "(token)")
	}
	e.Reason = cmp.Or(c.reason, "asked with "+c.route)
	if e.Caller != "" {
		e.Reason = fmt.Sprintf("asked by %s with %s", e.Caller, c.route)
	}
	if c.id != "" {
		e.Servers = []raft.ServerID{c.id}
	}
	return e
}

// recordRequest records an authorized request that this server has done, refused for the cluster's sake,
// or failed to confirm. One that is malformed or is for the leader to answer has changed nothing.
func (h history) recordRequest(c *change, err error) {
	if c.edited.Load() && err == nil {
		return
	}
	e := c.event(EventRequest)
	e.Time, e.Term, e.Summary = c.arrived, c.term, strings.TrimSpace(fmt.Sprintf("request: %s %s", c.verb, c.id))
	switch status := statusOf(err); {
	case err == nil:
	case status == http.StatusConflict && !errors.Is(err, ErrConfigChanged):
		var hold autopilot.Hold
		errors.As(err, &hold)
		e.Rule, e.Summary, e.Reason = hold.Rule, e.Summary+" (refused)", e.Reason+": "+cmp.Or(hold.Reason, err.Error())
		if h.repeats(e) {
			return
		}
	case status == http.StatusInternalServerError, status == http.StatusGatewayTimeout:
		e.Summary, e.Reason = e.Summary+" (not confirmed)", e.Reason+": "+err.Error()
	default:
		return
	}
	h.log.writeRecords(&record{Event: e, Order: c.order})
}

// repeats reports whether a refusal is the same as the last, as for a script that asks until it may.
func (h history) repeats(e Event) bool {
	last := h.log.last(func(r *record) bool { return r.Request == e.Request && slices.Equal(r.Servers, e.Servers) })
	return last != nil && last.Summary == e.Summary && last.Rule == e.Rule && last.Caller == e.Caller && e.Time.Sub(last.Time).Abs() < flapWindow
}
