package main

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/operator"
)

type statusCommand struct {
	jsonFlag
	Watch bool `help:"Show it again at each change, until interrupted."`
}

func (c statusCommand) Run(e *env, client *source) error {
	status, err := client.Status(e.ctx)
	if err != nil {
		return err
	}
	for shown := ""; ; {
		redraw := c.Watch && e.terminal && !c.JSON
		if redraw {
			_, _ = io.WriteString(e.out, "\x1b[H\x1b[2J") // the next write reports any error
		}
		if redraw || status.Cursor != shown {
			if err := c.show(e, status, client.caveats()); err != nil {
				return err
			}
		}
		if shown = status.Cursor; !c.Watch {
			return nil
		}
		// A watch outlasts the restart of the server that it asks.
		if status, err = client.NextStatus(e.ctx, status, time.Second); err != nil && signal.Sleep(e.ctx, time.Second) {
			status = operator.Status{Notice: err.Error(), Cursor: "lost"}
		}
	}
}

func (c statusCommand) show(e *env, status operator.Status, notes caveats) error {
	if c.JSON {
		return writeJSON(e.out, struct {
			operator.Status
			caveats
		}{status, notes})
	}
	var w bytes.Buffer
	if status.Notice != "" {
		fmt.Fprintf(&w, "✕ No current state: %s.\n\n", plain(status.Notice))
		if writeStanding(&w, status); status.State != nil {
			fmt.Fprintf(&w, "The last state it saw is %s old:\n\n", brief(time.Duration(status.Age*float64(time.Second))))
		}
	}
	if s := status.State; s != nil {
		writeState(&w, *s)
	}
	notes.write(&w)
	return e.show(&w)
}

func writeState(w *bytes.Buffer, s autopilot.State) {
	writeRisks(w, "Risks", s.Risks)
	writeSection(w, health(s.Healthy), slices.Concat(obstacles(s), summary(s), maintenance(s)))
	rows := [][]string{{"ID", "ADDRESS", "ROLE", "ZONE", "VERSION", "LAG", "HEARD", "HEALTH"}}
	for _, srv := range s.Servers {
		rows = append(rows, []string{
			string(srv.ID), string(cmp.Or(srv.RaftAddress, srv.Address)), role(s, srv), cmp.Or(srv.Zone, "-"),
			cmp.Or(srv.Tags[s.Config.VersionTag], srv.Version, "-"), fmt.Sprint(srv.Lag), heard(s, srv), condition(s, srv),
		})
	}
	writeSection(w, "Servers", rows)
	writeStrangers(w, s.Strangers)
	writeHolds(w, s, s.Holds)
	writeSteps(w, s, s.Steps[max(0, len(s.Steps)-5):])
}

func writeRisks(w *bytes.Buffer, title string, risks []autopilot.Risk) {
	var rows [][]string
	for _, r := range risks {
		rows = append(rows, []string{string(r.Kind), r.Reason})
	}
	writeSection(w, "! "+title, rows)
}

// maintenance has the reservations, and the retired servers, of which the table may show none.
func maintenance(s autopilot.State) (rows [][]string) {
	for _, srv := range s.Servers {
		if srv.Reserved {
			rows = append(rows, []string{"reserved", fmt.Sprintf("%s, %s", srv.ID, reservation(s, srv.ID))})
		}
	}
	if len(s.Config.Retired) > 0 {
		rows = append(rows, []string{"retired", listIDs(s.Config.Retired)})
	}
	return rows
}

func reservation(s autopilot.State, id raft.ServerID) (text string) {
	for _, r := range s.Config.Reserved {
		if r.ID == id {
			text = fmt.Sprintf("for another %s, by %s", brief(r.Until.Sub(s.Time)), cmp.Or(r.Holder, "a caller that gave no name"))
		}
	}
	return text
}

// marks has what operators have asked of a server.
func marks(srv autopilot.ServerState) (all []string) {
	if srv.Retired {
		all = append(all, "retired")
	} else if srv.Draining {
		all = append(all, "draining")
	}
	if srv.Reserved {
		all = append(all, "reserved")
	}
	return all
}

