package cluster_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func healthIs(c *cluster.Cluster, id raft.ServerID, healthy bool) {
	c.Wait(time.Minute, func(s autopilot.State) bool {
		srv, _ := s.Server(id)
		return srv.Healthy == healthy
	})
}

func TestFaults(t *testing.T) {
	faults := func(t *testing.T, c *cluster.Cluster) {
		leader, id := c.Leader().ID, c.Followers()[0]
		require.NoError(t, c.Apply([]byte("x")))
		c.Wait(time.Minute, func(autopilot.State) bool { return len(c.Node(id).FSM.(*raft.MockFSM).Logs()) == 1 })

		for _, fault := range []func(){
			func() { c.Partition(id) },
			func() { c.Cut(leader, id) },
			func() { c.Cut(id, leader) },
			func() { c.Slow(id, time.Second) },
		} {
			fault()
			healthIs(c, id, false)
			c.Heal()
			healthIs(c, id, true)
		}

		c.Kill(id)
		assert.False(t, c.Node(id).Up())
		healthIs(c, id, false)
		c.Partition(id)
		assert.NotZero(t, c.Restart(id).Raft.LastIndex(), "a restart keeps the disk")
		assert.Zero(t, c.Wipe(id).Raft.LastIndex())
		before := c.Node(id).Address
		assert.NotEqual(t, before, c.Move(id, "").Address)
		c.Heal()
		healthIs(c, id, true)
		assert.Equal(t, []string{"readdress " + string(id)}, c.Trace())
	}
	t.Run("in memory", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { faults(t, cluster.Start(t, cluster.Options{})) })
	})
	t.Run("pipes", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { faults(t, cluster.Start(t, cluster.Options{Pipes: true})) })
	})
	t.Run("TCP", func(t *testing.T) { faults(t, cluster.Start(t, cluster.Options{TCP: true})) })
}

// strict turns a failure into a panic with its message.
type strict struct{ *testing.T }

func (strict) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

func TestMisuseFailsTheTest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(strict{t}, cluster.Options{})
		assert.PanicsWithValue(t, `cluster: there is no node "x"`, func() { c.Kill("x") })
		assert.PanicsWithValue(t, `cluster: there is no node "x"`, func() { c.HangDisk("a", "x") })
		assert.PanicsWithValue(t, `cluster: choose one of TCP and Pipes`, func() { cluster.Start(strict{t}, cluster.Options{TCP: true, Pipes: true}) })
		assert.PanicsWithValue(t, `cluster: there already is a node "a"`, func() { c.Add(autopilot.Server{ID: "a"}) })
		assert.PanicsWithValue(t, `cluster: "a" is still up at "a:8300"`, func() { c.Add(autopilot.Server{ID: "x", Address: "a:8300"}) })
		assert.PanicsWithValue(t, `cluster: no node has had the address "x:1"; leave it empty for a new one`, func() { c.Move("a", "x:1") })

		c.Add(autopilot.Server{ID: "d"})
		defer func() { assert.Regexp(t, `(?s)not met within 5s.*add d.*d: non-voter.*not-stable`, recover()) }()
		c.WaitForVoters(5*time.Second, "d")
	})
}
