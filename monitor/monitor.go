// Package monitor tells an autopilot how the other servers are doing.
//
// [Wrap] learns that from the replies to raft's own heartbeats and appends, and sends nothing
// itself. It also keeps raft from counting a stranger at a member's address as that member, and with
// [Monitor.WatchDisk] it lets a leader whose disk hangs give way, and keeps a wiped disk from electing
// a leader that lacks acknowledged writes. [Monitor.SetIdentity] keeps other clusters out. [Poll] is for
// applications that would rather ask each server through an RPC of their own.
package monitor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/link"
)

// Monitor listens to a raft transport. It is an autopilot.Monitor.
type Monitor struct {
	linkEnd //nolint:unused // link.Of uses it

	inner  raft.Transport
	local  raft.ServerAddress
	ballot ballot
	disk   atomic.Pointer[disk] // nil until WatchDisk

	self     atomic.Pointer[raft.ServerID] // nil until raft has made a call
	gateOnce sync.Once
	admitted chan raft.RPC
	closed   chan struct{}
	close    func()

	watchers atomic.Pointer[[]*watcher] // replaced, never changed

	mu      sync.RWMutex
	term    uint64
	peers   map[raft.ServerID]*peer
	sweepAt int // the number of peers at which those that have left are dropped
}

// linkEnd is how the autopilot that is given a Monitor finds its link.
type linkEnd = link.End //nolint:unused // likewise

type watcher struct{ autopilot.Reporter }

// Wrap returns a Monitor for a transport. Give raft the Monitor's Transport in place of inner.
func Wrap(inner raft.Transport) *Monitor {
	m := &Monitor{inner: inner, local: inner.LocalAddr(), peers: map[raft.ServerID]*peer{}, admitted: make(chan raft.RPC), closed: make(chan struct{})}
	m.close = sync.OnceFunc(func() { close(m.closed) })
	m.watchers.Store(new([]*watcher))
	return m
}

// Transport returns the transport to pass to raft.NewRaft.
func (m *Monitor) Transport() raft.Transport {
	t := transport{Transport: m.inner, monitor: m}
	// Claiming pre-vote falsely elects no leader. Hiding it lets a partitioned server drive the term up.
	if preVote, ok := m.inner.(raft.WithPreVote); ok {
		return preVoteTransport{t, preVote}
	}
	return t
}

// Watch reports every reply to r until ctx ends. The autopilot calls it.
func (m *Monitor) Watch(ctx context.Context, r autopilot.Reporter) {
	w := &watcher{r}
	m.editWatchers(func(ws []*watcher) []*watcher { return append(ws, w) })
	m.settleIdentity(ctx, r)
	m.editWatchers(func(ws []*watcher) []*watcher {
		return slices.DeleteFunc(ws, func(other *watcher) bool { return other == w })
	})
}

func (m *Monitor) editWatchers(edit func([]*watcher) []*watcher) {
	m.mu.Lock()
	defer m.mu.Unlock()
	ws := edit(slices.Clone(*m.watchers.Load()))
	m.watchers.Store(&ws)
}

// peer returns the record for a call that raft is about to make. What was known of the server in
// another term or at another address is dropped. It is kept whether or not anybody watches, as an
// idle follower may not confirm its log again for a while.
func (m *Monitor) peer(id raft.ServerID, address raft.ServerAddress, term uint64) *peer {
	m.mu.RLock()
	p, current := m.peers[id], m.term == term
	m.mu.RUnlock()
	if p != nil && current && p.address == address {
		return p
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	fresh := &peer{monitor: m, id: id, address: address}
	if term < m.term {
		fresh.retired.Store(true) // a straggler from an earlier term
		return fresh
	}
	if term > m.term {
		m.term = term
		m.retire(func(raft.ServerID) bool { return true })
	}
	if p = m.peers[id]; p != nil && p.address == address {
		return p
	} else if p != nil {
		p.retired.Store(true)
	}
	m.sweep()
	m.peers[id] = fresh
	return fresh
}

// loopsBack reports whether a call would come back to this server, which has taken a member's address.
// EncodePeer gives the address that a raft.ServerAddressProvider would use in its place.
func (m *Monitor) loopsBack(id raft.ServerID, target raft.ServerAddress) bool {
	return target == m.local && m.inner.DecodePeer(m.inner.EncodePeer(id, target)) == m.local
}

// mayCall returns an error for a call that would come back to this server.
func (m *Monitor) mayCall(id raft.ServerID, target raft.ServerAddress) error {
	if m.loopsBack(id, target) {
		return fmt.Errorf("asked %q at %s, which is this server's own address", id, target)
	}
	return nil
}

// mayReach is mayCall for a leader, which also knows who has last replied at an address.
func (m *Monitor) mayReach(id raft.ServerID, target raft.ServerAddress) error {
	if p := m.known(id); p != nil && p.address == target {
		if other := p.usurperID(); other != "" && !m.countsAtOtherAddress(other) {
			return wrongReplier(id, other)
		}
	}
	return m.mayCall(id, target)
}

// noteSelf learns this server's ID from a request of its own.
func (m *Monitor) noteSelf(h *raft.RPCHeader) {
	if m.self.Load() == nil && len(h.ID) > 0 {
		id := raft.ServerID(h.ID)
		m.self.Store(&id)
	}
}

func (m *Monitor) isSelf(id []byte) bool {
	self := m.self.Load()
	return self != nil && string(*self) == string(id)
}

// known returns the record of a server that raft has called in its latest term as leader, or nil.
func (m *Monitor) known(id raft.ServerID) *peer {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.peers[id]
}

// sweep drops the servers that have left, as raft does not tell its transport.
func (m *Monitor) sweep() {
	ws := *m.watchers.Load()
	if len(m.peers) < m.sweepAt || len(ws) == 0 {
		return
	}
	// A server that has only just joined may be missing from Members, so none goes at first sight.
	stays := map[raft.ServerID]bool{}
	for _, s := range ws[len(ws)-1].Members() {
		stays[s.ID] = true
	}
	m.retire(func(id raft.ServerID) bool {
		p := m.peers[id]
		gone := p.absent && !stays[id]
		p.absent = !stays[id]
		return gone
	})
	m.sweepAt = len(m.peers) + len(stays) + 64
}

func (m *Monitor) retire(gone func(raft.ServerID) bool) {
	maps.DeleteFunc(m.peers, func(id raft.ServerID, p *peer) bool {
		if !gone(id) {
			return false
		}
		p.retired.Store(true)
		return true
	})
}