// obstacles has what keeps the autopilot from changing anything.
func obstacles(s autopilot.State) (rows [][]string) {
	if s.Problem != "" {
		rows = append(rows, []string{"✕ problem", s.Problem})
	}
	if leader, _ := s.Server(s.Leader); leader.Stalled {
		rows = append(rows, []string{"✕ stalled", "no write succeeds while the leader is stalled"})
	}
	if s.Config.Paused {
		rows = append(rows, []string{"paused", "it observes, and changes nothing until it is resumed"})
	}
	return rows
}

func health(healthy bool) string {
	if healthy {
		return "✓ healthy"
	}
	return "✕ unhealthy"
}

func role(s autopilot.State, srv autopilot.ServerState) string {
	role := string(srv.Suffrage)
	switch {
	case srv.ID == s.Leader:
		role = "leader"
	case srv.Suffrage == autopilot.NonMember:
		role = "not a member"
	case srv.NodeType != autopilot.TypeVoter && (srv.Eligible || srv.Suffrage == autopilot.NonVoter):
		role = string(srv.NodeType)
	}
	return strings.Join(append([]string{role}, marks(srv)...), ", ")
}

func heard(s autopilot.State, srv autopilot.ServerState) string {
	if srv.LastContact.IsZero() {
		return "never"
	}
	return brief(s.Time.Sub(srv.LastContact))
}

func condition(s autopilot.State, srv autopilot.ServerState) string {
	text := health(srv.Healthy)
	switch {
	case !srv.Healthy:
		text += ": " + srv.Reason
	case !srv.Stable && !srv.StableAt.IsZero():
		text += ", stable in " + brief(srv.StableAt.Sub(s.Time))
	}
	switch {
	case !srv.BackloggedSince.IsZero():
		text += "; backlogged for " + brief(s.Time.Sub(srv.BackloggedSince))
	case srv.Backlogged:
		text += "; backlogged, which does not count, as no majority is known to keep up"
	}
	if srv.Warning != "" {
		text += "; " + srv.Warning
	}
	return text
}

func writeHolds(w *bytes.Buffer, s autopilot.State, holds []autopilot.Hold) {
	var rows [][]string
	for _, h := range holds {
		if h.Until.After(s.Time) {
			h.Reason += fmt.Sprintf(" (ends in %s)", brief(h.Until.Sub(s.Time)))
		}
		rows = append(rows, []string{fmt.Sprintf("%s %s", h.Action, h.ID), string(h.Rule), h.Reason})
	}
	writeSection(w, "Held", rows)
}

func writeSteps(w *bytes.Buffer, s autopilot.State, steps []autopilot.Step) {
	var rows [][]string
	for _, step := range steps {
		rows = append(rows, []string{brief(s.Time.Sub(step.Time)) + " ago", fmt.Sprintf("%s %s", step.Action, step.ID), step.Reason})
	}
	writeSection(w, "Last steps", rows)
}

type whyCommand struct {
	ID raft.ServerID `arg:"" help:"The server."`
	jsonFlag
}

// An explanation is all that the leader knows of one server.
type explanation struct {
	Server autopilot.ServerState `json:"server"`
	Vote   string                `json:"vote"`
	Holds  []autopilot.Hold      `json:"holds"`
	Steps  []autopilot.Step      `json:"steps"`
	Next   []autopilot.Step      `json:"next"`
	caveats
}

