package monitor

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/signal"
)

// Raft counts whatever votes its transport returns. So a grant that must not count is kept from it.
//
// A server that is not empty is sound. An empty one may have forgotten what it acknowledged, and could elect
// a leader that lacks those writes. So a candidate must be sound, and needs a majority of sound voters.
// There are two exceptions:
//
//   - Every server of a new cluster is empty. If every voter grants, and none knows that the cluster has formed,
//     they have nothing to forget. The candidate stores their disks as the founders, and tells them so with its
//     request for votes, which makes them sound. The first leader needs every vote, so all the first voters know
//     that the cluster has formed before it commits anything.
//   - A candidate that wrote its own last entry as leader needs only enough sound voters to show that no later
//     leader has committed anything. Without this, AddVoter would stop a cluster of one for good.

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

	// The head start that this server gives the others, after it has led in a term.
	ledTerm         uint64
	standsBackUntil time.Time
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

// A voteRequest is what raft asks the voters for.
type voteRequest struct {
	term     uint64
	lastTerm uint64 // of the candidate's last entry
	binding  bool   // a vote, and no pre-vote
}

// firstElection reports whether the candidate has no entry of any leader's. Bootstrapping writes one in term 1.
func (c voteRequest) firstElection() bool { return c.lastTerm <= 1 }

// A round is one asking of all the voters. It is under ballot.mu.
type round struct {
	voteRequest
	asked   []raft.ServerID
	answers int
	granted map[raft.ServerID]*note
	changed signal.Signal
}

// join returns the round that a request is part of. Pre-votes are repeated in one term.
func (b *ballot) join(id raft.ServerID, c voteRequest) *round {
	b.mu.Lock()
	defer b.mu.Unlock()
	if r := b.round; r == nil || r.voteRequest != c || slices.Contains(r.asked, id) {
		next := &round{voteRequest: c, granted: map[raft.ServerID]*note{}}
		if r != nil && (c.term < r.term || c.term == r.term && r.binding && !c.binding) {
			return next // a straggler
		}
		b.round = next
	}
	b.round.asked = append(b.round.asked, id)
	return b.round
}

// A voteReply is the part that the replies to a vote and to a pre-vote have in common.
type voteReply struct {
	header  *raft.RPCHeader
	granted *bool
}

// askForVote makes a call for a vote or a pre-vote, and returns once raft may have the reply.
func (m *Monitor) askForVote(id raft.ServerID, target raft.ServerAddress, c voteRequest, v voteReply, call func() error) error {
	m.ballot.ask(id, c.term)
	r := m.ballot.join(id, c)
	var n *note
	began, err := time.Now(), m.mayCall(id, target)
	if err == nil {
		err = call()
		// The transport may have kept a few connections to a process that has since restarted. To ask again does no harm.
		for tries := 0; tries < 3 && connectionWasDead(err); tries++ {
			err = call()
		}
		m.rememberRefusal(target, err)
	}
	if err == nil {
		n, err = m.readNote(target, v.header, nil)
	}
	if err == nil {
		err = m.ballot.check(id, c.term, v.header, c.binding)
	}

	switch {
	case err != nil:
		m.meta.SetAnswer(id, metadata.Unreachable)
	case n.Empty:
		m.meta.SetAnswer(id, metadata.AnsweredEmpty)
	default:
		m.meta.SetAnswer(id, metadata.Answered)
	}
	if err == nil && *v.granted && m.standsBack(c, time.Since(began)) {
		err = errSlowLink
	}
	granted := err == nil && *v.granted
	m.ballot.mu.Lock()
	r.answers++
	if granted {
		r.granted[cmp.Or(raft.ServerID(v.header.ID), id)] = n
	}
	m.ballot.mu.Unlock()
	r.changed.Raise()

	if granted && (n.Empty || m.meta.Record().Empty || c.firstElection() && m.disk.Load() != nil) {
		return m.awaitWin(r)
	}
	return err
}

func connectionWasDead(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrClosedPipe) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)
}

var errSlowLink = errors.New("its pre-vote came too late for this server to keep a leader's lease, so the others get a head start")

// standsBack reports whether a pre-vote must not count yet. A server on a slow link can win elections, as they allow
// more time than a lease does. It loses the lead at once, and wins again with the newest log. So once it has lost
// the lead, its late pre-votes count only after the others have had the time to elect one of themselves.
func (m *Monitor) standsBack(c voteRequest, took time.Duration) bool {
	m.mu.RLock()
	local, ledLast := m.local.Load(), c.lastTerm == m.term
	m.mu.RUnlock()
	if local == nil || !ledLast || c.binding {
		return false
	}
	// Raft does not show its lease. That is half of this by default, and a tenth goes by between heartbeats.
	timeout := (*local).HeartbeatTimeout()
	if took < timeout*4/10 {
		return false
	}
	b := &m.ballot
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ledTerm != c.lastTerm {
		b.ledTerm, b.standsBackUntil = c.lastTerm, time.Now().Add(3*timeout)
	}
	return time.Now().Before(b.standsBackUntil)
}

