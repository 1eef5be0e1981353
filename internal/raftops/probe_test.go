package raftops_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestLoopProbeWritesNothingAndWaitsOnlyWhileTheLoopIsBlocked(t *testing.T) {
	bare(t, func(t *testing.T, c *cluster.Cluster, _ func()) {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		var probe raftops.LoopProbe
		leader := c.Leader()
		last := leader.Raft.LastIndex()
		go func() {
			for signal.Sleep(ctx, time.Second) {
				probe.Send(leader.Raft)
			}
		}()
		time.Sleep(time.Minute + time.Second/2)
		assert.Equal(t, last, leader.Raft.LastIndex())

		leader.Raft.Apply(nil, 0)
		time.Sleep(10 * time.Second)
		assert.Zero(t, probe.WaitingSince(), "an FSM that is stuck does not block the loop yet")

		c.HangDisk(leader.ID)
		leader.Raft.Apply(nil, 0)
		hung := time.Now()
		time.Sleep(10 * time.Second)
		assert.WithinRange(t, probe.WaitingSince(), hung, hung.Add(time.Second))

		c.MendDisk()
		time.Sleep(100 * time.Millisecond)
		assert.Zero(t, probe.WaitingSince())
	})
}
