package autopilot

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/raftops"
)

const (
	// patience is how long a call waits for statistics. Its caller may hold the lock that they need.
	patience = 400 * time.Millisecond
	// settling is how long after a commit the heartbeats that were sent with it have had to fail.
	settling = 15 * time.Millisecond
	// storeLimit is how long a call waits for servers that answer, and have yet to store an entry.
	storeLimit = core.DefaultStallThreshold
	// lookInterval is how often a call looks at what raft does not announce.
	lookInterval = 2 * time.Millisecond
)

// A trial decides whether an edit may be made.
type trial struct {
	*edit
	a           *Autopilot
	leader      raftops.Leader
	members     []raft.Server
	configIndex uint64

	began     time.Time
	entry     uint64    // the proof; 0 unless a voter is to go
	committed time.Time // when that was seen to commit
	repeated  bool      // the configuration has been committed once more since
	inquiry   *inquiry

	before *sample // the last of the regular ones, unless that is too old
	latest *round  // the last that told something
	cached bool    // the statistics come from a cache
	state  core.State
}

// errUndecided means that more evidence may come.
var errUndecided = errors.New("undecided")

// run returns nil if the edit may be made, and a Hold if not.
func (t *trial) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	t.began, t.inquiry, t.before = time.Now(), t.a.newInquiry(), t.a.recentSample()
	if err := t.judge(); !errors.Is(err, errUndecided) {
		return err
	}
	raftops.TriggerHeartbeats(t.a.raft.VerifyLeader)
	var written chan error
	if t.takesVote() {
		written = t.writeProof(ctx)
	}
	tick := time.NewTicker(lookInterval)
	defer tick.Stop()
	for {
		select {
		case err := <-written:
			written = nil
			if err != nil {
				return err
			}
		case r := <-t.inquiry.answers:
			t.inquiry.answered()
			t.take(r)
		case <-tick.C:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		// Raft's answer tells of the commit too, where Stats has no index for it.
		if t.entry > 0 && t.committed.IsZero() && (written == nil || t.a.gauges.CommitIndex() >= t.entry) {
			t.committed = time.Now()
		}
		if !raftops.Leads(t.a.raft, t.leader.Term) {
			return raft.ErrNotLeader
		}
		switch err := t.judge(); {
		case err == nil && written != nil && t.repeated: // the edit must name the configuration that this makes
			continue
		case !errors.Is(err, errUndecided):
			return err
		}
		if written == nil && t.needsRepeating() {
			written = t.repeatConfiguration(ctx)
		}
		// A round that begins before the commit could not show it. With slow disks, it still shows who answers.
		if t.entry == 0 || !t.committed.IsZero() || time.Since(t.began) >= patience/8 {
			t.inquiry.ask(ctx)
		}
	}
}

func (t *trial) takesVote() bool {
	return t.action == core.ActionRemove && t.server.Suffrage == raft.Voter
}

// writeProof writes an entry. The channel gets raft's answer, which may wait for the FSM.
func (t *trial) writeProof(ctx context.Context) chan error {
	t.entry = t.a.raft.LastIndex() + 1 // any from here on is as good
	if t.a.polled {
		return t.repeatConfiguration(ctx)
	}
	written := make(chan error, 1)
	go func() { written <- raftops.Await(ctx, func() raft.Future { return t.a.raft.Barrier(0) }) }()
	return written
}

// needsRepeating reports whether the statistics are new, and still show the commit nowhere. Those that
// count what an FSM has applied never show a barrier, but do show a configuration.
func (t *trial) needsRepeating() bool {
	return !t.repeated && !t.cached && t.latest != nil && t.afterCommit(t.latest) && t.latest.behindCommit
}

func (t *trial) repeatConfiguration(ctx context.Context) chan error {
	t.repeated = true
	written := make(chan error, 1)
	go func() {
		var err error
		t.configIndex, err = raftops.Commit(ctx, t.a.raft, raftops.Change{Command: raft.RemoveServer}, t.configIndex)
		written <- err
	}()
	return written
}

func (t *trial) afterCommit(r *round) bool {
	return !t.committed.IsZero() && !r.began.Before(t.committed)
}

// take notes a round of statistics.
func (t *trial) take(r *round) {
	voters := votersOf(t.members)
	if r.slow && (r.empty || t.before != nil && t.before.slow) && !t.majority(voters, r.hears) {
		return // it waited for the lock, or always needs longer; any other that turns slow tells of trouble
	}
	t.latest = r
	if t.a.monitor == nil && t.afterCommit(r) && t.a.fromCache(r.sample, t.began, voters, t.leader.ID) {
		t.cached = true
	}
}

func (t *trial) late() bool { return time.Since(t.began) >= patience }

// word returns the statistics to go by, or nil while newer ones may come or if there are none.
func (t *trial) word() *sample {
	switch {
	case t.latest != nil:
		return t.latest.sample
	case t.late():
		return t.before
	default:
		return nil
	}
}
