package autopilot

import (
	"fmt"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/quorum"
)

// A move is a step that has yet to pass the guard.
type move struct {
	action      Action
	server      *ServerState
	address     raft.ServerAddress // for add and readdress
	successor   *ServerState       // makes a demotion a swap: the successor gets the vote straight after
	byHand      bool
	handingOver bool // a transfer by a leader that is about to stop
}

// prunes reports whether m is a removal that the autopilot itself decided on.
func (m move) prunes() bool { return m.action == ActionRemove && !m.byHand && !m.server.Retired }

func (m move) dropsVoter() bool {
	return m.server.voter() && (m.action == ActionDemote || m.action == ActionRemove)
}

// change returns what m does to the votes of s.
func (m move) change(s *State) quorum.Change[*ServerState] {
	c := quorum.Change[*ServerState]{Voters: s.voters, Gainer: m.successor}
	if m.dropsVoter() {
		c.Loser = m.server
	}
	if m.action == ActionPromote || m.action == ActionTransfer {
		c.Gainer = m.server
	}
	return c
}

// countsAsStopped reports whether m must leave a majority even if srv stops.
func (m move) countsAsStopped(srv *ServerState) bool {
	if m.action == ActionReserve {
		return srv.Reserved || srv == m.server
	}
	return srv.Reserved && m.dropsVoter() && m.server.Responsive && !m.server.Reserved
}

// backedBy reports whether a condition holds for the server that gains by m, and for a majority of
// those that vote afterwards. A server that counts as stopped is no part of that.
func (m move) backedBy(s *State, holds func(*ServerState) bool) bool {
	return m.change(s).BackedBy(func(srv *ServerState) bool { return holds(srv) && !m.countsAsStopped(srv) })
}

func (m move) hold(rule Rule, reason string) Hold {
	return Hold{Action: m.action, ID: m.server.ID, Rule: rule, Reason: reason}
}

// voterRegistry counts who votes and who could, and guards every change against those counts.
type voterRegistry struct {
	state *State
	votes
	healthy   int // voters
	potential int // voters, and non-voters that may vote
	stale     int // members
	unhealthy int // servers

	leaderStalled   bool
	votersWatchedAt time.Time           // when every unresponsive voter has been watched for long enough
	nextVoter       func() *ServerState // only a reason needs it

	byAddress map[raft.ServerAddress]*ServerState // built on first use
}

func newVoterRegistry(s *State) voterRegistry {
	r := voterRegistry{state: s}
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.voter() {
			r.votes = r.plus(srv, 1)
		}
		if srv.voter() && srv.Healthy {
			r.healthy++
		}
		if srv.potentialVoter() {
			r.potential++
		}
		if srv.Stale {
			r.stale++
		}
		if !srv.Healthy {
			r.unhealthy++
			r.leaderStalled = r.leaderStalled || srv.Stalled && srv.ID == s.Leader
			if srv.voter() && !srv.Responsive {
				r.votersWatchedAt = later(r.votersWatchedAt, s.watchedEnoughAt(srv))
			}
		}
	}
	return r
}

// memberAt returns the member that has an address in raft's configuration, or nil.
func (r *voterRegistry) memberAt(address raft.ServerAddress) *ServerState {
	if r.byAddress == nil {
		r.byAddress = make(map[raft.ServerAddress]*ServerState, len(r.state.Servers))
		for i := range r.state.Servers {
			if srv := &r.state.Servers[i]; srv.member() {
				r.byAddress[srv.RaftAddress] = srv
			}
		}
	}
	return r.byAddress[address]
}

// after returns the votes once m is done.
func (r *voterRegistry) after(m move) votes {
	v := r.votes
	switch {
	case m.action == ActionPromote:
		v = v.plus(m.server, 1)
	case m.dropsVoter():
		v = v.plus(m.server, -1)
	case m.action == ActionTransfer && unreachableAsFollower(r.state.find(r.state.Leader)):
		v.responsive--
	}
	return v
}

