package fleet

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement"
)

// electionTime is how long a group may be without a leader before that is worth a report.
const electionTime = 5 * time.Second

// A pass decides what to do about each shard, once. It reads the fleet (observe.go), finds the replicas to give up
// (failures.go), works out each next Roster (plan.go) within the limits (budget.go), and starts the writes (job.go).
type pass struct {
	*leadership
	plan     plan
	budget   moveBudget
	progress Progress
}

func (l *leadership) pass(ctx context.Context) Progress {
	p := pass{leadership: l, progress: Progress{Term: l.term, Moving: []string{}, Waiting: []string{}, Holds: []Hold{}, Unplaced: []placement.Unplaced{}}}
	err := l.observe(ctx)
	p.progress.Avoided = l.avoided
	if err == nil {
		p.plan, err = l.plan()
	}
	if err != nil {
		p.progress.Problem = err.Error()
		return p.progress
	}

	p.budget = l.newMoveBudget()
	var idle []*group
	for _, g := range l.mostUrgentFirst(l.groups) {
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
		if i, _ := slices.BinarySearchFunc(l.groups, u.Shard, func(g *group, id string) int { return cmp.Compare(g.ID, id) }); !l.groups[i].leaderless() {
			p.progress.Unplaced = append(p.progress.Unplaced, u)
		}
	}
	return p.progress
}

// mostUrgentFirst gives the room under the limits to the shards with the most members down or
// failed, then to those on draining hosts, and then to those that have begun to move.
func (l *leadership) mostUrgentFirst(groups []*group) []*group {
	urgency := map[*group]int{}
	for _, g := range groups {
		for _, r := range g.Roster.Replicas {
			switch {
			case r.beingRemoved():
			case r.member() && (!l.up(r.Host) || r.Phase == PhaseActive && l.whyGivenUp(g, r) != ""):
				urgency[g] += 1 << 20
			case l.hosts[r.Host].Drain:
				urgency[g] |= 2
			case r.Phase == PhaseQueued:
				urgency[g] |= 1
			}
		}
	}
	return slices.SortedStableFunc(slices.Values(groups), func(a, b *group) int { return urgency[b] - urgency[a] })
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
	case g.deleting():
		p.deleteShard(ctx, g)
		return false
	case g.Roster.Revision == 0:
		next = p.firstRoster(g)
	case g.stateTime.IsZero():
		p.markWaiting(g)
		return false
	case g.state == nil && !g.Roster.Bootstrapped:
		if g.leaderless() {
			p.hold(g, RuleBootstrap, "its first members have elected no leader: %v; bring their hosts back, or begin again under a new ID", g.stateErr)
		}
	case g.state == nil && g.leaderless():
		p.hold(g, RuleNoQuorum, "it has no leader, and is left alone: %v; bring back a majority of its voters", g.stateErr)
		return false
	case g.state == nil:
		p.markMoving(g)
		return false
	case g.state.Config.Paused || g.state.Problem != "":
		p.hold(g, RuleAutopilot, "its autopilot changes nothing: %s", cmp.Or(g.state.Problem, "it is paused"))
		return false
	default:
		p.addHolds(g)
		next = p.nextRoster(g, p.advancePhases(g))
	}
	if p.write(ctx, g, next) || next.moving() || g.state != nil && g.votesPending() {
		p.markMoving(g)
		if p.underWay(g) {
			g.askSoon()
		}
		return false
	}
	return g.state != nil && len(p.plan.moves[g.ID]) == 0
}

// underWay reports whether a shard that is moving may change at any time. One that waits for room, or
// for a host that fails, can be many for long.
func (p *pass) underWay(g *group) bool {
	return p.movesInFlight(g, g.Roster) > 0 || !slices.ContainsFunc(g.Roster.Replicas, Replica.arriving)
}

const downWithReplica = "host %q is down, with a replica to delete; bring it back, or take it off the list"

