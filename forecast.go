package autopilot

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// Outlook is what will happen to a cluster if nothing else changes.
type Outlook struct {
	// Start is the time of the State that the forecast began with.
	Start time.Time `json:"start"`
	// Steps has every change to come, with its time.
	Steps []Step `json:"steps"`
	// End is the cluster once nothing is left to do or to wait for, with the Holds that remain.
	End State `json:"end"`
	// NoQuorum is true if the responsive voters are no majority at the end. Nobody then leads.
	NoQuorum bool `json:"no_quorum"`
}

// WhatIf is a change to suppose in a forecast.
type WhatIf struct {
	// Config replaces the current one, if it is not nil.
	Config *Config
	// Stop has servers that stop now. If the leader is one, the first responsive voter is taken to
	// be elected in its place, with the leader's clocks.
	Stop []raft.ServerID
}

// Forecast runs the planner on s, jumping from one deadline to the next, until nothing is left to
// do. It is pure, so s may be edited or built by hand. A nil Promoter is the built-in one.
//
// A server answers once it is added or given its new address, unless it is named in down: those
// are silent from s.Time on. A server that is lagging, stalled or backlogged stays so, a removed one is
// forgotten, and clocks run on through a change of leader. Proofs succeed, and nobody calls Add.
func Forecast(s State, promoter Promoter, down ...raft.ServerID) (Outlook, error) {
	if promoter == nil {
		promoter = DefaultPromoter{}
	}
	f := forecast{state: s.clone(), proposer: proposer{Promoter: promoter}, down: map[raft.ServerID]bool{}}
	if err := f.prepare(down); err != nil {
		return Outlook{}, fmt.Errorf("forecast: %w", err)
	}
	out := Outlook{Start: s.Time, Steps: []Step{}}
	for limit := 100 + 10*len(s.Servers); len(out.Steps) < limit; {
		deriveHealth(&f.state)
		proposal := f.propose(&f.state)
		d := reconcile(&f.state, proposal)
		switch {
		case d.step.Action != "":
			for _, step := range d.steps() {
				step.Number, step.Time = uint64(len(out.Steps)+1), f.state.Time
				out.Steps = append(out.Steps, step)
				f.apply(step)
			}
		case !d.deadline.IsZero():
			f.state.Time = d.deadline
		default:
			out.End, out.NoQuorum = f.end(proposal.Upgrade, d.holds), countVotes(&f.state).tolerance() < 0
			return out, nil
		}
	}
	return Outlook{}, fmt.Errorf("forecast: the Promoter does not settle: it still wants changes after %d steps", len(out.Steps))
}

type forecast struct {
	proposer
	state State
	down  map[raft.ServerID]bool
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
	slices.SortFunc(s.Servers, func(a, b ServerState) int { return cmp.Compare(a.ID, b.ID) })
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
		srv.fallSilent()
	}
	switch leader := s.find(s.Leader); {
	case leader == nil || !leader.voter():
		return fmt.Errorf("the leader %q is no voter", s.Leader)
	case f.down[s.Leader]:
		return fmt.Errorf("the leader %q is down: set Leader to the voter that is to follow it", s.Leader)
	default:
		leader.Answering, leader.Lagging = true, false
		return nil
	}
}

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
	if srv.Stalled = srv.Stalled || srv.DiskHung; !srv.Answering && srv.ID != f.state.Leader {
		srv.fallSilent()
		srv.UnresponsiveSince = cmp.Or(srv.UnresponsiveSince, srv.SilentSince)
	}
	if !srv.Stale || srv.NodeType == "" {
		classify(f.Promoter, srv)
	}
	srv.Warning = versionWarning(versionText(&f.state.Config, srv))
	return nil
}

// fallSilent clears the facts that only a server that answers can have.
func (s *ServerState) fallSilent() {
	s.Answering, s.Stalled, s.Backlogged, s.Unproven, s.DiskHung, s.DiskWorks = false, false, false, false, false, false
}

// prepareCallbacks supposes that a call to the application or a proof that is failing or stuck stays
// so, and that any other succeeds.
func (f *forecast) prepareCallbacks() {
	s, blocked := &f.state, map[raft.ServerID]bool{}
	slices.SortStableFunc(s.Blocked, compareHolds)
	for i, h := range s.Blocked {
		if blocked[h.ID] = true; h.Rule != RuleRetry && h.Rule != RuleLeader {
			s.Blocked[i].Until = time.Time{}
		}
	}
	for i := range s.Servers {
		srv := &s.Servers[i]
		srv.AwaitsJoinHook = srv.AwaitsJoinHook && blocked[srv.ID]
	}
}

// apply changes the facts as the step would.
func (f *forecast) apply(step Step) {
	s := &f.state
	i := s.index(step.ID)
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
		s.Leader = srv.ID
	case ActionResign:
		f.elect()
	case ActionRemove:
		s.Servers = slices.Delete(s.Servers, i, i+1)
	}
}

// elect has the first voter whose disk works take over from a leader that has gone silent.
func (f *forecast) elect() {
	s := &f.state
	winner := slices.IndexFunc(s.Servers, func(srv ServerState) bool { return srv.voter() && srv.Responsive && srv.DiskWorks })
	s.Leader = s.Servers[winner].ID
	for i := range s.Servers {
		s.Servers[i].DiskHung, s.Servers[i].DiskWorks = false, false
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
