package autopilot

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/backlog"
	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/contact"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/raftops"
)

// An observation is what the observer hands to the rest of a pass. They do not change its State.
type observation struct {
	state State
	work  []*serverWork // by position in state.Servers

	list              *listing  // the Delegate's latest good one; nil before the first
	reading           uint64    // the number of its latest reading
	readAt            time.Time // when that came
	mayGiveWay        bool      // the leader may have to give way soon
	membershipVersion uint64    // counts the changes of the list and of raft's members
	wasSuspended      bool      // this process stood still for a time since the last pass
	deadline          time.Time // when the first answering server turns silent unless it replies
	leaderIdle        bool      // the leader has written nothing since the last pass, and waits for nothing of its own
}

// workFor returns the work for a server, or nil if the server is gone.
func (o *observation) workFor(id raft.ServerID) *serverWork {
	if i := o.state.index(id); i >= 0 {
		return o.work[i]
	}
	return nil
}

// readLately reports whether the Delegate's word is new enough to take a step on.
func (o *observation) readLately() bool {
	return o.state.Time.Sub(o.readAt) < o.state.Config.LastContactThreshold
}

// readyToPublish reports whether the State can be shown. Until the Delegate and the members have had
// their chance to answer, it would say that nothing is healthy.
func (o *observation) readyToPublish() bool {
	s := &o.state
	if s.Time.Sub(s.Elected) >= s.Config.LastContactThreshold {
		return true
	}
	return o.list != nil && !slices.ContainsFunc(s.Servers, func(srv ServerState) bool { return s.watchedTooBriefly(&srv) })
}

// An observer makes the State of each pass out of raft, the Delegate's answers, the members' replies
// and what this leader remembers. Only the loop uses it.
type observer struct {
	raft           Raft
	address        raft.ServerAddress // of the leader's own transport
	contacts       *contact.Table
	promoter       Promoter
	locator        Locator // nil for most other Monitors
	runner         *call.Runner
	memory         *memory
	requests       *requestQueue
	proof          *proof
	self           leaderWatch
	joinHook       bool // whether there is one
	neverGivesWay  bool
	joinsOnRequest bool
	log            hclog.Logger

	observation
	merged   *listing                      // the list that is in the State
	members  []raft.Server                 // likewise, in raft's order
	sorted   []raft.Server                 // the same by ID
	departed map[raft.ServerID]*serverWork // of servers that are gone while a callback for them still runs
}

// firstObservation is where a new leader starts from.
func firstObservation(leader raftops.Leader, lastLeader raft.ServerID, config Config) observation {
	now := time.Now()
	return observation{state: State{
		Time: now, Elected: now, Term: leader.Term, Leader: leader.ID, LastLeader: lastLeader, Config: config,
		Problem: "waiting for the FSM to catch up and for the Delegate's first answer",
	}}
}

// accept takes in a reading of the Delegate, and reports whether it was asked for or has news. What
// failed stays as it last was.
func (o *observer) accept(r reading) (news bool) {
	news = r.number != o.reading || r.problem != "" || o.state.Problem != "" || r.list != o.list || !r.config.equal(o.state.Config)
	o.reading, o.readAt, o.state.Problem = r.number, time.Now(), r.problem
	if r.config != nil {
		o.acceptConfig(r.config)
	}
	if r.list != nil {
		o.list = r.list
	}
	return news
}

func (o *observer) acceptConfig(c *Config) {
	o.state.Config = *c
	o.memory.noteConfig(c)
}

// observe brings the observation up to date. It is good until the next call.
func (o *observer) observe() *observation {
	members, lastIndex := raftops.Members(o.raft), o.raft.LastIndex()
	o.advanceTo(time.Now())
	if o.list != o.merged || !raftops.SameMembers(members, o.members) {
		o.merge(members)
	}
	othersKeepUp := o.readReplies(lastIndex)
	o.readLeader(lastIndex, othersKeepUp)
	o.readProof()
	o.readWork()
	deriveHealth(&o.state)
	o.locate()
	o.countFlaps()
	o.reviewWork()
	return &o.observation
}

