package main

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/served"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestPlanOfAnExportPrintsTheLiveForecast(t *testing.T) {
	c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a"), Autopilot: []autopilot.Option{autopilot.WithJoinsOnRequest()}})
	c.List.Set(autopilot.Server{ID: "b", Address: "b:8300"})
	c.Wait(time.Minute, func(s autopilot.State) bool { return len(s.Holds) > 0 })
	address := served.Serve(t, c, operator.Options{}).Of("a").URL
	printed := func(stdin string, args ...string) string {
		var stdout, stderr strings.Builder
		require.Zero(t, run(append(args, "--addr", address), strings.NewReader(stdin), &stdout, &stderr), stderr.String())
		return stdout.String()
	}

	export, live := printed("", "export"), printed("", "forecast")
	assert.Contains(t, live, "on-request")
	assert.Equal(t, live, printed(export, "plan", "-"))
	assert.Equal(t, printed("", "forecast", "--json"), printed(export, "plan", "--json", "-"))
}
