package main

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/document"
	"github.com/autopilot/autopilot/operator"
)

type historyCommand struct {
	jsonFlag
	Since *string `placeholder:"WHEN" help:"Only from then on: 12h or 2d ago, the last 22:00, 2026-01-31 22:00, or RFC 3339."`
	ID    *string `help:"Only what concerns this server."`
	All   bool    `help:"Show each event of an incident, and not only a line for it."`
}

func (c historyCommand) Run(e *env, client operator.Client) (err error) {
	var filter operator.HistoryFilter
	if c.Since != nil {
		filter.Since, err = parseSince(*c.Since, time.Now())
		if err != nil {
			return err
		}
	}
	if c.ID != nil {
		filter.ID = raft.ServerID(*c.ID)
		if filter.ID == "" { // as from a script's empty variable
			return errors.New("--id is empty; leave it out for every server")
		}
	}
	history, err := client.History(e.ctx, filter)
	if refusal := new(operator.Error); errors.As(err, &refusal) && refusal.StatusCode == http.StatusNotFound {
		return fmt.Errorf("%w (Consul and Vault keep no history)", err)
	} else if err != nil {
		return err
	}
	if c.JSON {
		return writeJSON(e.out, history)
	}
	var w bytes.Buffer
	writeHistory(&w, history, time.Local, c.All)
	return e.show(&w)
}

// parseSince takes a time without a zone to be in that of now.
func parseSince(text string, now time.Time) (time.Time, error) {
	text = strings.TrimSpace(text)
	if d, err := document.ParseDuration(text); err == nil && d > 0 {
		return now.Add(-d), nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, strings.Replace(text, " ", "T", 1), now.Location()); err == nil {
			return t, nil
		}
	}
	for _, layout := range []string{time.TimeOnly, "15:04"} {
		if clock, err := time.Parse(layout, text); err == nil {
			t := time.Date(now.Year(), now.Month(), now.Day(), clock.Hour(), clock.Minute(), clock.Second(), 0, now.Location())
			if t.After(now) {
				t = t.AddDate(0, 0, -1)
			}
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf("--since takes a duration such as 12h, or a time such as 22:00 or \"2026-01-31 22:00\", not %.80q", text)
}

// writeHistory has a section for each day, and the notices last, where a terminal still shows them.
func writeHistory(w *bytes.Buffer, history operator.History, zone *time.Location, all bool) {
	var day string
	var rows [][]string
	events := history.Events
	if !all {
		events = byIncident(history)
	}
	for _, event := range events {
		t := event.Time.In(zone)
		if next := t.Format("Monday 2006-01-02, MST"); next != day {
			writeSection(w, day, rows)
			day, rows = next, nil
		}
		rows = append(rows, eventRow(t, event))
	}
	writeSection(w, day, rows)
	if len(history.Events) == 0 {
		w.WriteString("No events.\n\n")
	}
	if len(events) < len(history.Events) {
		fmt.Fprintf(w, "That is %d events in %d lines; --all shows each.\n", len(history.Events), len(events))
	}
	for _, notice := range history.Notices {
		fmt.Fprintf(w, "Note: %s.\n", escape(notice))
	}
}

// byIncident has one event for each incident, in the place of its first.
func byIncident(history operator.History) (events []operator.Event) {
	within := map[int]operator.Incident{}
	for _, incident := range history.Incidents {
		for _, i := range incident.Events {
			within[i] = incident
		}
	}
	for i, event := range history.Events {
		if incident, grouped := within[i]; !grouped {
			events = append(events, event)
		} else if incident.Events[0] == i {
			events = append(events, operator.Event{Time: event.Time, Summary: incident.Summary, Reason: incident.Outcome})
		}
	}
	return events
}

// eventRow keeps a long Summary, such as a change of many settings, from widening the other rows.
func eventRow(t time.Time, event operator.Event) []string {
	const widest = 48
	switch at := t.Format(time.TimeOnly); {
	case event.Reason == "":
		return []string{at, event.Summary}
	case len([]rune(event.Summary)) > widest:
		return []string{at, event.Summary + "  " + event.Reason}
	default:
		return []string{at, event.Summary, event.Reason}
	}
}
