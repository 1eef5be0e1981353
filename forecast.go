package autopilot

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/quorum"
)

// Outlook is what will happen to a cluster if nothing else changes.
type Outlook struct {
	// Start is the time of the State that the forecast began with.
	Start time.Time `json:"start"`
	// Steps has every change to come, with the time at which it falls due.
	Steps []Step `json:"steps"`
	// End is the cluster once nothing is left to do or to wait for, with the Holds that remain.
	End State `json:"end"`
	// NoQuorum is true if the responsive voters are no majority at the end. Nobody then leads.
	NoQuorum bool `json:"no_quorum"`
	// Election is set if the voters must elect a leader on the way. Steps and End then show one of its outcomes.
	Election *Election `json:"election,omitempty"`
	// Assumptions say in words what else this forecast cannot know, and what it supposes instead.
	Assumptions []string `json:"assumptions,omitempty"`
}

// An Election is raft's choice of a leader. No forecast can know who wins it or how long it takes, so
// the steps after it are timed as if it took no time, and come later by as much as it does take.
type Election struct {
	// Time is when the last leader falls silent.
	Time time.Time `json:"time"`
	// After is how many of the Steps come before it.
	After int `json:"after"`
	// Candidates are the voters that may win. The Outlook supposes that the first does.
	Candidates []raft.ServerID `json:"candidates"`
	// Otherwise has the Outlook for each other winner, unless there are more than nine candidates.
	Otherwise map[raft.ServerID]Outlook `json:"otherwise,omitempty"`
}

// maxCandidates bounds the work and the size of an Outlook, as each candidate takes a forecast.
const maxCandidates = 9

// Forecast runs the planner on s, jumping from one deadline to the next, until nothing is left to
// do. It is pure, so s may be edited or built by hand. A nil Promoter is the built-in one.
//
// A server answers once it is added or given its new address, unless it is named in down: those
// are silent from s.Time on, and stay listed as they are. A server that is lagging, stalled or
// backlogged stays so, and a pruned one is forgotten. A new leader starts every clock again, as a
// real one does. Proofs succeed, and nobody calls Add.
func Forecast(s State, promoter Promoter, down ...raft.ServerID) (Outlook, error) {
	return ForecastIf(s, promoter, WhatIf{}, down...)
}

// ForecastIf is Forecast after a change that is only supposed.
func ForecastIf(s State, promoter Promoter, w WhatIf, down ...raft.ServerID) (Outlook, error) {
	if promoter == nil {
		promoter = DefaultPromoter{}
	}
	ifElected := func(winner raft.ServerID) (Outlook, error) {
		f := forecast{state: s.clone(), proposer: proposer{Promoter: promoter}, down: map[raft.ServerID]bool{}, winner: winner}
		err := f.suppose(w, down)
		if err == nil {
			err = f.run()
		}
		if err != nil {
			return Outlook{}, fmt.Errorf("forecast: %w", err)
		}
		return f.Outlook, nil
	}
	outlook, err := ifElected("")
	if e := outlook.Election; e != nil && len(e.Candidates) <= maxCandidates {
		e.Otherwise = map[raft.ServerID]Outlook{}
		for _, id := range e.Candidates[1:] {
			e.Otherwise[id], err = ifElected(id)
			if err != nil {
				return Outlook{}, err
			}
		}
	}
	return outlook, err
}

// A forecast is one course of events.
type forecast struct {
	Outlook
	proposer
	state  State
	down   map[raft.ServerID]bool // they answer nowhere, though the leader may have yet to notice
	winner raft.ServerID          // of an election; empty for the first candidate

	stopping stopping

	planned      stepKey // the step that has been planned without a break
	plannedSince time.Time
}