// advanceTo discounts time in which this process did not run, or kept silent. Raft sent nothing then,
// so every server looks silent through no fault of its own.
func (o *observer) advanceTo(now time.Time) {
	s := &o.state
	gap := max(0, now.Sub(later(s.Time, o.contacts.RanUntil())))
	// The last pass set its timer by the Config that it had.
	s.Time, o.wasSuspended = now, gap > 2*o.contacts.Limits().Interval
	if o.wasSuspended {
		o.log.Warn("this process stood still; nobody is demoted for silence until it has watched again", "for", gap)
	} else if !o.self.silent.Load() {
		return
	}
	for i, w := range o.work {
		srv := &s.Servers[i]
		w.silentFrom = later(w.silentFrom, srv.LastContact).Add(gap)
		if srv.member() {
			srv.WatchedSince = now
		}
		for _, since := range []*time.Time{&srv.StaleSince, &srv.UnresponsiveSince, &srv.BackloggedSince} {
			if !since.IsZero() {
				*since = since.Add(gap)
			}
		}
	}
}

// merge rebuilds the servers from the list and raft's members, and carries their clocks and their
// work over. All three are sorted by ID, so one walk does it.
func (o *observer) merge(members []raft.Server) {
	var records []record
	if o.list != nil {
		records = o.list.records
	}
	if !raftops.SameMembers(members, o.members) {
		o.memory.noteVoters(members)
		o.sorted = sortedByID(members)
		o.contacts.SetMembers(slices.DeleteFunc(slices.Clone(o.sorted), func(m raft.Server) bool { return m.ID == o.state.Leader }))
	}
	sorted := o.sorted
	old, oldWork := o.state.Servers, o.work
	servers := make([]ServerState, 0, max(len(records), len(sorted)))
	o.work = make([]*serverWork, 0, cap(servers))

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
			o.dropWork(old[0].ID, oldWork[0])
			old, oldWork = old[1:], oldWork[1:]
		}
		if len(old) > 0 && old[0].ID == id {
			servers, o.work = append(servers, old[0]), append(o.work, oldWork[0])
			old, oldWork = old[1:], oldWork[1:]
		} else {
			// A member that was never listed counts as a potential voter: it may be one.
			servers = append(servers, ServerState{Server: Server{ID: id}, NodeType: TypeVoter, Eligible: true, MemberBeforeElection: o.membershipVersion == 0})
			o.work = append(o.work, o.newWork(id))
		}
		o.mergeServer(&servers[len(servers)-1], o.work[len(servers)-1], listed, member)
	}
	for i, w := range oldWork {
		o.dropWork(old[i].ID, w)
	}
	maps.DeleteFunc(o.departed, func(_ raft.ServerID, w *serverWork) bool { return !w.busy(ActionRemove) })
	o.state.Servers, o.merged, o.members = servers, o.list, members
	o.membershipVersion++
	o.memory.retain(&o.state)
}

// newWork reuses the work of a server that has departed, so that no two callbacks for a server overlap.
func (o *observer) newWork(id raft.ServerID) *serverWork {
	w := cmp.Or(o.departed[id], new(serverWork))
	delete(o.departed, id)
	w.reset()
	w.flapRecord, w.wasHealthy = o.memory.flapRecord(id), false
	return w
}

func (o *observer) dropWork(id raft.ServerID, w *serverWork) {
	w.reset()
	o.departed[id] = w
}

func (o *observer) mergeServer(srv *ServerState, w *serverWork, listed *record, member *raft.Server) {
	var address raft.ServerAddress
	switch {
	case member == nil:
		if srv.member() {
			*srv = ServerState{Server: srv.Server}
			w.reset()
		}
		srv.Suffrage = NonMember
	case member.Suffrage == raft.Voter:
		srv.Suffrage, address = Voter, member.Address
	default:
		srv.Suffrage, address = NonVoter, member.Address
	}
	if address != srv.RaftAddress {
		srv.RaftAddress, srv.HealthySince, srv.UnresponsiveSince = address, time.Time{}, time.Time{}
		srv.WatchedSince, w.silentFrom = o.state.Time, o.state.Time
	}

	srv.Demoted = srv.Suffrage == NonVoter && o.memory.hasVoted(srv.ID)
	w.listed, srv.ListConflict, srv.ConflictAddress = listed != nil, listed != nil && listed.conflict != "", ""
	if listed != nil {
		srv.Server, srv.ConflictAddress = listed.Server, listed.conflict
		classify(o.promoter, srv)
	} else if srv.Address == "" {
		srv.Address = address
	}
}

func classify(c Promoter, srv *ServerState) {
	srv.NodeType = c.NodeType(srv.Server)
	srv.Eligible = c.IsPotentialVoter(srv.NodeType)
}

func sortedByID(members []raft.Server) []raft.Server {
	return slices.SortedFunc(slices.Values(members), func(a, b raft.Server) int { return cmp.Compare(a.ID, b.ID) })
}

