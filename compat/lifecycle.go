package autopilot

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// ExecutionStatus is where an Autopilot is between Start and the end of Stop.
type ExecutionStatus string

// The statuses, in the order in which they come round.
const (
	NotRunning   ExecutionStatus = "not-running"
	Running      ExecutionStatus = "running"
	ShuttingDown ExecutionStatus = "shutting-down"
)

// A run lasts from Start to the end of Stop.
type run struct {
	ctx  context.Context
	stop context.CancelFunc
	done chan struct{}
}

// Start begins to manage the cluster in the background, until Stop or the end of ctx. It returns
// after the first update, so that GetState has something to show, or after three update intervals.
// A second Start does nothing.
func (a *Autopilot) Start(ctx context.Context) {
	a.mu.Lock()
	last := a.run
	if last != nil && last.ctx.Err() == nil {
		a.mu.Unlock()
		return
	}
	r := &run{done: make(chan struct{})}
	r.ctx, r.stop = context.WithCancel(ctx)
	a.run = r
	a.mu.Unlock()

	updated := make(chan struct{})
	go func() {
		defer close(r.done)
		if last != nil {
			<-last.done
		}
		defer a.watchHeartbeats()()
		var working sync.WaitGroup
		working.Go(func() { a.work(r.ctx) })
		a.update(r.ctx, sync.OnceFunc(func() { close(updated) }))
		working.Wait()
		a.state.Store(nil)
	}()
	select {
	case <-updated:
	case <-r.ctx.Done():
	case <-time.After(3 * a.updateInterval):
	}
}

// Stop ends the work that Start began, and returns a channel that is closed when it is over. That
// waits for a NotifyState under way, and for no raft future.
func (a *Autopilot) Stop() <-chan struct{} {
	r := a.latestRun()
	r.stop()
	return r.done
}

// IsRunning returns the status, and the channel that Stop would.
func (a *Autopilot) IsRunning() (ExecutionStatus, <-chan struct{}) {
	r := a.latestRun()
	select {
	case <-r.done:
		return NotRunning, r.done
	default:
	}
	if r.ctx.Err() != nil {
		return ShuttingDown, r.done
	}
	return Running, r.done
}

// latestRun returns one that is over if there has been none.
func (a *Autopilot) latestRun() *run {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.run == nil {
		a.run = &run{done: make(chan struct{})}
		a.run.ctx, a.run.stop = context.WithCancel(context.Background())
		a.run.stop()
		close(a.run.done)
	}
	return a.run
}

// work runs the core and the sampler until ctx ends.
func (a *Autopilot) work(ctx context.Context) {
	surveyed := make(chan struct{})
	go func() {
		defer close(surveyed)
		a.runSampler(ctx)
	}()
	for ctx.Err() == nil {
		a.runCore(ctx)
	}
	select {
	case <-surveyed:
	case <-time.After(a.updateInterval): // FetchServerStats ignores its context
	}
}

// runCore runs the core until ctx ends. If raft cannot tell the core of a change of leader, it
// returns after each election too, as the core looks for itself when it starts.
func (a *Autopilot) runCore(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if a.polled {
		go func(before leadership) {
			defer cancel()
			for signal.Sleep(ctx, raftPoll) {
				if now := a.leadership(); now != before && now.leader != "" {
					signal.Sleep(ctx, raftPoll/5) // for raft to answer a transfer that has just succeeded
					return
				}
			}
		}(a.leadership())
	}
	if err := a.core.Run(ctx); err != nil {
		a.log.Warn("not managing the cluster", "error", err)
		<-ctx.Done()
	}
}

type leadership struct {
	state  raft.RaftState
	term   uint64
	leader raft.ServerID
}

func (a *Autopilot) leadership() leadership {
	_, leader := a.raft.LeaderWithID()
	return leadership{a.raft.State(), a.raft.CurrentTerm(), leader}
}
