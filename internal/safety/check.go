package safety

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// A Case is a cluster to plan for.
type Case struct {
	State    autopilot.State
	Down     []raft.ServerID
	Promoter autopilot.Promoter // nil for the built-in one
}

// Check forecasts a Case and returns the first promise that the plan breaks.
func (c Case) Check() error {
	plan, err := autopilot.Forecast(c.State, c.Promoter, c.Down...)
	if err == nil {
		err = c.check(plan)
	}
	if err != nil {
		return fmt.Errorf("%w\n%s", err, c.Describe(plan))
	}
	return nil
}

func (c Case) check(plan autopilot.Outlook) error {
	o := NewOracle(c.State, c.Down...)
	o.BuiltIn = c.Promoter == nil
	if len(plan.Steps) > 4*len(o.servers) {
		return errors.New("the plan takes more than four steps for each server")
	}
	if err := o.Replay(plan.Steps); err != nil {
		return err
	}
	if end := NewOracle(plan.End); end.leader != o.leader || !slices.EqualFunc(end.servers, o.servers, func(a, b *node) bool {
		return a.id == b.id && a.member == b.member && a.votes == b.votes && a.raftAt == b.raftAt
	}) || plan.End.FailureTolerance != max(0, o.spare(nil)) {
		return errors.New("the steps do not lead to the end that the plan gives")
	}
	if slices.ContainsFunc(plan.End.Holds, func(h autopilot.Hold) bool { return h.Reason == "" }) {
		return errors.New("a Hold has no reason")
	}
	if err := o.unfinished(plan.End.Holds); err != nil {
		return err
	}

	if len(plan.Steps) > 0 {
		down := slices.DeleteFunc(slices.Clone(c.Down), func(id raft.ServerID) bool { return o.get(id) == nil })
		if again, err := autopilot.Forecast(plan.End, c.Promoter, down...); err != nil || len(again.Steps) > 0 {
			return errors.Join(fmt.Errorf("the finished plan plans more: %v", again.Steps), err)
		}
	}

	reversed := c.State
	reversed.Servers = slices.Clone(reversed.Servers)
	slices.Reverse(reversed.Servers)
	other, err := autopilot.Forecast(reversed, c.Promoter, c.Down...)
	if err != nil || !slices.Equal(other.Steps, plan.Steps) || !slices.Equal(other.End.Holds, plan.End.Holds) {
		return errors.Join(errors.New("the order of the input matters"), err)
	}
	return nil
}

// Replay takes the steps one by one, and returns an error for the first that breaks a rule.
func (o *Oracle) Replay(steps []autopilot.Step) error {
	for i, step := range steps {
		if step.Time.Before(o.now) || step.Reason == "" {
			return fmt.Errorf("step %d goes back in time, or has no reason", i+1)
		}
		o.now = step.Time
		n := o.get(step.ID)
		if breach := o.Breach(step); breach != "" {
			return fmt.Errorf("%s %s: %s", step.Action, step.ID, breach)
		}
		if step.Action == autopilot.ActionRemove && !o.superseded(n) && !n.retired && o.any(func(c *node) bool { return c.class() < n.class() && o.mayRemove(c) }) {
			return fmt.Errorf("remove %s: an earlier class has not been pruned", step.ID)
		}
		swap := step.Action == autopilot.ActionDemote && o.voters()%2 == 1 && !n.isResponsive()
		needsSecondHalf := swap && o.voters() <= o.config.MinQuorum && !o.superseded(n)
		var successor *node
		if swap && i+1 < len(steps) && steps[i+1].Action == autopilot.ActionPromote && strings.Contains(steps[i+1].Reason, "takes over") {
			successor = o.get(steps[i+1].ID)
		}
		if step.Action == autopilot.ActionDemote && o.keepsVote(n, successor) {
			return fmt.Errorf("demote %s: grace: it keeps its vote for ServerStabilizationTime", step.ID)
		}
		var heir *node
		if successor != nil && o.promotable(successor) {
			heir = successor
		}
		o.apply(step)
		o.heir = heir

		swap = successor != nil
		if !swap {
			o.countBacklogs() // nobody looks between the halves
		}
		if needsSecondHalf && !swap {
			return fmt.Errorf("demote %s: min-quorum: no promotion follows", step.ID)
		}
		if up := o.count(func(c *node) bool { return c.votes && c.isResponsive() }); swap && 2*up <= o.voters()+1 {
			return fmt.Errorf("no majority remains if %s dies as it is promoted", steps[i+1].ID)
		}
	}
	return nil
}

