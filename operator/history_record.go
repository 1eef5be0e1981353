package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// A recorder writes down what changes from one State to the next while this server leads, and
// otherwise whether it knows of a leader.
type recorder struct {
	pilot *autopilot.Autopilot
	self  raft.ServerID
	log   *eventLog

	mu       sync.Mutex
	state    autopilot.State // the last that this server had as the leader
	lastStep uint64
	led      conditions  // nil unless it leads
	kinds    []EventKind // those that it can judge
	merges   uint64      // of the log, when led last inherited from it

	leaderless bool
	own        conditions
	term       uint64 // the last in which it knew of a leader; without pre-votes raft's own runs ahead
}

// never is no count of merges, so that the conditions are inherited anew.
const never = math.MaxUint64

func newRecorder(pilot *autopilot.Autopilot, self raft.ServerID, log *eventLog) *recorder {
	return &recorder{pilot: pilot, self: self, log: log, own: conditions{}}
}

// run records what comes with no new State: that a condition has lasted, and a step that ended the term.
func (r *recorder) run(ctx context.Context) {
	for running := true; running; {
		running = signal.Sleep(ctx, 100*time.Millisecond)
		r.mu.Lock()
		if r.led == nil || !running {
			r.recordSteps(r.pilot.Steps())
		}
		r.recordConditions()
		r.mu.Unlock()
	}
}

// catchUp records the steps that no State has brought yet.
func (r *recorder) catchUp() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.state.Term != 0 {
		r.recordSteps(r.pilot.Steps())
	}
}

// see takes what Subscribe yields.
func (r *recorder) see(s autopilot.State, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.leaderless = errors.Is(err, autopilot.NotLeaderError{})
	if !r.leaderless || r.term == 0 {
		r.term = r.pilot.Standing().Term
	}
	if err != nil {
		r.led = nil
		return
	}
	if s.Term != r.state.Term {
		r.recordElection(s)
	}
	if r.led == nil {
		// Risks and holds follow from the Config and the list, which a new leader may not have yet.
		r.led, r.kinds, r.merges = conditions{}, []EventKind{EventProblem, EventUnhealthy}, never
	}
	if s.Problem == "" && len(r.kinds) < len(leaderConditions) {
		r.kinds, r.merges = leaderConditions, never
	}
	r.led.see(time.Now(), slices.DeleteFunc(conditionsOf(s, r.state), func(s sighting) bool { return !slices.Contains(r.kinds, s.Kind) }))
	r.state = s
	r.recordSteps(s.Steps)
	r.recordConditions()
}

func (r *recorder) recordElection(s autopilot.State) {
	earlier := slices.DeleteFunc(slices.Clone(s.Steps), func(step autopilot.Step) bool { return !step.Time.Before(s.Elected) })
	r.recordSteps(earlier)
	r.state, r.led = autopilot.State{Term: s.Term, Leader: s.Leader}, nil

	// The voters show a step that the last leader did not live to record.
	voters := make([]string, 0, len(s.Servers))
	for _, id := range s.With(autopilot.Voter) {
		voters = append(voters, string(id))
	}
	e := Event{
		Time: s.Elected, Term: s.Term, Kind: EventLeader, Servers: []raft.ServerID{s.Leader}, Summary: fmt.Sprintf("%s leads", s.Leader),
		Reason: fmt.Sprintf("elected in term %d; the voters are %s", s.Term, strings.Join(voters, ", ")),
	}
	if s.LastLeader != "" && s.LastLeader != s.Leader {
		e.Servers, e.Summary = append(e.Servers, s.LastLeader), fmt.Sprintf("%s leads, after %s", s.Leader, s.LastLeader)
	}
	r.log.writeRecords(&record{Event: e}) // an Order of zero is the first of its term
}

