package metrics_test

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/autopilot/autopilot/internal/testkit/program"
	"github.com/autopilot/autopilot/metrics"
	"github.com/autopilot/autopilot/testing/cluster"
)

func Example() {
	t := new(program.TB) // a test cluster stands in for the application
	defer t.Close()
	c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a")})
	c.State()

	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(c.Leader().Autopilot, "myapp"))

	families, err := registry.Gather()
	if err != nil {
		panic(err)
	}
	for _, f := range families {
		if name := f.GetName(); name == "myapp_autopilot_leader" || name == "myapp_autopilot_failure_tolerance" {
			fmt.Println(name, f.GetMetric()[0].GetGauge().GetValue())
		}
	}
	// Output:
	// myapp_autopilot_failure_tolerance 0
	// myapp_autopilot_leader 1
}
