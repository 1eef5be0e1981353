package safety_test

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
)

// A report sums up the schedules of one run of the test.
type report struct {
	mu       sync.Mutex
	counts   map[string]int
	outcomes []outcome
}

// An outcome has a schedule's seconds without writes, with the autopilot at work and paused.
type outcome struct {
	seed            uint64
	working, paused outage
}

func (o outcome) String() string {
	return fmt.Sprintf("seed %d: %d s without writes (%d with a working majority); when paused, %d s (%d)",
		o.seed, o.working.seconds, o.working.withMajority, o.paused.seconds, o.paused.withMajority)
}

func (r *report) count(what string, n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counts[what] += n
}

func (r *report) add(o outcome) {
	r.count("schedules", 1)
	r.count("seconds without writes", o.working.seconds)
	r.count("seconds without writes, when paused", o.paused.seconds)
	r.count("seconds without writes with a working majority", o.working.withMajority)
	r.count("seconds without writes with a working majority, when paused", o.paused.withMajority)
	// An election or two more or less is raft's own chance.
	if gain := o.paused.seconds - o.working.seconds; gain > 5 {
		r.count("schedules: more than 5 s better than paused", 1)
	} else if gain < -5 {
		r.count("schedules: more than 5 s worse than paused", 1)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.outcomes = append(r.outcomes, o)
}

func (r *report) String() string {
	var b strings.Builder
	for _, what := range slices.Sorted(maps.Keys(r.counts)) {
		fmt.Fprintf(&b, "%9d  %s\n", r.counts[what], what)
	}
	worst := func(title string, badness func(outcome) int) {
		slices.SortFunc(r.outcomes, func(a, b outcome) int { return cmp.Or(badness(b)-badness(a), cmp.Compare(a.seed, b.seed)) })
		fmt.Fprintln(&b, title)
		for _, o := range r.outcomes[:min(5, len(r.outcomes))] {
			fmt.Fprintf(&b, "    %s\n", o)
		}
	}
	worst("the longest without writes:", func(o outcome) int { return o.working.seconds })
	worst("the worst beside their paused twins:", func(o outcome) int { return o.working.seconds - o.paused.seconds })
	return b.String()
}
