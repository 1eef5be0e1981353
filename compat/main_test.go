package autopilot_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/testing/cluster"
)

// The tests that compare this package with raft-autopilot are in peers/switching.
func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type (
	servers = map[raft.ServerID]*autopilot.Server
	stats   = map[raft.ServerID]*autopilot.ServerStats
)

// An app is a delegate over a cluster's List. It lists no addresses, as some applications do not.
type app struct {
	*cluster.Cluster

	mu       sync.Mutex
	config   *autopilot.Config
	called   func(method string)                // at the start of each callback
	fetched  func(context.Context, stats) stats // may edit or delay the statistics
	calls    map[string]int
	released []raft.ServerID
}

func newApp(t cluster.TB, o cluster.Options) *app {
	o.Unmanaged = []raft.ServerID{"a", "b", "c", "d", "e"}
	tune := o.Raft
	o.Raft = func(c *raft.Config) {
		c.CommitTimeout = time.Second
		if tune != nil { // fewer idle appends to simulate
			tune(c)
		}
	}
	return &app{
		Cluster: cluster.Start(t, o),
		config: &autopilot.Config{
			CleanupDeadServers: true, MinQuorum: 3, MaxTrailingLogs: 250,
			LastContactThreshold: 500 * time.Millisecond, ServerStabilizationTime: 10 * time.Second,
		},
		calls: map[string]int{},
	}
}

// virtual runs a test on real raft in virtual time. Each letter of voters is an ID.
func virtual(t *testing.T, voters string, test func(*testing.T, *app)) {
	virtualWith(t, voters, cluster.Options{}, test)
}

// piped has raft's network transport, whose heartbeats go on while a disk hangs.
func piped(t *testing.T, voters string, test func(*testing.T, *app)) {
	virtualWith(t, voters, cluster.Options{Pipes: true}, test)
}

func virtualWith(t *testing.T, voters string, o cluster.Options, test func(*testing.T, *app)) {
	synctest.Test(t, func(t *testing.T) {
		var ids []raft.ServerID
		for _, letter := range voters {
			ids = append(ids, raft.ServerID(letter))
		}
		o.Servers = cluster.Servers(ids...)
		a := newApp(t, o)
		time.Sleep(time.Second)
		test(t, a)
	})
}

func (a *app) pilot(t *testing.T, r autopilot.Raft, options ...autopilot.Option) *autopilot.Autopilot {
	pilot := autopilot.New(r, a, append(options, autopilot.WithLogger(hclog.NewNullLogger()))...)
	t.Cleanup(func() { <-pilot.Stop() })
	return pilot
}

// start runs an autopilot on the leader.
func (a *app) start(t *testing.T, options ...autopilot.Option) *autopilot.Autopilot {
	pilot := a.pilot(t, a.Leader().Raft, options...)
	pilot.Start(t.Context())
	return pilot
}

// launch starts and lists a node, and returns what to pass to AddServer.
func (a *app) launch(id raft.ServerID) *autopilot.Server {
	return &autopilot.Server{ID: id, Address: a.Add(cluster.Servers(id)[0]).Address}
}

func (a *app) set(edit func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	edit()
}

func (a *app) count(method string) (n int) {
	a.set(func() { n = a.calls[method] })
	return n
}

func (a *app) enter(method string) {
	var called func(string)
	a.set(func() { a.calls[method]++; called = a.called })
	if called != nil {
		called(method)
	}
}

func (a *app) AutopilotConfig() (config *autopilot.Config) {
	a.enter("AutopilotConfig")
	a.set(func() { config = a.config })
	return config
}

func (a *app) NotifyState(*autopilot.State) { a.enter("NotifyState") }

func (a *app) KnownServers() (known servers) {
	a.enter("KnownServers")
	list, _ := a.List.KnownServers(context.Background()) // it does not fail
	if len(list) > 0 {
		known = servers{"a nil record": nil}
	}
	for _, s := range list {
		known[s.ID] = &autopilot.Server{ID: s.ID, NodeStatus: autopilot.NodeStatus(s.Status.String()), Meta: s.Tags}
	}
	return known
}

func (a *app) RemoveFailedServer(s *autopilot.Server) {
	a.enter("RemoveFailedServer")
	a.List.Drop(s.ID)
	a.set(func() { a.released = append(a.released, s.ID) })
}

func (a *app) FetchServerStats(ctx context.Context, asked servers) stats {
	a.enter("FetchServerStats")
	all := stats{}
	for _, n := range a.Nodes() {
		all[n.ID] = nil
		if asked[n.ID] != nil && n.Up() {
			all[n.ID] = &autopilot.ServerStats{LastTerm: n.Raft.CurrentTerm(), LastIndex: n.Raft.LastIndex()}
			if n.Raft.State() != raft.Leader {
				all[n.ID].LastContact = time.Since(n.Raft.LastContact())
			}
		}
	}
	var fetched func(context.Context, stats) stats
	a.set(func() { fetched = a.fetched })
	if fetched != nil {
		return fetched(ctx, all)
	}
	return all
}

// await returns how long it took for a condition to hold.
func await(t *testing.T, within time.Duration, met func() bool) time.Duration {
	t.Helper()
	began := time.Now()
	for ; !met(); time.Sleep(50 * time.Millisecond) {
		require.Less(t, time.Since(began), within, "the condition was not met in time")
	}
	return time.Since(began)
}

func voters(pilot *autopilot.Autopilot, want int) func() bool {
	return func() bool {
		n, err := pilot.NumVoters()
		return err == nil && n == want
	}
}

func held(pilot *autopilot.Autopilot, id raft.ServerID, rule core.Rule) func() bool {
	return func() bool {
		s, _ := pilot.Core().State()
		for _, h := range s.Holds {
			if h.ID == id && h.Rule == rule {
				return true
			}
		}
		return false
	}
}

func requireHeld(t *testing.T, err error, rule core.Rule) {
	t.Helper()
	var h core.Hold
	require.ErrorAs(t, err, &h)
	require.Equal(t, rule, h.Rule, h.Reason)
}

func describe(steps []core.Step) (names []string) {
	for _, step := range steps {
		names = append(names, string(step.Action)+" "+string(step.ID))
	}
	return names
}

// trace returns the changes that an autopilot has made, as in "promote d".
func trace(t *testing.T, pilot *autopilot.Autopilot) []string {
	t.Helper()
	time.Sleep(time.Second) // the State shows a step a moment after raft does
	s, err := pilot.Core().State()
	require.NoError(t, err)
	return describe(s.Steps)
}
