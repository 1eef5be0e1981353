package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
)

type forecastCommand struct {
	Stop       []raft.ServerID `placeholder:"ID" help:"Suppose that these servers stop."`
	StayListed bool            `help:"Suppose that the Delegate goes on listing those as it does now."`
	Add        []string        `placeholder:"ID[,KEY=VALUE]" help:"Suppose new servers, as in d,zone=a,version=2.0.0. Repeatable."`
	Set        []string        `sep:"none" placeholder:"KEY=VALUE" help:"Suppose this setting. Repeatable."`
	jsonFlag
}

func (c forecastCommand) Run(e *env, client *source) error {
	whatIf, err := c.whatIf(e, client)
	if err != nil {
		return err
	}
	outlook, err := client.Forecast(e.ctx, whatIf)
	if err != nil {
		return err
	}
	if c.JSON {
		return writePlanJSON(e.out, outlook, client.caveats())
	}
	var w bytes.Buffer
	writeTimeline(&w, outlook)
	client.caveats().write(&w)
	return e.show(&w)
}

func (c forecastCommand) whatIf(e *env, client *source) (autopilot.WhatIf, error) {
	w := autopilot.WhatIf{Stop: trimIDs(c.Stop), StayListed: c.StayListed}
	if len(c.Set)+len(c.Add) == 0 {
		return w, nil
	}
	stored, err := client.Config(e.ctx)
	if err == nil && len(c.Set) > 0 {
		stored.Config, err = withSettings(stored.Config, c.Set)
		w.Config = &stored.Config
	}
	if err == nil {
		w.Add, err = newServers(c.Add, stored.Config)
	}
	return w, err
}

// newServers reads the items of --add. An ID begins a server, and each KEY=VALUE describes the last one.
func newServers(items []string, c autopilot.Config) (servers []autopilot.Server, err error) {
	for _, item := range items {
		key, value, describes := strings.Cut(strings.TrimSpace(item), "=")
		switch {
		case !describes && strings.ReplaceAll(key, "-", "_") == "read_replica":
			err = errors.New("write read_replica=true")
		case !describes:
			servers = append(servers, autopilot.Server{ID: raft.ServerID(key), Status: autopilot.StatusAlive, Tags: map[string]string{}})
		case len(servers) == 0:
			err = errors.New("a server's ID must come first")
		default:
			err = setField(&servers[len(servers)-1], c, key, value)
		}
		if err != nil {
			return nil, fmt.Errorf("--add %q: %w", item, err)
		}
	}
	return servers, nil
}

func setField(s *autopilot.Server, c autopilot.Config, key, value string) (err error) {
	if tag, isTag := strings.CutPrefix(key, "tags."); isTag {
		s.Tags[tag] = value
		return nil
	}
	switch strings.ReplaceAll(key, "-", "_") {
	case "address":
		s.Address = raft.ServerAddress(value)
	case "zone":
		s.Tags[c.ZoneTag] = value
		if c.ZoneTag == "" {
			return errors.New("the cluster has no zones, as zone_tag is not set")
		}
	case "version":
		s.Version = value
		if c.VersionTag != "" {
			s.Tags[c.VersionTag] = value
		}
	case "read_replica":
		s.ReadReplica, err = strconv.ParseBool(value)
		if err != nil {
			return errors.New("it must be true or false")
		}
	case "leader_priority":
		s.LeaderPriority, err = strconv.Atoi(value)
		if err != nil {
			return errors.New("it must be a whole number")
		}
	default:
		return errors.New("the keys are zone, version, address, read_replica, leader_priority and tags.NAME")
	}
	return nil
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
	Election                   *electionJSON                        `json:"election,omitempty"`
	Assumptions                []string                             `json:"assumptions,omitempty"`
	caveats
}

type electionJSON struct {
	At         float64                       `json:"at"`
	After      int                           `json:"after"` // so many of the steps
	Candidates []raft.ServerID               `json:"candidates"`
	Otherwise  map[raft.ServerID]outcomeJSON `json:"otherwise,omitempty"`
}

// An outcomeJSON is what happens if another candidate wins.
type outcomeJSON struct {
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
		p.Election = &electionJSON{e.Time.Sub(o.Start).Seconds(), e.After, e.Candidates, map[raft.ServerID]outcomeJSON{}}
		for id, other := range e.Otherwise {
			p.Election.Otherwise[id] = outcomeJSON{stepsJSON(other), other.End.Leader, other.End.With(autopilot.Voter)}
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
		quorum.List(e.Candidates), e.Candidates[0])})
	from, zero, prefix = e.Time, "elected", "elected "
	list(o.Steps[e.After:])
	return rows
}

// otherWinners has what follows an election for each candidate but the first, without the times.
func otherWinners(o autopilot.Outlook) (rows [][]string) {
	if o.Election == nil {
		return nil
	}
	stepsAfter := func(o autopilot.Outlook) (steps []string) {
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
		steps := cmp.Or(strings.Join(stepsAfter(other), ", "), "no step")
		if len(stepsAfter(o)) > 0 && slices.Equal(stepsAfter(other), stepsAfter(o)) {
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
	if s.OptimisticFailureTolerance > s.FailureTolerance && s.FailureTolerance > 0 { // at 0, no standby could step in after a loss
		tolerance += fmt.Sprintf(" (%d one at a time, as standbys step in)", s.OptimisticFailureTolerance)
	}
	rows := [][]string{
		{"leader", string(s.Leader)},
		{"voters", listServers(s, s.With(autopilot.Voter))},
		{"non-voters", listServers(s, s.With(autopilot.NonVoter))},
		{"failure tolerance", tolerance},
	}
	for _, z := range s.Zones {
		rows = append(rows, []string{"zone " + z.Name, fmt.Sprintf("%s; can lose %d", listServers(s, z.Servers), z.FailureTolerance)})
	}
	if u := s.Upgrade; u.Reason != "" {
		rows = append(rows, []string{strings.TrimSpace("upgrade " + u.TargetVersion), fmt.Sprintf("%s: %s", u.Status, u.Reason)})
	}
	return rows
}

// listServers lists servers, with what sets any of them apart.
func listServers(s autopilot.State, ids []raft.ServerID) string {
	names := make([]string, len(ids))
	for i, id := range ids {
		srv, _ := s.Server(id)
		names[i] = string(id)
		if srv.NodeType == autopilot.TypeReadReplica || srv.NodeType == autopilot.TypeZoneExtraVoter {
			names[i] += fmt.Sprintf(" (%s)", srv.NodeType)
		}
		for _, mark := range maintenanceMarks(srv) {
			names[i] += fmt.Sprintf(" (%s)", mark)
		}
		switch {
		case srv.DiskHung:
			names[i] += " (disk hung)"
		case srv.Stalled:
			names[i] += " (stalled)"
		case srv.Backlogged:
			names[i] += " (backlogged)"
		case srv.SlowDisk:
			names[i] += " (slow disk)"
		}
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}
