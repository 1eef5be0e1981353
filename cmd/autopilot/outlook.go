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
)

type planJSON struct {
	Steps            []stepJSON      `json:"steps"`
	Held             []holdJSON      `json:"held"`
	Leader           raft.ServerID   `json:"leader"`
	Voters           []raft.ServerID `json:"voters"`
	NonVoters        []raft.ServerID `json:"non_voters"`
	FailureTolerance int             `json:"failure_tolerance"`

	OptimisticFailureTolerance int                                  `json:"optimistic_failure_tolerance"`
	NodeTypes                  map[raft.ServerID]autopilot.NodeType `json:"node_types"`
	Zones                      []autopilot.Zone                     `json:"zones,omitempty"`
	Upgrade                    autopilot.Upgrade                    `json:"upgrade"`
	Warnings                   map[raft.ServerID]string             `json:"warnings,omitempty"`
	Risks                      []autopilot.Risk                     `json:"risks,omitempty"`
	Election                   *electionJSON                        `json:"election,omitempty"`
	Assumptions                []string                             `json:"assumptions,omitempty"`
	caveats
}

type electionJSON struct {
	At         float64                      `json:"at"`
	After      int                          `json:"after"` // so many of the steps
	Candidates []raft.ServerID              `json:"candidates"`
	Otherwise  map[raft.ServerID]courseJSON `json:"otherwise,omitempty"`
}

// A courseJSON is what happens if another candidate wins.
type courseJSON struct {
	Steps  []stepJSON      `json:"steps"`
	Leader raft.ServerID   `json:"leader"`
	Voters []raft.ServerID `json:"voters"`
}

type stepJSON struct {
	At      float64            `json:"at"` // seconds from now
	Action  autopilot.Action   `json:"action"`
	ID      raft.ServerID      `json:"id"`
	Address raft.ServerAddress `json:"address,omitempty"`
	Reason  string             `json:"reason"`
}

type holdJSON struct {
	Action autopilot.Action `json:"action"`
	ID     raft.ServerID    `json:"id"`
	Rule   autopilot.Rule   `json:"rule"`
	Reason string           `json:"reason"`
}

func writePlanJSON(w io.Writer, o autopilot.Outlook, notes caveats) error {
	end := o.End
	p := planJSON{
		Steps: stepsJSON(o), Assumptions: o.Assumptions, Held: []holdJSON{}, Leader: end.Leader,
		Voters: end.With(autopilot.Voter), NonVoters: end.With(autopilot.NonVoter), FailureTolerance: end.FailureTolerance,
		OptimisticFailureTolerance: end.OptimisticFailureTolerance, Zones: end.Zones, Upgrade: end.Upgrade, Risks: end.Risks,
		NodeTypes: map[raft.ServerID]autopilot.NodeType{}, Warnings: map[raft.ServerID]string{}, caveats: notes,
	}
	for _, s := range end.Servers {
		p.NodeTypes[s.ID] = s.NodeType
		if s.Warning != "" {
			p.Warnings[s.ID] = s.Warning
		}
	}
	if e := o.Election; e != nil {
		p.Election = &electionJSON{e.Time.Sub(o.Start).Seconds(), e.After, e.Candidates, map[raft.ServerID]courseJSON{}}
		for id, other := range e.Otherwise {
			p.Election.Otherwise[id] = courseJSON{stepsJSON(other), other.End.Leader, other.End.With(autopilot.Voter)}
		}
	}
	for _, h := range end.Holds {
		p.Held = append(p.Held, holdJSON{h.Action, h.ID, h.Rule, h.Reason})
	}
	return writeJSON(w, p)
}

func stepsJSON(o autopilot.Outlook) []stepJSON {
	steps := []stepJSON{}
	for _, s := range o.Steps {
		steps = append(steps, stepJSON{s.Time.Sub(o.Start).Seconds(), s.Action, s.ID, s.Address, s.Reason})
	}
	return steps
}

// timeline has the steps for one server or, without an ID, for all. Those after an election are timed from it.
func timeline(o autopilot.Outlook, id raft.ServerID) (rows [][]string) {
	from, zero, prefix := o.Start, "now", ""
	at := func(t time.Time) string {
		if !t.After(from) {
			return zero
		}
		return prefix + "+" + t.Sub(from).Round(time.Millisecond).String()
	}
	list := func(steps []autopilot.Step) {
		for _, s := range steps {
			what := fmt.Sprintf("%s %s", s.Action, s.ID)
			if s.Address != "" {
				what += " at " + string(s.Address)
			}
			if id == "" || s.ID == id {
				rows = append(rows, []string{at(s.Time), what, s.Reason})
			}
		}
	}
	e := o.Election
	if e == nil {
		list(o.Steps)
		return rows
	}
	list(o.Steps[:e.After])
	rows = append(rows, []string{at(e.Time), "election", fmt.Sprintf("no forecast can know how long it takes, or which of %s wins; what follows is if %s does",
		listIDs(e.Candidates), e.Candidates[0])})
	from, zero, prefix = e.Time, "elected", "elected "
	list(o.Steps[e.After:])
	return rows
}

