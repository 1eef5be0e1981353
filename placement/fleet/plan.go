package fleet

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/placement"
)

// A plan is the planner's answer, with its question.
type plan struct {
	hosts    []placement.Host
	shards   []placement.Shard
	moves    map[string][]placement.Move // by shard
	unplaced []placement.Unplaced
}

// plan asks the planner about the fleet as it will be once the moves under way are done.
func (l *leadership) plan() (plan, error) {
	p := plan{hosts: l.listed, shards: make([]placement.Shard, len(l.groups))}
	for i, g := range l.groups {
		p.shards[i] = placement.Shard{ID: g.ID, Tags: g.Tags}
		for _, r := range g.Roster.Replicas {
			if !r.Leaving {
				p.shards[i].Replicas = append(p.shards[i].Replicas, placement.Replica{Host: r.Host, Group: r.Group})
			}
		}
		if l.leaderless(g) {
			p.shards[i].Tags = nil // its replicas weigh on their hosts, and stay there
		}
	}
	if reflect.DeepEqual(p.hosts, l.lastPlan.hosts) && reflect.DeepEqual(p.shards, l.lastPlan.shards) {
		return l.lastPlan, nil
	}

	result, err := placement.Plan(p.hosts, p.shards)
	if err != nil {
		return plan{}, err
	}
	p.moves = map[string][]placement.Move{}
	for _, m := range result.Moves {
		p.moves[m.Shard] = append(p.moves[m.Shard], m)
	}
	p.unplaced = result.Unplaced
	slices.SortFunc(p.unplaced, compareUnplaced)
	l.lastPlan = p
	return p, nil
}

// withMoves returns the Roster with a shard's moves in it, all at once. Half of a group's moves
// would be a placement that nobody planned.
func (l *leadership) withMoves(roster Roster, moves []placement.Move) Roster {
	roster = roster.clone()
	for _, m := range moves {
		// A replica that is still there serves again, in whichever group, without a new copy.
		i := slices.IndexFunc(roster.Replicas, func(r Replica) bool { return r.Host == m.Host && !r.retired() })
		switch {
		case m.Action == placement.ActionDelete:
			roster.Replicas[i].Leaving = true
		case i >= 0:
			roster.Replicas[i].Leaving, roster.Replicas[i].Group = false, m.Group
		default:
			roster.Replicas = append(roster.Replicas, Replica{
				ID:   raft.ServerID(fmt.Sprintf("%s-r%d", m.Host, roster.Revision+1)),
				Host: m.Host, Address: l.hosts[m.Host].Address, Group: m.Group, Phase: PhaseQueued,
			})
		}
	}
	roster.Replicas = slices.DeleteFunc(roster.Replicas, func(r Replica) bool { return r.Leaving && r.Phase == PhaseQueued })
	return roster
}
