package placement

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
)

// A pool is the hosts of one Plan. The planner knows a host by its position in the pool.
type pool struct {
	hosts  []Host // those that are listed, and then those that only some replica names
	listed int
	index  map[string]int

	// kind is equal for hosts that no shard's tags tell apart, so that one can be tried for all.
	kind []int

	total  loadTable // counts every replica
	placed loadTable // leaves out those that only cover, as they are no choice

	knownRules   map[string]*rules // by the text of the tags
	knownMatches map[string]match  // by the text of the filters
	knownValues  map[string][]int  // by vary key: a number for each host's value

	// Room to work in.
	taken, had, tried intSet
	tallies           [][]int // by vary key and value
}

func newPool(hosts []Host, shards []Shard) (*pool, error) {
	p := &pool{
		hosts: hosts, listed: len(hosts), index: make(map[string]int, len(hosts)),
		knownRules: map[string]*rules{}, knownMatches: map[string]match{}, knownValues: map[string][]int{},
	}
	for i, h := range hosts {
		if !(h.Capacity >= 0) || math.IsInf(h.Capacity, 0) {
			return nil, fmt.Errorf("placement: host %q: the capacity must be a positive number, not %v", h.ID, h.Capacity)
		}
		hosts[i].Capacity, p.index[h.ID] = cmp.Or(h.Capacity, 1), i
	}
	unlisted := map[string]bool{}
	for _, s := range shards {
		for _, r := range s.Replicas {
			if _, listed := p.index[r.Host]; !listed {
				unlisted[r.Host] = true
			}
		}
	}
	for _, id := range slices.Sorted(maps.Keys(unlisted)) {
		p.index[id] = len(p.hosts)
		p.hosts = append(p.hosts, Host{ID: id, Capacity: 1, Down: true})
	}
	n := len(p.hosts)
	p.kind, p.total, p.placed = make([]int, n), newLoadTable(p.hosts), newLoadTable(p.hosts)
	p.taken, p.had, p.tried = newIntSet(n), newIntSet(n), newIntSet(n)
	return p, nil
}

func (h *Host) usable() bool { return !h.Down && !h.Drain }

// rules are a shard's needs, worked out for the pool. Shards with the same tags share them.
type rules struct {
	needs
	err       error
	fits      [][]bool   // by group and host
	covers    []bool     // by host; nil without a cover tag
	values    [][]int    // by vary key and host
	reference *reference // made on first use

	// unmatched has, by group, the filters that no listed host matches, whether usable or not. They are
	// more likely misspelt than meant.
	unmatched map[string]string
}

func (p *pool) rulesFor(tags map[string]string) *rules {
	var text strings.Builder
	for _, key := range placementKeys(tags) {
		if key != tagDelete {
			fmt.Fprintf(&text, "%d:%s%d:%s", len(key), key, len(tags[key]), tags[key])
		}
	}
	if r := p.knownRules[text.String()]; r != nil {
		return r
	}
	r := &rules{unmatched: map[string]string{}}
	p.knownRules[text.String()] = r
	r.needs, r.err = parseTags(tags)
	var varied []filter
	for _, key := range r.vary {
		varied, r.values = append(varied, filter{key: key, bare: true}), append(r.values, p.valuesOf(key))
	}
	fitting := func(g need) []bool {
		m := p.matching(slices.Concat(g.filters, varied))
		if m.none && m.text != "" && (g.count > 0 || g.name == GroupCover) {
			r.unmatched[g.name] = m.text
		}
		return m.fits
	}
	for _, g := range r.groups {
		r.fits = append(r.fits, fitting(g))
	}
	if r.cover != nil {
		r.covers = fitting(*r.cover)
	}
	return r
}

// A match is what some filters make of the hosts.
type match struct {
	text string // the filters, as in a tag
	fits []bool // by host: it is usable and matches every filter
	none bool   // no host matches them, not even one that is down or draining
}

func (p *pool) matching(filters []filter) match {
	texts := make([]string, len(filters))
	for i, f := range filters {
		texts[i] = f.String()
	}
	text := strings.Join(texts, ";")
	if m, known := p.knownMatches[text]; known {
		return m
	}
	m, side := match{text, make([]bool, len(p.hosts)), true}, make([]int, len(p.hosts))
	for i := range p.listed {
		h := &p.hosts[i]
		matches := !slices.ContainsFunc(filters, func(f filter) bool { return !f.matches(h) })
		m.fits[i], m.none = matches && h.usable(), m.none && !matches
		if m.fits[i] {
			side[i] = 1
		}
	}
	p.knownMatches[text] = m
	p.splitKinds(side)
	return m
}

func (p *pool) valuesOf(key string) []int {
	if values, known := p.knownValues[key]; known {
		return values
	}
	values := number(len(p.hosts), func(i int) string { return p.hosts[i].Tags[key] })
	p.knownValues[key] = values
	p.splitKinds(values)
	return values
}

func (p *pool) splitKinds(by []int) {
	p.kind = number(len(by), func(i int) [2]int { return [2]int{p.kind[i], by[i]} })
}

// number gives n things a number each, below n, and equal ones the same.
func number[T comparable](n int, thing func(int) T) []int {
	numbers, known := make([]int, n), map[T]int{}
	for i := range n {
		t := thing(i)
		if _, seen := known[t]; !seen {
			known[t] = len(known)
		}
		numbers[i] = known[t]
	}
	return numbers
}

// An intSet is a set of small numbers that is emptied in constant time.
type intSet struct {
	at  []uint64
	now uint64
}

func newIntSet(n int) intSet     { return intSet{make([]uint64, n), 1} }
func (m *intSet) clear()         { m.now++ }
func (m *intSet) add(i int)      { m.at[i] = m.now }
func (m *intSet) has(i int) bool { return m.at[i] == m.now }

// A loadTable has the load of each host. The planner lowers the sum of load²/capacity, which is least when
// every load is in proportion to its capacity.
type loadTable struct {
	hosts []Host
	load  []int
	order []int // once sorted: the usable hosts, first the one where a replica adds least
}

func newLoadTable(hosts []Host) loadTable {
	return loadTable{hosts: hosts, load: make([]int, len(hosts))}
}

// cost is what one more replica on h adds to the sum.
func (s *loadTable) cost(h int) float64 { return float64(2*s.load[h]+1) / s.hosts[h].Capacity }

// saving is what one replica fewer on h takes from it.
func (s *loadTable) saving(h int) float64 { return float64(2*s.load[h]-1) / s.hosts[h].Capacity }

func (s *loadTable) compare(a, b int) int { return cmp.Or(cmp.Compare(s.cost(a), s.cost(b)), a-b) }

func (s *loadTable) sort() {
	for h := range s.hosts {
		if s.hosts[h].usable() {
			s.order = append(s.order, h)
		}
	}
	slices.SortFunc(s.order, s.compare)
}

func (s *loadTable) add(h, replicas int) {
	from, sorted := slices.BinarySearchFunc(s.order, h, s.compare)
	s.load[h] += replicas
	if sorted {
		s.order = slices.Delete(s.order, from, from+1)
		to, _ := slices.BinarySearchFunc(s.order, h, s.compare)
		s.order = slices.Insert(s.order, to, h)
	}
}