// recordSteps takes the last steps of this process. They are of the last term in which it led.
func (r *recorder) recordSteps(steps []autopilot.Step) {
	var events []Event
	for _, step := range steps {
		if step.Number <= r.lastStep {
			continue
		}
		if missed := step.Number - r.lastStep - 1; missed > 0 {
			events = append(events, Event{Time: step.Time, Kind: EventGap, Summary: fmt.Sprintf("%d steps are missing", missed), Reason: "they were taken before they could be recorded"})
		}
		e := Event{Time: step.Time, Kind: EventStep, Action: step.Action, Servers: []raft.ServerID{step.ID}, Summary: fmt.Sprintf("%s %s", step.Action, step.ID), Reason: step.Reason}
		if step.Address != "" {
			e.Summary += " at " + string(step.Address)
		}
		if step.Action == autopilot.ActionTransfer && r.state.Leader != "" {
			e.Servers = append(e.Servers, r.state.Leader)
		}
		events, r.lastStep = append(events, e), step.Number
	}
	r.log.write(cmp.Or(r.state.Term, r.term), events...) // Run may have begun too late to see it lead
}

func (r *recorder) recordConditions() {
	now := time.Now()
	r.own.see(now, r.withoutLeader())
	r.log.write(r.term, r.own.due(now, r.ending)...)
	if r.led == nil {
		return
	}
	if merges := r.log.mergeCount(); merges != r.merges { // another server may have had more of the earlier terms
		r.merges = merges
		r.led.inherit(r.log.all(), r.state.Term, r.kinds)
	}
	r.log.write(r.state.Term, r.led.due(now, r.ending)...)
}

// withoutLeader is for voters only, as thousands of others would all say the same.
func (r *recorder) withoutLeader() []sighting {
	if !r.leaderless {
		return nil
	}
	e := Event{Kind: EventNoLeader, Summary: "a server knows of no leader"}
	if r.self != "" {
		if !slices.ContainsFunc(r.pilot.Members(), func(m raft.Server) bool { return m.ID == r.self && m.Suffrage == raft.Voter }) {
			return nil
		}
		e.Servers, e.Summary = []raft.ServerID{r.self}, fmt.Sprintf("%s knows of no leader", r.self)
	}
	e.Reason = r.pilot.Standing().Reason
	return []sighting{{e, lasting}}
}

// conditionsOf returns what holds in s, which follows last.
func conditionsOf(s, last autopilot.State) (found []sighting) {
	if s.Problem != "" {
		found = append(found, sighting{Event{Kind: EventProblem, Summary: "the autopilot changes nothing", Reason: s.Problem}, lasting})
	}
	for _, srv := range s.Servers {
		if srv.Healthy || srv.Suffrage == autopilot.NonMember {
			continue
		}
		// A server that has just been added, or has a new leader, needs a moment to catch up.
		wait := lasting
		if was, _ := last.Server(srv.ID); was.Healthy || srv.MemberBeforeElection && !srv.Answering {
			wait = 0
		}
		found = append(found, sighting{Event{Kind: EventUnhealthy, Servers: []raft.ServerID{srv.ID}, Summary: fmt.Sprintf("%s is unhealthy", srv.ID), Reason: srv.Reason}, wait})
	}
	for _, risk := range s.Risks {
		found = append(found, sighting{Event: Event{Kind: EventRisk, Risk: risk.Kind, Summary: fmt.Sprintf("the risk %s begins", risk.Kind), Reason: risk.Reason}})
	}
	for _, h := range s.Holds {
		found = append(found, sighting{Event{
			Kind: EventHold, Servers: []raft.ServerID{h.ID}, Action: h.Action, Rule: h.Rule,
			Summary: fmt.Sprintf("%s %s is held by %s", h.Action, h.ID, h.Rule), Reason: h.Reason,
		}, lasting})
	}
	return found
}

// ending returns the Summary for the end of the condition that began with e.
func (r *recorder) ending(e Event) string {
	var id raft.ServerID
	if len(e.Servers) > 0 {
		id = e.Servers[0]
	}
	switch e.Kind {
	case EventUnhealthy:
		if srv, _ := r.state.Server(id); srv.Healthy {
			return fmt.Sprintf("%s is healthy", id)
		}
		return fmt.Sprintf("%s is no longer a member", id)
	case EventRisk:
		return fmt.Sprintf("the risk %s ends", e.Risk)
	case EventHold:
		return fmt.Sprintf("%s %s is no longer held by %s", e.Action, id, e.Rule)
	case EventProblem:
		return "the autopilot can make changes again"
	default:
		return fmt.Sprintf("%s knows of a leader", cmp.Or(id, "a server"))
	}
}
