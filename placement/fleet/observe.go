package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/placement"
)

// A leadership is the Controller at work, for one term. It remembers clocks, calls under way and what
// it was last told, and nothing that the next one needs.
type leadership struct {
	*Controller
	term    uint64
	calls   sync.WaitGroup
	applied bool // the control group's FSM has what earlier leaders committed

	now       time.Time
	listed    []placement.Host
	hosts     map[string]Host
	downSince map[string]time.Time // of the hosts that are down, or named by a Roster and not listed
	groups    []*group             // sorted by ID
	avoided   map[string]string    // why every shard avoids a host
	lastPlan  plan

	answering, failing lane
	answers            chan answer // with room for every call in flight
}

// A group is a shard and what is known of its raft group.
type group struct {
	Shard
	view
	voters int // that its tags ask for
	tagErr error

	job            *job
	retries        map[string]call.Backoff // by what failed
	unhealthySince map[raft.ServerID]time.Time
	failures       map[string]failure // by host
}

func newLeadership(c *Controller, term uint64) *leadership {
	return &leadership{Controller: c, term: term, answers: make(chan answer, c.options.MaxStateCalls)}
}

func (l *leadership) leads() bool { return raftops.Leads(l.control, l.term) }

// observe reads all that a pass goes by. Writes that have ended are collected first, so that no
// Roster is older than the last write to it that is taken for done.
func (l *leadership) observe(ctx context.Context) error {
	for _, g := range l.groups {
		g.finishJob()
	}
	if !l.applied {
		if err := l.await(ctx, func() raft.Future { return l.control.Barrier(l.options.CallTimeout) }); err != nil {
			return fmt.Errorf("waiting for the control group's FSM: %w", err)
		}
		l.applied = true
	}
	if err := l.withTimeout(ctx, l.readHosts); err != nil {
		return fmt.Errorf("cannot use the list of hosts: %w", err)
	}
	if err := l.withTimeout(ctx, l.readShards); err != nil {
		return fmt.Errorf("cannot use the list of shards: %w", err)
	}
	l.watchHosts()
	l.readStates(ctx)
	l.now = time.Now()
	l.watchFailures()
	if err := l.await(ctx, l.control.VerifyLeader); err != nil || !l.leads() {
		return fmt.Errorf("confirming that this server leads: %w", cmp.Or(err, raft.ErrLeadershipLost))
	}
	return nil
}

func (l *leadership) withTimeout(ctx context.Context, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, l.options.CallTimeout)
	defer cancel()
	if err := ctx.Err(); err != nil {
		return err
	}
	return f(ctx)
}

func (l *leadership) await(ctx context.Context, future func() raft.Future) error {
	return l.withTimeout(ctx, func(ctx context.Context) error { return raftops.Await(ctx, future) })
}

func (l *leadership) readHosts(ctx context.Context) error {
	hosts, err := l.backend.Hosts(ctx)
	if err != nil {
		return err
	}
	if len(hosts) == 0 {
		return errors.New("it is empty")
	}
	l.listed, l.hosts = nil, make(map[string]Host, len(hosts))
	at := map[raft.ServerAddress]string{}
	for _, h := range hosts {
		if h.Address == "" {
			return fmt.Errorf("host %q has no Address", h.ID)
		}
		if other, taken := at[h.Address]; taken && other != h.ID {
			return fmt.Errorf("hosts %q and %q both have the address %q", other, h.ID, h.Address)
		}
		l.listed, l.hosts[h.ID], at[h.Address] = append(l.listed, h.Host), h, h.ID
	}
	// In another order, the same hosts would be planned again.
	slices.SortFunc(l.listed, func(a, b placement.Host) int { return cmp.Compare(a.ID, b.ID) })
	return nil
}

func (l *leadership) readShards(ctx context.Context) error {
	shards, err := l.backend.Shards(ctx)
	if err != nil {
		return err
	}
	known := make(map[string]*group, len(l.groups))
	for _, g := range l.groups {
		known[g.ID] = g
	}
	l.groups = make([]*group, len(shards))
	for i, s := range shards {
		g := known[s.ID]
		if g == nil {
			g = &group{retries: map[string]call.Backoff{}, failures: map[string]failure{}}
		}
		g.voters, g.tagErr = placement.Shard{ID: s.ID, Tags: s.Tags}.Voters()
		g.Shard, l.groups[i] = s, g
		if g.job != nil {
			g.Roster = g.job.roster
		}
	}
	slices.SortFunc(l.groups, func(a, b *group) int { return cmp.Compare(a.ID, b.ID) })
	return nil
}

// watchHosts keeps the time since which this Controller has seen each host down without a break. It
// wakes the groups on a host that has gone down or come back.
func (l *leadership) watchHosts() {
	since, now := map[string]time.Time{}, time.Now()
	watch := func(id string) {
		if !l.up(id) {
			since[id] = cmp.Or(l.downSince[id], now)
		}
	}
	for id := range l.hosts {
		watch(id)
	}
	for _, g := range l.groups {
		for _, r := range g.Roster.Replicas {
			watch(r.Host)
			if !since[r.Host].Equal(l.downSince[r.Host]) {
				g.wake()
			}
		}
	}
	l.downSince = since
}

func (l *leadership) up(host string) bool {
	h, listed := l.hosts[host]
	return listed && !h.Down
}

// recentlyDown reports whether a host is down, and has not been for DownWait yet.
func (l *leadership) recentlyDown(host string) bool {
	since, down := l.downSince[host]
	return down && l.now.Sub(since) < l.options.DownWait
}

// lost reports whether r's host has been off the list for DownWait.
func (l *leadership) lost(r Replica) bool {
	_, listed := l.hosts[r.Host]
	return !listed && (r.Lost || !l.recentlyDown(r.Host))
}
