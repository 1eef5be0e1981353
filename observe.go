package autopilot

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// A view is one leader's picture of the cluster, kept from pass to pass. Only the loop uses it.
type view struct {
	state  State
	tracks []*track // by position in state.Servers

	// lingering has the tracks of servers that are gone while a hook for them still runs.
	lingering map[raft.ServerID]*track

	contacts *contacts
	memory   *memory
	promoter *proposer
	joinHook bool
	asked    func(raft.ServerID) bool // whether Add waits for a server; nil unless joins are on request
	address  raft.ServerAddress       // of the leader's own transport

	reading uint64        // the number of the latest reading
	list    *listing      // the latest good one; nil before the first
	merged  *listing      // the one in state
	members []raft.Server // in raft's order
	edition uint64        // counts the changes of list and members

	log      []logMark
	gap      time.Duration // how long the leader had not looked before this pass, if too long
	deadline time.Time     // when the first answering server turns silent unless it replies
}

// A track is what the leader keeps on one server beside its ServerState.
type track struct {
	contact *contact  // nil for the leader and for non-members
	since   time.Time // silence counts from here at the earliest
	listed  bool
	healthy bool // at the last pass
	reputation
	errands
}

// A logMark is the leader's last index at some time.
type logMark struct {
	at    time.Time
	index uint64
}

func newView(l *leadership, now time.Time) *view {
	v := &view{
		state: State{
			Time: now, Elected: now, lastLeader: l.lastLeader, Term: l.term, Leader: l.id, Config: DefaultConfig(),
			Problem: "waiting for the FSM to catch up and for the Delegate's first answer",
		},
		contacts: l.contacts, memory: &l.memory, promoter: &proposer{Promoter: l.promoter},
		lingering: map[raft.ServerID]*track{}, address: l.address, joinHook: l.joinHook != nil,
	}
	if l.joinsOnRequest {
		v.asked = func(id raft.ServerID) bool { return l.requested(ActionAdd, id) }
	}
	return v
}

// accept takes in a reading of the Delegate. What failed stays as it last was.
func (v *view) accept(r reading) {
	v.reading, v.state.Problem = r.number, r.problem
	if r.config != nil {
		v.state.Config = *r.config
	}
	if r.list != nil {
		v.list = r.list
	}
}

// observe brings the State up to date with raft, the last reading and the replies.
func (v *view) observe(now time.Time, members []raft.Server, lastIndex uint64) *State {
	s := &v.state
	v.noticeGap(now)
	s.Time, s.transfers = now, v.memory.transferBackoff()
	if v.list != v.merged || !sameMembers(members, v.members) {
		v.merge(members)
	}
	v.listen(lastIndex)
	judge(s)
	v.rate()
	return s
}

// noticeGap discounts time in which this process did not run. Raft sent nothing then either, so
// every server looks silent through no fault of its own.
func (v *view) noticeGap(now time.Time) {
	s := &v.state
	// The last pass set its timer by the Config that it had.
	if v.gap = now.Sub(s.Time); v.gap <= 2*v.contacts.Interval() {
		v.gap = 0
		return
	}
	for i, t := range v.tracks {
		srv := &s.Servers[i]
		srv.provenAt = now.Add(s.Config.LastContactThreshold)
		t.since = later(t.since, srv.LastContact).Add(v.gap)
		if srv.Stale {
			srv.StaleSince = srv.StaleSince.Add(v.gap)
		}
	}
}

