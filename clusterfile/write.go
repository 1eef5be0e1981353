package clusterfile

import (
	"cmp"
	"encoding/json"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// Marshal returns a leader's State as a cluster file in JSON, which gives the same forecast as the
// State does. It leaves out the keys that make no difference to that.
func Marshal(s autopilot.State) ([]byte, error) {
	f := file{
		Config: s.Config, Leader: s.Leader, Term: s.Term, LedFor: age(&s, s.Elected),
		LastLeader: s.LastLeader, RepliesIdentified: s.RepliesIdentified, Busy: s.Busy, Problem: s.Problem,
	}
	f.Config.Reserved = nil // each goes with its server
	for i := range s.Servers {
		f.Servers = append(f.Servers, export(&s, &s.Servers[i]))
	}
	for _, h := range s.Blocked {
		b := blockedStep{Action: h.Action, ID: h.ID, Rule: h.Rule, Reason: h.Reason}
		if !h.Until.IsZero() {
			b.EndsIn = max(0, h.Until.Sub(s.Time)).String()
		}
		f.Blocked = append(f.Blocked, b)
	}
	data, err := json.MarshalIndent(f, "", "  ")
	return append(data, '\n'), err
}

type file struct {
	Config            autopilot.Config `json:"config"`
	Leader            raft.ServerID    `json:"leader"`
	Term              uint64           `json:"term,omitempty"`
	LedFor            string           `json:"led_for,omitempty"`
	LastLeader        raft.ServerID    `json:"last_leader,omitempty"`
	RepliesIdentified bool             `json:"replies_identified,omitempty"`
	Busy              bool             `json:"busy,omitempty"`
	Problem           string           `json:"problem,omitempty"`
	Servers           []server         `json:"servers"`
	Blocked           []blockedStep    `json:"blocked,omitempty"`
}

type blockedStep struct {
	Action autopilot.Action `json:"action"`
	ID     raft.ServerID    `json:"id,omitempty"`
	Rule   autopilot.Rule   `json:"rule"`
	Reason string           `json:"reason"`
	EndsIn string           `json:"ends_in,omitempty"`
}

type server struct {
	autopilot.Server
	Status      string             `json:"status"`
	Suffrage    autopilot.Suffrage `json:"suffrage"`
	RaftAddress raft.ServerAddress `json:"raft_address,omitempty"`
	Answering   bool               `json:"answering"`
	Lag         uint64             `json:"lag,omitempty"`
	For         string             `json:"for"`
	ReservedFor string             `json:"reserved_for,omitempty"`
	ReservedBy  string             `json:"reserved_by,omitempty"`

	WatchedFor             string              `json:"watched_for,omitempty"`
	AnsweringAtRaftAddress bool                `json:"answering_at_raft_address,omitempty"`
	OwnAddress             *raft.ServerAddress `json:"own_address,omitempty"`
	Usurper                raft.ServerID       `json:"usurper,omitempty"`
	NotFoundAt             raft.ServerAddress  `json:"not_found_at,omitempty"`
	Lagging                bool                `json:"lagging,omitempty"`
	Loading                bool                `json:"loading,omitempty"`
	CannotLoad             bool                `json:"cannot_load,omitempty"`
	Outpaced               bool                `json:"outpaced,omitempty"`
	Term                   *uint64             `json:"term,omitempty"`
	LastIndex              *uint64             `json:"last_index,omitempty"`
	ListConflict           bool                `json:"list_conflict,omitempty"`
	ConflictAddress        raft.ServerAddress  `json:"conflict_address,omitempty"`
	MemberBeforeElection   bool                `json:"member_before_election,omitempty"`
	Demoted                bool                `json:"demoted,omitempty"`
	ReinstatedAgo          string              `json:"reinstated_ago,omitempty"`
	Flaps                  uint8               `json:"flaps,omitempty"`
	AwaitsRequest          bool                `json:"awaits_request,omitempty"`
	AwaitsJoinHook         bool                `json:"awaits_join_hook,omitempty"`
	Leaving                bool                `json:"leaving,omitempty"`
	HadVote                bool                `json:"had_vote,omitempty"`

	Stalled         bool   `json:"stalled,omitempty"`
	DiskHung        bool   `json:"disk_hung,omitempty"`
	DiskWorks       *bool  `json:"disk_works,omitempty"`
	SlowDisk        bool   `json:"slow_disk,omitempty"`
	Backlogged      bool   `json:"backlogged,omitempty"`
	Replaying       bool   `json:"replaying,omitempty"`
	Empty           bool   `json:"empty,omitempty"`
	Unprotected     string `json:"unprotected,omitempty"`
	Unproven        bool   `json:"unproven,omitempty"`
	BackloggedFor   string `json:"backlogged_for,omitempty"`
	UnresponsiveFor string `json:"unresponsive_for,omitempty"`
}

func export(s *autopilot.State, srv *autopilot.ServerState) server {
	since := cmp.Or(srv.StaleSince, srv.SilentSince, srv.HealthySince, srv.UnresponsiveSince, srv.BackloggedSince, s.Time)
	e := server{
		Server: srv.Server, Status: srv.Status.String(), Suffrage: srv.Suffrage, Answering: srv.Answering,
		For: age(s, since), Usurper: srv.Usurper, NotFoundAt: srv.NotFoundAt, ListConflict: srv.ListConflict, MemberBeforeElection: srv.MemberBeforeElection,
		Demoted: srv.Demoted, Flaps: srv.Flaps, AwaitsRequest: srv.AwaitsRequest, AwaitsJoinHook: srv.AwaitsJoinHook,
		Leaving: srv.Leaving, HadVote: srv.HadVote, ConflictAddress: srv.ConflictAddress,
	}
	for _, r := range s.Config.Reserved {
		if r.ID == srv.ID && r.Until.After(s.Time) {
			e.ReservedFor, e.ReservedBy = r.Until.Sub(s.Time).String(), r.Holder
		}
	}
	if srv.Stale {
		e.Status = "stale"
	}
	if !srv.ReinstatedAt.IsZero() {
		e.ReinstatedAgo = age(s, srv.ReinstatedAt)
	}
	if s.Time.Sub(srv.WatchedSince) < s.Config.LastContactThreshold {
		e.WatchedFor = age(s, srv.WatchedSince)
	}
	if srv.Address != srv.RaftAddress {
		e.setAddresses(s, srv)
	}
	if srv.Lagging {
		e.setLag(s, srv)
	}
	e.setDiskAndFSM(s, srv, since)
	return e
}

// setAddresses is for a server that raft does not have where it is listed. As in a forecast, one
// that is wanted there is taken to answer there.
func (e *server) setAddresses(s *autopilot.State, srv *autopilot.ServerState) {
	e.RaftAddress, e.AnsweringAtRaftAddress = srv.RaftAddress, srv.Answering && srv.ID != s.Leader
	e.Answering = srv.Answering || !srv.Stale && (srv.Status == autopilot.StatusAlive || srv.Status == autopilot.StatusUnknown)
	if srv.OwnAddress != defaultOwnAddress(s, srv) {
		e.OwnAddress = &srv.OwnAddress
	}
}

// setLag writes the figures that tell why a server lags.
func (e *server) setLag(s *autopilot.State, srv *autopilot.ServerState) {
	e.Lag, e.Loading, e.CannotLoad, e.Outpaced, e.Term = srv.Lag, srv.Loading, srv.CannotLoad, srv.Outpaced, &srv.Term
	if !srv.LastContact.IsZero() {
		e.LastIndex = &srv.LastIndex
	}
	e.Lagging = !lags(s, srv) // its figures may be fresher than the verdict
}

// setDiskAndFSM leaves out a clock that began at since, which is what "for" says.
func (e *server) setDiskAndFSM(s *autopilot.State, srv *autopilot.ServerState, since time.Time) {
	clock := func(began time.Time) string {
		began = cmp.Or(began, s.Time)
		if began.Equal(since) {
			return ""
		}
		return age(s, began)
	}
	if unresponsiveMember(srv) {
		e.UnresponsiveFor = clock(cmp.Or(srv.UnresponsiveSince, srv.SilentSince))
	}
	e.Unprotected = srv.Unprotected
	if !answeringMember(srv) {
		return
	}
	e.Empty, e.Replaying, e.SlowDisk = srv.Empty, srv.Replaying, srv.SlowDisk
	e.Stalled, e.DiskHung, e.Unproven = srv.Stalled || srv.DiskHung, srv.DiskHung, srv.Unproven
	e.Backlogged = srv.Backlogged
	if e.Backlogged {
		e.BackloggedFor = clock(srv.BackloggedSince)
	}
	if srv.ID != s.Leader && leaderMayGoSilent(s) {
		e.DiskWorks = &srv.DiskWorks
	}
}

// age returns how long ago something began, exactly, as rounding could change the order of steps.
// It is empty for the zero Time.
func age(s *autopilot.State, since time.Time) string {
	if since.IsZero() {
		return ""
	}
	return max(0, s.Time.Sub(since)).String()
}
