package autopilot

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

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
		srv.fallSilent()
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
		srv.fallSilent()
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

// fallSilent clears the facts that only a server that answers can have.
func (s *ServerState) fallSilent() {
	s.Answering, s.Stalled, s.Backlogged, s.Unproven, s.CannotLoad = false, false, false, false, false
	s.DiskHung, s.DiskWorks, s.Empty, s.Replaying = false, false, false, false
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
