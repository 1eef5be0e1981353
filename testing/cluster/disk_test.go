package cluster_test

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/testing/cluster"
)

// onPipes runs a test on three voters that have all applied one command, with no autopilot to step in.
func onPipes(t *testing.T, o cluster.Options, test func(t *testing.T, c *cluster.Cluster, leader *cluster.Node)) {
	synctest.Test(t, func(t *testing.T) {
		o.Pipes, o.Unmanaged = true, []raft.ServerID{"a", "b", "c"}
		c := cluster.Start(t, o)
		require.NoError(t, c.Apply([]byte("first")))
		time.Sleep(time.Second)
		test(t, c, c.Leader())
	})
}

func timed(t *testing.T, do func() error) time.Duration {
	began := time.Now()
	require.NoError(t, do())
	return time.Since(began)
}

func write(c *cluster.Cluster) func() error { return func() error { return c.Apply([]byte("x")) } }

func TestPipesCarryABurst(t *testing.T) {
	onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, leader *cluster.Node) {
		var writers sync.WaitGroup
		for range 200 {
			writers.Go(func() { assert.NoError(t, c.Apply(make([]byte, 16<<10))) })
		}
		writers.Wait()
		time.Sleep(time.Second)
		for _, n := range c.Nodes() {
			assert.Equal(t, leader.Raft.LastIndex(), n.Raft.AppliedIndex())
		}
	})
}

func TestFreezeOnPipes(t *testing.T) {
	onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, leader *cluster.Node) {
		c.Freeze(leader.ID, 10*time.Second)
		assert.NotEqual(t, leader.ID, c.Leader().ID)
		assert.NoError(t, c.Apply([]byte("x")))
	})
}

func TestHeartbeatsBypassABrokenDisk(t *testing.T) {
	for name, fault := range map[string]func(*cluster.Cluster, ...raft.ServerID){
		"hung": (*cluster.Cluster).HangDisk, "full": (*cluster.Cluster).FillDisk,
	} {
		t.Run(name, func(t *testing.T) {
			onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, leader *cluster.Node) {
				id, before := c.Followers()[0], leader.Raft.LastIndex()
				fault(c, id)
				require.NoError(t, c.Apply([]byte("x")))
				time.Sleep(10 * time.Second)
				assert.Equal(t, before, c.Node(id).Raft.LastIndex())
				assert.Less(t, time.Since(c.Node(id).Raft.LastContact()), 300*time.Millisecond)

				assert.Equal(t, before, c.Restart(id).Raft.LastIndex(), "the write is lost")
				time.Sleep(20 * time.Second)
				assert.Equal(t, before, c.Node(id).Raft.LastIndex(), "the fault outlasts a restart")

				c.MendDisk(id)
				time.Sleep(20 * time.Second)
				assert.Equal(t, leader.Raft.LastIndex(), c.Node(id).Raft.LastIndex())
			})
		})
	}
}

func TestAHungWriteGoesOnWhenMended(t *testing.T) {
	onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, _ *cluster.Node) {
		c.HangDisk()
		time.AfterFunc(time.Minute, func() { c.MendDisk() })
		assert.Equal(t, time.Minute, timed(t, write(c)))
	})
}

func TestAHungDiskStoresNoTerm(t *testing.T) {
	onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, leader *cluster.Node) {
		term, id := leader.Raft.CurrentTerm(), c.Followers()[0]
		c.HangDisk()
		c.Kill(leader.ID)
		time.Sleep(time.Minute)
		assert.Equal(t, term, c.Node(id).Raft.CurrentTerm())
		assert.Equal(t, term, c.Restart(id).Raft.CurrentTerm())
	}) // and the test can end while writes hang
}

func TestAFullDiskStoresATermButNoSnapshot(t *testing.T) {
	onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, leader *cluster.Node) {
		term := leader.Raft.CurrentTerm()
		c.FillDisk()
		assert.ErrorContains(t, leader.Raft.Snapshot().Error(), "no space left")
		assert.ErrorContains(t, c.Apply([]byte("x")), "no space left")
		time.Sleep(10 * time.Second)
		assert.Greater(t, leader.Raft.CurrentTerm(), term)
		c.MendDisk()
		time.Sleep(10 * time.Second)
		assert.NoError(t, c.Apply([]byte("x")))
	})
}

func TestSlowDisk(t *testing.T) {
	onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, leader *cluster.Node) {
		c.SlowDisk(300*time.Millisecond, leader.ID)
		assert.Equal(t, 300*time.Millisecond, timed(t, write(c)))
		assert.Equal(t, 300*time.Millisecond, timed(t, func() error { return leader.Raft.Snapshot().Error() }))
		c.SlowDisk(300 * time.Millisecond)
		assert.Equal(t, 600*time.Millisecond, timed(t, write(c)), "the leader's write, then a follower's")
		c.MendDisk()
		assert.Zero(t, timed(t, write(c)))
	})
}

func TestAfterStoreTellsOnlyOfWritesThatWereMade(t *testing.T) {
	var (
		mu     sync.Mutex
		stored = map[raft.ServerID][2]uint64{}
	)
	o := cluster.Options{AfterStore: func(id raft.ServerID, index, term uint64) {
		mu.Lock()
		defer mu.Unlock()
		stored[id] = [2]uint64{index, term}
	}}
	onPipes(t, o, func(t *testing.T, c *cluster.Cluster, leader *cluster.Node) {
		full, sound, last, term := c.Followers()[0], c.Followers()[1], leader.Raft.LastIndex(), leader.Raft.CurrentTerm()
		c.FillDisk(full)
		require.NoError(t, c.Apply([]byte("x")))
		time.Sleep(time.Second)
		mu.Lock()
		defer mu.Unlock()
		assert.Equal(t, map[raft.ServerID][2]uint64{leader.ID: {last + 1, term}, sound: {last + 1, term}, full: {last, term}}, stored)
	})
}

func TestUncutOpensOneWay(t *testing.T) {
	onPipes(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster, _ *cluster.Node) {
		c.Cut("a", "b")
		c.Cut("a", "c")
		c.Uncut("a", "b")
		assert.True(t, c.Connected("a", "b"))
		assert.False(t, c.Connected("a", "c"))
	})
}
