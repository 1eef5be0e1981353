package cluster

import (
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// A brake is what is wrong with a disk or a state machine. The zero value is nothing.
type brake struct {
	hung, full bool
	delay      time.Duration
}

// brakes has the faults of all disks, or of all state machines.
type brakes struct {
	mu      sync.Mutex
	on      map[raft.ServerID]brake
	changed signal.Signal
}

func (b *brakes) set(to brake, ids []raft.ServerID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.on == nil {
		b.on = map[raft.ServerID]brake{}
	}
	for _, id := range ids {
		b.on[id] = to
	}
	b.changed.Raise()
}

// wait returns when a node has had the time for so many operations, or has been killed, with the
// brake that is then on. A node that is starting does not wait, or the test would.
func (b *brakes) wait(n *Node, operations int) brake {
	if !n.started.Load() {
		return brake{}
	}
	for began := time.Now(); ; {
		b.mu.Lock()
		on, changed := b.on[n.ID], b.changed.Next()
		b.mu.Unlock()
		var done <-chan time.Time
		if !on.hung {
			left := time.Duration(operations)*on.delay - time.Since(began)
			if left <= 0 {
				return on
			}
			done = time.After(left)
		}
		select {
		case <-done:
		case <-changed:
		case <-n.life.Done():
			return on
		}
	}
}
