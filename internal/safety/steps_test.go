package safety_test

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A step is a change that is about to reach raft, with raft's configuration on both sides of it.
type step struct {
	cluster.Change
	leader        *cluster.Node
	before, after []raft.Server
	byHand        *request
	endsSwap      bool
}

func (s *simulation) beforeChange(ch cluster.Change) {
	s.log("%s: %s %s", ch.By, ch, ch.Address)
	if s.twin || s.recovering.Load() {
		return
	}
	if len(s.c.Changes()) > 150 { // changes take no virtual time, so a loop of them would never end
		s.fail("the changes do not end")
		s.c.List.Configure(func(c *autopilot.Config) { c.Paused = true })
	}
	st := step{Change: ch, leader: s.c.Node(ch.By)}
	if !st.leader.Up() {
		return
	}
	st.before = membersOf(st.leader)
	st.after = membersAfter(st.before, ch)
	s.count("step: "+string(ch.Action), 1)
	s.audit(&st)
	s.notePlacement(st)
	if st.byHand == nil && ch.Action == autopilot.ActionTransfer && s.truth.history().since(time.Now().Add(-toNotice)).harm(ch.By, badFSM|slowDisk) {
		s.knows(ch.By).noteGaveWay()
	}
	if ch.Action == autopilot.ActionTransfer || !slices.Equal(voterIDs(st.before), voterIDs(st.after)) {
		s.judge(st)
	} else if now := s.truth.inForce(); s.works(st.before, now, noStores) && !s.works(st.after, now, noStores) {
		s.fail("%s: %s cost the working majority", ch.By, ch)
	}
	if ch.Action == autopilot.ActionReaddress {
		s.judgeAddress(st)
	}
	s.truth.noteStep()
}

// judgeAddress keeps a voter at the address that is its own, even while it is down.
func (s *simulation) judgeAddress(st step) {
	home := s.c.Node(st.ID).Address
	taken := slices.ContainsFunc(s.c.Nodes(), func(n *cluster.Node) bool { return n.Address == home && n.ID != st.ID })
	if !taken && slices.Contains(st.before, raft.Server{Suffrage: raft.Voter, ID: st.ID, Address: home}) {
		s.fail("%s: %s takes a voter from its own address to %s", st.By, st, st.Address)
	}
}

func membersAfter(members []raft.Server, ch cluster.Change) []raft.Server {
	after := slices.Clone(members)
	switch i := slices.IndexFunc(after, func(m raft.Server) bool { return m.ID == ch.ID }); {
	case i < 0 || ch.Action == autopilot.ActionTransfer:
	case ch.Action == autopilot.ActionPromote:
		after[i].Suffrage = raft.Voter
	case ch.Action == autopilot.ActionReaddress:
		after[i].Address = ch.Address
	default:
		after[i].Suffrage = raft.Nonvoter
	}
	return after
}

// backedBy reports whether a condition holds for the server that gains, and for most of the voters afterwards.
func (st step) backedBy(met func(raft.ServerID) bool) bool {
	gains := st.Action == autopilot.ActionPromote || st.Action == autopilot.ActionTransfer
	return (!gains || met(st.ID)) && most(st.after, func(v raft.Server) bool { return met(v.ID) })
}

// judge holds a step that moves a vote or leadership against the truth.
func (s *simulation) judge(st step) {
	proof, earliest := s.truth.proof(st.By)
	// A swap is proved whole, so a disk may be wiped between its halves.
	stored, fresh := s.truth.holders(st.before, earliest, proof.term, st.endsSwap), s.truth.holders(st.before, proof.index, proof.term, false)
	history := s.truth.history()
	// The leader learns of a write by its next pass, unless a fault delays the news.
	oldNews := func(id raft.ServerID) bool {
		since := history.since(fresh[id])
		misaddressed := slices.ContainsFunc(s.c.Changes(), func(ch cluster.Change) bool {
			return ch.Action == autopilot.ActionReaddress && ch.ID == id && !ch.Time.Before(fresh[id])
		})
		return lasted(fresh[id], threshold+threshold/4) && !misaddressed && !since.part(st.By, id) && !since.harm(id, anyHarm) && !since.harm(st.By, slowLink)
	}
	// A demotion may begin a swap, whose proof is complete only once the successor has it.
	awaited := st.Action == autopilot.ActionDemote && slices.ContainsFunc(st.before, func(m raft.Server) bool {
		return m.Suffrage != raft.Voter && !stored[m.ID].IsZero() && !oldNews(m.ID)
	})
	switch {
	case st.leader.Raft.State() != raft.Leader: // raft will refuse it
	case proof.term != st.leader.Raft.CurrentTerm() || !st.backedBy(func(id raft.ServerID) bool { return !stored[id].IsZero() }):
		s.fail("%s: %s has no proof: the entry %d is on the disks of only %v", st.By, st, proof.index, stored)
	case !st.endsSwap && !awaited && st.backedBy(oldNews):
		s.fail("%s: %s rests on a proof that has lapsed, written %s ago", st.By, st, time.Since(proof.at))
	default:
		s.judgeMajority(st, proof.at, stored)
		if st.Action == autopilot.ActionTransfer {
			s.judgeSuccessor(st)
		}
	}
}

