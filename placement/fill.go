package placement

import (
	"math"
	"slices"
)

// placeMembers gives the shard as many members as it can have. With one vary key any choice can be
// completed, so it takes the lightest hosts. With several, that may be a dead end, and it searches.
func (l *layout) placeMembers() {
	if l.deletesNothing() {
		return
	}
	want := l.groups[members].count
	l.addMembers()
	// So far the uncounted are non-voters whose filters match no host. One gives up its host only to a
	// member that has found no other.
	kept := l.uncounted
	if len(kept) > 0 && l.count(members) == want {
		return
	}
	l.uncounted = nil
	l.addMembers()
	if len(l.values) > 1 {
		l.searchMembers(kept)
	}
	for _, r := range kept {
		l.addLoad(r.host, -1)
		if l.at(r.host) < 0 {
			l.keepUncounted(r)
		}
	}
	if have := l.count(members); have < want {
		l.short = true
		l.keepStandIns(want - have)
	}
}

func (l *layout) addMembers() {
	for n := l.count(members); n < l.groups[members].count; n++ {
		if host, crowding := l.bestFree(members, -1, nil); host != nowhere && crowding == 0 {
			l.add(slot{host, members})
			continue
		}
		// Members come first. The non-voter is placed again later, if it can be.
		i := slices.IndexFunc(l.slots, func(s slot) bool {
			return s.group != members && l.fits[members][s.host] && l.crowding(slot{s.host, members}, -1) == 0
		})
		if i < 0 {
			return
		}
		l.slots[i].group = members
	}
}

// keepStandIns keeps members that the tags no longer want, in place of the missing ones. Unless
// those on usable hosts make up the count, all of them stay.
func (l *layout) keepStandIns(missing int) {
	var all, usable []replica
	for _, r := range l.before {
		if i := l.at(r.host); r.group == GroupMember && i < 0 {
			all = append(all, r)
			if l.hosts[r.host].usable() {
				usable = append(usable, r)
			}
		}
	}
	if len(usable) >= missing && l.unmatched[GroupMember] == "" {
		all = usable[:missing]
	}
	for _, r := range all {
		l.keepUncounted(r)
	}
}

// bestFree returns the host, neither barred nor with a replica of this shard, that suits a group best,
// leaving slot except aside: the least crowded, then one that need not change its group, then the lightest.
func (l *layout) bestFree(group, except int, barred []int) (best int, crowding uint64) {
	l.taken.clear()
	l.had.clear()
	l.tried.clear()
	for _, s := range l.slots {
		if s.host != nowhere {
			l.taken.add(s.host)
		}
	}
	for _, r := range l.uncounted {
		l.taken.add(r.host)
	}
	for _, h := range barred {
		l.taken.add(h)
	}
	for _, r := range l.before {
		if r.group != l.groups[group].name {
			l.had.add(r.host)
		}
	}

	l.tally(group, except, 1)
	defer l.tally(group, except, -1)

	best, least, fits := nowhere, uint64(math.MaxUint64), l.fits[group]
	for _, h := range l.loads().order {
		if !fits[h] || l.tried.has(l.kind[h]) || l.taken.has(h) {
			continue
		}
		var cost uint64
		for k, values := range l.values {
			cost += 2 * weight(k) * uint64(l.tallies[k][values[h]])
		}
		if l.had.has(h) {
			cost++
		} else {
			l.tried.add(l.kind[h])
		}
		if cost < least {
			best, least = h, cost
			if cost == 0 {
				break
			}
		}
	}
	return best, least / 2
}

// tally counts a group's slots by value, or takes that back. It is crowding for all hosts at once.
func (l *layout) tally(group, except, n int) {
	for k, values := range l.values {
		if k == len(l.tallies) {
			l.tallies = append(l.tallies, make([]int, len(l.hosts)))
		}
		for i, s := range l.slots {
			if i != except && s.group == group && s.host != nowhere {
				l.tallies[k][values[s.host]] += n
			}
		}
	}
}

// arrange fills the named groups and spreads them, and takes what it can off the hosts to avoid.
func (l *layout) arrange() {
	l.addNonVoters()
	for moved := len(l.values)+len(l.avoided) > 0; moved; {
		moved = false
		for i := range l.slots { // members have the first choice
			moved = l.slots[i].group == members && l.evacuate(i) || moved
		}
		for i := range l.slots {
			moved = l.slots[i].group != members && (l.evacuate(i) || l.spread(i)) || moved
		}
		if moved && len(l.avoided) > 0 {
			l.addNonVoters()
		}
	}
}

// evacuate moves slot i to a free host, if it is on one to avoid.
func (l *layout) evacuate(i int) bool {
	s := l.slots[i]
	if !l.avoids(s.host) || l.pinned(s) {
		return false
	}
	host, crowding := l.bestFree(s.group, i, l.avoided)
	if host == nowhere || s.group == members && crowding > 0 {
		return false
	}
	l.move(i, host)
	return true
}

// spread moves the non-voter in slot i to where it is less crowded, if it can.
func (l *layout) spread(i int) bool {
	if l.pinned(l.slots[i]) {
		return false
	}
	crowding := l.crowding(l.slots[i], i)
	return crowding > 0 && l.relocate(i, crowding-1)
}

func (l *layout) addNonVoters() {
	for g := members + 1; g < len(l.groups); g++ {
		for n := l.count(g); n < l.groups[g].count; n++ {
			l.add(slot{nowhere, g})
			if last := len(l.slots) - 1; !l.relocate(last, anyCrowding) {
				l.remove(last)
				break
			}
		}
	}
}

const anyCrowding = math.MaxUint64

// relocate finds slot i a host on which its crowding is within limit. If need be it takes the host
// of another group's slot, which takes another's, and so on. That is an augmenting path: with at
// most one vary key, the shard can have no more replicas if there is none.
func (l *layout) relocate(i int, limit uint64) bool {
	for _, moves := range [...]int{0, 1, len(l.slots)} { // of replicas that exist, which cost a copy each
		c := augmentingPath{layout: l, even: limit != anyCrowding, visited: map[int]bool{i: true}}
		if c.even {
			c.barred = l.avoided
		}
		if c.place(i, limit, moves) {
			return true
		}
	}
	return false
}

type augmentingPath struct {
	*layout
	even    bool         // no slot that makes way may end up more crowded
	barred  []int        // hosts
	visited map[int]bool // slots
}

func (c *augmentingPath) place(i int, limit uint64, moves int) bool {
	s := c.slots[i]
	if host, crowding := c.bestFree(s.group, i, c.barred); host != nowhere && crowding <= limit {
		c.move(i, host)
		return true
	}
	for j, o := range c.slots {
		if c.visited[j] || o.group == s.group || !c.fits[s.group][o.host] || c.pinned(o) ||
			slices.Contains(c.barred, o.host) || c.crowding(slot{o.host, s.group}, i) > limit {
			continue
		}
		left, itsLimit := moves, uint64(anyCrowding)
		if c.exists(o) {
			left--
		}
		if left < 0 {
			continue
		}
		if c.even || o.group == members {
			itsLimit = c.crowding(o, j)
		}
		c.visited[j] = true
		c.move(j, nowhere)
		c.move(i, o.host)
		if c.place(j, itsLimit, left) {
			return true
		}
		c.move(i, s.host)
		c.move(j, o.host)
	}
	return false
}
