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
// succeeded, unless that is one of the stated limits.
func (s *simulation) watchWrites() {
	since := s.client.waitingSince()
	if !lasted(since, patience) || since.Equal(s.excused) {
		return
	}
	window := s.truth.history().since(time.Now().Add(-patience))
	sound := s.soundMajority(window)
	if sound == nil {
		return
	}
	s.excused = since
	if limit := s.limit(sound, window); limit != "" {
		s.explain("no write for 30 s with a sound majority: "+limit, "%v are sound, under %q", idsOf(sound), window.names())
	} else {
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

// limit names the stated limit that keeps a sound majority from writing, if one does.
func (s *simulation) limit(sound []*cluster.Node, window faults) string {
	if s.slowLeadersOnly(window) {
		return "raft keeps electing a server whose link is too slow for a leader's lease"
	}
	leader := s.leader()
	if leader == nil {
		if _, stranded := s.stranded(sound); stranded {
			return "the last change of votes has not reached enough of it"
		}
		return ""
	}
	state, _ := leader.Autopilot.State() // without one there is no Hold to go by
	now := s.truth.inForce()
	ailing := now.harm(leader.ID, badDisk|badFSM)
	switch {
	case !ailing && s.wedgedVoter(leader, sound) != nil:
		return "raft cannot bring a voter up to date after compaction"
	case ailing && window.harm("", paused):
		return "an operator has paused the autopilot"
	case ailing && slices.ContainsFunc(state.Holds, func(h autopilot.Hold) bool { return h.Action == autopilot.ActionResign && !h.Until.IsZero() }):
		return "the leader has given way once already"
	case now.harm(leader.ID, badFSM) && now.harm("", distorted) && len(state.Servers) > 0 && !slices.ContainsFunc(sound, func(n *cluster.Node) bool {
		srv, _ := state.Server(n.ID)
		return srv.Suffrage == autopilot.Voter && !srv.Stale && !srv.Failed
	}):
		return "the list disowns every voter that the leader could give way to"
	// Giving way takes a StallThreshold, and a little more.
	case lasted(s.truth.queue(leader).full, patience-autopilot.DefaultStallThreshold-3*time.Second):
		return "the leader's FSM blocked raft's loop before it could give way"
	// Those that it reaches answer its heartbeats, and so refuse to vote for another.
	case slices.ContainsFunc(sound, func(n *cluster.Node) bool { return now.part(leader.ID, n.ID) }) &&
		!most(membersOf(leader), func(v raft.Server) bool {
			return v.ID != leader.ID && !now.part(leader.ID, v.ID) && !now.harm(v.ID, noStores)
		}):
		return "the leader is cut off from a part of it, and keeps the rest from voting"
	}
	return ""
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

// slowLeadersOnly reports whether election upon election has gone to a server on a slow link, with no
// help from the autopilot. Votes may take longer than a lease, and each term leaves that server's log the newest.
func (s *simulation) slowLeadersOnly(window faults) bool {
	then := time.Now().Add(-patience)
	recent := slices.DeleteFunc(slices.Clone(s.elections), func(e election) bool { return e.at.Before(then) })
	return len(recent) >= 5 &&
		!slices.ContainsFunc(recent, func(e election) bool { return !window.harm(e.leader, slowLink) }) &&
		!slices.ContainsFunc(s.c.Changes(), func(ch cluster.Change) bool { return ch.Time.After(then) })
}

// wedged reports whether raft v1.7.3 cannot bring a server up to date until the leader has a newer snapshot,
// and so has committed more. Either it is sent the same one without end, or the leader has backed off to
// entries that it has compacted, as happens while its disk is full.
func (s *simulation) wedged(leader, n *cluster.Node) bool {
	ahead := stat(n, "last_snapshot_index") > stat(leader, "last_snapshot_index") && compareLogs(n, leader) < 0
	return s.truth.loops(n) || ahead && s.truth.history().harm(n.ID, badDisk)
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
			s.explainLoss("raft cannot bring a voter up to date after compaction", "%s has a snapshot at %d, and the leader %s at %d",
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
	s.explainLoss("a voter was destroyed or moved", "after %q, %s", culprits.names(), strings.Join(why, "; "))
	return true
}

// explainLoss also has the whole trace printed.
func (s *simulation) explainLoss(cause, format string, args ...any) {
	s.explain("quorum lost for good: "+cause, format, args...)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.noted = true
}
