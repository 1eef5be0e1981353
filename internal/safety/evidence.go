package safety

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/autopilot/autopilot"
)

// These are the Oracle's rules on disks and FSMs, and on when a vote moves.

// countBacklogs starts and stops the clocks of the backlogs, which count while most voters have none.
func (o *Oracle) countBacklogs() {
	count := !o.busy && 2*o.count(func(n *node) bool { return n.votes && (!n.backlogged || !n.answers) }) > o.voters()
	for _, n := range o.servers {
		if !count || !n.backlogged || !n.answers {
			n.counted = time.Time{}
		} else if n.counted.IsZero() {
			n.counted = o.now
		}
	}
}

func (o *Oracle) longBacklogged(n *node) bool {
	return !n.counted.IsZero() && o.now.Sub(n.counted) >= cmp.Or(o.config.StallThreshold, 5*time.Second)
}

func (n *node) keepsUp() bool         { return n.isResponsive() && n.counted.IsZero() }
func (n *node) votesAndKeepsUp() bool { return n.votes && n.keepsUp() }

func (o *Oracle) fitToLead(n *node) bool {
	return n.votes && n.id != o.leader && o.isHealthy(n) && !n.backlogged
}

func (o *Oracle) majorityWithoutLeader() bool {
	return 2*o.count(func(n *node) bool { return n.votes && n.id != o.leader && n.isResponsive() }) > o.voters()
}

// breachOfTransfer takes the reason on trust only to be stricter for it.
func (o *Oracle) breachOfTransfer(n *node, reason string) string {
	givesWay, mustGo := strings.HasPrefix(reason, "the leader's "), strings.HasPrefix(reason, "the leader is ")
	switch {
	case !n.votes || !o.isHealthy(n) || n.id == o.leader || (n.draining || o.reserved(n)) && !o.longBacklogged(o.get(o.leader)):
		return "leadership must go to another healthy voter that is neither draining nor reserved"
	case n.backlogged && (!mustGo || !n.counted.IsZero()):
		return "it is not fit to lead"
	case n.slowDisk && !mustGo && !o.longBacklogged(o.get(o.leader)):
		return "its disk is slow"
	case o.get(o.leader).notAt == o.get(o.leader).raftAt && !o.majorityWithoutLeader():
		return "live-quorum: the next leader would not find this one"
	case givesWay && !o.longBacklogged(o.get(o.leader)) && !o.get(o.leader).slowDisk:
		return "the leader's backlog has not counted for StallThreshold, and its disk is not slow"
	case givesWay && !o.majorityWithoutLeader():
		return "live-quorum: the others are no majority"
	}
	return ""
}

func (n *node) electable() bool { return n.votes && n.isResponsive() && n.diskWorks }

func (o *Oracle) breachOfSilence(n *node) string {
	switch {
	case n.id != o.leader || !n.diskHung && (!n.stalled || !o.longBacklogged(n)) && (!n.slowDisk || !o.transferFailed):
		return "only a leader that should give way, and cannot hand over, goes silent"
	case 2*o.count((*node).electable) <= o.voters():
		return "live-quorum: too few disks work to elect another"
	}
	return ""
}

// leaderLeftAiling finds a leader that should have given way, or does not say why it has not.
func (o *Oracle) leaderLeftAiling(holds []autopilot.Hold) error {
	leader := o.get(o.leader)
	backlogged := !leader.stalled && o.longBacklogged(leader)
	movable := o.any(o.fitToLead) && o.majorityWithoutLeader()
	switch {
	case !leader.stalled && !backlogged && !leader.slowDisk:
	case o.breachOfSilence(leader) == "", backlogged && movable:
		return errors.New("the leader could have given way")
	case !slices.ContainsFunc(holds, func(h autopilot.Hold) bool { return h.Action == autopilot.ActionResign }):
		return errors.New("no Hold explains why the leader has not given way")
	}
	return nil
}

// keepsVote reports whether it is too soon to demote n, for a successor if there is one.
func (o *Oracle) keepsVote(n, successor *node) bool {
	departed := n.status == "left" || n.status == "stale" && o.now.Sub(n.unlisted) >= o.config.StaleGrace
	if n.isResponsive() || n.draining || n.replica || departed || o.now.Sub(n.unresponsive) >= o.config.ServerStabilizationTime {
		return false
	}
	return n.answers && !n.stalled || successor != nil && successor.zone != n.zone && o.votesBeside(n) < o.votesBeside(successor)+2
}

// votesBeside counts the votes of n's zone. A server without one is alone in its own.
func (o *Oracle) votesBeside(n *node) int {
	return o.count(func(c *node) bool { return c.votes && (c == n || c.zone != "" && c.zone == n.zone) })
}

// zoneHoldsQuorum reports whether the responsive voters outside some zone are no majority.
func (o *Oracle) zoneHoldsQuorum() bool {
	return o.any(func(n *node) bool {
		outside := o.count(func(c *node) bool { return c.votes && c.isResponsive() && c.zone != n.zone })
		return n.zone != "" && n.votes && n.isResponsive() && 2*outside <= o.voters()
	})
}

// needed reports whether a demoted server may have its vote back at once. It tries the vote in every place.
func (o *Oracle) needed(n *node) bool {
	if !n.demoted || n.votes || o.now.Sub(n.reinstated) < 10*time.Minute {
		return false
	}
	fragile, zoneHolds := o.spare(nil) == 0, o.zoneHoldsQuorum()
	mends := func() bool { return fragile && o.spare(nil) > 0 || zoneHolds && !o.zoneHoldsQuorum() }
	n.votes = true
	defer func() { n.votes = false }()
	return mends() || o.any(func(c *node) bool {
		if c == n || !c.votes {
			return false
		}
		c.votes = false
		defer func() { c.votes = true }()
		return mends()
	})
}

// lacksPartner reports whether n's vote would make an even number that no other step makes odd again.
// It asks only under TargetVoters, and only where no voter is on its way out.
func (o *Oracle) lacksPartner(n *node) bool {
	voters, target := o.voters(), o.config.TargetVoters
	return o.BuiltIn && voters%2 == 1 && target%2 == 1 && voters < target && voters >= o.config.MinQuorum &&
		!o.any(func(c *node) bool { return c != n && o.promotable(c) || c.votes && c.replica })
}

// deadVoteLeft finds a vote that should have been taken from a silent or stalled voter of an even number.
func (o *Oracle) deadVoteLeft() error {
	for _, n := range o.servers {
		demotion := autopilot.Step{Action: autopilot.ActionDemote, ID: n.id}
		if o.voters()%2 == 0 && n.votes && (!n.answers || n.stalled) && !o.superseded(n) && o.Breach(demotion) == "" {
			return fmt.Errorf("demote %s is allowed and was left undone, with an even number of voters", n.id)
		}
	}
	return nil
}
