package safety_test

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/faultplan"
	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/testing/cluster"
)

var (
	schedules = flag.Int("schedules", quickSchedules(), "how many schedules of faults to run")
	firstSeed = flag.Int("seed", 1, "the seed of the first schedule")
	traces    = flag.Bool("traces", false, "print the trace of every schedule, and not just of those that fail")
)

func quickSchedules() int {
	if racy.Detector {
		return 10
	}
	return 80
}

type (
	schedule = faultplan.Schedule
	event    = faultplan.Event
)

const threshold = 500 * time.Millisecond // LastContactThreshold

// TestSimulation runs schedules of faults on real raft in virtual time, each with the autopilot at work
// and again with it paused. A seed fixes the faults but not raft's own timing, so a failure prints its trace.
func TestSimulation(t *testing.T) { judgeSeeds(t, *schedules, faultplan.Draw) }

func judgeSeeds(t *testing.T, seeds int, draw func(uint64) schedule) {
	totals := newReport(t)
	for seed := *firstSeed; seed < *firstSeed+seeds; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			t.Log(judgeSchedule(t, draw(uint64(seed)), totals))
		})
	}
}

// A simulation is one run of a schedule.
type simulation struct {
	schedule
	t          *testing.T
	twin       bool    // the autopilot is paused
	totals     *report // nil for a run that is only compared
	c          *cluster.Cluster
	client     *client
	start      time.Time // of the storm
	booted     atomic.Bool
	failed     atomic.Bool
	recovering atomic.Bool // the disks have been replaced by hand, so the record is void
	truth      *truth

	// Only the test's goroutine uses these.
	servers     []autopilot.Server // those that exist, as they should be listed
	heirs       int                // servers that have taken over a place
	agenda      []appointment
	displaced   map[raft.ServerID]fault
	taken       []time.Duration // the times of the events that have taken a disk or an address
	members     []raft.Server   // of the latest leader
	elections   []election
	hopeless    map[int]bool   // by the client's seconds
	excuses     map[int]excuse // likewise
	lastExcused time.Time      // a wait of a sound majority
	placement   placement
	configured  bool // an event has changed the settings

	mu         sync.Mutex
	trace      []string
	explained  map[loss]bool
	removed    map[raft.ServerID]bool // an operator has asked for that
	distortion distortion
	knowledge  map[raft.ServerID]*knowledge
}

type appointment struct {
	at time.Duration
	do func()
}

func simulate(t *testing.T, plan schedule, twin bool, totals *report) outage {
	s := &simulation{
		schedule: plan, t: t, twin: twin, totals: totals, start: time.Now(), truth: newTruth(),
		displaced: map[raft.ServerID]fault{}, hopeless: map[int]bool{}, excuses: map[int]excuse{}, explained: map[loss]bool{},
		removed: map[raft.ServerID]bool{}, knowledge: map[raft.ServerID]*knowledge{},
	}
	defer s.printTrace()
	t.Cleanup(func() { time.Sleep(time.Minute) }) // for the goroutines that sleep
	s.forgetSteps()
	if s.Family == faultplan.WipedVoters {
		s.bootUnformed()
	} else {
		s.boot()
	}
	s.forgetSteps()
	s.booted.Store(true)
	s.client = s.startClient()
	s.watchMajority()
	for _, e := range s.Events {
		s.later(e.At, func() { s.inject(e) })
	}
	for at := time.Second; at < s.FaultsEnd && !twin; at += time.Second {
		s.later(at, s.watchVerdicts)
	}
	s.runUntil(s.FaultsEnd + faultplan.Recovery)
	result := s.outage()
	switch {
	case totals == nil:
	case s.Family == faultplan.WipedVoters:
		s.recoverFromWipes()
	case s.converge():
		settled := len(s.c.Changes())
		time.Sleep(5 * time.Second)
		require.Empty(t, s.c.Changes()[settled:], "it changes a cluster that has converged")
		s.checkWrites()
	}
	return result
}

// forgetSteps begins the record of where the votes are.
func (s *simulation) forgetSteps() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.placement = placement{first: s.members, gained: map[raft.ServerID]time.Time{}, promoted: map[raft.ServerID]bool{}}
}

func (s *simulation) later(at time.Duration, do func()) {
	i := slices.IndexFunc(s.agenda, func(a appointment) bool { return a.at > at })
	if i < 0 {
		i = len(s.agenda)
	}
	s.agenda = slices.Insert(s.agenda, i, appointment{at, do})
}

