package fleet_test

import (
	"context"
	"flag"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement/fleet"
)

var (
	manyGroups = flag.Int("groups", 12, "how many real groups TestLargeFleet runs")
	manyHosts  = flag.Int("hosts", 9, "on how many hosts, in three zones")
	manyShards = flag.Int("shards", 300, "how many shards TestManyQuietShards lists")
)

// liveMemory is the heap and the stacks, in KiB.
func liveMemory() float64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // for what pools hold
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc+m.StackInuse) / 1024
}

// measure makes a change, and logs how long it takes until done, with the calls to the Backend.
func (r *rig) measure(what string, change func(), done func() bool) {
	r.t.Helper()
	began, reads, writes := time.Now(), r.reads.Load(), r.since()
	calls := func() int { return int(r.reads.Load()-reads) + len(writes()) }
	change()
	peak := 0
	for before, ended := 0, false; !ended; ended = done() {
		time.Sleep(time.Second)
		now := calls()
		peak, before = max(peak, now-before), now
		if time.Since(began) > 20*time.Minute {
			p, err := r.progress()
			r.t.Fatalf("%s: no end: %+v, %v", what, p, err)
		}
	}
	took := time.Since(began).Seconds()
	creations := slices.DeleteFunc(writes(), func(w write) bool { return w.kind != "create" && w.kind != "bootstrap" })
	r.t.Logf("%s: %.0f s, %d creations, %.0f calls/s, %d in the busiest second", what, took, len(creations), float64(calls())/took, peak)
}

func (r *rig) settled() bool {
	p, err := r.progress()
	return err == nil && p.Settled()
}

// whole asks raft whether every group has three voters that run.
func (r *rig) whole() bool {
	return !slices.ContainsFunc(r.shards, func(shard string) bool {
		members, running := r.Members(shard)
		return len(slices.DeleteFunc(members, func(m raft.Server) bool { return m.Suffrage != raft.Voter || !running[m.ID] })) < 3
	})
}

func after(d time.Duration) func() bool {
	end := time.Now().Add(d)
	return func() bool { return !time.Now().Before(end) }
}

func TestLargeFleet(t *testing.T) {
	var hosts []string
	for i := range *manyHosts {
		hosts = append(hosts, fmt.Sprintf("%c%d", 'a'+i%3, 1+i/3))
	}
	options := fleet.Options{DownWait: 10 * time.Second}
	virtualWith(t, autopilot.DefaultConfig(), options, strings.Join(hosts, " "), func(t *testing.T, r *rig) {
		empty, groups := liveMemory(), float64(*manyGroups)
		r.measure("from nothing", func() {
			for i := range *manyGroups {
				r.shards = append(r.shards, fmt.Sprint("s", i))
				r.SetShard(r.shards[i], threeZones)
			}
		}, func() bool { return r.whole() && r.settled() })
		time.Sleep(40 * time.Second)
		r.measure("at rest", func() {}, after(30*time.Second))

		all, leader := liveMemory(), r.Control.Leader().ID
		r.stops[leader]()
		t.Logf("memory for each group: %.0f KiB, and of that in the controller: %.1f KiB", (all-empty)/groups, (all-liveMemory())/groups)
		r.runController(leader)
		r.measure("a new controller, until it has heard from every group", func() {}, r.settled)

		r.Write(5*time.Second, r.shards...)
		r.keepQuorums()
		lose := func(id string) func() {
			return func() {
				t.Logf("%s has %d replicas", id, r.load()[id])
				r.SetHost(down(id))
			}
		}
		r.measure("a host is lost, until every group has three voters", lose("a1"), r.whole)
		r.measure("it comes back to be emptied, until nothing is left to do", func() { r.SetHost(draining("a1")) }, r.settled)
		r.measure("a host is drained, until it is empty", func() { r.SetHost(draining("b1")) }, func() bool { return r.load()["b1"] == 0 })

		joining, killed := r.someReplicaIs(fleet.PhaseJoining), false
		r.until("rest", r.settled)
		r.measure("a host is lost, and the controller during the repair", lose("c1"), func() bool {
			if !killed && joining() {
				r.Control.Kill(r.Control.Leader().ID)
				killed = true
			}
			return r.whole()
		})
		assert.True(t, killed)

		r.SetHost(draining("c1")) // it comes back, to be emptied
		r.settle()
		load := r.load()
		for i, id := range hosts {
			if i >= 3 {
				assert.InDelta(t, groups/float64(*manyHosts/3-1), load[id], 1, id)
			}
		}
		t.Logf("%d acknowledged writes are there", r.CheckWrites())
	})
}

// copies lists three real shards over and over, and takes 5 ms to tell a State.
type copies struct {
	fleet.Backend
	mu                    sync.Mutex
	calls, inFlight, peak int
}

func (c *copies) Shards(ctx context.Context) (shards []fleet.Shard, err error) {
	three, err := c.Backend.Shards(ctx)
	slices.SortFunc(three, func(a, b fleet.Shard) int { return strings.Compare(a.ID, b.ID) })
	for i := range *manyShards {
		shards = append(shards, fleet.Shard{ID: strconv.Itoa(i), Tags: threeZones, Roster: three[i%3].Roster})
	}
	return shards, err
}

func (c *copies) State(ctx context.Context, shard string) (autopilot.State, error) {
	c.mu.Lock()
	c.calls, c.inFlight, c.peak = c.calls+1, c.inFlight+1, max(c.peak, c.inFlight+1)
	c.mu.Unlock()
	time.Sleep(5 * time.Millisecond)
	c.mu.Lock()
	c.inFlight--
	c.mu.Unlock()
	i, _ := strconv.Atoi(shard)
	return c.Backend.State(ctx, fmt.Sprint("s", i%3))
}

func (c *copies) take() (calls, peak int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	calls, c.calls = c.calls, 0
	return calls, c.peak
}

func TestManyQuietShards(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(3, threeZones)
		time.Sleep(15 * time.Second) // for the leaders to spread
		r.settle()
		leader := r.Control.Leader()
		b := &copies{Backend: r.Backend(leader)}
		c, _ := r.RunController(leader.Raft, b, fleet.Options{})
		time.Sleep(10 * time.Second)
		first, _ := b.take()
		assert.Equal(t, *manyShards, first, "a new Controller asks each once")

		time.Sleep(30 * time.Second)
		b.take()
		time.Sleep(time.Minute)
		calls, peak := b.take()
		t.Logf("%d calls to State each second, and %d in flight at most", calls/60, peak)
		assert.InDelta(t, 3**manyShards, calls, float64(*manyShards))
		assert.Equal(t, 64, peak)
		p, err := c.Progress()
		require.NoError(t, err)
		assert.True(t, p.Settled())
	})
}
