package fleet

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement"
)

// electionTime is how long a group may be without a leader before that is worth a report.
const electionTime = 5 * time.Second

// A pass decides what to do about each shard, once.
type pass struct {
	*leadership
	plan     plan
	room     room
	progress Progress
}

func (l *leadership) pass(ctx context.Context) Progress {
	p := pass{leadership: l, progress: Progress{Term: l.term, Holds: []Hold{}, Unplaced: []placement.Unplaced{}}}
	err := l.observe(ctx)
	if err == nil {
		p.plan, err = l.plan()
	}
	if err != nil {
		p.progress.Problem = err.Error()
		return p.progress
	}

	p.room = l.newRoom()
	var idle []*group
	for _, g := range p.mostUrgentFirst() {
		if p.tend(ctx, g) {
			idle = append(idle, g)
		}
	}
	p.spreadLeaders(ctx, idle)

	slices.SortStableFunc(p.progress.Holds, compareHolds)
	p.progress.Holds = slices.CompactFunc(p.progress.Holds, func(a, b Hold) bool { return compareHolds(a, b) == 0 })
	for _, u := range p.plan.unplaced {
		if i, _ := slices.BinarySearchFunc(l.groups, u.Shard, func(g *group, id string) int { return cmp.Compare(g.ID, id) }); !l.lost(l.groups[i]) {
			p.progress.Unplaced = append(p.progress.Unplaced, u)
		}
	}
	return p.progress
}

func (l *leadership) lost(g *group) bool {
	return !g.lostSince.IsZero() && l.now.Sub(g.lostSince) >= electionTime
}

// mostUrgentFirst gives the room under the limits to the shards with the most members down, then to
// those on draining hosts, and then to those that have begun to move.
func (p *pass) mostUrgentFirst() []*group {
	urgency := make(map[*group]int, len(p.groups))
	for _, g := range p.groups {
		for _, r := range g.Roster.Replicas {
			switch {
			case r.retired():
			case r.member() && !p.up(r.Host):
				urgency[g] += 1 << 20
			case p.hosts[r.Host].Drain:
				urgency[g] |= 2
			case r.Phase == PhaseQueued:
				urgency[g] |= 1
			}
		}
	}
	return slices.SortedStableFunc(slices.Values(p.groups), func(a, b *group) int { return urgency[b] - urgency[a] })
}

func (p *pass) hold(g *group, rule Rule, format string, args ...any) {
	p.progress.Holds = append(p.progress.Holds, Hold{g.ID, rule, fmt.Sprintf(format, args...)})
}

// tend starts whatever is due for a shard, and reports whether it has a leader and nothing to do.
func (p *pass) tend(ctx context.Context, g *group) (idle bool) {
	for _, r := range g.sortedRetries() {
		p.hold(g, RuleRetry, "%s", r.cause)
	}
	next := g.Roster
	switch {
	case g.job != nil:
		p.progress.Moving++
		return false
	case g.Roster.Revision == 0:
		next = p.found(g)
	case g.state == nil:
		if p.lost(g) {
			p.hold(g, RuleNoQuorum, "it has no leader, and is left alone: %v; bring back a majority of its voters", g.noState)
		} else if g.Roster.Bootstrapped {
			p.progress.Moving++
		}
		if g.Roster.Bootstrapped {
			return false
		}
	case g.state.Config.Paused || g.state.Problem != "":
		p.hold(g, RuleAutopilot, "its autopilot changes nothing: %s", cmp.Or(g.state.Problem, "it is paused"))
		return false
	default:
		p.report(g)
		next = p.move(g, p.advance(g))
	}
	if p.write(ctx, g, next) || next.moving() {
		p.progress.Moving++
		return false
	}
	return g.state != nil && len(p.plan.moves[g.ID]) == 0
}

