package safety_test

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

var (
	wipeSchedules = flag.Int("wipes", quickSchedules()/2, "how many schedules of wiped disks to run")
	unwatched     = flag.Bool("unwatched", false, "run those without WatchDisk, to see them fail")
)

// How a schedule of wipes may end.
const (
	endsLed       = "had a leader"
	endsHalfEmpty = "needed a recovery, as half of the voters were empty"
	endsMidChange = "needed a recovery, as a voter was wiped before a change of votes had reached the others"
)

// TestWipes crashes servers from the moment of their bootstrap, hangs their disks, cuts them off, and wipes
// them under their old IDs. It spares only the last voter that has the acknowledged writes.
func TestWipes(t *testing.T) {
	var (
		mu             sync.Mutex
		wipes, written int
		endings        = map[string]int{}
	)
	t.Cleanup(func() {
		t.Logf("%d disks were wiped, and %d writes acknowledged; the schedules that %v", wipes, written, endings)
	})
	for seed := *firstSeed; seed < *firstSeed+*wipeSchedules; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				w := &wiper{t: t, random: rand.New(rand.NewPCG(uint64(seed), 0)), disks: map[raft.ServerID]diskRecord{}}
				ending := w.run()
				mu.Lock()
				defer mu.Unlock()
				wipes, written = wipes+w.wipes, written+len(w.acknowledgedWrites())
				endings[ending]++
			})
		})
	}
}

// A position is an entry in a log. A log whose last entry is at or after a committed one has that one.
type position struct{ term, index uint64 }

func (p position) reaches(q position) bool { return p.term >= q.term && p.index >= q.index }

func (p position) compare(q position) int {
	return cmp.Or(cmp.Compare(p.term, q.term), cmp.Compare(p.index, q.index))
}

// A diskRecord is what a disk really has. The judge goes by this, and not by what a server says of itself.
type diskRecord struct {
	last position
	// A new disk is filled once it has gone past the end of a leader's log, as that was when it began to get it.
	goal    position
	reached bool
	filled  bool
}

type wiper struct {
	t      *testing.T
	random *rand.Rand
	c      *cluster.Cluster
	began  time.Time
	trace  []string

	careful  bool // it wipes no disk that would leave half of the voters empty
	perWrite time.Duration
	wipes    int

	mu           sync.Mutex
	disks        map[raft.ServerID]diskRecord
	newest       position // on any disk, ever
	acknowledged position
	written      []string
}

func (w *wiper) run() (ending string) {
	voters, compacts := []int{2, 3, 3, 3, 3, 4, 5}[w.random.IntN(7)], w.random.IntN(2) == 0
	saturated, preVote := w.random.IntN(5) == 0, w.random.IntN(5) > 0
	w.careful = voters > 2 && w.random.IntN(3) > 0
	w.perWrite = time.Duration(w.random.IntN(60)) * time.Millisecond // so that crashes fall between writes
	keep := uint64(10)
	if saturated {
		w.perWrite, keep = w.perWrite/2+50*time.Millisecond, 500
	}
	ids := []raft.ServerID{"a", "b", "c", "d", "e"}
	w.began, w.acknowledged = time.Now(), position{1, 1} // the first configuration must survive too
	w.c = cluster.Start(w.t, cluster.Options{
		Servers: cluster.Servers(ids[:voters]...), Pipes: true, Unformed: true, UnwatchedDisks: *unwatched,
		Config: func(c *autopilot.Config) {
			c.MinQuorum, c.TargetVoters, c.ServerStabilizationTime = voters, voters, time.Second
		},
		Raft: func(c *raft.Config) {
			c.CommitTimeout, c.MaxAppendEntries, c.PreVoteDisabled = 500*time.Millisecond, 8, !preVote
			if compacts {
				c.SnapshotInterval, c.SnapshotThreshold, c.TrailingLogs = 2*time.Second, 2*keep, keep
			}
		},
		AfterStore: w.stored,
	})
	defer func() {
		if w.t.Failed() {
			w.t.Logf("\n%s\n%s%+v", strings.Join(w.trace, "\n"), w.c, w.diskRecords())
		}
	}()
	if w.random.IntN(2) == 0 {
		w.c.Add(cluster.Servers("s")[0])
	}
	w.c.SlowDisk(w.perWrite)

	stopLoad := w.load(saturated)
	defer stopLoad()
	for pace := []time.Duration{900 * time.Millisecond, 2 * time.Second}[w.random.IntN(2)]; time.Since(w.began) < 45*pace; {
		time.Sleep(time.Duration(w.random.ExpFloat64() * float64(pace)))
		w.fault()
	}
	w.mend()
	time.Sleep(10 * time.Second)
	stopLoad()

	ending = endsLed
	if !w.elects(time.Minute) {
		ending = w.whyNoLeader()
		w.note("recover", w.c.Recover(w.mostRecent("").ID).ID)
	}
	w.check()
	return ending
}

