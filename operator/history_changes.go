package operator

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// NameCaller tells the history who makes a request. Call it from an Authorizer. Whoever may read can
// see the name, so it must be no secret.
func NameCaller(r *http.Request, name string) {
	if c := requestIn(r.Context()); c != nil {
		c.caller = name
	}
}

// A changeRequest is a request for a change, with what the history is to say of it.
type changeRequest struct {
	route, verb string
	id          raft.ServerID
	caller      string
	claimed     string      // the name that the client gave
	reason      string      // if nobody asked
	token       string      // only to keep it out of the history
	edited      atomic.Bool // it has changed the Config, and that event speaks for it

	// Where it stands: ahead of the steps that it causes.
	arrived     time.Time
	term, order uint64
}

type requestKey struct{}

func requestIn(ctx context.Context) *changeRequest {
	c, _ := ctx.Value(requestKey{}).(*changeRequest)
	return c
}

// track returns the context in which to serve a request for a change, and what to call if it is served.
func (h history) track(r *http.Request, route string) (context.Context, func(outcome error)) {
	h.recorder.catchUp() // the last request's step comes before this one
	c := &changeRequest{
		route: route, verb: path.Base(route), id: raft.ServerID(r.URL.Query().Get("id")), token: tokenOf(r),
		arrived: time.Now(), term: h.pilot.Standing().Term, order: h.log.nextOrder(),
	}
	c.claimed, _ = url.PathUnescape(r.Header.Get(callerHeader)) // a name that cannot be read is none
	return context.WithValue(r.Context(), requestKey{}, c), func(outcome error) { h.recordRequest(c, outcome) }
}

// withReason returns the context for an edit of the Config that the Handler makes unasked.
func withReason(ctx context.Context, reason string) context.Context {
	return context.WithValue(ctx, requestKey{}, &changeRequest{reason: reason})
}

// A requestStore is the Store for a request whose edit is made under another context, such as the loop's.
type requestStore struct {
	autopilot.ConfigStore
	request context.Context
}

func (s requestStore) CompareAndSet(ctx context.Context, c autopilot.Config, index uint64) (bool, error) {
	return s.ConfigStore.CompareAndSet(context.WithValue(ctx, requestKey{}, requestIn(s.request)), c, index)
}

// removeByHand is for the routes that name the server in their own way.
func (h *Handler) removeByHand(x exchange, id raft.ServerID) error {
	c := requestIn(x.Context())
	c.verb, c.id = string(autopilot.ActionRemove), id
	return h.pilot.Remove(x.Context(), id)
}

// event returns an Event that says who asked, and how.
func (c *changeRequest) event(kind EventKind) Event {
	e := Event{Kind: kind, Request: c.route, Caller: cmp.Or(c.caller, c.claimed), Claimed: c.caller == "" && c.claimed != ""}
	if c.token != "" {
		e.Caller = strings.ReplaceAll(e.Caller, c.token, "(token)")
	}
	e.Reason = cmp.Or(c.reason, "asked with "+c.route)
	if e.Claimed {
		e.Reason = fmt.Sprintf("asked by %s (claimed) with %s", e.Caller, c.route)
	} else if e.Caller != "" {
		e.Reason = fmt.Sprintf("asked by %s with %s", e.Caller, c.route)
	}
	if c.id != "" {
		e.Servers = []raft.ServerID{c.id}
	}
	return e
}

