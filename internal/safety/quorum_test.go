package safety_test

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// patience is how long a sound majority may go without a write.
const patience = 30 * time.Second

// watchWrites fails the schedule if a majority of the voters has been sound for so long and no write has
// succeeded, unless that is one of the stated limits. An excuse holds only while its cause is there, and
// for toResume after that.
func (s *simulation) watchWrites() {
	if s.client.stopped.Load() || !lasted(s.client.waitingSince(), patience) || s.failed.Load() {
		return
	}
	window := s.truth.history().since(time.Now().Add(-patience))
	sound := s.soundMajority(window)
	if sound == nil {
		return
	}
	if e := s.statedLimit(sound); e != none {
		s.lastExcused = time.Now()
		s.explain(loss{noWrite, e}, "%v are sound, under %q", idsOf(sound), window.names())
	} else if time.Since(s.lastExcused) > toResume {
		s.fail("no write has succeeded for %s, though %v are sound, under %q", patience, idsOf(sound), window.names())
	}
}

// soundMajority returns servers that none of the faults has touched or parted, and that have been a
// majority of the voters all along, by the newest log among them when that time began.
func (s *simulation) soundMajority(window faults) []*cluster.Node {
	nodes := slices.DeleteFunc(s.c.Nodes(), func(n *cluster.Node) bool { return window.harm(n.ID, anyHarm) })
	for subset := 1<<len(nodes) - 1; subset > 0; subset-- {
		var group []*cluster.Node
		for i, n := range nodes {
			if subset>>i&1 == 1 && !slices.ContainsFunc(group, func(other *cluster.Node) bool { return window.part(n.ID, other.ID) }) {
				group = append(group, n)
			}
		}
		then := time.Now().Add(-patience)
		newest := slices.MaxFunc(group, func(a, b *cluster.Node) int {
			return s.truth.lastBefore(a.ID, then).compare(s.truth.lastBefore(b.ID, then))
		})
		outnumbered := func(members []raft.Server) bool {
			return !most(members, func(v raft.Server) bool {
				return slices.ContainsFunc(group, func(n *cluster.Node) bool { return n.ID == v.ID && n.Address == v.Address })
			})
		}
		if !slices.ContainsFunc(s.truth.configurationsSince(newest.ID, then), outnumbered) {
			return group
		}
	}
	return nil
}

func idsOf(nodes []*cluster.Node) (ids []raft.ServerID) {
	for _, n := range nodes {
		ids = append(ids, n.ID)
	}
	return ids
}

// compareLogs orders servers as raft's elections do.
func compareLogs(a, b *cluster.Node) int {
	last := func(n *cluster.Node) []uint64 {
		if stat(n, "last_log_index") < stat(n, "last_snapshot_index") {
			return []uint64{stat(n, "last_snapshot_term"), stat(n, "last_snapshot_index")}
		}
		return []uint64{stat(n, "last_log_term"), stat(n, "last_log_index")}
	}
	return slices.Compare(last(a), last(b))
}

// leaderPartlyCutOff reports whether a leader keeps some servers from writing, as it cannot reach them all. Those that
// it reaches answer its heartbeats, and so refuse to vote for another.
func (s *simulation) leaderPartlyCutOff(group []*cluster.Node) bool {
	leader, now := s.leader(), s.truth.inForce()
	return leader != nil && now.harm(leader.ID, badDisk|badFSM) &&
		slices.ContainsFunc(group, func(n *cluster.Node) bool { return now.part(leader.ID, n.ID) }) &&
		!most(membersOf(leader), func(v raft.Server) bool {
			return v.ID != leader.ID && !now.part(leader.ID, v.ID) && !now.harm(v.ID, noStores)
		})
}

// statedLimit names the limit that keeps a sound majority from writing, if one does.
func (s *simulation) statedLimit(sound []*cluster.Node) excuse {
	leader, now := s.leader(), s.truth.inForce()
	if leader == nil {
		if _, stranded := s.stranded(sound); stranded {
			return changeUnheard
		}
		return none
	}
	k := s.knows(leader.ID)
	k.mu.Lock()
	gaveWay, lists := k.gaveWay, slices.Clone(k.lists)
	k.mu.Unlock()
	lists = slices.DeleteFunc(lists, func(l toldList) bool { return len(l.servers) == 0 })
	owned := func(srv autopilot.Server) bool {
		return srv.Status <= autopilot.StatusAlive && slices.Contains(idsOf(sound), srv.ID) && slices.Contains(voterIDs(membersOf(leader)), srv.ID)
	}
	switch {
	case !now.harm(leader.ID, badDisk|badFSM):
	case s.leaderPartlyCutOff(sound):
		return partlyCutOff
	case now.harm(leader.ID, slowDisk) && now.harm(leader.ID, badFSM) && !lasted(s.client.waitingSince(), toNoticeBatches):
		return slowAndStuck
	case s.truth.history().since(time.Now().Add(-toResume)).harm("", paused):
		return operatorPaused
	case !gaveWay.IsZero() && (len(s.elections) > 0 && gaveWay.Before(s.elections[len(s.elections)-1].at) || s.electionHindered(leader, gaveWay)):
		return gaveWayBefore
	case now.harm(leader.ID, badFSM) && len(lists) > 0 && !slices.ContainsFunc(lists[len(lists)-1].servers, owned):
		return listDisowns
	}
	return none
}

