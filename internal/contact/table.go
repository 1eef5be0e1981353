package contact

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// A Table has what one leader has heard in one term. It is safe for concurrent use, and never waits.
type Table struct {
	term    uint64
	changed chan struct{}

	mu            sync.Mutex
	entries       map[Endpoint]*entry
	members       []raft.Server
	ordered       []*entry // by position in members
	facts         []Facts  // of the last Survey
	limits        Limits
	leaderIndexes []indexAt // of the last Limits.Silence, oldest first
	caughtUpIndex uint64    // the lowest index that counts as caught up
	anonymous     bool      // some reply did not tell who sent it
	eager         bool
	rest          rest
}

type entry struct {
	Heard
	usurper     raft.ServerID // the last other server to reply there
	usurperAt   time.Time
	interrupted bool
	lastVerdict Verdict // by the last Survey, or by Changed since
	member      bool
	round       uint64 // of a rest, in which it last replied
}

// An indexAt is the leader's last index at some time.
type indexAt struct {
	at    time.Time
	index uint64
}

// NewTable returns a Table with no members. The Limits hold until the first Survey.
func NewTable(term uint64, limits Limits) *Table {
	return &Table{term: term, changed: make(chan struct{}, 1), entries: map[Endpoint]*entry{}, limits: limits}
}

// SetMembers names the members other than the leader, and forgets what was heard of any other.
// The Table keeps the slice.
func (t *Table) SetMembers(members []raft.Server) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.ordered {
		e.member = false
	}
	t.members, t.ordered = members, make([]*entry, len(members))
	for i, m := range members {
		t.ordered[i] = t.entry(Endpoint{m.ID, m.Address})
		t.ordered[i].member = true
	}
	if len(t.entries) > len(members) {
		maps.DeleteFunc(t.entries, func(_ Endpoint, e *entry) bool { return !e.member })
	}
}

// Members returns what was given to SetMembers. It must not be changed.
func (t *Table) Members() []raft.Server {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.members
}

// Limits returns those of the last Survey.
func (t *Table) Limits() Limits {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.limits
}

// Changed receives a value when a reply calls for a new Survey.
func (t *Table) Changed() <-chan struct{} { return t.changed }

// SetEager has every reply call for a new Survey, and not just one that changes a verdict.
func (t *Table) SetEager(eager bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.eager = eager
}

// Report records what came back from an endpoint. A reply under another ID counts for nobody.
func (t *Table) Report(from Endpoint, reply Reply) {
	now := time.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entry(from)
	if reply.ID != "" && reply.ID != from.ID {
		if t.usurper(e, now) != reply.ID {
			signal.Poke(t.changed)
		}
		t.rest.news = true
		e.usurper, e.usurperAt = reply.ID, now
		return
	}
	t.countReply(e, reply, now)
	t.anonymous = t.anonymous || reply.ID == "" && !reply.Loading
	wasSilent, restarted := t.verdict(e, now) == Silent, reply.StartID != e.StartID
	e.Heard, e.usurper = Heard{reply, now.Add(-max(0, reply.Age))}, ""
	v := t.verdict(e, now)
	e.interrupted = e.interrupted || wasSilent || restarted || v != Responsive
	if v != e.lastVerdict || restarted || t.eager {
		e.lastVerdict, t.rest.news = v, true
		signal.Poke(t.changed)
	}
}

// Survey judges every member, by limits that then hold until the next Survey.
func (t *Table) Survey(now time.Time, lastIndex uint64, limits Limits) Survey {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.limits = limits
	t.endRest()
	t.rest.ranUntil, t.rest.news = time.Time{}, false
	t.caughtUpIndex = min(lastIndex-min(lastIndex, limits.Trailing), t.earlierIndex(now, lastIndex))
	t.facts = slices.Grow(t.facts[:0], len(t.ordered))[:len(t.ordered)]

	var oldest time.Time // of the replies that still count
	for i, e := range t.ordered {
		e.lastVerdict = t.verdict(e, now)
		f := &t.facts[i]
		f.Heard, f.Verdict, f.Interrupted, f.Usurper = e.Heard, e.lastVerdict, e.interrupted, t.usurper(e, now)
		e.interrupted = false
		if e.lastVerdict != Silent && (oldest.IsZero() || e.At.Before(oldest)) {
			oldest = e.At
		}
	}
	s := Survey{Members: t.facts, Identified: !t.anonymous}
	if !oldest.IsZero() {
		s.Deadline = oldest.Add(limits.Silence)
	}
	return s
}

// Latest returns an endpoint's last reply and the verdict on it now, without waiting for a Survey.
func (t *Table) Latest(of Endpoint, now time.Time) (Heard, Verdict) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entries[of]
	if e == nil {
		return Heard{}, Silent
	}
	return e.Heard, t.verdict(e, now)
}

// entry makes one on first use, as a new member may reply before SetMembers has named it.
func (t *Table) entry(of Endpoint) *entry {
	e := t.entries[of]
	if e == nil {
		e = new(entry)
		t.entries[of] = e
	}
	return e
}

func (t *Table) verdict(e *entry, now time.Time) Verdict {
	switch {
	case e.At.IsZero() || now.Sub(e.At) >= t.limits.Silence:
		return Silent
	case e.StalledFor > 0 && e.StalledFor >= t.limits.Stall:
		return Stalled
	case e.Term != t.term || e.LastIndex < max(t.caughtUpIndex, 1) || e.Loading || e.Empty:
		return Lagging
	default:
		return Responsive
	}
}

func (t *Table) usurper(e *entry, now time.Time) raft.ServerID {
	// Raft calls an address less often once its calls there fail.
	if e.usurper == "" || now.Sub(e.usurperAt) >= 4*t.limits.Silence {
		return ""
	}
	return e.usurper
}

// earlierIndex returns what the leader had Limits.Silence ago, to within an Interval. Under heavy
// writes every follower is more than Limits.Trailing behind, and this shows who keeps up.
func (t *Table) earlierIndex(now time.Time, lastIndex uint64) uint64 {
	if n := len(t.leaderIndexes); n == 0 || now.Sub(t.leaderIndexes[n-1].at) >= t.limits.Interval/4 {
		t.leaderIndexes = append(t.leaderIndexes, indexAt{now, lastIndex})
	}
	for len(t.leaderIndexes) > 1 && now.Sub(t.leaderIndexes[1].at) >= t.limits.Silence {
		t.leaderIndexes = slices.Delete(t.leaderIndexes, 0, 1)
	}
	return t.leaderIndexes[0].index
}
