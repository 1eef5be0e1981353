// Package stories has the tests of the monitor that must pass on every transport. Package scenario runs them on
// raft's own, and the module in peers on one over gRPC. They run in virtual time.
package stories

import (
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// Run runs every story on a transport, or on raft's NetworkTransport if that is nil.
func Run(t *testing.T, transport func(raft.StreamLayer) raft.Transport) {
	all := map[string]func(*world){
		"a server that joins under load can elect":          joinerUnderLoad,
		"a deposed leader refills nobody":                   deposedLeader,
		"a wiped majority elects no stale survivor":         staleSurvivor,
		"a wiped leader just catches up":                    wipedLeader,
		"AddVoter grows a cluster of one":                   addedByHand(0, "a"),
		"AddVoter grows a cluster of one by a late server":  addedByHand(2*time.Second, "a"),
		"AddVoter works beside a dead voter":                addedByHand(0, "a", "b", "c"),
		"AddVoter of a late server works beside a dead one": addedByHand(2*time.Second, "a", "b", "c"),
		"a quick restart starts stabilization again":        quickRestart,
		"followers stop and fail under writes":              followersFail,
		"a leader whose disk hangs gives way":               hungLeader,
	}
	maps.Copy(all, outages)
	for name, story := range all {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { story(&world{t: t, transport: transport}) })
		})
	}
}

// A world is one story's cluster.
type world struct {
	*cluster.Cluster
	t         *testing.T
	transport func(raft.StreamLayer) raft.Transport

	mu           sync.Mutex
	acknowledged []string
}

// start returns when a leads, and every server is stable.
func (w *world) start(o cluster.Options, standbys ...raft.ServerID) {
	o.Pipes, o.Transport = true, w.transport
	w.Cluster = cluster.Start(w.t, o)
	w.t.Cleanup(func() {
		if w.t.Failed() {
			w.t.Log("\n", w.Cluster)
		}
		time.Sleep(2 * time.Second) // for the clients to see the end
	})
	for _, s := range cluster.Servers(standbys...) {
		w.Add(s)
	}
	w.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy && len(s.With(autopilot.NonMember)) == 0 })
	require.NoError(w.t, w.Leader().Autopilot.Transfer(w.t.Context(), "a"))
	w.Wait(time.Minute, func(s autopilot.State) bool {
		return !slices.ContainsFunc(s.Servers, func(srv autopilot.ServerState) bool { return !srv.Stable })
	})
}

// put reports whether a write was acknowledged within two seconds.
func (w *world) put(command string) bool {
	done := make(chan bool, 1)
	go func() {
		err := w.Apply([]byte(command))
		if err == nil && command != "" {
			w.mu.Lock()
			w.acknowledged = append(w.acknowledged, command)
			w.mu.Unlock()
		}
		done <- err == nil
	}()
	select {
	case acknowledged := <-done:
		return acknowledged
	case <-time.After(2 * time.Second):
		return false
	}
}

// load has clients that each write again a pause after they have an answer, until the test ends or stop is called.
func (w *world) load(clients int, pause time.Duration) (stop func()) {
	var stopped atomic.Bool
	stop = func() { stopped.Store(true) }
	w.t.Cleanup(stop)
	for range clients {
		go func() {
			// No select: timers that are due at once in many goroutines crash the race detector in virtual time.
			for ; !stopped.Load(); time.Sleep(pause) {
				if w.Apply(nil) != nil {
					time.Sleep(100 * time.Millisecond)
				}
			}
		}()
	}
	return stop
}

func (w *world) writesResumeWithin(limit time.Duration) {
	w.t.Helper()
	for end := time.Now().Add(limit); !w.put(""); time.Sleep(100 * time.Millisecond) {
		require.True(w.t, time.Now().Before(end), "no write within %s", limit)
	}
}

// allHaveEveryWrite waits until these servers are healthy voters, and looks into their FSMs.
func (w *world) allHaveEveryWrite(voters ...raft.ServerID) {
	w.t.Helper()
	w.WaitForVoters(time.Minute, voters...)
	require.True(w.t, w.put("last"))
	time.Sleep(time.Second)
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, id := range voters {
		var applied []string
		for _, command := range w.Node(id).FSM.(*raft.MockFSM).Logs() {
			applied = append(applied, string(command))
		}
		assert.Subset(w.t, applied, w.acknowledged, id)
	}
}

// slowRestore is an FSM that keeps nothing, and takes its time over a snapshot.
type slowRestore struct{ raft.MockFSM }

func (*slowRestore) Apply(*raft.Log) any { return nil }

func (*slowRestore) Restore(io.ReadCloser) error {
	time.Sleep(time.Second)
	return nil
}

// Under a saturating load raft's pipeline keeps a follower a steady few hundred entries behind, so no append
// reaches the leader's commit index of the moment.
func joinerUnderLoad(w *world) {
	w.start(cluster.Options{
		Servers: cluster.Servers("a", "b"),
		Config:  func(c *autopilot.Config) { c.MaxTrailingLogs = 10_000 }, // so that no luck is needed for its promotion
		FSM:     func(raft.ServerID) raft.FSM { return new(slowRestore) },
		Raft:    func(c *raft.Config) { c.SnapshotThreshold, c.TrailingLogs = 1<<40, 1 },
	})
	a := w.Node("a").Raft
	require.True(w.t, w.put(""))
	require.NoError(w.t, a.Snapshot().Error())
	w.SlowDisk(40 * time.Millisecond)
	stop := w.load(600, 0)
	c := w.Add(cluster.Servers("c")[0])
	w.SlowDisk(10*time.Millisecond, "c")

	w.Wait(time.Minute, func(s autopilot.State) bool { return len(s.With(autopilot.Voter)) == 3 })
	assert.False(w.t, c.Autopilot.Standing().Empty)
	time.Sleep(3 * time.Second)
	stop()
	w.Kill("a")
	w.writesResumeWithin(15 * time.Second)
}

