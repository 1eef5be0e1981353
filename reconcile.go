package autopilot

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// A decision is what the planner makes of one State.
type decision struct {
	step       Step          // the next step; its Action is empty if there is none
	successor  raft.ServerID // for a swap, the server to promote straight after the step
	givesWay   bool          // the step is that of a leader that cannot serve
	reinstates bool          // the successor is not stable, and gets the vote for VoteNeeded
	holds      []Hold
	deadline   time.Time // when the decision may change by time alone; zero if never
}

// steps returns the step and, for a swap, its second half.
func (d *decision) steps() []Step {
	if d.successor == "" {
		return []Step{d.step}
	}
	reason := fmt.Sprintf("it is stable and takes over the vote of %s", d.step.ID)
	if d.reinstates {
		reason = fmt.Sprintf("it is healthy again and takes over the vote of %s without waiting to be stable, as the cluster needs it", d.step.ID)
	}
	return []Step{d.step, {Action: ActionPromote, ID: d.successor, Reason: reason}}
}

// A stepKey tells whether two passes plan the same step.
type stepKey struct {
	action        Action
	id, successor raft.ServerID
}

func (d *decision) key() stepKey { return stepKey{d.step.Action, d.step.ID, d.successor} }

func (k stepKey) move(s *State) move {
	return move{action: k.action, server: s.find(k.id), successor: s.find(k.successor)}
}

// planner holds one run of reconcile.
type planner struct {
	voterRegistry
	decision
	upgrade        Upgrade
	proposed       []bool // by position in state.Servers: the proposal has it vote
	notPruned      []raft.ServerID
	notPrunedUntil map[raft.ServerID]time.Time
}

// reconcile returns the first step that the guard allows, and all that it holds. It is pure, and the
// loop, Forecast and the command line share it.
func reconcile(s *State, proposal Proposal) decision {
	p := newPlanner(s, proposal)
	p.keepVotes()
	p.giveWay()
	p.addAndReaddress()
	p.moveVotes()
	p.moveLeadership(proposal.Leader)
	p.removeRetired()
	p.prune()
	p.dropDeadVoter()
	return p.finish()
}

func newPlanner(s *State, proposal Proposal) *planner {
	p := &planner{voterRegistry: newVoterRegistry(s), upgrade: proposal.Upgrade, notPruned: proposal.Keep, notPrunedUntil: proposal.KeepUntil}
	p.proposed = make([]bool, len(s.Servers))
	p.holds = make([]Hold, 0, p.unhealthy) // most of those are held for something
	p.readProposal(proposal.Voters)
	p.nextVoter = p.findNextVoter
	return p
}

// findNextVoter returns a non-voter that is on its way to a vote, or nil.
func (p *planner) findNextVoter() *ServerState {
	for i := range p.state.Servers {
		if srv := &p.state.Servers[i]; !srv.voter() && srv.Healthy && srv.Eligible && !srv.Draining && !srv.Leaving &&
			(p.proposed[i] || !srv.Stable || srv.Reserved) {
			return srv
		}
	}
	return nil
}

// readProposal marks the proposed voters. A proposal that nobody could serve is set aside whole.
func (p *planner) readProposal(voters []raft.ServerID) {
	servers, usable, i := p.state.Servers, false, -1
	for _, id := range voters {
		i = p.state.indexAfter(i, id)
		if i < 0 {
			p.addHold(Hold{Action: ActionPromote, ID: id, Rule: RuleBadProposal,
				Reason: "the Promoter wants it to vote, but it is neither listed nor a member"})
			continue
		}
		p.proposed[i] = true
		usable = usable || (servers[i].Responsive || id == p.state.Leader && servers[i].Stalled) && servers[i].potentialVoter()
	}
	if usable {
		return
	}
	p.addHold(Hold{Action: ActionDemote, ID: p.state.Leader, Rule: RuleBadProposal,
		Reason: "the Promoter wants no responsive server that may vote, so every voter stays"})
	for i := range servers {
		p.proposed[i] = p.proposed[i] || servers[i].voter()
	}
}

// removeRetired comes after moveVotes, which gives a retired server's vote to any that can replace it.
func (p *planner) removeRetired() {
	for _, id := range p.state.Config.Retired {
		if srv := p.state.find(id); srv != nil && srv.member() && !srv.Superseded && id != p.state.Leader {
			if m := (move{action: ActionRemove, server: srv}); p.mayRemove(m) {
				p.take(m, "it is retired")
			}
		}
	}
}

