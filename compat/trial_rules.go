package autopilot

import (
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
)

// judge returns nil, a Hold or errUndecided.
func (t *trial) judge() error {
	t.state, _ = t.a.core.State()
	if t.newcomer != nil && t.action != core.ActionAdd {
		if err := t.addressIsFree(); err != nil {
			return err
		}
	}
	if t.takesVote() {
		return t.majorityStays()
	}
	return nil
}

func (t *trial) hold(rule core.Rule, format string, args ...any) error {
	h := core.Hold{Action: t.action, ID: t.server.ID, Rule: rule, Reason: fmt.Sprintf(format, args...)}
	if !t.completes() {
		h.Action, h.ID = core.ActionAdd, t.newcomer.ID
		h.Reason = fmt.Sprintf("%s has the address %s, and cannot be removed: %s", t.server.ID, t.server.Address, h.Reason)
	}
	return h
}

// addressIsFree keeps a wrong call from costing a live server its place: a member gives up its address
// only if it is silent there, or is known to have moved.
func (t *trial) addressIsFree() error {
	id := t.server.ID
	switch {
	case id != t.leader.ID && t.silent(id), t.action == core.ActionReaddress && t.ownAddress() == t.newcomer.Address:
		return nil
	case id != t.leader.ID && t.action == core.ActionReaddress && t.listedAsMoved():
		return t.moveCanBeUndone()
	case id != t.leader.ID && !t.late():
		return errUndecided
	case id != t.leader.ID && !t.word().hears(id):
		return t.hold(core.RuleAddressConflict, "the statistics show too few servers to tell that it is silent; try again")
	case t.action == core.ActionReaddress:
		return t.hold(core.RuleAddressConflict, "it still answers at %s; list it at the new address, or stop the old process", t.server.Address)
	default:
		return t.hold(core.RuleAddressConflict, "it answers; correct the address, or call RemoveServer for it first")
	}
}

// ownAddress returns where the member says that it is. Only the leader and a monitor can tell.
func (t *trial) ownAddress() raft.ServerAddress {
	if t.server.ID == t.leader.ID {
		return t.leader.Address
	}
	return t.known(t.server.ID).OwnAddress
}

// listedAsMoved stands in for that without a monitor. A list without addresses leaves them to AddServer.
func (t *trial) listedAsMoved() bool {
	list := t.a.list.Load()
	if t.a.monitor != nil || list == nil || !list.listed[t.server.ID] {
		return false
	}
	address := list.records[t.server.ID].Address
	return address == t.newcomer.Address || address == ""
}

// moveCanBeUndone wants a majority without the member, which a wrong address would cut off.
func (t *trial) moveCanBeUndone() error {
	voters, s := votersOf(t.members), t.word()
	works := func(id raft.ServerID) bool { return id != t.server.ID && t.works(s, id) }
	switch {
	case t.server.Suffrage != raft.Voter, t.majority(voters, works) && time.Since(t.began) >= settling:
		return nil
	case !t.late():
		return errUndecided
	default:
		return t.hold(core.RuleLiveQuorum, "nothing shows it to be silent at %s, and the other voters are no majority "+
			"to undo a wrong address; stop the old process, or bring voters back", t.server.Address)
	}
}

// silent wants raft's heartbeats to fail, or the statistics to miss the member and not most of the others
// too. Either may be a blip, so it must last for all of patience, unless the last regular sample agrees.
func (t *trial) silent(id raft.ServerID) bool {
	s, missedBefore := t.word(), t.before != nil && !t.before.hears(id)
	if t.a.unreachable(id) && (missedBefore && time.Since(t.began) >= settling || t.late()) {
		return true
	}
	return s != nil && !s.hears(id) && t.majority(t.staying(), s.hears) && (missedBefore || t.late() && !s.slow)
}

// works reports whether s has a server following this leader, and raft has not lost it since.
func (t *trial) works(s *sample, id raft.ServerID) bool {
	// The core's limit for being caught up is kinder to a busy cluster than the application's.
	return s.hears(id) && s.replies[id].LastTerm == t.leader.Term && (s.replies[id].caughtUp || t.known(id).Responsive) &&
		!t.a.unreachable(id)
}

func (t *trial) staying() []raft.ServerID {
	return without(votersOf(t.members), []raft.ServerID{t.server.ID})
}

// majorityStays wants the proof stored by a majority of the voters that stay. Raft goes by a
// configuration as soon as it is written, so a removal that cannot commit stops the cluster.
func (t *trial) majorityStays() error {
	staying, s := t.staying(), t.word()
	if len(staying) == 0 {
		return t.hold(core.RuleLiveQuorum, "it is the only voter")
	}
	// One whose FSM is stuck stores only until raft's queue for it is full.
	backlogged := func(id raft.ServerID) bool { return !t.known(id).BackloggedSince.IsZero() }
	leansOnBacklog := t.known(t.server.ID).Responsive && !backlogged(t.server.ID) && slices.ContainsFunc(staying, backlogged)
	works := func(id raft.ServerID) bool { return t.works(s, id) && (!leansOnBacklog || !backlogged(id)) }
	stored := func(id raft.ServerID) bool { return works(id) && s.replies[id].LastIndex >= t.entry }
	committed := !t.committed.IsZero()
	settled := committed && time.Since(t.committed) >= settling
	switch {
	case t.entry == 0 || t.a.raft.LastIndex() < t.entry:
	case t.majority(staying, stored):
		return nil
	case committed && !leansOnBacklog && commitProves(len(staying)+1, settled && t.a.unreachable(t.server.ID)):
		return nil
	case settled && t.late() && !t.majority(staying, works):
		return t.hold(core.RuleLiveQuorum, "the voters that stay would be no majority, as nothing shows these to work: %s; "+
			"bring them back or remove them first", failing(staying, t.leader.ID, works))
	// Statistics that are cached or blocked cannot show the entry in time, so their last word stands.
	case settled && (t.cached || t.latest == nil) && t.majority(staying, works):
		return nil
	}
	if time.Since(t.began) < storeLimit {
		return errUndecided
	}
	return t.hold(core.RuleLiveQuorum, "the voters %s have not stored the entry that the leader wrote to test the step; "+
		"look for a disk that is slow, full or hung", failing(staying, t.leader.ID, stored))
}

// known returns what the core makes of a member, which is nothing unless it runs.
func (t *trial) known(id raft.ServerID) core.ServerState {
	srv, _ := t.state.Server(id)
	return srv
}

func (t *trial) majority(voters []raft.ServerID, holds func(raft.ServerID) bool) bool {
	return majority(voters, t.leader.ID, holds)
}

// majority reports whether a condition holds for a majority of these voters. It does for the leader.
func majority(voters []raft.ServerID, leader raft.ServerID, holds func(raft.ServerID) bool) bool {
	return len(voters)-len(failing(voters, leader, holds)) >= quorum.Majority(len(voters))
}

func failing(voters []raft.ServerID, leader raft.ServerID, holds func(raft.ServerID) bool) []raft.ServerID {
	return slices.DeleteFunc(slices.Clone(voters), func(id raft.ServerID) bool { return id == leader || holds(id) })
}
