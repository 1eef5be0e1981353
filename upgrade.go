package autopilot

import (
	"fmt"
	"slices"

	"github.com/hashicorp/go-version"
	"github.com/hashicorp/raft"
)

// Upgrade is how far the votes have moved to the highest version.
type Upgrade struct {
	Status UpgradeStatus `json:"status"`
	// Reason says what the migration is doing or waiting for, or why there is none.
	Reason string `json:"reason,omitempty"`
	// TargetVersion is the highest version among the servers that may vote.
	TargetVersion string `json:"target_version,omitempty"`
	// New and Old are the members on that version or above, and below it. One whose version is not
	// known is in neither.
	New []raft.ServerID `json:"new,omitempty"`
	Old []raft.ServerID `json:"old,omitempty"`
}

// UpgradeStatus is a stage of an upgrade, in the words of Consul and Vault.
type UpgradeStatus string

// The stages of an upgrade.
const (
	UpgradeDisabled           UpgradeStatus = "disabled"
	UpgradeIdle               UpgradeStatus = "idle"             // no member is on an old version
	UpgradeAwaitNewVoters     UpgradeStatus = "await-new-voters" // too few new servers to take the votes
	UpgradePromoting          UpgradeStatus = "promoting"
	UpgradeDemoting           UpgradeStatus = "demoting"
	UpgradeLeaderTransfer     UpgradeStatus = "leader-transfer"
	UpgradeAwaitNewServers    UpgradeStatus = "await-new-servers"    // the votes have moved; the new servers are fewer than the old
	UpgradeAwaitServerRemoval UpgradeStatus = "await-server-removal" // the old servers can go
)

// moving reports whether votes are on their way to the new version just now.
func (u *Upgrade) moving() bool {
	return u.Status == UpgradePromoting || u.Status == UpgradeDemoting || u.Status == UpgradeLeaderTransfer
}

// outgoing reports whether the server is on a version that votes are moving away from.
func (u *Upgrade) outgoing(id raft.ServerID) bool { return u.moving() && slices.Contains(u.Old, id) }

// A parsedVersion keeps the work of parsing from pass to pass.
type parsedVersion struct {
	text  string
	value *version.Version // nil if it is not known
}

func versionText(c *Config, srv *ServerState) string {
	if c.VersionTag != "" {
		return srv.Tags[c.VersionTag]
	}
	return srv.Version
}

// parseVersion returns the version of srv under c. It parses only a text that has changed.
func parseVersion(c *Config, srv *ServerState) parsedVersion {
	text := versionText(c, srv)
	if text == srv.version.text {
		return srv.version
	}
	value, _ := version.NewVersion(text) // nil if it does not parse
	return parsedVersion{text, value}
}

// noteVersion takes up a new version of srv, with a warning if it does not parse.
func noteVersion(c *Config, srv *ServerState) {
	v := parseVersion(c, srv)
	if srv.version, srv.Warning = v, ""; v.value == nil && v.text != "" {
		srv.Warning = fmt.Sprintf("its version %q does not parse, so it counts as not known", v.text)
	}
}

type generation int8

const (
	unknownGeneration generation = iota
	oldGeneration
	newGeneration
)

// A migration is the built-in Promoter's view of an upgrade.
type migration struct {
	Upgrade
	generations []generation // by position in State.Servers; nil without a migration
	ready       bool         // the new servers can take every vote
}

// rightVersion reports whether the version of a server speaks for its having a vote. Until the new
// servers are ready the voters stay, whatever they run, so an upgrade in place moves no vote. A
// version that is not known neither costs a vote nor wins one.
func (m *migration) rightVersion(i int, srv *ServerState) bool {
	switch {
	case m.generations == nil:
		return true
	case !m.ready:
		return srv.voter() || m.generations[i] != newGeneration
	case srv.voter():
		return m.generations[i] != oldGeneration
	default:
		return m.generations[i] == newGeneration
	}
}

func planMigration(s *State, size int) (m migration) {
	m.Status = UpgradeDisabled
	if !s.Config.UpgradeMigration {
		return m
	}
	if size == 0 {
		m.Reason = "UpgradeMigration needs a number of voters to move: set TargetVoters or ZoneTag"
		return m
	}
	m.sort(s)
	shortfall := m.shortfall(s, size)
	m.ready = shortfall == ""

	oldVoters, oldLeader := 0, false
	for i, g := range m.generations {
		if srv := &s.Servers[i]; g == oldGeneration && srv.voter() {
			oldVoters, oldLeader = oldVoters+1, oldLeader || srv.ID == s.Leader
		}
	}
	switch {
	case len(m.Old) == 0:
		m.Status = UpgradeIdle
	case oldVoters == 0 && len(m.New) < len(m.Old):
		m.Status, m.Reason = UpgradeAwaitNewServers, "the votes have moved; add new servers until they are as many as the old ones"
	case oldVoters == 0:
		m.Status, m.Reason = UpgradeAwaitServerRemoval, "the votes have moved; the old servers can be taken off the list"
	case !m.ready:
		m.Status, m.Reason = UpgradeAwaitNewVoters, shortfall
	case countVotes(s).voters <= size:
		m.Status, m.Reason = UpgradePromoting, "new servers get votes as they become stable"
	case oldVoters == 1 && oldLeader:
		m.Status, m.Reason = UpgradeLeaderTransfer, "the leader is the last old voter, and hands over"
	default:
		m.Status, m.Reason = UpgradeDemoting, "an old server gives up its vote"
	}
	return m
}

// sort finds the target version, and which members are on it.
func (m *migration) sort(s *State) {
	var target parsedVersion
	compared := map[string]bool{} // comparing is slow, and versions are few
	for i := range s.Servers {
		srv := &s.Servers[i]
		v := parseVersion(&s.Config, srv)
		if v.value == nil || compared[v.text] || !srv.member() || !srv.Eligible || !srv.voter() && !srv.welcome() {
			continue
		}
		if compared[v.text] = true; target.value == nil || v.value.GreaterThan(target.value) {
			target = v
		}
	}
	m.TargetVersion, m.generations = target.text, make([]generation, len(s.Servers))

	known := map[string]generation{}
	for i := range s.Servers {
		srv := &s.Servers[i]
		v := parseVersion(&s.Config, srv)
		if v.value == nil || target.value == nil || !srv.member() {
			continue
		}
		if known[v.text] == unknownGeneration {
			if known[v.text] = newGeneration; v.value.LessThan(target.value) {
				known[v.text] = oldGeneration
			}
		}
		if m.generations[i] = known[v.text]; m.generations[i] == oldGeneration {
			m.Old = append(m.Old, srv.ID)
		} else {
			m.New = append(m.New, srv.ID)
		}
	}
}

// shortfall says why the healthy new servers cannot take every vote, or nothing if they can.
func (m *migration) shortfall(s *State, size int) string {
	fit, covered := 0, map[string]bool{"": true}
	for i, g := range m.generations {
		if srv := &s.Servers[i]; g == newGeneration && srv.Healthy && srv.Eligible && !srv.Draining {
			fit, covered[srv.Zone] = fit+1, true
		}
	}
	if fit < size {
		return fmt.Sprintf("the new version has %s and needs %d", count(fit, "healthy server"), size)
	}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() && srv.Healthy && !covered[srv.Zone] {
			return fmt.Sprintf("the new version has no healthy server in the zone %s", srv.Zone)
		}
	}
	return ""
}
