package autopilot

import (
	"time"

	"github.com/hashicorp/raft"
)

// A proof is an entry that the leader has written to see who stores it. The zero value is none.
type proof struct {
	index  uint64
	stored map[raft.ServerID]time.Time // when each member was first seen to have it

	committed time.Time // when a majority of the voters was
	// expires is a proofWindow after the first follower stored it, so that one who stores it much later
	// cannot complete a proof that rests on old news of the others.
	expires time.Time
}

func newProof(index uint64) proof { return proof{index: index, stored: map[raft.ServerID]time.Time{}} }

// proofWindow is how far apart servers may store a proof. A Monitor may report only once in a
// LastContactThreshold.
func (c Config) proofWindow() time.Duration { return max(c.stallThreshold(), 2*c.LastContactThreshold) }

func (p *proof) expired(now time.Time) bool { return !p.expires.IsZero() && !now.Before(p.expires) }

// pending reports whether the entry has yet to commit. No other is written meanwhile.
func (p *proof) pending() bool { return p.index > 0 && p.committed.IsZero() }

func (p *proof) storedBy(srv *ServerState) bool { return !p.stored[srv.ID].IsZero() }
