package fleet

import (
	"context"
	"slices"
)

// marked reports whether the shard's tags ask for its deletion.
func (g *group) marked() bool { return g.tagErr == nil && g.voters == 0 }

func (g *group) deleting() bool { return g.marked() || g.Roster.dissolved() }

// deleteShard gives up all of a shard's replicas in one write. It needs no leader, and cannot be
// undone: a group that has lost some replicas outside raft may have lost writes with them.
func (p *pass) deleteShard(ctx context.Context, g *group) {
	g.state, g.previousState = nil, nil
	if !g.marked() {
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