// countAsRemoved counts as if the removal m were done.
func (r *voterRegistry) countAsRemoved(m move) {
	r.votes = r.after(m)
	if m.server.potentialVoter() {
		r.potential--
	}
}

// guard has the rules that every change must pass, in order. Each returns why it holds the move,
// or nothing.
var guard = []struct {
	rule  Rule
	holds func(*voterRegistry, move) string
}{
	{RuleCleanupOff, (*voterRegistry).cleanupOff},
	{RuleStillAnswering, (*voterRegistry).stillAnswering},
	{RuleGrace, (*voterRegistry).grace},
	{RuleListDoubt, (*voterRegistry).listDoubt},
	{RuleAddressConflict, (*voterRegistry).addressConflict},
	{RuleLiveQuorum, (*voterRegistry).liveQuorum},
	{RuleMinQuorum, (*voterRegistry).minQuorum},
	{RuleLastSpare, (*voterRegistry).lastSpare},
	{RuleReserved, (*voterRegistry).reserved},
	{RuleLeader, (*voterRegistry).leader},
}

// check returns the Hold of the first rule that applies to m.
func (r *voterRegistry) check(m move) (Hold, bool) {
	for _, g := range guard {
		if reason := g.holds(r, m); reason != "" {
			h := m.hold(g.rule, reason)
			if g.rule == RuleGrace {
				h.Until, _ = r.graceEnd(m)
			}
			return h, true
		}
	}
	return Hold{}, false
}

// cleanupOff leaves removals to operators who have asked for that.
func (r *voterRegistry) cleanupOff(m move) string {
	if m.prunes() && !r.state.Config.CleanupDeadServers {
		return "CleanupDeadServers is off; turn it on, or remove the server by hand"
	}
	return ""
}

// stillAnswering keeps a fault in the application's failure detector, such as a blocked gossip
// port, from dismantling a cluster that raft finds in order.
func (r *voterRegistry) stillAnswering(m move) string {
	if srv := m.server; m.prunes() && !srv.Stale && srv.Status == StatusFailed && srv.Answering {
		return "it is listed as failed, but it answers raft; check the application's failure detector"
	}
	return ""
}

// grace keeps a reboot or a short gap in the list from costing a member, a blip from costing a vote, and
// a leader that has only just begun or resumed watching from taking its own ignorance for silence.
func (r *voterRegistry) grace(m move) string {
	if end, reason := r.graceEnd(m); r.state.Time.Before(end) {
		return reason
	}
	return ""
}

func (r *voterRegistry) graceEnd(m move) (end time.Time, reason string) {
	srv, c := m.server, &r.state.Config
	if m.byHand || m.action != ActionRemove && m.action != ActionDemote {
		return end, reason
	}
	switch {
	case m.action == ActionDemote:
		end, reason = r.state.voteKept(m)
	case srv.Superseded, srv.Retired:
	case srv.Stale:
		end, reason = srv.StaleSince.Add(c.StaleGrace), "it has been missing from the list for less than StaleGrace"
	case srv.Status != StatusLeft:
		threshold, name := c.deadThreshold(srv)
		end, reason = srv.SilentSince.Add(threshold), "it has been silent for less than "+name
	}
	if r.state.watchedTooBriefly(srv) && end.Before(r.state.watchedEnoughAt(srv)) {
		return r.state.watchedEnoughAt(srv), "this leader has watched it for less than LastContactThreshold"
	}
	return end, reason
}

// voteKept returns until when an unresponsive voter keeps the vote that a demotion would take, and why.
// The wait is what giving it back would cost. There is none for a voter that is to go in any case.
func (s *State) voteKept(m move) (until time.Time, reason string) {
	switch srv := m.server; {
	case srv.Responsive || srv.Draining || !srv.Eligible || s.departing(srv):
		return until, ""
	case srv.catchingUp():
		reason = "it is catching up, and keeps its vote for ServerStabilizationTime"
	case m.successor != nil && m.successor.Zone != srv.Zone && !givesBack(s, srv, m.successor):
		reason = "its vote is lent to another zone only once it has been unresponsive for ServerStabilizationTime"
	default:
		return until, ""
	}
	return m.server.UnresponsiveSince.Add(s.Config.ServerStabilizationTime), reason
}

