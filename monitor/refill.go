package monitor

import (
	"bytes"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/metadata"
)

// An empty server has forgotten its term, so it obeys a leader that has been deposed. That leader could
// refill it, and commit with it. So a leader first makes sure that it still leads: since it saw the server
// empty, enough sound voters must have answered in its term that no other could have been elected.
//
// The leader then sends a permit with its entries, which names the server's disk. The server checks it, as it
// may have been wiped again meanwhile. A leader that sends no permit knows nothing of this, and is obeyed.

// A refill is what a leader has learnt of one server for that.
type refill struct {
	noteIsFresh atomic.Bool   // no call has failed since the last note, so the process is the same
	confirmed   atomic.Uint64 // by the Monitor's clock, when the last heartbeat began that it answered while sound

	mu           sync.Mutex
	diskID       string // while it is empty
	soundStartID string // of the last process that was not, whose earlier replies may still come
	since        uint64 // by the Monitor's clock
	goal         uint64
	cleared      bool
}

// trackDisk takes in what a note says of a server's disk.
func (m *Monitor) trackDisk(p *peer, n *note) {
	r := &p.refill
	r.mu.Lock()
	defer r.mu.Unlock()
	switch d := m.watchedDisk(); {
	case n.DiskID == "":
		r.diskID, r.soundStartID = "", n.StartID
	case n.DiskID == r.diskID, n.StartID == r.soundStartID:
	case d == nil:
		r.diskID = n.DiskID
	default:
		// The commit index would be too low a goal. Raft still counts what the server acknowledged before the
		// wipe, and may yet commit that.
		r.diskID, r.since, r.goal = n.DiskID, m.clock.Add(1), d.voters.lastIndex()
		r.cleared = slices.Contains(m.meta.Record().Founders, n.DiskID) // a founder has forgotten nothing
		if local := m.local.Load(); local != nil {
			(*local).TriggerHeartbeats()
		}
	}
}

func (r *refill) isEmpty() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.diskID != ""
}

// trackHeartbeatReply takes in the reply to a heartbeat, which began at a time by the Monitor's clock.
func (m *Monitor) trackHeartbeatReply(p *peer, began uint64, resp *raft.AppendEntriesResponse, n *note) {
	m.trackDisk(p, n)
	p.refill.noteIsFresh.Store(true)
	replier := p
	if len(resp.ID) > 0 && string(resp.ID) != string(p.id) { // voters may have exchanged addresses
		replier = m.knownPeer(raft.ServerID(resp.ID))
	}
	if replier != nil && resp.Success && !n.Empty && !p.retired.Load() {
		replier.refill.confirmed.Store(began)
		m.confirmed.Raise()
	}
}

// trackAppendReply takes in the outcome of an append. The reply has a note if the append has ended a refill.
func (m *Monitor) trackAppendReply(p *peer, resp *raft.AppendEntriesResponse, err error) {
	p.refill.trackFailure(resp, err)
	if err != nil || !bytes.Contains(resp.Addr, []byte(noteTag)) {
		return
	}
	if n, err := m.readNote(p.address, &resp.RPCHeader, nil); err == nil {
		m.trackDisk(p, n)
	}
}

// trackFailure has the next append begin with a probe, if the server may have restarted or been wiped.
func (r *refill) trackFailure(resp *raft.AppendEntriesResponse, err error) {
	if err != nil || !resp.Success && resp.LastLog <= 1 {
		r.noteIsFresh.Store(false)
	}
}

// issuePermit decides whether a server may be sent entries, and returns the permit to send with them. Unless it is
// known to be empty, it needs one only for what an empty server would accept: the start of the log, or a snapshot.
func (m *Monitor) issuePermit(p *peer, fromStart bool) (_ *permit, cleared bool) {
	if m.watchedDisk() == nil {
		return nil, true
	}
	r := &p.refill
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.diskID == "" {
		if fromStart && r.soundStartID != "" { // it sends notes, and so can read a permit
			return &permit{}, true
		}
		return nil, true
	}
	if !r.cleared && !p.retired.Load() {
		// Where the voters are not known, waiting would keep the server empty for good.
		e := m.electorate()
		r.cleared = len(e.voters) == 0 || e.blocksElections(func(id raft.ServerID) bool {
			other := m.knownPeer(id)
			return m.isSelf([]byte(id)) || other != nil && other.refill.confirmed.Load() > r.since
		})
	}
	return &permit{r.goal, []string{r.diskID}}, r.cleared
}

var errUnconfirmed = errors.New("it has an empty disk, and too few voters have confirmed since that this server still leads")

// maxPermitWait is a little more than raft's default time between heartbeats, by which the voters confirm.
const maxPermitWait = 250 * time.Millisecond

// awaitPermit is issuePermit with a short wait, so that raft logs no failure when a server joins a sound cluster.
func (m *Monitor) awaitPermit(p *peer, fromStart bool) (*permit, error) {
	if permit, cleared := m.issuePermit(p, fromStart); cleared {
		return permit, nil
	}
	timeout := time.NewTimer(maxPermitWait)
	defer timeout.Stop()
	for {
		confirmed := m.confirmed.Next()
		if permit, cleared := m.issuePermit(p, fromStart); cleared {
			return permit, nil
		}
		select {
		case <-confirmed:
		case <-timeout.C:
			return nil, errUnconfirmed
		}
	}
}

// The rest is the empty server's side.

var errNoPermit = errors.New("autopilot: it has an empty disk, which this leader has yet to take note of")

// admitEntries checks the permit of an append or a snapshot, and stores what follows from it before raft can
// store any of that. The goal of a leader without a permit is the first commit index that it sends.
func (m *Monitor) admitEntries(c call, goal metadata.Goal) error {
	if c.permit != nil {
		if !slices.Contains(c.permit.diskIDs, m.meta.Record().DiskID) {
			return errNoPermit
		}
		goal.Index = c.permit.index
	}
	return m.meta.Update(func(r *metadata.Record) {
		r.Partial, r.Formed = r.Empty, true
		// An append without a permit may have come first, from a leader that had yet to learn of the wipe.
		raised := c.permit != nil && goal.Term == r.Goal.Term && goal.Index > r.Goal.Index
		if r.Empty && goal.Index > 0 && (goal.Term > r.Goal.Term || raised) {
			r.Goal = goal
		}
	})
}

// reachesGoal reports whether a server that has accepted an append has reached its goal.
func reachesGoal(req *raft.AppendEntriesRequest, goal metadata.Goal) bool {
	lastTerm := req.PrevLogTerm
	if n := len(req.Entries); n > 0 {
		lastTerm = req.Entries[n-1].Term
	}
	// A new leader's commit index may be behind, but its own entries follow all that was ever committed.
	return lastTerm == req.Term && req.Term == goal.Term && lastIndexIn(req) >= goal.Index
}