func (f *forecast) run() error {
	s := &f.state
	f.Steps = []Step{}
	if f.down[s.Leader] {
		f.elect(func(srv *ServerState) bool { return !f.down[srv.ID] })
	}
	for limit := 100 + 10*len(s.Servers); len(f.Steps) < limit; {
		f.watchStopping()
		deriveHealth(s)
		proposal := f.propose(s)
		d := reconcile(s, proposal)
		ready, until := f.stepReady(d)
		switch next := sooner(sooner(d.deadline, until, s.Time), f.stopping.noticedAt, s.Time); {
		case ready && f.pruneInBulk(d.step):
		case ready:
			for _, step := range d.steps() {
				step.Number, step.Time = uint64(len(f.Steps)+1), s.Time
				f.Steps = append(f.Steps, step)
				f.apply(step)
			}
		case !next.IsZero():
			s.Time = next
		default:
			f.End, f.NoQuorum = f.end(proposal.Upgrade, f.holdsToShow(s, proposal, d.holds)), countVotes(s).tolerance() < 0
			f.listAssumptions()
			return nil
		}
	}
	return fmt.Errorf("the Promoter does not settle: it still wants changes after %d steps", len(f.Steps))
}

// apply changes the facts as the step would.
func (f *forecast) apply(step Step) {
	s := &f.state
	i := s.index(step.ID)
	f.planned, f.stopping.missedChange = stepKey{}, true
	switch srv := &s.Servers[i]; step.Action {
	case ActionAdd, ActionReaddress:
		if !srv.member() {
			srv.Suffrage = NonVoter
		}
		srv.RaftAddress, srv.Usurper = step.Address, ""
		srv.Answering = srv.ID == s.Leader || step.Address == srv.Address && srv.NotFoundAt != step.Address && !f.down[srv.ID]
		srv.HealthySince, srv.SilentSince, srv.UnresponsiveSince = time.Time{}, time.Time{}, time.Time{}
	case ActionPromote:
		srv.Suffrage, srv.Demoted = Voter, false
		if srv.VoteNeeded {
			srv.ReinstatedAt = s.Time
		}
	case ActionDemote:
		srv.Suffrage, srv.Demoted = NonVoter, true
	case ActionTransfer:
		if old := s.find(s.Leader); unreachableAsFollower(old) {
			old.markSilent()
		}
		f.setLeader(srv.ID)
	case ActionResign:
		f.elect(func(srv *ServerState) bool { return srv.DiskWorks })
	case ActionRemove:
		if srv.Retired && srv.wanted() { // the Delegate is not asked to drop it
			*srv = ServerState{Server: srv.Server, Suffrage: NonMember, NodeType: srv.NodeType, Eligible: srv.Eligible, Warning: srv.Warning}
		} else {
			s.Servers = slices.Delete(s.Servers, i, i+1)
		}
	}
}

// elect replaces a leader that has fallen silent, if the responsive voters that are able to vote are a majority.
func (f *forecast) elect(able func(*ServerState) bool) {
	s := &f.state
	f.noticeStops()
	deriveHealth(s)
	e := Election{Time: s.Time, After: len(f.Steps)}
	for srv := range s.voters {
		if srv.Responsive && able(srv) {
			e.Candidates = append(e.Candidates, srv.ID)
		}
	}
	if len(e.Candidates) < countVotes(s).majority() {
		return
	}
	if i := slices.Index(e.Candidates, f.winner); i > 0 {
		e.Candidates = slices.Concat([]raft.ServerID{f.winner}, e.Candidates[:i], e.Candidates[i+1:])
	}
	f.Election = &e
	f.setLeader(e.Candidates[0])
}