// addHolds names the replicas that are not well, and the moves that the group's guard holds for long.
func (p *pass) addHolds(g *group) {
	for _, r := range g.Roster.Replicas {
		srv, known := g.state.Server(r.ID)
		switch {
		case p.recentlyDown(r.Host) && !r.Leaving:
			p.hold(g, RuleHostDown, "host %q is down; its replica is replaced unless it is back within DownWait", r.Host)
		case !p.up(r.Host) && !r.Leaving && len(p.plan.moves[g.ID]) == 0:
			p.hold(g, RuleHostDown, "host %q is down, and its replica cannot be replaced; bring it back, or add a host", r.Host)
		case !p.up(r.Host) && r.Phase == PhaseDeleting:
			p.hold(g, RuleHostDown, downWithReplica, r.Host)
		case p.up(r.Host) && known && !srv.Healthy && !r.Leaving && (r.Phase == PhaseActive || r.Phase == PhaseJoining && g.stalled(r)):
			p.hold(g, RuleUnhealthy, "replica %q is not healthy: %s; %s", r.ID, srv.Reason,
				cmp.Or(whyNotReplaced(r, srv), "once that has lasted for DownWait, it is replaced if another host can take it"))
		}
	}
	for _, r := range p.unreplaced(g, p.plan.moves[g.ID]) {
		p.hold(g, RuleUnreplaceable, "replica %q has failed, and stays for want of a free host on which the shard has not; mend it, or add a host", r.ID)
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

// markedForDeletion reports whether the shard's tags ask for its deletion.
func (g *group) markedForDeletion() bool { return g.tagErr == nil && g.voters == 0 }

func (g *group) deleting() bool { return g.markedForDeletion() || g.Roster.deletionBegun() }

// deleteShard gives up all of a shard's replicas in one write. It needs no leader, and cannot be
// undone: a group that has lost some replicas outside raft may have lost writes with them.
func (p *pass) deleteShard(ctx context.Context, g *group) {
	g.state, g.previousState = nil, nil
	if !g.markedForDeletion() {
		p.hold(g, RuleDeleted, "it was marked for deletion, which cannot be undone; take it off the list once its roster is empty")
	}
	next := Roster{Revision: g.Roster.Revision, Bootstrapped: true, Replicas: []Replica{}}
	for _, r := range g.Roster.Replicas {
		if r.Phase == PhaseQueued || p.lost(r) {
			continue
		}
		r.Phase, r.Leaving = PhaseDeleting, true
		next.Replicas = append(next.Replicas, r)
	}
	if i := slices.IndexFunc(next.Replicas, func(r Replica) bool { return !p.up(r.Host) }); i >= 0 {
		p.hold(g, RuleHostDown, downWithReplica, next.Replicas[i].Host)
	}
	if p.write(ctx, g, next) {
		p.markMoving(g)
	}
}

// spreadLeaders moves the leadership of idle groups toward each host's share by capacity, and off
// draining hosts. Like the planner it lowers the sum of load²/capacity, so it comes to rest.
func (p *pass) spreadLeaders(ctx context.Context, idle []*group) {
	leaders := map[string]int{}
	for _, g := range p.groups {
		switch {
		case g.deleting() || g.leaderless():
		case g.Roster.Bootstrapped && g.stateTime.IsZero():
			return // the count would be wrong
		default:
			leaders[g.leader]++
		}
	}
	cost := func(host string, nth int) float64 {
		if h := p.hosts[host]; p.up(host) && !h.Drain {
			return float64(2*nth-1) / cmp.Or(h.Capacity, 1)
		}
		return math.Inf(1)
	}
	for _, g := range idle {
		var successor *Replica
		least := cost(g.leader, leaders[g.leader])
		for i, r := range g.Roster.Replicas {
			srv := g.server(r.ID)
			if c := cost(r.Host, leaders[r.Host]+1); c < least && r.member() && srv.Suffrage == autopilot.Voter && srv.Stable {
				successor, least = &g.Roster.Replicas[i], c
			}
		}
		switch {
		case successor == nil:
			delete(g.retries, moveLeader)
		case g.state.FailureTolerance == 0 && !g.state.Healthy, g.backsOff(moveLeader, p.now):
		case !p.budget.fits(successor.Host):
			p.markWaiting(g)
		default:
			p.budget.take(successor.Host)
			leaders[g.leader]--
			leaders[successor.Host]++
			p.markMoving(g)
			if p.start(ctx, g, &job{roster: g.Roster, leader: successor}) {
				g.leader = successor.Host
			}
		}
	}
}
