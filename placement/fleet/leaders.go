package fleet

import (
	"cmp"
	"context"
	"math"

	"github.com/autopilot/autopilot"
)

// spreadLeaders moves the leadership of idle groups toward each host's share by capacity, and off
// draining hosts. Like the planner it lowers the sum of load²/capacity, so it comes to rest.
func (p *pass) spreadLeaders(ctx context.Context, idle []*group) {
	leaders := map[string]int{}
	for _, g := range p.groups {
		switch {
		case g.deleting() || g.leaderless():
		case g.Roster.Bootstrapped && g.heard.IsZero():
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
			srv, _ := g.state.Server(r.ID)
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
