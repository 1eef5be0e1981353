package autopilot

import (
	"fmt"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/version"
)

// moving reports whether votes are on their way to the new version just now.
func (u *Upgrade) moving() bool {
	return u.Status == UpgradePromoting || u.Status == UpgradeDemoting || u.Status == UpgradeLeaderTransfer
}

// outgoing reports whether the server is on a version that votes are moving away from.
func (u *Upgrade) outgoing(id raft.ServerID) bool { return u.moving() && slices.Contains(u.Old, id) }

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
	ready       bool         // there are new servers for every vote
}

// versionFavoursVote reports whether the version of a server speaks for its having a vote. Until the
// new servers are ready the voters stay, whatever they run, so an upgrade in place moves no vote. A
// version that is not known neither costs a vote nor wins one.
func (m *migration) versionFavoursVote(i int, srv *ServerState) bool {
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
	shortfall := m.shortfall(s, votesToReplace(s, size))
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

// votesToReplace leaves out of size a vote that is kept only for a server whose zone is not known. That raises
// size with the migration's own first promotion, which would call the migration off, be undone, and begin it again.
func votesToReplace(s *State, size int) int {
	if s.Config.TargetVoters > 0 {
		return size
	}
	return max(countZones(s, func(srv *ServerState) bool { return !srv.zoneUnknown() }), s.Config.MinQuorum)
}

// sort finds the target version, and which members are on it. Parsing and comparing are slow and
// versions are few, so it takes up each text once.
func (m *migration) sort(s *State) {
	var target *version.Version
	compared := map[string]bool{}
	for i := range s.Servers {
		srv := &s.Servers[i]
		text := versionText(&s.Config, srv)
		if compared[text] || !srv.member() || !srv.Eligible || !srv.voter() && !srv.wanted() {
			continue
		}
		compared[text] = true
		if v, ok := version.Parse(text); ok && (target == nil || v.Compare(*target) > 0) {
			target, m.TargetVersion = &v, text
		}
	}

	m.generations = make([]generation, len(s.Servers))
	known := map[string]generation{}
	for i := range s.Servers {
		srv := &s.Servers[i]
		if target == nil || !srv.member() {
			continue
		}
		text := versionText(&s.Config, srv)
		g, found := known[text]
		if !found {
			g = generationOf(text, target)
			known[text] = g
		}
		m.generations[i] = g
		switch g {
		case oldGeneration:
			m.Old = append(m.Old, srv.ID)
		case newGeneration:
			m.New = append(m.New, srv.ID)
		}
	}
}

func generationOf(text string, target *version.Version) generation {
	switch v, ok := version.Parse(text); {
	case !ok:
		return unknownGeneration
	case v.Compare(*target) < 0:
		return oldGeneration
	default:
		return newGeneration
	}
}

// shortfall says why the healthy new servers cannot replace every voter, or nothing if they can.
func (m *migration) shortfall(s *State, size int) string {
	fit, draining, covered := 0, 0, map[string]bool{"": true}
	for i, g := range m.generations {
		switch srv := &s.Servers[i]; {
		case g != newGeneration || !srv.Healthy || !srv.Eligible:
		case srv.Draining:
			draining++
		default:
			fit, covered[srv.Zone] = fit+1, true
		}
	}
	switch {
	case fit < size && draining > 0:
		return fmt.Sprintf("the new version has %s, %d of them draining, and needs %d that are not",
			count(fit+draining, "healthy server"), draining, size)
	case fit < size:
		return fmt.Sprintf("the new version has %s and needs %d", count(fit, "healthy server"), size)
	}
	for i := range s.Servers {
		switch srv := &s.Servers[i]; {
		case !srv.voter() || !srv.Healthy || covered[srv.Zone]:
		case draining > 0:
			return fmt.Sprintf("the new version has no healthy server in the zone %s that is not draining", srv.Zone)
		default:
			return fmt.Sprintf("the new version has no healthy server in the zone %s", srv.Zone)
		}
	}
	return ""
}