// setLeader makes a server the leader, with no more than its first observation would tell it: none of the
// last leader's clocks and memories, and no record of a server that is off the list. It has seen who voted.
func (f *forecast) setLeader(leader raft.ServerID) {
	s := &f.state
	f.noticeStops()
	s.LastLeader, s.Leader, s.Elected = s.Leader, leader, s.Time
	s.Blocked = slices.DeleteFunc(s.Blocked, func(h Hold) bool { return h.Rule == RuleRetry || h.Rule == RuleLeader })
	for i := range s.Servers {
		srv := &s.Servers[i]
		if !srv.member() {
			continue
		}
		if srv.Stale {
			srv.Server, srv.NodeType, srv.Eligible, srv.Warning = Server{ID: srv.ID, Address: srv.RaftAddress}, TypeVoter, true, ""
		}
		if !srv.Answering {
			srv.LastContact = time.Time{}
		}
		srv.MemberBeforeElection, srv.WatchedSince = true, s.Time
		srv.ReinstatedAt, srv.Flaps, srv.Leaving, srv.HadVote = time.Time{}, 0, false, false
		srv.Unproven, srv.DiskHung, srv.DiskWorks = false, false, false
		for _, clock := range []*time.Time{&srv.HealthySince, &srv.SilentSince, &srv.StaleSince, &srv.UnresponsiveSince, &srv.BackloggedSince} {
			*clock = time.Time{}
		}
	}
}

// end returns the State as a leader would publish it.
func (f *forecast) end(upgrade Upgrade, holds []Hold) State {
	s := f.state
	s.Upgrade, s.Zones, s.Holds, s.Steps = upgrade, listZones(&s), append([]Hold{}, holds...), []Step{}
	s.Risks = listRisks(&s)
	s.Blocked = slices.DeleteFunc(s.Blocked, func(h Hold) bool {
		return h.ID != "" && s.index(h.ID) < 0 || h.endedBy(s.Time)
	})
	return s
}

// WhatIf is a change to suppose in a forecast.
type WhatIf struct {
	// Config replaces the current one, if it is not nil.
	Config *Config
	// Stop has servers that stop now, without a word. The leader notices after LastContactThreshold, and
	// the Delegate comes to list them as failed. If the leader is one, there is an Election.
	Stop []raft.ServerID
	// StayListed supposes instead that the Delegate goes on listing those as it does now. It is implied
	// if the Delegate is a Declarer.
	StayListed bool
	// Add has servers that are listed from now on, and that catch up as soon as they are added. One
	// without an Address gets one that is free.
	Add []Server
}

// ErrCannotAdd means that a server in WhatIf.Add has an invalid record, or an ID that is taken.
var ErrCannotAdd = errors.New("cannot suppose a new server")

// suppose makes the State that the forecast starts from.
func (f *forecast) suppose(w WhatIf, down []raft.ServerID) error {
	s := &f.state
	if w.Config != nil {
		s.Config = w.Config.clone()
	}
	if err := f.prepare(down); err != nil {
		return err
	}
	f.Start = s.Time
	if err := f.stop(w.Stop, w.StayListed); err != nil {
		return err
	}
	return f.addServers(w.Add)
}

func (f *forecast) stop(ids []raft.ServerID, stayListed bool) error {
	s := &f.state
	var falling []raft.ServerID
	for _, id := range sortedSet(ids) {
		srv := s.find(id)
		if srv == nil {
			return fmt.Errorf("server %q: %w", id, ErrUnknownServer)
		}
		f.down[id], f.stopping.noticedAt = true, s.Time.Add(s.Config.LastContactThreshold)
		if srv.Answering {
			falling = append(falling, id)
		}
		if !stayListed && !srv.Stale && srv.Status == StatusAlive {
			f.stopping.failing = append(f.stopping.failing, id)
		}
	}
	if len(f.stopping.failing) > 0 {
		f.assume("The Delegate is taken to list %s as failed in a moment, as a failure detector would. A server that stays listed as alive "+
			"is never pruned, and one that is listed as left is pruned at once.", quorum.List(f.stopping.failing))
	}
	if len(falling) > 1 && !f.down[s.Leader] {
		f.assume("%s are taken to fall silent in the same instant. If not, the first to do so is the first to be replaced or pruned.", quorum.List(falling))
	}
	return nil
}

