package monitor_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// reports is a Reporter that keeps what it is told.
type reports struct {
	mu    sync.Mutex
	stats []autopilot.Stats
}

func (*reports) Members() []raft.Server  { return nil }
func (*reports) Interval() time.Duration { return 100 * time.Millisecond }

func (r *reports) Report(_ raft.ServerID, _ raft.ServerAddress, s autopilot.Stats) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stats = append(r.stats, s)
}

// take returns the reports since it was last called.
func (r *reports) take() []autopilot.Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer func() { r.stats = nil }()
	return slices.Clone(r.stats)
}

// A local is a server that a test speaks for. It leads unless it is told otherwise.
type local struct {
	autopilot.Local
	state              atomic.Pointer[raft.RaftState]
	backlogged, gauged atomic.Bool
}

func (*local) Members() []raft.Server          { return nil }
func (*local) Transferring() bool              { return false }
func (*local) HeartbeatTimeout() time.Duration { return time.Second }
func (*local) Leader() (raft.ServerID, uint64) { return "", 0 }
func (*local) AfterShutdown(func())            {}
func (*local) TriggerHeartbeats()              {}
func (*local) Replaying() bool                 { return false }
func (*local) FSMProgress() uint64             { return 0 }

func (l *local) Backlog() (backlogged, known bool) { return l.backlogged.Load(), l.gauged.Load() }

func (l *local) RaftState() raft.RaftState {
	if state := l.state.Load(); state != nil {
		return *state
	}
	return raft.Leader
}

// attach stands in for autopilot.New.
func attach(t testing.TB, m *monitor.Monitor) *local {
	l := new(local)
	require.NoError(t, m.Attach(l))
	return l
}

func watch(t testing.TB, m *monitor.Monitor, r autopilot.Reporter) {
	ctx, cancel := context.WithCancel(context.Background())
	var watching sync.WaitGroup
	watching.Go(func() { m.Watch(ctx, r) })
	t.Cleanup(func() { cancel(); watching.Wait() })
	eventually(t, m.Watched)
}

func eventually(t testing.TB, met func() bool) {
	t.Helper()
	require.Eventually(t, met, 30*time.Second, time.Millisecond)
}

// A network makes transports that reach each other.
type network func(testing.TB) raft.Transport

func tcp(t testing.TB) raft.Transport {
	trans, err := raft.NewTCPTransportWithLogger("127.0.0.1:0", nil, 3, 10*time.Second, hclog.NewNullLogger())
	require.NoError(t, err)
	t.Cleanup(func() {
		trans.CloseStreams()
		require.NoError(t, trans.Close())
	})
	return trans
}

func inMemory() network {
	var all []*raft.InmemTransport
	return func(testing.TB) raft.Transport {
		address, trans := raft.NewInmemTransport("")
		for _, other := range all {
			other.Connect(address, trans)
			trans.Connect(other.LocalAddr(), other)
		}
		all = append(all, trans)
		return trans
	}
}

func onBothTransports(t *testing.T, test func(*testing.T, network)) {
	t.Run("in memory", func(t *testing.T) { test(t, inMemory()) })
	t.Run("TCP", func(t *testing.T) { test(t, tcp) })
}

// startRaft starts a real raft. Without a configuration it is a follower that waits for a leader.
func startRaft(t testing.TB, id raft.ServerID, trans raft.Transport, logs *raft.InmemStore, fsm raft.FSM) *raft.Raft {
	return startRaftOn(t, id, trans, logs, logs, fsm)
}

func startRaftOn(t testing.TB, id raft.ServerID, trans raft.Transport, logs raft.LogStore, stable raft.StableStore, fsm raft.FSM) *raft.Raft {
	conf := raft.DefaultConfig()
	conf.LocalID, conf.Logger = id, hclog.NewNullLogger()
	r, err := raft.NewRaft(conf, fsm, logs, stable, raft.NewInmemSnapshotStore(), trans)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, r.Shutdown().Error()) })
	return r
}

// entries returns the log entries from first to last.
func entries(term, first, last uint64) (logs []*raft.Log) {
	for i := first; i <= last; i++ {
		logs = append(logs, &raft.Log{Index: i, Term: term, Type: raft.LogNoop})
	}
	return logs
}
