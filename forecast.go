package autopilot

import (
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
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
	attempt  forecastAttempt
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
		ready, until := f.try(d)
		switch next := sooner(sooner(d.deadline, until, s.Time), f.stopping.noticed, s.Time); {
		case ready && f.leap(d.step):
		case ready:
			for _, step := range d.steps() {
				step.Number, step.Time = uint64(len(f.Steps)+1), s.Time
				f.Steps = append(f.Steps, step)
				f.apply(step)
			}
		case !next.IsZero():
			s.Time = next
		default:
			f.End, f.NoQuorum = f.end(proposal.Upgrade, f.foresee(s, proposal, d.holds)), countVotes(s).tolerance() < 0
			f.assumeOfTheCourse()
			return nil
		}
	}
	return fmt.Errorf("the Promoter does not settle: it still wants changes after %d steps", len(f.Steps))
}

// apply changes the facts as the step would.
func (f *forecast) apply(step Step) {
	s := &f.state
	i := s.index(step.ID)
	f.attempt, f.stopping.missedChange = forecastAttempt{}, true
	switch srv := &s.Servers[i]; step.Action {
	case ActionAdd, ActionReaddress:
		if !srv.member() {
			srv.Suffrage = NonVoter
		}
		srv.RaftAddress, srv.Usurper = step.Address, ""
		srv.Answering = srv.ID == s.Leader || step.Address == srv.Address && !f.down[srv.ID]
		srv.HealthySince, srv.SilentSince, srv.UnresponsiveSince = time.Time{}, time.Time{}, time.Time{}
	case ActionPromote:
		srv.Suffrage = Voter
	case ActionDemote:
		srv.Suffrage, srv.Demoted = NonVoter, true
	case ActionTransfer:
		if old := s.find(s.Leader); confirmsMove(old) {
			old.fallSilent()
		}
		f.handTo(srv.ID)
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
	f.notice()
	deriveHealth(s)
	e := Election{Time: s.Time, After: len(f.Steps)}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() && srv.Responsive && able(srv) {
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
	f.handTo(e.Candidates[0])
}

// handTo makes a server the leader, with no more than its first observation would tell it: none of the
// last leader's clocks and memories, and no record of a server that is off the list.
func (f *forecast) handTo(leader raft.ServerID) {
	s := &f.state
	f.notice()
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
		srv.Demoted, srv.Flaps, srv.Leaving, srv.HadVote = false, 0, false, false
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