// class returns a member's place in the order of pruning.
func (n *node) class() (class int) {
	if n.status != "stale" {
		class += 2
	}
	if n.votes {
		class++
	}
	return class
}

func (o *Oracle) mayRemove(n *node) bool {
	return o.Breach(autopilot.Step{Action: autopilot.ActionRemove, ID: n.id}) == ""
}

// unfinished finds work that the rules allow and the plan leaves undone, or leaves unexplained. A
// guard that held everything would break no rule.
func (o *Oracle) unfinished(holds []autopilot.Hold) error {
	o.now = o.now.Add(1000 * time.Hour)
	if err := cmp.Or(o.leaderLeftAiling(holds), o.deadVoteLeft()); err != nil {
		return err
	}
	everyoneVotes := o.BuiltIn && o.config.TargetVoters == 0 && o.config.ZoneTag == ""
	for _, n := range o.servers {
		step := autopilot.Step{ID: n.id, Address: n.listedAt}
		switch {
		case n.member && (n.status == "stale" || n.hasFailed() || n.retired):
			step.Action = autopilot.ActionRemove
		case n.retired && !n.member:
			continue
		case !n.member && n.listedLive():
			step.Action = autopilot.ActionAdd
		case n.listedLive() && n.listedAt != n.raftAt:
			step.Action = autopilot.ActionReaddress
		case everyoneVotes && o.promotable(n):
			step.Action = autopilot.ActionPromote
		default:
			continue
		}
		breach := o.Breach(step)
		if breach == "leader" && everyoneVotes && n.raftAt == n.listedAt &&
			o.any(func(c *node) bool { return c.votes && o.isHealthy(c) && !c.draining && !c.replica }) {
			breach = "" // it could have handed over
		}
		if breach == "" {
			return fmt.Errorf("%s %s is allowed and was left undone", step.Action, n.id)
		}
		if !slices.ContainsFunc(holds, func(h autopilot.Hold) bool { return h.ID == n.id && h.Action == step.Action }) {
			return fmt.Errorf("%s %s is due, and no Hold explains why it was left (%s)", step.Action, n.id, breach)
		}
	}
	return nil
}

// Describe returns the cluster and its plan as text, for a test that fails.
func (c Case) Describe(plan autopilot.Outlook) string {
	var b strings.Builder
	fmt.Fprintf(&b, "%+v, led by %s, busy %t, identified %t\n", c.State.Config, c.State.Leader, c.State.Busy, c.State.RepliesIdentified)
	for i, n := range NewOracle(c.State, c.Down...).servers {
		s := c.State.Servers[i]
		fmt.Fprintf(&b, "  %s: %s, %s, answers %t, dead %t, behind %t, for %s, listed at %s, in raft at %s, replica %t, draining %t, %v %s\n",
			n.id, s.Suffrage, n.status, n.answers, n.dead, n.behind, c.State.Time.Sub(n.healthy), n.listedAt, n.raftAt, n.replica, n.draining, s.Tags, s.Version)
		fmt.Fprintf(&b, "     stalled %t, backlogged %t, disk hung %t, disk works %t, usurper %q, unwatched %t\n",
			n.stalled, n.backlogged, n.diskHung, n.diskWorks, n.usurper, !n.watched.IsZero())
	}
	for _, s := range plan.Steps {
		fmt.Fprintf(&b, "%s: %s %s %s\n", s.Time.Sub(plan.Start), s.Action, s.ID, s.Address)
	}
	for _, h := range plan.End.Holds {
		fmt.Fprintln(&b, h)
	}
	return b.String()
}
