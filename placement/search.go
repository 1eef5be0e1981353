package placement

import (
	"cmp"
	"slices"
)

// The budgets count looks at a host's value. The first is spent once for all shards with the same
// tags, and the second on each shard that the lightest hosts do not suit.
const (
	referenceBudget = 5_000_000
	shardBudget     = 500_000
)

// A score ranks choices of members, by its fields in order.
type score struct {
	members   int
	nonVoters int // that fit beside them, once the members are complete
	kept      int // of the members that exist
}

func (s score) below(o score) bool {
	return cmp.Or(s.members-o.members, s.nonVoters-o.nonVoters, s.kept-o.kept) < 0
}

// A reference is the best choice of members for a set of tags. It depends on no load and no existing
// replica, so that every shard, in every plan, is held to the same standard.
type reference struct {
	hosts   []int
	score   score
	ceiling score // what no choice can exceed
}

// searchMembers replaces the members if others are more, leave room for more non-voters, or keep
// more of those that exist. Several vary keys make this a many-dimensional matching, for which
// there is nothing better than to search. It tries the hosts of the kept replicas last.
func (l *layout) searchMembers(kept []replica) {
	s := search{layout: l, budget: shardBudget}
	for _, slot := range l.slots {
		if slot.group == members {
			s.best = append(s.best, slot.host)
		}
	}
	s.score, s.ceiling = s.rate(s.best), l.wanted()
	if s.score.members < s.ceiling.members || s.score.nonVoters < s.ceiling.nonVoters {
		w := l.findReference()
		s.ceiling = w.score
		if fallback := s.rate(w.hosts); s.score.below(fallback) {
			fallback.kept = -1 // any other that is as good is better, or all shards would share its hosts
			s.best, s.score = w.hosts, fallback
		}
	}
	var existing []int
	for _, r := range l.before {
		if r.group == GroupMember && l.fits[members][r.host] {
			existing = append(existing, r.host)
		}
	}
	s.ceiling.kept = min(len(existing), s.ceiling.members)
	if !s.score.below(s.ceiling) {
		return
	}
	order := slices.Clone(l.loads().order)
	for _, r := range kept {
		if i := slices.Index(order, r.host); i >= 0 {
			order = append(slices.Delete(order, i, i+1), r.host)
		}
	}
	s.explore(l.candidates(existing, order))

	for i, slot := range slices.Backward(l.slots) {
		if slot.group == members || slices.Contains(s.best, slot.host) {
			l.remove(i)
		}
	}
	for _, h := range s.best {
		l.add(slot{h, members})
	}
}

func (r *rules) wanted() score {
	s := score{members: r.groups[members].count}
	for _, g := range r.groups[members+1:] {
		s.nonVoters += g.count
	}
	return s
}

func (l *layout) findReference() *reference {
	if l.reference != nil {
		return l.reference
	}
	// With the first key alone the best is known at once, and the other keys can only take from it.
	oneKey := *l.rules
	oneKey.values = l.values[:1]
	easier := &layout{pool: l.pool, rules: &oneKey}
	easier.addMembers()
	easier.addNonVoters()
	ceiling := score{members: easier.count(members)}
	ceiling.nonVoters = len(easier.slots) - ceiling.members
	for i := range slices.Backward(easier.slots) {
		easier.remove(i)
	}

	s := search{layout: &layout{pool: l.pool, rules: l.rules}, budget: referenceBudget, ceiling: ceiling}
	open := l.candidates(nil, slices.Sorted(slices.Values(l.total.order)))
	room, _ := s.bound(open)
	s.ceiling.members = min(s.ceiling.members, room)
	s.explore(open)
	if s.budget > 0 {
		s.ceiling = s.score
	}
	l.reference = &reference{s.best, s.score, s.ceiling}
	return l.reference
}

// candidates returns the first hosts and one of each other kind that can hold a member, those that
// no other group could use before the rest.
func (l *layout) candidates(first, order []int) []int {
	var contested []int
	l.tried.clear()
	for _, h := range first {
		l.tried.add(l.kind[h])
	}
	for _, h := range order {
		if !l.fits[members][h] || l.tried.has(l.kind[h]) {
			continue
		}
		l.tried.add(l.kind[h])
		if slices.ContainsFunc(l.fits[members+1:], func(fits []bool) bool { return fits[h] }) {
			contested = append(contested, h)
		} else {
			first = append(first, h)
		}
	}
	return append(first, contested...)
}

// A search is a branch and bound over the hosts of the members.
type search struct {
	*layout
	budget  int
	ceiling score
	chosen  []int
	best    []int
	score   score // of best
	counts  []int // by value, for bound
}

// explore tries each way to go on with the open hosts, none of which shares a value with a chosen one.
func (s *search) explore(open []int) {
	if len(s.chosen) >= s.score.members {
		if score := s.rate(s.chosen); s.score.below(score) {
			s.best, s.score = slices.Clone(s.chosen), score
		}
	}
	for len(open) > 0 && len(s.chosen) < s.ceiling.members && s.budget > 0 {
		room, next := s.bound(open)
		atBest := score{members: min(s.ceiling.members, len(s.chosen)+room)}
		if atBest.members == s.groups[members].count {
			atBest.nonVoters = s.ceiling.nonVoters
		}
		existing := s.existing(open)
		atBest.kept = min(atBest.members, s.existing(s.chosen)+existing)
		if !s.score.below(atBest) {
			return
		}
		if existing > 0 {
			next = 0
		}
		h := open[next]
		open = slices.Delete(open, next, next+1)
		s.chosen = append(s.chosen, h)
		s.explore(slices.DeleteFunc(slices.Clone(open), func(o int) bool {
			return slices.ContainsFunc(s.values, func(values []int) bool { return values[o] == values[h] })
		}))
		s.chosen = s.chosen[:len(s.chosen)-1]
	}
}

// bound returns how many members the open hosts have room for at most, and the position of the
// one to decide on next. That has the rarest value of the tightest key, where a dead end shows soonest.
func (s *search) bound(open []int) (room, next int) {
	if s.counts == nil {
		s.counts = make([]int, len(s.hosts))
	}
	room = len(open)
	for _, values := range s.values {
		s.budget -= len(open)
		distinct, rarest := 0, 0
		for _, h := range open {
			s.counts[values[h]]++
			if s.counts[values[h]] == 1 {
				distinct++
			}
		}
		for i, h := range open {
			if s.counts[values[h]] < s.counts[values[open[rarest]]] {
				rarest = i
			}
		}
		for _, h := range open {
			s.counts[values[h]] = 0
		}
		if distinct < room {
			room, next = distinct, rarest
		}
	}
	return room, next
}

func (s *search) existing(hosts []int) (n int) {
	for _, h := range hosts {
		if s.exists(slot{h, members}) {
			n++
		}
	}
	return n
}

func (s *search) rate(hosts []int) score {
	rated, wanted := score{members: len(hosts), kept: s.existing(hosts)}, s.wanted()
	s.budget -= len(hosts)
	if rated.members == wanted.members && wanted.nonVoters > 0 {
		tried := layout{pool: s.pool, rules: s.rules, hypothetical: true}
		for _, h := range hosts {
			tried.add(slot{h, members})
		}
		tried.addNonVoters()
		rated.nonVoters = len(tried.slots) - len(hosts)
		s.budget -= (rated.nonVoters + 1) * len(s.hosts)
	}
	return rated
}
