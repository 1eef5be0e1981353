package monitor

import (
	"errors"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/history"
	"github.com/autopilot/autopilot/internal/link"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/signal"
)

// A server that started empty may be a voter that has forgotten what it acknowledged. Its vote, for
// another or for itself, could elect a leader that lacks those writes. If every voter grants, then so does
// any that still has them, so only then does it count.
//
// Raft counts whatever its transport returns. So a grant that must not count yet is kept from it.

// A round is one asking of all the voters, for their votes or their pre-votes. It is under ballot.mu.
type round struct {
	term    uint64
	binding bool
	asked   []raft.ServerID

	sound, empty, others int // the grants by who gave them, and the other answers
	changed              signal.Signal
}

// outcome is given the number of voters, of which the candidate is one.
func (r *round) outcome(voters int, candidateEmpty bool) (won, over bool) {
	sound, all := r.sound, r.sound+r.empty+1
	if !candidateEmpty {
		sound++
	}
	won = sound >= quorum.Majority(voters) || all == voters
	return won, won || all+r.others >= voters
}

// join returns the round that a request is part of. Pre-votes are repeated in one term.
func (b *ballot) join(id raft.ServerID, term uint64, binding bool) *round {
	b.mu.Lock()
	defer b.mu.Unlock()
	if r := b.round; r == nil || r.term != term || r.binding != binding || slices.Contains(r.asked, id) {
		next := &round{term: term, binding: binding}
		if r != nil && (term < r.term || term == r.term && r.binding && !binding) {
			return next // a straggler
		}
		b.round = next
	}
	b.round.asked = append(b.round.asked, id)
	return b.round
}

// A vote is one reply in a round.
type vote struct {
	header  *raft.RPCHeader
	granted *bool
}

// askForVote makes a call for a vote or a pre-vote, and returns once raft may have the reply.
func (m *Monitor) askForVote(id raft.ServerID, target raft.ServerAddress, term uint64, binding bool, v vote, call func() error) error {
	m.ballot.ask(id, term)
	r := m.ballot.join(id, term, binding)
	var n note
	err := m.mayCall(id, target)
	if err == nil {
		err = call()
		m.noteRefusal(target, err)
	}
	if err == nil {
		n, err = m.readNote(target, v.header)
	}
	if err == nil {
		err = m.ballot.check(id, term, v.header, binding)
	}

	answer, count := history.Answered, &r.sound
	if n.Empty {
		answer, count = history.AnsweredEmpty, &r.empty
	}
	if err != nil {
		answer = history.Unreachable
	}
	if err != nil || !*v.granted {
		count = &r.others
	}
	m.book().NoteAnswer(id, answer)
	m.ballot.mu.Lock()
	*count++
	m.ballot.mu.Unlock()
	r.changed.Raise()

	if count == &r.empty || count == &r.sound && m.book().Record().Empty {
		return m.awaitWin(r)
	}
	return err
}

var errEmptyVote = errors.New("the vote of a server that started with an empty disk counts only if every voter grants")

// longestRound bounds the wait for a voter that raft never asks. Raft's Shutdown waits for it.
const longestRound = 10 * time.Second

func (m *Monitor) awaitWin(r *round) error {
	voters, timeout := m.countVoters(), time.NewTimer(longestRound)
	defer timeout.Stop()
	for voters > 0 {
		changed := r.changed.Next()
		m.ballot.mu.Lock()
		won, over := r.outcome(voters, m.book().Record().Empty)
		m.ballot.mu.Unlock()
		if won {
			if r.binding {
				m.ballot.mayStore(r.term)
			}
			return nil
		}
		if over {
			break
		}
		select {
		case <-changed:
		case <-timeout.C:
			return errEmptyVote
		}
	}
	return errEmptyVote
}

// countVoters returns 0 if it cannot tell. A program may well wait for its first leader before it
// makes an autopilot, and the first configuration is then still in the log.
func (m *Monitor) countVoters() (n int) {
	members := link.Of(m).Members()
	if d := m.disk.Load(); members == nil && d != nil {
		members = d.lastConfiguration()
	}
	for _, s := range members {
		if s.Suffrage == raft.Voter {
			n++
		}
	}
	return n
}

// mayStore notes a term that has a leader, who is another server or has won its election here.
func (b *ballot) mayStore(term uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.led = max(b.led, term)
}

var errElectedAlone = errors.New("this server has only a part of its cluster's log, in which it is the one voter; it waits for a leader")

// checkOwnEntry stops the one election that asks nobody. A server that is being refilled replays old
// configurations, and may be the only voter in one of them. Raft steps down if it cannot store an entry.
func (m *Monitor) checkOwnEntry(term uint64) error {
	if !m.book().Record().Partial {
		return nil
	}
	m.ballot.mu.Lock()
	defer m.ballot.mu.Unlock()
	if term > m.ballot.led {
		return errElectedAlone
	}
	return nil
}

// noteLeading ends the emptiness of a server that has been elected: its log is the cluster's.
func (m *Monitor) noteLeading(term uint64) {
	if m.book().Record().Empty && m.checkOwnEntry(term) == nil {
		_ = m.book().Update(func(r *history.Record) { r.Empty, r.Partial = false, false }) // the next append tries again
	}
}
