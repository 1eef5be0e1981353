// Package signal has the ways in which goroutines here wait for each other.
package signal

import "sync"

// A Signal wakes any number of goroutines that wait for a change. It is ready to use as its zero value.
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
