package monitor

import (
	"fmt"
	"slices"
	"sync"

	"github.com/hashicorp/raft"
)

// A ballot keeps one election honest. Raft counts a vote from whoever answers at a voter's address.
// A new server there, with its empty log, votes for any candidate, and so can elect one that lacks
// acknowledged writes.
//
// Voters that have exchanged addresses still count, once each: only a leader can untangle them.
type ballot struct {
	mu      sync.Mutex
	term    uint64
	counted map[raft.ServerID]bool // has every voter that was asked
	round   *round                 // the latest
	led     uint64                 // the highest term given to mayStore
}

func (b *ballot) ask(id raft.ServerID, term uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if term > b.term || b.counted == nil {
		b.term, b.counted = term, map[raft.ServerID]bool{}
	}
	if _, asked := b.counted[id]; !asked && term == b.term {
		b.counted[id] = false
	}
}

// check returns an error for a reply that must not count. A pre-vote may be repeated; a vote may not.
func (b *ballot) check(id raft.ServerID, term uint64, h *raft.RPCHeader, binding bool) error {
	replier := raft.ServerID(h.ID)
	if replier == "" { // too old a raft to tell
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	counted, voter := b.counted[replier]
	switch {
	case term != b.term:
		return nil // that election is over
	case !voter:
		return wrongReplier(id, replier)
	case binding && counted:
		return fmt.Errorf("asked %q, but the vote of %q has been counted already", id, replier)
	}
	b.counted[replier] = counted || binding
	return nil
}

func wrongReplier(asked, replier raft.ServerID) error {
	return fmt.Errorf("asked %q, but %q replied", asked, replier)
}

// countsAtOtherAddress reports whether raft may count the replies of a server that is at another's
// address. Only a voter's copy of the log is one that the next election can rely on, and it must
// count once.
func (m *Monitor) countsAtOtherAddress(id raft.ServerID) bool {
	if p := m.known(id); p == nil || p.answersAtOwnAddress() {
		return false
	}
	if ws := *m.watchers.Load(); len(ws) > 0 {
		return slices.ContainsFunc(ws[len(ws)-1].Members(), func(s raft.Server) bool { return s.ID == id && s.Suffrage == raft.Voter })
	}
	m.ballot.mu.Lock()
	defer m.ballot.mu.Unlock()
	_, voter := m.ballot.counted[id]
	return voter
}
