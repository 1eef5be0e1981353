package scenario_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/testing/cluster"
)

// A burst reaches the FSM as one batch, and must not pass for so many batches that the old ones are gone.
func TestAStuckFSMStaysBackloggedThroughBurstsOfWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{Pipes: true})
		c.WaitForVoters(time.Minute, "a", "b", "c")
		stuck, leader := c.Followers()[0], c.Leader()
		c.StickFSM(stuck)
		c.SlowDisk(100*time.Millisecond, leader.ID) // so that the writes of a burst gather
		for range 5 {
			for range 30 {
				go leader.Raft.Apply(nil, 0)
			}
			time.Sleep(2 * time.Second)
		}
		srv, _ := c.State().Server(stuck)
		assert.True(t, srv.Backlogged)
		assert.False(t, srv.Healthy, "backlogged for only %s", time.Since(srv.BackloggedSince))
	})
}
