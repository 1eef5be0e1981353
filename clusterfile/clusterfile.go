// Package clusterfile reads a cluster described in YAML or JSON, for autopilot.Forecast.
//
//	config: {min_quorum: 3, stale_grace: 30s}
//	leader: a
//	servers:
//	  - id: a
//	  - id: b
//	  - id: c
//	    status: failed
//	    for: 2m
//
// docs/cluster-file.md has every key. An error is one line that names the place.
package clusterfile

import (
	"cmp"
	"io"
	"slices"
	"time"

	"github.com/hashicorp/raft"
	"go.yaml.in/yaml/v3"

	"github.com/autopilot/autopilot"
)

// Cluster is the content of a cluster file.
type Cluster struct {
	// State has the facts of each server, at an arbitrary Time.
	State autopilot.State
	// Down has the servers that do not answer, wherever they are asked.
	Down []raft.ServerID
}

// Forecast tells what will happen to the cluster if nothing else changes. A nil Promoter is the
// built-in one.
func (c Cluster) Forecast(p autopilot.Promoter) (autopilot.Outlook, error) {
	return autopilot.Forecast(c.State, p, c.Down...)
}

// now is the time of every file, so that equal files give equal forecasts.
var now = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// Read reads a cluster file of at most 64 MiB.
func Read(r io.Reader) (Cluster, error) {
	root, err := parse(r)
	if err != nil {
		return Cluster{}, err
	}
	c := Cluster{State: autopilot.State{Time: now, Config: autopilot.DefaultConfig()}}
	var leader, servers value
	err = root.fields(
		field{"config", func(v value) error { return readConfig(v, &c.State.Config) }},
		field{"leader", func(v value) error { leader = v; return text(&c.State.Leader)(v) }},
		field{"servers", func(v value) error { servers = v; return nil }},
	)
	switch {
	case err != nil:
		return Cluster{}, err
	case servers.Node == nil:
		return Cluster{}, root.errorf(`"servers" is missing`)
	case leader.Node == nil:
		return Cluster{}, root.errorf(`"leader" is missing`)
	}
	if err := c.readServers(servers); err != nil {
		return Cluster{}, err
	}
	switch s, found := c.State.Server(c.State.Leader); {
	case !found:
		return Cluster{}, leader.errorf("%q is not among the servers", c.State.Leader)
	case s.Suffrage != autopilot.Voter:
		return Cluster{}, leader.errorf("%q is no voter", c.State.Leader)
	}
	return c, nil
}

// ReadConfig reads a file that has the keys of a cluster file's config, and returns base with those set.
func ReadConfig(r io.Reader, base autopilot.Config) (autopilot.Config, error) {
	root, err := parse(r)
	if err == nil {
		err = readConfig(root, &base)
	}
	if err != nil {
		return autopilot.Config{}, err
	}
	return base, nil
}

func readConfig(v value, c *autopilot.Config) error {
	fields := []field{
		{"cleanup_dead_servers", boolean(&c.CleanupDeadServers)},
		{"min_quorum", integer(&c.MinQuorum)},
		{"last_contact_threshold", duration(&c.LastContactThreshold)},
		{"max_trailing_logs", natural(&c.MaxTrailingLogs)},
		{"server_stabilization_time", duration(&c.ServerStabilizationTime)},
		{"stale_grace", duration(&c.StaleGrace)},
		{"dead_server_threshold", duration(&c.DeadServerThreshold)},
		{"target_voters", integer(&c.TargetVoters)},
		{"zone_tag", optional(&c.ZoneTag)},
		{"upgrade_migration", boolean(&c.UpgradeMigration)},
		{"version_tag", optional(&c.VersionTag)},
		{"drained", texts(&c.Drained)},
		{"paused", boolean(&c.Paused)},
	}
	// The key to name is the last one that made the Config invalid. A later one may mend it.
	var culprit value
	for i, f := range fields {
		fields[i].read = func(v value) error {
			if c.Validate() == nil || culprit.Node == nil {
				culprit = v
			}
			return f.read(v)
		}
	}
	if err := v.fields(fields...); err != nil {
		return err
	}
	if err := c.Validate(); err != nil {
		return cmp.Or(culprit, v).errorf("%v", err)
	}
	return nil
}

