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

func TestCommandsTellOfStallsAndBacklogs(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a", "b", "c", "d", "e"), Pipes: true, Config: func(c *autopilot.Config) {
		c.StallThreshold, c.LastContactThreshold, c.ServerStabilizationTime, c.Paused = time.Second, time.Second, 0, true
	}})
	c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
	require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "a"))
	c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
	address := served.Serve(t, c, operator.Options{}).Of("b").URL
	printed := func(args ...string) string { return invoke("", append(args, "--addr", address)...).stdout }

	// A disk that hangs while it stores a new term would make c silent, and not stalled.
	require.NoError(t, c.Apply(nil))
	require.Eventually(t, func() bool { return c.Node("c").Raft.AppliedIndex() >= c.Node("a").Raft.LastIndex() }, time.Minute, time.Millisecond)
	c.StickFSM("b")
	c.HangDisk("c")
	for range 3 { // each in a batch of its own, as the one that an FSM is stuck on does not show
		require.NoError(t, c.Apply(nil))
		require.Eventually(t, func() bool { return c.Node("b").Raft.AppliedIndex() >= c.Node("a").Raft.CommitIndex() }, time.Minute, time.Millisecond)
	}
	c.Wait(time.Minute, func(s autopilot.State) bool { return !s.Servers[1].Healthy && s.Servers[2].Stalled })
	assert.Contains(t, printed("status"), "a, b (backlogged), c (stalled), d, e")
	assert.Regexp(t, `its FSM has had a backlog .*; backlogged for \d`, printed("why", "b"))
	assert.Regexp(t, `(?s)it is stalled: it answers.*unresponsive for`, printed("why", "c"))
	assert.Regexp(t, `^not safe: .*"c" is unhealthy, as it is stalled`, printed("check", "--stop", "d,e"))

	c.HangDisk("a")
	c.Node("a").Raft.Apply(nil, 0)
	c.Wait(time.Minute, func(s autopilot.State) bool { return len(s.Holds) > 0 && s.Holds[0].Rule == autopilot.RulePaused })
	assert.Regexp(t, `(?s)no write succeeds.*a \(disk hung\).*resign a +paused`, printed("status"))
	assert.Contains(t, printed("why", "d"), "it has just made a durable write")
	const resumed = "  The autopilot is taken to be resumed now. While it is paused, it takes no step.\n"
	live := printed("forecast")
	assert.Contains(t, live, resumed)
	assert.Regexp(t, `now +resign a +its disk hangs`, live)
	assert.Regexp(t, `^The leader stays stalled`, invoke(printed("export"), "plan", "-").stdout)
	assert.Contains(t, invoke(printed("export"), "plan", "-").stdout, "If it were resumed now:\n\n"+strings.Replace(live, resumed, "", 1))
}