// judgeMajority lets a step leave no working majority only for a fault that began after its proof, on a
// server that stored the proof.
func (s *simulation) judgeMajority(st step, proved time.Time, stored map[raft.ServerID]time.Time) {
	now := s.truth.inForce()
	if s.works(st.after, now, noStores) {
		weakens := func(fs faults) bool {
			// A demotion from an odd number may begin a swap, whose second half needs no FSM to commit.
			swaps := st.Action == autopilot.ActionDemote && len(voterIDs(st.before))%2 == 1 && slices.ContainsFunc(st.before, func(m raft.Server) bool {
				return m.Suffrage != raft.Voter && !stored[m.ID].IsZero() &&
					s.works(membersAfter(st.after, cluster.Change{Action: autopilot.ActionPromote, ID: m.ID}), fs, noStores|stuckFSM)
			})
			return s.works(st.before, fs, noStores|stuckFSM) && !s.works(st.after, fs, noStores|stuckFSM) && !swaps
		}
		old := now.where(func(f fault) bool { return s.predates(f, st) })
		switch reached := func(v raft.Server) bool { return !old.harm(v.ID, noStores|stuckFSM) && !old.part(st.By, v.ID) }; {
		case !weakens(now):
		case !weakens(old):
			s.explain(loss{weakStep, afterProof}, "%s: %s, under %q", st.By, st, now.names())
		case st.Action != autopilot.ActionPromote && s.absentOrBehind(st, now):
			s.explain(loss{weakStep, loserBehind}, "%s: %s, under %q", st.By, st, now.names())
		case most(st.after, reached):
			s.explain(loss{weakStep, followersParted}, "%s: %s, under %q", st.By, st, now.names())
		default:
			s.fail("%s: %s leaves a majority that needs an FSM that was stuck before its proof: %q", st.By, st, now.names())
		}
		return
	}
	late := func(f fault) bool {
		return !f.began.Before(proved) && slices.ContainsFunc(st.after, func(m raft.Server) bool {
			return !stored[m.ID].IsZero() && (f.on == m.ID && f.harm&noStores != 0 || faults{f}.part(st.By, m.ID))
		})
	}
	if s.works(st.after, now.where(func(f fault) bool { return !late(f) }), noStores) {
		s.explain(loss{weakStep, afterProof}, "%s: %s, and %q", st.By, st, now.where(late).names())
	} else {
		s.fail("%s: %s leaves no working majority, and no fault after its proof explains that: %q", st.By, st, now.names())
	}
}

// absentOrBehind reports whether a step's server is not where raft has it, or lacks what the leader had a threshold ago.
func (s *simulation) absentOrBehind(st step, now faults) bool {
	return slices.ContainsFunc(st.before, func(m raft.Server) bool {
		return m.ID == st.ID && (!s.addressed(m, now) || !s.caughtUp(st.leader, m.ID, threshold))
	})
}

// predates reports whether a fault was there before a step's proof. An FSM sticks only when it is given work.
func (s *simulation) predates(f fault, st step) bool {
	proved := s.truth.proofBegan(st.By)
	if f.harm == stuckFSM {
		since := s.c.Node(f.on).FSMWaitsSince()
		return f.began.Before(proved) && !since.IsZero() && since.Before(proved)
	}
	return f.began.Before(proved)
}

// judgeSuccessor keeps leadership from a server whose FSM was stuck before the proof.
func (s *simulation) judgeSuccessor(st step) {
	switch old := s.truth.inForce().where(func(f fault) bool { return s.predates(f, st) }); {
	case !old.harm(st.ID, stuckFSM):
	case st.byHand != nil && st.byHand.id == "":
		s.explain(loss{stuckSuccessor, byHandOver}, "%s: %s", st.By, st)
	default:
		s.fail("%s: %s gives leadership to a server whose FSM is stuck", st.By, st)
	}
}

// judgeResignation is for the one step that does not go through raft. Its proof is a write to the
// others' disks, which may be two thresholds old.
func (s *simulation) judgeResignation(n *cluster.Node) {
	s.log("%s: resign", n.ID)
	s.count("step: resign", 1)
	history := s.truth.history()
	old := history.throughout(time.Now().Add(-4 * threshold))
	switch {
	case !history.since(time.Now().Add(-threshold)).harm(n.ID, hungDisk|slowDisk|badFSM):
		s.fail("%s goes silent, and nothing is wrong with its disk or its FSM", n.ID)
	case !most(membersOf(n), func(v raft.Server) bool { return v.ID != n.ID && !old.harm(v.ID, down|hungDisk) }):
		s.fail("%s goes silent, and the others are too few to elect another, under %q", n.ID, old.names())
	}
}
