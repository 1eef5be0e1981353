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

	"github.com/autopilot/autopilot"
	doc "github.com/autopilot/autopilot/internal/document"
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
	root, err := doc.Parse(r)
	if err != nil {
		return Cluster{}, err
	}
	c := Cluster{State: autopilot.State{Time: now, Config: autopilot.DefaultConfig()}}
	var leader, servers doc.Value
	err = root.Fields(
		doc.Key("config", func(v doc.Value) error { return readConfig(v, &c.State.Config) }),
		doc.Key("leader", func(v doc.Value) error { leader = v; return doc.Text(&c.State.Leader)(v) }),
		doc.Key("servers", func(v doc.Value) error { servers = v; return nil }),
	)
	switch {
	case err != nil:
		return Cluster{}, err
	case servers.Node == nil:
		return Cluster{}, root.Errorf(`"servers" is missing`)
	case leader.Node == nil:
		return Cluster{}, root.Errorf(`"leader" is missing`)
	}
	if err := c.readServers(servers); err != nil {
		return Cluster{}, err
	}
	switch s, found := c.State.Server(c.State.Leader); {
	case !found:
		return Cluster{}, leader.Errorf("%q is not among the servers", c.State.Leader)
	case s.Suffrage != autopilot.Voter:
		return Cluster{}, leader.Errorf("%q is no voter", c.State.Leader)
	}
	return c, nil
}

// ReadConfig reads a file that has the keys of a cluster file's config, and returns base with those set.
func ReadConfig(r io.Reader, base autopilot.Config) (autopilot.Config, error) {
	root, err := doc.Parse(r)
	if err == nil {
		err = readConfig(root, &base)
	}
	if err != nil {
		return autopilot.Config{}, err
	}
	return base, nil
}

func readConfig(v doc.Value, c *autopilot.Config) error {
	fields := []doc.Field{
		doc.Key("cleanup_dead_servers", doc.Boolean(&c.CleanupDeadServers)),
		doc.Key("min_quorum", doc.Integer(&c.MinQuorum)),
		doc.Key("last_contact_threshold", doc.Duration(&c.LastContactThreshold)),
		doc.Key("max_trailing_logs", doc.Natural(&c.MaxTrailingLogs)),
		doc.Key("server_stabilization_time", doc.Duration(&c.ServerStabilizationTime)),
		doc.Key("stale_grace", doc.Duration(&c.StaleGrace)),
		doc.Key("dead_server_threshold", doc.Duration(&c.DeadServerThreshold)),
		doc.Key("target_voters", doc.Integer(&c.TargetVoters)),
		doc.Key("zone_tag", doc.Optional(&c.ZoneTag)),
		doc.Key("upgrade_migration", doc.Boolean(&c.UpgradeMigration)),
		doc.Key("version_tag", doc.Optional(&c.VersionTag)),
		doc.Key("drained", doc.Texts(&c.Drained)),
		doc.Key("paused", doc.Boolean(&c.Paused)),
	}
	// The key to name is the last one that made the Config invalid. A later one may mend it.
	var culprit doc.Value
	for i, f := range fields {
		fields[i].Read = func(v doc.Value) error {
			if c.Validate() == nil || culprit.Node == nil {
				culprit = v
			}
			return f.Read(v)
		}
	}
	if err := v.Fields(fields...); err != nil {
		return err
	}
	if err := c.Validate(); err != nil {
		return cmp.Or(culprit, v).Errorf("%v", err)
	}
	return nil
}

func (c *Cluster) readServers(list doc.Value) error {
	ids, addresses := map[raft.ServerID]doc.Value{}, map[raft.ServerAddress]raft.ServerID{}
	err := list.Each(func(v doc.Value) error {
		s, err := c.readServer(v)
		if err != nil {
			return err
		}
		if first, twice := ids[s.ID]; twice {
			return v.Errorf("the ID %q is already that of %s, on line %d", s.ID, first.Path, first.Line)
		}
		if holder, taken := addresses[s.RaftAddress]; taken && s.RaftAddress != "" {
			return v.Errorf("%q and %q cannot both be at %q in raft's configuration; set raft_address, or suffrage: none",
				holder, s.ID, s.RaftAddress)
		}
		ids[s.ID], addresses[s.RaftAddress] = v, s.ID
		c.State.Servers = append(c.State.Servers, s)
		return nil
	})
	slices.SortFunc(c.State.Servers, func(a, b autopilot.ServerState) int { return cmp.Compare(a.ID, b.ID) })
	slices.Sort(c.Down)
	return err
}

func (c *Cluster) readServer(v doc.Value) (autopilot.ServerState, error) {
	s := autopilot.ServerState{Suffrage: autopilot.Voter}
	status, age := "alive", time.Hour
	var answering *bool
	err := v.Fields(
		doc.Key("id", doc.Text(&s.ID)),
		doc.Key("suffrage", doc.OneOf(&s.Suffrage, autopilot.Voter, autopilot.NonVoter, autopilot.NonMember)),
		doc.Key("status", doc.OneOf(&status, "alive", "unknown", "failed", "left", "stale")),
		doc.Key("answering", func(v doc.Value) error { answering = new(bool); return doc.Boolean(answering)(v) }),
		doc.Key("lag", doc.Natural(&s.Lag)),
		doc.Key("for", doc.Duration(&age)),
		doc.Key("address", doc.Text(&s.Address)),
		doc.Key("raft_address", doc.Text(&s.RaftAddress)),
		doc.Key("version", doc.Optional(&s.Version)),
		doc.Key("tags", doc.Tags(&s.Tags)),
		doc.Key("read_replica", doc.Boolean(&s.ReadReplica)),
		doc.Key("drain", doc.Boolean(&s.Drain)),
		doc.Key("leader_priority", doc.Integer(&s.LeaderPriority)),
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
		return s, v.Errorf(`"id" is missing`)
	case !member && s.Stale:
		return s, v.Errorf("%q is neither listed (status: stale) nor in raft (suffrage: none); leave it out", s.ID)
	case !member && s.RaftAddress != "":
		return s, v.Errorf("%q has a raft_address but is not in raft (suffrage: none)", s.ID)
	case leads && (!answers || s.Lag > 0):
		return s, v.Errorf("%q is the leader, which always answers and has no lag", s.ID)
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
