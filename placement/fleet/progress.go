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
	// Moving is the number of shards that are changing, or between two leaders.
	Moving int `json:"moving"`
	// Waiting is the number of shards whose next move waits for room under the limits.
	Waiting int `json:"waiting"`
	// Holds has the shards that wait for something else, sorted by shard.
	Holds []Hold `json:"holds"`
	// Unplaced has what no move can mend.
	Unplaced []placement.Unplaced `json:"unplaced"`
}

// Settled reports whether every shard is where it should be, with nothing left to do.
func (p Progress) Settled() bool {
	return p.Problem == "" && p.Moving+p.Waiting+len(p.Holds)+len(p.Unplaced) == 0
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
	RuleNoQuorum  Rule = "no-quorum" // its group has no leader, and is left alone
	RuleAutopilot Rule = "autopilot" // its autopilot is paused, or cannot read the Roster
	RuleHostDown  Rule = "host-down" // a host is down, and may come back
	RuleUnhealthy Rule = "unhealthy" // a replica is not healthy, though its host is up
	RuleBootstrap Rule = "bootstrap" // it is new, and not all of its members can be placed
	RuleRetry     Rule = "retry"     // a write failed, and will be tried again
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
	for _, u := range p.Unplaced {
		if _, was := slices.BinarySearchFunc(old.Unplaced, u, compareUnplaced); !was {
			log.Warn("not placed", "shard", u.Shard, "group", u.Group, "missing", u.Missing, "reason", u.Reason)
		}
	}
}
