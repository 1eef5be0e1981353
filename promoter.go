package autopilot

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/version"
)

// A Promoter decides who may vote and who should. It states a goal, and each step toward that
// passes the same guard whatever the goal is. The guard keeps a working majority and MinQuorum. It does
// not judge the goal: a Promoter can put every vote in one zone, or move votes for ever.
//
// Its methods must be pure: no clock, I/O or waiting, and equal results for equal input. They must
// not change the Tags they are given, or keep State.Servers after they return. Propose is also
// asked about States that are only supposed, for forecasts and to tell which servers wait for a vote.
type Promoter interface {
	// NodeType classifies a listed server.
	NodeType(Server) NodeType
	// IsPotentialVoter reports whether servers of a type may vote.
	IsPotentialVoter(NodeType) bool
	// Propose returns the voters it wants, and a leader if it cares.
	Propose(State) Proposal
}

// Proposal is a Promoter's goal.
type Proposal struct {
	// Voters are all the servers that should vote. Any other voter is demoted.
	Voters []raft.ServerID
	// Leader is the voter that should lead, or empty if any will do.
	Leader raft.ServerID
	// Keep are servers that must not be pruned for now. They can still be removed by hand.
	Keep []raft.ServerID
	// KeepUntil lengthens the grace of servers: each is not pruned before its time.
	KeepUntil map[raft.ServerID]time.Time
	// Upgrade is shown in the State. A Promoter that migrates nothing leaves it empty.
	Upgrade Upgrade

	builtIn bool // it has come straight from DefaultPromoter
}

// DefaultPromoter is the built-in Promoter. It knows standbys, zones, upgrades, read replicas,
// draining and leader priority.
//
// Embed it to change part of what it does: Propose goes by ServerState.Eligible, and so respects
// the NodeType and IsPotentialVoter of the type around it.
type DefaultPromoter struct{}

// NodeType returns TypeReadReplica or TypeVoter.
func (DefaultPromoter) NodeType(s Server) NodeType {
	if s.ReadReplica {
		return TypeReadReplica
	}
	return TypeVoter
}

// IsPotentialVoter accepts TypeVoter and the zone types.
func (DefaultPromoter) IsPotentialVoter(t NodeType) bool { return isVotingType(t) }

// Propose chooses among the eligible servers that vote already, or are stable and neither draining nor reserved.
// A server whose vote is needed need not be stable.
func (DefaultPromoter) Propose(s State) Proposal {
	candidates := make([]int, 0, len(s.Servers)) // positions in s.Servers
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.Eligible && (srv.voter() || srv.readyToVote() && !srv.drainingOrReserved()) {
			candidates = append(candidates, i)
		}
	}
	size := voterTarget(&s)
	m := planMigration(&s, size)
	if size == 0 {
		candidates = dropDraining(&s, candidates)
	} else if len(candidates) > size {
		candidates = choose(&s, candidates, size, &m)
	}

	p := Proposal{Voters: make([]raft.ServerID, len(candidates)), Upgrade: m.Upgrade, builtIn: calledByProposer()}
	for n, i := range candidates {
		p.Voters[n] = s.Servers[i].ID
	}
	p.Leader = preferredLeader(&s, candidates, &m)
	return p
}

// preferredLeader returns the stable voter with the highest priority, if that is above the leader's. It waits
// for a better one that is about to be stable, as a new leader would have that one stabilize again.
func preferredLeader(s *State, chosen []int, m *migration) (id raft.ServerID) {
	leader := s.find(s.Leader)
	if leader == nil {
		return ""
	}
	highest := leader.LeaderPriority
	for _, i := range chosen {
		srv := &s.Servers[i]
		if srv.LeaderPriority < highest || !srv.voter() || !srv.Stable && srv.StableAt.IsZero() || srv.drainingOrReserved() || m.outgoing(srv.ID) {
			continue
		}
		if srv.LeaderPriority > highest {
			highest, id = srv.LeaderPriority, ""
		}
		if id == "" && srv.Stable && highest > leader.LeaderPriority {
			id = srv.ID
		}
	}
	return id
}

// dropDraining drops the draining candidates that MinQuorum can spare, the least useful first.
func dropDraining(s *State, candidates []int) []int {
	var draining []int
	for _, i := range candidates {
		if s.Servers[i].Draining {
			draining = append(draining, i)
		}
	}
	if len(draining) == 0 {
		return candidates
	}
	use := func(i int) rank { return prefer(!s.Servers[i].Responsive, s.Servers[i].ID != s.Leader) }
	slices.SortStableFunc(draining, func(a, b int) int { return cmp.Compare(use(a), use(b)) })
	spared := draining[:min(len(draining), max(0, len(candidates)-s.Config.MinQuorum))]
	return slices.DeleteFunc(candidates, func(i int) bool { return slices.Contains(spared, i) })
}

