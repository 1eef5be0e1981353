// Package metadata is what a server's monitor knows about that server. The Record is kept in raft's StableStore:
// which cluster the server belongs to, whether it may have forgotten what it once acknowledged, and where it has
// run. What the server has lately seen of strangers and of other voters is only in memory.
package metadata

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"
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
	// Formerly is the name that the cluster is being renamed from.
	Formerly string `json:"formerly,omitempty"`
}

// Final reports whether there is an identity, and it yields to no other.
func (id Identity) Final() bool { return id.Name != "" && !id.Provisional }

// Refuses reports whether a server with this identity takes one with the other for a stranger.
func (id Identity) Refuses(other Identity) bool {
	return id.Final() && other.Name != "" && !id.hasName(other.Name) && !id.hasName(other.Formerly)
}

func (id Identity) hasName(name string) bool {
	return name != "" && (name == id.Name || name == id.Formerly)
}

// RandomName makes up the name of a cluster, a disk or a process.
func RandomName() string { return rand.Text()[:16] }

// recoveredEnd is what a recovery adds to a name.
var recoveredEnd = regexp.MustCompile(`\+[A-Z2-7]{6}$`)

// Recovered makes up the name of a cluster after a recovery. It still shows which cluster that was.
func Recovered(name string) string { return Unrecovered(name) + "+" + RandomName()[:6] }

// Unrecovered returns the part of a name that a recovery keeps.
func Unrecovered(name string) string {
	name = recoveredEnd.ReplaceAllString(name, "")
	return strings.ToValidUTF8(name[:min(len(name), MaxName-7)], "")
}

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

// A Record is what is stored. Its slices and its map are replaced, and never changed.
type Record struct {
	Identity
	// Learned means that the application did not set the name: it came from gossip or from a leader.
	Learned bool `json:"learned,omitempty"`

	// Empty means that the server started with no state, and no leader has brought it up to date since.
	Empty bool `json:"empty,omitempty"`
	// DiskID is random, and new each time that the server starts with no state.
	DiskID string `json:"disk,omitempty"`
	// Partial means that, while Empty, it has been sent a part of a leader's log.
	Partial bool `json:"partial,omitempty"`
	// Goal is how far its log must reach to end that.
	Goal Goal `json:"goal,omitzero"`

	// Formed means that its cluster may have committed an entry.
	Formed bool `json:"formed,omitempty"`
	// Founders has the DiskIDs of the other first voters, if this server found them all empty.
	Founders []string `json:"founders,omitempty"`
	// LedTerms has two terms in which this server led: the last, and one before in case it wrote nothing in that.
	LedTerms [2]uint64 `json:"led,omitzero"`
	// Voters outlasts the log's compaction.
	Voters Voters `json:"voters,omitzero"`

	// Address is where it last ran, and Moved means that it has run elsewhere before. Met then has where it
	// has met the other servers since.
	Address raft.ServerAddress                   `json:"address,omitempty"`
	Moved   bool                                 `json:"moved,omitempty"`
	Met     map[raft.ServerID]raft.ServerAddress `json:"met,omitempty"`
}

// MarkSound ends the server's being Empty.
func (r *Record) MarkSound() {
	r.Empty, r.DiskID, r.Partial, r.Goal, r.Formed = false, "", false, Goal{}, true
}

// A Goal is an index in the log of one term's leader. A log that has that entry, and one of that term, has
// all that was committed before. The zero value is none.
type Goal struct {
	Term  uint64 `json:"term"`
	Index uint64 `json:"index"`
}

// Voters has the last set of voters in the log up to the index Through. The set before that comes first,
// unless the change is known to be committed.
type Voters struct {
	Sets    []VoterSet `json:"sets"`
	Through uint64     `json:"through"`
}

// A VoterSet is the voters from one index on, sorted.
type VoterSet struct {
	Index uint64          `json:"index"`
	IDs   []raft.ServerID `json:"ids"`
}

// A Store has the Record, and what is only in memory. It is safe for concurrent use, and only its writes
// wait for the disk. Until Open, the server has no identity and is not empty.
type Store struct {
	stores   atomic.Pointer[stores]
	record   atomic.Pointer[Record]
	awaiting atomic.Bool
	changed  signal.Signal

	mu        sync.Mutex
	strangers []Stranger
	answers   map[raft.ServerID]Answer
}

type stores struct {
	raft.StableStore
	logs raft.LogStore
	turn chan struct{} // held for a write; a mutex would stop virtual time
}

