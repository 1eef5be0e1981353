package autopilot_test

import (
	"context"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
)

// strict demotes every voter that is not stable, prunes nobody, and accepts no type as a reserve.
type strict struct{ autopilot.StablePromoter }

func (p *strict) CalculatePromotionsAndDemotions(c *autopilot.Config, s *autopilot.State) autopilot.RaftChanges {
	changes := p.StablePromoter.CalculatePromotionsAndDemotions(c, s)
	for _, id := range s.Voters {
		if id != s.Leader && !s.Servers[id].Health.IsStable(time.Now(), s.ServerStabilizationTime(c)) {
			changes.Demotions = append(changes.Demotions, id)
		}
	}
	return changes
}

func (*strict) FilterFailedServerRemovals(*autopilot.Config, *autopilot.State, *autopilot.FailedServers) *autopilot.FailedServers {
	return nil
}

func (*strict) IsPotentialVoter(autopilot.NodeType) bool { return false }

func TestAPromoterIsFollowedInForecastsAsInFact(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		pilot, left := a.start(t, autopilot.WithPromoter(new(strict))), a.Followers()[0]
		require.NoError(t, pilot.AddServer(a.launch("e")))
		await(t, 13*time.Second, voters(pilot, 5))
		assert.Equal(t, []string{"add e", "promote e"}, trace(t, pilot), "a new leader's voters count as stable")

		pilot.DisableReconciliation()
		a.List.SetStatus(core.StatusLeft, left)
		await(t, 3*time.Second, held(pilot, left, core.RuleKept))
		outlook, err := pilot.Core().Forecast()
		require.NoError(t, err)
		pilot.EnableReconciliation()
		time.Sleep(5 * time.Second)
		assert.Equal(t, []string{"demote " + string(left)}, describe(outlook.Steps))
		assert.Equal(t, describe(outlook.Steps), trace(t, pilot)[2:])
		assert.Zero(t, a.count("RemoveFailedServer"))
	})
}

func TestAForecastMovesThePromotersClock(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot := a.start(t)
		require.NoError(t, pilot.AddServer(a.launch("d")))
		time.Sleep(3 * time.Second)
		outlook, err := pilot.Core().Forecast()
		require.NoError(t, err)
		require.Equal(t, []string{"promote d"}, describe(outlook.Steps))

		hasty := outlook.End.Config
		hasty.ServerStabilizationTime = 0
		supposed, err := pilot.Core().ForecastIf(core.WhatIf{Config: &hasty})
		require.NoError(t, err)
		require.Len(t, supposed.Steps, 1)
		assert.Equal(t, time.Now(), supposed.Steps[0].Time)

		await(t, 10*time.Second, voters(pilot, 4))
		assert.WithinDuration(t, outlook.Steps[0].Time, time.Now(), 100*time.Millisecond)
	})
}

func TestSortServersPutsUnknownIDsLast(t *testing.T) {
	ids := []raft.ServerID{"y", "z", "x"}
	s := &autopilot.State{Servers: map[raft.ServerID]*autopilot.ServerState{"z": {}}}
	autopilot.SortServers(ids, s)
	assert.Equal(t, []raft.ServerID{"z", "x", "y"}, ids)
	assert.True(t, autopilot.ServerLessThan("z", "x", s))
	assert.False(t, autopilot.ServerLessThan("z", "z", s))
}

func TestAJoinerIsPromotedAsSoonAsItIsStable(t *testing.T) {
	for name, promoter := range map[string]autopilot.Promoter{"default": autopilot.DefaultPromoter(), "no reserves": new(strict)} {
		t.Run(name, func(t *testing.T) {
			virtual(t, "abc", func(t *testing.T, a *app) {
				a.fetched = func(_ context.Context, all stats) stats { time.Sleep(10 * time.Millisecond); return all }
				pilot := a.start(t, autopilot.WithPromoter(promoter))
				require.NoError(t, pilot.AddServer(a.launch("d")))
				await(t, 2100*time.Millisecond, func() bool { return pilot.GetServerHealth("d").IsStable(time.Now(), 0) })
				await(t, 10100*time.Millisecond, voters(pilot, 4))
			})
		})
	}
}
