package fleet

import (
	"cmp"
	"slices"

	"github.com/hashicorp/go-hclog"

	"github.com/autopilot/autopilot/placement"
)

// Progress is what a Controller does, and what it does not.
type Progress struct {
	Term uint64 `json:"term"`
	// Problem says why nothing is being changed when the hosts or the shards cannot be used.
	Problem string `json:"problem,omitempty"`
	// Moving has the shards that are changing, or between two leaders. Every list is sorted by shard.
	Moving []string `json:"moving"`
	// Waiting has the shards whose next move waits for room under the limits, and those that have
	// yet to be asked for their State.
	Waiting []string `json:"waiting"`
	// Holds has the shards that wait for something else.
	Holds []Hold `json:"holds"`
	// Unplaced has what no move can mend.
	Unplaced []placement.Unplaced `json:"unplaced"`
	// Avoided says, by host, why it gets a new replica only for want of another.
	Avoided map[string]string `json:"avoided,omitempty"`
}

// Settled reports whether every shard is where it should be, with nothing left to do.
func (p Progress) Settled() bool {
	return p.Problem == "" && len(p.Moving)+len(p.Waiting)+len(p.Holds)+len(p.Unplaced) == 0
}

// Hold says what a shard waits for.
type Hold struct {
	Shard  string `json:"shard"`
	Rule   Rule   `json:"rule"`
	Reason string `json:"reason"`
}

// Rule names a kind of Hold.
type Rule string

// What a shard can wait for.
const (
	RuleNoQuorum      Rule = "no-quorum"     // its group has no leader, and is left alone
	RuleAutopilot     Rule = "autopilot"     // its autopilot is paused, cannot read the Roster, or holds a move
	RuleHostDown      Rule = "host-down"     // a host is down
	RuleUnhealthy     Rule = "unhealthy"     // a replica is not healthy, though its host is up
	RuleBootstrap     Rule = "bootstrap"     // it is new, and cannot begin
	RuleRetry         Rule = "retry"         // a write failed, and will be tried again
	RuleUnreplaceable Rule = "unreplaceable" // a replica has failed, and no other host can take it
	RuleDeleted       Rule = "deleted"       // its mark was taken off after its deletion had begun
)

func compareHolds(a, b Hold) int {
	return cmp.Or(cmp.Compare(a.Shard, b.Shard), cmp.Compare(a.Rule, b.Rule))
}

func compareUnplaced(a, b placement.Unplaced) int {
	return cmp.Or(cmp.Compare(a.Shard, b.Shard), cmp.Compare(a.Group, b.Group))
}

// logChanges logs what begins and ends between two passes.
func (p *Progress) logChanges(log hclog.Logger, old *Progress) {
	old = cmp.Or(old, new(Progress))
	if p.Problem != old.Problem && p.Problem != "" {
		log.Warn("changing nothing", "problem", p.Problem)
	}
	for _, h := range p.Holds {
		if _, was := slices.BinarySearchFunc(old.Holds, h, compareHolds); !was {
			log.Warn("hold began", "shard", h.Shard, "rule", h.Rule, "reason", h.Reason)
		}
	}
	for _, h := range old.Holds {
		if _, is := slices.BinarySearchFunc(p.Holds, h, compareHolds); !is {
			log.Info("hold ended", "shard", h.Shard, "rule", h.Rule)
		}
	}
	for host, reason := range p.Avoided {
		if old.Avoided[host] == "" {
			log.Warn("avoiding a host", "host", host, "reason", reason)
		}
	}
	for host := range old.Avoided {
		if p.Avoided[host] == "" {
			log.Info("no longer avoiding a host", "host", host)
		}
	}
	for _, u := range p.Unplaced {
		if _, was := slices.BinarySearchFunc(old.Unplaced, u, compareUnplaced); !was {
			log.Warn("not placed", "shard", u.Shard, "group", u.Group, "missing", u.Missing, "reason", u.Reason)
		}
	}
}
