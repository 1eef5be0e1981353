package history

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
	// Memory is how long a stranger is remembered.
	Memory = 5 * time.Minute
	// What a stranger says of itself is not to be trusted with memory.
	maxStrangers, maxAddress = 16, 256
)

// NoteStranger remembers a stranger, in place of the one that was seen longest ago if there are many.
func (b *Book) NoteStranger(s Stranger) {
	s.Address, s.Identity = clip(s.Address, maxAddress), clip(s.Identity, MaxName)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.forget()
	i := slices.IndexFunc(b.strangers, func(known Stranger) bool { return known.Address == s.Address && known.Identity == s.Identity })
	if i >= 0 {
		if s.At.After(b.strangers[i].At) {
			b.strangers[i].At = s.At
		}
		return
	}
	if len(b.strangers) == maxStrangers {
		oldest := slices.MinFunc(b.strangers, func(x, y Stranger) int { return x.At.Compare(y.At) })
		b.strangers = slices.DeleteFunc(b.strangers, func(known Stranger) bool { return known == oldest })
	}
	b.strangers = append(b.strangers, s)
	b.changed.Raise()
}

func clip(text string, limit int) string {
	return strings.ToValidUTF8(strings.Clone(text[:min(len(text), limit)]), "?")
}

func (b *Book) forget() {
	b.strangers = slices.DeleteFunc(b.strangers, func(s Stranger) bool { return time.Since(s.At) >= Memory })
}

// Strangers returns those that are remembered, in the order of their first sighting.
func (b *Book) Strangers() []Stranger {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.forget()
	return append([]Stranger(nil), b.strangers...)
}

// An Answer is what came of the last request for a server's vote.
type Answer uint8

// The answers. Whether the vote was granted does not matter here.
const (
	Answered Answer = iota // or it has not been asked
	Unreachable
	AnsweredEmpty
)

// NoteAnswer remembers what came of asking a voter.
func (b *Book) NoteAnswer(id raft.ServerID, a Answer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.voters[id] == a:
		return
	case a == Answered:
		delete(b.voters, id)
	case b.voters == nil:
		b.voters = map[raft.ServerID]Answer{id: a}
	default:
		b.voters[id] = a
	}
	b.changed.Raise()
}

// ForgetAnswers is for when there is a leader. What was found before must not pass for news when it is lost.
func (b *Book) ForgetAnswers() {
	b.mu.Lock()
	defer b.mu.Unlock()
	clear(b.voters)
}

// AnswerOf returns what NoteAnswer was last given for a server.
func (b *Book) AnswerOf(id raft.ServerID) Answer {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.voters[id]
}