// addServers lists the servers that are yet to come.
func (f *forecast) addServers(servers []Server) error {
	s := &f.state
	for _, record := range servers {
		record.Address = cmp.Or(record.Address, freeAddress(record.ID))
		srv := ServerState{Server: record.clone(), Suffrage: NonMember}
		at, taken := slices.BinarySearchFunc(s.Servers, srv, compareIDs)
		switch err := f.prepareServer(&srv); {
		case record.ID == "":
			return fmt.Errorf("%w: it has no ID", ErrCannotAdd)
		case err != nil:
			return fmt.Errorf("%w: %w", ErrCannotAdd, err)
		case taken:
			return fmt.Errorf("%w: there already is a server %q", ErrCannotAdd, srv.ID)
		}
		s.Servers = slices.Insert(s.Servers, at, srv)
		f.takeAddress(&srv)
	}
	return nil
}

// takeAddress has a newcomer reply in place of a silent member whose address it has.
func (f *forecast) takeAddress(newcomer *ServerState) {
	for i := range f.state.Servers {
		if old := &f.state.Servers[i]; old.RaftAddress == newcomer.Address && (!old.Answering || f.down[old.ID]) {
			old.Usurper = newcomer.ID
		}
	}
}

// freeAddress stands in for the address of a server that has none yet.
func freeAddress(id raft.ServerID) raft.ServerAddress { return raft.ServerAddress("new/" + id) }

func (f *forecast) assume(format string, args ...any) {
	f.Assumptions = append(f.Assumptions, fmt.Sprintf(format, args...))
}

// listAssumptions names what the Steps and the End rest on.
func (f *forecast) listAssumptions() {
	var vouchedFor, behind []raft.ServerID
	for i := range f.End.Servers {
		switch srv := &f.End.Servers[i]; {
		case !srv.member():
		case !srv.Answering && !srv.Stale && srv.Status == StatusAlive:
			vouchedFor = append(vouchedFor, srv.ID)
		case srv.Answering && (!srv.Responsive || srv.Backlogged):
			behind = append(behind, srv.ID)
		}
	}
	if together := addedTogether(f.Steps); len(together) > 1 {
		f.assume("%s are taken to catch up in the same instant. If not, the first to be stable is the first to get a vote.", quorum.List(together))
	}
	outlasts := func(r Reservation) bool { return f.Election != nil && r.Until.After(f.Election.Time) }
	if slices.ContainsFunc(f.End.Config.Reserved, outlasts) {
		f.assume("A reservation expires by the clock. The steps that wait for that do not wait for the election too, and may overtake others.")
	}
	if len(vouchedFor) > 0 {
		f.assume("The Delegate is taken to go on listing %s as alive. A silent server is pruned only if it does not.", quorum.List(vouchedFor))
	}
	if len(behind) > 0 {
		f.assume("The lag, stall or backlog of %s is taken to last.", quorum.List(behind))
	}
}

// addedTogether returns the servers that are added at the same time as another.
func addedTogether(steps []Step) (ids []raft.ServerID) {
	adds := slices.DeleteFunc(slices.Clone(steps), func(step Step) bool { return step.Action != ActionAdd })
	for i, step := range adds {
		if i > 0 && adds[i-1].Time.Equal(step.Time) || i+1 < len(adds) && adds[i+1].Time.Equal(step.Time) {
			ids = append(ids, step.ID)
		}
	}
	return ids
}

