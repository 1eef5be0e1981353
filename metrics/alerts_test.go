package metrics_test

import (
	"os"
	"os/exec"
	"regexp"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/installed"
	"github.com/autopilot/autopilot/testing/cluster"
)

func read(t *testing.T, name string) string {
	text, err := os.ReadFile(name)
	require.NoError(t, err)
	return string(text)
}

func TestEveryAlertFires(t *testing.T) {
	cases := read(t, "alerts_test.yml")
	for _, m := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(read(t, "alerts.yml"), -1) {
		assert.Regexp(t, `alertname: `+m[1]+`\n.*\n +exp_alerts:\n +- `, cases, "no case shows it to fire")
	}
	output, err := exec.CommandContext(t.Context(), installed.Program(t, "promtool"), "test", "rules", "alerts_test.yml").CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// Between them, the stages raise every kind of risk that an alert names.
func TestRisks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		servers := cluster.Servers("a1", "b1", "c1")
		for i := range servers {
			servers[i].Tags = map[string]string{"zone": string(servers[i].ID[:1])}
		}
		c := cluster.Start(t, cluster.Options{Servers: servers, Config: func(c *autopilot.Config) { c.ZoneTag = "zone" }})
		var kinds []string
		for _, m := range regexp.MustCompile(`(?:kind="|# the risk )([a-z-]+)`).FindAllStringSubmatch(read(t, "alerts.yml"), -1) {
			kinds = append(kinds, m[1])
		}
		raised := func() (raised []string) {
			time.Sleep(20 * time.Second)
			values := scrape(t, c.Leader(), "")
			for _, kind := range kinds {
				require.Contains(t, values, "autopilot_risk "+kind)
				if values["autopilot_risk "+kind] == 1 {
					raised = append(raised, kind)
				}
			}
			return raised
		}
		assert.Empty(t, raised())
		c.Kill(c.Followers()[0])
		assert.ElementsMatch(t, []string{"no-tolerance", "zone-holds-quorum", "zone-down"}, raised())
		c.List.Configure(func(c *autopilot.Config) { c.ZoneTag, c.MinQuorum = "zoen", 4 })
		assert.ElementsMatch(t, []string{"no-tolerance", "below-min-quorum", "tag-unused"}, raised())
		c = cluster.Start(t, cluster.Options{UnwatchedDisks: true})
		assert.Equal(t, []string{"unprotected"}, raised())
	})
}
