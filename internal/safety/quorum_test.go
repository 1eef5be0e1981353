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
	if e := cmp.Or(s.raftsOwn(sound, patience), s.ourLimit(sound)); e != none {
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

// raftsOwn names the outage of raft's own making that has kept some servers from writing for a time, if one has.
func (s *simulation) raftsOwn(group []*cluster.Node, waited time.Duration) excuse {
	leader, now := s.leader(), s.truth.inForce()
	switch {
	case s.slowLeadersOnly(waited):
		return slowLinkLeads
	case leader == nil && slices.ContainsFunc(group, refusesPreVotes):
		return refusesPreVote
	case leader == nil:
		return none
	case !now.harm(leader.ID, badDisk|badFSM) && s.wedgedVoter(leader, group) != nil:
		return cannotCatchUp
	case s.blockedTooSoon(leader):
		return loopBlocked
	// Its entries reach the FSM in a few large batches, so a backlog shows late, and each step waits for its disk.
	case now.harm(leader.ID, slowDisk) && !lasted(s.truth.queue(leader).waiting, slowLeaderLimit) && now.harm(leader.ID, badFSM):
		return slowLeader
	// Those that it reaches answer its heartbeats, and so refuse to vote for another.
	case slices.ContainsFunc(group, func(n *cluster.Node) bool { return now.part(leader.ID, n.ID) }) &&
		!most(membersOf(leader), func(v raft.Server) bool {
			return v.ID != leader.ID && !now.part(leader.ID, v.ID) && !now.harm(v.ID, noStores)
		}) && (waited > 0 || now.harm(leader.ID, badDisk|badFSM)):
		return partlyCutOff
	case waited > 0: // the rest only delay a write
		return none
	case now.harm(leader.ID, slowDisk):
		return slowLeader
	case slices.ContainsFunc(votersOf(membersOf(leader)), func(v raft.Server) bool { return s.backedOffFrom(leader, v, now) }):
		return backingOff
	}
	return none
}

// slowLeaderLimit is how long a leader with a slow disk may take to give way for its FSM.
const slowLeaderLimit = 45 * time.Second

// blockedTooSoon reports whether the queue of a leader's FSM was full before that could have given way. That
// takes a StallThreshold and a little more, in which it leads and no other fault gets in the way.
func (s *simulation) blockedTooSoon(leader *cluster.Node) bool {
	q := s.truth.queue(leader)
	if q.full.IsZero() {
		return false
	}
	then := q.full.Add(-toNotice - time.Second)
	inTheWay := s.truth.history().since(then).where(func(f fault) bool {
		return f.began.Before(q.full) && !f.ended.IsZero() && f.harm&(anyHarm|severed|paused) != 0
	})
	return q.waiting.After(then) || len(inTheWay) > 0 || len(s.elections) > 0 && s.elections[len(s.elections)-1].at.After(then)
}

// refusesPreVotes reports whether n is a candidate that still names a leader.
func refusesPreVotes(n *cluster.Node) bool {
	_, leader := n.Raft.LeaderWithID()
	return n.Up() && n.Raft.State() == raft.Candidate && leader != ""
}

// backedOffFrom reports whether a voter's faults have ended within toResume, and it has not been sent what it lacks.
func (s *simulation) backedOffFrom(leader *cluster.Node, v raft.Server, now faults) bool {
	out := func(fs faults) bool { return fs.harm(v.ID, noStores) || fs.part(leader.ID, v.ID) }
	return !out(now) && out(s.truth.history().since(time.Now().Add(-toResume))) && !s.caughtUp(leader, v.ID, threshold)
}

// ourLimit names the stated limit of the autopilot's that keeps a sound majority from writing, if one does.
func (s *simulation) ourLimit(sound []*cluster.Node) excuse {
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

// slowLeadersOnly reports whether election upon election has gone to a server on a slow link for a time, with no
// help from the autopilot. Votes may take longer than a lease, and each term leaves that server's log the newest.
func (s *simulation) slowLeadersOnly(waited time.Duration) bool {
	then := time.Now().Add(-max(waited, 6*time.Second))
	window := s.truth.history().since(then)
	recent := slices.DeleteFunc(slices.Clone(s.elections), func(e election) bool { return e.at.Before(then) })
	return len(recent) >= max(1, int(waited/(6*time.Second))) &&
		!slices.ContainsFunc(recent, func(e election) bool { return !window.harm(e.leader, slowLink) }) &&
		!slices.ContainsFunc(s.c.Changes(), func(ch cluster.Change) bool { return ch.Time.After(then) })
}

// wedged reports whether raft v1.7.3 cannot bring a server up to date until the leader has a newer snapshot,
// and so has committed more. Either it is sent the same one without end, or the leader has backed off to
// entries that it has compacted, as happens while its disk is full.
func (s *simulation) wedged(leader, n *cluster.Node) bool {
	ahead := stat(n, "last_snapshot_index") > stat(leader, "last_snapshot_index") && compareLogs(n, leader) < 0
	history := s.truth.history()
	recent := history.since(time.Now().Add(-toResume))
	// Or it has backed off to entries that the server has compacted, and so refuses.
	refuses := stat(n, "last_snapshot_index") > stat(leader, "last_snapshot_index") && !s.caughtUp(leader, n.ID, toResume) &&
		!recent.harm(n.ID, anyHarm) && !recent.part(leader.ID, n.ID)
	return s.truth.loops(n) || ahead && history.harm(n.ID, badDisk) || refuses
}

func (s *simulation) wedgedVoter(leader *cluster.Node, group []*cluster.Node) *cluster.Node {
	for _, n := range group {
		if slices.Contains(voterIDs(membersOf(leader)), n.ID) && s.wedged(leader, n) {
			return n
		}
	}
	return nil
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
	if leader := s.leader(); leader != nil {
		n := s.wedgedVoter(leader, up)
		if n != nil {
			s.explain(loss{lostForGood, cannotCatchUp}, "%s has a snapshot at %d, and the leader %s at %d",
				n.ID, stat(n, "last_snapshot_index"), leader.ID, stat(leader, "last_snapshot_index"))
		}
		return n != nil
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
