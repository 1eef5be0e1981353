package safety_test

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

var (
	schedules = flag.Int("schedules", 20, "how many schedules of faults to run")
	firstSeed = flag.Int("seed", 1, "the seed of the first schedule")
)

const (
	threshold = 500 * time.Millisecond
	faultTime = 30 * time.Second
)

// TestSimulation runs schedules of faults on real raft in virtual time. A seed fixes the faults but
// not raft's own timing, so a failure prints its trace.
func TestSimulation(t *testing.T) {
	totals := &tally{counts: map[string]int{}}
	t.Cleanup(func() { t.Log("\n", totals) })
	for seed := *firstSeed; seed < *firstSeed+*schedules; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { simulate(t, uint64(seed), totals) })
		})
	}
}

type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (t *tally) add(what string, n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[what] += n
}

func (t *tally) String() (text string) {
	for _, what := range slices.Sorted(maps.Keys(t.counts)) {
		text += fmt.Sprintf("%9d  %s\n", t.counts[what], what)
	}
	return text
}

// A simulation is one schedule.
type simulation struct {
	t      *testing.T
	random *rand.Rand // only the test's goroutine draws from it
	totals *tally
	start  time.Time

	truth map[raft.ServerID]autopilot.Server // the servers that exist, as they should be listed
	named int

	mu         sync.Mutex
	c          *cluster.Cluster
	trace      []string
	distortion distortion
	knowledge  map[raft.ServerID]*knowledge
	quorum     quorumWatch
}

func simulate(t *testing.T, seed uint64, totals *tally) {
	s := &simulation{
		t: t, random: rand.New(rand.NewPCG(seed, 0)), totals: totals, start: time.Now(),
		truth: map[raft.ServerID]autopilot.Server{}, knowledge: map[raft.ServerID]*knowledge{},
	}
	defer func() {
		if s.mu.Lock(); t.Failed() {
			t.Logf("seed %d:\n%s", seed, strings.Join(s.trace, "\n"))
		}
		s.mu.Unlock()
	}()
	s.boot()
	stopWriting := s.write()

	for end := time.Now().Add(faultTime); time.Now().Before(end); {
		// Faults come in bursts, some within a round trip of each other.
		time.Sleep(time.Duration(s.random.Int64N(int64(pick(s, 100*time.Millisecond, time.Second, 4*time.Second)))))
		s.fault()
	}
	totals.add("schedules", 1)
	if !s.recover() {
		s.lost("FOR GOOD: a voter was destroyed or moved before the last change of votes had reached the others")
		return
	}

	settled := len(s.c.Changes())
	time.Sleep(10 * time.Second)
	require.Empty(t, s.c.Changes()[settled:], "it changes a cluster that has converged")
	stopWriting()
}

func (s *simulation) boot() {
	var voters []autopilot.Server
	for range pick(s, 3, 3, 5) {
		voters = append(voters, s.newServer())
	}
	c := cluster.Start(s.t, cluster.Options{
		Servers: voters,
		Config: func(c *autopilot.Config) {
			c.ServerStabilizationTime, c.StaleGrace, c.DeadServerThreshold, c.MaxTrailingLogs = time.Second, 2*time.Second, 4*time.Second, 10
			c.Paused = true // until there is a cluster to audit
			s.drawTopology(c)
		},
		Raft:         func(c *raft.Config) { c.CommitTimeout, c.TrailingLogs = 250*time.Millisecond, 2 },
		Delegate:     func(n *cluster.Node, l *cluster.List) autopilot.Delegate { return unreliable{l, s, s.learn(n.ID)} },
		Monitor:      func(n *cluster.Node) autopilot.Monitor { return tappedMonitor{n.Monitor, s.knows(n.ID)} },
		Autopilot:    []autopilot.Option{autopilot.WithPromoter(tappedPromoter{simulation: s})},
		BeforeChange: s.audit,
	})
	s.mu.Lock()
	s.c = c
	s.mu.Unlock()
	// Joiners and wiped servers need this snapshot. There is no later one, as raft v1.7.3 panics when
	// a follower that has compacted its log is sent an older snapshot than its own.
	for range 20 {
		require.NoError(s.t, c.Apply(nil))
	}
	time.Sleep(time.Second)
	for _, n := range c.Nodes() {
		require.NoError(s.t, n.Raft.Snapshot().Error())
	}
	c.List.Configure(func(c *autopilot.Config) { c.Paused = false })
	for _, v := range voters {
		v.Address = c.Node(v.ID).Address
		s.truth[v.ID] = v
	}
	for range s.random.IntN(3) {
		s.add("")
	}
	time.Sleep(2 * time.Second)
	s.watchQuorum()
}

