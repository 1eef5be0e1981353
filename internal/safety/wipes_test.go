package safety_test

import (
	"cmp"
	"flag"
	"fmt"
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

// TestWipes crashes servers from the moment of their bootstrap, and wipes them under their old IDs. It
// spares only the last voter that has the acknowledged writes.
func TestWipes(t *testing.T) {
	var wiped, written, outdated, wipedAgain atomic.Int64
	t.Cleanup(func() {
		t.Logf("%d disks were wiped, and %d writes acknowledged; %d schedules elected a leader among voters that had been replaced, "+
			"and %d needed a voter wiped again", wiped.Load(), written.Load(), outdated.Load(), wipedAgain.Load())
	})
	for seed := *firstSeed; seed < *firstSeed+*wipeSchedules; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				w := &wiper{t: t, random: rand.New(rand.NewPCG(uint64(seed), 0)), last: map[raft.ServerID]position{}}
				w.run()
				w.mu.Lock()
				defer w.mu.Unlock()
				wiped.Add(int64(len(w.wiped)))
				written.Add(int64(len(w.written)))
				wipedAgain.Add(int64(min(1, w.wipedAgain)))
				if w.outdated {
					outdated.Add(1)
				}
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

type wiper struct {
	t      *testing.T
	random *rand.Rand
	c      *cluster.Cluster
	began  time.Time
	trace  []string

	wipedAgain int

	mu           sync.Mutex
	last         map[raft.ServerID]position // what each disk really has
	acknowledged position
	written      []string
	wiped        []raft.ServerID
	outdated     bool // a leader was elected in a configuration in which no voter had the writes
}

func (w *wiper) run() {
	voters, compacts := []int{2, 3, 3, 3, 5}[w.random.IntN(5)], w.random.IntN(2) == 0
	ids := []raft.ServerID{"a", "b", "c", "d", "e"}
	w.began, w.acknowledged = time.Now(), position{1, 1} // the first configuration must survive too
	w.c = cluster.Start(w.t, cluster.Options{
		Servers: cluster.Servers(ids[:voters]...), Pipes: true, Unformed: true, UnwatchedDisks: *unwatched,
		Config: func(c *autopilot.Config) {
			c.MinQuorum, c.TargetVoters, c.ServerStabilizationTime = voters, voters, time.Second
		},
		Raft: func(c *raft.Config) {
			if c.CommitTimeout, c.MaxAppendEntries = 500*time.Millisecond, 8; compacts {
				c.SnapshotInterval, c.SnapshotThreshold, c.TrailingLogs = 2*time.Second, 20, 10
			}
		},
		AfterStore: w.stored,
	})
	defer func() {
		if w.t.Failed() {
			w.t.Log("\n", strings.Join(w.trace, "\n"), "\n", w.c)
		}
	}()
	if w.random.IntN(2) == 0 {
		w.c.Add(cluster.Servers("s")[0])
	}
	w.c.SlowDisk(time.Duration(w.random.IntN(60)) * time.Millisecond) // so that crashes fall between writes

	var writing atomic.Bool
	writing.Store(true)
	defer time.Sleep(time.Second)
	defer writing.Store(false)
	go func() {
		for n := 0; writing.Load(); n++ {
			go w.write(strconv.Itoa(n))
			time.Sleep(200 * time.Millisecond)
		}
	}()
	for time.Since(w.began) < 40*time.Second {
		time.Sleep(time.Duration(w.random.ExpFloat64() * float64(900*time.Millisecond)))
		w.fault()
	}
	w.c.Heal()
	w.restartAll()
	time.Sleep(10 * time.Second)
	w.mu.Lock()
	outdated := w.outdated
	w.mu.Unlock()
	if !outdated {
		w.wipeWhoDenies()
		w.check()
	}
}

// stored also finds the limit that docs/identity.md names, when a new leader stores its first entry.
func (w *wiper) stored(id raft.ServerID, index, term uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if term > max(1, w.last[id].term) && w.c.Node(id).Raft.State() == raft.Leader {
		w.outdated = w.outdated || !w.voterHasAll(w.c.Node(id), "") && w.halfWereWiped(w.c.Node(id))
	}
	if at := (position{term, index}); at.compare(w.last[id]) > 0 { // a snapshot of its own is older
		w.last[id] = at
	}
}

func (w *wiper) halfWereWiped(n *cluster.Node) bool {
	voters := slices.DeleteFunc(n.Autopilot.Members(), func(m raft.Server) bool { return m.Suffrage != raft.Voter })
	all := len(voters)
	return 2*len(slices.DeleteFunc(voters, func(m raft.Server) bool { return !slices.Contains(w.wiped, m.ID) })) >= all
}

// wipeWhoDenies does what docs/identity.md says where all are up and nobody is elected: a voter that is
// behind may not know the best candidate as a voter, and so denies it the last vote.
func (w *wiper) wipeWhoDenies() {
	if slices.ContainsFunc(w.c.Nodes(), func(n *cluster.Node) bool { return n.Raft.State() == raft.Leader }) {
		return
	}
	w.mu.Lock()
	best := w.mostRecent(slices.DeleteFunc(w.c.Nodes(), func(n *cluster.Node) bool { return !votesFor(n, n) }))
	w.mu.Unlock()
	for _, n := range w.c.Nodes() {
		if votesFor(best, n) && len(n.Autopilot.Members()) > 0 && !votesFor(n, best) {
			w.wipedAgain++
			w.wipe(n.ID)
		}
	}
}

// votesFor reports whether one node has the other as a voter in its configuration.
func votesFor(n, other *cluster.Node) bool {
	return slices.Contains(n.Autopilot.Members(), raft.Server{ID: other.ID, Address: other.Address, Suffrage: raft.Voter})
}

func (w *wiper) write(command string) {
	for _, n := range w.c.Nodes() {
		if term := n.Raft.CurrentTerm(); n.Up() && n.Raft.State() == raft.Leader {
			if f := n.Raft.Apply([]byte(command), time.Second); f.Error() == nil {
				w.mu.Lock()
				w.acknowledged = position{max(w.acknowledged.term, term), max(w.acknowledged.index, f.Index())}
				w.written = append(w.written, command)
				w.mu.Unlock()
			}
			return
		}
	}
}

func (w *wiper) note(what string, id raft.ServerID) {
	w.trace = append(w.trace, fmt.Sprintf("%10s  %s %s", time.Since(w.began).Round(time.Millisecond), what, id))
}

func (w *wiper) fault() {
	nodes := w.c.Nodes()
	id := nodes[w.random.IntN(len(nodes))].ID
	switch w.random.IntN(10) {
	case 0, 1:
		w.note("kill", id)
		w.c.Kill(id)
	case 2:
		w.note("cut off", id)
		w.c.Partition(id)
	case 3:
		w.note("crash all with", id)
		for _, n := range nodes {
			w.c.Kill(n.ID)
		}
		w.c.Restart(id)
	case 4, 5:
		w.wipe(id)
	case 6:
		w.note("restart", id)
		w.c.Restart(id)
	default:
		w.note("heal, and restart all but", id)
		w.c.Heal()
		w.restartAll(id)
	}
}

func (w *wiper) restartAll(but ...raft.ServerID) {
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
	w.mu.Lock()
	spare := w.voterHasAll(w.mostRecent(slices.DeleteFunc(w.c.Nodes(), func(n *cluster.Node) bool { return n.ID == id })), id)
	if spare {
		delete(w.last, id)
		w.wiped = append(w.wiped, id)
	}
	w.mu.Unlock()
	if spare {
		w.note("wipe", id)
		w.c.Wipe(id)
	}
}

func (w *wiper) mostRecent(nodes []*cluster.Node) *cluster.Node {
	return slices.MaxFunc(nodes, func(a, b *cluster.Node) int { return w.last[a.ID].compare(w.last[b.ID]) })
}

// voterHasAll reports whether a voter in n's configuration, but for one, has every acknowledged write.
func (w *wiper) voterHasAll(n *cluster.Node, but raft.ServerID) bool {
	return slices.ContainsFunc(n.Autopilot.Members(), func(m raft.Server) bool {
		return m.ID != but && m.Suffrage == raft.Voter && w.last[m.ID].reaches(w.acknowledged)
	})
}

// check requires a leader, and every acknowledged write on every server.
func (w *wiper) check() {
	w.c.Wait(2*time.Minute, func(s autopilot.State) bool { return s.Healthy && len(s.With(autopilot.NonMember)) == 0 })
	w.mu.Lock()
	written := slices.Clone(w.written)
	w.mu.Unlock()
	time.Sleep(5 * time.Second)
	for _, n := range w.c.Nodes() {
		applied := map[string]bool{}
		for _, command := range n.FSM.(*raft.MockFSM).Logs() {
			applied[string(command)] = true
		}
		require.Empty(w.t, slices.DeleteFunc(slices.Clone(written), func(command string) bool { return applied[command] }), "%s has lost writes", n.ID)
	}
}