// choose picks the voters one at a time. Zones come before versions and incumbency, so a dead
// zone's vote is lent out and handed back; incumbency comes before IDs, so nothing moves for no gain.
func choose(s *State, candidates []int, size int, m *migration) []int {
	type option struct {
		position            int
		fitness, incumbency rank
		zone                int // index in chosenIn
	}
	options, zones := make([]option, len(candidates)), map[zoneKey]int{}
	for n, i := range candidates {
		srv := &s.Servers[i]
		zone := n // a zone goes by its first candidate
		if first, known := zones[zoneOf(srv)]; known {
			zone = first
		} else if srv.Zone != "" {
			zones[zoneOf(srv)] = n
		}
		options[n] = option{
			position: i, zone: zone,
			fitness:    prefer(srv.Responsive, !srv.Draining, !s.departing(srv)),
			incumbency: prefer(m.versionFavoursVote(i, srv), srv.voter(), srv.ID == s.Leader, srv.voter() || srv.Stable),
		}
	}

	chosen, chosenIn := candidates[:0], make([]int, len(options))
	for range size {
		best := slices.MinFunc(options, func(a, b option) int { // of equals, the lowest ID
			return cmp.Or(int(a.fitness-b.fitness), chosenIn[a.zone]-chosenIn[b.zone], int(a.incumbency-b.incumbency))
		})
		chosen = append(chosen, best.position)
		chosenIn[best.zone]++
		options = slices.DeleteFunc(options, func(o option) bool { return o == best })
	}
	slices.Sort(chosen)
	return chosen
}

// A rank orders servers by preference. Lower is better.
type rank int64

// prefer ranks by a list of conditions, of which each outweighs all that follow.
func prefer(conditions ...bool) (r rank) {
	for _, met := range conditions {
		r <<= 1
		if !met {
			r |= 1
		}
	}
	return r
}

// proposer calls a Promoter on a copy of the State, so that one that sorts, filters or edits its
// argument cannot mislead the guard.
type proposer struct {
	Promoter
	scratch  []ServerState
	supposed []ServerState // for holdsToShow
	// builtIn means that the last Proposal was DefaultPromoter's. That one goes by no time that the planner does not know of.
	builtIn bool
}

// calledByProposer reports whether no code of the application's stands between the proposer and
// DefaultPromoter.Propose, which asks. A type that embeds DefaultPromoter looks the same whether or not it
// has a Propose of its own, but only the stack of one that has shows a function in between.
func calledByProposer() bool {
	var caller [1]uintptr
	runtime.Callers(3, caller[:])
	return strings.HasSuffix(runtime.FuncForPC(caller[0]-1).Name(), "/autopilot.(*proposer).propose")
}

// propose leaves out of the State what a pass produces, so that no proposal depends on an earlier one.
func (p *proposer) propose(state *State) Proposal {
	s := *state
	if _, trusted := p.Promoter.(DefaultPromoter); !trusted {
		p.scratch = append(p.scratch[:0], s.Servers...)
		s.Servers, s.Config = p.scratch, s.Config.clone()
	}
	s.Holds, s.Blocked, s.Steps, s.Zones, s.Risks, s.Upgrade = nil, nil, nil, nil, nil, Upgrade{}
	proposal := p.Propose(s)
	p.builtIn = proposal.builtIn
	proposal.Upgrade.Status = cmp.Or(proposal.Upgrade.Status, UpgradeDisabled)
	return proposal
}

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
	order       string       // which version is taken for the newer, and why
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
	m.findGenerations(s)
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
		m.Status, m.Reason = UpgradeAwaitNewServers, "no voter runs an older version; add new servers until they are as many as the old ones"
	case oldVoters == 0:
		m.Status, m.Reason = UpgradeAwaitServerRemoval, fmt.Sprintf("no voter runs an older version; if you want %s, then %s can be taken off the list", m.TargetVersion, quorum.Some(m.Old))
	case !m.ready:
		m.Status, m.Reason = UpgradeAwaitNewVoters, shortfall
	case countVotes(s).voters <= size:
		m.Status, m.Reason = UpgradePromoting, "new servers get votes as they become stable"
	case oldVoters == 1 && oldLeader:
		m.Status, m.Reason = UpgradeLeaderTransfer, "the leader is the last old voter, and hands over"
	default:
		m.Status, m.Reason = UpgradeDemoting, "an old server gives up its vote"
	}
	m.Reason = strings.Trim(m.Reason+"; "+m.order, "; ")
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

// findGenerations finds the target version, and which members are on it. Parsing and comparing are slow and
// versions are few, so it takes up each text once.
func (m *migration) findGenerations(s *State) {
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
	var others []string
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
			if g != unknownGeneration && text != m.TargetVersion {
				others = append(others, text)
			}
		}
		m.generations[i] = g
		switch g {
		case oldGeneration:
			m.Old = append(m.Old, srv.ID)
		case newGeneration:
			m.New = append(m.New, srv.ID)
		}
	}
	slices.Sort(others)
	for i, text := range others[:min(len(others), 3)] {
		others[i] = version.Explain(m.TargetVersion, text)
	}
	m.order = strings.Join(others[:min(len(others), 3)], "; ")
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
			plural(fit+draining, "healthy server"), draining, size)
	case fit < size:
		return fmt.Sprintf("the new version has %s and needs %d", plural(fit, "healthy server"), size)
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
