// Package safety states the autopilot's rules a second time, for tests. It reads only the facts in a
// State, and shares no code with the planner or the guard: slow and plain where they are quick.
package safety

import (
	"cmp"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// An Oracle is a cluster that can tell whether a step is allowed.
type Oracle struct {
	config         autopilot.Config
	now            time.Time
	leader         raft.ServerID
	servers        []*node
	busy           bool
	transferFailed bool // of this leader, lately

	lastLeader  *node // if leadership has changed in the steps that were replayed
	justDemoted *node // by the last step, which may be half a swap
	heir        *node // that step's successor, if it was fit for the vote before it

	// ClaimantMustReply is true where replies tell who sent them.
	ClaimantMustReply bool
	// BuiltIn is true where the Promoter is the built-in one.
	BuiltIn bool
	// Excused has the servers that count as stable while healthy, by one of the exceptions.
	Excused []raft.ServerID
}

type node struct {
	id                        raft.ServerID
	member, votes             bool
	status                    string // also "stale"
	listedAt, raftAt, saysAt  raft.ServerAddress
	notAt                     raft.ServerAddress // it was looked for there in vain
	usurper                   raft.ServerID
	answers, behind, dead     bool // dead: it would not answer anywhere
	replica, draining         bool
	inherited                 bool // it was a member at that change
	retired                   bool
	demoted                   bool
	reinstated                time.Time // when it last got a vote without waiting
	reservedUntil             time.Time
	healthy, silent, unlisted time.Time // since when

	zone                           string
	stalled, backlogged            bool
	diskHung, diskWorks, slowDisk  bool
	unresponsive, counted, watched time.Time // since when; counted is for its backlog
}

// NewOracle takes the facts of s. The servers in down answer nowhere.
func NewOracle(s autopilot.State, down ...raft.ServerID) *Oracle {
	o := &Oracle{config: s.Config, now: s.Time, leader: s.Leader, busy: s.Busy, ClaimantMustReply: s.RepliesIdentified}
	o.transferFailed = slices.ContainsFunc(s.Blocked, func(h autopilot.Hold) bool { return h.Action == autopilot.ActionTransfer && h.ID != "" })
	nodes := make([]node, len(s.Servers))
	for i := range s.Servers {
		srv := &s.Servers[i]
		nodes[i] = node{
			id: srv.ID, member: srv.Suffrage != autopilot.NonMember, votes: srv.Suffrage == autopilot.Voter, status: srv.Status.String(),
			listedAt: srv.Address, raftAt: srv.RaftAddress, saysAt: srv.OwnAddress, notAt: srv.NotFoundAt, usurper: srv.Usurper,
			demoted: srv.Demoted, reinstated: srv.ReinstatedAt,
			behind: srv.Lagging, dead: slices.Contains(down, srv.ID),
			replica: srv.ReadReplica, draining: srv.Drain || slices.Contains(s.Config.Drained, srv.ID),
			healthy: srv.HealthySince, silent: srv.SilentSince, unlisted: srv.StaleSince,
			zone: srv.Tags[s.Config.ZoneTag], stalled: srv.Stalled, backlogged: srv.Backlogged, diskHung: srv.DiskHung, diskWorks: srv.DiskWorks,
			slowDisk:     srv.SlowDisk,
			unresponsive: srv.UnresponsiveSince, counted: srv.BackloggedSince, watched: srv.WatchedSince,
		}
		n := &nodes[i]
		n.answers = n.member && srv.Answering && !n.dead
		if srv.Stale {
			n.status = "stale"
		}
		if slices.Contains(s.Config.Retired, n.id) {
			n.retired, n.draining = true, true
		}
		for _, r := range s.Config.Reserved {
			if r.ID == n.id {
				n.reservedUntil = r.Until
			}
		}
		o.servers = append(o.servers, n)
	}
	o.countBacklogs()
	return o
}

func (n *node) listedLive() bool   { return n.status == "alive" || n.status == "unknown" }
func (n *node) isResponsive() bool { return n.answers && !n.behind && !n.stalled }
func (n *node) couldVote() bool    { return n.votes || n.member && !n.replica }

func (n *node) hasFailed() bool {
	return n.status == "failed" || n.status == "left" || n.status == "unknown" && !n.answers && n.listedAt == n.raftAt
}

func (o *Oracle) isHealthy(n *node) bool {
	return n.isResponsive() && n.listedLive() && !o.longBacklogged(n)
}

func (o *Oracle) count(met func(*node) bool) (n int) {
	for _, s := range o.servers {
		if met(s) {
			n++
		}
	}
	return n
}

func (o *Oracle) any(met func(*node) bool) bool { return slices.ContainsFunc(o.servers, met) }

func (o *Oracle) get(id raft.ServerID) *node {
	if i := slices.IndexFunc(o.servers, func(n *node) bool { return n.id == id }); i >= 0 {
		return o.servers[i]
	}
	return nil
}

func (o *Oracle) voters() int { return o.count(func(n *node) bool { return n.votes }) }

// spare returns how many more responsive voters than a majority there are, once without has no vote.
func (o *Oracle) spare(without *node) int {
	voters := o.count(func(n *node) bool { return n.votes && n != without })
	up := o.count(func(n *node) bool { return n.votes && n != without && n.isResponsive() })
	for needed := 0; ; needed++ {
		if 2*needed > voters {
			return up - needed
		}
	}
}

func (o *Oracle) deadVoter() bool {
	return o.any(func(n *node) bool { return n.votes && !n.isResponsive() })
}

func (o *Oracle) promotable(n *node) bool {
	return n.member && !n.votes && o.isHealthy(n) && (o.waited(n) || o.needed(n) || o.heir == n) && !n.replica && !n.draining && !o.reserved(n)
}

func (o *Oracle) waited(n *node) bool {
	return o.now.Sub(n.healthy) >= o.config.ServerStabilizationTime || slices.Contains(o.Excused, n.id) || o.standsInForLastLeader(n) ||
		n.demoted && o.voters() < o.config.MinQuorum
}

func (o *Oracle) reserved(n *node) bool { return o.now.Before(n.reservedUntil) }

// breaksAReservation reports whether the reserved voters could not stop once n has no vote.
func (o *Oracle) breaksAReservation(n *node) bool {
	staying := o.count(func(c *node) bool { return c.votes && c != n && c.isResponsive() && !o.reserved(c) })
	return n.isResponsive() && !o.reserved(n) && 2*staying <= o.voters()-1
}

// Promotable returns the servers that are fit for a vote.
func (o *Oracle) Promotable() (ids []raft.ServerID) {
	for _, n := range o.servers {
		if o.promotable(n) {
			ids = append(ids, n.id)
		}
	}
	return ids
}

func (o *Oracle) superseded(n *node) bool {
	if !n.member || n.answers || n.status == "alive" || n.listedLive() && n.listedAt != n.raftAt {
		return false
	}
	return o.any(func(c *node) bool {
		return c != n && c.listedLive() && (c.member || !c.retired) && c.listedAt == n.raftAt && (!o.ClaimantMustReply || n.usurper == c.id)
	})
}

// Breach returns the rule that a step at the Oracle's time would break, or nothing.
func (o *Oracle) Breach(step autopilot.Step) string {
	n := o.get(step.ID)
	switch {
	case n == nil || n.member == (step.Action == autopilot.ActionAdd):
		return "its membership does not fit the step"
	case o.config.Paused:
		return "paused"
	case step.Action == autopilot.ActionResign:
		return o.breachOfSilence(n)
	case o.get(o.leader).stalled:
		return "live-quorum: the leader is stalled"
	case step.Action == autopilot.ActionReaddress:
		return cmp.Or(o.breachOfAddress(n, step.Address), o.breachOfMove(n, step.Address))
	case o.spare(nil) < 0:
		return "live-quorum: no responsive majority before"
	}
	switch step.Action {
	case autopilot.ActionAdd:
		return o.breachOfAddress(n, step.Address)
	case autopilot.ActionPromote:
		if !o.promotable(n) {
			return "it is not stable, or may not vote"
		}
		if o.voters()%2 == 1 && o.deadVoter() {
			return "the unresponsive voter must be demoted first"
		}
		if o.lacksPartner(n) {
			return "pair: it makes an even number, short of an odd target"
		}
		if !n.keepsUp() && 2*o.count((*node).votesAndKeepsUp) <= o.voters()+1 {
			return "live-quorum: the majority would need a backlog"
		}
	case autopilot.ActionTransfer:
		return o.breachOfTransfer(n, step.Reason)
	case autopilot.ActionDemote:
		if !n.votes {
			return "it has no vote"
		}
		return o.breachOfVote(n, o.voters()%2 == 1 && !n.isResponsive() && o.any(o.promotable))
	default:
		return o.breachOfRemoval(n)
	}
	return ""
}

func (o *Oracle) breachOfAddress(n *node, to raft.ServerAddress) string {
	switch {
	case n.retired && !n.member:
		return "it is retired"
	case !n.listedLive():
		return "it is not listed as alive or unknown"
	case o.any(func(c *node) bool { return c.member && c.raftAt == to }):
		return "address-conflict: the address is taken"
	case n.answers && n.saysAt != n.listedAt:
		return "address-conflict: it still answers at its old address"
	case to != n.listedAt && !o.any(func(c *node) bool { return c != n && c.member && c.listedAt == n.raftAt }):
		return "it is parked for nobody"
	}
	return ""
}

// breachOfMove has the rules for an address that need replies which tell who sent them.
func (o *Oracle) breachOfMove(n *node, to raft.ServerAddress) string {
	confirmed := n.answers || n.usurper != "" || n.parked()
	heard := o.count(func(c *node) bool { return c.votes && (c.isResponsive() || c.usurper != "") })
	switch {
	case !confirmed && o.unwatched(n):
		return "address-conflict: it may still answer at its old address"
	case !n.votes:
	case !confirmed && o.ClaimantMustReply && n.notAt == n.listedAt:
		return "address-conflict: it has not answered at its new address"
	case !confirmed && o.ClaimantMustReply && o.spare(nil) < 0:
		return "live-quorum: no majority could undo a wrong address"
	case to != n.listedAt && n.usurper != "" && 2*(heard-1) <= o.voters():
		return "live-quorum: raft needs the replies from its address"
	}
	return ""
}

func (n *node) parked() bool { return n.raftAt == raft.ServerAddress("parked/"+n.id) }

// unwatched reports whether the leader has had too little time to tell that n is unresponsive.
func (o *Oracle) unwatched(n *node) bool {
	return !n.isResponsive() && o.now.Sub(n.watched) < o.config.LastContactThreshold
}

func (o *Oracle) breachOfVote(n *node, exempt bool) string {
	switch {
	case o.unwatched(n):
		return "grace: the leader has only begun to watch it"
	case o.spare(n) < 0:
		return "live-quorum: no responsive majority after"
	case n.keepsUp() && 2*(o.count((*node).votesAndKeepsUp)-1) <= o.voters()-1:
		return "live-quorum: the majority would need a backlog"
	case o.voters() <= o.config.MinQuorum && !exempt && !o.superseded(n):
		return "min-quorum: too few voters remain"
	case n.isResponsive() && o.deadVoter() && o.spare(nil) > 0 && o.spare(n) == 0:
		return "last-spare"
	case o.breaksAReservation(n):
		return "reserved"
	case n.id == o.leader:
		return "leader"
	}
	return ""
}

func (o *Oracle) silenceAllowed(n *node) time.Duration {
	if n.couldVote() || o.config.DeadReplicaThreshold == 0 {
		return o.config.DeadServerThreshold
	}
	return o.config.DeadReplicaThreshold
}

func (o *Oracle) breachOfRemoval(n *node) string {
	healthyVoters := o.count(func(c *node) bool { return c.votes && o.isHealthy(c) })
	stale := o.count(func(c *node) bool { return c.status == "stale" })
	switch {
	case n.status != "stale" && !n.hasFailed() && !n.retired:
		return "it is neither stale, failed nor retired"
	case !o.config.CleanupDeadServers && !n.retired:
		return "cleanup-off"
	case o.unwatched(n):
		return "grace: the leader has only begun to watch it"
	case o.superseded(n):
	case n.retired && n.couldVote() && o.count((*node).couldVote) <= o.config.MinQuorum:
		return "min-quorum: too few potential voters remain"
	case n.retired:
	case n.status == "failed" && n.answers:
		return "still-answering"
	case n.status == "stale" && o.now.Sub(n.unlisted) < o.config.StaleGrace:
		return "grace: not stale for long enough"
	case (n.status == "failed" || n.status == "unknown") && o.now.Sub(n.silent) < o.silenceAllowed(n):
		return "grace: not silent for long enough"
	case n.status == "stale" && n.answers && (healthyVoters < 3 && healthyVoters < stale || n.votes && healthyVoters < o.config.MinQuorum):
		return "list-doubt"
	case n.couldVote() && o.count((*node).couldVote) <= o.config.MinQuorum:
		return "min-quorum: too few potential voters remain"
	}
	if n.votes {
		return o.breachOfVote(n, false)
	}
	return ""
}

// apply changes the cluster as the rules of a cluster file say that a step does.
func (o *Oracle) apply(step autopilot.Step) {
	o.justDemoted = nil
	switch n := o.get(step.ID); step.Action {
	case autopilot.ActionAdd, autopilot.ActionReaddress:
		n.member, n.raftAt, n.healthy, n.silent = true, step.Address, o.now, o.now
		n.unresponsive, n.usurper = o.now, ""
		n.answers = n.id == o.leader || !n.dead && n.raftAt == n.listedAt
	case autopilot.ActionPromote:
		if !o.waited(n) {
			n.reinstated = o.now
		}
		n.votes, n.demoted = true, false
	case autopilot.ActionDemote:
		n.votes, n.demoted, o.justDemoted = false, true, n
	case autopilot.ActionTransfer:
		old := o.get(o.leader)
		old.answers = old.raftAt == old.listedAt && old.notAt != old.raftAt
		old.backlogged = old.backlogged && old.answers
		o.changeLeader(n)
	case autopilot.ActionResign:
		o.changeLeader(o.servers[slices.IndexFunc(o.servers, (*node).electable)])
	case autopilot.ActionRemove:
		n.member, n.votes, n.answers, n.raftAt, n.demoted = false, false, false, "", false
		o.servers = slices.DeleteFunc(o.servers, func(c *node) bool { return c == n && (!n.retired || !n.listedLive()) })
	}
}

// changeLeader starts every clock again. The new leader has never seen the record of a stale server.
func (o *Oracle) changeLeader(n *node) {
	o.lastLeader, o.leader, o.transferFailed = o.get(o.leader), n.id, false
	for _, c := range o.servers {
		c.healthy, c.silent, c.unlisted, c.unresponsive, c.counted = o.now, o.now, o.now, o.now, time.Time{}
		c.diskHung, c.diskWorks, c.inherited, c.reinstated = false, false, c.member, time.Time{}
		if c.member {
			c.watched = o.now
		}
		if c.status == "stale" {
			c.listedAt, c.zone, c.replica, c.draining = c.raftAt, "", false, slices.Contains(o.config.Drained, c.id)
		}
	}
}

// standsInForLastLeader reports whether n need not stabilize again, as the leader that watched it is down.
func (o *Oracle) standsInForLastLeader(n *node) bool {
	last := o.lastLeader
	return n.inherited && last != nil && (last.votes || o.justDemoted == last) && !last.answers && !o.unwatched(last)
}
