package metrics_test

import (
	"fmt"
	"os"
	"regexp"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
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

func TestStallsAndBacklogs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a", "b", "c", "d", "e"), Pipes: true})
		leader, followers := c.Leader(), c.Followers()
		// after returns what the first leader reports after ten seconds of writes.
		after := func() map[string]float64 {
			for range 20 {
				leader.Raft.Apply(nil, time.Millisecond)
				time.Sleep(500 * time.Millisecond)
			}
			return scrape(t, leader, "")
		}
		of := func(name string, id raft.ServerID) string { return "autopilot_node_" + name + " " + string(id) }
		const shouldGiveWay, diskHung, resigned = "autopilot_leader_should_give_way", "autopilot_leader_disk_hung", "autopilot_steps_total resign"

		c.StickFSM() // a busy cluster sets off no alert
		assert.Subset(t, after(), map[string]float64{
			of("backlogged", leader.ID): 1, of("backlog_seconds", leader.ID): 0, of("backlog_seconds", followers[0]): 0, shouldGiveWay: 0,
		})
		c.MendFSM()

		c.List.Configure(func(config *autopilot.Config) { config.Paused = true })
		c.HangDisk(followers[0])
		after()
		c.StickFSM(leader.ID)
		values := after()
		assert.Subset(t, values, map[string]float64{
			of("stalled", followers[0]): 1, of("stalled", leader.ID): 0, of("backlogged", followers[1]): 0, shouldGiveWay: 1, diskHung: 0,
		})
		assert.InDelta(t, 8.5, values[of("backlog_seconds", leader.ID)], 1)
		c.MendFSM()

		c.HangDisk(leader.ID)
		assert.Subset(t, after(), map[string]float64{of("stalled", leader.ID): 1, shouldGiveWay: 1, diskHung: 1, resigned: 0})
		c.List.Configure(func(config *autopilot.Config) { config.Paused = false })
		assert.Subset(t, after(), map[string]float64{"autopilot_leader": 0, resigned: 1})
	})
}
