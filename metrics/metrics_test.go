package metrics_test

import (
	"fmt"
	"os"
	"regexp"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/metrics"
	"github.com/autopilot/autopilot/testing/cluster"
)

// scrape returns each series' value, by names such as "autopilot_node_healthy b".
func scrape(t *testing.T, n *cluster.Node, prefix string) map[string]float64 {
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, registry.Register(metrics.NewCollector(n.Autopilot, prefix)))
	families, err := registry.Gather()
	require.NoError(t, err)
	values := map[string]float64{}
	for _, f := range families {
		for _, m := range f.GetMetric() {
			name := f.GetName()
			for _, label := range m.GetLabel() {
				name += " " + label.GetValue()
			}
			values[name] = m.GetGauge().GetValue() + m.GetCounter().GetValue() + float64(m.GetSummary().GetSampleCount())
		}
	}
	return values
}

func TestCollector(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{})
		const odd = "d\n\"\xff"
		const label = ` "d\n\"\xff"`
		c.Add(autopilot.Server{ID: odd})
		time.Sleep(time.Second)
		c.Kill(odd)
		require.NoError(t, c.Apply(nil))
		time.Sleep(time.Minute)

		values := scrape(t, c.Leader(), "kv")
		assert.Subset(t, values, map[string]float64{
			"kv_autopilot_leader": 1, "kv_autopilot_healthy": 0, "kv_autopilot_failure_tolerance": 1, "kv_autopilot_holds grace": 1,
			"kv_autopilot_node_healthy a": 1, "kv_autopilot_node_healthy" + label: 0, "kv_autopilot_node_lag_entries" + label: 1,
			"kv_autopilot_steps_total add": 1, "kv_autopilot_steps_total remove": 0,
		})
		assert.InDelta(t, 60, values["kv_autopilot_node_last_contact_seconds"+label], 0.2)
		assert.Positive(t, values["kv_autopilot_pass_duration_seconds"])

		rules, err := os.ReadFile("alerts.yml")
		require.NoError(t, err)
		for _, name := range regexp.MustCompile(`autopilot_\w+`).FindAllString(string(rules), -1) {
			assert.Regexp(t, `kv_`+name+`[ :]`, fmt.Sprint(values), "an alert uses a metric that does not exist")
		}

		time.Sleep(5 * time.Minute)
		values = scrape(t, c.Leader(), "")
		assert.Subset(t, values, map[string]float64{"autopilot_healthy": 1, "autopilot_steps_total remove": 1})
		assert.NotContains(t, fmt.Sprint(values), label)

		values = scrape(t, c.Node(c.Followers()[0]), "")
		assert.Contains(t, values, "autopilot_leader")
		assert.NotRegexp(t, "healthy|tolerance", fmt.Sprint(values))
	})
}