// runUntil keeps the appointments, and looks at the cluster four times a second between them.
func (s *simulation) runUntil(end time.Duration) {
	for time.Since(s.start) < end {
		next := min(end, time.Since(s.start)+250*time.Millisecond)
		if len(s.agenda) > 0 {
			next = min(next, s.agenda[0].at)
		}
		time.Sleep(time.Until(s.start.Add(next)))
		for len(s.agenda) > 0 && s.agenda[0].at <= time.Since(s.start) {
			due := s.agenda[0]
			s.agenda = s.agenda[1:]
			synctest.Wait()
			s.watchMajority()
			due.do()
		}
		s.watchMajority()
		if !s.twin {
			s.truth.noteQueues(s.c.Nodes())
			s.truth.noteConfigurations(s.c.Nodes())
			s.noteElection()
			s.endEmptiness()
			s.watchPlacement()
			s.watchWrites()
		}
	}
}

func hasten(c *autopilot.Config) {
	c.ServerStabilizationTime, c.StaleGrace, c.DeadServerThreshold, c.MaxTrailingLogs = time.Second, 2*time.Second, 4*time.Second, 10
}

// startCluster starts the first voters, with the judge's taps in place.
func (s *simulation) startCluster(options cluster.Options) {
	for range s.Voters {
		s.servers = append(s.servers, s.newServer(len(s.servers)))
	}
	options.Servers, options.Pipes = s.servers, true
	options.AfterStore, options.BeforeBarrier, options.BeforeChange = s.truth.noteWrite, s.truth.noteProof, s.beforeChange
	options.Delegate = func(n *cluster.Node, l *cluster.List) autopilot.Delegate { return unreliable{l, s, s.learn(n.ID)} }
	if !s.twin {
		options.Monitor = func(n *cluster.Node) autopilot.Monitor { return tappedMonitor{n.Monitor, s, n, s.knows(n.ID)} }
	}
	if !s.twin && s.Audited {
		options.Autopilot = []autopilot.Option{autopilot.WithPromoter(tappedPromoter{simulation: s})}
	}
	s.c = cluster.Start(s.t, options)
	for i := range s.servers {
		s.servers[i].Address = s.c.Node(s.servers[i].ID).Address
	}
}

