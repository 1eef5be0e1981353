package stories

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

// outages has the outages that raft causes by itself, and the harm that their cures must not do.
var outages = map[string]func(*world){
	"a leader whose FSM sticks under load gives way":           stuckLeader,
	"a leader whose disk is slow hands over":                   slowLeader,
	"a slow moment of the leader's disk moves nothing":         slowMoment,
	"nothing moves where every disk is slow":                   everyDiskSlow,
	"a follower that was down is fed at once":                  comesBack((*cluster.Cluster).Kill, func(c *cluster.Cluster, _ ...raft.ServerID) { c.Restart("b") }),
	"a follower whose disk was full is fed at once":            comesBack((*cluster.Cluster).FillDisk, (*cluster.Cluster).MendDisk),
	"a follower whose disk hung is fed at once":                comesBack((*cluster.Cluster).HangDisk, (*cluster.Cluster).MendDisk),
	"a dead follower holds up no shutdown":                     shutdownBesideTheDead,
	"transfers to a dead follower do not stop writes":          transfersToTheDead,
	"a follower that loads slowly needs one snapshot":          slowLoad,
	"no log is kept for a dead or stalled follower":            noLogForTheDead,
	"no log is kept for a follower lost as it loads":           lostAsItLoads,
	"a snapshot that has waited goes to no stranger":           strangerAfterAWait,
	"a candidate that names the dead leader votes":             candidateNamesTheDead,
	"a voter on a slow link lets another lead":                 slowLink,
	"a divergent follower takes what follows a snapshot":       divergentAtSnapshot(false),
	"a monotonic store takes what follows a snapshot":          divergentAtSnapshot(true),
	"a divergent follower takes what follows its own snapshot": divergentAfterOwnSnapshot,
	"a follower that has compacted further is caught up":       compactedFurther(false),
	"a follower is sent no snapshot that it has":               compactedFurther(true),
}

// write begins so many writes a second. The function that it returns gives the time for which none has succeeded.
func (w *world) write(rate int) (stopped func() time.Duration) {
	var last, lost atomic.Int64
	pause := time.Second / time.Duration(rate)
	last.Store(time.Now().UnixNano())
	go func() {
		for ; w.t.Context().Err() == nil; time.Sleep(pause) {
			if time.Now().UnixNano()-last.Load() > int64(500*time.Millisecond) {
				lost.Add(int64(pause))
			}
			go func() {
				if w.Apply(nil) == nil {
					last.Store(time.Now().UnixNano())
				}
			}()
		}
	}()
	return func() time.Duration { return time.Duration(lost.Load()) }
}

// catchesUp returns how long a server takes to come within three entries of the leader's commit index.
func (w *world) catchesUp(id raft.ServerID) time.Duration {
	w.t.Helper()
	began := time.Now()
	w.Wait(time.Minute, func(s autopilot.State) bool {
		return w.Node(id).Raft.AppliedIndex()+3 >= w.Node(s.Leader).Raft.CommitIndex()
	})
	return time.Since(began)
}

// Raft's queue for the FSM is full, and its loop blocked, before StallThreshold has passed.
func stuckLeader(w *world) {
	w.start(cluster.Options{})
	stopped := w.write(100)
	time.Sleep(2 * time.Second)
	w.StickFSM("a")
	time.Sleep(20 * time.Second)
	w.t.Log("writes stopped for", stopped())
	assert.Less(w.t, stopped(), 15*time.Second)
	assert.NotEqual(w.t, "a", string(w.Leader().ID))
}

func slowLeader(w *world) {
	w.start(cluster.Options{})
	w.List.Edit("a", func(s *autopilot.Server) { s.LeaderPriority = 1 })
	w.write(20)
	began, changes := time.Now(), len(w.Changes())
	w.SlowDisk(800*time.Millisecond, "a")
	w.Wait(time.Minute, func(s autopilot.State) bool { return s.Leader != "a" })
	w.t.Log("it handed over after", time.Since(began))

	time.Sleep(30 * time.Second)
	assert.Len(w.t, w.Changes()[changes:], 1, "its priority does not bring the lead back")
	assert.Contains(w.t, w.Node("a").Autopilot.Steps()[len(w.Node("a").Autopilot.Steps())-1].Reason, "disk is many times slower")
}

// The last writes of an idle cluster are all that a leader knows of its disk, until a proof makes more.
func slowMoment(w *world) {
	w.start(cluster.Options{})
	term := w.State().Term
	w.SlowDisk(500*time.Millisecond, "a")
	for range 3 {
		require.True(w.t, w.put(""))
	}
	w.MendDisk()
	time.Sleep(30 * time.Second)
	assert.Equal(w.t, term, w.State().Term)
}