func (c whyCommand) Run(e *env, client *source) error {
	s, err := currentState(e, client)
	if err != nil {
		return err
	}
	if client.report != nil {
		c.ID, _ = client.report.Resolve(c.ID)
	}
	other := func(step autopilot.Step) bool { return step.ID != c.ID }
	steps := slices.DeleteFunc(slices.Clone(s.Steps), other)
	srv, known := s.Server(c.ID)
	if !known && slices.Contains(s.Config.Retired, c.ID) {
		return fmt.Errorf("%q is gone, and is kept out as it is retired", c.ID)
	} else if !known && len(steps) > 0 {
		last := steps[len(steps)-1]
		return fmt.Errorf("%q is gone; its last step was %s, %s ago, as %s", c.ID, last.Action, brief(s.Time.Sub(last.Time)), last.Reason)
	} else if !known {
		return fmt.Errorf("%q is neither listed nor a member", c.ID)
	}
	outlook, err := client.Forecast(e.ctx, autopilot.WhatIf{})
	if err != nil {
		return err
	}
	outlook.Steps = slices.DeleteFunc(outlook.Steps, other)
	x := explanation{srv, vote(s, outlook, srv), s.Holds, steps, outlook.Steps, client.caveats()}
	if x.Source != "" { // it tells of no holds, so these are the ones that our rules would be left with
		if x.Holds = outlook.End.Holds; srv.Suffrage == autopilot.NonVoter && srv.Stable && srv.Eligible {
			x.Vote = fmt.Sprintf("none, and %s does not tell why", x.Source)
		}
	}
	x.Holds = slices.DeleteFunc(x.Holds, func(h autopilot.Hold) bool { return h.ID != c.ID })
	if c.JSON {
		return writeJSON(e.out, x)
	}

	listed := fmt.Sprintf("%s, at %s", srv.Status, srv.Address)
	if srv.Stale {
		listed = "not for " + brief(s.Time.Sub(srv.StaleSince))
	} else if srv.Status == autopilot.StatusAlive && !srv.Answering && srv.Suffrage != autopilot.NonMember {
		listed += "; a server that is listed as alive is never pruned"
	}
	facts := [][]string{{"health", condition(s, srv)}, {"vote", x.Vote}, {"listed", listed}, {"last heard", heard(s, srv)}, {"lag", fmt.Sprint(srv.Lag)}}
	if !srv.UnresponsiveSince.IsZero() {
		facts = append(facts, []string{"unresponsive for", brief(s.Time.Sub(srv.UnresponsiveSince))})
	}
	if srv.Reserved {
		facts = append(facts, []string{"reserved", reservation(s, srv.ID)})
	}
	if srv.Unproven {
		facts = append(facts, []string{"proof", "it has been well behind a majority in storing the leader's, so others are preferred as the next leader"})
	}
	if srv.DiskWorks {
		facts = append(facts, []string{"disk", "it has just made a durable write for the leader, whose own disk hangs"})
	}
	if srv.Usurper != "" {
		facts = append(facts, []string{"at its address", string(srv.Usurper)})
	}
	var w bytes.Buffer
	writeSection(&w, fmt.Sprintf("%s (%s)", srv.ID, role(s, srv)), append(facts, obstacles(s)...))
	writeHolds(&w, s, x.Holds)
	writeSteps(&w, s, x.Steps)
	writeSection(&w, "To come, if nothing else changes", timeline(outlook))
	x.write(&w)
	return e.show(&w)
}

// vote says why a server has a vote, or has none.
func vote(s autopilot.State, outlook autopilot.Outlook, srv autopilot.ServerState) string {
	switch {
	case srv.Suffrage == autopilot.Voter && srv.Retired:
		return "it votes, and is to be removed: " + retireProgress(s, srv.ID).reason
	case srv.Suffrage == autopilot.Voter && srv.Draining:
		return "it is draining: " + drainProgress(s, outlook, srv.ID).reason
	case srv.Suffrage == autopilot.Voter:
		return "it votes"
	case srv.Suffrage == autopilot.NonMember:
		return "none: it is not a member"
	case !srv.Eligible:
		return fmt.Sprintf("none: its node type, %s, may not vote", srv.NodeType)
	case srv.Draining:
		return "none: it is " + marks(srv)[0]
	case srv.Reserved:
		return "none: it is reserved"
	case !srv.Stable:
		return "none: it is not stable"
	case slices.ContainsFunc(s.Holds, func(h autopilot.Hold) bool { return h.ID == srv.ID && h.Action == autopilot.ActionPromote }):
		return "none yet: its promotion is held"
	case s.Config.Paused || s.Problem != "":
		return "none: it is stable, but nothing is being changed"
	case s.Upgrade.Status == autopilot.UpgradeAwaitNewVoters && slices.Contains(s.Upgrade.New, srv.ID):
		return "none yet: " + s.Upgrade.Reason
	default:
		return "none: it stands by, as the Promoter has all the voters it wants"
	}
}
