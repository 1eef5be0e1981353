// Package link joins an autopilot to the monitor.Monitor of the same server, for what the Monitor
// interface cannot carry: the autopilot knows the FSM's backlog and decides when to go silent, and the
// monitor sees the disk and has the wire. It joins it to this module's own Delegates in the same way.
package link

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/history"
)

// An End gives the type that embeds it a Link, and adds nothing to its API.
type End struct{ shared Link }

func (e *End) link() *Link { return &e.shared }

// A Holder embeds an End.
type Holder interface{ link() *Link }

// Of returns the Link of a Holder.
func Of(h Holder) *Link { return h.link() }

// A Link is safe for concurrent use. Its zero value tells of no trouble.
type Link struct {
	History history.Book
	// ListFollowsRaft is set by a Delegate that lists raft's members, and so cannot drop one before raft has.
	ListFollowsRaft bool
	// Witness is set by a Delegate whose Monitor may report late. It reports whether it has other evidence
	// that a step, which takes the vote of one server, gives one to another or both, leaves a majority.
	Witness func(ctx context.Context, loses, gains raft.ServerID) bool

	members    atomic.Pointer[func() []raft.Server]
	state      atomic.Pointer[func() raft.RaftState]
	recorder   func(Change)
	backlogged atomic.Pointer[func() bool]
	silence    atomic.Pointer[<-chan struct{}]

	mu           sync.Mutex
	writingSince time.Time
	limit        time.Duration // of the disk checks that are asked for; 0 if none are
	passed       map[raft.ServerID]time.Time
}

// SetMembers has Members ask f.
func (l *Link) SetMembers(f func() []raft.Server) { l.members.Store(&f) }

// Members returns raft's latest configuration, or nil if there is no autopilot to tell.
func (l *Link) Members() []raft.Server {
	if f := l.members.Load(); f != nil {
		return (*f)()
	}
	return nil
}

// SetState has SteppedDown ask f.
func (l *Link) SetState(f func() raft.RaftState) { l.state.Store(&f) }

// SteppedDown reports whether raft is known to run and not to lead. One that has shut down tells
// nothing, as a Monitor may outlive it.
func (l *Link) SteppedDown() bool {
	f := l.state.Load()
	if f == nil {
		return false
	}
	state := (*f)()
	return state == raft.Follower || state == raft.Candidate
}

// A Change is one that the application has made to raft's configuration by itself.
type Change struct {
	Action  string // as the autopilot names it
	ID      raft.ServerID
	Address raft.ServerAddress
	Reason  string
}

// SetRecorder has Record call f. It must come before any use of the Link.
func (l *Link) SetRecorder(f func(Change)) { l.recorder = f }

// Record shows a change among the autopilot's steps.
func (l *Link) Record(c Change) { l.recorder(c) }

// SetGauge has Backlogged ask f, or nothing if f is nil.
func (l *Link) SetGauge(f func() bool) { l.backlogged.Store(&f) }

// Backlogged reports whether this server's FSM has a backlog, and whether there is a gauge to tell.
func (l *Link) Backlogged() (backlogged, known bool) {
	f := l.backlogged.Load()
	known = f != nil && *f != nil
	return known && (*f)(), known
}

// SetWriting notes that a write to the log store has begun, or ended. Raft makes one at a time.
func (l *Link) SetWriting(writing bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.writingSince = (time.Time{}); writing {
		l.writingSince = time.Now()
	}
}

// WritingSince returns when the write that is under way began, or zero.
func (l *Link) WritingSince() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.writingSince
}

// AskForDiskChecks has each heartbeat ask for a durable write within limit. A limit of 0 ends that.
func (l *Link) AskForDiskChecks(limit time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.limit = limit; limit == 0 {
		l.passed = nil
	} else if l.passed == nil {
		l.passed = map[raft.ServerID]time.Time{}
	}
}

// DiskCheckLimit returns the limit that was last given to AskForDiskChecks.
func (l *Link) DiskCheckLimit() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.limit
}

// PassDiskCheck notes that a server says it has just made such a write.
func (l *Link) PassDiskCheck(id raft.ServerID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.passed != nil {
		l.passed[id] = time.Now()
	}
}

// DiskWorks reports whether a server has said so within the limit.
func (l *Link) DiskWorks(id raft.ServerID, now time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	at, found := l.passed[id]
	return found && now.Sub(at) < l.limit
}

// Silence has the leader send nothing until ctx ends.
func (l *Link) Silence(ctx context.Context) {
	done := ctx.Done()
	l.silence.Store(&done)
}

// Silent returns a channel that is closed when the silence ends, or nil if there is none.
func (l *Link) Silent() <-chan struct{} {
	done := l.silence.Load()
	if done == nil {
		return nil
	}
	select {
	case <-*done:
		return nil
	default:
		return *done
	}
}
