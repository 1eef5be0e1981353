package autopilot

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/raftops"
)

// State returns the cluster as this server sees it, with current figures. It never waits, so
// callbacks may call it. Only a leader knows: the error is a NotLeaderError, ErrNotReady or
// ErrNotRunning.
func (a *Autopilot) State() (State, error) {
	l, err := a.leadership()
	if err != nil {
		return State{}, err
	}
	s, published := l.publisher.load()
	if !published {
		return State{}, ErrNotReady
	}
	refreshFigures(&s, l.contacts, a.raft.LastIndex())
	return s, nil
}

// Subscribe yields what State returns, now and whenever that changes by more than a clock or a log
// index, until ctx ends. On a follower it yields a NotLeaderError for each new leader, and goes on.
//
// A slow subscriber delays nobody and skips to the latest State. Step.Number tells which steps it
// has not seen.
func (a *Autopilot) Subscribe(ctx context.Context) iter.Seq2[State, error] {
	return func(yield func(State, error) bool) {
		var (
			revision uint64
			lastErr  error
		)
		for ctx.Err() == nil {
			changed := a.changed.Next()
			if s, err := a.State(); s.Revision != revision || !errors.Is(err, lastErr) {
				revision, lastErr = s.Revision, err
				if !yield(s, err) {
					return
				}
			}
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}
}

// Members returns raft's configuration as this server has it, sorted by ID. It works without a
// leader, and may then be out of date.
func (a *Autopilot) Members() []raft.Server {
	return sortedByID(raftops.Members(a.raft))
}

// Counters works on any server, leader or not.
func (a *Autopilot) Counters() Counters { return a.memory.counts() }

// Forecast tells what the autopilot will do if nothing else changes or, while it is paused, what
// it would do once resumed. It returns the errors that State does.
func (a *Autopilot) Forecast() (Outlook, error) { return a.ForecastIf(WhatIf{}) }

// ForecastIf is Forecast after a change that is only supposed.
func (a *Autopilot) ForecastIf(w WhatIf) (Outlook, error) {
	s, err := a.State()
	if err != nil {
		return Outlook{}, err
	}
	config := *cmp.Or(w.Config, &s.Config)
	paused := s.Config.Paused || config.Paused
	config.Paused, w.Config = false, &config
	if d, ok := a.delegate.(Declarer); ok && d.Declared() {
		w.StayListed = true
	}
	outlook, err := ForecastIf(s, a.promoter, w)
	if paused && err == nil {
		outlook.Assumptions = slices.Insert(outlook.Assumptions, 0, "The autopilot is taken to be resumed now. While it is paused, it takes no step.")
	}
	return outlook, err
}
