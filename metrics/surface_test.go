package metrics_test

import (
	"regexp"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/surface"
	"github.com/autopilot/autopilot/metrics"
)

func TestSurface(t *testing.T) {
	descriptions := make(chan *prometheus.Desc)
	go func() {
		defer close(descriptions)
		metrics.NewCollector(nil, "").Describe(descriptions)
	}()
	parts := regexp.MustCompile(`fqName: "(\w+)".* variableLabels: (\{.*?\})`) // a Desc has only its String to show
	var facts []string
	for d := range descriptions {
		m := parts.FindStringSubmatch(d.String())
		require.NotNil(t, m, d)
		facts = append(facts, m[1]+m[2])
	}
	surface.Check(t, facts)
}
