package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
)

type planCommand struct {
	File string `arg:"" help:"A cluster file in YAML or JSON, or - for standard input."`
	JSON bool   `help:"Print JSON in place of the timeline."`
}

func (c planCommand) Run(s streams) error {
	in, name := s.in, "standard input"
	if c.File != "-" {
		f, err := os.Open(c.File)
		if err != nil {
			return err
		}
		defer f.Close()
		in, name = f, c.File
	}
	cluster, err := clusterfile.Read(in)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	outlook, err := cluster.Forecast(nil)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if c.JSON {
		return writePlanJSON(s.out, outlook)
	}

	var text bytes.Buffer
	writeTimeline(&text, outlook)
	if cluster.State.Config.Paused {
		cluster.State.Config.Paused = false
		if outlook, err = cluster.Forecast(nil); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		text.WriteString("\nIf it were resumed now:\n\n")
		writeTimeline(&text, outlook)
	}
	_, err = text.WriteTo(s.out)
	return err
}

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

func writePlanJSON(w io.Writer, o autopilot.Outlook) error {
	end := o.End
	p := planJSON{
		Steps: []stepJSON{}, Held: []holdJSON{}, Leader: end.Leader,
		Voters: end.With(autopilot.Voter), NonVoters: end.With(autopilot.NonVoter), FailureTolerance: end.FailureTolerance,
		OptimisticFailureTolerance: end.OptimisticFailureTolerance, Zones: end.Zones, Upgrade: end.Upgrade,
		NodeTypes: map[raft.ServerID]autopilot.NodeType{}, Warnings: map[raft.ServerID]string{},
	}
	for _, s := range end.Servers {
		if p.NodeTypes[s.ID] = s.NodeType; s.Warning != "" {
			p.Warnings[s.ID] = s.Warning
		}
	}
	for _, s := range o.Steps {
		p.Steps = append(p.Steps, stepJSON{s.Time.Sub(o.Start).Seconds(), s.Action, s.ID, s.Address, s.Reason})
	}
	for _, h := range end.Holds {
		p.Held = append(p.Held, holdJSON{h.Action, h.ID, h.Rule, h.Reason})
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(p)
}

func writeTimeline(w *bytes.Buffer, o autopilot.Outlook) {
	var rows [][]string
	for _, s := range o.Steps {
		at, what := "now", fmt.Sprintf("%s %s", s.Action, s.ID)
		if s.Time.After(o.Start) {
			at = "+" + s.Time.Sub(o.Start).String()
		}
		if s.Address != "" {
			what += " at " + string(s.Address)
		}
		rows = append(rows, []string{at, what, s.Reason})
	}
	if len(rows) == 0 {
		w.WriteString("Nothing will change.\n\n")
	}
	writeSection(w, "Steps", rows)

	end := o.End
	rows = nil
	for _, h := range end.Holds {
		rows = append(rows, []string{fmt.Sprintf("%s %s", h.Action, h.ID), string(h.Rule), h.Reason})
	}
	writeSection(w, "Held", rows)

	var unhealthy, warnings [][]string
	for _, s := range end.Servers {
		if !s.Healthy {
			unhealthy = append(unhealthy, []string{string(s.ID), s.Reason})
		}
		if s.Warning != "" {
			warnings = append(warnings, []string{string(s.ID), s.Warning})
		}
	}
	writeSection(w, "Not healthy", unhealthy)
	writeSection(w, "Warnings", warnings)
	writeSection(w, "In the end", summary(end))
	w.Truncate(w.Len() - 1)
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

// writeSection writes a table under a title, or nothing if it has no rows.
func writeSection(w *bytes.Buffer, title string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	w.WriteString(title + "\n")
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i := range row {
			row[i] = plain(row[i])
		}
		_, _ = io.WriteString(table, "  "+strings.Join(row, "\t")+"\n") // a bytes.Buffer does not fail
	}
	_ = table.Flush()
	w.WriteString("\n")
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
		if srv.Draining {
			names[i] += " (draining)"
		}
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}
