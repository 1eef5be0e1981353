package placement

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// outcome returns every replica that the shard is to have, sorted by host.
func (l *layout) outcome() []replica {
	after := append(make([]replica, 0, len(l.uncounted)+len(l.slots)), l.uncounted...)
	for _, s := range l.slots {
		after = append(after, replica{s.host, l.groups[s.group].name})
	}
	l.taken.clear()
	for _, r := range after {
		l.taken.add(r.host)
	}
	for h, covered := range l.covers {
		if covered && !l.taken.has(h) {
			after = append(after, replica{h, GroupCover})
		}
	}
	slices.SortFunc(after, byHost)
	return after
}

func (p *pool) named(replicas []replica) []Replica {
	named := make([]Replica, len(replicas))
	for i, r := range replicas {
		named[i] = Replica{p.hosts[r.host].ID, r.group}
	}
	slices.SortStableFunc(named, func(a, b Replica) int { return cmp.Compare(a.Host, b.Host) })
	return named
}

// appendMoves adds the moves that lead to after. Members come first, so that they are complete
// before the host of an old one is needed for a non-voter.
func (l *layout) appendMoves(moves []Move, after []replica) []Move {
	created, deleted := without(after, l.before), without(l.before, after)
	freed := func(r replica) int {
		return slices.IndexFunc(deleted, func(d replica) bool { return d.host == r.host })
	}
	turn := func(r replica) int {
		switch {
		case r.group == GroupMember:
			return 0
		case freed(r) < 0:
			return 1
		default:
			return 2
		}
	}
	slices.SortStableFunc(created, func(a, b replica) int { return turn(a) - turn(b) })

	move := func(action Action, r replica, reason string) {
		moves = append(moves, Move{action, l.shard.ID, l.hosts[r.host].ID, r.group, reason})
	}
	for _, r := range created {
		if i := freed(r); i >= 0 {
			move(ActionDelete, deleted[i], "the replica on this host changes to the group "+r.group)
		}
		move(ActionCreate, r, l.whyCreated(r, deleted))
	}
	for _, r := range deleted {
		if !slices.ContainsFunc(created, func(c replica) bool { return c.host == r.host }) {
			move(ActionDelete, r, l.whyDeleted(r))
		}
	}
	return moves
}

func without(all, sorted []replica) (rest []replica) {
	for _, r := range all {
		if !holds(sorted, r) {
			rest = append(rest, r)
		}
	}
	return rest
}

func inGroup(replicas []replica, group string) (n int) {
	for _, r := range replicas {
		if r.group == group {
			n++
		}
	}
	return n
}

func (l *layout) whyCreated(r replica, deleted []replica) string {
	switch {
	case r.group == GroupCover:
		return "the shard covers this host"
	case inGroup(deleted, r.group) > 0:
		return "it replaces another"
	default:
		return "the group is short of its count"
	}
}

func (l *layout) whyDeleted(r replica) string {
	g := l.groupNamed(r.group)
	switch {
	case l.deleting:
		return "the shard is marked for deletion"
	case r.host >= l.listed:
		return "its host is not listed"
	case l.hosts[r.host].Down:
		return "its host is down"
	case l.hosts[r.host].Drain:
		return "its host is draining"
	case g < 0 && (r.group != GroupCover || l.cover == nil):
		return "no tag asks for its group"
	case g < 0 || !l.fits[g][r.host]:
		return "its host does not match the tags"
	case inGroup(l.before, r.group) > l.groups[g].count:
		return "the group is over its count"
	case l.avoids(r.host):
		return "the shard avoids its host"
	}
	for k, values := range l.values {
		if g == members && slices.ContainsFunc(l.before, func(o replica) bool {
			return o != r && o.group == r.group && l.fits[g][o.host] && values[o.host] == values[r.host]
		}) {
			return fmt.Sprintf("it shares its %s with another member", l.vary[k])
		}
	}
	return "the load or the spread is better without it"
}

func (l *layout) appendUnplaced(unplaced []Unplaced) []Unplaced {
	if l.problem != nil {
		unplaced = append(unplaced, Unplaced{Shard: l.shard.ID, Cause: CauseInvalid, Reason: l.shard.wrap(l.problem).Error()})
	}
	for g, need := range l.groups {
		if missing := need.count - l.count(g); missing > 0 {
			cause, reason := l.whyMissing(g)
			unplaced = append(unplaced, Unplaced{l.shard.ID, need.name, missing, cause, reason})
		}
	}
	// To have nothing to cover is no fault in itself.
	if l.unmatched[GroupCover] != "" && inGroup(l.uncounted, GroupCover) > 0 {
		unplaced = append(unplaced, Unplaced{l.shard.ID, GroupCover, 0, CauseImpossible, l.whyUnmatched(GroupCover)})
	}
	return unplaced
}

func (l *layout) whyUnmatched(group string) string {
	return fmt.Sprintf("impossible: no host matches %q, so the group keeps what it has", l.unmatched[group])
}

func (l *layout) whyMissing(g int) (Cause, string) {
	if name := l.groups[g].name; l.unmatched[name] != "" {
		return CauseImpossible, l.whyUnmatched(name)
	}
	count, fitting := l.groups[g].count, 0
	for _, fits := range l.fits[g] {
		if fits {
			fitting++
		}
	}
	if fitting < count {
		return CauseImpossible, fmt.Sprintf("impossible: it needs %d hosts that match the tags and are neither down nor draining, and has %d", count, fitting)
	}
	keys := strings.Join(l.vary, " and ")
	if w, want := l.reference, l.wanted(); w != nil && w.ceiling.members == want.members && (l.short || w.ceiling.nonVoters == want.nonVoters && len(l.uncounted) == 0) && !l.deletesNothing() {
		return CauseBudget, fmt.Sprintf("past the search budget: no way was found to place all with members that differ in %s, though there may be one", keys)
	}
	if g == members {
		return CauseImpossible, fmt.Sprintf("impossible: no %d of the usable hosts differ in %s", count, keys)
	}
	return CauseImpossible, "impossible: the shard's other replicas need the hosts that match"
}
