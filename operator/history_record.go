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
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/signal"
)

// A recorder writes down what changes from one State to the next while this server leads, and
// otherwise whether it knows of a leader.
type recorder struct {
	pilot   *autopilot.Autopilot
	self    raft.ServerID
	log     *eventLog
	current func() (autopilot.State, error) // with the latest figures

	turn     chan struct{}   // held for the rest; it waits for raft, and a mutex would stop virtual time
	state    autopilot.State // the last that this server had as the leader
	lastStep uint64
	asLeader conditions  // nil unless it leads
	unsure   bool        // its last State is no ground for a verdict
	kinds    []EventKind // those that it can judge
	merges   uint64      // of the log, when asLeader last inherited from it

	leaderless bool
	own        conditions
	term       uint64 // the last in which it knew of a leader; without pre-votes raft's own runs ahead
}

// unmerged is no count of merges, so that the conditions are inherited anew.
const unmerged = math.MaxUint64

func newRecorder(pilot *autopilot.Autopilot, self raft.ServerID, log *eventLog) *recorder {
	return &recorder{pilot: pilot, self: self, log: log, current: pilot.State, own: conditions{}, turn: make(chan struct{}, 1)}
}

// run records what comes with no new State: that a condition has lasted, and a step that ended the term.
func (r *recorder) run(ctx context.Context) {
	for running := true; running; {
		running = signal.Sleep(ctx, 100*time.Millisecond)
		r.turn <- struct{}{}
		if r.asLeader == nil || !running {
			r.recordSteps(r.pilot.Steps())
		}
		r.recordConditions()
		<-r.turn
	}
}

// catchUp records the steps that no State has brought yet.
func (r *recorder) catchUp() {
	r.turn <- struct{}{}
	defer func() { <-r.turn }()
	if r.state.Term != 0 {
		r.recordSteps(r.pilot.Steps())
	}
}

// observe takes what Subscribe yields.
func (r *recorder) observe(s autopilot.State, err error) {
	r.turn <- struct{}{}
	defer func() { <-r.turn }()
	r.leaderless = errors.Is(err, autopilot.NotLeaderError{})
	if !r.leaderless || r.term == 0 {
		r.term = r.pilot.Standing().Term
	}
	if err != nil {
		r.asLeader = nil
		return
	}
	if s.Term != r.state.Term {
		r.recordElection(s)
	}
	if r.asLeader == nil {
		// Risks and holds follow from the Config and the list, which a new leader may not have yet.
		r.asLeader, r.kinds, r.merges = conditions{}, []EventKind{EventProblem, EventUnhealthy}, unmerged
	}
	if s.Problem == "" && len(r.kinds) < len(leaderConditions) {
		r.kinds, r.merges = leaderConditions, unmerged
	}
	// After an election, or a time in which this process stood still, nobody has had the chance to answer.
	unheard := func(srv autopilot.ServerState) bool {
		return srv.Suffrage != autopilot.NonMember && !srv.Answering && s.Time.Sub(srv.WatchedSince) < s.Config.LastContactThreshold
	}
	if r.unsure = slices.ContainsFunc(s.Servers, unheard); !r.unsure {
		r.asLeader.observe(time.Now(), slices.DeleteFunc(conditionsOf(s, r.state), func(s observation) bool { return !slices.Contains(r.kinds, s.Kind) }))
	}
	r.state = s
	r.recordSteps(s.Steps)
	r.recordConditions()
}

func (r *recorder) recordElection(s autopilot.State) {
	earlier := slices.DeleteFunc(slices.Clone(s.Steps), func(step autopilot.Step) bool { return !step.Time.Before(s.Elected) })
	r.recordSteps(earlier)
	r.state, r.asLeader = autopilot.State{Term: s.Term, Leader: s.Leader}, nil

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
	r.own.observe(now, r.withoutLeader())
	r.log.write(r.term, r.own.due(now, func(time.Time) bool { return true }, r.describeEnd)...)
	if r.asLeader == nil || r.unsure {
		return
	}
	if merges := r.log.mergeCount(); merges != r.merges { // another server may have had more of the earlier terms
		r.merges = merges
		r.asLeader.inherit(r.log.all(), r.state.Term, r.kinds)
	}
	// A leader that is cut off or has been deposed finds everybody else at fault. So a verdict counts only if a
	// majority has answered since, and nothing has changed.
	followed := sync.OnceValue(func() (at time.Time) {
		if s, err := r.current(); err == nil && s.Revision == r.state.Revision {
			at = followedAt(s)
		}
		return at
	})
	confirmed := func(since time.Time) bool { return !followed().IsZero() && !followed().Before(since) }
	r.log.write(r.state.Term, r.asLeader.due(now, confirmed, r.describeEnd)...)
}

// withoutLeader is for voters only, as thousands of others would all say the same.
func (r *recorder) withoutLeader() []observation {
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
	return []observation{{e, minDuration}}
}