// mayRemove is passes for a removal, which also waits until a new leader knows which voters work. It might
// otherwise give up a vote that is needed, or overtake a step that is held only until the first replies are in.
func (p *planner) mayRemove(m move) bool {
	if !p.passes(m) {
		return false
	}
	if p.state.Time.Before(p.votersWatchedAt) {
		h := m.hold(RuleGrace, "this leader has watched another voter for less than LastContactThreshold")
		h.Until = p.votersWatchedAt
		p.addHold(h)
		return false
	}
	return true
}

// pruneClass returns a server's place in the order of pruning, or 0 if it stays. Non-voters go
// first, as they cannot affect the quorum; stale before failed, as the application has let them go.
func pruneClass(srv *ServerState) int {
	switch voter := srv.voter() || srv.HadVote; {
	case !srv.member() || !srv.Stale && !srv.Failed:
		return 0
	case srv.Stale && !voter:
		return 1
	case srv.Stale:
		return 2
	case !voter:
		return 3
	default:
		return 4
	}
}

// prune removes stale and failed servers. Within a class the unresponsive go first, so that a
// working server is the one kept when MinQuorum allows only some to go.
func (p *planner) prune() {
	var due []*ServerState
	for i := range p.state.Servers {
		srv := &p.state.Servers[i]
		// Silence says nothing yet of a joiner, or of a server that has not been asked where it now is.
		unheard := srv.wanted() && (p.state.watchedTooBriefly(srv) || srv.claimsAddress())
		if pruneClass(srv) > 0 && !unheard && !srv.Superseded && !srv.Retired && srv.ID != p.state.Leader {
			due = append(due, srv)
		}
	}
	slices.SortStableFunc(due, pruningOrder)
	for _, srv := range due {
		if m := (move{action: ActionRemove, server: srv}); p.mayRemove(m) {
			p.take(m, whyPruned(&p.state.Config, srv))
		}
	}
}

func pruningOrder(a, b *ServerState) int {
	return cmp.Or(pruneClass(a)-pruneClass(b), unresponsiveFirst(a, b))
}

func whyPruned(c *Config, srv *ServerState) string {
	switch {
	case srv.Stale:
		return "it is stale: it has been missing from the list for StaleGrace"
	case srv.Status == StatusLeft:
		return "it is listed as left"
	default:
		_, name := c.deadThreshold(srv)
		return "it has failed: it has been silent for " + name
	}
}

func listedTwice(srv *ServerState) string {
	if srv.ConflictAddress == "" {
		return "the list has two live records for it that disagree; drop one"
	}
	return fmt.Sprintf("the list has two live records for it that disagree, at %s and at %s; drop one", srv.Address, srv.ConflictAddress)
}

// firstHold returns what holds m: a rule of the guard, or trouble with that one server.
func (p *planner) firstHold(m move) (Hold, bool) {
	if m.server.ListConflict && m.successor == nil && !m.byHand {
		return m.hold(RuleListConflict, listedTwice(m.server)), true
	}
	if m.server.AwaitsRequest {
		return m.hold(RuleOnRequest, "it is listed, but servers join only on request; have the application add it"), true
	}
	if m.prunes() && slices.Contains(p.notPruned, m.server.ID) {
		return m.hold(RuleKept, "the Promoter wants it kept; if it is gone for good, remove it by hand"), true
	}
	if until := p.notPrunedUntil[m.server.ID]; m.prunes() && p.state.Time.Before(until) {
		h := m.hold(RuleGrace, "it has been given a longer grace than the Config's")
		h.Until = until
		return h, true
	}
	if h, held := p.check(m); held {
		return h, true
	}
	if m.handingOver {
		return Hold{}, false // the back-off of a failed transfer may be minutes, and HandOver has its own
	}
	return p.blocked(m)
}

// blocked returns the entry of State.Blocked that holds m, be it for every server or for this one.
func (p *planner) blocked(m move) (Hold, bool) {
	s := p.state
	if len(s.Blocked) == 0 {
		return Hold{}, false
	}
	for _, id := range [...]raft.ServerID{"", m.server.ID} {
		i, _ := slices.BinarySearchFunc(s.Blocked, Hold{ID: id, Action: m.action}, compareHolds)
		for ; i < len(s.Blocked) && s.Blocked[i].ID == id && s.Blocked[i].Action == m.action; i++ {
			if h := s.Blocked[i]; !h.endedBy(s.Time) {
				h.ID = m.server.ID
				return h, true
			}
		}
	}
	return Hold{}, false
}

// passes reports whether m may be taken, and notes the Hold if not.
func (p *planner) passes(m move) bool {
	h, held := p.firstHold(m)
	if held {
		p.addHold(h)
	}
	return !held
}

