package scenario_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/testing/cluster"
)

// The bit that tells of a backlog also answers the disk checks of a leader whose disk hangs.
func TestABacklogIsSeenToEndWhileTheLeaderAsksForDiskChecks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{Pipes: true})
		c.WaitForVoters(time.Minute, "a", "b", "c")
		leader, stuck, other := c.Leader(), c.Followers()[0], c.Followers()[1]
		c.StickFSM(stuck)
		for range 3 {
			require.NoError(t, c.Apply(nil))
			time.Sleep(time.Second)
		}
		c.HangDisk(leader.ID, other) // too few are left for it to go silent
		leader.Raft.Apply(nil, 0)
		time.Sleep(10 * time.Second)
		srv, _ := c.State().Server(stuck)
		require.True(t, srv.Backlogged)

		c.MendFSM(stuck)
		time.Sleep(2 * time.Second)
		srv, _ = c.State().Server(stuck)
		assert.False(t, srv.Backlogged)
		assert.True(t, srv.DiskWorks)
	})
}
