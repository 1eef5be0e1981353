package operator

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// An Incident is events that belong together, such as a server's failure and all that followed from it.
type Incident struct {
	// Summary says what happened, and Outcome what came of it. They are for people, and their words may change.
	Summary string `json:"summary"`
	Outcome string `json:"outcome,omitempty"`
	// Events are positions in History.Events, in order. There are two or more.
	Events []int `json:"events"`
	// Open means that a condition which began in it has not ended.
	Open bool `json:"open,omitempty"`
}

// incidentGap is the quiet after which an event begins another incident. A first failure needs only failureGap, so that
// it is not dated from the routine events before it.
const (
	incidentGap = 15 * time.Second
	failureGap  = 2 * time.Second
)

func isFailure(e Event) bool {
	return !e.Ended && slices.Contains([]EventKind{EventOutage, EventUnhealthy, EventNoLeader}, e.Kind)
}

// incidentsIn groups the events that follow each other closely. The end of a condition goes with its beginning, and
// whatever concerns an unhealthy server with its failure. What people have done stays apart.
func incidentsIn(events []Event) (incidents []Incident) {
	var (
		groups   [][]int
		begun    = map[conditionKey]int{}
		failures []time.Time // when each began, which may be well before its event
		latest   time.Time   // in the last group
		failed   bool        // the last group has a failure
	)
	for _, e := range events {
		if isFailure(e) {
			failures = append(failures, e.Since)
		}
	}
	slices.SortFunc(failures, time.Time.Compare)
	for i, e := range events {
		if slices.Contains([]EventKind{EventConfig, EventRequest, EventRestore, EventRecovery}, e.Kind) {
			continue
		}
		key := keyOf(e)
		group, found := begun[key]
		if !found {
			group, found = begun[conditionKey{kind: EventUnhealthy, id: key.id}]
		}
		next, _ := slices.BinarySearchFunc(failures, latest.Add(failureGap), time.Time.Compare)
		afterFailure := next < len(failures) && !failures[next].After(e.Time)
		if !found && (e.Time.Sub(latest) > incidentGap || afterFailure && !failed) || len(groups) == 0 {
			groups, failed = append(groups, nil), afterFailure && len(groups) > 0
		}
		if !found {
			group, failed = len(groups)-1, failed || isFailure(e)
		}
		if groups[group] = append(groups[group], i); group == len(groups)-1 && e.Time.After(latest) {
			latest = e.Time
		}
		if e.Ended {
			delete(begun, key)
		} else if isCondition(e.Kind) {
			begun[key] = group
		}
	}
	for _, group := range groups {
		if len(group) > 1 {
			incidents = append(incidents, summarize(events, group))
		}
	}
	return incidents
}

func isCondition(kind EventKind) bool {
	return kind == EventNoLeader || slices.Contains(leaderConditions, kind)
}

func summarize(events []Event, group []int) Incident {
	var (
		outages, troubles, steps, starts []string
		leader                           string
		last                             = map[conditionKey]Event{}
		order                            []conditionKey
	)
	for _, i := range group {
		switch e := events[i]; {
		case e.Kind == EventOutage:
			outages = append(outages, e.Summary)
		case e.Kind == EventLeader && len(e.Servers) > 0:
			leader = fmt.Sprintf("%s leads", e.Servers[0])
		case e.Kind == EventStep && len(e.Servers) > 0 && e.Action != autopilot.ActionTransfer:
			steps = append(steps, fmt.Sprintf("%s %s", e.Action, e.Servers[0]))
		case e.Kind == EventStart:
			starts = append(starts, e.Summary)
		case isCondition(e.Kind):
			if _, known := last[keyOf(e)]; !known {
				order = append(order, keyOf(e))
			}
			last[keyOf(e)] = e
		}
	}
	in, remaining := Incident{Events: group}, []string(nil)
	for _, key := range order {
		e := last[key]
		in.Open = in.Open || !e.Ended && e.Kind != EventHold
		switch {
		case e.Kind == EventUnhealthy:
			troubles = append(troubles, fate(key.id, e))
		case e.Risk == autopilot.RiskZoneDown && e.Ended && !e.Unmended:
			troubles = slices.Insert(troubles, 0, "a whole zone was down")
		case e.Kind != EventHold && (!e.Ended || e.Unmended):
			remaining = append(remaining, e.Summary)
		}
	}
	causes, outcomes := slices.Concat(outages, troubles), slices.Concat(starts, slices.DeleteFunc([]string{leader}, isEmpty), steps)
	if len(causes) == 0 {
		causes, outcomes = outcomes, nil
	}
	if len(causes) == 0 {
		causes = []string{events[group[0]].Summary}
	}
	in.Summary = someOf(causes)
	in.Outcome = strings.Join(slices.DeleteFunc([]string{someOf(outcomes), someOf(remaining)}, isEmpty), "; ")
	return in
}

func isEmpty(text string) bool { return text == "" }

func fate(id raft.ServerID, last Event) string {
	switch {
	case !last.Ended:
		return last.Summary
	case last.Unmended:
		return fmt.Sprintf("%s was unhealthy, and is no longer a member", id)
	default:
		return fmt.Sprintf("%s was unhealthy, and is back", id)
	}
}

func someOf(all []string) string {
	const most = 6
	if len(all) > most {
		all = append(all[:most-1:most-1], fmt.Sprintf("and %d more", len(all)-most+1))
	}
	return strings.Join(all, "; ")
}
