// Package quorum is the arithmetic of majorities, and of the proof that a change of votes keeps one.
// Its callers bring the evidence: the root has raft's replies, and compat the application's statistics.
package quorum

import (
	"fmt"
	"iter"
	"strings"

	"github.com/hashicorp/raft"
)

// Majority returns how many of so many voters elect a leader and commit an entry.
func Majority(voters int) int { return voters/2 + 1 }

// Tolerance returns how many of the working voters can be lost with a majority left. It is negative
// if they are no majority as it is.
func Tolerance(voters, working int) int { return working - Majority(voters) }

// A Change takes the vote of one server, gives a vote or the lead to another, does both, or does neither.
// S stands for a server, and its zero value for none.
type Change[S comparable] struct {
	Voters        iter.Seq[S] // before the change
	Loser, Gainer S
}

// after yields the servers that vote once c is made. For a swap that is its first half: the second
// adds the gainer, and so cannot cost the majority.
func (c Change[S]) after(yield func(S) bool) {
	for voter := range c.Voters {
		if voter != c.Loser && !yield(voter) {
			return
		}
	}
	if c.addsVoter() {
		yield(c.Gainer)
	}
}

func (c Change[S]) addsVoter() bool {
	var none S
	if c.Gainer == none || c.Loser != none {
		return false
	}
	for voter := range c.Voters {
		if voter == c.Gainer {
			return false
		}
	}
	return true
}

// MajorityAfter reports whether a condition holds for a majority of those that vote once c is made.
func (c Change[S]) MajorityAfter(holds func(S) bool) bool {
	voters, n := 0, 0
	for voter := range c.after {
		voters++
		if holds(voter) {
			n++
		}
	}
	return n >= Majority(voters)
}

// BackedBy reports whether a condition holds for such a majority, and for the gainer.
func (c Change[S]) BackedBy(holds func(S) bool) bool {
	var none S
	return c.MajorityAfter(holds) && (c.Gainer == none || holds(c.Gainer))
}

// Missing returns those that BackedBy asks, and for which the condition does not hold.
func (c Change[S]) Missing(holds func(S) bool) (missing []S) {
	var none S
	for voter := range c.after {
		if voter != c.Gainer && !holds(voter) {
			missing = append(missing, voter)
		}
	}
	if c.Gainer != none && !holds(c.Gainer) {
		missing = append(missing, c.Gainer)
	}
	return missing
}

// Weakens reports whether c takes the vote of a server that keeps up, or gives one to a server that does
// not. A voter whose FSM has a backlog must not count for the majority of such a change: it stores, and
// so passes a proof, but only until raft's queue for its FSM is full.
func (c Change[S]) Weakens(keepsUp func(S) bool) bool {
	var none S
	return c.Loser != none && keepsUp(c.Loser) || c.Gainer != none && !keepsUp(c.Gainer) && c.addsVoter()
}

// CommitProves reports whether the commit of an entry shows that a majority of so many voters stores it
// also after one of them has gone, or one more has come. An even number has as large a majority as one
// more, and a larger than one less. Of an odd number, the one that goes must have had no part in it.
func CommitProves(voters int, loserIsUnreachable bool) bool {
	return voters%2 == 0 || loserIsUnreachable
}

// What a step may wait for servers to have done.
const (
	Replied = "replied since the step fell due"
	Stored  = "stored the entry that the leader wrote to test the step"
)

// WaitingFor is the reason of a step that waits for servers that have not Replied, or not Stored.
func WaitingFor(missing []raft.ServerID, deed string) string {
	verb := "have"
	if len(missing) == 1 {
		verb = "has"
	}
	return fmt.Sprintf("%s %s not %s; if that lasts, look for a disk that is slow, full or hung", List(missing), verb, deed)
}

// List names servers in a message, as "a, b, c".
func List[T ~string](ids []T) string {
	names := make([]string, len(ids))
	for i, id := range ids {
		names[i] = string(id)
	}
	return strings.Join(names, ", ")
}

// Some is List for a text that must stay short however many they are.
func Some[T ~string](ids []T) string {
	const most = 8
	if len(ids) > most {
		return fmt.Sprintf("%s and %d more", List(ids[:most-1]), len(ids)-most+1)
	}
	return List(ids)
}
