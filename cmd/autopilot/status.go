package main

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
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
		shown = status.Cursor
		if own := status.Standing; !c.Watch && own != nil && (own.QuorumLost || own.StoreProblem != "") {
			return errNo
		} else if !c.Watch {
			return nil
		}
		// A watch outlasts the restart of the server that it asks.
		status, err = client.NextStatus(e.ctx, status, time.Second)
		if err != nil && signal.Sleep(e.ctx, time.Second) {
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
		fmt.Fprintf(&w, "✕ No current state: %s.\n\n", escape(status.Notice))
		if status.Standing != nil { // a watch that has lost its server has none
			writeStanding(&w, status)
		}
		if status.State != nil {
			fmt.Fprintf(&w, "The last state it saw is %s old:\n\n", roundDuration(time.Duration(status.Age*float64(time.Second))))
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
			cmp.Or(srv.Tags[s.Config.VersionTag], srv.Version, "-"), lag(srv), lastHeard(s, srv), healthText(s, srv),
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
		rows = append(rows, []string{"retired", quorum.List(s.Config.Retired)})
	}
	return rows
}

func reservation(s autopilot.State, id raft.ServerID) (text string) {
	for _, r := range s.Config.Reserved {
		if r.ID == id {
			text = fmt.Sprintf("for another %s, by %s", roundDuration(r.Until.Sub(s.Time)), cmp.Or(r.Holder, "a caller that gave no name"))
		}
	}
	return text
}

// maintenanceMarks has what operators have asked of a server.
func maintenanceMarks(srv autopilot.ServerState) (all []string) {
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
	return strings.Join(append([]string{role}, maintenanceMarks(srv)...), ", ")
}

func lastHeard(s autopilot.State, srv autopilot.ServerState) string {
	switch {
	case !srv.LastContact.IsZero():
		return roundDuration(s.Time.Sub(srv.LastContact))
	case srv.MemberBeforeElection: // an earlier leader may have heard it
		return ">" + roundDuration(s.Time.Sub(s.Elected))
	default:
		return "never"
	}
}

// lag is not known of a server that has told nothing of its log.
func lag(srv autopilot.ServerState) string {
	if srv.LastContact.IsZero() && srv.LastIndex == 0 {
		return "-"
	}
	return fmt.Sprint(srv.Lag)
}

// withValues puts its value after each threshold that a reason names.
func withValues(c autopilot.Config, reason string) string {
	values := operator.Thresholds(c)
	return settingName.ReplaceAllStringFunc(reason, func(name string) string {
		if value, known := values[name]; known {
			return fmt.Sprintf("%s (%s)", name, value)
		}
		return name
	})
}

var settingName = regexp.MustCompile(`\b[A-Z]\w+`)

func healthText(s autopilot.State, srv autopilot.ServerState) string {
	text := health(srv.Healthy)
	switch {
	case !srv.Healthy:
		text += ": " + withValues(s.Config, srv.Reason)
	case srv.Replaying:
		text += ", replaying its log"
	case !srv.Stable && !srv.StableAt.IsZero():
		text += ", stable in " + roundDuration(srv.StableAt.Sub(s.Time))
	}
	switch {
	case !srv.BackloggedSince.IsZero():
		text += "; backlogged for " + roundDuration(s.Time.Sub(srv.BackloggedSince))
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
		h.Reason = withValues(s.Config, h.Reason)
		if h.Until.After(s.Time) {
			h.Reason += fmt.Sprintf(" (ends in %s)", roundDuration(h.Until.Sub(s.Time)))
		}
		rows = append(rows, []string{fmt.Sprintf("%s %s", h.Action, h.ID), string(h.Rule), h.Reason})
	}
	writeSection(w, "Held", rows)
}

func writeSteps(w *bytes.Buffer, s autopilot.State, steps []autopilot.Step) {
	var rows [][]string
	for _, step := range steps {
		rows = append(rows, []string{roundDuration(s.Time.Sub(step.Time)) + " ago", fmt.Sprintf("%s %s", step.Action, step.ID), step.Reason})
	}
	writeSection(w, "Last steps", rows)
}

// writeStanding shows what a server knows by itself.
func writeStanding(w *bytes.Buffer, status operator.Status) {
	own, d := *status.Standing, status.Diagnosis
	facts := [][]string{{"term", fmt.Sprint(own.Term)}, {"last entry", lastEntry(own)}}
	if own.Identity != "" {
		facts = append(facts, []string{"cluster", own.Identity})
	}
	if own.Unprotected != "" {
		facts = append(facts, []string{"unprotected", own.Unprotected})
	}
	if own.StoreProblem != "" && !strings.Contains(own.Reason, own.StoreProblem) {
		facts = append(facts, []string{"store", own.StoreProblem})
	}
	if own.Reason != "" && !d.Removed { // the notice tells of a removal
		facts = append(facts, []string{"no leader", own.Reason})
	}
	if d.Needed > 0 {
		facts = append(facts, []string{"needed", fmt.Sprintf("%d of the %d with a vote, to elect a leader", d.Needed, d.Voters)})
	}
	if d.CallsNobody {
		facts = append(facts, []string{"reach", "not known: it has no vote, so it calls nobody"})
	}
	writeSection(w, "This server", facts)

	var rows [][]string
	for _, m := range status.Members {
		row := []string{string(m.ID), string(m.Address), string(m.Suffrage)}
		if m.ID == status.ID {
			row[2] += ", this server"
		} else if fault := d.Faults[m.ID]; fault != "" {
			row[2] += ", ✕ " + fault
		}
		rows = append(rows, row)
	}
	writeSection(w, "This server's raft configuration", rows)
	writeStrangers(w, own.Strangers)
}

func writeStrangers(w *bytes.Buffer, strangers []autopilot.Stranger) {
	var rows [][]string
	for _, s := range strangers {
		rows = append(rows, []string{s.Address, "of the cluster " + s.Identity})
	}
	writeSection(w, "Strangers: servers of another cluster, which are ignored", rows)
}
