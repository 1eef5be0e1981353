package clusterfile

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	doc "github.com/autopilot/autopilot/internal/document"
)

func (c *Cluster) readServers(list doc.Value) error {
	ids, addresses := map[raft.ServerID]doc.Value{}, map[raft.ServerAddress]raft.ServerID{}
	err := list.Each(func(v doc.Value) error {
		s, err := c.readServer(v)
		if err != nil {
			return err
		}
		if first, twice := ids[s.ID]; twice {
			return v.Errorf("the ID %q is already that of %s, on line %d", s.ID, first.Path, first.Line)
		}
		if holder, taken := addresses[s.RaftAddress]; taken && s.RaftAddress != "" {
			return v.Errorf("%q and %q cannot both be at %q in raft's configuration; set raft_address, or suffrage: none",
				holder, s.ID, s.RaftAddress)
		}
		ids[s.ID], addresses[s.RaftAddress] = v, s.ID
		c.State.Servers = append(c.State.Servers, s)
		return nil
	})
	slices.SortFunc(c.State.Servers, func(a, b autopilot.ServerState) int { return cmp.Compare(a.ID, b.ID) })
	slices.Sort(c.Down)
	if !leaderMayGoSilent(&c.State) {
		for i := range c.State.Servers {
			c.State.Servers[i].DiskWorks = false
		}
	}
	return err
}

// An entry is one server of a file, with the keys whose defaults follow from others.
type entry struct {
	autopilot.ServerState
	status                            string
	since                             time.Time
	reservation                       autopilot.Reservation
	answering, answeringAtRaftAddress *bool
	stalled, diskWorks                *bool
	ownAddress                        *raft.ServerAddress
}

// pointer reads a key that must be told from its absence.
func pointer[T any](to **T, read func(*T) func(doc.Value) error) func(doc.Value) error {
	return func(v doc.Value) error {
		*to = new(T)
		return read(*to)(v)
	}
}

func orElse[T any](given *T, otherwise T) T { return *cmp.Or(given, &otherwise) }