func (p *planner) addHold(h Hold) { p.holds = append(p.holds, h) }

func (p *planner) undecided() bool { return p.step.Action == "" }

// take makes m the next step, unless an earlier one is.
func (p *planner) take(m move, reason string) {
	if !p.undecided() {
		return
	}
	p.step = Step{Action: m.action, ID: m.server.ID, Address: m.address, Reason: reason}
	if m.successor != nil {
		p.successor, p.reinstates = m.successor.ID, m.successor.VoteNeeded
	}
}

// finish withholds the step if nothing may change at all, and finds the next deadline.
func (p *planner) finish() decision {
	s := p.state
	if blind := s.Problem != "" && !p.givesWay; !p.undecided() && (blind || s.Config.Paused) {
		h := Hold{Action: p.step.Action, ID: p.step.ID, Rule: RuleDelegate, Reason: s.Problem}
		if !blind {
			h.Rule, h.Reason = RulePaused, "the autopilot is paused; this is its next step, as "+p.step.Reason
		}
		p.addHold(h)
		p.step, p.successor, p.givesWay, p.reinstates = Step{}, "", false, false
	}
	p.holds = sortedHolds(p.holds)

	for i := range p.holds {
		p.deadline = sooner(p.deadline, p.holds[i].Until, s.Time)
	}
	// A Promoter may change its mind at these times, with nothing held until then.
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.Reserved {
			r, _ := s.reservation(srv.ID)
			p.deadline = sooner(p.deadline, r.Until, s.Time)
		}
		if !srv.BackloggedSince.IsZero() {
			p.deadline = sooner(p.deadline, srv.BackloggedSince.Add(s.Config.stallThreshold()), s.Time)
		}
		switch {
		case srv.Stale:
			p.deadline = sooner(p.deadline, srv.StaleSince.Add(s.Config.StaleGrace), s.Time)
		case srv.Healthy && !srv.Stable:
			p.deadline = sooner(p.deadline, srv.StableAt, s.Time)
			p.deadline = sooner(p.deadline, srv.ReinstatedAt.Add(reinstateInterval), s.Time)
		}
		if s.watchedTooBriefly(srv) {
			p.deadline = sooner(p.deadline, s.watchedEnoughAt(srv), s.Time)
		}
	}
	return p.decision
}

// giveWay has a leader that cannot serve make room for one that can. It comes before all else, and
// needs nothing of the Delegate, which may be waiting for the very FSM that is stuck.
func (p *planner) giveWay() {
	s := p.state
	leader := s.find(s.Leader)
	if !leader.Stalled && !s.longBacklogged(leader) && !leader.SlowDisk {
		return
	}
	resign := move{action: ActionResign, server: leader}
	if h, held := p.blocked(resign); held {
		p.addHold(h)
		return
	}
	// A leader whose disk is only slow still serves, so it gives way only to a server that will keep the lead.
	better := func(srv *ServerState) bool { return srv.fitToLead() && p.stays(srv) }
	switch cause := s.whyGoSilent(leader); {
	case cause != "" && (leader.Stalled || p.nextLeader(better) != nil):
		p.goSilent(resign, cause)
	case leader.Stalled:
		p.addHold(resign.hold(RuleLeader, "it cannot hand over while raft's loop is blocked, and goes silent only when WatchDisk shows "+
			"a write that hangs, or when most other FSMs keep up and its own does not; unless it is restoring a snapshot, restart it"))
	case s.longBacklogged(leader):
		p.handOver(resign, "FSM has had a backlog for StallThreshold", func(srv *ServerState) bool { return srv.Healthy && !srv.Backlogged })
	default:
		p.handOver(resign, "disk is many times slower than those of a majority", better)
	}
	p.givesWay = !p.undecided()
}

// goSilent needs the others to be able to elect one of themselves. Where storage is shared they may
// be no better off, and an election takes several writes in a row where a leader carries on.
func (p *planner) goSilent(m move, cause string) {
	able := 0
	for srv := range p.state.voters {
		if srv.Responsive && srv.DiskWorks {
			able++
		}
	}
	if able < p.majority() {
		p.addHold(m.hold(RuleLiveQuorum, fmt.Sprintf("only %d of %d voters have just shown that their disks work, which is too few "+
			"to elect another; look at the storage, and have every server call WatchDisk", able, p.voters)))
		return
	}
	p.take(m, cause+", so it goes silent for the others to elect one of themselves")
}