// A reporter is the Monitor's side of the table of contacts.
type reporter struct {
	contacts *contact.Table
	own      *atomic.Pointer[string] // the leader's own Stats.Unprotected
}

func (r reporter) Members() []raft.Server  { return r.contacts.Members() }
func (r reporter) Interval() time.Duration { return r.contacts.Limits().Interval }

func (r reporter) Report(id raft.ServerID, address raft.ServerAddress, reply Stats) {
	if id == "" {
		unprotected := reply.Unprotected
		r.own.Store(&unprotected)
		return
	}
	r.contacts.Report(contact.Endpoint{ID: id, Address: address}, contact.Reply(reply))
}

func contactLimits(c Config) contact.Limits {
	return contact.Limits{Silence: c.LastContactThreshold, Stall: c.stallThreshold(), Trailing: c.MaxTrailingLogs, Interval: c.checkInterval()}
}

// readReplies turns the replies into the facts of each member. It reports whether a majority of the
// voters, without the leader, is known to have no backlog.
func (o *observer) readReplies(lastIndex uint64) (othersKeepUp bool) {
	s, voters, keepUp := &o.state, 0, 0
	survey := o.contacts.Survey(s.Time, lastIndex, contactLimits(s.Config))
	s.RepliesIdentified, o.deadline = survey.Identified, survey.Deadline
	others := survey.Members // in the order of s.Servers
	for i, w := range o.work {
		srv := &s.Servers[i]
		if srv.voter() {
			voters++
		}
		switch {
		case !srv.member():
		case srv.ID == s.Leader:
			srv.Answering, srv.OwnAddress = true, o.address
			srv.setFigures(s.Time, s.Term, lastIndex, lastIndex)
		default:
			f := &others[0]
			others = others[1:]
			srv.Answering = f.Verdict != contact.Silent
			srv.Lagging, srv.Loading = srv.Answering && f.Verdict != contact.Responsive, f.Loading
			srv.Stalled, srv.Backlogged = f.Verdict == contact.Stalled, srv.Answering && f.Backlogged
			srv.CannotLoad, srv.Outpaced, w.writeTime = srv.Lagging && f.FailedLoads >= 3, srv.Lagging && f.Outpaced, f.WriteTime
			srv.Empty, srv.Replaying = srv.Answering && f.Empty, srv.Answering && f.Replaying
			srv.DiskWorks = srv.Answering && f.DiskWorks && o.self.checksDisks
			srv.OwnAddress, srv.Usurper, srv.Unprotected = f.Address, f.Usurper, f.Unprotected
			srv.setFigures(f.At, f.Term, f.LastIndex, lastIndex)
			if srv.voter() && !srv.Backlogged && (f.BacklogKnown || !srv.Answering) {
				keepUp++
			}
			if f.Interrupted {
				srv.HealthySince = time.Time{}
			}
			if !srv.Answering {
				srv.SilentSince = later(w.silentFrom, f.At)
			}
		}
	}
	return keepUp >= quorum.Majority(voters)
}

// refreshFigures brings the clock and the figures of a copy of the State up to date, between passes.
func refreshFigures(s *State, contacts *contact.Table, leaderIndex uint64) {
	s.Time = time.Now()
	for i := range s.Servers {
		switch srv := &s.Servers[i]; {
		case !srv.member():
		case srv.ID == s.Leader:
			srv.setFigures(s.Time, s.Term, leaderIndex, leaderIndex)
		default:
			if h, _ := contacts.Latest(contact.Endpoint{ID: srv.ID, Address: srv.RaftAddress}, s.Time); !h.At.IsZero() {
				srv.setFigures(h.At, h.Term, h.LastIndex, leaderIndex)
			} else {
				srv.setFigures(srv.LastContact, srv.Term, srv.LastIndex, leaderIndex)
			}
		}
	}
}

func (s *ServerState) setFigures(at time.Time, term, index, leaderIndex uint64) {
	s.LastContact, s.Term, s.LastIndex, s.Lag = at, term, index, leaderIndex-min(leaderIndex, index)
}

// A leaderWatch is what a leader knows of its own disk, loop and FSM.
type leaderWatch struct {
	ctx         context.Context // of the term
	gauge       *backlog.Gauge
	probe       *raftops.LoopProbe
	standing    StandingMonitor
	disk        DiskMonitor
	silent      *atomic.Bool            // it has gone silent to give way
	unprotected *atomic.Pointer[string] // as the Monitor has reported it; never nil

	checksDisks bool

	lastIndex         uint64
	probed            time.Time // when the probe was last sent
	probeExcusedUntil time.Time // until then, raft's loop had another reason to leave the probe waiting
	slowSince         time.Time // its disk has been, beside the others
	lastSuspended     time.Time // when this process last stood still
}

