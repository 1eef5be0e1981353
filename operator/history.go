package operator

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// History is what has happened to the cluster, as one server has it.
type History struct {
	// Events are in the order in which they happened, by raft's terms. Only those that a server recorded without a
	// leader are placed by their Times.
	Events []Event `json:"events"`
	// Incidents group those of the Events that belong together.
	Incidents []Incident `json:"incidents,omitempty"`
	// Notices say why events may be missing, or may not outlast a restart.
	Notices []string `json:"notices,omitempty"`
}

// An Event is one thing that happened. A text of more than 1 KiB is cut short.
type Event struct {
	// Time is by the clock of the Recorder, which is the leader of Term for most kinds.
	Time     time.Time     `json:"time"`
	Term     uint64        `json:"term"`
	Recorder raft.ServerID `json:"recorder,omitempty"`
	Kind     EventKind     `json:"kind"`
	// Summary says what happened, and Reason why. They are for people, and their words may change.
	Summary string `json:"summary"`
	Reason  string `json:"reason,omitempty"`
	// Servers are those that it concerns, the main one first, and at most 100.
	Servers []raft.ServerID `json:"servers,omitempty"`

	// Since is when a condition or an outage began, or when a server that starts last knew of a leader.
	// Ended marks the second of a condition's two events.
	Since time.Time `json:"since,omitzero"`
	Ended bool      `json:"ended,omitempty"`
	// Unmended marks an end that is no recovery, as when a failed server has been removed.
	Unmended bool `json:"unmended,omitempty"`

	// Action is that of a step or a hold, and Rule that of a hold or of a refused request.
	Action autopilot.Action   `json:"action,omitempty"`
	Rule   autopilot.Rule     `json:"rule,omitempty"`
	Risk   autopilot.RiskKind `json:"risk,omitempty"`

	// Index is the first of raft's indexes whose write may be missing, after a restore or a recovery.
	Index uint64 `json:"index,omitempty"`

	// Request is the route by which a change was asked for, and Caller what NameCaller was told.
	// If that was nothing, it is the name that the client gave, which nobody has checked, and Claimed is set.
	Request string         `json:"request,omitempty"`
	Caller  string         `json:"caller,omitempty"`
	Claimed bool           `json:"claimed,omitempty"`
	Changes []ConfigChange `json:"changes,omitempty"`
}

// A ConfigChange has the values of one key of the Config's JSON, as JSON. A value is empty if the key
// is not set, or is an empty list.
type ConfigChange struct {
	Key string `json:"key"`
	Old string `json:"old"`
	New string `json:"new"`
}

// EventKind says what an Event is about. A later release may record further kinds.
type EventKind string

// The kinds of events. A server keeps the last 1,000 of each.
const (
	EventLeader   EventKind = "leader"
	EventOutage   EventKind = "outage" // a time without a leader, which the next leader records
	EventStart    EventKind = "start"  // of a server
	EventStep     EventKind = "step"
	EventConfig   EventKind = "config"
	EventRequest  EventKind = "request"  // a change by hand that left the Config as it was
	EventGap      EventKind = "gap"      // something went unrecorded
	EventRestore  EventKind = "restore"  // the data was replaced with a backup's
	EventRecovery EventKind = "recovery" // one survivor of a lost quorum became the cluster

	// Conditions, which begin and end.

	EventUnhealthy EventKind = "unhealthy"
	EventHold      EventKind = "hold"
	EventRisk      EventKind = "risk"
	EventProblem   EventKind = "problem"   // State.Problem is set
	EventNoLeader  EventKind = "no-leader" // as the Recorder sees it
)

// A HistoryFilter chooses events. Its zero value takes all.
type HistoryFilter struct {
	// Since leaves out the events with an earlier Time.
	Since time.Time
	// ID leaves out those that do not concern this server.
	ID raft.ServerID
	// Last leaves only so many, if it is not zero.
	Last int
}

// History returns the copy of the server that it asks, which needs no leader.
func (c Client) History(ctx context.Context, f HistoryFilter) (History, error) {
	query := url.Values{}
	if !f.Since.IsZero() {
		query.Set("since", f.Since.Format(time.RFC3339Nano))
	}
	if f.ID != "" {
		query.Set("id", string(f.ID))
	}
	if f.Last != 0 {
		query.Set("last", strconv.Itoa(f.Last))
	}
	return get[History](ctx, c, "history", query)
}

// history is a Handler's part that records events, copies them between servers and stores them. The
// parts meet only in the log, so that none waits for another.
type history struct {
	pilot     *autopilot.Autopilot
	log       *eventLog
	recorder  *recorder
	configs   *configRecorder
	copier    *copier
	saver     *saver
	sightings *sightings
	start     *sync.Once
}

