package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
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

	answering, failing callQueue
	replies            chan stateReply // with room for every call in flight
}

// A group is a shard and what is known of its raft group.
type group struct {
	Shard
	groupState
	voters int // that its tags ask for
	tagErr error

	job            *job
	retries        map[string]call.Backoff // by what failed
	unhealthySince map[raft.ServerID]time.Time
	failures       map[string]failure // by host
}

func newLeadership(c *Controller, term uint64) *leadership {
	return &leadership{Controller: c, term: term, replies: make(chan stateReply, c.options.MaxStateCalls)}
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

// watchHosts keeps the time since which this Controller has seen each host down without a break. The
// groups on a host that has gone down or come back are asked for their State at once.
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
				g.askSoon()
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

// A groupState is what a group has told of itself, and when to ask it again.
type groupState struct {
	state           *autopilot.State // the last; nil if nobody leads or has answered
	previousState   *autopilot.State // the one before, while a replica is being removed
	stateErr        error
	stateTime       time.Time // when either was last set
	fresh           bool      // that was for this pass. No write follows from a State that is not.
	leaderlessSince time.Time
	leader          string // the host that led last

	asking      bool
	asked, due  time.Time
	askInterval time.Duration // between two calls; it doubles while the summary stays the same
	summary     summary
}

// A summary is what must stay the same for a group to be asked less often.
type summary struct {
	term    uint64
	healthy bool
}

// askSoon has the next pass ask.
func (s *groupState) askSoon() { s.askInterval, s.due = 0, time.Time{} }

func (s *groupState) leaderless() bool {
	return !s.leaderlessSince.IsZero() && s.stateTime.Sub(s.leaderlessSince) >= electionTime
}

// server returns what the last State has on a replica, if anything.
func (s *groupState) server(id raft.ServerID) (srv autopilot.ServerState) {
	if s.state != nil {
		srv, _ = s.state.Server(id)
	}
	return srv
}

// A callQueue is some of the calls to State. Groups that failed to answer have one of their own, so that
// calls that hang cannot keep taking all the room.
type callQueue struct {
	groups   []*group
	inFlight int
}

type stateReply struct {
	group *group
	queue *callQueue
	state autopilot.State
	err   error
}

var errNoAnswerYet = errors.New("it has not answered yet")

// readStates asks the groups that are due, for one Interval at most. An answer that comes later
// serves a later pass.
func (l *leadership) readStates(ctx context.Context) {
	began := time.Now()
	l.queueStates(began)
	waiting, cancel := context.WithTimeout(ctx, l.options.Interval)
	defer cancel()
	for waiting.Err() == nil && l.askStates(ctx) {
		select {
		case a := <-l.replies:
			l.takeReply(a)
		case <-waiting.Done():
		}
	}
	for len(l.replies) > 0 {
		l.takeReply(<-l.replies)
	}
	for _, g := range l.groups {
		if g.asking && g.asked.Sub(began) < l.options.Interval/2 {
			g.setState(nil, errNoAnswerYet)
		}
	}
}

// queueStates puts the groups that are to be asked soon before the quiet ones, and then goes by turns.
func (l *leadership) queueStates(now time.Time) {
	var due []*group
	for _, g := range l.groups {
		g.fresh = false
		if g.Roster.Revision > 0 && !g.deleting() && g.job == nil && !g.asking && !now.Before(g.due) {
			due = append(due, g)
		}
	}
	due = l.mostUrgentFirst(due)
	slices.SortStableFunc(due, func(a, b *group) int {
		return cmp.Or(cmp.Compare(min(a.askInterval, 1), min(b.askInterval, 1)), a.asked.Compare(b.asked))
	})
	l.answering.groups, l.failing.groups = nil, nil
	for _, g := range due {
		if g.stateErr == nil {
			l.answering.groups = append(l.answering.groups, g)
		} else {
			l.failing.groups = append(l.failing.groups, g)
		}
	}
}

// askStates starts the calls that there is room for, and reports whether any is in flight.
func (l *leadership) askStates(ctx context.Context) bool {
	for l.answering.inFlight+l.failing.inFlight < l.options.MaxStateCalls {
		from := &l.answering
		if len(l.failing.groups) > 0 && 2*l.failing.inFlight < l.options.MaxStateCalls {
			from = &l.failing
		} else if len(from.groups) == 0 {
			break
		}
		a, id := stateReply{group: from.groups[0], queue: from}, from.groups[0].ID
		from.groups, from.inFlight = from.groups[1:], from.inFlight+1
		a.group.asking, a.group.asked = true, time.Now()
		l.calls.Go(func() {
			a.err = l.withTimeout(ctx, func(ctx context.Context) (err error) {
				a.state, err = l.backend.State(ctx, id)
				return err
			})
			l.replies <- a
		})
	}
	return l.answering.inFlight+l.failing.inFlight > 0
}

// takeReply takes in an answer, and sets the time of the next call.
func (l *leadership) takeReply(a stateReply) {
	g, first, now := a.group, a.group.stateTime.IsZero(), summary{}
	a.queue.inFlight--
	g.asking = false
	switch {
	case a.err != nil:
		g.setState(nil, a.err)
	case !majorityMeets(&a.state, func(s autopilot.ServerState) bool { return s.Responsive }):
		g.setState(nil, errors.New("no majority of its voters is responsive"))
	default:
		g.setState(&a.state, nil)
		now = summary{a.state.Term, a.state.Healthy}
	}

	switch {
	case first && now.healthy: // a new Controller finds most groups at rest
		g.askInterval = l.options.QuietInterval
	case now != g.summary:
		g.askInterval = l.options.Interval
	default:
		g.askInterval = min(max(2*g.askInterval, l.options.Interval), l.options.QuietInterval)
	}
	// Chance spreads out the groups that were asked together. The pass that finds one due may come an
	// Interval later.
	g.summary, g.due = now, g.asked.Add(g.askInterval-rand.N(g.askInterval/2+1)-l.options.Interval)
}

func (g *group) setState(state *autopilot.State, err error) {
	g.previousState = cmp.Or(g.state, g.previousState)
	if !slices.ContainsFunc(g.Roster.Replicas, Replica.beingRemoved) {
		g.previousState = nil
	}
	g.state, g.stateErr, g.stateTime, g.fresh = state, err, time.Now(), true
	if err != nil {
		g.leaderlessSince = cmp.Or(g.leaderlessSince, g.stateTime)
		return
	}
	g.leaderlessSince = time.Time{}
	for _, replica := range g.Roster.Replicas {
		if replica.ID == state.Leader {
			g.leader = replica.Host
		}
	}
}

// majorityMeets reports whether a majority of the voters meet a condition.
func majorityMeets(s *autopilot.State, met func(autopilot.ServerState) bool) bool {
	voters, meeting := 0, 0
	for _, srv := range s.Servers {
		if srv.Suffrage != autopilot.Voter {
			continue
		}
		voters++
		if met(srv) {
			meeting++
		}
	}
	return meeting >= quorum.Majority(voters)
}
