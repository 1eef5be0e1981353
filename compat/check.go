package autopilot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/raftops"
)

const (
	// statsWait is how long a call waits for statistics. Its caller may hold the lock that they need.
	statsWait = 400 * time.Millisecond
	// heartbeatWait is how long after a commit the heartbeats that were sent with it have had to fail.
	heartbeatWait = 15 * time.Millisecond
	// storeLimit is how long a call waits for servers that answer, and have yet to store an entry.
	storeLimit = core.DefaultStallThreshold
	// lookInterval is how often a call looks at what raft does not announce.
	lookInterval = 2 * time.Millisecond
)

// A check decides whether an edit may be made.
type check struct {
	*edit
	a           *Autopilot
	leader      raftops.Leader
	members     []raft.Server
	configIndex uint64

	began     time.Time
	entry     uint64    // the proof; 0 unless a voter is to go
	committed time.Time // when that was seen to commit
	repeated  bool      // the configuration has been committed once more since
	sampler   *quickSampler

	before *sample // the last of the regular ones, unless that is too old
	latest *round  // the last that told something
	cached bool    // the statistics come from a cache
	state  core.State
}

// errUndecided means that more evidence may come.
var errUndecided = errors.New("undecided")

// run returns nil if the edit may be made, and a Hold if not.
func (c *check) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c.began, c.sampler, c.before = time.Now(), c.a.newQuickSampler(), c.a.recentSample()
	if err := c.decide(); !errors.Is(err, errUndecided) {
		return err
	}
	raftops.TriggerHeartbeats(c.a.raft.VerifyLeader)
	var written chan error
	if c.takesVote() {
		written = c.writeProof(ctx)
	}
	tick := time.NewTicker(lookInterval)
	defer tick.Stop()
	for {
		select {
		case err := <-written:
			written = nil
			if err != nil {
				return err
			}
		case r := <-c.sampler.answers:
			c.sampler.answered()
			c.take(r)
		case <-tick.C:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		// Raft's answer tells of the commit too, where Stats has no index for it.
		if c.entry > 0 && c.committed.IsZero() && (written == nil || c.a.gauges.CommitIndex() >= c.entry) {
			c.committed = time.Now()
		}
		if !raftops.Leads(c.a.raft, c.leader.Term) {
			return raft.ErrNotLeader
		}
		switch err := c.decide(); {
		case err == nil && written != nil && c.repeated: // the edit must name the configuration that this makes
			continue
		case !errors.Is(err, errUndecided):
			return err
		}
		if written == nil && c.needsRepeating() {
			written = c.repeatConfiguration(ctx)
		}
		// A round that begins before the commit could not show it. With slow disks, it still shows who answers.
		if c.entry == 0 || !c.committed.IsZero() || time.Since(c.began) >= statsWait/8 {
			c.sampler.ask(ctx)
		}
	}
}

func (c *check) takesVote() bool {
	return c.action == core.ActionRemove && c.server.Suffrage == raft.Voter
}

// writeProof writes an entry. The channel gets raft's answer, which may wait for the FSM.
func (c *check) writeProof(ctx context.Context) chan error {
	c.entry = c.a.raft.LastIndex() + 1
	if c.a.polled {
		return c.repeatConfiguration(ctx)
	}
	written := make(chan error, 1)
	go func() { written <- raftops.Barrier(ctx, c.a.raft.Barrier) }()
	return written
}

// needsRepeating reports whether the statistics are new, and still show the commit nowhere. Those that
// count what an FSM has applied never show a barrier, but do show a configuration.
func (c *check) needsRepeating() bool {
	return !c.repeated && !c.cached && c.latest != nil && c.afterCommit(c.latest) && c.latest.behindCommit
}

func (c *check) repeatConfiguration(ctx context.Context) chan error {
	c.repeated = true
	written := make(chan error, 1)
	go func() {
		var err error
		c.configIndex, err = raftops.Recommit(ctx, c.a.raft, c.configIndex)
		written <- err
	}()
	return written
}

