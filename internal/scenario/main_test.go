package scenario_test

import (
	"bytes"
	"context"
	"io"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// virtual runs a test on real raft in virtual time.
func virtual(t *testing.T, o cluster.Options, test func(*testing.T, *cluster.Cluster)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, o)
		defer func() {
			if t.Failed() {
				t.Log("\n", c)
			}
		}()
		test(t, c)
	})
}

// long is a time for which a test only watches. It is cut short under the race detector, which makes each
// virtual second cost eight times as much. CI also runs without it.
func long(d time.Duration) time.Duration {
	if racy.Detector {
		return d / 4
	}
	return d
}

// writing has a client write throughout a test, and checks at the end that every write that was
// acknowledged is in the leader's FSM.
func writing(t *testing.T, c *cluster.Cluster, every time.Duration) {
	ctx, stop := context.WithCancel(context.Background())
	var (
		client       sync.WaitGroup
		acknowledged []string
	)
	client.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			if command := strconv.Itoa(i); c.Apply([]byte(command)) == nil {
				acknowledged = append(acknowledged, command)
			}
			time.Sleep(every)
		}
	})
	t.Cleanup(func() {
		stop()
		client.Wait()
		require.NoError(t, c.Leader().Raft.Barrier(0).Error())
		applied := map[string]bool{}
		for _, command := range c.Leader().FSM.(*raft.MockFSM).Logs() {
			applied[string(command)] = true
		}
		assert.NotEmpty(t, acknowledged)
		assert.Empty(t, slices.DeleteFunc(acknowledged, func(command string) bool { return applied[command] }), "writes were lost")
	})
}

// lead makes a server the leader, and returns when every server is stable.
func lead(t *testing.T, c *cluster.Cluster, id raft.ServerID) {
	t.Helper()
	require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), id))
	c.Wait(time.Minute, allStable)
}

func allStable(s autopilot.State) bool {
	return !slices.ContainsFunc(s.Servers, func(srv autopilot.ServerState) bool { return !srv.Stable })
}

// since returns a function that gives the changes made from now on.
func since(c *cluster.Cluster) func() []string {
	n := len(c.Trace())
	return func() []string { return c.Trace()[n:] }
}

var five = cluster.Servers("a", "b", "c", "d", "e")

func alive(id raft.ServerID) autopilot.Server { return cluster.Servers(id)[0] }

// is returns the condition that a server is in the State and meets a condition of its own.
func is(id raft.ServerID, met func(autopilot.ServerState) bool) func(autopilot.State) bool {
	return func(s autopilot.State) bool {
		srv, found := s.Server(id)
		return found && met(srv)
	}
}

func healthy(s autopilot.ServerState) bool { return s.Healthy }
func stable(s autopilot.ServerState) bool  { return s.Stable }
func silent(s autopilot.ServerState) bool  { return !s.Answering }
func voting(s autopilot.ServerState) bool  { return s.Suffrage == autopilot.Voter }

func gone(id raft.ServerID) func(autopilot.State) bool {
	return func(s autopilot.State) bool {
		srv, found := s.Server(id)
		return !found || srv.Suffrage == autopilot.NonMember
	}
}

func held(id raft.ServerID, rule autopilot.Rule) func(autopilot.State) bool {
	return func(s autopilot.State) bool { return holdOf(s, id, rule).Rule != "" }
}

func holdOf(s autopilot.State, id raft.ServerID, rule autopilot.Rule) autopilot.Hold {
	for _, h := range s.Holds {
		if h.ID == id && h.Rule == rule {
			return h
		}
	}
	return autopilot.Hold{}
}

func server(s autopilot.State, id raft.ServerID) autopilot.ServerState {
	srv, _ := s.Server(id)
	return srv
}

// when returns the time of the last change with a name such as "promote d".
func when(t *testing.T, c *cluster.Cluster, name string) time.Time {
	t.Helper()
	for _, ch := range slices.Backward(c.Changes()) {
		if ch.String() == name && ch.Err == nil {
			return ch.Time
		}
	}
	t.Fatalf("there was no %q", name)
	return time.Time{}
}

func pause(c *cluster.Cluster, paused bool) {
	c.List.Configure(func(c *autopilot.Config) { c.Paused = paused })
}

// standby adds a server and leaves the autopilot paused, with that server stable and without a vote.
func standby(c *cluster.Cluster, id raft.ServerID) {
	c.Add(alive(id))
	c.Wait(time.Second, is(id, healthy))
	pause(c, true)
	c.Wait(time.Minute, is(id, stable))
}

// A delegate is the cluster's List with some of its methods replaced.
type delegate struct {
	*cluster.List
	config  func(context.Context) (autopilot.Config, error)
	servers func(context.Context) ([]autopilot.Server, error)
	remove  func(context.Context, autopilot.Server) error
}

func (d delegate) Config(ctx context.Context) (autopilot.Config, error) {
	if d.config != nil {
		return d.config(ctx)
	}
	return d.List.Config(ctx)
}

func (d delegate) KnownServers(ctx context.Context) ([]autopilot.Server, error) {
	if d.servers != nil {
		return d.servers(ctx)
	}
	return d.List.KnownServers(ctx)
}

func (d delegate) RemoveFailedServer(ctx context.Context, s autopilot.Server) error {
	if d.remove != nil {
		return d.remove(ctx, s)
	}
	return d.List.RemoveFailedServer(ctx, s)
}

// proposing is the built-in Promoter with another Propose.
type proposing struct {
	autopilot.DefaultPromoter
	propose func(autopilot.State) autopilot.Proposal
}

func (p proposing) Propose(s autopilot.State) autopilot.Proposal { return p.propose(s) }

// A logBook collects what the autopilots log.
type logBook struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBook) logger() hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{Output: &b.text, Mutex: &b.mu})
}

func (b *logBook) count(text string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return bytes.Count(b.text.Bytes(), []byte(text))
}

// A gatedFSM blocks in Apply while its gate is shut, and takes its time over a snapshot.
type gatedFSM struct {
	raft.MockFSM
	gate    chan struct{}
	restore time.Duration
}

func (f *gatedFSM) Apply(l *raft.Log) any {
	if string(l.Data) == "block" {
		<-f.gate
	}
	return f.MockFSM.Apply(l)
}

func (f *gatedFSM) Restore(snapshot io.ReadCloser) error {
	time.Sleep(f.restore)
	return f.MockFSM.Restore(snapshot)
}
