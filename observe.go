package autopilot

import (
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/contact"
	"github.com/autopilot/autopilot/internal/raftops"
)

// An observation is what the observer hands to the rest of a pass. They do not change its State.
type observation struct {
	state State
	work  []*serverWork // by position in state.Servers

	list       *listing  // the Delegate's latest good one; nil before the first
	reading    uint64    // the number of its latest reading
	readAt     time.Time // when that came
	ailing     bool      // the leader may have to give way soon
	merges     uint64    // counts the changes of the list and of raft's members
	stoodStill bool      // this process did so since the last pass
	deadline   time.Time // when the first answering server turns silent unless it replies
	calm       bool      // the leader has written nothing since the last pass, and waits for nothing of its own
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
	classifier     classifier
	memory         *memory
	requests       *requestQueue
	proof          *proof
	self           selfWatch
	joinHook       bool // whether there is one
	neverGivesWay  bool
	joinsOnRequest bool
	log            hclog.Logger

	observation
	merged    *listing                      // the list that is in the State
	members   []raft.Server                 // likewise, in raft's order
	sorted    []raft.Server                 // the same by ID
	lingering map[raft.ServerID]*serverWork // of servers that are gone while a callback for them still runs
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
	if o.list != o.merged || !sameMembers(members, o.members) {
		o.merge(members)
	}
	othersKeepUp := o.readReplies(lastIndex)
	o.readSelf(lastIndex, othersKeepUp)
	o.readProof()
	o.readWork()
	deriveHealth(&o.state)
	o.countFlaps()
	o.reviewWork()
	return &o.observation
}

// advanceTo discounts time in which this process did not run, or kept silent. Raft sent nothing then,
// so every server looks silent through no fault of its own.
func (o *observer) advanceTo(now time.Time) {
	s := &o.state
	gap := max(0, now.Sub(later(s.Time, o.contacts.Awake())))
	// The last pass set its timer by the Config that it had.
	s.Time, o.stoodStill = now, gap > 2*o.contacts.Limits().Interval
	if o.stoodStill {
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

// sameMembers is quick in the usual case, where raft hands out the very slice that it did before.
func sameMembers(a, b []raft.Server) bool {
	return len(a) == len(b) && len(a) > 0 && &a[0] == &b[0] || slices.Equal(a, b)
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