// prepare checks a State that may have been built by hand, and silences the servers that are down.
func (f *forecast) prepare(down []raft.ServerID) error {
	s := &f.state
	if err := s.Config.Validate(); err != nil {
		return fmt.Errorf("invalid Config: %w", err)
	}
	if s.Time.IsZero() {
		return errors.New("the State has no Time")
	}
	slices.SortFunc(s.Servers, compareIDs)
	for i := range s.Servers {
		srv := &s.Servers[i]
		if i > 0 && s.Servers[i-1].ID == srv.ID {
			return fmt.Errorf("server %q appears twice", srv.ID)
		}
		if err := f.prepareServer(srv); err != nil {
			return err
		}
	}
	f.prepareCallbacks()
	for _, id := range down {
		srv := s.find(id)
		if srv == nil {
			return fmt.Errorf("server %q: %w", id, ErrUnknownServer)
		}
		f.down[id] = true
		srv.markSilent()
	}
	switch leader := s.find(s.Leader); {
	case leader == nil || !leader.voter():
		return fmt.Errorf("the leader %q is no voter", s.Leader)
	case f.down[s.Leader]:
		return fmt.Errorf("the leader %q is down: set Leader to the voter that is to follow it", s.Leader)
	default:
		leader.Answering, leader.Lagging, leader.Empty = true, false, false
		return nil
	}
}

func compareIDs(a, b ServerState) int { return cmp.Compare(a.ID, b.ID) }

func (f *forecast) prepareServer(srv *ServerState) error {
	if err := srv.Validate(); err != nil {
		return err
	}
	switch srv.Suffrage {
	case Voter, NonVoter:
		srv.RaftAddress = cmp.Or(srv.RaftAddress, srv.Address)
	case NonMember:
		srv.RaftAddress, srv.Answering, srv.Stale = "", false, false
	default:
		return fmt.Errorf("server %q: suffrage %q is none of %s, %s, %s", srv.ID, srv.Suffrage, Voter, NonVoter, NonMember)
	}
	srv.Stalled = srv.Stalled || srv.DiskHung
	if !srv.Answering && srv.ID != f.state.Leader {
		srv.markSilent()
		srv.UnresponsiveSince = cmp.Or(srv.UnresponsiveSince, srv.SilentSince)
	}
	srv.Lagging = srv.Lagging || srv.Empty
	srv.Replaying = srv.Replaying && srv.Backlogged // without a backlog it ends in a moment
	if !srv.Stale || srv.NodeType == "" {
		classify(f.Promoter, srv)
	}
	srv.Warning = versionWarning(versionText(&f.state.Config, srv))
	return nil
}

// markSilent clears the facts that only a server that answers can have.
func (s *ServerState) markSilent() {
	s.Answering, s.Stalled, s.Backlogged, s.Unproven, s.CannotLoad = false, false, false, false, false
	s.DiskHung, s.DiskWorks, s.Empty, s.Replaying, s.SlowDisk, s.Outpaced = false, false, false, false, false, false
}

// prepareCallbacks supposes that a call to the application or a proof that is failing or stuck stays
// so, and that any other succeeds.
func (f *forecast) prepareCallbacks() {
	s, blocked := &f.state, map[raft.ServerID]bool{}
	slices.SortStableFunc(s.Blocked, compareHolds)
	for i, h := range s.Blocked {
		blocked[h.ID] = true
		if h.Rule != RuleRetry && h.Rule != RuleLeader {
			s.Blocked[i].Until = time.Time{}
		}
	}
	for i := range s.Servers {
		srv := &s.Servers[i]
		srv.AwaitsJoinHook = srv.AwaitsJoinHook && blocked[srv.ID]
		srv.Unproven = srv.Unproven && (srv.Lagging || srv.Stalled) // only a transfer goes by it, after a proof of its own
	}
}

// stopping is the time between a supposed stop and the leader's noticing it. The leader goes on planning
// with the servers that have stopped, and only a proof shows that something is amiss.
type stopping struct {
	noticedAt    time.Time       // when it ends; zero once it has
	failing      []raft.ServerID // the Delegate lists them as failed from then on
	proof        proof           // the first to be committed without them
	missedChange bool            // raft's configuration has changed without them
}