// merge rebuilds the servers from the list and raft's members, and carries their clocks over.
func (v *view) merge(members []raft.Server) {
	var records []record
	if v.list != nil {
		records = v.list.records
	}
	sorted := sortedByID(members)
	old, oldTracks := v.state.Servers, v.tracks
	servers := make([]ServerState, 0, max(len(records), len(sorted)))
	tracks := make([]*track, 0, cap(servers))

	for len(records)+len(sorted) > 0 {
		var (
			id     raft.ServerID
			listed *record
			member *raft.Server
		)
		if len(records) > 0 && (len(sorted) == 0 || records[0].ID <= sorted[0].ID) {
			id, listed, records = records[0].ID, &records[0], records[1:]
		}
		if len(sorted) > 0 && (listed == nil || sorted[0].ID == id) {
			id, member, sorted = sorted[0].ID, &sorted[0], sorted[1:]
		}
		for len(old) > 0 && old[0].ID < id {
			v.retire(old[0].ID, oldTracks[0])
			old, oldTracks = old[1:], oldTracks[1:]
		}
		if len(old) > 0 && old[0].ID == id {
			servers, tracks = append(servers, old[0]), append(tracks, oldTracks[0])
			old, oldTracks = old[1:], oldTracks[1:]
		} else {
			// A member that was never listed counts as a potential voter: it may be one.
			servers = append(servers, ServerState{Server: Server{ID: id}, NodeType: TypeVoter, Eligible: true})
			servers[len(servers)-1].veteran = v.edition == 0
			tracks = append(tracks, v.newTrack(id))
		}
		v.mergeServer(&servers[len(servers)-1], tracks[len(tracks)-1], listed, member)
	}
	for i, t := range oldTracks {
		v.retire(old[i].ID, t)
	}
	maps.DeleteFunc(v.lingering, func(_ raft.ServerID, t *track) bool { return !t.busy(ActionRemove) })
	v.state.Servers, v.tracks = servers, tracks
	v.merged, v.members = v.list, members
	v.edition++
	v.memory.retain(&v.state)
	v.connect()
}

func (v *view) newTrack(id raft.ServerID) *track {
	t := cmp.Or(v.lingering[id], new(track))
	delete(v.lingering, id)
	t.reputation, t.healthy = v.memory.reputation(id), false
	return t
}

func (v *view) retire(id raft.ServerID, t *track) {
	t.forget()
	v.lingering[id] = t
}

func (v *view) mergeServer(srv *ServerState, t *track, listed *record, member *raft.Server) {
	var address raft.ServerAddress
	switch {
	case member == nil:
		if srv.member() {
			*srv = ServerState{Server: srv.Server}
			t.forget()
		}
		srv.Suffrage = NonMember
	case member.Suffrage == raft.Voter:
		srv.Suffrage, address = Voter, member.Address
	default:
		srv.Suffrage, address = NonVoter, member.Address
	}
	if address != srv.RaftAddress {
		srv.RaftAddress, srv.HealthySince = address, time.Time{}
		t.since = v.state.Time
		srv.provenAt = t.since.Add(v.state.Config.LastContactThreshold)
	}

	t.listed, srv.conflict = listed != nil, listed != nil && listed.conflict
	if listed != nil {
		srv.Server = listed.Server
		v.promoter.classify(srv)
	} else if srv.Address == "" {
		srv.Address = address
	}
}

// connect gives each member its contact, and drops the contacts of those that are gone.
func (v *view) connect() {
	c := v.contacts
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, t := range v.tracks {
		t.contact = nil
		if srv := &v.state.Servers[i]; srv.member() && srv.ID != v.state.Leader {
			t.contact = c.of(endpoint{srv.ID, srv.RaftAddress})
		}
	}
	c.members = slices.DeleteFunc(slices.Clone(v.members), func(m raft.Server) bool { return m.ID == v.state.Leader })
	if len(c.heard) > len(c.members) {
		maps.DeleteFunc(c.heard, func(e endpoint, _ *contact) bool {
			srv := v.state.find(e.id)
			return srv == nil || srv.RaftAddress != e.address
		})
	}
}