func (c *check) afterCommit(r *round) bool {
	return !c.committed.IsZero() && !r.began.Before(c.committed)
}

// take notes a round of statistics.
func (c *check) take(r *round) {
	if r.slow && (r.empty || c.before != nil && c.before.slow) && !c.without("").MajorityAfter(c.orLeads(r.hears)) {
		return // it waited for the lock, or always needs longer; any other that turns slow tells of trouble
	}
	c.latest = r
	if c.a.monitor == nil && c.afterCommit(r) && c.a.fromCache(r.sample, c.began, c.members, c.leader.ID) {
		c.cached = true
	}
}

func (c *check) late() bool { return time.Since(c.began) >= statsWait }

// figures returns the statistics to go by, or nil while newer ones may come or if there are none.
func (c *check) figures() *sample {
	switch {
	case c.latest != nil:
		return c.latest.sample
	case c.late():
		return c.before
	default:
		return nil
	}
}

// decide returns nil, a Hold or errUndecided.
func (c *check) decide() error {
	c.state, _ = c.a.core.State()
	if c.newcomer != nil && c.action != core.ActionAdd {
		if err := c.addressIsFree(); err != nil {
			return err
		}
	}
	if c.takesVote() {
		return c.majorityStays()
	}
	return nil
}

func (c *check) hold(rule core.Rule, format string, args ...any) error {
	h := core.Hold{Action: c.action, ID: c.server.ID, Rule: rule, Reason: fmt.Sprintf(format, args...)}
	if !c.completes() {
		h.Action, h.ID = core.ActionAdd, c.newcomer.ID
		h.Reason = fmt.Sprintf("%s has the address %s, and cannot be removed: %s", c.server.ID, c.server.Address, h.Reason)
	}
	return h
}

// addressIsFree keeps a wrong call from costing a live server its place: a member gives up its address
// only if it is silent there, or is known to have moved.
func (c *check) addressIsFree() error {
	id := c.server.ID
	switch {
	case id != c.leader.ID && c.silent(id), c.action == core.ActionReaddress && c.ownAddress() == c.newcomer.Address:
		return nil
	case id != c.leader.ID && c.action == core.ActionReaddress && c.listedAsMoved():
		return c.moveCanBeUndone()
	case id != c.leader.ID && !c.late():
		return errUndecided
	case id != c.leader.ID && !c.figures().hears(id):
		return c.hold(core.RuleAddressConflict, "the statistics show too few servers to tell that it is silent; try again")
	case c.action == core.ActionReaddress:
		return c.hold(core.RuleAddressConflict, "it still answers at %s; list it at the new address, or stop the old process", c.server.Address)
	default:
		return c.hold(core.RuleAddressConflict, "it answers; correct the address, or call RemoveServer for it first")
	}
}

// ownAddress returns where the member says that it is. Only the leader and a monitor can tell.
func (c *check) ownAddress() raft.ServerAddress {
	if c.server.ID == c.leader.ID {
		return c.leader.Address
	}
	return c.known(c.server.ID).OwnAddress
}

// listedAsMoved stands in for that without a monitor. A list without addresses leaves them to AddServer.
func (c *check) listedAsMoved() bool {
	list := c.a.list.Load()
	if c.a.monitor != nil || list == nil || !list.listed[c.server.ID] {
		return false
	}
	address := list.records[c.server.ID].Address
	return address == c.newcomer.Address || address == ""
}

// moveCanBeUndone wants a majority without the member, which a wrong address would cut off.
func (c *check) moveCanBeUndone() error {
	s := c.figures()
	works := func(id raft.ServerID) bool { return id != c.server.ID && c.works(s, id) }
	switch {
	case c.server.Suffrage != raft.Voter, c.without("").MajorityAfter(c.orLeads(works)) && time.Since(c.began) >= heartbeatWait:
		return nil
	case !c.late():
		return errUndecided
	default:
		return c.hold(core.RuleLiveQuorum, "nothing shows it to be silent at %s, and the other voters are no majority "+
			"to undo a wrong address; stop the old process, or bring voters back", c.server.Address)
	}
}