func everyDiskSlow(w *world) {
	w.start(cluster.Options{})
	term := w.State().Term
	w.write(5)
	w.SlowDisk(300 * time.Millisecond)
	w.SlowDisk(0, "c") // one is no majority
	time.Sleep(40 * time.Second)
	assert.Equal(w.t, term, w.State().Term)
	assert.Empty(w.t, w.State().Holds)
}

func comesBack(fail, mend func(*cluster.Cluster, ...raft.ServerID)) func(*world) {
	return func(w *world) {
		w.start(cluster.Options{})
		w.write(4)
		for _, away := range []time.Duration{40 * time.Second, 43 * time.Second} {
			fail(w.Cluster, "b")
			time.Sleep(away)
			mend(w.Cluster, "b")
			took := w.catchesUp("b")
			w.t.Log("it caught up after", took)
			assert.Less(w.t, took, 1500*time.Millisecond)
		}
	}
}

func shutdownBesideTheDead(w *world) {
	w.start(cluster.Options{})
	w.Kill("b")
	time.Sleep(10 * time.Second)
	began := time.Now()
	require.NoError(w.t, w.Node("a").Raft.Shutdown().Error())
	assert.Zero(w.t, time.Since(began))
}

// The second transfer waits for the call to that follower to return, and raft takes no write until then.
func transfersToTheDead(w *world) {
	w.start(cluster.Options{})
	w.Kill("b")
	time.Sleep(10 * time.Second)
	require.True(w.t, w.put(""))
	for range 3 {
		require.Error(w.t, w.Node("a").Raft.LeadershipTransferToServer("b", w.Node("b").Address).Error())
		w.writesResumeWithin(3 * time.Second)
	}
}

// shortLog reaches back half a second at 20 writes a second.
func shortLog(c *raft.Config) {
	c.TrailingLogs, c.SnapshotThreshold, c.SnapshotInterval = 10, 5, 200*time.Millisecond
}

// loader is an FSM that keeps nothing, takes its time over a snapshot, and counts those.
type loader struct {
	raft.MockFSM
	loads *atomic.Int64
}

func (*loader) Apply(*raft.Log) any { return nil }

func (l *loader) Restore(io.ReadCloser) error {
	l.loads.Add(1)
	time.Sleep(1800 * time.Millisecond)
	return nil
}

func slowLoad(w *world) {
	var loads atomic.Int64
	w.start(cluster.Options{Raft: shortLog, FSM: func(raft.ServerID) raft.FSM { return &loader{loads: &loads} }})
	w.write(20)
	time.Sleep(3 * time.Second)
	w.Wipe("c")
	assert.Less(w.t, w.catchesUp("c"), 4*time.Second)
	time.Sleep(3 * time.Second)
	assert.EqualValues(w.t, 1, loads.Load())
}

// watching is the set-up of the README, which also shows each node's store.
func watching(wrap func(raft.ServerID, raft.LogStore) raft.LogStore) func(raft.ServerID, *cluster.Wiring) error {
	return func(id raft.ServerID, w *cluster.Wiring) (err error) {
		w.Monitor = monitor.Wrap(w.Transport)
		w.Transport = w.Monitor.Transport()
		w.Logs, err = w.Monitor.WatchDisk(wrap(id, w.Logs), w.Stable)
		return err
	}
}

func noLogForTheDead(w *world) {
	stores := map[raft.ServerID]raft.LogStore{}
	w.start(cluster.Options{
		Servers: cluster.Servers("a", "b", "c", "d", "e"), Raft: shortLog,
		SetUp: watching(func(id raft.ServerID, logs raft.LogStore) raft.LogStore { stores[id] = logs; return logs }),
	})
	w.write(20)
	w.Kill("d")
	if w.transport == nil {
		w.HangDisk("e")
	} else {
		w.FillDisk("e") // the transport over gRPC leaks a goroutine when raft closes a pipeline that is full
	}
	time.Sleep(10 * time.Second)
	for range 20 {
		time.Sleep(time.Second)
		first, err := stores["a"].FirstIndex()
		require.NoError(w.t, err)
		require.Less(w.t, w.Node("a").Raft.LastIndex()-first, uint64(30))
	}
}