// listen turns the replies into facts.
func (v *view) listen(lastIndex uint64) {
	s, c := &v.state, v.contacts
	threshold := s.Config.LastContactThreshold
	floor := min(lastIndex-min(lastIndex, s.Config.MaxTrailingLogs), v.indexOneThresholdAgo(lastIndex))
	var oldest time.Time // of the replies that still count

	c.mu.Lock()
	defer c.mu.Unlock()
	if grown := threshold - c.config.LastContactThreshold; grown != 0 {
		v.rescaleWatch(grown)
	}
	c.config, c.floor, s.identified = s.Config, floor, !c.anonymous
	for i, t := range v.tracks {
		srv, k := &s.Servers[i], t.contact
		srv.unasked = v.asked != nil && !srv.member() && !v.asked(srv.ID)
		if srv.unjoined = v.joinHook && !srv.voter() && !t.join.done; !srv.member() {
			continue
		}
		c.figures(srv, k, s.Time, lastIndex)
		if k == nil {
			srv.Answering, srv.OwnAddress = true, v.address
		} else {
			k.seen = c.verdict(k, s.Time)
			srv.Answering, srv.Lagging, srv.loading = k.seen != silent, k.seen == lagging, k.stats.Loading
			srv.OwnAddress, srv.Usurper = k.stats.Address, c.usurper(k, s.Time)
			if k.broke {
				srv.HealthySince, k.broke = time.Time{}, false
			}
			if !srv.Answering {
				srv.SilentSince = later(t.since, k.at)
			} else if oldest.IsZero() || k.at.Before(oldest) {
				oldest = k.at
			}
		}
		srv.Stale = v.list != nil && !t.listed && !t.released(srv)
		srv.flaps = t.flaps
	}
	v.deadline = oldest.Add(threshold)
}

// rescaleWatch moves the end of each wait for proof when LastContactThreshold changes, as it does
// when a new leader first reads the Config.
func (v *view) rescaleWatch(grown time.Duration) {
	for i := range v.state.Servers {
		if srv := &v.state.Servers[i]; srv.member() {
			srv.provenAt = srv.provenAt.Add(grown)
		}
	}
}

// indexOneThresholdAgo returns what the leader had one LastContactThreshold ago, to within a pulse.
// Under heavy writes every follower is more than MaxTrailingLogs behind, and this shows who keeps up.
func (v *view) indexOneThresholdAgo(lastIndex uint64) uint64 {
	now, c := v.state.Time, &v.state.Config
	if n := len(v.log); n == 0 || now.Sub(v.log[n-1].at) >= c.pulse()/4 {
		v.log = append(v.log, logMark{now, lastIndex})
	}
	for len(v.log) > 1 && now.Sub(v.log[1].at) >= c.LastContactThreshold {
		v.log = slices.Delete(v.log, 0, 1)
	}
	return v.log[0].index
}

// rate holds it against a trusted server that it has lost its health, and forgives in time.
func (v *view) rate() {
	s := &v.state
	for i, t := range v.tracks {
		srv := &s.Servers[i]
		lost := t.healthy && !srv.Healthy
		t.healthy = srv.Healthy
		switch {
		case lost && t.trusted && !s.unproven(srv) && countVotes(s).voters >= s.Config.MinQuorum:
			t.reputation = t.flapped()
		case t.flaps > 0 && srv.Healthy && s.Time.Sub(srv.HealthySince) >= flapLimit:
			t.flaps = 0
		default:
			continue
		}
		v.memory.remember(srv.ID, t.reputation)
	}
}

// settled reports whether the State can be shown. Until the Delegate and the members have had
// their chance to answer, it would say that nothing is healthy.
func (v *view) settled() bool {
	s := &v.state
	if s.Time.Sub(s.Elected) >= s.Config.LastContactThreshold {
		return true
	}
	return v.list != nil && !slices.ContainsFunc(s.Servers, func(srv ServerState) bool { return s.unproven(&srv) })
}

// track returns the track of a server, or nil if the server is gone.
func (v *view) track(id raft.ServerID) *track {
	if i := v.state.index(id); i >= 0 {
		return v.tracks[i]
	}
	return nil
}

// sameMembers is quick in the usual case, where raft hands out the very slice that it did before.
func sameMembers(a, b []raft.Server) bool {
	return len(a) == len(b) && len(a) > 0 && &a[0] == &b[0] || slices.Equal(a, b)
}

func sortedByID(members []raft.Server) []raft.Server {
	return slices.SortedFunc(slices.Values(members), func(a, b raft.Server) int { return cmp.Compare(a.ID, b.ID) })
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
