package autopilot

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// A Monitor tells the leader what the other members reply. Package monitor has one that listens to
// raft's own traffic, and one that polls an RPC of the application's.
type Monitor interface {
	// Watch reports every reply until ctx ends, which it does with this server's leadership.
	// A member with no report for LastContactThreshold is not answering.
	Watch(ctx context.Context, r Reporter)
}

// A Reporter is the autopilot's side of a Monitor. Its methods are safe for concurrent use and do
// not wait.
type Reporter interface {
	// Members returns the members other than the leader. The slice must not be changed.
	Members() []raft.Server
	// Interval returns how often a member should be heard from to count as answering throughout.
	Interval() time.Duration
	// Report records that the member was asked at its address, and what it replied.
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
	// Age is how old the figures are, if they come from a cache. The server is heard from as of then,
	// so that old figures do not pass for the fresh reply that a change of votes waits for.
	Age time.Duration
}

// An endpoint is a member at one address. What was heard at another says nothing about it.
type endpoint struct {
	id      raft.ServerID
	address raft.ServerAddress
}

// A contact is what has been heard from one endpoint.
type contact struct {
	stats Stats     // of the last reply under its own ID
	at    time.Time // of that reply

	usurper   raft.ServerID // the last other server to reply there
	usurperAt time.Time

	broke bool    // since the last pass it has been silent or behind, if only for a moment
	seen  verdict // what the loop last made of it, or was woken for
}

type verdict uint8

const (
	silent verdict = iota
	lagging
	responsive
)

// contacts is the Reporter of one leadership. It wakes the loop when a reply changes a verdict.
type contacts struct {
	term uint64
	wake chan struct{}

	mu        sync.Mutex
	heard     map[endpoint]*contact
	members   []raft.Server
	config    Config
	floor     uint64 // the lowest index that counts as caught up
	anonymous bool   // some reply did not tell who sent it
	eager     bool   // a step waits for replies, so each one wakes the loop
}

func newContacts(term uint64) *contacts {
	return &contacts{term: term, wake: make(chan struct{}, 1), heard: map[endpoint]*contact{}, config: DefaultConfig()}
}

func (c *contacts) Members() []raft.Server {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.members
}

func (c *contacts) Interval() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.config.pulse()
}

func (c *contacts) Report(id raft.ServerID, address raft.ServerAddress, reply Stats) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	k := c.of(endpoint{id, address})
	if reply.ID != "" && reply.ID != id {
		if c.usurper(k, now) != reply.ID {
			signal.Poke(c.wake)
		}
		k.usurper, k.usurperAt = reply.ID, now
		return
	}
	c.anonymous = c.anonymous || reply.ID == "" && !reply.Loading
	wasSilent := c.verdict(k, now) == silent
	k.stats, k.at, k.usurper = reply, now.Add(-max(0, reply.Age)), ""
	v := c.verdict(k, now)
	k.broke = k.broke || wasSilent || v != responsive
	if v != k.seen || c.eager {
		k.seen = v
		signal.Poke(c.wake)
	}
}

// of makes a contact on first use, as a new member may reply before the loop has seen it join.
func (c *contacts) of(e endpoint) *contact {
	k := c.heard[e]
	if k == nil {
		k = new(contact)
		c.heard[e] = k
	}
	return k
}

func (c *contacts) verdict(k *contact, now time.Time) verdict {
	switch {
	case k.at.IsZero() || now.Sub(k.at) >= c.config.LastContactThreshold:
		return silent
	case k.stats.Term != c.term || k.stats.LastIndex < max(c.floor, 1) || k.stats.Loading:
		return lagging
	default:
		return responsive
	}
}

func (c *contacts) usurper(k *contact, now time.Time) raft.ServerID {
	// Raft calls an address less often once its calls there fail.
	if k.usurper == "" || now.Sub(k.usurperAt) >= 4*c.config.LastContactThreshold {
		return ""
	}
	return k.usurper
}

func (c *contacts) setEager(eager bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.eager = eager
}

// figures copies the latest reply of srv into it. The leader has no contact.
func (c *contacts) figures(srv *ServerState, k *contact, now time.Time, lastIndex uint64) {
	if k == nil {
		srv.LastContact, srv.Term, srv.LastIndex = now, c.term, lastIndex
	} else {
		srv.LastContact, srv.Term, srv.LastIndex = k.at, k.stats.Term, k.stats.LastIndex
	}
	srv.Lag = lastIndex - min(lastIndex, srv.LastIndex)
}

// refresh brings the clock and the figures of a published State up to date.
func (c *contacts) refresh(s *State, lastIndex uint64) {
	s.Time = time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.ID == s.Leader {
			c.figures(srv, nil, s.Time, lastIndex)
		} else if k := c.heard[endpoint{srv.ID, srv.RaftAddress}]; k != nil {
			c.figures(srv, k, s.Time, lastIndex)
		}
	}
}

// responsive reports whether a member is responsive by its latest reply.
func (c *contacts) responsive(e endpoint) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.verdict(c.of(e), time.Now()) == responsive
}
