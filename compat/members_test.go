package autopilot_test

import (
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/internal/testkit/racy"
)

func TestAFailedServerGoesAtOnce(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		pilot, f := a.start(t), a.Followers()
		time.Sleep(5 * time.Second) // a new leader watches first
		a.Kill(f[0])
		a.List.SetStatus(core.StatusFailed, f[0])
		await(t, 2100*time.Millisecond, voters(pilot, 3)) // one update
		a.set(func() { assert.Equal(t, f[:1], a.released) })
	})
}

func TestTheGraceOfAMemberThatIsNotListed(t *testing.T) {
	for name, c := range map[string]struct {
		silent, justAdded bool
		grace, want       time.Duration
	}{
		"silent":                     {silent: true, want: 10 * time.Second},
		"answering":                  {want: 30 * time.Second},
		"silent, and just added":     {silent: true, justAdded: true, want: 30 * time.Second},
		"silent, with the option":    {silent: true, grace: time.Minute, want: time.Minute},
		"answering, with the option": {grace: 3 * time.Second, want: 3 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, "abc", func(t *testing.T, a *app) {
				pilot := a.start(t, autopilot.WithStaleGrace(c.grace))
				time.Sleep(time.Second)
				require.NoError(t, pilot.AddServer(a.launch("d")))
				if !c.justAdded {
					time.Sleep(35 * time.Second)
				}
				if c.silent {
					a.Kill("d")
				}
				a.List.Drop("d")
				pilot.RemoveDeadServers()
				await(t, time.Second, held(pilot, "d", core.RuleGrace))
				took := await(t, 2*time.Minute, func() bool { return len(pilot.Core().Members()) == 3 })
				assert.InDelta(t, c.want.Seconds(), took.Seconds(), 0.3)
				assert.Zero(t, a.count("RemoveFailedServer"))
			})
		})
	}
}

func TestMinQuorumZeroMeansOne(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		a.config.MinQuorum = 0
		pilot := a.start(t)
		a.List.SetStatus(core.StatusLeft, a.Followers()...)
		await(t, 10*time.Second, voters(pilot, 1))
		s, err := pilot.Core().State()
		require.NoError(t, err)
		assert.Equal(t, 1, s.Config.MinQuorum)
		requireHeld(t, pilot.RemoveServer(a.Leader().ID), core.RuleLiveQuorum)
	})
}

func TestRequestsNeedNoStart(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		a.config.ServerStabilizationTime = 0
		pilot, f := a.pilot(t, a.Leader().Raft), a.Followers()
		require.NoError(t, pilot.RemoveServer(f[0]))
		require.NoError(t, pilot.RemoveServer(f[2]))
		e := a.launch("e")
		require.ErrorIs(t, a.pilot(t, a.Node(f[1]).Raft).AddServer(e), raft.ErrNotLeader)
		require.NoError(t, pilot.AddServer(e))
		require.ErrorContains(t, pilot.AddServer(nil), "nil")
		require.ErrorContains(t, pilot.AddServer(&autopilot.Server{ID: "x"}), "no Address")

		time.Sleep(time.Second)
		fetches := a.count("FetchServerStats")
		time.Sleep(10 * time.Second)
		assert.Len(t, pilot.Core().Members(), 3)
		assert.True(t, voters(pilot, 2)(), "nothing is done unasked")
		assert.Equal(t, fetches, a.count("FetchServerStats"))
		assert.Zero(t, a.count("NotifyState")+a.count("RemoveFailedServer"))
	})
}

func TestAddServerReplacesAServerThatHasJustDiedAtItsAddress(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		a.config.CleanupDeadServers = false
		pilot, old := a.start(t), a.Node(a.Followers()[0])
		time.Sleep(3 * time.Second)
		a.Kill(old.ID)
		a.Add(core.Server{ID: "d", Address: old.Address})
		require.NoError(t, pilot.AddServer(&autopilot.Server{ID: "d", Address: old.Address}), "the old one is still listed as alive")
		assert.Equal(t, []string{"remove " + string(old.ID), "add d"}, trace(t, pilot))
	})
}

func TestAddServerWaitsForStatisticsAndOutlastsStop(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot, old := a.start(t), a.Node(a.Followers()[0])
		time.Sleep(3 * time.Second)
		a.Kill(old.ID)
		a.List.Drop(old.ID)
		a.Add(core.Server{ID: "d", Address: old.Address})
		time.AfterFunc(100*time.Millisecond, func() { pilot.Stop() })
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