func (c *Cluster) readServers(list value) error {
	if list.Kind != yaml.SequenceNode {
		return list.errorf("expected a list")
	}
	ids, addresses := map[raft.ServerID]value{}, map[raft.ServerAddress]raft.ServerID{}
	for i := range list.Content {
		v := list.item(i)
		s, err := c.readServer(v)
		if err != nil {
			return err
		}
		if first, twice := ids[s.ID]; twice {
			return v.errorf("the ID %q is already that of %s, on line %d", s.ID, first.path, first.Line)
		}
		if holder, taken := addresses[s.RaftAddress]; taken && s.RaftAddress != "" {
			return v.errorf("%q and %q cannot both be at %q in raft's configuration; set raft_address, or suffrage: none",
				holder, s.ID, s.RaftAddress)
		}
		ids[s.ID], addresses[s.RaftAddress] = v, s.ID
		c.State.Servers = append(c.State.Servers, s)
	}
	slices.SortFunc(c.State.Servers, func(a, b autopilot.ServerState) int { return cmp.Compare(a.ID, b.ID) })
	slices.Sort(c.Down)
	return nil
}

func (c *Cluster) readServer(v value) (autopilot.ServerState, error) {
	s := autopilot.ServerState{Suffrage: autopilot.Voter}
	status, age := "alive", time.Hour
	var answering *bool
	err := v.fields(
		field{"id", text(&s.ID)},
		field{"suffrage", oneOf(&s.Suffrage, autopilot.Voter, autopilot.NonVoter, autopilot.NonMember)},
		field{"status", oneOf(&status, "alive", "unknown", "failed", "left", "stale")},
		field{"answering", func(v value) error { answering = new(bool); return boolean(answering)(v) }},
		field{"lag", natural(&s.Lag)},
		field{"for", duration(&age)},
		field{"address", text(&s.Address)},
		field{"raft_address", text(&s.RaftAddress)},
		field{"version", optional(&s.Version)},
		field{"tags", tags(&s.Tags)},
		field{"read_replica", boolean(&s.ReadReplica)},
		field{"drain", boolean(&s.Drain)},
		field{"leader_priority", integer(&s.LeaderPriority)},
	)
	if err != nil {
		return s, err
	}
	if s.Stale = status == "stale"; !s.Stale {
		_ = s.Status.UnmarshalText([]byte(status)) // oneOf has checked it
	}
	member, leads := s.Suffrage != autopilot.NonMember, s.ID == c.State.Leader
	answers := leads || status != "failed" && status != "left"
	if answering != nil {
		answers = *answering
	}
	switch {
	case s.ID == "":
		return s, v.errorf(`"id" is missing`)
	case !member && s.Stale:
		return s, v.errorf("%q is neither listed (status: stale) nor in raft (suffrage: none); leave it out", s.ID)
	case !member && s.RaftAddress != "":
		return s, v.errorf("%q has a raft_address but is not in raft (suffrage: none)", s.ID)
	case leads && (!answers || s.Lag > 0):
		return s, v.errorf("%q is the leader, which always answers and has no lag", s.ID)
	}

	s.Address = cmp.Or(s.Address, raft.ServerAddress(s.ID+":8300"))
	if member {
		s.RaftAddress = cmp.Or(s.RaftAddress, s.Address)
	}
	if leads {
		s.OwnAddress = s.Address
	}
	if !answers {
		c.Down = append(c.Down, s.ID)
	}
	s.Answering = answers && (leads || s.RaftAddress == s.Address)
	s.Lagging = s.Lag > c.State.Config.MaxTrailingLogs
	since := now.Add(-age)
	s.HealthySince, s.SilentSince, s.StaleSince = since, since, since // Forecast keeps those that apply
	return s, nil
}
