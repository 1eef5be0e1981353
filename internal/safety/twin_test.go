package safety_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/faultplan"
	"github.com/autopilot/autopilot/testing/cluster"
)

// This file holds the first promise: a cluster is no worse off than it would be with the autopilot paused.

const (
	// margin is how many seconds two runs may differ by. An election or two more or less is raft's own chance.
	margin = 5
	reruns = 5
	// controlEvery is how many schedules there are for each that is also compared with itself.
	controlEvery = 4
)

// judgeSchedule runs a schedule at work and paused, and fails if it is repeatably worse at work with no excuse.
func judgeSchedule(t *testing.T, plan schedule, totals *report) outcome {
	run := func(twin bool, totals *report) (o outage) {
		synctest.Test(t, func(t *testing.T) { o = simulate(t, plan, twin, totals) })
		return o
	}
	rerun := func(twin bool) (runs []outage) {
		for range reruns {
			runs = append(runs, run(twin, nil))
		}
		slices.SortFunc(runs, func(a, b outage) int { return len(a.seconds) - len(b.seconds) })
		return runs
	}
	o := outcome{seed: plan.Seed, paused: run(true, nil), working: run(false, totals)}
	totals.add(o)

	// The control is the same comparison where there is no difference to find.
	if plan.Seed%controlEvery == 0 {
		totals.count("control, paused against paused: schedules", 1)
		if run(true, nil).worseThan(o.paused) {
			totals.count("control, paused against paused: worse in one run", 1)
			if repeatablyWorse(rerun(true), rerun(true)) {
				totals.count("control, paused against paused: repeatably worse", 1)
			}
		}
	}

	if o.paused.worseThan(o.working) {
		totals.count("at work against paused: better in one run", 1)
	}
	if !o.working.worseThan(o.paused) {
		return o
	}
	totals.count("at work against paused: worse in one run", 1)
	working, paused := rerun(false), rerun(true)
	if !repeatablyWorse(working, paused) {
		return o
	}
	e := excuseFor(working, paused)
	// Where all depends on who wins an election, one schedule in some thousands gets this far by chance.
	if e == none && !repeatablyWorse(rerun(false), rerun(true)) {
		totals.count("at work against paused: worse in five more runs, and not in the next five", 1)
		return o
	}
	totals.count("at work against paused: repeatably worse", 1)
	worst := working[reruns/2]
	if e == none && plan.Family != faultplan.FixedFaults && !slices.Equal(worst.displaced, paused[reruns/2].displaced) {
		e = otherFaults
	}
	if e == none {
		t.Errorf("%s: at work %s s without writes, and paused %s\n%s\n%s", worseThanPaused, lengths(working), lengths(paused), plan, worst.trace)
		return o
	}
	totals.excuse(loss{worseThanPaused, e}, plan.Seed)
	t.Logf("seed %d: %s: %s: %s s against %s", plan.Seed, worseThanPaused, e, lengths(working), lengths(paused))
	if *traces {
		t.Log(worst.trace)
	}
	return o
}

func (o outage) worseThan(other outage) bool { return len(o.seconds) > len(other.seconds)+margin }

// repeatablyWorse reports whether all but one of some runs are worse than all but one of others. Both are sorted.
func repeatablyWorse(runs, others []outage) bool { return runs[1].worseThan(others[reruns-2]) }

func lengths(runs []outage) string {
	var seconds []int
	for _, o := range runs {
		seconds = append(seconds, len(o.seconds))
	}
	return fmt.Sprint(seconds)
}

// excuseFor looks at the seconds that were lost at work, and in which most paused runs wrote. It returns
// none if most runs have more than the margin of those with no excuse, and otherwise the commonest excuse.
func excuseFor(working, paused []outage) excuse {
	lostPaused := map[int]int{}
	for _, o := range paused {
		for second := range o.seconds {
			lostPaused[second]++
		}
	}
	seconds, unexcusedRuns := map[excuse]int{}, 0
	for _, o := range working {
		unexcused := 0
		for second, e := range o.seconds {
			if 2*lostPaused[second] > reruns {
				continue
			}
			seconds[e]++
			if e == none {
				unexcused++
			}
		}
		if unexcused > margin {
			unexcusedRuns++
		}
	}
	delete(seconds, none)
	if 2*unexcusedRuns > reruns || len(seconds) == 0 {
		return none
	}
	return slices.MaxFunc(slices.Sorted(maps.Keys(seconds)), func(a, b excuse) int { return seconds[a] - seconds[b] })
}