// otherWinners has what follows an election for each candidate but the first, without the times.
func otherWinners(o autopilot.Outlook) (rows [][]string) {
	if o.Election == nil {
		return nil
	}
	course := func(o autopilot.Outlook) (steps []string) {
		for _, s := range o.Steps[o.Election.After:] {
			steps = append(steps, fmt.Sprintf("%s %s", s.Action, s.ID))
		}
		return steps
	}
	for _, id := range o.Election.Candidates {
		other, known := o.Election.Otherwise[id]
		if !known {
			continue
		}
		steps := cmp.Or(strings.Join(course(other), ", "), "no step")
		if len(course(o)) > 0 && slices.Equal(course(other), course(o)) {
			steps = "the same steps"
		}
		rows = append(rows, []string{string(id), fmt.Sprintf("%s; %s leads in the end", steps, other.End.Leader)})
	}
	return rows
}

// sentences makes a row of each.
func sentences(texts []string) (rows [][]string) {
	for _, text := range texts {
		rows = append(rows, []string{text})
	}
	return rows
}

func writeTimeline(w *bytes.Buffer, o autopilot.Outlook) {
	rows := timeline(o, "")
	if o.NoQuorum {
		w.WriteString("The responsive voters are no majority, so the cluster has no quorum.\n\n")
	} else if leader, _ := o.End.Server(o.End.Leader); leader.Stalled {
		w.WriteString("The leader stays stalled, so no write succeeds.\n\n")
	}
	if len(rows) == 0 {
		w.WriteString("Nothing will change.\n\n")
	}
	writeSection(w, "Steps", rows)
	writeSection(w, "If another wins", otherWinners(o))

	end := o.End
	writeHolds(w, end, end.Holds)

	var unhealthy, warnings [][]string
	for _, s := range end.Servers {
		if !s.Healthy {
			unhealthy = append(unhealthy, []string{string(s.ID), withValues(end.Config, s.Reason)})
		}
		if s.Warning != "" {
			warnings = append(warnings, []string{string(s.ID), s.Warning})
		}
	}
	writeSection(w, "Not healthy", unhealthy)
	writeSection(w, "Warnings", warnings)
	title, facts := "In the end", summary(end)
	if o.Election != nil {
		title += fmt.Sprintf(", if %s wins", o.Election.Candidates[0])
	}
	if o.NoQuorum {
		facts[0] = []string{"leader", "none"}
	}
	writeSection(w, title, facts)
	writeRisks(w, "Risks in the end", end.Risks)
	writeSection(w, "Assumed", sentences(o.Assumptions))
}

func summary(s autopilot.State) [][]string {
	tolerance := fmt.Sprint(s.FailureTolerance)
	if s.OptimisticFailureTolerance > s.FailureTolerance {
		tolerance += fmt.Sprintf(" (%d one at a time, as standbys step in)", s.OptimisticFailureTolerance)
	}
	rows := [][]string{
		{"leader", string(s.Leader)},
		{"voters", describe(s, s.With(autopilot.Voter))},
		{"non-voters", describe(s, s.With(autopilot.NonVoter))},
		{"failure tolerance", tolerance},
	}
	for _, z := range s.Zones {
		rows = append(rows, []string{"zone " + z.Name, fmt.Sprintf("%s; can lose %d", describe(s, z.Servers), z.FailureTolerance)})
	}
	if u := s.Upgrade; u.Reason != "" {
		rows = append(rows, []string{strings.TrimSpace("upgrade " + u.TargetVersion), fmt.Sprintf("%s: %s", u.Status, u.Reason)})
	}
	return rows
}

// describe lists servers, with what sets any of them apart.
func describe(s autopilot.State, ids []raft.ServerID) string {
	names := make([]string, len(ids))
	for i, id := range ids {
		srv, _ := s.Server(id)
		names[i] = string(id)
		if srv.NodeType == autopilot.TypeReadReplica || srv.NodeType == autopilot.TypeZoneExtraVoter {
			names[i] += fmt.Sprintf(" (%s)", srv.NodeType)
		}
		for _, mark := range marks(srv) {
			names[i] += fmt.Sprintf(" (%s)", mark)
		}
		switch {
		case srv.DiskHung:
			names[i] += " (disk hung)"
		case srv.Stalled:
			names[i] += " (stalled)"
		case srv.Backlogged:
			names[i] += " (backlogged)"
		}
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}