// report names the replicas that are not well.
func (p *pass) report(g *group) {
	for _, r := range g.Roster.Replicas {
		srv, known := g.state.Server(r.ID)
		switch {
		case p.awaited(r.Host) && !r.Leaving:
			p.hold(g, RuleHostDown, "host %q is down; its replica is replaced unless it is back within DownWait", r.Host)
		case !p.up(r.Host) && r.Phase == PhaseDeleting:
			p.hold(g, RuleHostDown, "host %q is down, with a replica to delete; bring it back, or take it off the list", r.Host)
		case p.up(r.Host) && known && !srv.Healthy && !r.Leaving && (r.Phase == PhaseActive || silentFor(g.state, srv) >= electionTime):
			p.hold(g, RuleUnhealthy, "replica %q is not healthy: %s; mend it, or drain its host", r.ID, srv.Reason)
		}
	}
}

func silentFor(s *autopilot.State, srv autopilot.ServerState) time.Duration {
	return s.Time.Sub(cmp.Or(srv.SilentSince, s.Time))
}

// found returns the first Roster of a new shard, if it can begin now. It waits for all its members,
// so that no write is ever kept on fewer hosts than was asked for.
func (p *pass) found(g *group) Roster {
	next := p.adopt(g.Roster, p.plan.moves[g.ID])
	var err error
	if next.Voters, err = (placement.Shard{ID: g.ID, Tags: g.Tags}).Voters(); err != nil {
		return g.Roster // it is among the unplaced
	}
	if founders := len(next.founders()); founders < next.Voters {
		p.hold(g, RuleBootstrap, "only %d of its %d members can be placed; add hosts, or change its tags", founders, next.Voters)
		return g.Roster
	}
	if g.backsOff(setRoster, p.now) {
		return g.Roster
	}
	if !p.room.startFounders(next) {
		p.progress.Waiting++
		return g.Roster
	}
	return next
}

// move returns the Roster with the planned moves in it if they may begin, and with as many queued
// replicas started as there is room for.
func (p *pass) move(g *group, roster Roster) Roster {
	if g.backsOff(setRoster, p.now) {
		return roster
	}
	moves := p.plan.moves[g.ID]
	if members, err := (placement.Shard{ID: g.ID, Tags: g.Tags}).Voters(); err == nil && p.mayBegin(g, roster, moves) {
		next := p.adopt(roster, moves)
		next.Voters = members
		// A plan that has to wait is better made again when its turn comes.
		if p.room.startQueued(next) || !slices.ContainsFunc(next.Replicas, queued) {
			return next
		}
		p.progress.Waiting++
		return roster
	}
	if !p.room.startQueued(roster) && slices.ContainsFunc(roster.Replicas, queued) {
		p.progress.Waiting++
	}
	return roster
}

func queued(r Replica) bool { return r.Phase == PhaseQueued }

// mayBegin holds a shard's moves while a host may yet come back. Moves that repair nothing also
// wait for the shard's last ones to end and for its members to be healthy.
func (p *pass) mayBegin(g *group, roster Roster, moves []placement.Move) bool {
	deletes := map[string]bool{}
	repairs := false
	for _, m := range moves {
		if m.Action == placement.ActionDelete {
			if p.awaited(m.Host) {
				return false
			}
			deletes[m.Host], repairs = true, repairs || !p.up(m.Host) || p.hosts[m.Host].Drain
		}
	}
	if slices.ContainsFunc(roster.Replicas, func(r Replica) bool { return r.member() && !r.Leaving && p.awaited(r.Host) }) {
		return false
	}
	if repairs || len(deletes) == 0 {
		return true
	}
	for host := range p.downSince {
		if p.awaited(host) {
			p.hold(g, RuleHostDown, "a host is down; moves for balance wait until it is back or given up")
			return false
		}
	}
	return !roster.moving() && !slices.ContainsFunc(roster.Replicas, func(r Replica) bool {
		srv, _ := g.state.Server(r.ID)
		return r.member() && !r.Leaving && !deletes[r.Host] && !srv.Healthy
	})
}