// handOver is given what is wrong with the leader, in words that follow "its".
func (p *planner) handOver(resign move, cause string, fit func(*ServerState) bool) {
	target := p.nextLeader(fit)
	switch others := p.responsive - 1; {
	case target == nil:
		p.addHold(resign.hold(RuleLeader, fmt.Sprintf("its %s, but no other voter is fit to lead", cause)))
	case others < p.majority():
		p.addHold(resign.hold(RuleLiveQuorum, fmt.Sprintf("its %s, but only %d of %d voters are responsive without it, "+
			"which is no majority; bring voters back", cause, others, p.voters)))
	default:
		if m := (move{action: ActionTransfer, server: target}); p.passes(m) {
			p.take(m, "the leader's "+cause)
		}
	}
}

// addAndReaddress brings raft's members and their addresses in line with the list. Members get their
// addresses before newcomers do, as they may hold votes.
func (p *planner) addAndReaddress() {
	var gone, moved, joining []*ServerState
	for i := range p.state.Servers {
		switch srv := &p.state.Servers[i]; {
		case srv.Superseded:
			gone = append(gone, srv)
		case srv.member() && (srv.claimsAddress() || srv.ListConflict):
			moved = append(moved, srv)
		case !srv.member() && srv.wanted() && !srv.Retired:
			joining = append(joining, srv)
		}
	}
	for _, srv := range gone {
		if m := (move{action: ActionRemove, server: srv}); p.passes(m) {
			p.take(m, whySuperseded(srv))
		}
	}
	for _, srv := range moved {
		if m := (move{action: ActionReaddress, server: srv, address: srv.Address}); p.passes(m) {
			p.take(m, fmt.Sprintf("it has moved from %s", srv.RaftAddress))
		}
	}
	p.breakCycles(moved)
	for _, srv := range joining {
		if m := (move{action: ActionAdd, server: srv, address: srv.Address}); p.passes(m) {
			p.take(m, "it is listed and not yet a member")
		}
	}
}

func whySuperseded(srv *ServerState) string {
	return fmt.Sprintf("it is superseded: another server has taken its address, %s", srv.RaftAddress)
}

// breakCycles parks one of each ring of members that have taken each other's addresses. Raft lets
// no two members share an address, so none of them could move first.
func (p *planner) breakCycles(moved []*ServerState) {
	if len(moved) < 2 {
		return
	}
	visitedFrom := map[*ServerState]*ServerState{}
	for _, start := range moved {
		srv := start
		for p.mayMove(srv) && visitedFrom[srv] == nil {
			visitedFrom[srv] = start
			srv = p.memberAt(srv.Address)
		}
		if visitedFrom[srv] != start {
			continue // the chain ends, or runs into one that has been followed
		}
		parked := p.cheapestToPark(srv)
		if m := (move{action: ActionReaddress, server: parked, address: parkingAddress(parked.ID)}); p.passes(m) {
			p.take(m, fmt.Sprintf("members have taken each other's addresses; it is parked to free %s", parked.RaftAddress))
		}
	}
}

func (p *planner) mayMove(srv *ServerState) bool {
	return srv != nil && srv.claimsAddress() && p.whyNotMoved(srv) == ""
}

// cheapestToPark returns the member of first's ring that the quorum misses least.
func (p *planner) cheapestToPark(first *ServerState) *ServerState {
	cost := func(srv *ServerState) rank { return prefer(!srv.voter(), srv.ID != p.state.Leader) }
	cheapest := first
	for srv := p.memberAt(first.Address); srv != first; srv = p.memberAt(srv.Address) {
		if cost(srv) < cost(cheapest) || cost(srv) == cost(cheapest) && srv.ID < cheapest.ID {
			cheapest = srv
		}
	}
	return cheapest
}

// parkingAddress is unique to a server and is no host name, so dialling it fails at once.
func parkingAddress(id raft.ServerID) raft.ServerAddress {
	return raft.ServerAddress("parked/" + id)
}

// moveLeadership transfers leadership if the leader must go, or the proposal names another.
func (p *planner) moveLeadership(named raft.ServerID) {
	reason, waiting := p.leaderMustGo()
	var target *ServerState
	if named != "" && named != p.state.Leader {
		if h, unfit := p.unfitToLead(named, (*ServerState).fitToLead); unfit {
			p.addHold(h)
		} else {
			target = p.state.find(named)
		}
	}
	if target != nil && reason == "" {
		reason = p.whyPreferred(target)
	}
	if reason == "" {
		return
	}
	if target == nil {
		// A backlog that most voters have is no reason to keep a leader that must go.
		target = p.nextLeader(func(srv *ServerState) bool { return p.stays(srv) && srv.Healthy && srv.BackloggedSince.IsZero() })
	}
	if m := (move{action: ActionTransfer, server: target}); target != nil && p.passes(m) {
		p.take(m, reason)
		return
	}
	p.holds = append(p.holds, waiting...)
}

