package raftops

import (
	"errors"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// A LoopProbe tells whether a leader's main loop turns. Nothing else shows it: heartbeats go past the loop,
// and LastIndex has no entry that is still being written. It is safe for concurrent use.
type LoopProbe struct {
	mu           sync.Mutex
	sent         time.Time
	open         bool
	transferring bool // by the last answer
}

// Send asks the loop a question that writes and sends nothing, unless the last is still open. It does not wait.
func (p *LoopProbe) Send(r Configurer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.send(r)
}

func (p *LoopProbe) send(r Configurer) {
	if p.open {
		return
	}
	p.sent, p.open = time.Now(), true
	go func() { // it lasts until raft answers or shuts down
		err := askIndex(r, 0).Error() // any answer shows that the loop turns
		p.mu.Lock()
		defer p.mu.Unlock()
		p.open, p.transferring = false, errors.Is(err, raft.ErrLeadershipTransferInProgress)
	}()
}

// WaitingSince returns when the question that is still open was asked, or zero. The loop also leaves
// it open while a configuration, or the first entry of its term, is not committed.
func (p *LoopProbe) WaitingSince() time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.open {
		return time.Time{}
	}
	return p.sent
}

// Transferring reports whether the loop's last answer was that it is transferring leadership, which nothing else
// shows. It asks again if that answer is not recent, and does not wait.
func (p *LoopProbe) Transferring(r Configurer) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.sent) >= 250*time.Millisecond {
		p.send(r)
	}
	return p.transferring
}
