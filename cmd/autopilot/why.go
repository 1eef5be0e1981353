package main

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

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
	switch {
	case known:
	case slices.Contains(s.Config.Retired, c.ID):
		return fmt.Errorf("%q is gone, and is kept out as it is retired", c.ID)
	case len(steps) > 0:
		last := steps[len(steps)-1]
		return fmt.Errorf("%q is gone; its last step was %s, %s ago, as %s", c.ID, last.Action, roundDuration(s.Time.Sub(last.Time)), last.Reason)
	default:
		return fmt.Errorf("%q is neither listed nor a member", c.ID)
	}
	outlook, err := client.Forecast(e.ctx, autopilot.WhatIf{})
	if err != nil {
		return err
	}
	x := explanation{srv, vote(s, outlook, srv), s.Holds, steps, slices.DeleteFunc(slices.Clone(outlook.Steps), other), client.caveats()}
	if x.Source != "" { // it tells of no holds, so these are the ones that our rules would be left with
		x.Holds = outlook.End.Holds
		if srv.Suffrage == autopilot.NonVoter && srv.Stable && srv.Eligible {
			x.Vote = fmt.Sprintf("none, and %s does not tell why", x.Source)
		}
	}
	x.Holds = slices.DeleteFunc(x.Holds, func(h autopilot.Hold) bool { return h.ID != c.ID })
	if c.JSON {
		return writeJSON(e.out, x)
	}

	var w bytes.Buffer
	writeSection(&w, fmt.Sprintf("%s (%s)", srv.ID, role(s, srv)), append(x.facts(s), obstacles(s)...))
	writeHolds(&w, s, x.Holds)
	writeSteps(&w, s, x.Steps)
	title := "To come, if nothing else changes"
	if s.Config.Paused {
		title = "To come, if it were resumed now"
	}
	writeSection(&w, title, timeline(outlook, c.ID))
	x.write(&w)
	return e.show(&w)
}

func (x explanation) facts(s autopilot.State) [][]string {
	srv := x.Server
	listed := fmt.Sprintf("%s, at %s", srv.Status, srv.Address)
	if srv.Stale {
		listed = "not for " + elapsed(s, srv, srv.StaleSince)
	} else if srv.Status == autopilot.StatusAlive && !srv.Answering && srv.Suffrage != autopilot.NonMember {
		listed += "; a server that is listed as alive is never pruned"
	}
	last := lastHeard(s, srv)
	if srv.LastContact.IsZero() && srv.MemberBeforeElection {
		last = fmt.Sprintf("not by this leader, which was elected %s ago", roundDuration(s.Time.Sub(s.Elected)))
	}
	facts := [][]string{{"health", healthText(s, srv)}, {"vote", x.Vote}, {"listed", listed}, {"last heard", last}, {"lag", lag(srv)}}
	if !srv.UnresponsiveSince.IsZero() {
		facts = append(facts, []string{"unresponsive for", elapsed(s, srv, srv.UnresponsiveSince)})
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
	return facts
}

// elapsed tells for how long a clock of srv has run. One that began with the leader may hide a longer time.
func elapsed(s autopilot.State, srv autopilot.ServerState, since time.Time) string {
	text := roundDuration(s.Time.Sub(since))
	if srv.MemberBeforeElection && since.Sub(s.Elected) < s.Config.LastContactThreshold {
		text += ", counted from this leader's election"
	}
	return text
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
		return "none: it is " + maintenanceMarks(srv)[0]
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
