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
	p := plan{hosts: l.listed}
	groups := slices.DeleteFunc(slices.Clone(l.groups), (*group).deleting)
	for _, g := range groups {
		s := placement.Shard{ID: g.ID, Tags: g.Tags, Avoid: l.hostsToAvoid(g, l.avoided)}
		for _, r := range g.Roster.Replicas {
			if !r.Leaving {
				s.Replicas = append(s.Replicas, placement.Replica{Host: r.Host, Group: r.Group})
			}
		}
		if g.leaderless() {
			s.Tags = nil // its replicas weigh on their hosts, and stay there
		}
		p.shards = append(p.shards, s)
	}
	if reflect.DeepEqual(p.hosts, l.lastPlan.hosts) && reflect.DeepEqual(p.shards, l.lastPlan.shards) {
		return l.lastPlan, nil
	}
	if err := p.answer(p.shards); err != nil {
		return plan{}, err
	}

	// A host on which others have failed is still better than one on which this shard has.
	shards, again := slices.Clone(p.shards), false
	for i, g := range groups {
		if len(l.avoided) > 0 && len(l.stranded(g, p.moves[g.ID])) > 0 {
			shards[i].Avoid, again = l.hostsToAvoid(g, nil), true
		}
	}
	if again {
		if err := p.answer(shards); err != nil {
			return plan{}, err
		}
	}
	l.lastPlan = p
	return p, nil
}

func (p *plan) answer(shards []placement.Shard) error {
	result, err := placement.Plan(p.hosts, shards)
	p.moves, p.unplaced = map[string][]placement.Move{}, result.Unplaced
	for _, m := range result.Moves {
		p.moves[m.Shard] = append(p.moves[m.Shard], m)
	}
	slices.SortFunc(p.unplaced, compareUnplaced)
	return err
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
