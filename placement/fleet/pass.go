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
	budget   moveBudget
	progress Progress
}

func (l *leadership) pass(ctx context.Context) Progress {
	p := pass{leadership: l, progress: Progress{Term: l.term, Moving: []string{}, Waiting: []string{}, Holds: []Hold{}, Unplaced: []placement.Unplaced{}}}
	err := l.observe(ctx)
	if err == nil {
		p.plan, err = l.plan()
	}
	if err != nil {
		p.progress.Problem = err.Error()
		return p.progress
	}

	p.budget = l.newMoveBudget()
	var idle []*group
	for _, g := range p.mostUrgentFirst() {
		if p.reconcileShard(ctx, g) {
			idle = append(idle, g)
		}
	}
	p.spreadLeaders(ctx, idle)

	slices.Sort(p.progress.Moving)
	slices.Sort(p.progress.Waiting)
	slices.SortStableFunc(p.progress.Holds, compareHolds)
	p.progress.Holds = slices.CompactFunc(p.progress.Holds, func(a, b Hold) bool { return compareHolds(a, b) == 0 })
	for _, u := range p.plan.unplaced {
		if i, _ := slices.BinarySearchFunc(l.groups, u.Shard, func(g *group, id string) int { return cmp.Compare(g.ID, id) }); !l.leaderless(l.groups[i]) {
			p.progress.Unplaced = append(p.progress.Unplaced, u)
		}
	}
	return p.progress
}

func (l *leadership) leaderless(g *group) bool {
	return !g.leaderlessSince.IsZero() && l.now.Sub(g.leaderlessSince) >= electionTime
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

func (p *pass) markMoving(g *group)  { p.progress.Moving = append(p.progress.Moving, g.ID) }
func (p *pass) markWaiting(g *group) { p.progress.Waiting = append(p.progress.Waiting, g.ID) }

func (p *pass) hold(g *group, rule Rule, format string, args ...any) {
	p.progress.Holds = append(p.progress.Holds, Hold{g.ID, rule, fmt.Sprintf(format, args...)})
}

// reconcileShard starts whatever is due for a shard, and reports whether it has a leader and nothing
// to do.
func (p *pass) reconcileShard(ctx context.Context, g *group) (idle bool) {
	for _, r := range g.sortedRetries() {
		p.hold(g, RuleRetry, "%s", r.Cause)
	}
	next := g.Roster
	switch {
	case g.job != nil:
		p.markMoving(g)
		return false
	case g.Roster.Revision == 0:
		next = p.firstRoster(g)
	case g.state == nil && !g.Roster.Bootstrapped:
		if p.leaderless(g) {
			p.hold(g, RuleBootstrap, "its first members have elected no leader: %v; bring their hosts back, or begin again under a new ID", g.stateErr)
		}
	case g.state == nil && p.leaderless(g):
		p.hold(g, RuleNoQuorum, "it has no leader, and is left alone: %v; bring back a majority of its voters", g.stateErr)
		return false
	case g.state == nil:
		p.markMoving(g)
		return false
	case g.state.Config.Paused || g.state.Problem != "":
		p.hold(g, RuleAutopilot, "its autopilot changes nothing: %s", cmp.Or(g.state.Problem, "it is paused"))
		return false
	default:
		p.noteHolds(g)
		next = p.move(g, p.advance(g))
	}
	if p.write(ctx, g, next) || next.moving() || g.state != nil && g.votesPending() {
		p.markMoving(g)
		return false
	}
	return g.state != nil && len(p.plan.moves[g.ID]) == 0
}

// noteHolds names the replicas that are not well, and the moves that the group's guard holds for long.
func (p *pass) noteHolds(g *group) {
	for _, r := range g.Roster.Replicas {
		srv, known := g.state.Server(r.ID)
		switch {
		case p.recentlyDown(r.Host) && !r.Leaving:
			p.hold(g, RuleHostDown, "host %q is down; its replica is replaced unless it is back within DownWait", r.Host)
		case !p.up(r.Host) && !r.Leaving && len(p.plan.moves[g.ID]) == 0:
			p.hold(g, RuleHostDown, "host %q is down, and its replica cannot be replaced; bring it back, or add a host", r.Host)
		case !p.up(r.Host) && r.Phase == PhaseDeleting:
			p.hold(g, RuleHostDown, "host %q is down, with a replica to delete; bring it back, or take it off the list", r.Host)
		case p.up(r.Host) && known && !srv.Healthy && !r.Leaving && (r.Phase == PhaseActive || silentFor(g.state, srv) >= electionTime):
			p.hold(g, RuleUnhealthy, "replica %q is not healthy: %s; mend it, or drain its host", r.ID, srv.Reason)
		}
	}
	for _, h := range g.state.Holds {
		switch h.Rule {
		case autopilot.RuleAddressConflict, autopilot.RuleLiveQuorum, autopilot.RuleHook, autopilot.RuleRetry:
			p.hold(g, RuleAutopilot, "%v", h)
		}
	}
}

func silentFor(s *autopilot.State, srv autopilot.ServerState) time.Duration {
	return s.Time.Sub(cmp.Or(srv.SilentSince, s.Time))
}
