// Package raftops deals with the quirks of hashicorp/raft v1.7.3: futures that may never
// be answered, a configuration that does not tell its index, a transfer that does not tell who won,
// and leadership that has to be looked for. Its tests pin each of them on real raft.
//
// It decides nothing, and waits for as long as its caller's context allows.
package raftops

import (
	"context"
	"strconv"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// enqueueTimeout bounds only the wait for raft to take a request, which is all that raft's own
// timeouts do. It is short, so that a change is not made long after it was planned.
const enqueueTimeout = time.Second

// Await submits a request to raft and returns its error, or the cause of ctx once that ends. A
// future stays unanswered while the FSM is stuck, and may do so for good after Shutdown, so it is
// then left behind. Nothing is submitted if ctx has ended already.
func Await(ctx context.Context, submit func() raft.Future) error {
	return signal.Abandonable(ctx, func(f func()) { go f() }, func() error { return submit().Error() })
}

// TriggerHeartbeats has a leader send its next heartbeats now, which is how raft verifies that it
// leads. It does not wait.
func TriggerHeartbeats(verifyLeader func() raft.Future) { go verifyLeader() }

// LacksBarriers reports whether r says that a barrier of its would not be written, or not be seen.
func LacksBarriers(r Configurer) bool {
	limited, ok := r.(interface{ LacksBarriers() bool })
	return ok && limited.LacksBarriers()
}

// Barrier writes an entry that changes nothing. It may wait until ctx ends, as raft answers only once the
// FSM has the entry. Raft tells the index no sooner, so take LastIndex()+1 first: any entry from there on is as good.
func Barrier(ctx context.Context, barrier func(timeout time.Duration) raft.Future) error {
	return Await(ctx, func() raft.Future { return barrier(0) })
}

// AwaitFSM waits until the leader's FSM has applied what earlier leaders committed, which writes
// one entry. It reports false if ctx ends first.
func AwaitFSM(ctx context.Context, barrier func(timeout time.Duration) raft.Future) bool {
	for Await(ctx, func() raft.Future { return barrier(enqueueTimeout) }) != nil {
		if !signal.Sleep(ctx, 100*time.Millisecond) {
			return false
		}
	}
	return true
}

// Stat returns one of the numbers in raft's Stats.
func Stat(stats map[string]string, name string) uint64 {
	n, _ := strconv.ParseUint(stats[name], 10, 64) // raft has written it
	return n
}

// LastEntry returns the index and the term of a server's last entry, or of its snapshot if that is later.
// The term is 0 if r does not show its Stats.
func LastEntry(r interface{ LastIndex() uint64 }) (index, term uint64) {
	shown, ok := r.(interface{ Stats() map[string]string })
	if !ok {
		return r.LastIndex(), 0
	}
	stats := shown.Stats()
	if Stat(stats, "last_snapshot_index") > Stat(stats, "last_log_index") {
		return Stat(stats, "last_snapshot_index"), Stat(stats, "last_snapshot_term")
	}
	return Stat(stats, "last_log_index"), Stat(stats, "last_log_term")
}
