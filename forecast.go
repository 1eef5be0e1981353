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

// Forecast tells what the autopilot will do if nothing else changes or, while it is paused, what
// it would do once resumed. It returns the errors that State does.
func (a *Autopilot) Forecast() (Outlook, error) { return a.ForecastIf(WhatIf{}) }

// WhatIf is a change to suppose in a forecast.
type WhatIf struct {
	// Config replaces the current one, if it is not nil.
	Config *Config
	// Stop has servers that stop now. If the leader is one, the first responsive voter is taken to
	// be elected in its place, with the leader's clocks.
	Stop []raft.ServerID
}

// ForecastIf is Forecast after a change that is only supposed.
func (a *Autopilot) ForecastIf(w WhatIf) (Outlook, error) {
	s, err := a.State()
	if err != nil {
		return Outlook{}, err
	}
	if w.Config != nil {
		s.Config = *w.Config
	}
	s.Config.Paused = false
	if !slices.Contains(w.Stop, s.Leader) {
		return Forecast(s, a.promoter, w.Stop...)
	}
	for _, srv := range s.Servers {
		if srv.voter() && srv.Responsive && !slices.Contains(w.Stop, srv.ID) {
			s.Leader = srv.ID
			return Forecast(s, a.promoter, w.Stop...)
		}
	}
	s.FailureTolerance, s.Healthy = 0, false
	return Outlook{Start: s.Time, Steps: []Step{}, End: s, NoQuorum: true}, nil
}

// Forecast runs the planner on s, jumping from one deadline to the next, until nothing is left to
// do. It is pure, so s may be edited or built by hand. A nil Promoter is the built-in one.
//
// A server answers once it is added or given its new address, unless it is named in down: those
// are silent from s.Time on. A lagging server stays behind, a removed one is forgotten, and clocks
// run on through a transfer. Nobody calls Add.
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
		judge(&f.state)
		d := reconcile(&f.state, f.propose(&f.state))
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
			f.state.Holds, f.state.Steps, f.state.Zones = append([]Hold{}, d.holds...), []Step{}, listZones(&f.state)
			out.End, out.NoQuorum = f.state, countVotes(&f.state).tolerance() < 0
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
	for _, id := range down {
		srv := s.find(id)
		if srv == nil {
			return fmt.Errorf("server %q: %w", id, ErrUnknownServer)
		}
		f.down[id], srv.Answering = true, false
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
	// A call to the application that is failing or stuck stays so. Any other succeeds.
	if b := srv.block; b == nil {
		srv.unjoined = false
	} else if b.Rule != RuleRetry {
		srv.block = &Hold{Action: b.Action, ID: b.ID, Rule: b.Rule, Reason: b.Reason}
	}
	if !srv.Stale || srv.NodeType == "" {
		f.classify(srv)
	}
	return nil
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
		srv.HealthySince, srv.SilentSince = time.Time{}, time.Time{}
	case ActionPromote:
		srv.Suffrage = Voter
	case ActionDemote:
		srv.Suffrage, srv.demoted = NonVoter, true
	case ActionTransfer:
		if old := s.find(s.Leader); displaced(old) {
			old.Answering = false
		}
		s.Leader = srv.ID
	case ActionRemove:
		s.Servers = slices.Delete(s.Servers, i, i+1)
	}
}
