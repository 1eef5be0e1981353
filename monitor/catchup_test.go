package monitor_test

import (
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

// slowLoader is an FSM that keeps nothing, and takes its time over a snapshot.
type slowLoader struct{ raft.MockFSM }

func (*slowLoader) Apply(*raft.Log) any { return nil }

func (*slowLoader) Restore(io.ReadCloser) error {
	time.Sleep(1800 * time.Millisecond)
	return nil
}

func TestLogIsKeptOnlyUpToItsBoundAndStateThenNamesTheLoop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stores := map[raft.ServerID]raft.LogStore{}
		c := cluster.Start(t, cluster.Options{
			Pipes: true,
			FSM:   func(raft.ServerID) raft.FSM { return new(slowLoader) },
			Raft: func(c *raft.Config) {
				c.TrailingLogs, c.SnapshotThreshold, c.SnapshotInterval = 5, 1, 100*time.Millisecond
			},
			SetUp: func(id raft.ServerID, w *cluster.Wiring) (err error) {
				stores[id], w.Monitor = w.Logs, monitor.Wrap(w.Transport)
				w.Monitor.KeepAtMost(10_000)
				w.Transport = w.Monitor.Transport()
				w.Logs, err = w.Monitor.WatchDisk(w.Logs, w.Stable)
				return err
			},
		})
		leader, follower := c.Leader(), c.Followers()[0]
		write := func(entries, size int) {
			for range entries {
				require.NoError(t, c.Apply(make([]byte, size)))
				time.Sleep(50 * time.Millisecond)
				first, _ := stores[leader.ID].FirstIndex() // it is in memory
				require.Less(t, int(leader.Raft.LastIndex()-first)*size, 25_000)
			}
		}
		write(40, 1000)
		c.Wipe(follower)
		write(200, 1000)
		srv, _ := c.State().Server(follower)
		assert.True(t, srv.Outpaced)
		assert.Contains(t, srv.Reason, "one snapshot after another")

		write(200, 10)
		srv, _ = c.Wait(time.Second, func(s autopilot.State) bool { return s.Healthy }).Server(follower)
		assert.False(t, srv.Outpaced)
	})
}