// stepReady reports whether a decision's step is made now and, if not, when to look again at the latest. It
// waits as the executor does, with servers that reply and store at once unless they are down.
func (f *forecast) stepReady(d decision) (ready bool, until time.Time) {
	s := &f.state
	if d.key() != f.planned {
		f.planned, f.plannedSince = d.key(), s.Time
	}
	if d.step.Action == "" || f.down[s.Leader] {
		return false, until
	}
	up := func(srv *ServerState) bool { return srv.Responsive && !f.down[srv.ID] }
	hasConfig := func(srv *ServerState) bool { return !f.stopping.missedChange || up(srv) }
	m, e := f.planned.move(s), evidence{since: f.plannedSince, confirms: up, hasConfig: hasConfig}
	ready, until = e.shortWaitsOver(s, m)
	if f.stopping.noticedAt.IsZero() {
		return ready, until // the guard has gone by the truth, so the proof succeeds
	}
	if p := &f.stopping.proof; p.committed.IsZero() && m.needsProof() && majorityOf(s, up) {
		p.committed = s.Time
	}
	return ready && m.backedBy(s, e.confirms), until // even a step that needs no proof must commit
}

// watchStopping gives the servers that have stopped the facts that the leader has found by now.
func (f *forecast) watchStopping() {
	s, w := &f.state, &f.stopping
	if !s.Time.Before(w.noticedAt) {
		f.noticeStops()
		return
	}
	for id := range f.down {
		if srv := s.find(id); srv != nil && srv.Answering && w.proof.late(s, srv) {
			srv.Unproven = true
		}
	}
}

// noticeStops has the leader and the Delegate find the stopped servers silent.
func (f *forecast) noticeStops() {
	if f.stopping.noticedAt.IsZero() {
		return
	}
	for i := range f.state.Servers {
		if srv := &f.state.Servers[i]; f.down[srv.ID] && srv.Answering {
			srv.markSilent()
			srv.SilentSince = f.Start
		}
	}
	for _, id := range f.stopping.failing {
		if srv := f.state.find(id); srv != nil {
			srv.Status = StatusFailed
		}
	}
	f.stopping = stopping{}
}

// A pass for each of thousands of failed non-voters would take the square of their number. So a forecast
// guesses a run of such removals, and has the planner confirm its last. It finds what the passes would:
// the built-in Promoter does not change its mind and change it back as dead non-voters go.

// minBulk is about as many passes as pruneInBulk costs.
const minBulk = 8

// pruneInBulk takes all but the last of the removals that the planner's step begins. It reports whether there were any.
func (f *forecast) pruneInBulk(step Step) bool {
	if !f.builtIn || !f.stopping.noticedAt.IsZero() || step.Action != ActionRemove || !prunableNonVoter(f.state.find(step.ID)) {
		return false
	}
	for run := f.guessRemovals(); len(run) >= minBulk && run[0].ID == step.ID; run = run[:len(run)/2] {
		taken, last := run[:len(run)-1], run[len(run)-1]
		after := f.state.withoutServersOf(taken)
		after.Time = last.Time
		if next := f.plan(&after).step; next.Action != last.Action || next.ID != last.ID {
			continue
		}
		for _, step := range taken {
			step.Number = uint64(len(f.Steps) + 1)
			f.Steps = append(f.Steps, step)
		}
		f.state, f.planned = after, stepKey{}
		return true
	}
	return false
}

func (f *forecast) plan(s *State) decision {
	deriveHealth(s)
	return reconcile(s, f.propose(s))
}

// prunableNonVoter reports whether srv is a silent non-voter that is on its way to being pruned.
func prunableNonVoter(srv *ServerState) bool {
	return pruneClass(srv) > 0 && !srv.voter() && !srv.HadVote && !srv.Answering && !srv.Superseded && !srv.Retired && !srv.claimsAddress()
}

