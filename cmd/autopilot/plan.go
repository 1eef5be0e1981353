package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/internal/document"
	"github.com/autopilot/autopilot/internal/foreign"
)

type planCommand struct {
	File   string   `arg:"" help:"A cluster file, the autopilot state that Consul or Vault prints, or - for standard input."`
	Config string   `placeholder:"FILE" help:"Settings to apply, in our words or as Consul or Vault prints them."`
	Set    []string `sep:"none" placeholder:"KEY=VALUE" help:"Suppose this setting. Repeatable."`
	jsonFlag
}

// load returns the text of a file, and what to call it in an error.
func (e *env) load(path string) (text []byte, name string, err error) {
	in, name, err := e.open(path)
	if err != nil {
		return nil, name, err
	}
	defer in.Close()
	if text, err = document.Load(in); err != nil {
		err = fmt.Errorf("%s: %w", name, err)
	}
	return text, name, err
}

// configured returns a Config with the settings of --config.
func (c planCommand) configured(e *env, config autopilot.Config) (autopilot.Config, error) {
	if c.Config == "" {
		return config, nil
	}
	text, name, err := e.load(c.Config)
	if err != nil {
		return config, err
	}
	if config, err = foreign.ReadConfig(text, config); err != nil {
		err = fmt.Errorf("%s: %w", name, err)
	}
	return config, err
}

// read takes a text for a report of Consul's or Vault's only if it is no cluster file.
func (c planCommand) read(e *env, text []byte, name string) (cluster clusterfile.Cluster, notes caveats, err error) {
	if cluster, err = clusterfile.Read(bytes.NewBuffer(text)); err == nil {
		cluster.State.Config, err = c.configured(e, cluster.State.Config)
		return cluster, notes, err
	}
	report, theirErr := foreign.Read(text)
	if errors.Is(theirErr, foreign.ErrNoReport) {
		theirErr = err
	}
	if theirErr != nil {
		return cluster, notes, fmt.Errorf("%s: %w", name, theirErr)
	}
	config, err := c.configured(e, report.Config())
	config = report.WithTags(config)
	cluster.State, cluster.Down = report.Facts(config)
	return cluster, caveats{report.Product(), report.Notes(config, c.Config != "")}, err
}

func (c planCommand) Run(e *env) error {
	file, name, err := e.load(c.File)
	if err != nil {
		return err
	}
	cluster, notes, err := c.read(e, file, name)
	if err == nil {
		cluster.State.Config, err = edited(cluster.State.Config, c.Set)
	}
	if err != nil {
		return err
	}
	outlook, err := cluster.Forecast(nil)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if c.JSON {
		return writePlanJSON(e.out, outlook, notes)
	}

	var text bytes.Buffer
	writeTimeline(&text, outlook)
	if cluster.State.Config.Paused {
		cluster.State.Config.Paused = false
		if outlook, err = cluster.Forecast(nil); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		text.WriteString("If it were resumed now:\n\n")
		writeTimeline(&text, outlook)
	}
	notes.write(&text)
	return e.show(&text)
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
	Risks                      []autopilot.Risk                     `json:"risks,omitempty"`
	caveats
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
		Steps: []stepJSON{}, Held: []holdJSON{}, Leader: end.Leader,
		Voters: end.With(autopilot.Voter), NonVoters: end.With(autopilot.NonVoter), FailureTolerance: end.FailureTolerance,
		OptimisticFailureTolerance: end.OptimisticFailureTolerance, Zones: end.Zones, Upgrade: end.Upgrade, Risks: end.Risks,
		NodeTypes: map[raft.ServerID]autopilot.NodeType{}, Warnings: map[raft.ServerID]string{}, caveats: notes,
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
	return writeJSON(w, p)
}

func timeline(o autopilot.Outlook) (rows [][]string) {
	for _, s := range o.Steps {
		at, what := "now", fmt.Sprintf("%s %s", s.Action, s.ID)
		if s.Time.After(o.Start) {
			at = "+" + s.Time.Sub(o.Start).Round(time.Millisecond).String()
		}
		if s.Address != "" {
			what += " at " + string(s.Address)
		}
		rows = append(rows, []string{at, what, s.Reason})
	}
	return rows
}

func writeTimeline(w *bytes.Buffer, o autopilot.Outlook) {
	rows := timeline(o)
	if o.NoQuorum {
		w.WriteString("The responsive voters are no majority, so the cluster has no quorum.\n\n")
	} else if leader, _ := o.End.Server(o.End.Leader); leader.Stalled {
		w.WriteString("The leader stays stalled, so no write succeeds.\n\n")
	}
	if len(rows) == 0 {
		w.WriteString("Nothing will change.\n\n")
	}
	writeSection(w, "Steps", rows)

	end := o.End
	writeHolds(w, end, end.Holds)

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
	writeRisks(w, "Risks in the end", end.Risks)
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