// readLeader sets the leader's own facts, and those of the others that only it can ask for.
func (o *observer) readLeader(lastIndex uint64, othersKeepUp bool) {
	s, w := &o.state, &o.self
	own := w.readStanding()
	s.Identity, s.Strangers = own.Identity, own.Strangers
	leader := s.find(s.Leader)
	if leader == nil {
		return
	}
	if o.wasSuspended {
		w.lastSuspended = s.Time
	}
	asked, wrote := w.probe.WaitingSince(), lastIndex != w.lastIndex
	hasAll := func(srv *ServerState) bool { return srv.LastIndex >= lastIndex }
	if wrote || !asked.IsZero() && !majorityOf(s, hasAll) {
		w.lastIndex, w.probeExcusedUntil = lastIndex, s.Time
	}
	blocked := waited(asked, later(w.probeExcusedUntil, w.lastSuspended), s.Time)
	writing := waited(w.disk.WritingSince(), w.lastSuspended, s.Time)

	leader.DiskHung = writing >= s.Config.stallThreshold()
	leader.Stalled = leader.DiskHung || blocked >= s.Config.stallThreshold()
	level := w.gauge.Level(w.ctx)
	leader.Backlogged, s.Busy = level != backlog.None, level == backlog.Moving && !othersKeepUp
	leader.Replaying, leader.Unprotected = leader.Backlogged && w.gauge.Replaying(), own.Unprotected
	o.compareDisks(leader)
	o.mayGiveWay = leader.Stalled || leader.SlowDisk || !leader.BackloggedSince.IsZero() || max(blocked, writing) >= s.Config.LastContactThreshold
	o.leaderIdle = !wrote && w.waitsForNothing() && w.slowSince.IsZero()
	o.checkDisks(leader)
	o.probeLoop(s.Time)
}

// compareDisks finds the slow disks. Where most are slow, none is at fault. The leader's must stay so for a while,
// as handing over fails the writes that are under way.
func (o *observer) compareDisks(leader *ServerState) {
	const slowWrite, timesSlower = 100 * time.Millisecond, 8
	s := &o.state
	o.workFor(leader.ID).writeTime = o.self.disk.WriteTime()
	for i, w := range o.work {
		s.Servers[i].SlowDisk = w.writeTime >= slowWrite && s.Servers[i].Answering && majorityOf(s, func(voter *ServerState) bool {
			other := o.workFor(voter.ID).writeTime
			return voter.Answering && !voter.Stalled && other > 0 && timesSlower*other <= w.writeTime
		})
	}
	trackSince(&o.self.slowSince, leader.SlowDisk, s.Time)
	leader.SlowDisk = waited(o.self.slowSince, o.self.lastSuspended, s.Time) >= 3*s.Config.stallThreshold()
}

func (w *leaderWatch) readStanding() Standing {
	own := w.standing.Standing()
	own.Unprotected = cmp.Or(own.Unprotected, *w.unprotected.Load())
	return own
}

func (w *leaderWatch) waitsForNothing() bool {
	return w.probe.WaitingSince().IsZero() && w.disk.WritingSince().IsZero() && w.gauge.Idle() && !w.silent.Load()
}

// leaderStillIdle is readLeader for a leader at rest. A change of raft's members is a write too.
func (o *observer) leaderStillIdle(now time.Time) bool {
	w := &o.self
	if !o.leaderIdle || o.raft.LastIndex() != w.lastIndex || !w.waitsForNothing() {
		return false
	}
	own := w.readStanding()
	if own.Identity != o.state.Identity || !slices.Equal(own.Strangers, o.state.Strangers) || own.Unprotected != o.state.find(o.state.Leader).Unprotected {
		return false
	}
	o.probeLoop(now)
	return true
}

func (o *observer) probeLoop(now time.Time) {
	if w := &o.self; now.Sub(later(w.probed, o.state.Elected)) >= o.state.Config.probeInterval()*9/10 { // polls drift
		w.probed = now
		w.probe.Send(o.raft)
	}
}