// guessRemovals returns the removals of silent non-voters that the guard allows before anything else is due.
func (f *forecast) guessRemovals() (run []Step) {
	type removal struct {
		move
		due time.Time
	}
	s := f.state
	p := newPlanner(&s, f.propose(&s))
	var queue []removal
	for i := range s.Servers {
		// These two rules hold no less once others have gone.
		if m := (move{action: ActionRemove, server: &s.Servers[i]}); pruneClass(m.server) > 0 && p.minQuorum(m)+p.stillAnswering(m) == "" {
			end, _ := p.graceEnd(m)
			queue = append(queue, removal{m, later(s.Time, end)})
		}
	}
	slices.SortStableFunc(queue, func(a, b removal) int { return cmp.Or(a.due.Compare(b.due), pruningOrder(a.server, b.server)) })
	for _, r := range queue {
		s.Time = r.due
		if _, held := p.firstHold(r.move); held || !prunableNonVoter(r.server) {
			break
		}
		p.countAsRemoved(r.move)
		run = append(run, Step{Time: r.due, Action: ActionRemove, ID: r.server.ID, Reason: whyPruned(&s.Config, r.server)})
	}
	if len(run) < minBulk {
		return nil
	}
	others := f.state.withoutServersOf(run)
	horizon := f.plan(&others).deadline
	return slices.DeleteFunc(run, func(step Step) bool { return !horizon.IsZero() && step.Time.After(horizon) })
}

// withoutServersOf returns s as it is once the servers of some steps have gone.
func (s *State) withoutServersOf(steps []Step) State {
	gone := make(map[raft.ServerID]bool, len(steps))
	for _, step := range steps {
		gone[step.ID] = true
	}
	after := *s
	after.Servers = slices.DeleteFunc(slices.Clone(s.Servers), func(srv ServerState) bool { return gone[srv.ID] })
	return after
}

// holdsToShow returns a decision's Holds as they are to be shown. The planner notes every wait, whether or not a
// step will follow it, and whoever reads a countdown expects the step. It decides nothing.
func (p *proposer) holdsToShow(s *State, proposal Proposal, holds []Hold) []Hold {
	if len(holds) == 0 {
		return holds
	}
	var stabilizing, unready []int // positions in s.Servers, of non-voters with a StableAt and without
	var graces []*Hold
	// With potential voters to spare for every Hold, the guard keeps no non-voter that has failed.
	enoughToSpare := newVoterRegistry(s).potential-len(holds) >= s.Config.MinQuorum
	i := -1
	for n := range holds {
		h := &holds[n]
		i = s.indexAfter(i, h.ID)
		if i < 0 {
			continue
		}
		switch srv := &s.Servers[i]; {
		case awaitsStability(h) && srv.StableAt.IsZero():
			unready = append(unready, i)
		case awaitsStability(h):
			stabilizing = append(stabilizing, i)
		case h.Action == ActionRemove && h.Rule == RuleGrace && !srv.Retired && (!enoughToSpare || srv.voter() || srv.Stale):
			graces = append(graces, h)
		}
		if s.countsFromElection(&s.Servers[i], h) {
			h.Reason += ", counted from this leader's election"
		}
	}
	if len(stabilizing)+len(unready)+len(graces) == 0 {
		return holds
	}

	future, wanted := *s, make([]bool, len(s.Servers))
	p.supposed = append(p.supposed[:0], s.Servers...)
	future.Servers = p.supposed
	future.supposeVotes(proposal, wanted)
	for _, group := range byStableAt(s, stabilizing) {
		p.supposeStable(&future, group, wanted)
	}
	explainLastingHolds(&future, graces) // before the unready get votes, which they may never do
	p.supposeStable(&future, unready, wanted)
	return slices.DeleteFunc(holds, func(h Hold) bool {
		i = s.indexAfter(i, h.ID)
		return awaitsStability(&h) && !wanted[i]
	})
}

func awaitsStability(h *Hold) bool { return h.Action == ActionPromote && h.Rule == RuleNotStable }

