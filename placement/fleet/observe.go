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

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/placement"
)

// A leadership is the Controller at work, for one term. It remembers only clocks and calls under way.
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
	lastPlan  plan
}

// A group is a shard and what is known of its raft group.
type group struct {
	Shard
	reading chan reading // a call to State that is under way
	job     *job
	retries map[string]call.Backoff // by what failed

	state           *autopilot.State // as read for this pass; nil if nobody leads or has answered
	previousState   *autopilot.State // the last one before, while a replica is being removed
	stateErr        error
	leaderlessSince time.Time
	leader          string // the host that led last
}

type reading struct {
	state autopilot.State
	err   error
}

func newLeadership(c *Controller, term uint64) *leadership {
	return &leadership{Controller: c, term: term}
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
	l.readStates(ctx)
	l.now = time.Now()
	l.watchHosts()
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
			g = &group{retries: map[string]call.Backoff{}}
		}
		if g.Shard, l.groups[i] = s, g; g.job != nil {
			g.Roster = g.job.roster
		}
	}
	slices.SortFunc(l.groups, func(a, b *group) int { return cmp.Compare(a.ID, b.ID) })
	return nil
}

var errNoAnswerYet = errors.New("it has not answered yet")

// readStates asks every group that is not being written to. One that takes longer than the
// Interval holds up no other, and its answer serves a later pass.
func (l *leadership) readStates(ctx context.Context) {
	for _, g := range l.groups {
		if g.Roster.Revision > 0 && g.job == nil && g.reading == nil {
			id, answer := g.ID, make(chan reading, 1)
			g.reading = answer
			l.calls.Go(func() {
				var r reading
				r.err = l.withTimeout(ctx, func(ctx context.Context) (err error) {
					r.state, err = l.backend.State(ctx, id)
					return err
				})
				answer <- r
			})
		}
	}
	waiting, cancel := context.WithTimeout(ctx, l.options.Interval)
	defer cancel()
	for _, g := range l.groups {
		if g.reading == nil || g.job != nil {
			continue
		}
		r := reading{err: errNoAnswerYet}
		select {
		case r = <-g.reading:
			g.reading = nil
		case <-waiting.Done():
			if len(g.reading) > 0 {
				r, g.reading = <-g.reading, nil
			}
		}
		g.accept(r)
	}
}

func (g *group) accept(r reading) {
	if g.previousState = cmp.Or(g.state, g.previousState); !slices.ContainsFunc(g.Roster.Replicas, Replica.retired) {
		g.previousState = nil
	}
	if g.state, g.stateErr = nil, r.err; r.err == nil && !majorityIs(&r.state, func(s autopilot.ServerState) bool { return s.Responsive }) {
		g.stateErr = errors.New("no majority of its voters is responsive")
	}
	if g.stateErr != nil {
		if g.leaderlessSince.IsZero() {
			g.leaderlessSince = time.Now()
		}
		return
	}
	g.state, g.leaderlessSince = &r.state, time.Time{}
	for _, replica := range g.Roster.Replicas {
		if replica.ID == r.state.Leader {
			g.leader = replica.Host
		}
	}
}

// majorityIs reports whether a majority of the voters meet a condition.
func majorityIs(s *autopilot.State, met func(autopilot.ServerState) bool) bool {
	voters, meeting := 0, 0
	for _, srv := range s.Servers {
		if srv.Suffrage != autopilot.Voter {
			continue
		}
		if voters++; met(srv) {
			meeting++
		}
	}
	return meeting >= quorum.Majority(voters)
}

// watchHosts keeps the time since which this Controller has seen each host down without a break.
func (l *leadership) watchHosts() {
	since := map[string]time.Time{}
	watch := func(id string) {
		if !l.up(id) {
			since[id] = cmp.Or(l.downSince[id], l.now)
		}
	}
	for id := range l.hosts {
		watch(id)
	}
	for _, g := range l.groups {
		for _, r := range g.Roster.Replicas {
			watch(r.Host)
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
