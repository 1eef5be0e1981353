package operator

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

const (
	// lasting is how long a condition must last to be recorded, if it often passes in a moment.
	lasting = 5 * time.Second
	// A condition that begins so often within flapWindow flaps. Its end is then recorded only after
	// calmTime, which bounds the events that it can cause.
	flapCount, flapWindow, calmTime = 5, 10 * time.Minute, 5 * time.Minute
)

// A conditionKey is what the beginning and the end of a condition have in common.
type conditionKey struct {
	kind   EventKind
	id     raft.ServerID
	action autopilot.Action
	rule   autopilot.Rule
	risk   autopilot.RiskKind
}

func keyOf(e Event) conditionKey {
	key := conditionKey{kind: e.Kind, action: e.Action, rule: e.Rule, risk: e.Risk}
	if len(e.Servers) > 0 {
		key.id = clip(e.Servers[0])
	}
	return key
}

// leaderConditions are the kinds that a leader records, causes before effects.
var leaderConditions = []EventKind{EventProblem, EventUnhealthy, EventRisk, EventHold}

func compareKeys(a, b conditionKey) int {
	return cmp.Or(cmp.Compare(slices.Index(leaderConditions, a.kind), slices.Index(leaderConditions, b.kind)),
		cmp.Compare(a.id, b.id), cmp.Compare(a.action, b.action), cmp.Compare(a.rule, b.rule), cmp.Compare(a.risk, b.risk))
}

// A sighting is a condition that holds, as the Event of its beginning.
type sighting struct {
	Event
	wait time.Duration // how long it must last to be recorded
}

type condition struct {
	sighting
	present   bool
	changed   time.Time // when present last did
	open      bool      // the history has its beginning, and not its end
	inherited bool      // from an earlier leader, and not seen by this one
	begins    []time.Time
	returns   int // while it was open
}

func (c *condition) flaps() bool { return len(c.begins) >= flapCount }

// conditions turns what holds from time to time into the events of beginnings and ends.
type conditions map[conditionKey]*condition

// see takes all that hold now.
func (cs conditions) see(now time.Time, sightings []sighting) {
	seen := map[conditionKey]bool{}
	for _, s := range sightings {
		key := keyOf(s.Event)
		if cs[key] == nil {
			cs[key] = new(condition)
		}
		c := cs[key]
		s.Since = c.Since
		if !c.present && c.open {
			c.returns++
		}
		if !c.present {
			c.present, c.changed = true, now
		}
		c.sighting, c.inherited, seen[key] = s, false, true
	}
	for key, c := range cs {
		if c.present && !seen[key] {
			c.present, c.changed = false, now
		}
	}
}

// inherit goes on from what the history has up to a term, so that a new leader repeats no beginning,
// and records the ends that its predecessor did not see.
func (cs conditions) inherit(records []*record, term uint64, kinds []EventKind) {
	seen := map[conditionKey]bool{}
	for _, r := range slices.Backward(records) {
		key := keyOf(r.Event)
		if r.Term > term || seen[key] || !slices.Contains(kinds, r.Kind) {
			continue
		}
		seen[key] = true
		if c := cs[key]; c != nil {
			c.open, c.Since = !r.Ended, r.Since
		} else if !r.Ended {
			cs[key] = &condition{sighting: sighting{Event: r.Event}, open: true, inherited: true}
		}
	}
}

// due returns the events to record now. An end has the Summary that ending gives for its beginning.
func (cs conditions) due(now time.Time, ending func(Event) string) (events []Event) {
	for key, c := range cs {
		if !c.open {
			c.begins = slices.DeleteFunc(c.begins, func(t time.Time) bool { return now.Sub(t) > flapWindow })
		}
		switch age := now.Sub(c.changed); {
		case c.present && !c.open && age >= c.wait:
			events = append(events, c.begin(now))
		case !c.present && c.open && (!c.flaps() || age >= calmTime):
			events = append(events, c.end(now, ending(c.Event)))
		case !c.present && !c.open && len(c.begins) == 0:
			delete(cs, key)
		}
	}
	slices.SortFunc(events, func(a, b Event) int { return compareKeys(keyOf(a), keyOf(b)) })
	return events
}

func (c *condition) begin(now time.Time) Event {
	c.open, c.Since, c.begins, c.returns = true, c.changed, append(c.begins, now), 0
	e := c.Event
	e.Time = now
	if c.flaps() {
		e.Reason = strings.TrimPrefix(fmt.Sprintf("%s; this flaps, so its end is recorded only once it has been over for %s", e.Reason, calmTime), "; ")
	}
	return e
}

func (c *condition) end(now time.Time, summary string) Event {
	e := c.Event
	c.open, e.Time, e.Ended, e.Summary = false, now, true, summary
	switch lasted := c.changed.Sub(c.Since); {
	case c.inherited:
		e.Reason = "it was over when this leader first looked"
	case c.flaps():
		e.Reason = fmt.Sprintf("it came back %d more times within %s, and has been over for %s", c.returns, rounded(lasted), calmTime)
	case lasted < 0: // another server's clock is ahead
		e.Reason = ""
	default:
		e.Reason = "after " + rounded(lasted).String()
	}
	return e
}

func rounded(d time.Duration) time.Duration {
	if d < time.Second {
		return d.Round(time.Millisecond)
	}
	return d.Round(time.Second)
}
