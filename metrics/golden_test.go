package metrics_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/golden"
	"github.com/autopilot/autopilot/metrics"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestGoldenMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{})
		c.Add(autopilot.Server{ID: "d"})
		c.Wait(time.Minute, func(s autopilot.State) bool { // a metric with no series is not gathered
			d, _ := s.Server("d")
			return d.Suffrage == autopilot.NonVoter && d.Healthy && len(s.Holds) > 0
		})
		registry := prometheus.NewPedanticRegistry()
		require.NoError(t, registry.Register(metrics.NewCollector(c.Leader().Autopilot, "")))
		families, err := registry.Gather()
		require.NoError(t, err)
		var text strings.Builder
		for _, f := range families {
			fmt.Fprintf(&text, "%s %s: %s\n", f.GetName(), strings.ToLower(f.GetType().String()), f.GetHelp())
			for _, m := range f.GetMetric() {
				for _, label := range m.GetLabel() {
					fmt.Fprintf(&text, "  %s=%s\n", label.GetName(), label.GetValue())
				}
			}
		}
		golden.Check(t, "metrics", text.String())
	})
}
