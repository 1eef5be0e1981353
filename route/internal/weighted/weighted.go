// Package weighted draws items by weight, in a time that grows only with the logarithm of their number.
package weighted

import (
	"iter"
	"math/bits"
	"slices"
	"sync"
)

// Random returns a number from 0 to n-1, as rand.Uint64N does.
type Random func(n uint64) uint64

// A Set is safe for concurrent use. Items of weight 0 have equal chances, once no other is left.
type Set[T any] struct {
	// The items of weight 0 stand last and count as 1 in sums. A draw below total never reaches them.
	items   []T
	weights []uint64
	sums    tree
	total   uint64

	spare sync.Pool // of *tree, each equal to sums, so that an Order need not copy them
}

// New returns a Set of the items. No weight may be negative.
func New[T any](items []T, weight func(T) int) *Set[T] {
	s := &Set[T]{items: make([]T, 0, len(items)), weights: make([]uint64, 0, len(items)), sums: make(tree, len(items))}
	var last []T
	for _, item := range items {
		if w := uint64(weight(item)); w > 0 {
			s.items, s.weights, s.total = append(s.items, item), append(s.weights, w), s.total+w
		} else {
			last = append(last, item)
		}
	}
	for _, item := range last {
		s.items, s.weights = append(s.items, item), append(s.weights, 1)
	}
	for i, w := range s.weights {
		s.sums.add(i, w)
	}
	return s
}

// Len returns the number of items. A nil Set has none.
func (s *Set[T]) Len() int {
	if s == nil {
		return 0
	}
	return len(s.items)
}

// Draw returns one item, and does not allocate. There must be one.
func (s *Set[T]) Draw(random Random) T {
	return s.items[s.sums.draw(random, s.total, len(s.items))]
}

// Order yields every item once, each drawn from those that are left. It costs only what is taken.
func (s *Set[T]) Order(random Random) iter.Seq[T] {
	return func(yield func(T) bool) {
		sums, ok := s.spare.Get().(*tree)
		if !ok {
			sums = new(tree)
			*sums = slices.Clone(s.sums)
		}
		taken := make([]int, 0, 32)
		for total := s.total; len(taken) < len(s.items); {
			i := sums.draw(random, total, len(s.items)-len(taken))
			sums.add(i, -s.weights[i])
			total -= min(total, s.weights[i])
			taken = append(taken, i)
			if !yield(s.items[i]) {
				break
			}
		}
		for _, i := range taken {
			sums.add(i, s.weights[i])
		}
		s.spare.Put(sums)
	}
}

// A tree has partial sums of weights, as a Fenwick tree.
type tree []uint64

// add changes the weight at a position. It subtracts by overflow.
func (t tree) add(i int, weight uint64) {
	for ; i < len(t); i |= i + 1 {
		t[i] += weight
	}
}

// draw returns a position, given the total weight and the number of the items that are left.
func (t tree) draw(random Random, total uint64, left int) (i int) {
	if total == 0 {
		total = uint64(left)
	}
	point := random(total)
	for step := 1 << bits.Len(uint(len(t))) >> 1; step > 0; step >>= 1 {
		if next := i + step; next <= len(t) && t[next-1] <= point {
			i, point = next, point-t[next-1]
		}
	}
	return i
}
