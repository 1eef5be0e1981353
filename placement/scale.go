package placement

import (
	"cmp"
	"slices"
)

// A scale weighs the hosts. The planner lowers the sum of load²/capacity, which is least when
// every load is in proportion to its capacity.
type scale struct {
	hosts []Host
	load  []int
	order []int // once sorted: the usable hosts, first the one where a replica adds least
}

func newScale(hosts []Host) scale { return scale{hosts: hosts, load: make([]int, len(hosts))} }

// cost is what one more replica on h adds to the sum.
func (s *scale) cost(h int) float64 { return float64(2*s.load[h]+1) / s.hosts[h].Capacity }

// relief is what one replica fewer on h takes from it.
func (s *scale) relief(h int) float64 { return float64(2*s.load[h]-1) / s.hosts[h].Capacity }

func (s *scale) compare(a, b int) int { return cmp.Or(cmp.Compare(s.cost(a), s.cost(b)), a-b) }

func (s *scale) sort() {
	for h := range s.hosts {
		if s.hosts[h].usable() {
			s.order = append(s.order, h)
		}
	}
	slices.SortFunc(s.order, s.compare)
}

func (s *scale) add(h, replicas int) {
	from, sorted := slices.BinarySearchFunc(s.order, h, s.compare)
	s.load[h] += replicas
	if sorted {
		s.order = slices.Delete(s.order, from, from+1)
		to, _ := slices.BinarySearchFunc(s.order, h, s.compare)
		s.order = slices.Insert(s.order, to, h)
	}
}