func newHistory(pilot *autopilot.Autopilot, o Options, peers *http.Client) history {
	log := newEventLog(o.ID)
	return history{
		pilot, log, newRecorder(pilot, o.ID, log), newConfigRecorder(pilot, o.Store, log), newCopier(pilot, o, peers, log), newSaver(o.History, log),
		&sightings{started: time.Now()}, new(sync.Once),
	}
}

func (h history) run(ctx context.Context, o Options) {
	defer h.saver.start()() // it stops last, to store the last events
	var work sync.WaitGroup
	defer work.Wait()
	var lastLeader time.Time
	if store, keepsTime := o.History.(TimeStore); keepsTime {
		lastLeader = h.sightings.load(ctx, store)
		go h.sightings.keep(ctx, store) // nothing waits for a store that hangs
	}
	work.Go(func() { h.start.Do(func() { h.recordStart(o, lastLeader) }) })
	work.Go(func() { h.recorder.run(ctx) })
	work.Go(func() { h.configs.run(ctx) })
	defer h.copier.stop()
	var led uint64
	for s, err := range h.pilot.Subscribe(ctx) {
		if leaderIn(err) != "" || errors.Is(err, autopilot.ErrNotReady) {
			if own := h.pilot.Standing(); own.Reason == "" {
				h.sightings.hear(own.Term)
			}
		}
		if err == nil && s.Term != led {
			led = s.Term
			work.Go(func() { h.recordOutage(ctx, s) })
		}
		h.recorder.observe(s, err)
		h.configs.observe(s, err)
		h.copier.observe(ctx, s, err)
	}
}

// Record adds an event that the Handler cannot see by itself, such as a restore. One without a Term comes after all
// that this server knows. One with a Term and a Time is placed at the beginning of that term, and is kept once
// however often it is recorded.
func (h *Handler) Record(e Event) {
	if e.Term == 0 {
		h.history.log.write(h.pilot.Standing().Term, e)
	} else {
		h.history.log.writeRecords(&record{Event: e})
	}
}

func (h *Handler) routeHistory() {
	h.handle("GET /v1/autopilot/history", refuseAPI, h.getHistory)
	h.handle("GET /v1/autopilot/history/copy", refuseAPI, h.getHistoryCopy)
	h.handle("GET /v1/autopilot/history/sighting", refuseAPI, h.getSighting)
}

func (h *Handler) getHistory(x exchange) error {
	f, err := historyFilterOf(x)
	if err != nil {
		return err
	}
	answer, id := History{Events: []Event{}}, truncate(f.ID)
	records := h.history.log.all()
	for _, r := range inOrderOfHappening(records) {
		if !r.Time.Before(f.Since) && (id == "" || slices.Contains(r.Servers, id)) {
			answer.Events = append(answer.Events, r.Event)
		}
	}
	if f.Last > 0 && len(answer.Events) > f.Last {
		answer.Events = answer.Events[len(answer.Events)-f.Last:]
		f.Since = answer.Events[0].Time
	}
	answer.Incidents = incidentsIn(answer.Events)
	answer.Notices = slices.Concat(dropNotices(records, f.Since), h.history.copier.notices(), h.history.saver.notices())
	return reply(x, http.StatusOK, answer)
}

// inOrderOfHappening places by their times the events of servers that had no leader, and so may not have known the term.
func inOrderOfHappening(records []*record) (ordered []*record) {
	leaderless := func(r *record) bool { return r.Kind == EventStart || r.Kind == EventNoLeader }
	own := slices.DeleteFunc(slices.Clone(records), func(r *record) bool { return !leaderless(r) })
	slices.SortStableFunc(own, func(a, b *record) int { return a.Time.Compare(b.Time) })
	for _, r := range records {
		if leaderless(r) {
			continue
		}
		for len(own) > 0 && !own[0].Time.After(r.Time) {
			ordered, own = append(ordered, own[0]), own[1:]
		}
		ordered = append(ordered, r)
	}
	return append(ordered, own...)
}

func historyFilterOf(x exchange) (f HistoryFilter, err error) {
	if err := checkRequest(x, []string{"since", "id", "last"}); err != nil {
		return f, err
	}
	query := x.URL.Query()
	f.Since, err = time.Parse(time.RFC3339, query.Get("since"))
	if err != nil && query.Has("since") {
		return f, badRequest("since must be a time such as 2026-01-31T22:00:00Z, not %q", query.Get("since"))
	}
	f.Last, err = strconv.Atoi(query.Get("last"))
	if (err != nil || f.Last < 1) && query.Has("last") {
		return f, badRequest("last must be a number of 1 or more, not %q", query.Get("last"))
	}
	f.ID, err = idParameter(x)
	if err != nil && query.Has("id") {
		return f, err
	}
	return f, nil
}
