package autopilot

import (
	"fmt"
	"time"

	"github.com/hashicorp/raft"
)

// The guard goes by what servers last replied. One may have died since, or have a disk that hangs and
// has not been written to yet. So the last rule of the guard, which is a part of RuleLiveQuorum, asks for
// evidence that is newer than the step.

// A trial is a move that waits for that evidence.
type trial struct {
	move
	since       time.Time // replies count from here on
	configIndex uint64    // of raft's configuration
}

// needsProof reports whether m gives, takes or reserves a vote, or moves leadership. Even the vote of an
// unresponsive server may be the one that the cluster needs next.
func (m move) needsProof() bool {
	return m.action == ActionPromote || m.action == ActionTransfer || m.dropsVoter() || m.action == ActionReserve && m.server.voter()
}

// needsReplies covers one move more: an address that may be wrong must leave a majority to undo it. It
// needs no proof, as it may be the very repair that lets an entry commit.
func (m move) needsReplies(s *State) bool {
	return m.needsProof() || m.action == ActionReaddress && s.moveUnconfirmed(m.server)
}

// gainer returns the server that is to get a vote or the lead, or nil.
func (m move) gainer() *ServerState {
	if m.action == ActionPromote || m.action == ActionTransfer {
		return m.server
	}
	return m.successor
}

// votesAfter reports whether srv votes once m is done. For a swap that is its first half: the second
// adds the gainer, and so cannot cost the majority.
func (m move) votesAfter(srv *ServerState) bool {
	if srv == m.server {
		return m.action == ActionPromote || srv.voter() && !m.dropsVoter()
	}
	return srv.voter()
}

// doesWithout reports whether m must leave a majority even if srv stops.
func (m move) doesWithout(srv *ServerState) bool {
	if m.action == ActionReserve {
		return srv.Reserved || srv == m.server
	}
	return srv.Reserved && m.dropsVoter() && m.server.Responsive && !m.server.Reserved
}

// backedBy reports whether the gainer and a majority of those that vote afterwards are witnesses.
func (m move) backedBy(s *State, witness func(*ServerState) bool) bool {
	counts := func(srv *ServerState) bool { return witness(srv) && !m.doesWithout(srv) }
	return m.majorityAfter(s, counts) && (m.gainer() == nil || witness(m.gainer()))
}

// majorityAfter reports whether a condition holds for a majority of those that vote once m is done.
func (m move) majorityAfter(s *State, holds func(*ServerState) bool) bool {
	var v votes
	for i := range s.Servers {
		if srv := &s.Servers[i]; m.votesAfter(srv) {
			v.voters++
			if holds(srv) {
				v.responsive++
			}
		}
	}
	return v.tolerance() >= 0
}

// lapsed reports whether p is too old for m: it was complete more than LastContactThreshold ago.
func (p *proof) lapsed(s *State, m move) bool {
	return p.index == 0 || p.expired(s.Time) || m.backedBy(s, func(srv *ServerState) bool {
		return p.storedBy(srv) && s.Time.Sub(p.stored[srv.ID]) >= s.Config.LastContactThreshold
	})
}

// unproven says why a trial must wait, or nothing if it may go ahead.
func (t trial) unproven(s *State, p *proof) string {
	if !t.needsReplies(s) {
		return ""
	}
	deed, current := "replied since the step fell due", !t.needsProof() || !p.lapsed(s, t.move)
	if t.needsProof() {
		deed = "stored the entry that the leader wrote to test the step"
	}
	witness := func(srv *ServerState) bool {
		// A proof may have served the step before, and that step's own entry is then the newer one.
		stored := !t.needsProof() || current && p.storedBy(srv) && srv.LastIndex >= t.configIndex
		return stored && srv.Responsive && !srv.LastContact.Before(t.since)
	}
	if t.backedBy(s, witness) {
		return ""
	}
	var missing []raft.ServerID
	for i := range s.Servers {
		if srv := &s.Servers[i]; (t.votesAfter(srv) || srv == t.gainer()) && !witness(srv) && !t.doesWithout(srv) {
			missing = append(missing, srv.ID)
		}
	}
	verb := "have"
	if len(missing) == 1 {
		verb = "has"
	}
	return fmt.Sprintf("%s %s not %s; if that lasts, look for a disk that is slow, full or hung", idList(missing), verb, deed)
}

// configReplicated reports whether the last change has reached every responsive voter, and not just
// a majority. One that is two changes behind may know none of the others as a voter. It would vote
// for none of them, and the leader's death would stop the cluster. A voter that stays behind is not
// waited for.
func (t trial) configReplicated(s *State) bool {
	if !t.needsReplies(s) || s.Time.Sub(t.since) >= s.Config.checkInterval() {
		return true
	}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() && srv.Responsive && srv.LastIndex < t.configIndex {
			return false
		}
	}
	return true
}

// backlogHeard reports whether the server that is to lead has had the time to tell of a backlog. Only its
// reply to a heartbeat does, and a new leader's first replies may be to appends. A trial begins with one.
func (t trial) backlogHeard(s *State) bool {
	return t.action != ActionTransfer || !t.since.Before(s.watchedEnoughAt(t.server)) || s.Time.Sub(t.since) >= s.Config.checkInterval()
}