// Open reads the Record, and marks a server without state as empty before raft can give it any.
func (s *Store) Open(logs raft.LogStore, stable raft.StableStore) error {
	var r Record
	text, err := stable.Get([]byte(key))
	if err = ignoreNotFound(err); err == nil && len(text) > 0 {
		err = json.Unmarshal(text, &r)
	}
	if err != nil {
		return fmt.Errorf("reading %q from the stable store: %w", key, err)
	}
	term, termErr := stable.GetUint64([]byte("CurrentTerm"))
	last, lastErr := logs.LastIndex()
	if err := errors.Join(ignoreNotFound(termErr), lastErr); err != nil {
		return fmt.Errorf("reading raft's state: %w", err)
	}
	if err := r.deriveFrom(logs, term, last); err != nil {
		return fmt.Errorf("reading raft's log: %w", err)
	}
	s.record.Store(&r)
	s.stores.Store(&stores{stable, logs, make(chan struct{}, 1)})
	return s.Update(func(r *Record) {
		if r.Empty {
			r.DiskID = cmp.Or(r.DiskID, RandomName())
		}
	})
}

// deriveFrom adds what raft's own state shows, as raft may have run without a Store, or with an older one.
func (r *Record) deriveFrom(logs raft.LogStore, term, last uint64) error {
	// Bootstrapping writes one entry in term 1, which never has a leader. A wiped server may do it again.
	r.Empty = r.Empty || !r.Formed && term <= 1 && last <= 1
	if last == 0 {
		r.Formed = r.Formed || r.Partial || !r.Empty // it has only a snapshot
		return nil
	}
	var entry raft.Log
	if err := logs.GetLog(last, &entry); err != nil {
		return err
	}
	reached := r.Goal.Term > 0 && entry.Term >= r.Goal.Term && last >= r.Goal.Index
	if r.Empty && (reached || !r.Partial && last > 1) {
		r.MarkSound()
	}
	// A cluster that crashed during its bootstrap has only its first configuration, and each leader's no-op.
	for i := last; i > 1 && !r.Formed; i-- {
		r.Formed = logs.GetLog(i, &entry) != nil || entry.Type != raft.LogNoop
	}
	return nil
}

// ignoreNotFound goes by the text, as raft does: stores have no common error for a key that is not there.
func ignoreNotFound(err error) error {
	if err != nil && err.Error() == "not found" {
		return nil
	}
	return err
}

// Opened reports whether Open has been called.
func (s *Store) Opened() bool { return s.stores.Load() != nil }

// HasNoState reports whether the server has no state: it has not bootstrapped, and no leader has sent it any.
func (s *Store) HasNoState() bool {
	r, disk := s.Record(), s.stores.Load()
	if disk == nil || !r.Empty || r.Partial {
		return false
	}
	last, err := disk.logs.LastIndex()
	return err == nil && last == 0
}

// Record returns what was last stored, which must not be changed. Every call of raft's reads it, so it is no copy.
func (s *Store) Record() *Record { return cmp.Or(s.record.Load(), &noRecord) }

var noRecord Record

// Update edits the Record. It writes only a change, which counts once it is durable.
func (s *Store) Update(edit func(*Record)) error {
	disk := s.stores.Load()
	if disk == nil {
		return errors.New("there is no store for the cluster's identity yet; call WatchDisk first")
	}
	disk.turn <- struct{}{}
	defer func() { <-disk.turn }()
	r := *s.Record()
	edit(&r)
	if reflect.DeepEqual(&r, s.Record()) {
		return nil
	}
	text, _ := json.Marshal(r) // strings, numbers and booleans
	if err := disk.Set([]byte(key), text); err != nil {
		return fmt.Errorf("writing %q to the stable store: %w", key, err)
	}
	s.record.Store(&r)
	s.changed.Raise()
	return nil
}

// SetAwaitingIdentity has the server take no call of raft's, while it has yet to learn which cluster
// it was told to join.
func (s *Store) SetAwaitingIdentity(awaiting bool) {
	s.awaiting.Store(awaiting)
	s.changed.Raise()
}

// AwaitingIdentity returns what SetAwaitingIdentity was last given.
func (s *Store) AwaitingIdentity() bool { return s.awaiting.Load() }

// Changed returns a channel that is closed at the next change of anything in the Store, but for a
// stranger's being forgotten.
func (s *Store) Changed() <-chan struct{} { return s.changed.Next() }