// load begins five writes a second. A saturating one also has more clients than the disks can serve, each of
// which writes again as soon as it has an answer.
func (w *wiper) load(saturated bool) (stop func()) {
	var (
		stopped atomic.Bool
		next    atomic.Int64
	)
	write := func() bool { return w.write(strconv.FormatInt(next.Add(1), 10)) }
	go func() {
		for ; !stopped.Load(); time.Sleep(200 * time.Millisecond) {
			go write()
		}
	}()
	for i := 0; saturated && i < 30; i++ {
		go func() {
			for !stopped.Load() {
				if !write() {
					time.Sleep(200 * time.Millisecond)
				}
			}
		}()
	}
	return func() {
		stopped.Store(true)
		time.Sleep(time.Second)
	}
}

// write goes to any server that takes itself for the leader, be it deposed.
func (w *wiper) write(command string) bool {
	leaders := w.leaders()
	if len(leaders) == 0 {
		return false
	}
	n := leaders[int(command[len(command)-1])%len(leaders)]
	term := n.Raft.CurrentTerm()
	f := n.Raft.Apply([]byte(command), time.Second)
	if f.Error() != nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.acknowledged = position{max(w.acknowledged.term, term), max(w.acknowledged.index, f.Index())}
	w.written = append(w.written, command)
	return true
}

func (w *wiper) leaders() []*cluster.Node {
	return slices.DeleteFunc(w.c.Nodes(), func(n *cluster.Node) bool { return !n.Up() || n.Raft.State() != raft.Leader })
}

func (w *wiper) stored(id raft.ServerID, index, term uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	at, d := position{term, index}, w.disks[id]
	if at.compare(d.last) <= 0 { // a snapshot of its own is older
		return
	}
	if at.compare(w.newest) > 0 {
		w.newest = at
	}
	if d.goal.term < w.newest.term {
		d.goal, d.reached = w.newest, false
	}
	d.filled = d.filled || d.reached
	d.last, d.reached = at, term > 1 && at.reaches(d.goal)
	w.disks[id] = d
}

func (w *wiper) diskRecords() map[raft.ServerID]diskRecord {
	w.mu.Lock()
	defer w.mu.Unlock()
	return maps.Clone(w.disks)
}

func (w *wiper) acknowledgedWrites() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.written)
}

func (w *wiper) note(what string, ids ...raft.ServerID) {
	w.trace = append(w.trace, fmt.Sprintf("%10s  %s %s", time.Since(w.began).Round(time.Millisecond), what, ids))
}

func (w *wiper) fault() {
	nodes := w.c.Nodes()
	id, other := nodes[w.random.IntN(len(nodes))].ID, nodes[w.random.IntN(len(nodes))].ID
	leader := id
	if leaders := w.leaders(); len(leaders) > 0 {
		leader = leaders[0].ID
	}
	switch w.random.IntN(16) {
	case 0, 1:
		w.note("kill", id)
		w.c.Kill(id)
	case 2:
		w.note("cut off", id, other)
		w.c.Partition(id, other)
	case 3:
		w.note("crash all with", id)
		for _, n := range nodes {
			w.c.Kill(n.ID)
		}
		w.c.Restart(id)
	case 4, 5, 6:
		w.wipe(id)
	case 7:
		w.note("restart", id)
		w.c.Restart(id)
	case 8:
		w.note("hang the disk of", id)
		w.c.HangDisk(id)
	case 9:
		w.deposeAndWipe(leader, id)
	case 10:
		w.note("heal")
		w.c.Heal()
	default:
		w.note("mend, and restart all but", id)
		w.mend(id)
	}
}

// deposeAndWipe leaves a leader that does not know that it has been deposed, as its loop is blocked, with a
// wiped server and without its successor.
func (w *wiper) deposeAndWipe(leader, id raft.ServerID) {
	w.note("hang the disk of", leader)
	w.c.HangDisk(leader)
	time.Sleep(250 * time.Millisecond) // for a write to block its loop
	w.note("cut off", leader)
	w.c.Partition(leader)
	time.Sleep(4 * time.Second)
	for _, n := range w.leaders() {
		if n.ID != leader {
			w.note("kill", n.ID)
			w.c.Kill(n.ID)
		}
	}
	if id != leader {
		w.wipe(id)
	}
	w.note("heal")
	w.c.Heal()
	time.Sleep(3 * time.Second)
	w.note("mend the disk of", leader)
	w.c.SlowDisk(w.perWrite, leader)
}

