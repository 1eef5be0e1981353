package monitor_test

import (
	"context"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

// manage runs a real autopilot, so that its side of each report is measured too.
func manage(t testing.TB, r *raft.Raft, m *monitor.Monitor) {
	config := autopilot.DefaultConfig()
	config.Paused = true
	list := cluster.NewList(config)
	for _, s := range r.GetConfiguration().Configuration().Servers {
		list.Set(autopilot.Server{ID: s.ID, Address: s.Address})
	}
	pilot, err := autopilot.New(r, list, m)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(t, pilot.Run(ctx)) })
	t.Cleanup(func() { cancel(); running.Wait() })
	eventually(t, m.Watched)
}

// instant accepts every append at once.
type instant struct {
	raft.Transport
	reply raft.AppendEntriesResponse
}

func (i *instant) AppendEntries(_ raft.ServerID, _ raft.ServerAddress, _ *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	*resp = i.reply
	return nil
}

// oneCall returns one append through a monitor that an autopilot watches.
func oneCall(t testing.TB) func() {
	inner := &instant{Transport: inMemory()(t)}
	m := monitor.Wrap(inner)
	r := startLeader(t, m.Transport())
	manage(t, r, m)
	inner.reply = raft.AppendEntriesResponse{RPCHeader: raft.RPCHeader{ID: []byte("b"), Addr: []byte("b:1")}, Term: r.CurrentTerm(), Success: true}
	trans, req, resp := m.Transport(), &raft.AppendEntriesRequest{Term: r.CurrentTerm(), PrevLogEntry: 1}, new(raft.AppendEntriesResponse)
	return func() { _ = trans.AppendEntries("b", "b:1", req, resp) }
}

func TestCallAllocatesNothing(t *testing.T) { assert.Zero(t, testing.AllocsPerRun(10_000, oneCall(t))) }

func BenchmarkCall(b *testing.B) {
	call := oneCall(b)
	b.ReportAllocs()
	for b.Loop() {
		call()
	}
}

type store interface {
	raft.LogStore
	raft.StableStore
}

// BenchmarkWrites has two clusters of three on TCP, one of them set up as the README has it, take
// writes in short turns, so that both meet the same noise. It reports the median of their ratios.
func BenchmarkWrites(b *testing.B) {
	b.Run("in memory", func(b *testing.B) { benchmarkWrites(b, func() store { return raft.NewInmemStore() }) })
	b.Run("raft-boltdb", func(b *testing.B) {
		benchmarkWrites(b, func() store {
			s, err := raftboltdb.NewBoltStore(filepath.Join(b.TempDir(), "raft.db"))
			require.NoError(b, err)
			b.Cleanup(func() { assert.NoError(b, s.Close()) })
			return s
		})
	})
}

func benchmarkWrites(b *testing.B, newStore func() store) {
	start := func(monitored bool) *raft.Raft {
		var members []*member
		for _, id := range []raft.ServerID{"a", "b", "c"} {
			s, trans := newStore(), tcp(b)
			m, logs := &member{self: raft.Server{ID: id, Address: trans.LocalAddr()}}, raft.LogStore(s)
			if monitored {
				m.monitor, logs = watched(b, trans, s)
				require.NoError(b, m.monitor.SetIdentity("orders-prod"))
				trans = m.monitor.Transport()
			}
			m.Raft = startRaftOn(b, id, trans, logs, s, new(raft.MockFSM))
			members = append(members, m)
		}
		form(b, members...)
		return members[0].Raft
	}
	const writers, each = 32, 50
	turn := func(r *raft.Raft) float64 {
		var clients sync.WaitGroup
		began := time.Now()
		for range writers {
			clients.Go(func() {
				for range each {
					assert.NoError(b, r.Apply(make([]byte, 16), 0).Error())
				}
			})
		}
		clients.Wait()
		return writers * each / time.Since(began).Seconds()
	}

	plain, monitored := start(false), start(true)
	var ratios, rates []float64
	for b.Loop() {
		first, with, again, last := turn(plain), turn(monitored), turn(monitored), turn(plain)
		ratios, rates = append(ratios, (with+again)/(first+last)), append(rates, first)
	}
	slices.Sort(ratios)
	slices.Sort(rates)
	b.ReportMetric(100*ratios[len(ratios)/2], "%-of-plain")
	b.ReportMetric(rates[len(rates)/2], "plain-writes/s")
}
