// Package contact records what a leader hears from the other members. Replies go in, from
// any goroutine. Out come a verdict on each member, which is silent, stalled, lagging or
// responsive, and the time at which the first of them changes unless more is heard.
package contact

import (
	"time"

	"github.com/hashicorp/raft"
)

// An Endpoint is a member at one address. What was heard at another says nothing about it.
type Endpoint struct {
	ID      raft.ServerID
	Address raft.ServerAddress
}

// A Reply is what one reply tells of a server. The root's Stats converts to it, and documents it.
type Reply struct {
	ID           raft.ServerID
	Address      raft.ServerAddress
	Term         uint64
	LastIndex    uint64
	Loading      bool
	FailedLoads  int
	Outpaced     bool
	WriteTime    time.Duration
	StalledFor   time.Duration
	Backlogged   bool
	BacklogKnown bool
	FSMProgress  uint64
	StartID      string
	Replaying    bool
	Empty        bool
	DiskWorks    bool
	Unprotected  string
	Age          time.Duration
}

// Limits are what a member is judged by.
type Limits struct {
	Silence  time.Duration // for which it may be silent
	Stall    time.Duration // for which it may store nothing that it is sent
	Trailing uint64        // entries that it may be behind
	Interval time.Duration // between Surveys, at most, but for a Rest
}

// A Verdict is what a member's replies say of it.
type Verdict uint8

// The verdicts.
const (
	Silent  Verdict = iota
	Stalled         // it answers, and stores nothing
	Lagging         // it answers from another term, has not caught up, or is empty
	Responsive
)

func (v Verdict) String() string { return [...]string{"silent", "stalled", "lagging", "responsive"}[v] }

// Heard is a member's last reply under its own ID. It is zero before the first.
type Heard struct {
	Reply
	At time.Time
}

// Facts are what a Survey finds of one member.
type Facts struct {
	Heard
	Verdict Verdict
	// Interrupted means restarted or not responsive since the last Survey, if only for a moment.
	Interrupted bool
	// Usurper is another server that replies at its address.
	Usurper raft.ServerID
}

// A Survey is all that is known at one time.
type Survey struct {
	// Members has the facts in the order given to SetMembers. The next Survey reuses the slice.
	Members []Facts
	// Identified is true unless some reply did not tell who sent it.
	Identified bool
	// Deadline is when the first member turns silent unless it replies. It is zero if all are.
	Deadline time.Time
}
