package foreign

import (
	"cmp"
	"fmt"
	"maps"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
)

// Config returns our defaults, with what the servers show of the cluster's own settings.
func (r *Report) Config() autopilot.Config {
	c := autopilot.DefaultConfig()
	c.UpgradeMigration = r.upgrading
	if r.product == vault {
		c.LastContactThreshold = 10 * time.Second // its default, as its servers report only every few seconds
	}
	return r.WithTags(c)
}

// WithTags names tags for the servers' zones and upgrade versions, if they have any and c names none.
func (r *Report) WithTags(c autopilot.Config) autopilot.Config {
	for _, s := range r.servers {
		if s.zone != "" {
			c.ZoneTag = cmp.Or(c.ZoneTag, "redundancy_zone")
		}
		if s.newVersion != "" && s.newVersion != s.version {
			c.VersionTag = cmp.Or(c.VersionTag, "upgrade_version")
		}
	}
	return c
}

// Facts returns a State for autopilot.Forecast under the cluster's settings, and the servers that are down.
func (r *Report) Facts(c autopilot.Config) (s autopilot.State, down []raft.ServerID) {
	leader := r.find(r.leader)
	s = autopilot.State{Time: cmp.Or(r.time, time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)), Config: c, Leader: r.leader, Term: leader.term}
	for _, from := range r.servers {
		srv := autopilot.ServerState{
			Server: r.record(from, c), Suffrage: autopilot.NonVoter, Stale: from.status == "none" && from.role != "none",
			Term: from.term, LastIndex: from.index, Lag: leader.index - min(from.index, leader.index),
		}
		if from.votes() {
			srv.Suffrage = autopilot.Voter
		} else if from.role == "none" {
			srv.Suffrage = autopilot.NonMember
		}

		// Their verdict stands, and the figures only tell why. Consul keeps the last figures of a server that is gone.
		heard := from.lastContact >= 0 && from.lastContact <= c.LastContactThreshold && from.status == "alive"
		srv.Lagging = !from.healthy && heard && (srv.Term != s.Term || srv.Lag > c.MaxTrailingLogs)
		srv.Answering = from.healthy || srv.Lagging || from.id == r.leader
		r.setClocks(&srv, from, s.Time)
		if !srv.Answering && (from.role != "none" || !heard) {
			down = append(down, srv.ID)
		}
		s.Servers = append(s.Servers, srv)
	}
	return s, down
}

func (r *Report) record(from server, c autopilot.Config) autopilot.Server {
	s := autopilot.Server{
		ID: from.id, Address: from.address, Version: from.version, Tags: map[string]string{},
		ReadReplica: from.readReplica || from.nodeType == "read-replica" || from.nodeType == "non-voter",
	}
	maps.Copy(s.Tags, from.meta)
	if c.ZoneTag != "" && from.zone != "" {
		s.Tags[c.ZoneTag] = from.zone
	}
	if c.VersionTag != "" {
		s.Tags[c.VersionTag] = cmp.Or(from.newVersion, s.Tags[c.VersionTag], from.version)
	}
	switch {
	case from.status == "failed":
		s.Status = autopilot.StatusFailed
	case from.status == "left":
		s.Status = autopilot.StatusLeft
	case from.status == "alive" && r.product == consul: // Vault says so of a silent server too, until it would remove it
		s.Status = autopilot.StatusAlive
	}
	return s
}

// setClocks leaves zero, which means now, the clocks that the report does not tell.
func (r *Report) setClocks(srv *autopilot.ServerState, from server, now time.Time) {
	since := now // of its health or its lack of it
	switch {
	case r.time.IsZero() && from.healthy && from.votes():
		since = now.Add(-time.Hour)
	case !r.time.IsZero() && !from.stableSince.IsZero() && from.stableSince.Before(now) && (from.healthy || r.product == consul):
		since = from.stableSince
	}
	if from.lastContact >= 0 {
		srv.LastContact = now.Add(-from.lastContact)
	}
	if srv.Answering {
		srv.HealthySince, srv.UnresponsiveSince = since, since
		return
	}
	srv.SilentSince = since
	if srv.LastContact.After(since) {
		srv.LastContact = since
	} else if !srv.LastContact.IsZero() {
		srv.SilentSince = srv.LastContact
	}
}

// State returns the facts with all that follows from them, as a leader of ours would show it.
func (r *Report) State(c autopilot.Config) (autopilot.State, error) {
	facts, down := r.Facts(c)
	facts.Config.Paused = true // the end of the forecast is then the same cluster, at most some time later
	outlook, err := autopilot.Forecast(facts, nil, down...)
	s := outlook.End
	s.Time, s.Config, s.Holds = facts.Time, c, []autopilot.Hold{}
	spare := -quorum.Majority(len(s.With(autopilot.Voter))) // counted again, as the pause was only supposed
	for i := range s.Servers {
		srv := &s.Servers[i]
		srv.Stable = srv.Stable && !srv.StableAt.After(s.Time)
		if srv.Healthy && (srv.Suffrage == autopilot.Voter || srv.Eligible && !srv.Draining && !c.Paused) {
			spare++
		}
	}
	s.OptimisticFailureTolerance = max(0, spare)
	return s, err
}

// Forecast is Autopilot.ForecastIf, for a cluster whose own settings are c.
func (r *Report) Forecast(c autopilot.Config, w autopilot.WhatIf) (autopilot.Outlook, error) {
	s, err := r.State(c)
	if err != nil {
		return autopilot.Outlook{}, err
	}
	config := *cmp.Or(w.Config, &c)
	config.Paused, w.Config = false, &config
	_, down := r.Facts(c)
	return autopilot.ForecastIf(s, nil, w, down...)
}

// Product returns "Consul" or "Vault".
func (r *Report) Product() string { return r.product }

// Notes say what the report does not tell, and what is supposed in its place.
func (r *Report) Notes(c autopilot.Config, settingsKnown bool) []string {
	p := r.product
	notes := []string{
		fmt.Sprintf("Any step, hold or forecast is what our rules would do, not what %s will do.", p),
		fmt.Sprintf("Health is %s's own verdict, so a server that has only just stopped may still count as healthy.", p),
		fmt.Sprintf("%s does not tell of stalled disks, backlogs, or what its autopilot has done or holds back.", p),
	}
	add := func(applies bool, format string, args ...any) {
		if applies {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	add(r.time.IsZero(), "A file does not tell when it was made. Healthy voters count as stable, and other clocks start now or at the last contact.")
	add(!settingsKnown, "Its settings are not in the file, so our defaults apply, with last_contact_threshold %s. Give them with --config.", c.LastContactThreshold)
	add(settingsKnown, "Our defaults stand in for the settings that %s lacks, and for a min_quorum of 0.", p)
	add(p == vault, `Vault calls a silent server "alive" until it would remove it, so that counts as "unknown". One that is just back may count as stable.`)
	add(r.brief, "Consul's health report has no zones, tags or read replicas, so any non-voter counts as one that may vote.")
	add(!r.find(r.leader).healthy, "%s calls its leader unhealthy. It counts as answering, and as healthy from now on.", p)
	for _, s := range r.servers {
		add(s.name != "" && s.name != string(s.id), "%s is the server named %s.", s.id, s.name)
	}
	return notes
}