// silent wants raft's heartbeats to fail, or the statistics to miss the member and not most of the others
// too. Either may be a blip, so it must last for all of statsWait, unless the last regular sample agrees.
func (c *check) silent(id raft.ServerID) bool {
	s, missedBefore := c.figures(), c.before != nil && !c.before.hears(id)
	if c.a.unreachable(id) && (missedBefore && time.Since(c.began) >= heartbeatWait || c.late()) {
		return true
	}
	return s != nil && !s.hears(id) && c.without(id).MajorityAfter(c.orLeads(s.hears)) && (missedBefore || c.late() && !s.slow)
}

// works reports whether s has a server following this leader, and raft has not lost it since.
func (c *check) works(s *sample, id raft.ServerID) bool {
	// The core's limit for being caught up is kinder to a busy cluster than the application's.
	return s.hears(id) && s.replies[id].LastTerm == c.leader.Term && (s.replies[id].caughtUp || c.known(id).Responsive) &&
		!c.a.unreachable(id)
}

// majorityStays wants the proof stored by a majority of the voters that stay. Raft goes by a
// configuration as soon as it is written, so a removal that cannot commit stops the cluster.
func (c *check) majorityStays() error {
	voters, removal, s := len(raftops.Voters(c.members)), c.without(c.server.ID), c.figures()
	if voters == 1 {
		return c.hold(core.RuleLiveQuorum, "it is the only voter")
	}
	noBacklog := func(id raft.ServerID) bool { return c.known(id).BackloggedSince.IsZero() }
	keepsUp := func(id raft.ServerID) bool { return c.known(id).Responsive && noBacklog(id) }
	backlogMatters := removal.Weakens(keepsUp) && len(removal.Missing(noBacklog)) > 0
	works := c.orLeads(func(id raft.ServerID) bool { return c.works(s, id) && (!backlogMatters || noBacklog(id)) })
	stored := c.orLeads(func(id raft.ServerID) bool { return works(id) && s.replies[id].LastIndex >= c.entry })
	committed := !c.committed.IsZero()
	settled := committed && time.Since(c.committed) >= heartbeatWait
	switch {
	case c.entry == 0 || c.a.raft.LastIndex() < c.entry:
	case removal.BackedBy(stored):
		return nil
	case committed && !backlogMatters && quorum.CommitProves(voters, settled && c.a.unreachable(c.server.ID)):
		return nil
	case settled && c.late() && !removal.BackedBy(works):
		return c.hold(core.RuleLiveQuorum, "the voters that stay would be no majority, as nothing shows these to work: %s; "+
			"bring them back or remove them first", quorum.List(removal.Missing(works)))
	// Statistics that are cached or blocked cannot show the entry in time, so the last report stands.
	case settled && (c.cached || c.latest == nil) && removal.BackedBy(works):
		return nil
	}
	if time.Since(c.began) < storeLimit {
		return errUndecided
	}
	return c.hold(core.RuleLiveQuorum, "%s", quorum.WaitingFor(removal.Missing(stored), quorum.Stored))
}

// known returns what the core makes of a member, which is nothing unless it runs.
func (c *check) known(id raft.ServerID) core.ServerState {
	srv, _ := c.state.Server(id)
	return srv
}

// without returns the change that takes a server's vote, if it has one. With "" it changes nothing.
func (c *check) without(id raft.ServerID) quorum.Change[raft.ServerID] {
	return quorum.Change[raft.ServerID]{Voters: slices.Values(raftops.Voters(c.members)), Loser: id}
}

// orLeads has a condition hold for the leader too, whose own figures nobody asks for.
func (c *check) orLeads(holds func(raft.ServerID) bool) func(raft.ServerID) bool {
	return func(id raft.ServerID) bool { return id == c.leader.ID || holds(id) }
}
