package scenario_test

import (
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/testing/cluster"
)

// A leader whose disk hangs has no new entry by which a voter's log could show that it has room again.

func TestVoterThatWasSentASnapshotCountsOnceItsDiskHasRoom(t *testing.T) {
	o := cluster.Options{Raft: func(c *raft.Config) { c.TrailingLogs = 1 }}
	piped(t, o, nil, func(t *testing.T, c *cluster.Cluster) {
		term := c.State().Term
		c.FillDisk("b")
		for range 5 {
			require.NoError(t, c.Apply([]byte("x")))
		}
		require.NoError(t, c.Node("a").Raft.Snapshot().Error())
		c.HangDisk("a")
		newClient(t, c)

		time.Sleep(time.Minute)
		s := c.State()
		require.Equal(t, term, s.Term)
		assert.Contains(t, resignHold(s).Reason, "only 1 of 3 voters")

		c.MendDisk("b")
		c.Wait(30*time.Second, ledByAnother)
		assert.NoError(t, c.Apply([]byte("x")))
	})
}

func TestVoterThatIsSentNothingCountsOnceItsFailureIsOld(t *testing.T) {
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		var once sync.Once
		hung := make(chan raft.ServerID, 1)
		for _, id := range c.Followers() {
			c.Node(id).Raft.RegisterObserver(raft.NewObserver(nil, false, func(o *raft.Observation) bool {
				if o.Data == raft.Leader { // before its first entry
					once.Do(func() { c.HangDisk(id); hung <- id })
				}
				return false
			}))
		}
		c.FillDisk("a")
		require.Error(t, c.Apply([]byte("x")))
		c.Cut("a", "b") // so that it does not lead again
		c.Cut("a", "c")
		next := <-hung
		c.MendDisk("a")
		c.Heal()

		time.Sleep(30 * time.Second)
		require.NotEqual(t, next, c.Leader().ID)
		assert.NoError(t, c.Apply([]byte("x")))
	})
}
