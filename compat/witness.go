package autopilot

import (
	"context"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
)

// commitProves reports whether the commit of an entry shows that a majority of the voters stores it
// also after one of them has gone, or one more has come. An even number has as large a majority as one
// more, and a larger than one less. Of an odd number, the one that goes must have had no part in it.
func commitProves(voters int, goerIsUnreachable bool) bool { return voters%2 == 0 || goerIsUnreachable }

// A witnessAdapter is a delegateAdapter that the core also asks for evidence.
type witnessAdapter struct{ delegateAdapter }

// ProveByCommit proves a step of the core's by raft's commit, where that is enough. Statistics from a cache
// would show the core's proof only when the servers next report.
//
// No majority then needs the server that gains. It is taken at its last report, if there can be no newer.
func (w witnessAdapter) ProveByCommit(ctx context.Context, loses, gains raft.ServerID) bool {
	a := w.a
	if !signal.Sleep(ctx, 50*time.Millisecond) { // by then other statistics have shown it
		return false
	}
	members, err := a.members()
	voters := votersOf(members)
	enough := func() bool { return commitProves(len(voters), a.unreachable(loses) && !a.recentSample().hears(loses)) }
	leader, isLocal := raftops.CurrentLeader(a.raft)
	if err != nil || !isLocal || !enough() {
		return false
	}

	written, entry := time.Now(), a.raft.LastIndex()+1
	go func() { _ = raftops.Await(ctx, func() raft.Future { return a.raft.Barrier(0) }) }() // the index tells, and waits for no FSM
	for a.gauges.CommitIndex() < entry {
		if !signal.Sleep(ctx, lookInterval) {
			return false
		}
	}
	if gains != "" {
		q := a.newInquiry()
		q.ask(ctx)
		select {
		case r := <-q.answers:
			if !a.fromCache(r.sample, written, voters, leader.ID) || !r.hears(gains) || !r.replies[gains].caughtUp {
				return false
			}
		case <-ctx.Done():
		}
	}
	return signal.Sleep(ctx, settling) && enough() && !a.unreachable(gains)
}