// conditionsOf returns what holds in s, which follows last.
func conditionsOf(s, last autopilot.State) (found []observation) {
	if s.Problem != "" {
		found = append(found, observation{Event{Kind: EventProblem, Summary: "the autopilot changes nothing", Reason: s.Problem}, minDuration})
	}
	for _, srv := range s.Servers {
		if srv.Healthy || srv.Suffrage == autopilot.NonMember {
			continue
		}
		// A server that has just been added, or has a new leader, needs a moment to catch up.
		wait := minDuration
		if was, _ := last.Server(srv.ID); was.Healthy || srv.MemberBeforeElection && !srv.Answering {
			wait = moment
		}
		found = append(found, observation{Event{Kind: EventUnhealthy, Servers: []raft.ServerID{srv.ID}, Summary: fmt.Sprintf("%s is unhealthy", srv.ID), Reason: srv.Reason}, wait})
	}
	for _, risk := range s.Risks {
		e := Event{Kind: EventRisk, Risk: risk.Kind, Summary: fmt.Sprintf("the risk %s begins", risk.Kind), Reason: risk.Reason}
		if risk.Kind == autopilot.RiskZoneDown {
			e.Servers = inDownZones(s)
		}
		found = append(found, observation{e, moment})
	}
	for _, h := range s.Holds {
		found = append(found, observation{Event{
			Kind: EventHold, Servers: []raft.ServerID{h.ID}, Action: h.Action, Rule: h.Rule,
			Summary: fmt.Sprintf("%s %s is held by %s", h.Action, h.ID, h.Rule), Reason: h.Reason,
		}, minDuration})
	}
	return found
}

// inDownZones returns the servers that may vote in the zones where none of them works.
func inDownZones(s autopilot.State) (ids []raft.ServerID) {
	up := map[string]bool{"": true}
	for _, srv := range s.Servers {
		up[srv.Zone] = up[srv.Zone] || srv.Eligible && srv.Answering && !srv.Stalled
	}
	for _, srv := range s.Servers {
		if srv.Eligible && !up[srv.Zone] {
			ids = append(ids, srv.ID)
		}
	}
	return ids
}

// describeEnd returns the Summary for the end of the condition that e last showed, and whether it has been mended.
func (r *recorder) describeEnd(e Event) (summary string, mended bool) {
	id := keyOf(e).id
	switch e.Kind {
	case EventUnhealthy:
		if srv, _ := r.state.Server(id); srv.Healthy {
			return fmt.Sprintf("%s is healthy", id), true
		}
		return fmt.Sprintf("%s is no longer a member", id), false
	case EventRisk:
		return r.describeEndOfRisk(e)
	case EventHold:
		return fmt.Sprintf("%s %s is no longer held by %s", e.Action, id, e.Rule), true
	case EventProblem:
		return "the autopilot can make changes again", true
	default:
		if r.leaderless {
			return fmt.Sprintf("%s no longer votes", cmp.Or(id, "a server")), false
		}
		return fmt.Sprintf("%s knows of a leader", cmp.Or(id, "a server")), true
	}
}

func (r *recorder) describeEndOfRisk(e Event) (summary string, mended bool) {
	s := r.state
	works := func(id raft.ServerID) bool { srv, _ := s.Server(id); return srv.Answering && !srv.Stalled }
	voters := s.With(autopilot.Voter)
	responsive := slices.DeleteFunc(slices.Clone(voters), func(id raft.ServerID) bool { srv, _ := s.Server(id); return !srv.Responsive })
	switch {
	case e.Risk == autopilot.RiskZoneHoldsQuorum && len(responsive) < quorum.Majority(len(voters)):
		return "the quorum is lost", false
	case e.Risk == autopilot.RiskZoneDown && len(e.Servers) > 0 && !slices.ContainsFunc(e.Servers, works):
		gone := slices.DeleteFunc(slices.Clone(e.Servers), func(id raft.ServerID) bool {
			srv, known := s.Server(id)
			return known && srv.Suffrage != autopilot.NonMember
		})
		if len(gone) == len(e.Servers) {
			return fmt.Sprintf("the zone that was down is pruned, with %s", quorum.Some(gone)), false
		}
		return fmt.Sprintf("the zone that was down no longer counts as down, though none of %s is back", quorum.Some(e.Servers)), false
	default:
		return fmt.Sprintf("the risk %s ends", e.Risk), true
	}
}

const (
	// minDuration is how long a condition must last to be recorded, if it often passes in a moment.
	minDuration = 5 * time.Second
	// moment is that for the others. A handover or a new voter makes some that last a round trip.
	moment = time.Second
	// A condition that begins so often within flapWindow flaps. Its end is then recorded only after
	// flapQuietTime, which bounds the events that it can cause.
	flapCount, flapWindow, flapQuietTime = 5, 10 * time.Minute, 5 * time.Minute
)

// A conditionKey is what the beginning and the end of a condition have in common.
type conditionKey struct {
	kind   EventKind
	id     raft.ServerID
	action autopilot.Action
	rule   autopilot.Rule
	risk   autopilot.RiskKind
}

