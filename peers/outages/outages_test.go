// Package outages_test runs the same schedules of faults on raft alone, on raft with hashicorp/raft-autopilot, and on
// raft with this autopilot, and compares how long writes stop.
package outages_test

import (
	"cmp"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"text/tabwriter"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/faultplan"
	"github.com/autopilot/autopilot/testing/cluster"
)

var (
	schedules = flag.Int("schedules", 10, "how many schedules of faults to run")
	firstSeed = flag.Int("seed", 1, "the seed of the first schedule")
)

const (
	// measured is how long a schedule's seconds are counted. Every fault has ended five seconds before.
	measured = faultplan.Storm + faultplan.Lull + faultplan.Recovery
	// toRecover is how much longer a cluster may take over a write, before it counts as never recovering.
	toRecover = 2 * time.Minute
	// longOutage is in seconds.
	longOutage = 30
)

// A result adds up over schedules.
type result struct {
	seconds, soundSeconds int // without writes: in all, and while a majority of the servers was sound
	long, neverRecover    int // schedules
	acknowledged, lost    int // writes
}

func (r *result) add(o result) {
	r.seconds, r.soundSeconds, r.long = r.seconds+o.seconds, r.soundSeconds+o.soundSeconds, r.long+o.long
	r.neverRecover, r.acknowledged, r.lost = r.neverRecover+o.neverRecover, r.acknowledged+o.acknowledged, r.lost+o.lost
}

func TestOutages(t *testing.T) {
	var (
		mu     sync.Mutex
		totals [len(contenders)]result
	)
	t.Run("schedules", func(t *testing.T) {
		for seed := *firstSeed; seed < *firstSeed+*schedules; seed++ {
			t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
				t.Parallel()
				for i, contender := range contenders {
					synctest.Test(t, func(t *testing.T) {
						r := run(t, faultplan.Draw(uint64(seed)), contender)
						t.Logf("%s: %+v", contender.name, r)
						mu.Lock()
						defer mu.Unlock()
						totals[i].add(r)
					})
				}
			})
		}
	})

	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\tseconds without writes\twith a sound majority\tschedules with 30 of those in a row\tthat never recover\twrites lost")
	for i, r := range totals {
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d of %d\n", contenders[i].name, r.seconds, r.soundSeconds, r.long, r.neverRecover, r.lost, r.acknowledged)
	}
	require.NoError(t, table.Flush())
	t.Logf("%d schedules\n%s", *schedules, &text)

	ours := totals[len(totals)-1]
	assert.Zero(t, ours.lost)
	assert.Zero(t, ours.neverRecover)
	assert.Positive(t, ours.acknowledged)
}

// run gives every contender the same: the schedule's voters, raft's settings, its client and its faults.
func run(t *testing.T, plan faultplan.Schedule, with contender) (r result) {
	t.Cleanup(func() { time.Sleep(time.Minute) }) // for the goroutines that sleep
	w := newWorld(plan)
	options := cluster.Options{Servers: cluster.Servers(w.ids...), Pipes: true, Raft: func(c *raft.Config) {
		c.CommitTimeout = 250 * time.Millisecond
		if plan.Compacts {
			c.SnapshotInterval, c.SnapshotThreshold, c.TrailingLogs = 2*time.Second, 8, 8
		}
	}}
	with.setUp(w, &options)
	w.start(cluster.Start(t, options))
	defer w.kill(w.ids...)

	c := startClient(t, w, plan)
	sound := w.play()
	r.seconds, r.soundSeconds, r.long = c.outage(sound)

	end := time.Now()
	for !c.wroteSince(end) && time.Since(end) < toRecover {
		time.Sleep(time.Second)
	}
	if !c.wroteSince(end) {
		r.neverRecover = 1
	}
	r.acknowledged, r.lost = c.audit(w.Nodes())
	return r
}

// A client begins writes at a steady rate through whoever leads, whatever has become of the ones before.
type client struct {
	began time.Time

	mu           sync.Mutex
	acknowledged map[string]time.Time
	last         time.Time
}

func startClient(t *testing.T, w *world, plan faultplan.Schedule) *client {
	c := &client{began: time.Now().Add(plan.Idle), acknowledged: map[string]time.Time{}}
	go func() {
		time.Sleep(plan.Idle)
		for n := 0; t.Context().Err() == nil; n++ {
			go func() {
				if command := fmt.Sprint(n); w.Apply([]byte(command)) == nil {
					c.mu.Lock()
					defer c.mu.Unlock()
					c.acknowledged[command], c.last = time.Now(), time.Now()
				}
			}()
			time.Sleep(plan.WriteEvery)
		}
	}()
	return c
}

func (c *client) wroteSince(then time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last.After(then)
}

// outage counts the whole seconds so far in which the client wrote and no write was acknowledged. It is given
// whether a majority was sound throughout each second of the schedule.
func (c *client) outage(sound []bool) (seconds, soundSeconds, long int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	served := map[int]bool{}
	for _, at := range c.acknowledged {
		served[int(at.Sub(c.began)/time.Second)] = true
	}
	inARow := 0
	for second, isSound := range sound[len(sound)-int(time.Since(c.began)/time.Second):] {
		if !served[second] {
			seconds++
		}
		if served[second] || !isSound {
			inARow = 0
			continue
		}
		soundSeconds, inARow = soundSeconds+1, inARow+1
		if inARow == longOutage {
			long = 1
		}
	}
	return seconds, soundSeconds, long
}

// audit looks for the acknowledged writes in the FSM that has applied the most.
func (c *client) audit(nodes []*cluster.Node) (acknowledged, lost int) {
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	newest := slices.MaxFunc(nodes, func(a, b *cluster.Node) int { return cmp.Compare(a.Raft.AppliedIndex(), b.Raft.AppliedIndex()) })
	applied := map[string]bool{}
	for _, command := range newest.FSM.(*raft.MockFSM).Logs() {
		applied[string(command)] = true
	}
	for command := range c.acknowledged {
		if !applied[command] {
			lost++
		}
	}
	return len(c.acknowledged), lost
}
