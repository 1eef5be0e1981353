package autopilot

import "fmt"

// giveWay has a leader that cannot serve make room for one that can. It comes before all else, and
// needs nothing of the Delegate, which may be waiting for the very FSM that is stuck.
func (p *planner) giveWay() {
	s := p.state
	leader := s.find(s.Leader)
	if !leader.Stalled && !s.longBacklogged(leader) {
		return
	}
	resign := move{action: ActionResign, server: leader}
	if h, held := p.blocked(resign); held {
		p.note(h)
		return
	}
	switch {
	case leader.DiskHung:
		p.goSilent(resign)
	case leader.Stalled:
		p.note(resign.hold(RuleLeader, "it cannot hand over while raft's loop is blocked, and goes silent only when "+
			"WatchDisk shows a write that hangs; unless it is restoring a snapshot, restart it"))
	default:
		p.handOverBacklogged(resign)
	}
	p.givesWay = !p.undecided()
}

// goSilent needs the others to be able to elect one of themselves. Where storage is shared they may
// be no better off, and an election takes several writes in a row where a leader carries on.
func (p *planner) goSilent(m move) {
	able := 0
	for i := range p.state.Servers {
		if srv := &p.state.Servers[i]; srv.voter() && srv.Responsive && srv.DiskWorks {
			able++
		}
	}
	if able < p.majority() {
		p.note(m.hold(RuleLiveQuorum, fmt.Sprintf("only %d of %d voters have just shown that their disks work, which is too few "+
			"to elect another; look at the storage, and have every server call WatchDisk", able, p.voters)))
		return
	}
	p.take(m, "its disk hangs, so it goes silent for the others to elect one of themselves")
}

func (p *planner) handOverBacklogged(resign move) {
	target := p.nextLeader((*ServerState).fitToLead)
	switch others := p.responsive - 1; {
	case target == nil:
		p.note(resign.hold(RuleLeader, "its FSM has a backlog, but no other voter is fit to lead"))
	case others < p.majority():
		p.note(resign.hold(RuleLiveQuorum, fmt.Sprintf("its FSM has a backlog, but only %d of %d voters are responsive without it, "+
			"which is no majority; bring voters back", others, p.voters)))
	default:
		if m := (move{action: ActionTransfer, server: target}); p.passes(m) {
			p.take(m, "the leader's FSM has had a backlog for StallThreshold")
		}
	}
}