// listDoubt keeps a list that has not converged, as after a restart of discovery, from evicting
// the live servers that it has yet to learn of.
func (r *voterRegistry) listDoubt(m move) string {
	if !m.prunes() || !m.server.Stale || !m.server.Answering {
		return ""
	}
	need := min(3, r.stale)
	if m.server.voter() || m.server.HadVote {
		need = max(need, r.state.Config.MinQuorum)
	}
	if r.healthy >= need {
		return ""
	}
	return fmt.Sprintf("it answers, and the list has only %s where %d are needed to trust it; "+
		"mend the list, or stop the server", plural(r.healthy, "healthy voter"), need)
}

// addressConflict keeps one process from being counted as two members, and a second process with
// a member's ID from taking the place of the one that holds the log. It also keeps a voter that is only
// restarting from being sent to a wrong address, where no leader would find it again.
func (r *voterRegistry) addressConflict(m move) string {
	if m.action != ActionAdd && m.action != ActionReaddress {
		return ""
	}
	if holder := r.memberAt(m.address); holder != nil {
		return fmt.Sprintf("%s belongs to %s in raft's configuration; correct the list, or remove %[2]s", m.address, holder.ID)
	}
	if m.action == ActionReaddress {
		return r.whyNotMoved(m.server)
	}
	return ""
}

func (r *voterRegistry) whyNotMoved(srv *ServerState) string {
	switch {
	case confirmsMove(srv), srv.RaftAddress == parkingAddress(srv.ID):
		return ""
	case srv.Answering:
		return fmt.Sprintf("it is listed at %s but still answers at %s; correct the list, or stop the old process",
			srv.Address, srv.RaftAddress)
	case r.state.watchedTooBriefly(srv) && srv.Usurper == "":
		return "it may still answer at its old address, which this leader has only begun to watch"
	case srv.NotFoundAt == srv.Address && r.state.moveUnconfirmed(srv):
		return fmt.Sprintf("it is listed at %s but has not answered there; start it, or correct the list", srv.Address)
	}
	return ""
}

// confirmsMove reports whether srv itself confirms the new address that it is listed at. The leader
// can, and so can a server that is reached through a raft.ServerAddressProvider.
func confirmsMove(srv *ServerState) bool {
	return srv.Answering && srv.OwnAddress == srv.Address && srv.Address != srv.RaftAddress
}

// unreachableAsFollower reports whether the leader is not where raft has it, so that no other leader could reach it.
func unreachableAsFollower(leader *ServerState) bool {
	return confirmsMove(leader) || leader.NotFoundAt == leader.RaftAddress
}

// moveUnconfirmed reports whether only the list says that a voter has moved, where replies could have
// shown it. It may just be down, and if the list is wrong about a majority, nobody is ever elected.
func (s *State) moveUnconfirmed(srv *ServerState) bool {
	return s.RepliesIdentified && srv.voter() && srv.Usurper == "" && !confirmsMove(srv) && srv.RaftAddress != parkingAddress(srv.ID)
}

// liveQuorum keeps out any change that could not commit. Raft goes by a configuration as soon as
// it is written, so such a change would leave the cluster without a leader, and cannot be undone.
func (r *voterRegistry) liveQuorum(m move) string {
	if r.leaderStalled {
		return "the leader is stalled, so nothing can commit; see to its disk or its FSM, or restart it"
	}
	if m.action == ActionReaddress {
		return r.addressRisksMajority(m)
	}
	if r.tolerance() < 0 {
		return fmt.Sprintf("only %d of %d voters are responsive, which is no majority; bring voters back", r.responsive, r.voters)
	}
	if v := r.after(m); v.tolerance() < 0 {
		return fmt.Sprintf("only %d of %d voters would be responsive, which is no majority; bring back or remove the others first",
			v.responsive, v.voters)
	}
	return r.dependsOnBacklog(m)
}