// The leader's host loses the network, and with it its network disk. Its loop is blocked, so it does not step down.
func deposedLeader(w *world) {
	w.start(cluster.Options{})
	w.HangDisk("a")
	w.put("pending")
	w.Partition("a")
	time.Sleep(10 * time.Second)
	require.True(w.t, w.put("X"))
	second := w.Leader().ID
	wiped := map[raft.ServerID]raft.ServerID{"b": "c", "c": "b"}[second]
	w.Kill(second, wiped)
	w.Wipe(wiped)
	w.Heal()
	time.Sleep(12 * time.Second)
	assert.Zero(w.t, w.Node(wiped).Raft.LastIndex())
	w.Wait(5*time.Second, func(s autopilot.State) bool { srv, _ := s.Server(wiped); return srv.Empty })

	w.MendDisk()
	time.Sleep(5 * time.Second)
	assert.NotEqual(w.t, raft.Leader, w.Node("a").Raft.State(), "an empty server keeps its lease alive")
	assert.False(w.t, w.put("Y"))
	w.Restart(second)
	w.allHaveEveryWrite("a", "b", "c")
}

// c misses the change that gives its vote to d. Then a and b are wiped while d is down.
func staleSurvivor(w *world) {
	w.start(cluster.Options{Config: func(c *autopilot.Config) { c.TargetVoters = 3 }}, "d")
	w.Kill("c")
	w.WaitForVoters(time.Minute, "a", "b", "d")
	require.True(w.t, w.put("X"))
	time.Sleep(time.Second)
	w.Kill("a", "b", "d")
	w.Wipe("a")
	w.Wipe("b")
	for _, id := range []raft.ServerID{"c", "d"} {
		n := w.Restart(id)
		time.Sleep(time.Minute)
		require.False(w.t, w.put("Y"))
		assert.Contains(w.t, n.Autopilot.Standing().Reason, "run autopilot recover")
	}

	w.List.Drop("c")
	w.Recover("d")
	w.allHaveEveryWrite("a", "b", "d")
}

func wipedLeader(w *world) {
	w.start(cluster.Options{})
	require.True(w.t, w.put("X"))
	w.load(1, 100*time.Millisecond)
	w.Wipe("a")
	w.writesResumeWithin(10 * time.Second)
	w.allHaveEveryWrite("a", "b", "c")
}

// A program may go on calling AddVoter itself, on a server that is empty and perhaps not yet up. Of three
// voters, one is dead.
func addedByHand(late time.Duration, voters ...raft.ServerID) func(*world) {
	return func(w *world) {
		w.start(cluster.Options{Servers: cluster.Servers(voters...)})
		w.List.Configure(func(c *autopilot.Config) { c.Paused = true })
		require.True(w.t, w.put("X"))
		w.Kill(voters[min(2, len(voters)):]...)
		n := w.Add(cluster.Servers("n")[0])
		if late > 0 {
			w.Kill("n")
		}
		w.Node("a").Raft.AddVoter("n", n.Address, 0, 0)
		if late > 0 {
			time.Sleep(late)
			w.Restart("n")
		}
		w.writesResumeWithin(15 * time.Second)
	}
}

// The runbook's rolling restart goes on to the next server as soon as the last is stable.
func quickRestart(w *world) {
	w.start(cluster.Options{})
	w.Restart("c")
	restarted := time.Now()
	time.Sleep(2 * time.Second)
	safe, reason := w.State().SafeToStop("b")
	assert.False(w.t, safe)
	assert.Contains(w.t, reason, `"c" is healthy but not yet stable`)

	w.Wait(time.Minute, func(s autopilot.State) bool { safe, _ := s.SafeToStop("b"); return safe })
	assert.GreaterOrEqual(w.t, time.Since(restarted), autopilot.DefaultConfig().ServerStabilizationTime)
}

// Each of these fails a reply in the leader's pipeline.
func followersFail(w *world) {
	w.start(cluster.Options{})
	term := w.State().Term
	w.load(20, 20*time.Millisecond)
	for _, fail := range []func(){func() { w.Kill("c") }, func() { w.FillDisk("c") }, func() { w.Wipe("c") }} {
		fail()
		time.Sleep(time.Second)
		require.True(w.t, w.put("X"))
		w.MendDisk()
		w.Restart("c")
		w.WaitForVoters(time.Minute, "a", "b", "c")
	}
	s := w.State()
	assert.Equal(w.t, term, s.Term)
	assert.Empty(w.t, s.Risks)
}

func hungLeader(w *world) {
	w.start(cluster.Options{})
	w.load(1, 100*time.Millisecond)
	w.HangDisk("a")
	w.writesResumeWithin(15 * time.Second)
	require.True(w.t, w.put("X"))
	w.MendDisk()
	w.allHaveEveryWrite("a", "b", "c")
}
