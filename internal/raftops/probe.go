package raftops

import (
	"sync"
	"time"
)

// A LoopProbe tells whether a leader's main loop turns. Nothing else shows it: heartbeats go past the loop,
// and LastIndex has no entry that is still being written. It is safe for concurrent use.
type LoopProbe struct {
	mu    sync.Mutex
	since time.Time
}

// Send asks the loop a question that writes and sends nothing, unless the last is still open. It does not wait.
func (p *LoopProbe) Send(r Configurer) {
	if p.WaitingSince().IsZero() {
		p.set(time.Now())
		go func() { // it lasts until raft answers or shuts down
			_ = askIndex(r, 0).Error() // any answer shows that the loop turns
			p.set(time.Time{})
		}()
	}
}

// WaitingSince returns when the question that is still open was asked, or zero. The loop also leaves
// it open while a configuration, or the first entry of its term, is not committed.
func (p *LoopProbe) WaitingSince() time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.since
}

func (p *LoopProbe) set(since time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.since = since
}