// countsFromElection reports whether h waits on a clock that began only when this leader did.
func (s *State) countsFromElection(srv *ServerState, h *Hold) bool {
	var since time.Time
	switch {
	case h.Until.IsZero() || !srv.MemberBeforeElection || s.watchedTooBriefly(srv) && h.Until.Equal(s.watchedEnoughAt(srv)):
		return false
	case awaitsStability(h):
		since = srv.HealthySince
	case h.Action == ActionRemove && h.Rule == RuleGrace:
		since = cmp.Or(srv.StaleSince, srv.SilentSince)
	case h.Action == ActionDemote && h.Rule == RuleGrace:
		since = srv.UnresponsiveSince
	}
	return !since.IsZero() && since.Sub(s.Elected) < s.Config.LastContactThreshold
}

// supposeVotes gives the votes as proposed, in a State that is only supposed, and marks the servers that get one.
func (s *State) supposeVotes(proposal Proposal, wanted []bool) {
	for srv := range s.voters {
		if srv.ID != s.Leader {
			srv.Suffrage = NonVoter
		}
	}
	i := -1
	for _, id := range proposal.Voters {
		i = s.indexAfter(i, id)
		if i < 0 {
			continue
		}
		wanted[i] = true
		if s.Servers[i].member() {
			s.Servers[i].Suffrage = Voter
		}
	}
}

// byStableAt groups servers in the order in which they become stable, as the first may take the only vote
// there is. Each group costs every pass a proposal, so the last of a few has all that are left.
func byStableAt(s *State, servers []int) (groups [][]int) {
	const most = 4
	at := func(i int) time.Time { return s.Servers[i].StableAt }
	slices.SortFunc(servers, func(a, b int) int { return at(a).Compare(at(b)) })
	for len(servers) > 0 {
		n := slices.IndexFunc(servers, func(i int) bool { return at(i).After(at(servers[0])) })
		if n < 0 || len(groups) == most-1 {
			n = len(servers)
		}
		groups, servers = append(groups, servers[:n]), servers[n:]
	}
	return groups
}

// supposeStable grants what the Promoter would propose if nothing had been wrong with these servers for a long time.
func (p *proposer) supposeStable(future *State, servers []int, wanted []bool) {
	if !slices.ContainsFunc(servers, func(i int) bool { return !wanted[i] }) {
		return
	}
	for _, i := range servers {
		srv := &future.Servers[i]
		srv.Answering, srv.Lagging, srv.Stalled, srv.Backlogged, srv.AwaitsJoinHook, srv.Leaving = true, false, false, false, false, false
		srv.Empty, srv.Replaying = false, false
		srv.HealthySince = future.Time.Add(-max(flapLimit, future.Config.ServerStabilizationTime))
	}
	deriveHealth(future)
	future.supposeVotes(p.propose(future), wanted)
}

// explainLastingHolds takes the end off each grace after which the guard will keep the server, and says so
// instead. Each removal that it allows leaves less room for the next.
func explainLastingHolds(future *State, graces []*Hold) {
	if len(graces) == 0 {
		return
	}
	slices.SortStableFunc(graces, func(a, b *Hold) int {
		if c := a.Until.Compare(b.Until); c != 0 {
			return c
		}
		return pruningOrder(future.find(a.ID), future.find(b.ID))
	})
	r := newVoterRegistry(future)
	r.nextVoter = func() *ServerState { return nil } // all that are to get a vote have it
	for _, h := range graces {
		m := move{action: ActionRemove, server: future.find(h.ID)}
		if rule, reason := r.lastingHold(m); reason != "" {
			h.Reason, h.Until = fmt.Sprintf("%s, and after that %s will keep it: %s", h.Reason, rule, reason), time.Time{}
			continue
		}
		r.countAsRemoved(m)
	}
}

// lastingHold returns the first rule after the grace that holds m, of those that no time mends.
func (r *voterRegistry) lastingHold(m move) (Rule, string) {
	if reason := r.listDoubt(m); reason != "" {
		return RuleListDoubt, reason
	}
	return RuleMinQuorum, r.minQuorum(m)
}
