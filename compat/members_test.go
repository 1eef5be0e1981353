package autopilot_test

import (
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/internal/racy"
)

func TestAFailedServerGoesAtOnceAndAStaleOneAfterTheGrace(t *testing.T) {
	virtual(t, "abcde", func(t *testing.T, a *app) {
		pilot, f := a.start(t), a.Followers()
		time.Sleep(5 * time.Second) // a new leader watches first
		a.Kill(f[0])
		a.List.SetStatus(core.StatusFailed, f[0])
		await(t, 2100*time.Millisecond, voters(pilot, 4)) // one update

		a.Kill(f[1])
		a.List.Drop(f[1])
		pilot.RemoveDeadServers()
		assert.InDelta(t, 30, await(t, time.Minute, voters(pilot, 3)).Seconds(), 0.2)
		a.set(func() { assert.Equal(t, f[:1], a.released) })
	})
}

func TestMinQuorumZeroMeansOne(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		a.config.MinQuorum = 0
		pilot := a.start(t)
		for _, id := range a.Followers() {
			require.NoError(t, pilot.RemoveServer(id))
		}
		s, err := pilot.Core().State()
		require.NoError(t, err)
		assert.Equal(t, 1, s.Config.MinQuorum)
		assert.True(t, voters(pilot, 1)())
		assert.Zero(t, a.count("RemoveFailedServer"))
	})
}

func TestRequestsNeedNoStartAndPassTheGuard(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		a.config.ServerStabilizationTime = 0
		pilot, f := a.pilot(t, a.Leader().Raft), a.Followers()
		requireHeld(t, pilot.RemoveServer(a.Leader().ID), core.RuleLeader)
		require.NoError(t, pilot.RemoveServer(f[0]))
		requireHeld(t, pilot.RemoveServer(f[1]), core.RuleMinQuorum)
		e := a.launch("e")
		require.ErrorIs(t, a.pilot(t, a.Node(f[1]).Raft).AddServer(e), raft.ErrNotLeader)
		require.NoError(t, pilot.AddServer(e))
		require.ErrorContains(t, pilot.AddServer(nil), "nil")
		require.ErrorContains(t, pilot.AddServer(&autopilot.Server{ID: "x"}), "no Address")

		time.Sleep(time.Second)
		fetches := a.count("FetchServerStats")
		time.Sleep(10 * time.Second)
		assert.Len(t, pilot.Core().Members(), 4)
		assert.True(t, voters(pilot, 3)(), "nothing is done unasked")
		assert.Equal(t, fetches, a.count("FetchServerStats"))
		assert.Zero(t, a.count("NotifyState"))
	})
}

func TestAddServerReplacesAServerThatHasJustDiedAtItsAddress(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		a.config.CleanupDeadServers = false
		pilot, old := a.start(t), a.Node(a.Followers()[0])
		time.Sleep(3 * time.Second)
		a.Kill(old.ID)
		a.Add(core.Server{ID: "d", Address: old.Address})
		d := &autopilot.Server{ID: "d", Address: old.Address}
		requireHeld(t, pilot.AddServer(d), core.RuleAddressConflict) // the application vouches for the old one
		require.NoError(t, pilot.AddServer(a.launch("e")))

		a.List.Drop(old.ID)
		require.NoError(t, pilot.AddServer(d))
		assert.Equal(t, []string{"add e", "remove " + string(old.ID), "add d"}, trace(t, pilot))
	})
}

func TestAddServerWaitsForStatisticsAndOutlastsStop(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot, old := a.start(t), a.Node(a.Followers()[0])
		time.Sleep(3 * time.Second)
		a.Kill(old.ID)
		a.List.Drop(old.ID)
		a.Add(core.Server{ID: "d", Address: old.Address})
		time.AfterFunc(time.Second, func() { pilot.Stop() })
		require.NoError(t, pilot.AddServer(&autopilot.Server{ID: "d", Address: old.Address}))
		assert.Contains(t, pilot.Core().Members(), raft.Server{ID: "d", Address: old.Address, Suffrage: raft.Nonvoter})
	})
}

func TestOnlyAddServerMovesAMember(t *testing.T) {
	racy.Skip(t)
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot := a.start(t)
		n := a.Move(a.Followers()[0], "")
		time.Sleep(10 * time.Second)
		assert.Empty(t, trace(t, pilot))
		require.NoError(t, pilot.AddServer(&autopilot.Server{ID: n.ID, Address: n.Address}))
		await(t, time.Minute, func() bool { return pilot.GetState().Healthy })
		assert.Equal(t, []string{"readdress " + string(n.ID)}, trace(t, pilot))
		assert.True(t, voters(pilot, 3)())
	})
}