// checkDisks asks the others for a durable write, for as long as the leader might go silent.
func (o *observer) checkDisks(leader *ServerState) {
	w := &o.self
	_, held := o.giveWayHold()
	if o.state.whyGoSilent(leader) != "" && !held {
		w.checksDisks = true
		w.disk.CheckDisks(o.state.Config.LastContactThreshold)
	} else if w.checksDisks {
		w.checksDisks = false
		w.disk.CheckDisks(0)
	}
}

// giveWayInterval keeps leadership from going round and round where whoever leads is slow.
const giveWayInterval = 10 * time.Minute

// giveWayHold returns the Hold that would keep this leader from giving way.
func (o *observer) giveWayHold() (Hold, bool) {
	h := Hold{Action: ActionResign, ID: o.state.Leader, Rule: RuleLeader}
	switch until := o.memory.lastGaveWay().Add(giveWayInterval); {
	case o.neverGivesWay:
		h.Reason = "the application has turned giving way off; transfer leadership by hand, or restart the leader"
	case o.state.Time.Before(until):
		h.Reason, h.Until = "it has given way within the last ten minutes, and does so no more often; if it still leads, restart it", until
	}
	return h, h.Reason != ""
}

// readWork sets the facts that rest on what this leader remembers.
func (o *observer) readWork() {
	s := &o.state
	s.Revision = o.memory.revision.Load()
	for i, w := range o.work {
		srv := &s.Servers[i]
		srv.AwaitsRequest = o.joinsOnRequest && !srv.member() && !o.requests.has(ActionAdd, srv.ID)
		srv.AwaitsJoinHook = o.joinHook && !srv.voter() && w.join.Phase() != call.Succeeded
		srv.Leaving, srv.HadVote = w.removal.leaving(), w.removal.hadVote
		if srv.member() {
			srv.Stale, srv.Flaps = o.list != nil && !w.listed && !w.removal.causedUnlisting(srv), w.flaps
			srv.ReinstatedAt = w.reinstated
		}
		if text := versionText(&s.Config, srv); text != w.checkedVersion {
			w.checkedVersion, srv.Warning = text, versionWarning(text)
		}
	}
}

// A search is the leader's looking for one server at one address.
type search struct {
	address        raft.ServerAddress
	calledAt       time.Time
	missedAt       time.Time // when the last call began that did not find it
	calling, found bool
}

// openSince reports whether the search may yet find a server that has come up by then.
func (s *search) openSince(then time.Time) bool {
	return s != nil && !s.found && s.missedAt.Before(then)
}

// locate looks for the voters whose addresses are in doubt, until each has answered.
func (o *observer) locate() {
	s := &o.state
	for i, w := range o.work {
		srv := &s.Servers[i]
		srv.NotFoundAt = ""
		address := doubtedAddress(s, srv)
		if address == "" || o.locator == nil {
			w.search = nil
			continue
		}
		if w.search == nil || w.search.address != address {
			w.search = &search{address: address}
		}
		id, look := srv.ID, w.search
		if look.found {
			continue
		}
		srv.NotFoundAt = address
		if !look.calling && s.Time.Sub(look.calledAt) >= s.Config.checkInterval() {
			look.calling, look.calledAt = true, s.Time
			o.runner.Go(func(context.Context) {
				found := o.locator.Locate(id, address)
				o.runner.Post(func() { look.calling, look.found, look.missedAt = false, found, look.calledAt })
			})
		}
	}
}

// doubtedAddress returns an address that a step may rely on, and that raft's own traffic does not try. The
// leader's own two may differ and both be right, as a name and an IP address are.
func doubtedAddress(s *State, srv *ServerState) raft.ServerAddress {
	switch {
	case srv.ID == s.Leader && srv.OwnAddress != srv.RaftAddress:
		return srv.RaftAddress
	case !srv.Answering && s.moveUnconfirmed(srv) && srv.claimsAddress():
		return srv.Address
	default:
		return ""
	}
}

// countFlaps holds it against a trusted server that it has lost its health, and forgives in time.
func (o *observer) countFlaps() {
	s := &o.state
	for i, w := range o.work {
		srv := &s.Servers[i]
		lost := w.wasHealthy && !srv.Healthy
		w.wasHealthy = srv.Healthy
		switch {
		case lost && w.trusted && !s.watchedTooBriefly(srv) && countVotes(s).voters >= s.Config.MinQuorum:
			w.flapRecord = w.flapped()
		case w.flaps > 0 && srv.Healthy && s.Time.Sub(srv.HealthySince) >= flapLimit:
			w.flaps = 0
		default:
			continue
		}
		o.memory.setFlapRecord(srv.ID, w.flapRecord)
	}
}