// dependsOnBacklog keeps a majority from coming to depend on a voter whose FSM may be stuck.
func (r *voterRegistry) dependsOnBacklog(m move) string {
	if m.backedByFSMs(r.state, func(*ServerState) bool { return true }) { // the proof tests those with no backlog
		return ""
	}
	return "a majority would then need a voter whose FSM has a backlog; see to that one first"
}

// addressRisksMajority covers the two changes of a voter's address that may be no repair. Both can be
// told only from replies that say who sent them.
func (r *voterRegistry) addressRisksMajority(m move) string {
	if r.state.moveUnconfirmed(m.server) && r.tolerance() < 0 {
		return "nothing confirms that it has moved, and there is no responsive majority to undo a wrong address; bring voters back"
	}
	if !m.server.voter() || m.server.Usurper == "" || m.address != parkingAddress(m.server.ID) {
		return ""
	}
	// Raft counts the replies of voters that have each other's addresses, and parking one silences it.
	heard := 0
	for srv := range r.state.voters {
		if srv.Responsive || srv.Usurper != "" {
			heard++
		}
	}
	if heard > r.majority() {
		return ""
	}
	return "it must be parked to untangle the addresses, and the other voters that reply are no majority; bring voters back"
}

// minQuorum keeps a series of failures, or a wrong list, from shrinking the cluster until one more
// failure ends it. A swap gives the vote back at once, and a superseded server blocks its successor.
func (r *voterRegistry) minQuorum(m move) string {
	floor := r.state.Config.MinQuorum
	switch {
	case m.successor != nil, m.server.Superseded:
		return ""
	case m.dropsVoter() && r.voters-1 < floor:
		advice := "add a server, or lower MinQuorum"
		if next := r.nextVoter(); next != nil && r.potential > floor {
			advice = fmt.Sprintf("it waits for %s to get a vote", next.ID)
		}
		return fmt.Sprintf("%s would remain and MinQuorum is %d; %s", plural(r.voters-1, "voter"), floor, advice)
	case m.action == ActionRemove && m.server.potentialVoter() && r.potential-1 < floor:
		return fmt.Sprintf("%s would remain and MinQuorum is %d; add a server, or lower MinQuorum",
			plural(r.potential-1, "potential voter"), floor)
	}
	return ""
}

// lastSpare keeps a working vote from being given up while a dead one is kept: with five voters
// and one dead, demoting a live one would leave a cluster that the next failure stops.
func (r *voterRegistry) lastSpare(m move) string {
	if m.dropsVoter() && m.server.Responsive && r.responsive < r.voters && r.tolerance() > 0 && r.after(m).tolerance() == 0 {
		return "the cluster could not take another failure without its vote; bring back or remove the unresponsive voters first"
	}
	return ""
}

// reserved keeps the promise that a Reservation made: with five voters and two reserved, demoting one of
// the other three would stop the cluster when those two stop.
func (r *voterRegistry) reserved(m move) string {
	if !m.dropsVoter() || len(r.state.Config.Reserved) == 0 {
		return ""
	}
	var stopping []raft.ServerID
	for srv := range r.state.voters {
		if m.countsAsStopped(srv) {
			stopping = append(stopping, srv.ID)
		}
	}
	if len(stopping) == 0 || m.backedBy(r.state, func(srv *ServerState) bool { return srv.Responsive }) {
		return ""
	}
	return fmt.Sprintf("a majority needs its vote while the reservation of %s lasts", quorum.List(stopping))
}

// leader keeps the leader from demoting or removing itself, which shuts its raft down and leaves the
// cluster to an election. The planner answers this Hold with a transfer if it can.
func (r *voterRegistry) leader(m move) string {
	switch {
	case !m.dropsVoter() || m.server.ID != r.state.Leader:
		return ""
	case m.byHand:
		return "it is the leader; transfer leadership first, then ask the new leader"
	default:
		return "it is the leader, and no healthy voter that stays can take over yet"
	}
}
