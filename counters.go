package autopilot

import (
	"maps"
	"time"
)

// Counters are what this process has done since New, for metrics. They only grow.
type Counters struct {
	Steps    map[Action]uint64
	Passes   uint64
	PassTime time.Duration // of all passes together
}

// Counters works on any server, leader or not.
func (a *Autopilot) Counters() Counters {
	a.journal.mu.Lock()
	defer a.journal.mu.Unlock()
	c := a.journal.counters
	c.Steps = maps.Clone(c.Steps)
	return c
}

func (j *journal) countPass(took time.Duration) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.counters.Passes++
	j.counters.PassTime += took
}
