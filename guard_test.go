package autopilot_test

import (
	"cmp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/safety"
)

// TestExhaustiveCheckCatchesEachMissingRule shows that the check in internal/safety can fail.
func TestExhaustiveCheckCatchesEachMissingRule(t *testing.T) {
	require.Len(t, autopilot.GuardRules(), 10)
	// Where to look, if not among the core clusters of up to four servers.
	family := map[autopilot.Rule]string{
		autopilot.RuleCleanupOff: "waits", autopilot.RuleGrace: "waits", autopilot.RuleAddressConflict: "addresses",
		autopilot.RuleLastSpare: "drains", autopilot.RuleReserved: "reservations", autopilot.RuleLeader: "waits",
	}
	servers := map[autopilot.Rule]int{autopilot.RuleLastSpare: 6, autopilot.RuleReserved: 5, autopilot.RuleLeader: 3}
	// What the check then says, if not the rule's name.
	finding := map[autopilot.Rule]string{autopilot.RuleLeader: "is allowed and was left undone"} // it never hands over

	for _, rule := range autopilot.GuardRules() {
		t.Run(string(rule), func(t *testing.T) {
			autopilot.SwitchOff(t, rule)
			for _, f := range safety.Families(cmp.Or(servers[rule], 4)) {
				if f.Name != cmp.Or(family[rule], "core") {
					continue
				}
				for c := range f.Cases(0, 1) {
					if err := c.Check(); err != nil {
						if first, _, _ := strings.Cut(err.Error(), "\n"); strings.Contains(first, cmp.Or(finding[rule], string(rule))) {
							t.Log(first)
							return
						}
					}
				}
			}
			t.Fatal("nothing noticed that the rule is missing")
		})
	}
}
