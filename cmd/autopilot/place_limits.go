package main

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/autopilot/autopilot/placement"
)

// The limits of a placement file, which docs/limits.md states. A small file can ask for much, as the
// planner looks at every host for each rule, and a shard may cover them all.
const (
	maxHosts, maxShards = 50_000, 250_000
	maxAvoided          = 100
	maxLooks            = 20_000_000
	maxReplicas         = 2_000_000
)

func isRule(tag string) bool {
	return strings.HasPrefix(tag, "placement:") && tag != "placement:delete"
}

func (f placementFile) checkSize() error {
	rules, looks := map[string]bool{}, 0
	for _, s := range f.shards {
		for key, value := range s.Tags {
			if isRule(key) && !rules[value] {
				rules[value], looks = true, looks+len(f.hosts)*max(1, strings.Count(value, ";"))
			}
		}
	}
	if looks > maxLooks {
		return fmt.Errorf("the hosts, times the different filters and vary keys, are more than %d", maxLooks)
	}

	if len(f.hosts)*len(f.shards) <= maxReplicas {
		return nil
	}
	covered, total := map[string]int{}, 0
	for _, s := range f.shards {
		asked := 0
		for key, value := range s.Tags {
			if key == "placement:cover" {
				if _, known := covered[value]; !known {
					covered[value] = f.covered(value)
				}
				asked += covered[value]
			} else if isRule(key) {
				number, _, _ := strings.Cut(value, ";")
				count, _ := strconv.ParseUint(strings.TrimSpace(number), 10, 16) // the planner reports a bad one
				asked += int(count)
			}
		}
		total += min(asked, len(f.hosts))
		if total > maxReplicas {
			return fmt.Errorf("the shards ask for more than %d replicas", maxReplicas)
		}
	}
	return nil
}

// covered has the planner tell how many hosts match the filters of a placement:cover.
func (f placementFile) covered(filters string) int {
	probe := placement.Shard{ID: "probe", Tags: map[string]string{"placement:member": "1", "placement:cover": filters}}
	result, _ := placement.Plan(f.hosts, []placement.Shard{probe}) // the real plan reports any error
	return len(result.Moves)
}
