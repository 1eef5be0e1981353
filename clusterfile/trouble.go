package clusterfile

import (
	"cmp"
	"errors"
	"time"

	"github.com/autopilot/autopilot"
	doc "github.com/autopilot/autopilot/internal/document"
)

// troubleKeys are what a file says of a server's disk and FSM.
func (e *entry) troubleKeys() []doc.Field {
	return []doc.Field{
		doc.Key("stalled", given(&e.stalled, doc.Boolean)),
		doc.Key("disk_hung", doc.Boolean(&e.DiskHung)),
		doc.Key("disk_works", given(&e.diskWorks, doc.Boolean)),
		doc.Key("backlogged", doc.Boolean(&e.Backlogged)),
		doc.Key("replaying", doc.Boolean(&e.Replaying)),
		doc.Key("empty", doc.Boolean(&e.Empty)),
		doc.Key("unprotected", doc.Verbatim(&e.Unprotected)),
		doc.Key("unproven", doc.Boolean(&e.Unproven)),
		doc.Key("backlogged_for", ago(&e.BackloggedSince)),
		doc.Key("unresponsive_for", ago(&e.UnresponsiveSince)),
	}
}

// settleTrouble gives those keys their defaults in s, and refuses what no leader could have seen.
func (e *entry) settleTrouble(s *autopilot.ServerState, leads bool) error {
	s.Stalled = orElse(e.stalled, s.DiskHung)
	s.DiskWorks = orElse(e.diskWorks, heard(s) && !leads && !s.Stalled)
	switch {
	case s.DiskHung && !leads:
		return errors.New("does not lead, and only a leader knows that its disk hangs; use stalled, not disk_hung")
	case s.DiskHung && (!s.Stalled || s.DiskWorks):
		return errors.New("has disk_hung, so it is stalled and its disk does not work; leave out stalled and disk_works")
	case !heard(s) && (s.Stalled || s.Backlogged || s.Unproven || s.DiskWorks):
		return errors.New("is no member that answers at its raft_address, so leave out stalled, backlogged, unproven and disk_works")
	case !heard(s) && (s.Empty || s.Replaying):
		return errors.New("is no member that answers at its raft_address, so leave out empty and replaying")
	case !s.Backlogged && !s.BackloggedSince.IsZero():
		return errors.New("has a backlogged_for but no backlog; set backlogged: true, or leave it out")
	case !unresponsive(s) && !s.UnresponsiveSince.IsZero():
		return errors.New("is no member that is silent, lagging or stalled, so leave out unresponsive_for")
	}
	s.BackloggedSince, s.UnresponsiveSince = cmp.Or(s.BackloggedSince, e.since), cmp.Or(s.UnresponsiveSince, e.since)
	return nil
}

func heard(s *autopilot.ServerState) bool { return s.Suffrage != autopilot.NonMember && s.Answering }

func unresponsive(s *autopilot.ServerState) bool {
	return s.Suffrage != autopilot.NonMember && (!s.Answering || s.Lagging || s.Stalled || s.DiskHung)
}

// leaderDiskHangs reports whether DiskWorks means anything: no other leader asks.
func leaderDiskHangs(s *autopilot.State) bool {
	leader, _ := s.Server(s.Leader)
	return leader.DiskHung
}

// trouble is those keys as Marshal writes them.
type trouble struct {
	Stalled         bool   `json:"stalled,omitempty"`
	DiskHung        bool   `json:"disk_hung,omitempty"`
	DiskWorks       *bool  `json:"disk_works,omitempty"`
	Backlogged      bool   `json:"backlogged,omitempty"`
	Replaying       bool   `json:"replaying,omitempty"`
	Empty           bool   `json:"empty,omitempty"`
	Unprotected     string `json:"unprotected,omitempty"`
	Unproven        bool   `json:"unproven,omitempty"`
	BackloggedFor   string `json:"backlogged_for,omitempty"`
	UnresponsiveFor string `json:"unresponsive_for,omitempty"`
}

// exportTrouble leaves out a clock that began at since, which is what "for" says.
func exportTrouble(s *autopilot.State, srv *autopilot.ServerState, since time.Time) (t trouble) {
	clock := func(began time.Time) string {
		began = cmp.Or(began, s.Time)
		if began.Equal(since) {
			return ""
		}
		return age(s, began)
	}
	if unresponsive(srv) {
		t.UnresponsiveFor = clock(cmp.Or(srv.UnresponsiveSince, srv.SilentSince))
	}
	t.Unprotected = srv.Unprotected
	if !heard(srv) {
		return t
	}
	t.Empty, t.Replaying = srv.Empty, srv.Replaying
	t.Stalled, t.DiskHung, t.Unproven = srv.Stalled || srv.DiskHung, srv.DiskHung, srv.Unproven
	t.Backlogged = srv.Backlogged
	if t.Backlogged {
		t.BackloggedFor = clock(srv.BackloggedSince)
	}
	if srv.ID != s.Leader && leaderDiskHangs(s) {
		t.DiskWorks = &srv.DiskWorks
	}
	return t
}
