// Package monitor tells an autopilot how the other servers are doing, and keeps raft from counting votes and writes
// that it should not.
//
// [Wrap] stands between raft and its transport, and has three jobs there:
//
//   - It learns each server's health from the replies to raft's own heartbeats and appends.
//   - It refuses a reply from another server than the one that raft has called, as when an address is reused.
//   - It ends outages that raft itself causes, such as the wait of up to ten seconds before a returning follower is sent entries.
//
// [Monitor.WatchDisk] wraps raft's log store too. A voter with a wiped disk then cannot help to elect a leader that
// lacks acknowledged writes, and a leader whose disk hangs can give way. [Monitor.SetIdentity] keeps other clusters out.
//
// [Poll] is for applications that would rather ask each server through an RPC of their own. It only reports health.
package monitor

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/signal"
)

// Monitor listens to a raft transport. It is an autopilot.Monitor, and has all of its optional abilities.
type Monitor struct {
	inner   raft.Transport
	address raft.ServerAddress // of inner
	meta    metadata.Store

	// How it has been set up.
	disk        atomic.Pointer[disk] // nil until WatchDisk
	inMemory    atomic.Bool
	discovery   atomic.Pointer[Discovery]       // nil until Discovery
	process     atomic.Pointer[process]         // nil until raft.NewRaft
	local       atomic.Pointer[autopilot.Local] // nil until Attach
	self        atomic.Pointer[raft.ServerID]   // nil until raft has made a call
	noCandidate atomic.Bool                     // a request for a vote has come without its Candidate
	firstNote   atomic.Pointer[time.Time]       // when it first answered a leader

	// For observing.
	watchers    atomic.Pointer[[]*watcher] // replaced, never changed
	diskCheck   atomic.Pointer[diskCheck]  // nil unless the others are asked for one
	lastProof   atomic.Uint64              // the last entry that it was sent and that may be a proof
	fsmProgress atomic.Uint64              // as last told
	lastNote    atomic.Pointer[note]       // for a heartbeat
	mu          sync.RWMutex
	term        uint64
	peers       map[raft.ServerID]*peer
	sweepAt     int // the number of peers at which those that have left are dropped

	// For catching followers up.
	addresses atomic.Pointer[addressBook]
	keptBytes int64

	// For fencing.
	ballot     ballot
	lastTag    atomic.Pointer[taggedField]
	admitted   chan raft.RPC
	appendTerm atomic.Uint64 // the last term in which a leader sent it entries
	clock      atomic.Uint64 // orders heartbeats and their replies
	confirmed  signal.Signal // another server has confirmed this leader's term
	silence    atomic.Pointer[<-chan struct{}]
}

var (
	_ autopilot.Attacher        = (*Monitor)(nil)
	_ autopilot.StandingMonitor = (*Monitor)(nil)
	_ autopilot.DiskMonitor     = (*Monitor)(nil)
	_ autopilot.Locator         = (*Monitor)(nil)
)

type watcher struct{ autopilot.Reporter }

// Wrap returns a Monitor for a transport. Give raft the Monitor's Transport in place of inner. Before
// that, call WatchDisk or InMemory.
func Wrap(inner raft.Transport) *Monitor {
	m := &Monitor{inner: inner, address: inner.LocalAddr(), peers: map[raft.ServerID]*peer{}, admitted: make(chan raft.RPC), keptBytes: keptBytes}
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

// Attach implements autopilot.Attacher. It returns an error if raft does not use the Monitor's Transport.
func (m *Monitor) Attach(local autopilot.Local) error {
	p := m.process.Load()
	if p == nil {
		return errors.New("monitor: raft does not use this Monitor; give raft.NewRaft mon.Transport() in place of the transport that it wraps")
	}
	m.local.Store(&local)
	local.AfterShutdown(p.end) // raft closes its transport only for a caller that waits for its Shutdown
	if d := m.disk.Load(); d != nil {
		d.voters.correct(local.Members())
	}
	if d := m.discovery.Load(); d != nil {
		d.checkAddress()
	}
	return nil
}

// members returns raft's latest configuration, or nil if there is no autopilot to tell.
func (m *Monitor) members() []raft.Server {
	if local := m.local.Load(); local != nil {
		return (*local).Members()
	}
	return nil
}

// Watch reports every reply to r until ctx ends. The autopilot calls it.
func (m *Monitor) Watch(ctx context.Context, r autopilot.Reporter) {
	if m.local.Load() == nil { // another type has hidden Attach, and so Standing too
		r.Report("", m.address, autopilot.Stats{Unprotected: explain(append(m.ownFaults(), faultUnattached))})
	}
	w := &watcher{r}
	m.editWatchers(func(ws []*watcher) []*watcher { return append(ws, w) })
	m.establishIdentity(ctx, r)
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

// learnOwnID learns this server's ID from a request of its own.
func (m *Monitor) learnOwnID(h *raft.RPCHeader) {
	if m.self.Load() == nil && len(h.ID) > 0 {
		id := raft.ServerID(h.ID)
		m.self.Store(&id)
	}
}

func (m *Monitor) isSelf(id []byte) bool {
	self := m.self.Load()
	return self != nil && string(*self) == string(id)
}
