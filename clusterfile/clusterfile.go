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
// The README beside this package has every key. An error is one line that names the place.
package clusterfile

import (
	"io"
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

// Read reads a cluster file, within the limits that docs/guarantees.md states.
func Read(r io.Reader) (Cluster, error) {
	root, err := doc.File.Parse(r)
	if err != nil {
		return Cluster{}, err
	}
	c := Cluster{State: autopilot.State{Time: now, Config: autopilot.DefaultConfig()}}
	var leader, servers, blocked doc.Value
	err = root.Fields(
		doc.Key("config", c.readConfig),
		doc.Key("leader", func(v doc.Value) error { leader = v; return doc.Text(&c.State.Leader)(v) }),
		doc.Key("servers", func(v doc.Value) error { servers = v; return nil }),
		doc.Key("term", doc.Natural(&c.State.Term)),
		doc.Key("led_for", ago(&c.State.Elected)),
		doc.Key("last_leader", doc.Text(&c.State.LastLeader)),
		doc.Key("busy", doc.Boolean(&c.State.Busy)),
		doc.Key("replies_identified", doc.Boolean(&c.State.RepliesIdentified)),
		doc.Key("problem", doc.Verbatim(&c.State.Problem)),
		doc.Key("blocked", func(v doc.Value) error { blocked = v; return nil }),
	)
	switch {
	case err != nil:
		return Cluster{}, err
	case !servers.Given():
		return Cluster{}, root.Errorf(`"servers" is missing`)
	case !leader.Given():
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
	if blocked.Given() {
		if err := blocked.EachOf(5*doc.MaxItems, c.readBlocked); err != nil {
			return Cluster{}, err
		}
	}
	return c, nil
}

func (c *Cluster) readConfig(v doc.Value) error {
	err := readConfig(v, &c.State.Config)
	if err == nil && len(c.State.Config.Reserved) > 0 {
		return v.Errorf("a cluster file has no date to go with an expiry; leave out reserved, and give the server a reserved_for")
	}
	return err
}

// ago reads how long ago something began.
func ago(to *time.Time) func(doc.Value) error {
	return relativeTime(to, func(d time.Duration) time.Time { return now.Add(-d) })
}

// relativeTime reads a duration, and stores the time that it stands for.
func relativeTime(to *time.Time, at func(time.Duration) time.Time) func(doc.Value) error {
	return func(v doc.Value) error {
		var d time.Duration
		err := doc.Duration(&d)(v)
		*to = at(d)
		return err
	}
}

func (c *Cluster) readBlocked(v doc.Value) error {
	var h autopilot.Hold
	err := v.Fields(
		doc.Key("action", doc.OneOf(&h.Action, autopilot.ActionAdd, autopilot.ActionReaddress, autopilot.ActionPromote,
			autopilot.ActionDemote, autopilot.ActionTransfer, autopilot.ActionRemove, autopilot.ActionResign)),
		doc.Key("id", doc.Text(&h.ID)),
		doc.Key("rule", doc.OneOf(&h.Rule, autopilot.RuleDelegate, autopilot.RuleHook, autopilot.RuleRetry, autopilot.RuleLeader)),
		doc.Key("reason", doc.Verbatim(&h.Reason)),
		doc.Key("ends_in", relativeTime(&h.Until, now.Add)),
	)
	switch _, found := c.State.Server(h.ID); {
	case err != nil:
		return err
	case h.Action == "" || h.Rule == "" || h.Reason == "":
		return v.Errorf(`it needs an "action", a "rule" and a "reason"`)
	case h.ID != "" && !found:
		return v.Errorf("%q is not among the servers", h.ID)
	case (h.Action == autopilot.ActionResign) != (h.Rule == autopilot.RuleLeader):
		return v.Errorf(`the action "resign" and the rule "leader" go only with each other`)
	}
	c.State.Blocked = append(c.State.Blocked, h)
	return nil
}

// ReadConfig reads a file that has the keys of a cluster file's config, and returns base with those set.
// It takes Consul's and Vault's names for them too.
func ReadConfig(r io.Reader, base autopilot.Config) (autopilot.Config, error) {
	root, err := doc.File.Parse(r)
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
		doc.Key("dead_replica_threshold", doc.Duration(&c.DeadReplicaThreshold)),
		doc.Key("stall_threshold", doc.Duration(&c.StallThreshold)),
		doc.Key("target_voters", doc.Integer(&c.TargetVoters)),
		doc.Key("zone_tag", doc.Optional(&c.ZoneTag)),
		doc.Key("upgrade_migration", doc.Boolean(&c.UpgradeMigration)),
		doc.Key("version_tag", doc.Optional(&c.VersionTag)),
		doc.Key("drained", doc.Texts(&c.Drained)),
		doc.Key("retired", doc.Texts(&c.Retired)),
		doc.Key("reserved", reservations(&c.Reserved)),
		doc.Key("paused", doc.Boolean(&c.Paused)),

		// The names of Consul and Vault.
		doc.Key("dead_server_last_contact_threshold", doc.Duration(&c.DeadServerThreshold)).AliasOf("dead_server_threshold"),
		doc.Key("redundancy_zone_tag", doc.Optional(&c.ZoneTag)).AliasOf("zone_tag"),
		doc.Key("disable_upgrade_migration", doc.Negated(&c.UpgradeMigration)).AliasOf("upgrade_migration"),
		doc.Key("upgrade_version_tag", doc.Optional(&c.VersionTag)).AliasOf("version_tag"),
	}
	// The key to name is the last one that made the Config invalid. A later one may mend it.
	var culprit doc.Value
	for i, f := range fields {
		fields[i].Read = func(v doc.Value) error {
			if c.Validate() == nil || !culprit.Given() {
				culprit = v
			}
			return f.Read(v)
		}
	}
	if err := v.Settings(fields...); err != nil {
		return err
	}
	if err := c.Validate(); err != nil {
		if !culprit.Given() {
			culprit = v
		}
		return culprit.Errorf("%v", err)
	}
	return nil
}

func reservations(to *[]autopilot.Reservation) func(doc.Value) error {
	return func(list doc.Value) error {
		*to = nil
		return list.Each(func(v doc.Value) error {
			var r autopilot.Reservation
			err := v.Fields(doc.Key("id", doc.Text(&r.ID)), doc.Key("until", date(&r.Until)), doc.Key("holder", doc.Verbatim(&r.Holder)))
			*to = append(*to, r)
			return err
		})
	}
}

func date(to *time.Time) func(doc.Value) error {
	return func(v doc.Value) error {
		var text string
		err := doc.Text(&text)(v)
		if err == nil && to.UnmarshalText([]byte(text)) != nil {
			return v.Errorf("%q is no time such as 2030-01-02T15:04:05Z", text)
		}
		return err
	}
}
