// Package backlog tells whether committed entries wait for this server's FSM, from the little that
// raft shows of it. AppliedIndex is what was queued for the FSM, and "fsm_pending" in Stats counts the
// batches in that queue, each of one entry or many, without the one in progress.
package backlog

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
)

// Raft is the part of *raft.Raft that a Gauge reads.
type Raft interface {
	Stats() map[string]string
	AppliedIndex() uint64
	CommitIndex() uint64
}

const (
	// Limit is how long an entry may wait.
	Limit = 500 * time.Millisecond
	// rest spaces out the looks at a queue that was empty, as Stats formats the whole configuration.
	rest = 100 * time.Millisecond
	// From longQueue batches on, a Gauge counts those that arrive, by looking at each tick. Raft's queue
	// holds 128, so a Limit must have more ticks than that.
	longQueue = 16
	tick      = 2 * time.Millisecond
	glance    = 25 * tick
)

// A Level is how an FSM keeps up.
type Level uint8

// The levels.
const (
	None   Level = iota
	Moving       // entries have waited for longer than Limit
	Stuck        // and it is certain that the FSM has finished none in that time
)

// A Gauge watches one FSM's queue. It does nothing unless it is asked and entries have been committed.
// A nil Gauge sees no backlog.
type Gauge struct {
	raft Raft

	mu         sync.Mutex
	level      Level
	watching   bool
	drained    uint64 // the commit index at which the queue was last seen empty
	restsUntil time.Time
	replayTo   uint64 // 0 unless the FSM is replaying
	progress   uint64
	last       [2]queue // as Progress saw it, oldest first
}

// NewGauge returns a Gauge for r.
func NewGauge(r Raft) *Gauge { return &Gauge{raft: r} }

// Level does not wait: it starts to watch, for as long as there is a queue and ctx lasts, and tells
// what it has seen so far.
func (g *Gauge) Level(ctx context.Context) Level {
	if g == nil {
		return None
	}
	committed := g.raft.CommitIndex()
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.watching && committed != g.drained && ctx.Err() == nil && !time.Now().Before(g.restsUntil) {
		g.watching = true
		go g.watch(ctx)
	}
	return g.level
}

// Idle reports whether the FSM is known to have taken all that is committed.
func (g *Gauge) Idle() bool {
	if g == nil {
		return true
	}
	committed := g.raft.CommitIndex()
	g.mu.Lock()
	defer g.mu.Unlock()
	return !g.watching && g.drained == committed
}

// Committed reports whether raft has taken note that an entry is committed, which it does a moment after the
// replies that show so.
func (g *Gauge) Committed(index uint64) bool { return g == nil || g.raft.CommitIndex() >= index }

// Progress returns an index such that the FSM has been at work since that entry was queued: its queue has been
// empty, or has not grown while batches arrived. An FSM that is stuck on an earlier batch never gets past it.
// It is 0 only for a nil Gauge, as the first entry of a log is no work for an FSM.
func (g *Gauge) Progress() uint64 {
	if g == nil {
		return 0
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	// A batch shows in the queue a moment before it does in the index, so one has surely arrived since a look only if
	// the index has risen since the look after that.
	earlier, between, q := g.last[0], g.last[1], g.look()
	g.last = [2]queue{between, q}
	switch {
	case q.batches == 0:
		g.progress = q.queued
	case q.batches < between.batches:
		g.progress = between.queued
	case q.batches <= earlier.batches && q.queued > between.queued:
		g.progress = max(g.progress, earlier.queued)
	}
	return max(1, g.progress)
}

// batchSize is the most entries in a batch at raft's default MaxAppendEntries.
const batchSize = 64

// ExpectReplay is given the last index in the log of a server that has just started. The first entry is only
// a configuration.
func (g *Gauge) ExpectReplay(last uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if last > 1 {
		g.replayTo = last
	}
}

// Replaying reports whether the FSM has yet to take those entries, as far as they are committed. Under load the
// queue may never be empty, so it is enough that more entries have been queued since than the waiting batches can hold.
func (g *Gauge) Replaying() bool {
	if g == nil {
		return false
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.replayTo > 0 {
		if q := g.look(); q.committed > 0 && q.queued >= min(g.replayTo, q.committed)+q.batches*batchSize {
			g.replayTo = 0
		}
	}
	return g.replayTo > 0
}

func (g *Gauge) watch(ctx context.Context) {
	q, v := g.look(), verdict{}
	for q.batches > 0 {
		seen := g.countArrivals(ctx, q)
		if ctx.Err() != nil {
			break
		}
		earlier := q
		q = g.look()
		v = v.after(q.levelSince(earlier, seen), q.batches > earlier.batches)
		g.mu.Lock()
		g.level = v.level
		g.mu.Unlock()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.watching, g.restsUntil = false, time.Now().Add(rest)
	if q.batches == 0 {
		g.level = None
		g.drained = min(q.committed, q.queued)
	}
}

// A queue is one look at what waits for the FSM.
type queue struct {
	committed, queued uint64 // indexes
	batches           uint64
}

func (g *Gauge) look() queue {
	return queue{committed: g.raft.CommitIndex(), queued: g.raft.AppliedIndex(), batches: raftops.Stat(g.raft.Stats(), "fsm_pending")}
}

// levelSince finds a backlog if a batch of an earlier queue still waits: more wait than have arrived since.
// No more batches arrive than entries, but under load that misses a wait of seconds. So a long queue
// goes by the arrivals that were seen, which a short one cannot afford to be wrong about.
func (q queue) levelSince(earlier queue, seen uint64) Level {
	switch entries := q.queued - earlier.queued; {
	case q.batches >= earlier.batches+entries:
		return Stuck
	case q.batches > entries, q.batches > seen:
		return Moving
	default:
		return None
	}
}

// A verdict is what the looks at a queue add up to, since it was last empty.
type verdict struct {
	level   Level
	doubted bool // a look has found no backlog, and none has found one since
}

// after ends a backlog at the second look that finds none, as a slow FSM also finishes an entry now and
// then. A look at a queue that has grown does not count, or each batch of many entries would hide it.
func (v verdict) after(found Level, grown bool) verdict {
	switch {
	case found != None, v.level == None:
		return verdict{level: found}
	case grown:
		return verdict{level: Moving, doubted: v.doubted}
	case !v.doubted:
		return verdict{level: Moving, doubted: true}
	default:
		return verdict{}
	}
}

// countArrivals waits for Limit, and returns how often it saw batches arrive. A burst of them is seen
// as one, so the count stands only if the queue stays long.
func (g *Gauge) countArrivals(ctx context.Context, q queue) (seen uint64) {
	for waited, last := time.Duration(0), q.queued; waited < Limit; waited += tick {
		if waited%glance == 0 && g.look().batches < longQueue {
			signal.Sleep(ctx, Limit-waited)
			return math.MaxUint64
		}
		signal.Sleep(ctx, tick)
		if queued := g.raft.AppliedIndex(); queued != last {
			last, seen = queued, seen+1
		}
	}
	return seen
}