// mend ends every fault, but leaves some servers down.
func (w *wiper) mend(but ...raft.ServerID) {
	w.c.Heal()
	w.c.SlowDisk(w.perWrite)
	for _, n := range w.c.Nodes() {
		if !n.Up() && !slices.Contains(but, n.ID) {
			w.c.Restart(n.ID)
		}
	}
}

func (w *wiper) wipe(id raft.ServerID) {
	w.note("kill", id)
	w.c.Kill(id)
	time.Sleep(200 * time.Millisecond) // for the writes that it helped to acknowledge
	voters := votersAt(w.mostRecent(id))
	w.mu.Lock()
	spare := slices.ContainsFunc(voters, func(v raft.ServerID) bool { return v != id && w.disks[v].last.reaches(w.acknowledged) })
	empty := slices.DeleteFunc(slices.Clone(voters), func(v raft.ServerID) bool { return v != id && w.disks[v].filled })
	spare = spare && (!w.careful || 2*len(empty) < len(voters))
	if spare {
		delete(w.disks, id)
	}
	w.mu.Unlock()
	if spare {
		w.wipes++
		w.note("wipe", id)
		w.c.Wipe(id)
	}
}

// mostRecent returns the node with the most recent log, of all but one.
func (w *wiper) mostRecent(but raft.ServerID) *cluster.Node {
	disks, nodes := w.diskRecords(), slices.DeleteFunc(w.c.Nodes(), func(n *cluster.Node) bool { return n.ID == but })
	return slices.MaxFunc(nodes, func(a, b *cluster.Node) int { return disks[a.ID].last.compare(disks[b.ID].last) })
}

// votersAt returns the voters in a node's configuration.
func votersAt(n *cluster.Node) (ids []raft.ServerID) {
	for _, m := range n.Autopilot.Members() {
		if m.Suffrage == raft.Voter {
			ids = append(ids, m.ID)
		}
	}
	return ids
}

// elects reports whether there is a leader that can commit, within a time.
func (w *wiper) elects(within time.Duration) bool {
	for end := time.Now().Add(within); time.Now().Before(end); time.Sleep(time.Second) {
		if w.write("last") {
			return true
		}
	}
	return false
}

// whyNoLeader fails the test unless the disks show one of the two causes that docs/identity.md names.
func (w *wiper) whyNoLeader() string {
	require.Positive(w.t, w.wipes, "no disk was wiped, and there is no leader")
	disks, voters := w.diskRecords(), votersAt(w.mostRecent(""))
	filled := slices.DeleteFunc(slices.Clone(voters), func(id raft.ServerID) bool { return !disks[id].filled })
	if 2*len(filled) <= len(voters) {
		return endsHalfEmpty
	}
	informed := slices.DeleteFunc(slices.Clone(filled), func(id raft.ServerID) bool { return !slices.Equal(votersAt(w.c.Node(id)), voters) })
	require.True(w.t, len(filled) < len(voters) && 2*len(informed) <= len(voters),
		"there is no leader, though of the voters %s, %s are not empty, and %s know these voters", voters, filled, informed)
	return endsMidChange
}

// check requires a leader, and the same entries on every server, with every acknowledged write.
func (w *wiper) check() {
	w.c.Wait(5*time.Minute, func(s autopilot.State) bool {
		return !slices.ContainsFunc(s.Servers, func(srv autopilot.ServerState) bool { return !srv.Healthy || srv.Lag > 0 })
	})
	time.Sleep(3 * time.Second) // for the commit index to reach them
	first := w.c.Leader().FSM.(*raft.MockFSM).Logs()
	applied := map[string]bool{}
	for _, command := range first {
		applied[string(command)] = true
	}
	require.Empty(w.t, slices.DeleteFunc(w.acknowledgedWrites(), func(command string) bool { return applied[command] }), "writes were lost")
	for _, n := range w.c.Nodes() {
		own, same := n.FSM.(*raft.MockFSM).Logs(), 0
		for same < min(len(own), len(first)) && slices.Equal(own[same], first[same]) {
			same++
		}
		require.True(w.t, same == len(own) && same == len(first), "after %d entries, the FSM of %s has %s and the leader's %s",
			same, n.ID, own[same:min(len(own), same+9)], first[same:min(len(first), same+9)])
	}
}