// forgetLostLeader comes before a request for a vote. A heartbeat that has waited for the disk can name the leader after
// this server has become a candidate. Raft then never forgets that leader, and refuses every vote. A heartbeat that
// names nobody makes it a follower with no leader, which votes by raft's own rules.
func (m *Monitor) forgetLostLeader(handle func(raft.RPC)) {
	local := m.local.Load()
	if local == nil {
		return
	}
	if leader, term := (*local).Leader(); leader != "" && (*local).RaftState() == raft.Candidate {
		req := &raft.AppendEntriesRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}, Term: term}
		handle(raft.RPC{Command: req, RespChan: make(chan raft.RPCResponse, 1)})
	}
}

// foundersPermit returns the permit for a request for a vote, or nil. Only a voter that has said that it is empty
// gets one, as a raft that is too old would take it for a part of the candidate's address.
func (m *Monitor) foundersPermit(id raft.ServerID) *permit {
	if r := m.meta.Record(); r.Formed && m.meta.AnswerOf(id) == metadata.AnsweredEmpty {
		return &permit{diskIDs: r.Founders}
	}
	return nil
}

// admitFounders stores what a candidate's permit tells this server, before raft can grant its vote.
func (m *Monitor) admitFounders(p *permit) error {
	return m.meta.Update(func(r *metadata.Record) {
		r.Formed = true
		if slices.Contains(p.diskIDs, r.DiskID) {
			r.MarkSound()
		}
	})
}

var errEmptyVote = errors.New("its vote does not count: too few voters are up that did not start with an empty disk, " +
	"or this is a new cluster's first election, which needs every voter")

// maxRoundWait bounds the wait for a voter that raft never asks. Raft's Shutdown waits for it.
const maxRoundWait = 10 * time.Second

// awaitWin returns nil if the round is won by the rules above, and an error once it cannot be.
func (m *Monitor) awaitWin(r *round) error {
	e, timeout := m.electorate(), time.NewTimer(maxRoundWait)
	defer timeout.Stop()
	for len(e.voters) > 0 {
		changed := r.changed.Next()
		m.ballot.mu.Lock()
		granted, over := maps.Clone(r.granted), r.answers+1 >= len(e.voters)
		m.ballot.mu.Unlock()
		if len(granted)+1 >= len(e.voters) {
			if m.disk.Load() == nil {
				return nil // without a store it can tell no more than that every voter grants
			}
			if err := m.formCluster(granted); err != nil {
				return err
			}
		}
		if m.wins(r.voteRequest, e, granted) {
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

// formCluster is given the grants of all the other voters, and forms the cluster unless any knows that it has formed.
func (m *Monitor) formCluster(granted map[raft.ServerID]*note) error {
	var disks []string
	for _, n := range granted {
		if n.Formed {
			return nil
		}
		if n.DiskID != "" {
			disks = append(disks, n.DiskID)
		}
	}
	return m.meta.Update(func(r *metadata.Record) {
		if !r.Formed {
			r.MarkSound()
			r.Founders = disks
		}
	})
}

func (m *Monitor) wins(c voteRequest, e electorate, granted map[raft.ServerID]*note) bool {
	record := m.meta.Record()
	sound := func(id raft.ServerID) bool {
		switch n := granted[id]; {
		case n == nil:
			return m.isSelf([]byte(id))
		case n.Empty && n.DiskID == "": // the last release cannot be told that it is a founder
			return c.firstElection()
		default: // nor does a pre-vote tell that, or a transport that drops the permit
			untold := !c.binding || slices.Contains(n.Faults, faultIncompleteRequests)
			return !n.Empty || untold && slices.Contains(record.Founders, n.DiskID)
		}
	}
	told := func(id raft.ServerID) bool {
		n := granted[id]
		return sound(id) || n != nil && (n.Formed || !c.binding)
	}
	switch {
	case record.Empty:
		return false
	case c.firstElection():
		return countOf(e.voters, told) == len(e.voters) && e.hasMajority(sound)
	case slices.Contains(record.LedTerms[:], c.lastTerm) && m.watchedDisk() != nil:
		return e.blocksElections(sound)
	default:
		return e.hasMajority(sound)
	}
}

var errElectedAlone = errors.New("this server has only a part of its cluster's log, in which it is the one voter; it waits for a leader")

// admitOwnEntry comes before raft stores an entry that no leader has sent, and so one of this server's own as
// leader. It is given the term of the entry before, or 0 if that is not known.
//
// It stops the one election that asks nobody. A server that is being refilled replays old configurations, and may
// be the only voter in one of them. Raft steps down if it cannot store an entry.
func (m *Monitor) admitOwnEntry(term, lastTerm uint64) error {
	if m.meta.Record().Partial {
		return errElectedAlone
	}
	_ = m.meta.Update(func(r *metadata.Record) { // the next entry tries again
		r.MarkSound()
		if lastTerm == 0 || r.LedTerms[1] != lastTerm {
			r.LedTerms[1] = r.LedTerms[0]
		}
		r.LedTerms[0] = term
	})
	return nil
}
