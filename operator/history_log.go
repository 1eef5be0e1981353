package operator

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// The bounds of the history, which docs/http.md states. Each kind has its own, so that thousands of
// failing servers cannot push out who changed the Config.
const (
	maxPerKind = 1000
	maxText    = 1 << 10
	maxServers = 100
)

// A record is an Event as it is stored and copied.
type record struct {
	Event
	// Order is a Lamport clock. With the term it orders the records, whatever the servers' clocks say.
	Order uint64 `json:"order"`
	// Settings is the whole Config after an EventConfig, for the next leader to compare with.
	Settings settings `json:"settings,omitempty"`

	line    []byte // as its recorder wrote it, with any fields of a later release
	hash    uint64 // of line: a record is known by what it says
	arrival uint64 // the number of the batch that brought it to this server
}

func parseRecord(line []byte) (*record, error) {
	r := new(record)
	if err := json.Unmarshal(line, r); err != nil {
		return nil, err
	}
	if r.Kind == "" {
		return nil, errors.New("it has no kind")
	}
	r.setLine(slices.Clone(line))
	return r, nil
}

func (r *record) setLine(line []byte) {
	sum := sha256.Sum256(line)
	r.line, r.hash = line, binary.BigEndian.Uint64(sum[:])
}

// truncate bounds a text. Two that differ still do, and a truncated one stays as it is.
func truncate[T ~string](text T) T {
	valid := strings.ToValidUTF8(string(text), "\ufffd")
	if len(valid) <= maxText {
		return T(valid)
	}
	sum := sha256.Sum256([]byte(valid))
	return T(fmt.Sprintf("%s… #%x", strings.ToValidUTF8(valid[:maxText-16], ""), sum[:4]))
}

// An eventLog is one server's copy of the history. It is a set, so copies can be merged in any order,
// and servers that have been given the same records keep the same ones.
type eventLog struct {
	self    raft.ServerID
	changed signal.Signal

	mu      sync.Mutex
	records []*record // in order; replaced, never changed
	order   uint64    // the highest that it knows
	cursors []string  // a digest of the records after each of the last batches
	batches uint64
	merges  uint64 // the batches that it did not record itself
}

func newEventLog(self raft.ServerID) *eventLog { return &eventLog{self: self, cursors: []string{"0"}} }

// nextOrder returns a place after every record that this server knows.
func (l *eventLog) nextOrder() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.order++
	return l.order
}

// write records events of a term that this server has just seen.
func (l *eventLog) write(term uint64, events ...Event) {
	records := make([]*record, len(events))
	for i, e := range events {
		e.Term = term
		records[i] = &record{Event: e, Order: l.nextOrder()}
	}
	l.writeRecords(records...)
}

// writeRecords is write for records that have their Term and Order.
func (l *eventLog) writeRecords(records ...*record) {
	for _, r := range records {
		r.Time, r.Since = cmp.Or(r.Time, time.Now()).UTC(), r.Since.UTC()
		r.Recorder, r.Summary, r.Reason, r.Caller = truncate(l.self), truncate(r.Summary), truncate(r.Reason), truncate(r.Caller)
		r.Servers = slices.Clone(r.Servers[:min(len(r.Servers), maxServers)])
		for i, id := range r.Servers {
			r.Servers[i] = truncate(id)
		}
		line, _ := json.Marshal(r) // fails only after the year 9999
		r.setLine(line)
	}
	l.add(records, false)
}

// merge takes in records from another server, or from the store.
func (l *eventLog) merge(records []*record) { l.add(records, true) }

func (l *eventLog) add(batch []*record, merged bool) {
	if len(batch) == 0 {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range batch {
		r.arrival, l.order = l.batches+1, max(l.order, r.Order)
	}
	records := slices.Concat(l.records, batch)
	slices.SortFunc(records, func(a, b *record) int {
		return cmp.Or(cmp.Compare(a.Term, b.Term), cmp.Compare(a.Order, b.Order), a.Time.Compare(b.Time), cmp.Compare(a.hash, b.hash), cmp.Compare(a.arrival, b.arrival))
	})
	records = slices.CompactFunc(records, func(a, b *record) bool { return a.hash == b.hash })

	left, digest := countKinds(records), uint64(0)
	records = slices.DeleteFunc(records, func(r *record) bool { left[r.Kind]--; return left[r.Kind] >= maxPerKind })
	for _, r := range records {
		digest += r.hash
	}
	cursor := strconv.FormatUint(digest, 36)
	if cursor == l.cursors[len(l.cursors)-1] {
		return
	}
	const remembered = 1000
	l.records, l.cursors = records, append(l.cursors[max(0, len(l.cursors)-remembered):], cursor)
	l.batches++
	if merged {
		l.merges++
	}
	l.changed.Raise()
}

func countKinds(records []*record) map[EventKind]int {
	counts := map[EventKind]int{}
	for _, r := range records {
		counts[r.Kind]++
	}
	return counts
}

// all returns the records in order. They must not be changed.
func (l *eventLog) all() []*record {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.records
}

// last returns the last record that meets a condition, or nil.
func (l *eventLog) last(met func(*record) bool) *record {
	for _, r := range slices.Backward(l.all()) {
		if met(r) {
			return r
		}
	}
	return nil
}

func (l *eventLog) mergeCount() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.merges
}

// lastCursors names what this server has, and had a moment ago. A cursor means the same on every server.
func (l *eventLog) lastCursors() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.cursors[max(0, len(l.cursors)-8):])
}

// after returns the records that have come since this log was at one of the cursors, or all if it
// never was, and its cursor now.
func (l *eventLog) after(cursors []string) (news []*record, cursor string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var known uint64
	for i, c := range slices.Backward(l.cursors) {
		if slices.Contains(cursors, c) {
			known = l.batches - uint64(len(l.cursors)-1-i)
			break
		}
	}
	for _, r := range l.records {
		if r.arrival > known {
			news = append(news, r)
		}
	}
	return news, l.cursors[len(l.cursors)-1]
}

// dropNotices tells of each kind that is at its bound, and does not reach back to a time.
func dropNotices(records []*record, since time.Time) (notices []string) {
	counts := countKinds(records)
	for _, r := range records {
		if counts[r.Kind] >= maxPerKind && !r.Time.Before(since) {
			notices = append(notices, fmt.Sprintf("only the last %d events of the kind %s are kept, from %s on", maxPerKind, r.Kind, r.Time.Format(time.RFC3339)))
		}
		delete(counts, r.Kind)
	}
	return notices
}
