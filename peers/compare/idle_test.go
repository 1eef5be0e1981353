package main

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	peer "github.com/hashicorp/raft-autopilot"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
)

// A countingTransport counts every call that reaches a server, whoever has made it.
type countingTransport struct {
	*raft.InmemTransport
	calls chan raft.RPC
}

func (t countingTransport) Consumer() <-chan raft.RPC { return t.calls }

func counting(ctx context.Context, inner *raft.InmemTransport, count *atomic.Int64) countingTransport {
	t := countingTransport{inner, make(chan raft.RPC, 1024)}
	go func() {
		for ctx.Err() == nil {
			select {
			case call := <-inner.Consumer():
				count.Add(1)
				t.calls <- call
			case <-ctx.Done():
			}
		}
	}()
	return t
}

// chatter is what happens in an idle minute. The calls are those on raft's transport and those for statistics.
type chatter struct{ calls, entries, notifications int64 }

const noAutopilot = -1

// idle takes the mean of ten minutes, as raft's timers are random.
func idle(t *testing.T, contender int) (c chatter) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		var running sync.WaitGroup
		defer time.Sleep(time.Minute) // for raft's calls to time out
		defer running.Wait()
		defer stop()
		app, calls := newStillApp(5), new(atomic.Int64)
		rafts, monitors := startRafts(ctx, t, app.members, calls, contender == oursAt)
		time.Sleep(10 * time.Second)

		var leader *raft.Raft
		for i, r := range rafts {
			defer r.Shutdown()
			if r.State() == raft.Leader {
				leader = r
				app.settle(app.members[i].ID, r.CurrentTerm(), r.LastIndex())
			}
			if contender == oursAt {
				runOurs(ctx, t, &running, r, app, monitors[i])
			}
		}
		if contender == atDefaults || contender == at100ms {
			pilot := peer.New(leader, app, append([]peer.Option{peer.WithLogger(hclog.NewNullLogger())}, peerOptions[contender]...)...)
			pilot.Start(ctx)
			defer func() { <-pilot.Stop() }()
		}
		count := func() chatter {
			return chatter{calls.Load() + app.fetches.Load(), int64(leader.LastIndex()), app.notifications.Load()}
		}
		time.Sleep(15*time.Second + time.Millisecond)
		before := count()
		time.Sleep(10 * time.Minute)
		after := count()
		c = chatter{(after.calls - before.calls) / 10, (after.entries - before.entries + 9) / 10, (after.notifications - before.notifications + 9) / 10}
	})
	return c
}

func startRafts(ctx context.Context, t *testing.T, members []raft.Server, calls *atomic.Int64, wrapped bool) (rafts []*raft.Raft, monitors []*monitor.Monitor) {
	var inner []*raft.InmemTransport
	for _, m := range members {
		_, transport := raft.NewInmemTransport(m.Address)
		for _, other := range inner {
			other.Connect(m.Address, transport)
			transport.Connect(other.LocalAddr(), other)
		}
		inner = append(inner, transport)
	}
	for i, m := range members {
		conf, store := raft.DefaultConfig(), raft.NewInmemStore()
		conf.LocalID, conf.Logger = m.ID, hclog.NewNullLogger()
		var transport raft.Transport = counting(ctx, inner[i], calls)
		monitors = append(monitors, monitor.Wrap(transport))
		if wrapped {
			transport = monitors[i].Transport()
		}
		r, err := raft.NewRaft(conf, new(raft.MockFSM), store, store, raft.NewInmemSnapshotStore(), transport)
		require.NoError(t, err)
		require.NoError(t, r.BootstrapCluster(raft.Configuration{Servers: members}).Error())
		rafts = append(rafts, r)
	}
	return rafts, monitors
}

func runOurs(ctx context.Context, t *testing.T, running *sync.WaitGroup, r *raft.Raft, app *stillApp, mon *monitor.Monitor) {
	pilot, err := autopilot.New(r, stillDelegate{app}, mon)
	require.NoError(t, err)
	running.Go(func() { _ = pilot.Run(ctx) }) // it may see raft shut down first
	running.Go(func() {
		for _, err := range pilot.Subscribe(ctx) {
			if err == nil {
				app.notifications.Add(1)
			}
		}
	})
}

// TestIdleMinute also gives the table its rows, as only a test can have virtual time.
func TestIdleMinute(t *testing.T) {
	var counts [1 + len(contenders)]chatter
	for i := range counts {
		counts[i] = idle(t, noAutopilot+i)
		t.Log("idle:", counts[i].calls, counts[i].entries, counts[i].notifications)
	}
	alone, theirs, ours := counts[0], counts[1+atDefaults], counts[1+oursAt]
	assert.InEpsilon(t, alone.calls, ours.calls, callNoise)
	assert.Equal(t, chatter{calls: ours.calls}, ours)
	assert.Greater(t, float64(theirs.calls), float64(alone.calls)*(1+callNoise), "the count must show the peer's fetches")
	assert.EqualValues(t, 30, theirs.notifications)
}
