package autopilot

import (
	"slices"
	"testing"
)

// GuardRules returns the rules of the guard, in order.
func GuardRules() (rules []Rule) {
	for _, g := range guard {
		rules = append(rules, g.rule)
	}
	return rules
}

// SwitchOff takes a rule out of the guard for the length of a test, which must not be parallel.
func SwitchOff(t *testing.T, rule Rule) {
	whole := guard
	t.Cleanup(func() { guard = whole })
	i := slices.Index(GuardRules(), rule)
	guard = slices.Concat(whole[:i], whole[i+1:])
}