func (e *entry) read(v doc.Value) error {
	return v.Fields(
		doc.Key("id", doc.Text(&e.ID)),
		doc.Key("suffrage", doc.OneOf(&e.Suffrage, autopilot.Voter, autopilot.NonVoter, autopilot.NonMember)),
		doc.Key("status", doc.OneOf(&e.status, "alive", "unknown", "failed", "left", "stale")),
		doc.Key("answering", pointer(&e.answering, doc.Boolean)),
		doc.Key("lag", doc.Natural(&e.Lag)),
		doc.Key("for", ago(&e.since)),
		doc.Key("address", doc.Text(&e.Address)),
		doc.Key("raft_address", doc.Text(&e.RaftAddress)),
		doc.Key("version", doc.Optional(&e.Version)),
		doc.Key("tags", doc.Tags(&e.Tags)),
		doc.Key("read_replica", doc.Boolean(&e.ReadReplica)),
		doc.Key("drain", doc.Boolean(&e.Drain)),
		doc.Key("leader_priority", doc.Integer(&e.LeaderPriority)),
		doc.Key("reserved_for", relativeTime(&e.reservation.Until, now.Add)),
		doc.Key("reserved_by", doc.Verbatim(&e.reservation.Holder)),

		// What only a running leader knows.
		doc.Key("watched_for", ago(&e.WatchedSince)),
		doc.Key("answering_at_raft_address", pointer(&e.answeringAtRaftAddress, doc.Boolean)),
		doc.Key("own_address", pointer(&e.ownAddress, doc.Optional[raft.ServerAddress])),
		doc.Key("usurper", doc.Text(&e.Usurper)),
		doc.Key("not_found_at", doc.Text(&e.NotFoundAt)),
		doc.Key("lagging", doc.Boolean(&e.Lagging)),
		doc.Key("loading", doc.Boolean(&e.Loading)),
		doc.Key("cannot_load", doc.Boolean(&e.CannotLoad)),
		doc.Key("outpaced", doc.Boolean(&e.Outpaced)),
		doc.Key("term", doc.Natural(&e.Term)),
		doc.Key("last_index", func(v doc.Value) error { e.LastContact = now; return doc.Natural(&e.LastIndex)(v) }),
		doc.Key("list_conflict", doc.Boolean(&e.ListConflict)),
		doc.Key("conflict_address", doc.Text(&e.ConflictAddress)),
		doc.Key("member_before_election", doc.Boolean(&e.MemberBeforeElection)),
		doc.Key("demoted", doc.Boolean(&e.Demoted)),
		doc.Key("reinstated_ago", ago(&e.ReinstatedAt)),
		doc.Key("flaps", func(v doc.Value) error {
			var flaps uint64
			err := doc.Natural(&flaps)(v)
			e.Flaps = uint8(min(flaps, math.MaxUint8)) // far fewer reach the longest stabilization time
			return err
		}),
		doc.Key("awaits_request", doc.Boolean(&e.AwaitsRequest)),
		doc.Key("awaits_join_hook", doc.Boolean(&e.AwaitsJoinHook)),
		doc.Key("leaving", doc.Boolean(&e.Leaving)),
		doc.Key("had_vote", doc.Boolean(&e.HadVote)),

		// Its disk and its FSM.
		doc.Key("stalled", pointer(&e.stalled, doc.Boolean)),
		doc.Key("disk_hung", doc.Boolean(&e.DiskHung)),
		doc.Key("disk_works", pointer(&e.diskWorks, doc.Boolean)),
		doc.Key("slow_disk", doc.Boolean(&e.SlowDisk)),
		doc.Key("backlogged", doc.Boolean(&e.Backlogged)),
		doc.Key("replaying", doc.Boolean(&e.Replaying)),
		doc.Key("empty", doc.Boolean(&e.Empty)),
		doc.Key("unprotected", doc.Verbatim(&e.Unprotected)),
		doc.Key("unproven", doc.Boolean(&e.Unproven)),
		doc.Key("backlogged_for", ago(&e.BackloggedSince)),
		doc.Key("unresponsive_for", ago(&e.UnresponsiveSince)),
	)
}

func (c *Cluster) readServer(v doc.Value) (autopilot.ServerState, error) {
	e := entry{ServerState: autopilot.ServerState{Suffrage: autopilot.Voter, Term: c.State.Term}, status: "alive", since: now.Add(-time.Hour)}
	err := e.read(v)
	s := e.ServerState
	if err != nil {
		return s, err
	}
	s.Stale = e.status == "stale"
	if !s.Stale {
		_ = s.Status.UnmarshalText([]byte(e.status)) // OneOf has checked it
	}
	member, leads := s.Suffrage != autopilot.NonMember, s.ID == c.State.Leader
	s.Address = cmp.Or(s.Address, raft.ServerAddress(s.ID+":8300"))
	if member {
		s.RaftAddress = cmp.Or(s.RaftAddress, s.Address)
	}
	answers := orElse(e.answering, leads || e.status != "failed" && e.status != "left")
	s.Answering = orElse(e.answeringAtRaftAddress, answers && (leads || s.RaftAddress == s.Address))
	s.Lagging = s.Lagging || lags(&c.State, &s)
	switch {
	case s.ID == "":
		return s, v.Errorf(`"id" is missing`)
	case !member && s.Stale:
		return s, v.Errorf("%q is neither listed (status: stale) nor in raft (suffrage: none); leave it out", s.ID)
	case !member && s.RaftAddress != "":
		return s, v.Errorf("%q has a raft_address but is not in raft (suffrage: none)", s.ID)
	case leads && (!answers || !s.Answering || s.Lag > 0 || s.Lagging):
		return s, v.Errorf("%q is the leader, which always answers and has no lag", s.ID)
	case e.answeringAtRaftAddress != nil && (!member || s.RaftAddress == s.Address):
		return s, v.Errorf("%q has no raft_address other than its address; use answering, not answering_at_raft_address", s.ID)
	case e.reservation.Holder != "" && e.reservation.Until.IsZero():
		return s, v.Errorf("%q has a reserved_by, but no reserved_for", s.ID)
	case member && s.AwaitsRequest:
		return s, v.Errorf("%q is in raft already, so it awaits no request; set suffrage: none", s.ID)
	}
	if err := e.checkDiskAndFSM(&s, leads); err != nil {
		return s, v.Errorf("%q %v", s.ID, err)
	}

	s.OwnAddress = orElse(e.ownAddress, defaultOwnAddress(&c.State, &s))
	e.reservation.ID = s.ID
	if !e.reservation.Until.IsZero() {
		c.State.Config.Reserved = append(c.State.Config.Reserved, e.reservation)
	}
	if !answers {
		c.Down = append(c.Down, s.ID)
	}
	s.HealthySince, s.SilentSince, s.StaleSince = e.since, e.since, e.since // Forecast keeps those that apply
	return s, nil
}

