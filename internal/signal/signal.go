// Package signal wakes any number of goroutines that wait for a change.
package signal

import "sync"

// Signal is ready to use as its zero value.
type Signal struct {
	mu     sync.Mutex
	raised chan struct{}
}

// Next returns a channel that is closed when the signal is next raised.
func (s *Signal) Next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.raised == nil {
		s.raised = make(chan struct{})
	}
	return s.raised
}

// Raise wakes all who wait.
func (s *Signal) Raise() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.raised != nil {
		close(s.raised)
		s.raised = nil
	}
}