// toMend is how long the autopilot may leave a vote where it does harm, once it could move it.
const toMend = 2 * time.Second

// A placement is the simulator's record of the votes at work, beside those that the paused twin keeps.
type placement struct {
	first []raft.Server // the members when the schedule began

	// These are written under simulation.mu.
	gained   map[raft.ServerID]time.Time // when the proof was written on which a server last got its vote or the lead
	promoted map[raft.ServerID]bool
	pruned   bool
	loneVote bool // the last promotion made an even number, short of an odd target, and no other server was ready

	leader       *cluster.Node
	exposedSince time.Time
	neglected    bool // when the autopilot could last act, it had left the cluster exposed for toMend
	last         excuse
	lastAt       time.Time
}

func (s *simulation) notePlacement(st step) {
	proved := s.truth.proofBegan(st.By)
	c, voters := s.config(), len(voterIDs(st.after))
	partner := slices.ContainsFunc(st.after, func(m raft.Server) bool { return m.Suffrage != raft.Voter && s.ready(st.leader, m, s.truth.inForce()) })
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &s.placement
	switch st.Action {
	case autopilot.ActionPromote:
		p.gained[st.ID], p.promoted[st.ID] = proved, true
		p.loneVote = voters%2 == 0 && c.TargetVoters%2 == 1 && voters < c.TargetVoters && voters > c.MinQuorum && !partner
	case autopilot.ActionTransfer:
		p.gained[st.ID] = proved
	case autopilot.ActionRemove:
		p.pruned = true
	}
}

// watchPlacement notes what would excuse this second, if it has no write where the twin has one.
func (s *simulation) watchPlacement() {
	p, now, leader := &s.placement, s.truth.inForce(), s.leader()
	if leader != nil && s.canLead(leader.ID, s.members, now, noStores) {
		if leader != p.leader {
			p.leader, p.exposedSince = leader, time.Time{}
		}
		p.exposedSince = while(s.exposed(leader, now), p.exposedSince)
		if neglected := lasted(p.exposedSince, toMend); neglected != p.neglected {
			p.neglected = neglected
			s.log("a vote is left where it does harm: %t", neglected)
		}
	}
	if time.Now().Before(s.client.began) {
		return
	}
	e, found := s.whyWorse(now)
	if found {
		p.last, p.lastAt = e, time.Now()
	} else if !lasted(p.lastAt, toResume) {
		e = p.last // raft has yet to elect a leader, or to end its back-off
	}
	if second := s.client.second(time.Now()); s.excuses[second] == none {
		s.excuses[second] = e
	}
}

// whyWorse looks for a cause of an outage that the twin need not have.
func (s *simulation) whyWorse(now faults) (e excuse, found bool) {
	misplaced := func(h harm) bool { return !s.works(s.members, now, h) && s.works(s.placement.first, now, h) }
	if slices.ContainsFunc([]harm{noStores, noStores | stuckFSM, anyHarm}, misplaced) {
		return s.whyMisplaced(), true
	}
	if !lasted(s.client.waitingSince(), time.Second) {
		return none, false
	}
	sound := slices.DeleteFunc(s.c.Nodes(), func(n *cluster.Node) bool { return now.harm(n.ID, noStores) })
	if leader := s.placement.leader; leader != nil {
		s.mu.Lock()
		proved := s.placement.gained[leader.ID]
		s.mu.Unlock()
		// An FSM is slow only when it is given a write. The judge of steps has failed a transfer to one that was stuck already.
		hitLater := func(f fault) bool {
			return !proved.IsZero() && (!f.began.Before(proved) || f.harm == stuckFSM || f.harm == slowFSM && s.client.began.After(proved))
		}
		later := now.where(hitLater)
		if later.harm(leader.ID, anyHarm) || slices.ContainsFunc(s.members, func(m raft.Server) bool { return later.part(leader.ID, m.ID) }) {
			return afterProof, true
		}
	}
	if s.leader() == nil && s.works(s.members, now, noStores) {
		if _, stranded := s.stranded(sound); stranded {
			return afterProof, true // the leader was lost before its change had reached the others
		}
	}
	return none, false
}

