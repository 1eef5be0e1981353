package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	peer "github.com/hashicorp/raft-autopilot"
	"golang.org/x/sys/unix"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/cpu"
)

// Each contender runs whole, in real time and in a process of its own. Those for one size of cluster run at
// the same time, so that noise hits all alike.
const (
	// Both are multiples of the peer's longest interval, and ours are stable after the first.
	warmUp, window = 10 * time.Second, 20 * time.Second
	// replyInterval is how often an idle follower answers raft at its defaults, at the least.
	replyInterval = 50 * time.Millisecond
	// fetchInterval is how often the peer asks for statistics at its defaults.
	fetchInterval = 2 * time.Second
)

// clustersInProcess is enough for the library to outweigh the Go runtime, which takes some milliseconds
// each second to wake the replier, and few enough to leave the machine room.
func clustersInProcess(contender, servers int) int {
	clusters := min(2000, 50000/servers)
	if contender == at100ms {
		return max(1, clusters/20) // each does twenty times the work
	}
	return clusters
}

// A cost is CPU time for each second and cluster.
type cost struct{ library, replies time.Duration }

func cpuRows() ([]row, error) {
	fetch, err := costOfFetch()
	if err != nil {
		return nil, fmt.Errorf("measuring an RPC: %w", err)
	}
	calls, err := costOfMonitor()
	if err != nil {
		return nil, fmt.Errorf("measuring the monitor: %w", err)
	}
	var whole, parts []row
	for _, servers := range []int{5, 50, 500, 5000} {
		c, err := costsSideBySide(servers)
		stats, statsErr := costOfStats(servers)
		if err := errors.Join(err, statsErr); err != nil {
			return nil, err
		}
		// each adds up a cost that every follower has once in an interval.
		each := func(cost, interval time.Duration) time.Duration {
			return time.Duration(float64(cost) * float64(servers-1) / interval.Seconds())
		}
		theirs, quick := c[atDefaults].library+each(fetch+stats, fetchInterval), c[at100ms].library+each(fetch+stats, quickInterval)
		ours := c[oursAt].library + c[oursAt].replies + each(calls, time.Second)
		r := row{fmt.Sprintf("CPU per idle second at %d servers, on all of them", servers), short(theirs), short(quick), short(ours), "", true}
		if servers >= 500 { // below that, both cost next to nothing
			r.target, r.met = "below the peer's", ours < theirs
		}
		whole = append(whole, r)
		parts = append(parts,
			row{fmt.Sprintf("of that at %d: the leader's loop", servers), short(c[atDefaults].library), short(c[at100ms].library), short(c[oursAt].library), "", true},
			row{fmt.Sprintf("of that at %d: raft's Stats", servers), short(each(stats, fetchInterval)), short(each(stats, quickInterval)), "0", "", true})
	}
	return append(whole, parts...), nil
}

func costsSideBySide(servers int) (costs [len(contenders)]cost, err error) {
	var (
		all  sync.WaitGroup
		errs [len(contenders)]error
	)
	for c := range contenders {
		all.Go(func() { costs[c], errs[c] = costInProcess(c, servers) })
	}
	all.Wait()
	return costs, errors.Join(errs[:]...)
}

func costInProcess(contender, servers int) (c cost, err error) {
	self, err := os.Executable()
	if err != nil {
		return c, err
	}
	out, err := exec.Command(self, "cpu", strconv.Itoa(contender), strconv.Itoa(servers)).CombinedOutput()
	if err == nil {
		_, err = fmt.Sscan(string(out), &c.library, &c.replies)
	}
	if err != nil {
		return c, fmt.Errorf("measuring CPU at %d servers: %w\n%s", servers, err, out)
	}
	return c, nil
}

// printCost is all that such a process does.
func printCost(contender, servers int) error {
	ctx, clusters, replies := context.Background(), clustersInProcess(contender, servers), new(replier)
	healthy := make([]func() bool, clusters)
	go replies.run()
	for i := range healthy {
		app := newStillApp(servers)
		app.settle(app.members[0].ID, stillTerm, stillIndex)
		r := &stillRaft{members: app.members, stats: map[string]string{"last_log_term": strconv.Itoa(stillTerm)}}
		if contender != oursAt {
			pilot := peer.New(r, app, append([]peer.Option{peer.WithLogger(hclog.NewNullLogger())}, peerOptions[contender]...)...)
			pilot.Start(ctx)
			healthy[i] = func() bool { return pilot.GetState().Healthy }
			continue
		}
		pilot, err := autopilot.New(r, stillDelegate{app}, replies)
		if err != nil {
			return err
		}
		go func() { _ = pilot.Run(ctx) }() // it would then not be healthy
		healthy[i] = func() bool { s, _ := pilot.State(); return s.Healthy }
	}
	time.Sleep(warmUp + time.Second/2)
	began, all, replied := time.Now(), cpu.Used(), replies.used.Load()
	time.Sleep(window)
	each := func(d time.Duration) time.Duration {
		return time.Duration(float64(d) / time.Since(began).Seconds() / float64(clusters))
	}
	forReplies := time.Duration(replies.used.Load() - replied)
	c := cost{each(cpu.Used() - all - forReplies), each(forReplies)}
	for _, isHealthy := range healthy {
		if !isHealthy() {
			return errors.New("the cluster is found unhealthy")
		}
	}
	_, err := fmt.Println(int64(c.library), int64(c.replies))
	return err
}

// A replier is the Monitor of all the clusters in a process. It has a thread of its own, whose CPU time is
// what the replies cost. It runs beside the peer too, with nobody to tell.
type replier struct {
	reporters sync.Map
	used      atomic.Int64
}

func (r *replier) Watch(_ context.Context, reporter autopilot.Reporter) {
	r.reporters.Store(reporter, true)
}

func (r *replier) run() {
	runtime.LockOSThread()
	for range time.Tick(replyInterval) {
		for key := range r.reporters.Range {
			reporter := key.(autopilot.Reporter)
			for _, m := range reporter.Members() {
				reporter.Report(m.ID, m.Address, autopilot.Stats{ID: m.ID, Address: m.Address, Term: stillTerm, LastIndex: stillIndex})
			}
		}
		var used unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used) // it fails only for a bad argument
		r.used.Store(used.Nano())
	}
}