func lostAsItLoads(w *world) {
	var loads atomic.Int64
	stores := map[raft.ServerID]raft.LogStore{}
	w.start(cluster.Options{
		Raft: shortLog, FSM: func(raft.ServerID) raft.FSM { return &loader{loads: &loads} },
		SetUp: func(id raft.ServerID, wiring *cluster.Wiring) error {
			wiring.Transport = endlessInstall{wiring.Transport, wiring.Transport.(raft.WithPreVote), wiring.Transport.(raft.WithClose), w.t.Context().Done()}
			return watching(func(id raft.ServerID, logs raft.LogStore) raft.LogStore { stores[id] = logs; return logs })(id, wiring)
		},
	})
	w.write(20)
	time.Sleep(3 * time.Second)
	w.Wipe("c")
	w.Wait(5*time.Second, func(autopilot.State) bool { return loads.Load() > 0 })
	time.Sleep(time.Second)
	w.Partition("c")
	time.Sleep(10 * time.Second)
	first, err := stores["a"].FirstIndex()
	require.NoError(w.t, err)
	assert.Less(w.t, w.Node("a").Raft.LastIndex()-first, uint64(30))
}

// endlessInstall never answers a snapshot. The timeout for a large one is hours.
type endlessInstall struct {
	raft.Transport
	raft.WithPreVote
	raft.WithClose
	end <-chan struct{}
}

func (e endlessInstall) InstallSnapshot(id raft.ServerID, at raft.ServerAddress, req *raft.InstallSnapshotRequest, resp *raft.InstallSnapshotResponse, data io.Reader) error {
	defer func() { <-e.end }()
	return e.Transport.InstallSnapshot(id, at, req, resp, data)
}

// c dies as it loads a snapshot, and a server with another ID comes up at its address.
func strangerAfterAWait(w *world) {
	var loads atomic.Int64
	w.start(cluster.Options{Raft: onlyByHand, FSM: func(raft.ServerID) raft.FSM { return &loader{loads: &loads} }})
	w.List.Configure(func(c *autopilot.Config) { c.Paused = true })
	w.putMany("x", 10)
	require.NoError(w.t, w.Node("a").Raft.Snapshot().Error())
	c := w.Wipe("c")
	w.Wait(5*time.Second, func(autopilot.State) bool { return loads.Load() > 0 })
	w.Kill("c")
	time.Sleep(10 * time.Second)
	w.Add(autopilot.Server{ID: "x", Address: c.Address})
	time.Sleep(10 * time.Second)
	assert.EqualValues(w.t, 1, loads.Load())
}

// A late heartbeat waits for b's disk. Meanwhile b becomes a candidate, and only then names the leader. Its log is
// too old to win with.
func candidateNamesTheDead(w *world) {
	transports := map[raft.ServerID]raft.Transport{}
	w.start(cluster.Options{SetUp: func(id raft.ServerID, wiring *cluster.Wiring) error {
		transports[id] = wiring.Transport
		return watching(func(_ raft.ServerID, logs raft.LogStore) raft.LogStore { return logs })(id, wiring)
	}})
	a, b := w.Node("a"), w.Node("b")
	becomes := func(state raft.RaftState) {
		w.Wait(10*time.Second, func(autopilot.State) bool { return b.Raft.State() == state })
	}
	w.Cut("a", "b")
	require.True(w.t, w.put("X"))
	becomes(raft.Candidate)
	w.HangDisk("b")
	go func() {
		from := raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte(a.ID), Addr: []byte(a.Address)}
		heartbeat := &raft.AppendEntriesRequest{RPCHeader: from, Term: a.Raft.CurrentTerm(), Leader: from.Addr} //nolint:staticcheck // a transport may know a heartbeat by it
		_ = transports["c"].AppendEntries(b.ID, b.Address, heartbeat, new(raft.AppendEntriesResponse))          // it may time out
	}()
	becomes(raft.Follower)
	becomes(raft.Candidate)
	w.MendDisk()
	time.Sleep(time.Second)
	require.Equal(w.t, a.Address, b.Raft.Leader())
	require.Equal(w.t, raft.Candidate, b.Raft.State())

	w.Kill("a")
	w.writesResumeWithin(10 * time.Second)
}

// a's round trips take longer than a lease, and less than an election. Those who last heard from a vote only for it.
func slowLink(w *world) {
	w.start(cluster.Options{Servers: cluster.Servers("a", "b", "c", "d", "e"), Config: func(c *autopilot.Config) { c.Paused = true }})
	w.Kill("b")
	const rounds = 8
	lost, reelected := time.Duration(0), 0
	for range rounds {
		began, term := time.Now(), w.State().Term
		w.Slow("a", 300*time.Millisecond)
		for ; w.Leader().ID == "a"; time.Sleep(100 * time.Millisecond) {
			if a := w.Node("a").Raft; a.State() == raft.Leader && a.CurrentTerm() > term {
				term, reelected = a.CurrentTerm(), reelected+1
			}
		}
		lost += time.Since(began)
		w.Heal()
		w.Wait(time.Minute, func(s autopilot.State) bool { return s.FailureTolerance == 1 })
		require.NoError(w.t, w.Leader().Autopilot.Transfer(w.t.Context(), "a"))
	}
	w.t.Log("another led after", lost/rounds, "on average; a was elected again", reelected, "times")
	assert.Less(w.t, reelected, rounds/2)
}

