package scenario_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A new leader's first replies may be to appends, which tell of no backlog.
func TestALeaderThatMustGoAtOnceStillAvoidsAStuckFSM(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{Pipes: true})
		c.WaitForVoters(time.Minute, "a", "b", "c")
		stuck, next := c.Followers()[0], c.Followers()[1]
		c.StickFSM(stuck)
		for range 3 {
			require.NoError(t, c.Apply(nil))
			time.Sleep(time.Second)
		}
		c.List.Edit(stuck, func(s *autopilot.Server) { s.LeaderPriority = 1 })
		for range 30 {
			leader := c.Leader()
			c.List.Configure(func(c *autopilot.Config) { c.Drained = []raft.ServerID{next} })
			require.NoError(t, leader.Raft.LeadershipTransferToServer(next, c.Node(next).Address).Error())
			time.Sleep(2 * time.Second)
			require.Equal(t, leader.ID, c.Leader().ID, "%s", c)
		}
	})
}
