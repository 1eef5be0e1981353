package placement

import "slices"

// balance moves replicas from heavy hosts to light ones, for one round, and returns the layouts
// that it changed. Every move lowers a loadTable's sum and none makes a slot more crowded, so it ends.
func (p *pool) balance(layouts []*layout) []*layout {
	changed := map[*layout]bool{}
	// A move between two hosts that its shard covers changes no total, but it may spread the voters.
	for _, covered := range [...]bool{false, true} {
		b := balancer{pool: p, loads: &p.total, covered: covered, sources: make([]source, len(p.hosts)), changed: changed}
		if covered {
			b.loads = &p.placed
		}
		for _, l := range layouts {
			for i, s := range l.slots {
				if l.covered(s.host) == covered && !l.pinned(s) {
					b.sources[s.host].slots = append(b.sources[s.host].slots, slotOf{l, i})
				}
			}
		}
		b.level(func(from int) bool { return b.moveOneOff(from, true) })
		b.level(func(from int) bool { return b.moveOneOff(from, true) || b.moveOneOff(from, false) })
	}
	return slices.DeleteFunc(slices.Clone(layouts), func(l *layout) bool { return !changed[l] })
}

type balancer struct {
	*pool
	loads   *loadTable
	covered bool
	sources []source // by host
	changed map[*layout]bool
}

// A source is a host with the slots that could leave it.
type source struct {
	slots   []slotOf
	next    int             // where the last look at them ended
	refused map[target]bool // none of them can go there
}

type slotOf struct {
	*layout
	i int
}

// A target is one host, or with nowhere every host of a kind.
type target struct {
	kind, host int
	free       bool
}

// level moves a replica off the heaviest host until none can go. As the lightest takes it, a host
// seldom gains a replica and loses another, which would be a move wasted.
func (b *balancer) level(moveOff func(from int) bool) {
	heaviestLast := func(x, y int) int {
		if rx, ry := b.loads.saving(x), b.loads.saving(y); rx < ry || rx == ry && x < y {
			return -1
		}
		return 1
	}
	queue := slices.SortedFunc(slices.Values(b.loads.order), heaviestLast)
	for len(queue) > 0 {
		from := queue[len(queue)-1]
		queue = queue[:len(queue)-1]
		if moveOff(from) {
			i, _ := slices.BinarySearchFunc(queue, from, heaviestLast)
			queue = slices.Insert(queue, i, from)
		}
	}
}

// moveOneOff moves a slot to the lightest host that can take one. A move is free if it only alters the
// plan: the replica does not exist yet, or the new host has one that was to be deleted.
func (b *balancer) moveOneOff(from int, free bool) bool {
	src := &b.sources[from]
	b.tried.clear()
	for _, to := range b.loads.order {
		if len(src.slots) == 0 || b.loads.cost(to) >= b.loads.saving(from) {
			break
		}
		kind := b.kind[to]
		if b.tried.has(kind) || src.refused[target{kind, to, free}] {
			continue
		}
		if src.refused[target{kind, nowhere, free}] {
			b.tried.add(kind)
			continue
		}
		n, kindFits := b.find(src, to, free)
		if n >= 0 {
			b.moveSlot(src, n, to)
			return true
		}
		if src.refused == nil {
			src.refused = map[target]bool{}
		}
		if !kindFits {
			to = nowhere
		}
		src.refused[target{kind, to, free}] = true
	}
	return false
}

// find returns the position in src of a slot that may move to a host, or -1. It also tells whether
// another host of that kind might do.
func (b *balancer) find(src *source, to int, free bool) (n int, kindFits bool) {
	for offset := range src.slots {
		n = (src.next + offset) % len(src.slots)
		l, i := src.slots[n].layout, src.slots[n].i
		now := l.slots[i]
		then := slot{to, now.group}
		if !l.fits[now.group][to] || l.covered(to) != b.covered || l.crowding(then, i) > l.crowding(now, i) {
			continue
		}
		if free && l.exists(now) && !l.exists(then) {
			kindFits = kindFits || l.deletesFrom(now.group, b.kind[to])
			continue
		}
		if l.at(to) < 0 && !l.hasUncounted(to) && !l.avoids(to) {
			return n, true
		}
		kindFits = true
	}
	return -1, kindFits
}

// deletesFrom reports whether a replica of a group is to leave some host of a kind.
func (l *layout) deletesFrom(group, kind int) bool {
	return slices.ContainsFunc(l.before, func(r replica) bool {
		return l.kind[r.host] == kind && r.group == l.groups[group].name && l.at(r.host) < 0
	})
}

func (b *balancer) moveSlot(src *source, n, to int) {
	s, last := src.slots[n], len(src.slots)-1
	src.slots[n], src.slots, src.next = src.slots[last], src.slots[:last], n
	b.sources[to].slots, b.sources[to].refused = append(b.sources[to].slots, s), nil
	s.move(s.i, to)
	b.changed[s.layout] = true
}