// checkDiskAndFSM gives the keys about the disk and the FSM their defaults in s, and refuses what no leader could have seen.
func (e *entry) checkDiskAndFSM(s *autopilot.ServerState, leads bool) error {
	s.Stalled = orElse(e.stalled, s.DiskHung)
	s.DiskWorks = orElse(e.diskWorks, answeringMember(s) && !leads && !s.Stalled)
	switch {
	case s.DiskHung && !leads:
		return errors.New("does not lead, and only a leader knows that its disk hangs; use stalled, not disk_hung")
	case s.DiskHung && (!s.Stalled || s.DiskWorks):
		return errors.New("has disk_hung, so it is stalled and its disk does not work; leave out stalled and disk_works")
	case !answeringMember(s) && (s.Stalled || s.Backlogged || s.Unproven || s.DiskWorks):
		return errors.New("is no member that answers at its raft_address, so leave out stalled, backlogged, unproven and disk_works")
	case !answeringMember(s) && (s.Empty || s.Replaying || s.SlowDisk):
		return errors.New("is no member that answers at its raft_address, so leave out empty, replaying and slow_disk")
	case !s.Backlogged && !s.BackloggedSince.IsZero():
		return errors.New("has a backlogged_for but no backlog; set backlogged: true, or leave it out")
	case !unresponsiveMember(s) && !s.UnresponsiveSince.IsZero():
		return errors.New("is no member that is silent, lagging or stalled, so leave out unresponsive_for")
	}
	s.BackloggedSince, s.UnresponsiveSince = cmp.Or(s.BackloggedSince, e.since), cmp.Or(s.UnresponsiveSince, e.since)
	return nil
}

func answeringMember(s *autopilot.ServerState) bool {
	return s.Suffrage != autopilot.NonMember && s.Answering
}

func unresponsiveMember(s *autopilot.ServerState) bool {
	return s.Suffrage != autopilot.NonMember && (!s.Answering || s.Lagging || s.Stalled || s.DiskHung)
}

// leaderMayGoSilent reports whether DiskWorks means anything: no other leader asks.
func leaderMayGoSilent(s *autopilot.State) bool {
	leader, _ := s.Server(s.Leader)
	return leader.DiskHung || leader.SlowDisk || leader.Stalled && leader.Backlogged
}

// lags reports whether the figures in a file make a server lag.
func lags(s *autopilot.State, srv *autopilot.ServerState) bool {
	confirmedNothing := !srv.LastContact.IsZero() && srv.LastIndex == 0
	return srv.Lag > s.Config.MaxTrailingLogs || srv.Loading || srv.CannotLoad || srv.Outpaced || srv.Empty || srv.Term != s.Term || confirmedNothing
}

func defaultOwnAddress(s *autopilot.State, srv *autopilot.ServerState) raft.ServerAddress {
	if srv.ID == s.Leader {
		return srv.Address
	}
	return ""
}