// recordRequest records an authorized request that this server has done, refused for the cluster's sake,
// or failed to confirm. One that is malformed or is for the leader to answer has changed nothing.
func (h history) recordRequest(c *changeRequest, err error) {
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

// settings are a Config by the keys of its JSON, with the values as JSON. Lists are sorted and empty
// ones left out, as neither changes what a Config says. So are the thresholds that are not set: stored
// histories lack them, and a leader would take the difference for a change.
type settings map[string]string

func settingsOf(c autopilot.Config) settings {
	var values map[string]json.RawMessage
	text, _ := json.Marshal(c) // plain values
	_ = json.Unmarshal(text, &values)
	s := settings{}
	for key, value := range values {
		if items, isList := itemsOf(string(value)); !isList {
			s[key] = string(value)
		} else if len(items) > 0 {
			s[key] = "[" + strings.Join(items, ",") + "]"
		}
	}
	if c.StallThreshold == 0 {
		delete(s, "stall_threshold")
	}
	if c.DeadReplicaThreshold == 0 {
		delete(s, "dead_replica_threshold")
	}
	return s
}

// itemsOf returns the items of a list, sorted, as JSON.
func itemsOf(value string) (items []string, isList bool) {
	var list []json.RawMessage
	err := json.Unmarshal([]byte(value), &list)
	for _, item := range list {
		items = append(items, string(item))
	}
	slices.Sort(items)
	return slices.Compact(items), err == nil
}

// changesTo returns the keys that differ in next, and the servers that come, go or change in its lists.
func (s settings) changesTo(next settings) (changes []ConfigChange, servers []raft.ServerID) {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(s)), maps.Keys(next))
	slices.Sort(keys)
	for _, key := range slices.Compact(keys) {
		if old, now := truncate(s[key]), truncate(next[key]); old != now {
			changes, servers = append(changes, ConfigChange{key, old, now}), append(servers, serversThatDiffer(s[key], next[key])...)
		}
	}
	slices.Sort(servers)
	return changes, slices.Compact(servers)
}

// serversThatDiffer takes two lists, each of IDs or of objects with an id.
func serversThatDiffer(a, b string) (servers []raft.ServerID) {
	counts := map[string]int{}
	for _, list := range []string{a, b} {
		items, isList := itemsOf(list)
		if !isList && list != "" {
			return nil
		}
		for _, item := range items {
			counts[item]++
		}
	}
	for item, count := range counts {
		var named struct{ ID raft.ServerID }
		if count == 1 && (json.Unmarshal([]byte(item), &named.ID) == nil || json.Unmarshal([]byte(item), &named) == nil) {
			servers = append(servers, named.ID)
		}
	}
	return servers
}

func (s settings) equal(other settings) bool {
	return maps.EqualFunc(s, other, func(a, b string) bool { return truncate(a) == truncate(b) })
}

// A configRecorder records every change of the Config. It is the Store that the routes use, so it sees
// who makes their edits. Any other change shows in the State.
type configRecorder struct {
	autopilot.ConfigStore
	pilot *autopilot.Autopilot
	log   *eventLog
	check chan struct{}

	mu       sync.Mutex
	term     uint64   // zero unless this server leads, and its FSM has caught up
	inEffect settings // as the State has it
	begun    uint64   // edits
	ended    uint64
	stored   []edit // kept until no other is under way, as two may return in the wrong order
}

type edit struct {
	old, now settings
	term     uint64
	event    Event
}

func newConfigRecorder(pilot *autopilot.Autopilot, store autopilot.ConfigStore, log *eventLog) *configRecorder {
	return &configRecorder{ConfigStore: store, pilot: pilot, log: log, check: make(chan struct{}, 1)}
}

func (r *configRecorder) CompareAndSet(ctx context.Context, c autopilot.Config, index uint64) (set bool, err error) {
	old, oldIndex, err := r.Load(ctx)
	request := requestIn(ctx)
	if err != nil || oldIndex != index || request == nil {
		return r.ConfigStore.CompareAndSet(ctx, c, index)
	}
	e := edit{settingsOf(old), settingsOf(c), r.pilot.Standing().Term, request.event(EventConfig)}
	r.mu.Lock()
	r.begun++
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if set && err == nil && !e.old.equal(e.now) {
			request.edited.Store(true)
			e.event.Time = time.Now()
			r.stored = append(r.stored, e)
		}
		r.ended++
		if r.ended == r.begun {
			r.recordEdits()
			signal.Poke(r.check)
		}
	}()
	return r.ConfigStore.CompareAndSet(ctx, c, index)
}

func (r *configRecorder) recordEdits() {
	for len(r.stored) > 0 {
		last, _ := r.lastRecorded()
		i := max(0, slices.IndexFunc(r.stored, func(e edit) bool { return e.old.equal(last) }))
		e := r.stored[i]
		r.stored = slices.Delete(r.stored, i, i+1)
		r.recordFound(e.term, e.old)
		r.record(e)
	}
}

func (r *configRecorder) lastRecorded() (s settings, term uint64) {
	if last := r.log.last(func(r *record) bool { return r.Kind == EventConfig }); last != nil {
		return last.Settings, last.Term
	}
	return nil, 0
}

