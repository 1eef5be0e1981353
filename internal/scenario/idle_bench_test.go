//go:build unix

package scenario_test

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/roster"
	"github.com/autopilot/autopilot/internal/testkit/cpu"
	"github.com/autopilot/autopilot/monitor"
)

// BenchmarkIdleGroups compares the CPU of idle groups in one process, set up as in the README, with that of
// plain rafts. The two take turns, and each figure is the median of three.
func BenchmarkIdleGroups(b *testing.B) {
	for _, size := range []struct{ groups, voters int }{{2000, 1}, {200, 3}} {
		b.Run(fmt.Sprintf("groups=%d/voters=%d", size.groups, size.voters), func(b *testing.B) {
			var plain, managed []idleCost
			for range 3 {
				plain, managed = append(plain, idleGroups(b, size.groups, size.voters, false)), append(managed, idleGroups(b, size.groups, size.voters, true))
			}
			without, with := median(plain), median(managed)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(with.cores/without.cores, "times-raft's-CPU")
			b.ReportMetric(100*with.cores, "%-of-a-core")
			b.ReportMetric((with.bytes-without.bytes)/float64(size.groups*size.voters)/1024, "more-KiB/server")
			b.ReportMetric(float64(with.goroutines-without.goroutines)/float64(size.groups), "more-goroutines/group")
		})
	}
}

type idleCost struct {
	cores, bytes float64
	goroutines   int
}

func median(costs []idleCost) idleCost {
	return slices.SortedFunc(slices.Values(costs), func(a, b idleCost) int { return int(1e6 * (a.cores - b.cores)) })[len(costs)/2]
}

func idleGroups(b *testing.B, groups, voters int, managed bool) idleCost {
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	var rafts []*raft.Raft
	defer func() {
		stop()
		running.Wait() // first, as a raft that shuts down may never answer what they have asked
		for _, r := range rafts {
			require.NoError(b, r.Shutdown().Error())
		}
	}()
	for range groups {
		rafts = append(rafts, startGroup(ctx, b, &running, voters, managed)...)
	}
	const settle, watch = 15 * time.Second, 10 * time.Second // the voters are stable by then
	time.Sleep(settle)
	memory := heap()
	began, before := time.Now(), cpu.Used()
	time.Sleep(watch)
	return idleCost{float64(cpu.Used()-before) / float64(time.Since(began)), memory, runtime.NumGoroutine()}
}

func startGroup(ctx context.Context, b *testing.B, running *sync.WaitGroup, voters int, managed bool) (rafts []*raft.Raft) {
	var (
		first      raft.Configuration
		servers    []autopilot.Server
		transports []*raft.InmemTransport
	)
	for i := range voters {
		address, transport := raft.NewInmemTransport("")
		for _, other := range transports {
			other.Connect(address, transport)
			transport.Connect(other.LocalAddr(), other)
		}
		id := raft.ServerID(fmt.Sprint("server-", i))
		first.Servers, transports = append(first.Servers, raft.Server{ID: id, Address: address}), append(transports, transport)
		servers = append(servers, autopilot.Server{ID: id, Address: address})
	}
	for i, inner := range transports {
		conf, store, mon := raft.DefaultConfig(), raft.NewInmemStore(), monitor.Wrap(inner)
		conf.LocalID, conf.Logger = servers[i].ID, hclog.NewNullLogger()
		var (
			logs      raft.LogStore  = store
			transport raft.Transport = inner
			err       error
		)
		if managed {
			logs, err = mon.WatchDisk(store, store)
			require.NoError(b, err)
			require.NoError(b, mon.SetIdentity("idle"))
			transport = mon.Transport()
		}
		r, err := raft.NewRaft(conf, new(raft.MockFSM), logs, store, raft.NewInmemSnapshotStore(), transport)
		require.NoError(b, err)
		require.NoError(b, r.BootstrapCluster(first).Error())
		rafts = append(rafts, r)
		if managed {
			list, err := roster.New(nil, servers...)
			require.NoError(b, err)
			pilot, err := autopilot.New(r, list, mon)
			require.NoError(b, err)
			running.Go(func() { assert.NoError(b, pilot.Run(ctx)) })
		}
	}
	return rafts
}