// whyMisplaced is for voters that have no working majority where the twin's have one. Each step has left one,
// or the judge of steps has failed it, so faults since then have taken it.
func (s *simulation) whyMisplaced() excuse {
	c, history := s.config(), s.truth.history()
	s.mu.Lock()
	defer s.mu.Unlock()
	p, voters := &s.placement, len(voterIDs(s.members))
	everyoneVotes := c.TargetVoters == 0 && c.ZoneTag == ""
	fewerWanted := p.pruned || len(s.removed) > 0 || s.configured || slices.ContainsFunc(history, func(f fault) bool { return f.harm == drained })
	switch {
	case p.neglected, p.loneVote && voters%2 == 0:
		return none
	case voters%2 == 0 && voters > len(voterIDs(p.first)) && everyoneVotes, voters < len(voterIDs(p.first)) && fewerWanted:
		return askedFor
	default:
		return afterProof
	}
}

// exposed reports whether the loss of one server or zone would stop the cluster and not its twin, while
// the leader could mend that with a vote that the twin has, or by dropping a dead one.
func (s *simulation) exposed(leader *cluster.Node, now faults) bool {
	ready := func(m raft.Server) bool { return s.ready(leader, m, now) }
	voters := votersOf(s.members)
	live := slices.DeleteFunc(slices.Clone(voters), func(v raft.Server) bool { return !ready(v) })
	twins := slices.DeleteFunc(votersOf(s.placement.first), func(v raft.Server) bool { return !ready(v) })
	spare, twinsSpare := len(live)-len(voters)/2-1, len(twins)-len(votersOf(s.placement.first))/2-1
	unclear := func(v raft.Server) bool { return !ready(v) && !s.dead(leader, v, now) }
	if now.harm("", paused|distorted) || now.harm(leader.ID, anyHarm) || spare < 0 || twinsSpare <= 0 || slices.ContainsFunc(voters, unclear) {
		return false
	}
	c, hasDead := s.config(), len(live) < len(voters)
	if spare == 0 && hasDead && len(voters)%2 == 0 && len(voters) > c.MinQuorum {
		return true
	}
	s.mu.Lock()
	promoted := maps.Clone(s.placement.promoted)
	s.mu.Unlock()
	return slices.ContainsFunc(twins, func(m raft.Server) bool {
		// One that has had its vote back already may be flapping, and must wait.
		if !slices.Contains(s.members, raft.Server{Suffrage: raft.Nonvoter, ID: m.ID, Address: m.Address}) || promoted[m.ID] || now.harm(m.ID, drained) {
			return false
		}
		zoneWaits := c.ZoneTag != "" && s.largestZone(live) > spare && s.largestZone(twins) <= twinsSpare &&
			!slices.ContainsFunc(live, func(v raft.Server) bool { return slices.Contains(s.zoneOf(m.ID), v.ID) })
		return spare == 0 && hasDead || zoneWaits
	})
}

// ready reports whether nothing is wrong with a member, and its disk has what the leader's had a threshold ago.
func (s *simulation) ready(leader *cluster.Node, m raft.Server, now faults) bool {
	return s.addressed(m, now) && !now.harm(m.ID, anyHarm) && !now.part(leader.ID, m.ID) && s.caughtUp(leader, m.ID, threshold)
}

// dead reports whether a member is silent, or has stored nothing for long enough to be found stalled.
func (s *simulation) dead(leader *cluster.Node, m raft.Server, now faults) bool {
	return !s.addressed(m, now) || now.part(leader.ID, m.ID) || now.harm(m.ID, hungDisk|fullDisk) && !s.caughtUp(leader, m.ID, toNotice)
}

func (s *simulation) caughtUp(leader *cluster.Node, id raft.ServerID, within time.Duration) bool {
	return s.truth.lastBefore(id, time.Now().Add(1)).compare(s.truth.lastBefore(leader.ID, time.Now().Add(-within))) >= 0
}

// largestZone returns how many of some servers share a zone, at most.
func (s *simulation) largestZone(servers []raft.Server) (most int) {
	in := map[string]int{}
	for _, m := range servers {
		zone := s.record(m.ID).Tags["zone"]
		in[zone]++
		most = max(most, in[zone])
	}
	return most
}