// boot builds the cluster that both runs of a schedule start from: a leads, and every server is stable.
func (s *simulation) boot() {
	s.startCluster(cluster.Options{
		Config: func(c *autopilot.Config) { c.Paused = true }, // until there is a cluster to audit
		Raft: func(c *raft.Config) {
			c.CommitTimeout = 250 * time.Millisecond
			if s.Compacts {
				c.SnapshotInterval, c.SnapshotThreshold, c.TrailingLogs = 2*time.Second, 8, 8
			}
		},
	})
	s.c.State()
	require.NoError(s.t, s.askByHandOf(s.c.Leader(), "a"))
	s.c.List.Configure(func(c *autopilot.Config) {
		c.Paused, c.ServerStabilizationTime = false, time.Second
		if s.Zoned {
			c.ZoneTag = "zone"
		} else if s.Standbys > 0 {
			c.TargetVoters = s.Voters
		}
	})
	for range s.Standbys {
		s.servers = append(s.servers, s.add(s.newServer(len(s.servers))))
	}
	s.c.Wait(time.Minute, func(state autopilot.State) bool { return s.settled(state, s.Voters) })
	if !s.Hasty {
		time.Sleep(autopilot.DefaultConfig().ServerStabilizationTime - time.Second)
	}
	s.c.List.Configure(func(c *autopilot.Config) {
		c.Paused, c.ServerStabilizationTime = s.twin, autopilot.DefaultConfig().ServerStabilizationTime
		if s.Hasty {
			hasten(c)
		}
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.start, s.trace, s.members = time.Now(), nil, membersOf(s.c.Leader())
}

// config returns the settings as the simulator has made them.
func (s *simulation) config() autopilot.Config {
	c, _ := s.c.List.Config(context.Background()) // a List does not fail
	return c
}

func (s *simulation) askByHandOf(leader *cluster.Node, id raft.ServerID) error {
	defer s.knows(leader.ID).asked(request{autopilot.ActionTransfer, id})()
	return leader.Autopilot.Transfer(context.Background(), id)
}

func (s *simulation) settled(state autopilot.State, voters int) bool {
	holds := len(state.Holds)
	if holds == 1 && state.Holds[0].Rule == autopilot.RulePair && voters%2 == 0 && s.config().TargetVoters > voters {
		voters, holds = voters-1, 0 // the last server has none to get its vote with
	}
	return len(state.Servers) == len(s.servers) && len(state.With(autopilot.Voter)) == voters && holds == 0 &&
		!slices.ContainsFunc(state.Servers, func(srv autopilot.ServerState) bool { return !srv.Stable })
}

// converge waits for a cluster whose faults have ended to put itself in order, with no other help. It
// reports false if raft itself can elect nobody.
func (s *simulation) converge() bool {
	voters := len(s.servers)
	s.c.List.Configure(func(c *autopilot.Config) {
		hasten(c)
		c.CleanupDeadServers = true
		if c.TargetVoters > 0 {
			voters = min(voters, c.TargetVoters)
		} else if c.ZoneTag != "" {
			voters = 3
		}
	})
	// A server that has flapped may have to be healthy for ten minutes.
	for since, limit := time.Now(), time.Now().Add(12*time.Minute); time.Since(since) < time.Second; {
		for _, id := range s.ids() {
			s.relist(id) // a removal may have dropped it
		}
		s.runUntil(time.Since(s.start) + 250*time.Millisecond)
		if lasted(s.start.Add(s.FaultsEnd), 2*patience) && lasted(s.client.waitingSince(), 2*patience) && s.lostForGood() {
			return false
		}
		var state autopilot.State
		if leader := s.leader(); leader != nil {
			state, _ = leader.Autopilot.State() // without one it has not settled
		}
		if !s.settled(state, voters) {
			since = time.Now()
		}
		if !time.Now().Before(limit) {
			s.t.Fatalf("it does not converge on %d voters of %v\n%s", voters, s.ids(), s.c)
		}
	}
	return true
}

func (s *simulation) ids() (ids []raft.ServerID) {
	for _, srv := range s.servers {
		ids = append(ids, srv.ID)
	}
	return ids
}

// record returns how a server should be listed, or nil if it exists no more.
func (s *simulation) record(id raft.ServerID) *autopilot.Server {
	if i := slices.Index(s.ids(), id); i >= 0 {
		return &s.servers[i]
	}
	return nil
}

func (s *simulation) newServer(place int) autopilot.Server {
	d := faultplan.NewDice(s.Seed, uint64(1+place))
	return autopilot.Server{
		ID: raft.ServerID(faultplan.Names[place]), Status: faultplan.Pick(d, autopilot.StatusAlive, autopilot.StatusUnknown),
		Tags: map[string]string{"zone": fmt.Sprint(place % 3)}, Version: faultplan.Pick(d, "1", "2"),
	}
}

func (s *simulation) add(srv autopilot.Server) autopilot.Server {
	srv.Address = s.c.Add(srv).Address
	return srv
}

func (s *simulation) relist(id raft.ServerID) { s.c.List.Set(*s.record(id)) }

// relistReturned lists again the servers that were pruned and are up, as a failure detector would.
func (s *simulation) relistReturned() {
	listed, _ := s.c.List.KnownServers(context.Background()) // a List does not fail
	now := s.truth.inForce()
	for _, id := range s.ids() {
		s.mu.Lock()
		removed := s.removed[id]
		s.mu.Unlock()
		if !removed && !now.harm(id, down) && !slices.ContainsFunc(listed, func(l autopilot.Server) bool { return l.ID == id }) {
			s.relist(id)
		}
	}
}

// count leaves out the boot.
func (s *simulation) count(what string, n int) {
	if s.booted.Load() {
		s.totals.count(what, n)
	}
}

func (s *simulation) log(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trace = append(s.trace, fmt.Sprintf("%9.3fs  ", time.Since(s.start).Seconds())+fmt.Sprintf(format, args...))
}

// explain counts a loss that is within the stated limits, and says what first led to it.
func (s *simulation) explain(l loss, format string, args ...any) {
	s.mu.Lock()
	again := s.explained[l]
	s.explained[l] = true
	s.mu.Unlock()
	if again {
		return
	}
	s.totals.excuse(l, s.Seed)
	s.log("%s: %s: %s", l.kind, l.excuse, fmt.Sprintf(format, args...))
	s.t.Logf("seed %d: %s: %s: %s", s.Seed, l.kind, l.excuse, fmt.Sprintf(format, args...))
}

func (s *simulation) fail(format string, args ...any) {
	s.failed.Store(true)
	s.log("FAILURE: "+format, args...)
	s.t.Errorf("%s\n%s", fmt.Sprintf(format, args...), s.c)
}

func (s *simulation) printTrace() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failed.Load() || s.t.Failed() && s.totals != nil || *traces && s.totals != nil {
		s.t.Logf("%s, paused %t\n%s", s.schedule, s.twin, strings.Join(s.trace, "\n"))
	}
}
