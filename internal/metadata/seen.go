package metadata

import (
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"
)

// A Stranger is a server of another cluster that this one has called, or been called by.
type Stranger struct {
	Address  string // for raft or for gossip
	Identity string
	At       time.Time
}

const (
	// StrangerTTL is how long a stranger is remembered.
	StrangerTTL = 5 * time.Minute
	// What a stranger says of itself is not to be trusted with memory.
	maxStrangers, maxAddress = 16, 256
)

// AddStranger remembers a stranger, in place of the one that was seen longest ago if there are many.
func (s *Store) AddStranger(seen Stranger) {
	seen.Address, seen.Identity = clip(seen.Address, maxAddress), clip(seen.Identity, MaxName)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dropOldStrangers()
	i := slices.IndexFunc(s.strangers, func(known Stranger) bool { return known.Address == seen.Address && known.Identity == seen.Identity })
	if i >= 0 {
		if seen.At.After(s.strangers[i].At) {
			s.strangers[i].At = seen.At
		}
		return
	}
	if len(s.strangers) == maxStrangers {
		oldest := slices.MinFunc(s.strangers, func(x, y Stranger) int { return x.At.Compare(y.At) })
		s.strangers = slices.DeleteFunc(s.strangers, func(known Stranger) bool { return known == oldest })
	}
	s.strangers = append(s.strangers, seen)
	s.changed.Raise()
}

func clip(text string, limit int) string {
	return strings.ToValidUTF8(strings.Clone(text[:min(len(text), limit)]), "?")
}

func (s *Store) dropOldStrangers() {
	s.strangers = slices.DeleteFunc(s.strangers, func(known Stranger) bool { return time.Since(known.At) >= StrangerTTL })
}

// Strangers returns those that are remembered, in the order of their first sighting.
func (s *Store) Strangers() []Stranger {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dropOldStrangers()
	return append([]Stranger(nil), s.strangers...)
}

// An Answer is what came of the last request for a server's vote.
type Answer uint8

// The answers. Whether the vote was granted does not matter here.
const (
	Answered Answer = iota // or it has not been asked
	Unreachable
	AnsweredEmpty
)

// SetAnswer remembers what came of asking a voter.
func (s *Store) SetAnswer(id raft.ServerID, a Answer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.answers[id] == a:
		return
	case a == Answered:
		delete(s.answers, id)
	case s.answers == nil:
		s.answers = map[raft.ServerID]Answer{id: a}
	default:
		s.answers[id] = a
	}
	s.changed.Raise()
}

// ForgetAnswers is for when there is a leader. What was found before must not pass for news when it is lost.
func (s *Store) ForgetAnswers() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.answers)
}

// AnswerOf returns what SetAnswer was last given for a server.
func (s *Store) AnswerOf(id raft.ServerID) Answer {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.answers[id]
}