// onlyByHand has a server compact its log only when a story takes a snapshot, and then nearly all of it.
func onlyByHand(c *raft.Config) { c.SnapshotThreshold, c.TrailingLogs = 1<<40, 2 }

func (w *world) putMany(prefix string, n int) {
	for i := range n {
		require.True(w.t, w.put(fmt.Sprint(prefix, i)))
	}
}

// diverge cuts a off with thirty entries that nobody else gets, and has its successor commit ten.
func (w *world) diverge() {
	w.putMany("before", 10)
	w.Partition("a")
	for range 30 {
		w.Node("a").Raft.Apply([]byte("lost"), 0)
	}
	w.Wait(time.Minute, func(s autopilot.State) bool { return s.Leader != "a" })
	w.putMany("after", 10)
}

// needs has the leader do without the third server, so that it commits nothing, and takes no newer snapshot,
// until this one is up to date.
func (w *world) needs(id raft.ServerID) {
	w.t.Helper()
	third := slices.DeleteFunc(w.Followers(), func(other raft.ServerID) bool { return other == id })
	w.HangDisk(third...)
	w.Heal()
	w.writesResumeWithin(5 * time.Second)
	w.MendDisk()
	w.allHaveEveryWrite("a", "b", "c")
	applied := func(n *cluster.Node) string { return fmt.Sprintf("%q", n.FSM.(*raft.MockFSM).Logs()) }
	assert.Equal(w.t, applied(w.Leader()), applied(w.Node(id)))
}

type monotonicStore struct{ raft.LogStore }

func (monotonicStore) IsMonotonic() bool { return true }

// The leader's snapshot ends in the middle of a's divergent entries.
func divergentAtSnapshot(monotonic bool) func(*world) {
	return func(w *world) {
		stores := map[raft.ServerID]raft.LogStore{}
		w.start(cluster.Options{Raft: onlyByHand, SetUp: watching(func(id raft.ServerID, logs raft.LogStore) raft.LogStore {
			stores[id] = logs
			if monotonic {
				return monotonicStore{logs}
			}
			return logs
		})})
		w.diverge()
		time.Sleep(time.Second)
		require.NoError(w.t, errors.Join(w.Node("b").Raft.Snapshot().Error(), w.Node("c").Raft.Snapshot().Error()))
		// This leader's append to a still has the compacted entries, and would mend its log.
		require.NoError(w.t, w.Leader().Autopilot.Transfer(w.t.Context(), ""))
		time.Sleep(3 * time.Second)
		w.needs("a")
		for i := range uint64(100) {
			var entry raft.Log
			_ = stores["a"].GetLog(i, &entry) // most are not there
			assert.NotEqual(w.t, "lost", string(entry.Data), "a could send entry %d as leader", i)
		}
	}
}

// a's own snapshot is at the last entry that it shares with the others.
func divergentAfterOwnSnapshot(w *world) {
	w.start(cluster.Options{Raft: onlyByHand})
	w.diverge()
	require.NoError(w.t, w.Node("a").Raft.Snapshot().Error())
	w.needs("a")
}

// b stores thirty entries and compacts them, and its reply is lost.
func compactedFurther(leaderToo bool) func(*world) {
	return func(w *world) {
		w.start(cluster.Options{Raft: onlyByHand})
		w.Kill("b")
		w.putMany("x", 30)
		time.Sleep(2 * time.Second)
		w.HangDisk("b")
		w.Restart("b")
		time.Sleep(2 * time.Second)
		w.Partition("b")
		time.Sleep(10 * time.Second)
		w.MendDisk()
		time.Sleep(time.Second)
		require.Equal(w.t, w.Node("a").Raft.LastIndex(), w.Node("b").Raft.LastIndex())
		require.NoError(w.t, w.Node("b").Raft.Snapshot().Error())
		if leaderToo {
			require.NoError(w.t, w.Node("a").Raft.Snapshot().Error())
			w.Restart("b")
			w.FillDisk("b") // so that it cannot take the snapshot, which it does not need
			w.Heal()
			w.Wait(5*time.Second, func(s autopilot.State) bool { return s.Healthy })
			w.MendDisk()
		}
		w.needs("b")
	}
}