func (p *planner) whyPreferred(srv *ServerState) string {
	if srv.LeaderPriority > p.state.find(p.state.Leader).LeaderPriority {
		return "it has a higher LeaderPriority than the leader"
	}
	return "the Promoter prefers it as leader"
}

// leaderMustGo says why the leader should hand over, if it should, with the steps that wait for
// that. It must go if it is draining or reserved, or if nothing but its leadership holds its removal or demotion.
func (p *planner) leaderMustGo() (reason string, waiting []Hold) {
	i := p.state.index(p.state.Leader)
	leader := &p.state.Servers[i]
	consider := func(action Action, why string) {
		switch h, held := p.firstHold(move{action: action, server: leader}); {
		case held && h.Rule == RuleLeader:
			reason, waiting = why, append(waiting, h)
		case held:
			p.addHold(h)
		}
	}
	if !p.proposed[i] {
		consider(ActionDemote, "the leader is to lose its vote: "+p.whyDemoted(leader))
	}
	if pruneClass(leader) > 0 || leader.Retired {
		consider(ActionRemove, "the leader is to be removed")
	}
	if leader.drainingOrReserved() {
		reason = "the leader is " + whyDrainingOrReserved(leader)
		if len(waiting) == 0 {
			waiting = []Hold{{Action: ActionTransfer, ID: leader.ID, Rule: RuleLeader,
				Reason: "it is " + whyDrainingOrReserved(leader) + ", and no healthy voter that stays can take over yet"}}
		}
	}
	return reason, waiting
}

func whyDrainingOrReserved(srv *ServerState) string {
	switch {
	case srv.Retired:
		return "retired"
	case srv.Draining:
		return "draining"
	default:
		return "reserved"
	}
}

// stays reports whether srv is to keep its vote, and to keep running.
func (p *planner) stays(srv *ServerState) bool {
	return p.proposed[p.state.index(srv.ID)] && !srv.drainingOrReserved()
}

// nextLeader returns the best placed of the voters that may take over from the leader, or nil. It is
// the one most likely to serve at once, and then the one least likely to have to hand over again.
func (p *planner) nextLeader(may func(*ServerState) bool) (best *ServerState) {
	lasting := func(srv *ServerState) rank {
		return prefer(srv.Healthy, !srv.Backlogged, !srv.Unproven, !srv.SlowDisk, p.stays(srv), !p.upgrade.outgoing(srv.ID), srv.Stable)
	}
	for i := range p.state.Servers {
		srv := &p.state.Servers[i]
		if srv.ID == p.state.Leader || !srv.voter() || srv.ListConflict || !may(srv) {
			continue
		}
		if best == nil || cmp.Or(cmp.Compare(lasting(srv), lasting(best)), cmp.Compare(best.LeaderPriority, srv.LeaderPriority)) < 0 {
			best = srv
		}
	}
	return best
}

// unfitToLead checks a server that somebody else has named as the next leader. A transfer to a
// non-voter causes an election, one to a dead or lagging server blocks writes for seconds, and one to a
// server with a backlog blocks them for as long as that lasts.
func (p *planner) unfitToLead(id raft.ServerID, fit func(*ServerState) bool) (Hold, bool) {
	h := Hold{Action: ActionTransfer, ID: id, Rule: RuleBadProposal}
	switch i := p.state.index(id); {
	case i < 0:
		h.Reason = "it is named as leader, but is neither listed nor a member"
	case !p.state.Servers[i].voter():
		h.Reason = "it is named as leader, but has no vote"
	case !p.state.Servers[i].Healthy:
		h.Rule, h.Reason = RuleNotStable, p.state.Servers[i].Reason
	case !fit(&p.state.Servers[i]) && !p.state.Servers[i].Backlogged:
		h.Rule, h.Reason = RuleNotStable, "its disk is many times slower than those of a majority"
	case !fit(&p.state.Servers[i]):
		h.Rule, h.Reason = RuleNotStable, "its FSM has a backlog, so it would serve no writes yet"
	case p.state.Servers[i].Draining:
		h.Reason = "it is named as leader, but is " + whyDrainingOrReserved(&p.state.Servers[i])
	case p.state.Servers[i].Reserved:
		h = p.state.reservedHold(ActionTransfer, id)
	case !p.proposed[i]:
		h.Reason = "it is named as leader, but the Promoter does not want it to vote"
	default:
		return Hold{}, false
	}
	return h, true
}