func keyOf(e Event) conditionKey {
	key := conditionKey{kind: e.Kind, action: e.Action, rule: e.Rule, risk: e.Risk}
	if len(e.Servers) > 0 && e.Kind != EventRisk {
		key.id = truncate(e.Servers[0])
	}
	return key
}

// leaderConditions are the kinds that a leader records, causes before effects.
var leaderConditions = []EventKind{EventProblem, EventUnhealthy, EventRisk, EventHold}

func compareKeys(a, b conditionKey) int {
	return cmp.Or(cmp.Compare(slices.Index(leaderConditions, a.kind), slices.Index(leaderConditions, b.kind)),
		cmp.Compare(a.id, b.id), cmp.Compare(a.action, b.action), cmp.Compare(a.rule, b.rule), cmp.Compare(a.risk, b.risk))
}

// An observation is a condition that holds, as the Event of its beginning.
type observation struct {
	Event
	wait time.Duration // how long it must last to be recorded
}

type condition struct {
	observation
	present     bool
	changed     time.Time // when present last did
	open        bool      // the history has its beginning, and not its end
	inherited   bool      // from an earlier leader, and not seen by this one
	begins      []time.Time
	recurrences int // while it was open
}

func (c *condition) flaps() bool { return len(c.begins) >= flapCount }

// conditions turns what holds from time to time into the events of beginnings and ends.
type conditions map[conditionKey]*condition

// observe takes all that hold now.
func (cs conditions) observe(now time.Time, observations []observation) {
	seen := map[conditionKey]bool{}
	for _, s := range observations {
		key := keyOf(s.Event)
		if cs[key] == nil {
			cs[key] = new(condition)
		}
		c := cs[key]
		s.Since = c.Since
		if c.present {
			s.wait = min(s.wait, c.wait)
		}
		if !c.present && c.open {
			c.recurrences++
		}
		if !c.present {
			c.present, c.changed = true, now
		}
		c.observation, c.inherited, seen[key] = s, false, true
	}
	for key, c := range cs {
		if c.present && !seen[key] {
			c.present, c.changed = false, now
		}
	}
}

// inherit goes on from what the history has up to a term, so that a new leader repeats no beginning,
// and records the ends that its predecessor did not see.
func (cs conditions) inherit(records []*record, term uint64, kinds []EventKind) {
	seen := map[conditionKey]bool{}
	for _, r := range slices.Backward(records) {
		key := keyOf(r.Event)
		if r.Term > term || seen[key] || !slices.Contains(kinds, r.Kind) {
			continue
		}
		seen[key] = true
		if c := cs[key]; c != nil {
			c.open, c.Since = !r.Ended, r.Since
		} else if !r.Ended {
			cs[key] = &condition{observation: observation{Event: r.Event}, open: true, inherited: true}
		}
	}
}

// due returns the events to record now. A change counts once it is confirmed.
func (cs conditions) due(now time.Time, confirmed func(since time.Time) bool, describeEnd func(Event) (string, bool)) (events []Event) {
	for key, c := range cs {
		if !c.open {
			c.begins = slices.DeleteFunc(c.begins, func(t time.Time) bool { return now.Sub(t) > flapWindow })
		}
		switch age := now.Sub(c.changed); {
		case c.present && !c.open && age >= c.wait && confirmed(c.changed.Add(c.wait/2)):
			events = append(events, c.begin(now))
		case !c.present && c.open && (!c.flaps() || age >= flapQuietTime) && confirmed(c.changed):
			events = append(events, c.end(now, describeEnd))
		case !c.present && !c.open && len(c.begins) == 0:
			delete(cs, key)
		}
	}
	slices.SortFunc(events, func(a, b Event) int { return compareKeys(keyOf(a), keyOf(b)) })
	return events
}

func (c *condition) begin(now time.Time) Event {
	c.open, c.Since, c.begins, c.recurrences = true, c.changed, append(c.begins, now), 0
	e := c.Event
	e.Time = now
	if c.flaps() {
		e.Reason = strings.TrimPrefix(fmt.Sprintf("%s; this flaps, so its end is recorded only once it has been over for %s", e.Reason, flapQuietTime), "; ")
	}
	return e
}

func (c *condition) end(now time.Time, describe func(Event) (string, bool)) Event {
	e := c.Event
	summary, mended := describe(e)
	c.open, e.Time, e.Ended, e.Summary, e.Unmended = false, now, true, summary, !mended
	switch lasted := c.changed.Sub(c.Since); {
	case c.inherited:
		e.Reason = "it was over when this leader first looked"
	case c.flaps():
		e.Reason = fmt.Sprintf("it came back %d more times within %s, and has been over for %s", c.recurrences, rounded(lasted), flapQuietTime)
	case lasted < 0: // another server's clock is ahead
		e.Reason = ""
	default:
		e.Reason = "after " + rounded(lasted).String()
	}
	return e
}

func rounded(d time.Duration) time.Duration {
	if d < time.Second {
		return d.Round(time.Millisecond)
	}
	return d.Round(time.Second)
}
