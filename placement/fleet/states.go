package fleet

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
)

// A view is what a group has told of itself, and when to ask it again.
type view struct {
	state           *autopilot.State // the last; nil if nobody leads or has answered
	previousState   *autopilot.State // the one before, while a replica is being removed
	stateErr        error
	heard           time.Time // when either was last set
	fresh           bool      // that was for this pass. No write follows from a State that is not.
	leaderlessSince time.Time
	leader          string // the host that led last

	asking     bool
	asked, due time.Time
	rest       time.Duration // between two calls; it doubles while the gist stays the same
	gist       gist
}

type gist struct {
	term    uint64
	healthy bool
}

// wake has the next pass ask.
func (v *view) wake() { v.rest, v.due = 0, time.Time{} }

func (v *view) leaderless() bool {
	return !v.leaderlessSince.IsZero() && v.heard.Sub(v.leaderlessSince) >= electionTime
}

// server returns what the last State has on a replica, if anything.
func (v *view) server(id raft.ServerID) (srv autopilot.ServerState) {
	if v.state != nil {
		srv, _ = v.state.Server(id)
	}
	return srv
}

// A lane is some of the calls to State. Groups that failed to answer have one of their own, so that
// calls that hang cannot keep taking all the room.
type lane struct {
	queue    []*group
	inFlight int
}

type answer struct {
	group *group
	lane  *lane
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
		case a := <-l.answers:
			l.accept(a)
		case <-waiting.Done():
		}
	}
	for len(l.answers) > 0 {
		l.accept(<-l.answers)
	}
	for _, g := range l.groups {
		if g.asking && g.asked.Sub(began) < l.options.Interval/2 {
			g.hear(nil, errNoAnswerYet)
		}
	}
}

// queueStates puts the groups that have been woken before the quiet ones, and then goes by turns.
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
		return cmp.Or(cmp.Compare(min(a.rest, 1), min(b.rest, 1)), a.asked.Compare(b.asked))
	})
	l.answering.queue, l.failing.queue = nil, nil
	for _, g := range due {
		if g.stateErr == nil {
			l.answering.queue = append(l.answering.queue, g)
		} else {
			l.failing.queue = append(l.failing.queue, g)
		}
	}
}

// askStates starts the calls that there is room for, and reports whether any is in flight.
func (l *leadership) askStates(ctx context.Context) bool {
	for l.answering.inFlight+l.failing.inFlight < l.options.MaxStateCalls {
		from := &l.answering
		if len(l.failing.queue) > 0 && 2*l.failing.inFlight < l.options.MaxStateCalls {
			from = &l.failing
		} else if len(from.queue) == 0 {
			break
		}
		a, id := answer{group: from.queue[0], lane: from}, from.queue[0].ID
		from.queue, from.inFlight = from.queue[1:], from.inFlight+1
		a.group.asking, a.group.asked = true, time.Now()
		l.calls.Go(func() {
			a.err = l.withTimeout(ctx, func(ctx context.Context) (err error) {
				a.state, err = l.backend.State(ctx, id)
				return err
			})
			l.answers <- a
		})
	}
	return l.answering.inFlight+l.failing.inFlight > 0
}

// accept takes in an answer, and sets the time of the next call.
func (l *leadership) accept(a answer) {
	g, first, now := a.group, a.group.heard.IsZero(), gist{}
	a.lane.inFlight--
	g.asking = false
	switch {
	case a.err != nil:
		g.hear(nil, a.err)
	case !majorityIs(&a.state, func(s autopilot.ServerState) bool { return s.Responsive }):
		g.hear(nil, errors.New("no majority of its voters is responsive"))
	default:
		g.hear(&a.state, nil)
		now = gist{a.state.Term, a.state.Healthy}
	}

	switch {
	case first && now.healthy: // a new Controller finds most groups at rest
		g.rest = l.options.QuietInterval
	case now != g.gist:
		g.rest = l.options.Interval
	default:
		g.rest = min(max(2*g.rest, l.options.Interval), l.options.QuietInterval)
	}
	// Chance spreads out the groups that were asked together. The pass that finds one due may come an
	// Interval later.
	g.gist, g.due = now, g.asked.Add(g.rest-rand.N(g.rest/2+1)-l.options.Interval)
}

func (g *group) hear(state *autopilot.State, err error) {
	g.previousState = cmp.Or(g.state, g.previousState)
	if !slices.ContainsFunc(g.Roster.Replicas, Replica.retired) {
		g.previousState = nil
	}
	g.state, g.stateErr, g.heard, g.fresh = state, err, time.Now(), true
	if err != nil {
		g.leaderlessSince = cmp.Or(g.leaderlessSince, g.heard)
		return
	}
	g.leaderlessSince = time.Time{}
	for _, replica := range g.Roster.Replicas {
		if replica.ID == state.Leader {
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
		voters++
		if met(srv) {
			meeting++
		}
	}
	return meeting >= quorum.Majority(voters)
}