// recordFound records the Config that the Store has, if it is not the one that the history has.
func (r *configRecorder) recordFound(term uint64, found settings) {
	last, lastTerm := r.lastRecorded()
	e := Event{Kind: EventConfig, Reason: "no request was seen to make this change"}
	switch {
	case last == nil:
		e.Summary, e.Reason = "the Config is first recorded", ""
	case last.equal(found), lastTerm > term: // another server leads by now
		return
	}
	r.record(edit{last, found, term, e})
}

func (r *configRecorder) record(e edit) {
	written := &record{Event: e.event, Order: r.log.nextOrder(), Settings: settings{}}
	written.Term = e.term
	written.Changes, written.Servers = e.old.changesTo(e.now)
	for key, value := range e.now {
		written.Settings[key] = truncate(value)
	}
	var words []string
	for _, c := range written.Changes {
		words = append(words, inWords(c.Key, e.old[c.Key], e.now[c.Key])...)
	}
	written.Summary = cmp.Or(written.Summary, strings.Join(words, "; "))
	r.log.writeRecords(written)
}

// inWords describes the change of one setting, whose values are JSON.
func inWords(key, old, now string) (words []string) {
	verbs, isList := map[string][2]string{
		"drained": {"is set to drain", "is no longer drained"}, "retired": {"is retired", "is no longer retired"}, "reserved": {"is reserved", "is no longer reserved"},
	}[key]
	if isList {
		var reservations []autopilot.Reservation
		_ = json.Unmarshal([]byte(now), &reservations) // the other lists have none
		items, _ := itemsOf(now)
		for _, id := range slices.Compact(slices.Sorted(slices.Values(serversThatDiffer(old, now)))) {
			item, _ := json.Marshal(id)
			switch i := slices.IndexFunc(reservations, func(r autopilot.Reservation) bool { return r.ID == id }); {
			case i >= 0:
				words = append(words, fmt.Sprintf("%s %s by %s until %s", id, verbs[0], cmp.Or(reservations[i].Holder, "a caller that gave no name"),
					reservations[i].Until.UTC().Format("2006-01-02 15:04:05 MST")))
			case slices.Contains(items, string(item)):
				words = append(words, fmt.Sprintf("%s %s", id, verbs[0]))
			default:
				words = append(words, fmt.Sprintf("%s %s", id, verbs[1]))
			}
		}
	}
	plain := func(value string) string {
		_ = json.Unmarshal([]byte(value), &value) // only a string loses its quotes
		return cmp.Or(value, "none")
	}
	switch {
	case len(words) > 0:
		return words
	case key == "paused" && now == "true":
		return []string{"the autopilot is paused"}
	case key == "paused":
		return []string{"the autopilot is resumed"}
	default:
		return []string{fmt.Sprintf("%s goes from %s to %s", key, plain(old), plain(now))}
	}
}

// observe takes what Subscribe yields.
func (r *configRecorder) observe(s autopilot.State, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.term = 0
	if err == nil && s.Problem == "" {
		r.term, r.inEffect = s.Term, settingsOf(s.Config)
		signal.Poke(r.check)
	}
}

// run records the changes that no route has made. It goes by the Store, as the State may be behind an edit.
func (r *configRecorder) run(ctx context.Context) {
	for {
		select {
		case <-r.check:
		case <-ctx.Done():
			return
		}
		r.mu.Lock()
		last, _ := r.lastRecorded()
		term, edits, due := r.term, r.begun, r.term != 0 && r.begun == r.ended && !r.inEffect.equal(last)
		r.mu.Unlock()
		if !due {
			continue
		}
		found, err := r.loadSettings(ctx)
		r.mu.Lock()
		if err == nil && r.term == term && r.begun == edits {
			r.recordFound(term, found)
		}
		r.mu.Unlock()
		if err != nil && signal.Sleep(ctx, time.Second) {
			signal.Poke(r.check)
		}
	}
}

// loadSettings does not keep Run from returning if the Store hangs.
func (r *configRecorder) loadSettings(ctx context.Context) (settings, error) {
	var c autopilot.Config
	err := signal.Abandonable(ctx, func(f func()) { go f() }, func() (err error) {
		c, _, err = r.Load(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	return settingsOf(c), nil
}
