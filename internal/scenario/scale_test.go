//go:build unix

package scenario_test

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A loner is a real raft with one voter. Its other members exist only in its configuration.
type loner struct {
	raft  *raft.Raft
	list  *cluster.List
	pilot *autopilot.Autopilot
}

func startLoner(b *testing.B, absent []autopilot.Server) loner {
	address, transport := raft.NewInmemTransport("")
	mon, store, conf := monitor.Wrap(transport), raft.NewInmemStore(), raft.DefaultConfig()
	conf.LocalID, conf.Logger, conf.TrailingLogs = "leader", hclog.NewNullLogger(), 16
	r, err := raft.NewRaft(conf, new(raft.MockFSM), store, store, raft.NewInmemSnapshotStore(), mon.Transport())
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, r.Shutdown().Error()) })

	members := []raft.Server{{ID: conf.LocalID, Address: address}}
	for _, s := range absent {
		members = append(members, raft.Server{Suffrage: raft.Nonvoter, ID: s.ID, Address: s.Address})
	}
	require.NoError(b, r.BootstrapCluster(raft.Configuration{Servers: members}).Error())
	config := autopilot.DefaultConfig()
	config.MinQuorum, config.DeadServerThreshold, config.StaleGrace = 1, 0, 0
	l := loner{raft: r, list: cluster.NewList(config)}
	l.list.Set(append(absent, autopilot.Server{ID: conf.LocalID, Address: address})...)
	l.pilot, err = autopilot.New(r, l.list, mon)
	require.NoError(b, err)
	return l
}

func (l loner) run(b *testing.B) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { require.NoError(b, l.pilot.Run(ctx)) })
	b.Cleanup(func() { cancel(); running.Wait() })
}

func (l loner) until(met func() bool) {
	for !met() {
		time.Sleep(time.Millisecond)
	}
}

func (l loner) ready() { l.until(func() bool { _, err := l.pilot.State(); return err == nil }) }

func (l loner) untilMembers(n int) {
	l.until(func() bool { return len(l.raft.GetConfiguration().Configuration().Servers) == n })
}

func absentees(first, n int) (servers []autopilot.Server, ids []raft.ServerID) {
	for i := first; i < first+n; i++ {
		id := raft.ServerID(fmt.Sprint("server-", i))
		servers, ids = append(servers, autopilot.Server{ID: id, Address: raft.ServerAddress(id), Status: autopilot.StatusAlive}), append(ids, id)
	}
	return servers, ids
}

// BenchmarkPrune1000Of5000 also times the same removals by raft alone, which nothing can beat.
func BenchmarkPrune1000Of5000(b *testing.B) {
	servers, ids := absentees(0, 4999)
	b.Run("autopilot", func(b *testing.B) {
		for range b.N {
			b.StopTimer()
			l := startLoner(b, servers)
			l.run(b)
			l.ready()
			b.StartTimer()
			l.list.SetStatus(autopilot.StatusFailed, ids[:1000]...)
			l.untilMembers(4000)
			require.NoError(b, l.raft.Barrier(0).Error()) // raft shows the last removal before it commits it
			b.ReportMetric(float64(l.pilot.Counters().Passes)/1000, "passes/removal")
		}
	})
	b.Run("raft", func(b *testing.B) {
		for range b.N {
			b.StopTimer()
			l := startLoner(b, servers)
			l.until(func() bool { return l.raft.Barrier(0).Error() == nil })
			time.Sleep(autopilot.DefaultConfig().LastContactThreshold) // as long as the autopilot takes to be ready
			b.StartTimer()
			for _, id := range ids[:1000] {
				require.NoError(b, l.raft.RemoveServer(id, 0, 0).Error())
			}
		}
	})
}

func heap() float64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc + m.StackInuse)
}

func Benchmark100000ServersComeAndGo(b *testing.B) {
	l := startLoner(b, nil)
	l.list.Configure(func(c *autopilot.Config) { c.LastContactThreshold = time.Millisecond }) // no wait for their first reply
	l.run(b)
	const batch = 20
	for n := batch; n <= 100_000; n += batch {
		servers, ids := absentees(n, batch)
		l.list.Set(servers...)
		l.untilMembers(1 + batch)
		l.list.Drop(ids...)
		l.untilMembers(1)
		if n%1000 == 0 { // drops raft's log
			require.NoError(b, l.raft.Apply(nil, 0).Error())
			require.NoError(b, l.raft.Snapshot().Error())
		}
		if n == 10_000 || n == 100_000 {
			time.Sleep(time.Second)
			b.ReportMetric(heap()/(1<<20), fmt.Sprint("MiB-after-", n))
		}
	}
}
