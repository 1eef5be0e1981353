package autopilot

import (
	"context"
	"time"

	"github.com/hashicorp/raft"
)

// Raft is the part of *raft.Raft that the autopilot needs. Tests wrap it to inject faults. A wrapper
// should embed the *raft.Raft: without its Stats, AppliedIndex and CommitIndex no backlog is seen.
type Raft interface {
	State() raft.RaftState
	CurrentTerm() uint64
	LastIndex() uint64
	LeaderWithID() (raft.ServerAddress, raft.ServerID)
	GetConfiguration() raft.ConfigurationFuture
	RegisterObserver(*raft.Observer)
	DeregisterObserver(*raft.Observer)

	Barrier(timeout time.Duration) raft.Future
	VerifyLeader() raft.Future
	AddVoter(id raft.ServerID, address raft.ServerAddress, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	AddNonvoter(id raft.ServerID, address raft.ServerAddress, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	DemoteVoter(id raft.ServerID, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	RemoveServer(id raft.ServerID, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	LeadershipTransferToServer(id raft.ServerID, address raft.ServerAddress) raft.Future
}

// A Delegate tells the autopilot what the application knows and raft does not. Only the leader
// calls it. Its methods may be called concurrently, and may call State.
type Delegate interface {
	// Config returns the current settings, which should be the same on every server.
	Config(context.Context) (Config, error)
	// KnownServers returns every server that should be in the cluster, this one included, in any
	// order. While it is unsure it should return an error: the autopilot then changes nothing.
	KnownServers(context.Context) ([]Server, error)
	// RemoveFailedServer is called before a listed server is removed from raft's configuration.
	// The Delegate should stop listing it until it returns. An error holds the removal.
	RemoveFailedServer(context.Context, Server) error
}

// A Notifier is a Delegate that tells when its answers change, so that the autopilot need not wait
// for its next poll.
type Notifier interface {
	// Changed returns a channel that is closed, or receives a value, at the next change. It is
	// called again before each read.
	Changed() <-chan struct{}
}

// A Mirror is a Delegate whose list may be raft's own configuration.
type Mirror interface {
	// MirrorsRaft reports whether a server leaves the list only as it leaves raft. A removal then does
	// not wait for the Delegate to drop the server.
	MirrorsRaft() bool
}

// A Hook does the application's own work when a server joins or leaves. It runs on the leader.
//
// It must be idempotent: it is called until it succeeds, and again by each new leader. It may take
// as long as it needs, and must stop when ctx ends, as another leader may be at work by then. While
// it fails or runs it holds that server alone. Within one term and one Run, no two hooks for
// a server overlap.
type Hook func(ctx context.Context, server Server, others []Server) error

// A Monitor tells the leader what the other members reply. Package monitor has one that listens to
// raft's own traffic, and one that polls an RPC of the application's.
//
// A Monitor may also be an [Attacher], a [StandingMonitor] and a [DiskMonitor]. The one from monitor.Wrap
// is all three, so a type that wraps it must embed the *monitor.Monitor, and not this interface.
type Monitor interface {
	// Watch reports every reply until ctx ends, which it does with this server's leadership.
	// A member with no report for LastContactThreshold is not answering.
	Watch(ctx context.Context, r Reporter)
}

// An Attacher is a Monitor or a Delegate that needs to know about the server that it runs on.
type Attacher interface {
	// Attach is called once, by New, which fails if it returns an error.
	Attach(Local) error
}

// Local is the server that an autopilot runs on, whether it leads or not. Its methods are safe for
// concurrent use and do not wait.
type Local interface {
	// Members returns raft's latest configuration. The slice must not be changed.
	Members() []raft.Server
	// RaftState returns what raft's State does.
	RaftState() raft.RaftState
	// TriggerHeartbeats has raft send its next heartbeats now, if this server leads.
	TriggerHeartbeats()
	// AfterShutdown has f called when raft shuts down. It must not wait.
	AfterShutdown(f func())
	// Backlog returns this server's Stats.Backlogged and Stats.BacklogKnown.
	Backlog() (backlogged, known bool)
	// Replaying returns this server's Stats.Replaying.
	Replaying() bool
	// RecordStep shows a change that the application has made by itself among the autopilot's Steps.
	RecordStep(Step)
}

// A StandingMonitor is a Monitor that knows things about its own server. Its methods must not wait.
type StandingMonitor interface {
	// Standing returns what the Monitor knows. The autopilot adds the term and the last entry, and drops
	// Unreachable, EmptyVoters and Reason while there is a leader.
	Standing() Standing
	// StandingChanged returns a channel that is closed at the next change of the Standing.
	StandingChanged() <-chan struct{}
}

// A DiskMonitor is a Monitor that lets a leader whose disk hangs give way. Its methods must not wait.
type DiskMonitor interface {
	// WritingSince returns when the write to the log store that is under way began, or zero if there is none.
	WritingSince() time.Time
	// CheckDisks has the other members asked for a durable write within limit, again and again, and their
	// answers reported as Stats.DiskWorks. A limit of 0 ends that.
	CheckDisks(limit time.Duration)
	// Silence has this leader send nothing until ctx ends.
	Silence(ctx context.Context)
}

// A Reporter is the autopilot's side of a Monitor. Its methods are safe for concurrent use and do
// not wait.
type Reporter interface {
	// Members returns the members other than the leader. The slice must not be changed.
	Members() []raft.Server
	// Interval returns how often a member should be heard from to count as answering throughout.
	Interval() time.Duration
	// Report records that the member was asked at its address, and what it replied. A report with
	// an empty id is about the leader itself, and only its Unprotected counts.
	Report(id raft.ServerID, address raft.ServerAddress, reply Stats)
}

// Stats is what one reply tells of a server.
type Stats struct {
	// ID is who replied, if the reply tells. The reply counts for no other member.
	ID raft.ServerID
	// Address is where the server says it is, if the reply tells.
	Address raft.ServerAddress
	// Term is the server's raft term.
	Term uint64
	// LastIndex is the last entry that the server shares with the leader, or 0 if none is known.
	LastIndex uint64
	// Loading is true while it installs a snapshot.
	Loading bool
	// FailedLoads is how many snapshots in a row it has been sent and has not installed.
	FailedLoads int
	// StalledFor is how long it has stored nothing while it was sent entries, or 0 if that is not known.
	StalledFor time.Duration
	// Backlogged is true while committed entries have waited for its FSM for more than half a second.
	Backlogged bool
	// BacklogKnown is true if Backlogged would tell of one. Unless it is for most voters, a leader takes
	// its own backlog for the sign of a busy cluster, and gives way only if its FSM is stuck.
	BacklogKnown bool
	// StartID is made anew at each start of the server's process. A change is a break in its health.
	StartID string
	// Replaying is true from its start until its FSM has applied the log that it started with.
	Replaying bool
	// Empty is true if it started with no state, and no leader has brought it up to date since.
	Empty bool
	// DiskWorks is true if it has just made the durable write that DiskMonitor.CheckDisks asks for.
	DiskWorks bool
	// Unprotected says which protection is off on that server and how to turn it on, if one is.
	Unprotected string
	// Age is how old the figures are, if they come from a cache. The server is heard from as of then,
	// so that old figures do not pass for the fresh reply that a change of votes waits for.
	Age time.Duration
}