// electionHindered reports whether another voter had a fault while a leader kept silent for one to be elected.
func (s *simulation) electionHindered(leader *cluster.Node, silent time.Time) bool {
	const toElect = 7 * time.Second // three heartbeat timeouts and four election timeouts
	meanwhile := s.truth.history().since(silent).where(func(f fault) bool { return f.began.Before(silent.Add(toElect)) })
	return slices.ContainsFunc(voterIDs(membersOf(leader)), func(id raft.ServerID) bool {
		return id != leader.ID && (meanwhile.harm(id, anyHarm) || meanwhile.part(leader.ID, id))
	})
}

// An election is when a leader was first seen in its term.
type election struct {
	at     time.Time
	leader raft.ServerID
	term   uint64
}

func (s *simulation) noteElection() {
	n := s.leader()
	if n != nil && (len(s.elections) == 0 || s.elections[len(s.elections)-1].term < n.Raft.CurrentTerm()) {
		s.elections = append(s.elections, election{time.Now(), n.ID, n.Raft.CurrentTerm()})
	}
}

// stranded reports whether none of a group could be elected by the others, and says why for each. Raft
// grants no vote to a server that is no voter in the granter's own configuration, or whose log is older.
func (s *simulation) stranded(group []*cluster.Node) (why []string, _ bool) {
	for _, candidate := range group {
		members := membersOf(candidate)
		if !slices.Contains(voterIDs(members), candidate.ID) {
			continue
		}
		var refusals []string
		if most(members, func(v raft.Server) bool {
			refusal := refusal(candidate, v, group)
			if refusal != "" {
				refusals = append(refusals, fmt.Sprint(v.ID, " ", refusal))
			}
			return refusal == ""
		}) {
			return nil, false
		}
		why = append(why, fmt.Sprintf("%s has the voters %v, and %s", candidate.ID, voterIDs(members), strings.Join(refusals, ", ")))
	}
	return why, true
}

func refusal(candidate *cluster.Node, voter raft.Server, group []*cluster.Node) string {
	i := slices.IndexFunc(group, func(n *cluster.Node) bool { return n.ID == voter.ID })
	switch {
	case voter.ID == candidate.ID:
		return ""
	case i < 0:
		return "is gone"
	case group[i].Address != voter.Address:
		return "is not at " + string(voter.Address)
	case len(membersOf(group[i])) > 0 && !slices.Contains(voterIDs(membersOf(group[i])), candidate.ID):
		return "does not know it as a voter"
	case compareLogs(group[i], candidate) > 0:
		return "has a newer log"
	}
	return ""
}

// lostForGood reports whether raft can commit nothing more although every fault has ended, and names the
// cause. That it can elect nobody may happen only where a server was destroyed or moved.
func (s *simulation) lostForGood() bool {
	up := slices.DeleteFunc(s.c.Nodes(), func(n *cluster.Node) bool { return !n.Up() })
	if s.leader() != nil {
		return false
	}
	why, stranded := s.stranded(up)
	if !stranded {
		return false
	}
	var culprits faults
	for _, n := range up {
		for _, v := range votersOf(membersOf(n)) {
			if f, displaced := s.displaced[v.ID]; displaced && (s.record(v.ID) == nil || s.record(v.ID).Address != v.Address) {
				culprits = append(culprits, f)
			}
		}
	}
	slices.SortFunc(culprits, func(a, b fault) int { return cmp.Or(a.began.Compare(b.began), cmp.Compare(a.name, b.name)) })
	if len(culprits) == 0 {
		s.fail("the quorum is lost for good, and no server was destroyed or moved: %s", strings.Join(why, "; "))
		return true
	}
	s.explain(loss{lostForGood, displacedVoter}, "after %q, %s", culprits.names(), strings.Join(why, "; "))
	return true
}
