package operator

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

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
		if old, now := clip(s[key]), clip(next[key]); old != now {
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
	return maps.EqualFunc(s, other, func(a, b string) bool { return clip(a) == clip(b) })
}

// A configRecorder records every change of the Config. It is the Store that the routes use, so it sees
// who makes their edits. Any other change shows in the State.
type configRecorder struct {
	autopilot.ConfigStore
	pilot *autopilot.Autopilot
	log   *eventLog
	check chan struct{}

	mu      sync.Mutex
	term    uint64   // zero unless this server leads, and its FSM has caught up
	inForce settings // as the State has it
	begun   uint64   // edits
	ended   uint64
	stored  []edit // kept until no other is under way, as two may return in the wrong order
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
	request := changeIn(ctx)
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
		written.Settings[key] = clip(value)
	}
	var words []string
	for _, c := range written.Changes {
		words = append(words, fmt.Sprintf("%s: %s → %s", c.Key, cmp.Or(c.Old, "none"), cmp.Or(c.New, "none")))
	}
	written.Summary = cmp.Or(written.Summary, strings.Join(words, "; "))
	r.log.writeRecords(written)
}

// see takes what Subscribe yields.
func (r *configRecorder) see(s autopilot.State, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.term = 0
	if err == nil && s.Problem == "" {
		r.term, r.inForce = s.Term, settingsOf(s.Config)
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
		term, edits, due := r.term, r.begun, r.term != 0 && r.begun == r.ended && !r.inForce.equal(last)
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