func (s *simulation) log(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trace = append(s.trace, fmt.Sprintf("%9.3fs  ", time.Since(s.start).Seconds())+fmt.Sprintf(format, args...))
}

func pick[T any](s *simulation, from ...T) T { return from[s.random.IntN(len(from))] }

// write has a client write five times a second. What it returns checks that nothing acknowledged is lost.
func (s *simulation) write() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var (
		client       sync.WaitGroup
		acknowledged []string
	)
	client.Go(func() {
		for n := 0; ctx.Err() == nil; n++ {
			if command := fmt.Sprint(n); s.c.Apply([]byte(command)) == nil {
				acknowledged = append(acknowledged, command)
			}
			time.Sleep(200 * time.Millisecond)
		}
	})
	s.t.Cleanup(func() { cancel(); client.Wait() })
	return func() {
		cancel()
		client.Wait()
		time.Sleep(time.Second)
		s.totals.add("acknowledged writes", len(acknowledged))
		for id := range s.truth {
			applied := map[string]bool{}
			for _, command := range s.c.Node(id).FSM.(*raft.MockFSM).Logs() {
				applied[string(command)] = true
			}
			lost := slices.DeleteFunc(slices.Clone(acknowledged), func(command string) bool { return applied[command] })
			require.Empty(s.t, lost, "%s lacks acknowledged writes", id)
		}
	}
}

// recover ends every fault, and waits for the cluster to converge with no other help.
// It reports false if raft itself can elect nobody.
func (s *simulation) recover() bool {
	s.log("the faults stop")
	s.distort(nil)
	s.c.Heal()
	for _, id := range s.ids() {
		if !s.c.Node(id).Up() {
			s.c.Restart(id)
		}
		s.relist(id)
	}
	voters := len(s.truth)
	s.c.List.Configure(func(c *autopilot.Config) {
		c.Paused, c.Drained, c.CleanupDeadServers = false, nil, true
		zones := map[string]bool{}
		for _, srv := range s.truth {
			zones[srv.Tags["zone"]] = true
		}
		if c.TargetVoters > 0 {
			voters = min(voters, c.TargetVoters)
		} else if c.ZoneTag != "" {
			voters = max(len(zones), c.MinQuorum)
		}
	})

	for range 30 {
		if s.leader() == nil {
			time.Sleep(time.Second)
		}
	}
	if s.leader() == nil && s.stranded() {
		return false
	}

	// A server that has flapped may have to be healthy for ten minutes.
	for since, limit := time.Now(), time.Now().Add(12*time.Minute); time.Since(since) < 2*time.Second; time.Sleep(250 * time.Millisecond) {
		for _, id := range s.ids() {
			s.relist(id) // a pruning that was under way may have dropped it
		}
		state := s.c.State()
		if len(state.Servers) != len(s.truth) || len(state.With(autopilot.Voter)) != voters || len(state.Holds) > 0 ||
			slices.ContainsFunc(state.Servers, func(srv autopilot.ServerState) bool { return !srv.Stable }) {
			since = time.Now()
		}
		require.True(s.t, time.Now().Before(limit), "it does not converge on %d voters of %v\n%s", voters, s.ids(), s.c)
	}
	return true
}
