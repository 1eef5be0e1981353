// Package history keeps a server from mixing two histories. It has the little that is stored for that
// in raft's StableStore: which cluster the server belongs to, and whether it may have forgotten what it
// once acknowledged. It also remembers what the server has lately seen of strangers and of other voters.
package history

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unicode"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// An Identity names a cluster. The zero value is none.
type Identity struct {
	Name string `json:"identity,omitempty"`
	// Provisional means that it was made in a running cluster, and not every voter is known to have it.
	Provisional bool `json:"provisional,omitempty"`
}

// Final reports whether there is an identity, and it yields to no other.
func (id Identity) Final() bool { return id.Name != "" && !id.Provisional }

// Refuses reports whether a server with this identity takes one with the other for a stranger.
func (id Identity) Refuses(other Identity) bool {
	return id.Final() && other.Name != "" && other.Name != id.Name
}

// NewName makes up the name of a cluster.
func NewName() string { return rand.Text()[:16] }

// MaxName is the most bytes that a name may have. Every call of raft's carries it.
const MaxName = 128

// CheckName returns an error for what cannot be the name of a cluster.
func CheckName(name string) error {
	if name == "" || len(name) > MaxName {
		return fmt.Errorf("a cluster's identity must have 1 to %d bytes, and this one has %d", MaxName, len(name))
	}
	for _, r := range name {
		if !unicode.IsPrint(r) || r == unicode.ReplacementChar {
			return fmt.Errorf("a cluster's identity must be printable text, and %q is not", name)
		}
	}
	return nil
}

// key is the StableStore's key for a Record, as JSON.
const key = "autopilot-history"

// A Record is what is stored.
type Record struct {
	Identity
	// Empty means that the server started with no state, and no leader has brought it up to date since.
	Empty bool `json:"empty,omitempty"`
	// Partial means that, while Empty, it has been sent a part of a leader's log.
	Partial bool `json:"partial,omitempty"`
}

// A Book is safe for concurrent use, and only its writes wait for the disk. Until Open, it has no
// identity and is not empty.
type Book struct {
	store    atomic.Pointer[store]
	record   atomic.Pointer[Record]
	awaiting atomic.Bool
	making   atomic.Bool
	changed  signal.Signal

	mu        sync.Mutex
	strangers []Stranger
	voters    map[raft.ServerID]Answer
}

type store struct {
	raft.StableStore
	logs raft.LogStore
	turn chan struct{} // held for a write; a mutex would stop virtual time
}

// Open reads the Record, and marks a server without state as empty before raft can give it any.
func (b *Book) Open(logs raft.LogStore, stable raft.StableStore) error {
	var r Record
	text, err := stable.Get([]byte(key))
	if err = unlessMissing(err); err == nil && len(text) > 0 {
		err = json.Unmarshal(text, &r)
	}
	if err != nil {
		return fmt.Errorf("reading %q from the stable store: %w", key, err)
	}
	term, termErr := stable.GetUint64([]byte("CurrentTerm"))
	last, lastErr := logs.LastIndex()
	if err := errors.Join(unlessMissing(termErr), lastErr); err != nil {
		return fmt.Errorf("reading raft's state: %w", err)
	}
	b.record.Store(&r)
	b.store.Store(&store{stable, logs, make(chan struct{}, 1)})
	// Bootstrapping writes one entry in term 1, which never has a leader. A wiped server may do it again.
	return b.Update(func(r *Record) { r.Empty = r.Empty || term <= 1 && last <= 1 })
}

// unlessMissing goes by the text, as raft does: stores have no common error for a key that is not there.
func unlessMissing(err error) error {
	if err != nil && err.Error() == "not found" {
		return nil
	}
	return err
}

// Opened reports whether the Book has a store.
func (b *Book) Opened() bool { return b.store.Load() != nil }

// Blank reports whether the server has no state: it has not bootstrapped, and no leader has sent it any.
func (b *Book) Blank() bool {
	r, s := b.Record(), b.store.Load()
	if s == nil || !r.Empty || r.Partial {
		return false
	}
	last, err := s.logs.LastIndex()
	return err == nil && last == 0
}

// Record returns what was last stored.
func (b *Book) Record() (r Record) {
	if stored := b.record.Load(); stored != nil {
		r = *stored
	}
	return r
}

// Update edits the Record. It writes only a change, which counts once it is durable.
func (b *Book) Update(edit func(*Record)) error {
	s := b.store.Load()
	if s == nil {
		return errors.New("there is no store for the cluster's identity yet; call WatchDisk first")
	}
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	r := b.Record()
	if edit(&r); r == b.Record() {
		return nil
	}
	text, _ := json.Marshal(r) // a string and booleans
	if err := s.Set([]byte(key), text); err != nil {
		return fmt.Errorf("writing %q to the stable store: %w", key, err)
	}
	b.record.Store(&r)
	b.changed.Raise()
	return nil
}

// Join stores a final identity, unless the server has another.
func (b *Book) Join(name string) error {
	if err := CheckName(name); err != nil {
		return err
	}
	var refusal error
	err := b.Update(func(r *Record) {
		if r.Refuses(Identity{Name: name}) {
			refusal = fmt.Errorf("this server's data belongs to the cluster %q, not to %q; to have it join that one, wipe it", r.Name, name)
		} else {
			r.Identity = Identity{Name: name}
		}
	})
	return errors.Join(refusal, err)
}

// SetAwaiting has the server take no call of raft's, while it has yet to learn which cluster it was
// told to join.
func (b *Book) SetAwaiting(awaiting bool) {
	b.awaiting.Store(awaiting)
	b.changed.Raise()
}

// Awaiting returns what SetAwaiting was last given.
func (b *Book) Awaiting() bool { return b.awaiting.Load() }

// MakeIdentityWhenLeading has a leader without an identity make a provisional one.
func (b *Book) MakeIdentityWhenLeading() {
	b.making.Store(true)
	b.changed.Raise()
}

// MakesIdentity reports whether MakeIdentityWhenLeading was called.
func (b *Book) MakesIdentity() bool { return b.making.Load() }

// Changed returns a channel that is closed at the next change of anything in the Book, but for a
// stranger's being forgotten.
func (b *Book) Changed() <-chan struct{} { return b.changed.Next() }
