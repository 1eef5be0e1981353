package scenario_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// countdowns names the Holds of an action, and marks those that have an end.
func countdowns(s autopilot.State, action autopilot.Action) (holds []string) {
	for _, h := range s.Holds {
		if h.Action == action {
			holds = append(holds, fmt.Sprintf("%s ends %t", h.ID, !h.Until.IsZero()))
		}
	}
	return holds
}

func TestANewLeaderListsNoPromotionOfStandbysThatStay(t *testing.T) {
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.TargetVoters = 3 }}, func(t *testing.T, c *cluster.Cluster) {
		for i := range 21 {
			c.Add(alive(raft.ServerID(fmt.Sprint("s", i))))
		}
		c.Wait(time.Second, is("s9", healthy))
		c.Kill("s0")
		assert.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), c.Followers()[0]))
		s := c.State()
		assert.False(t, server(s, "s1").Stable)
		assert.Empty(t, s.Holds)
	})
}

func TestOnlyTheServersThatWillGetTheVotesWaitForThem(t *testing.T) {
	o := cluster.Options{
		Servers: zoned("1.0.0", "a1", "b1", "c1"),
		Config:  func(c *autopilot.Config) { c.ZoneTag = "zone" },
	}
	virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a1")
		for _, s := range zoned("1.0.0", "d9", "a2", "d1", "e1") {
			c.Add(s)
			time.Sleep(time.Second)
		}
		changes := since(c)
		assert.Equal(t, []string{"d9 ends true", "e1 ends true"}, countdowns(c.State(), autopilot.ActionPromote))
		time.Sleep(time.Minute / 2)
		assert.Equal(t, []string{"promote d9", "promote e1"}, changes())
	})
}

func TestACountdownRunsOnlyToARemovalThatWillBeMade(t *testing.T) {
	o := cluster.Options{Servers: five, Config: func(c *autopilot.Config) { c.MinQuorum, c.DeadServerThreshold = 4, 20*time.Second }}
	virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		changes := since(c)
		for _, id := range []raft.ServerID{"e", "d"} {
			c.Kill(id)
			c.List.SetStatus(autopilot.StatusFailed, id)
			time.Sleep(time.Second)
		}
		s := c.State()
		assert.Equal(t, []string{"d ends false", "e ends true"}, countdowns(s, autopilot.ActionRemove))
		assert.Equal(t, "it has been silent for less than DeadServerThreshold, and after that min-quorum will keep it: "+
			"3 voters would remain and MinQuorum is 4; add a server, or lower MinQuorum", holdOf(s, "d", autopilot.RuleGrace).Reason)
		c.Wait(time.Minute, held("d", autopilot.RuleMinQuorum))
		assert.Equal(t, []string{"remove e"}, changes())
	})
}

func TestAReplacementThatIsNotYetStableStartsTheCountdown(t *testing.T) {
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.DeadServerThreshold = 20 * time.Second }}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		c.Kill("c")
		c.List.SetStatus(autopilot.StatusFailed, "c")
		assert.Zero(t, holdOf(c.Wait(time.Second, held("c", autopilot.RuleGrace)), "c", autopilot.RuleGrace).Until)
		c.Add(alive("d"))
		until := holdOf(c.Wait(time.Second, is("d", healthy)), "c", autopilot.RuleGrace).Until
		c.Wait(time.Minute, gone("c"))
		assert.WithinDuration(t, until, when(t, c, "remove c"), 10*time.Millisecond)
	})
}

func TestASilentStandbyStartsNoCountdown(t *testing.T) {
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.TargetVoters = 3 }}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		standby(c, "d")
		c.Kill("d")
		c.Wait(time.Second, is("d", func(d autopilot.ServerState) bool { return !d.Answering }))
		c.Kill("c")
		c.List.SetStatus(autopilot.StatusFailed, "c")
		time.Sleep(time.Second)
		assert.Equal(t, []string{"c ends false"}, countdowns(c.State(), autopilot.ActionRemove))
		assert.Equal(t, []string{"d ends false"}, countdowns(c.State(), autopilot.ActionPromote))
	})
}

func TestHoldsSayThatTheyCountFromTheElection(t *testing.T) {
	virtual(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		c.Kill("e")
		c.List.SetStatus(autopilot.StatusFailed, "e")
		c.List.Drop("d")
		c.Add(alive("f"))
		time.Sleep(3 * time.Second)
		reasons := func() []string {
			s := c.State()
			return []string{holdOf(s, "d", autopilot.RuleGrace).Reason, holdOf(s, "e", autopilot.RuleGrace).Reason, holdOf(s, "f", autopilot.RuleNotStable).Reason}
		}
		for _, reason := range reasons() {
			assert.Regexp(t, `less than \w+$`, reason)
		}
		assert.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "b"))
		time.Sleep(time.Second)
		for _, reason := range reasons() {
			assert.Regexp(t, `less than \w+, counted from this leader's election$`, reason)
		}
	})
}

func TestNoStandbyCountsWhileNoneWouldStepIn(t *testing.T) {
	for top, want := range map[string]int{
		"config: {target_voters: 3}":               3,
		"config: {target_voters: 3, paused: true}": 1,
		"config: {target_voters: 3}, problem: x":   1,
	} {
		outlook, err := parse(t, `{leader: a, `+top+`,
			servers: [{id: a}, {id: b}, {id: c}, {id: d, suffrage: non-voter}, {id: e, suffrage: non-voter}]}`).Forecast(nil)
		require.NoError(t, err)
		assert.Equal(t, want, outlook.End.OptimisticFailureTolerance, top)
	}
}

func TestAnUpgradeDoesNotCallDrainedServersUnhealthy(t *testing.T) {
	outlook, err := parse(t, `{leader: a, config: {target_voters: 3, upgrade_migration: true, drained: [d, e]}, servers: [
		{id: a, version: 1.0.0}, {id: b, version: 1.0.0}, {id: c, version: 1.0.0},
		{id: d, version: 2.0.0, suffrage: non-voter}, {id: e, version: 2.0.0, suffrage: non-voter}]}`).Forecast(nil)
	require.NoError(t, err)
	assert.Equal(t, "the new version has 2 healthy servers, 2 of them draining, and needs 3 that are not; 2.0.0 counts as newer than 1.0.0, as its number is higher", outlook.End.Upgrade.Reason)
}

func TestAServerThatPassesTheLeadOnHasNotFlapped(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		before := server(c.State(), "b").Flaps
		for _, id := range []raft.ServerID{"b", "c", "a"} {
			lead(t, c, id)
		}
		assert.Equal(t, before, server(c.State(), "b").Flaps)
		for _, id := range []raft.ServerID{"b", "a"} {
			lead(t, c, id)
		}
		assert.Equal(t, before+1, server(c.State(), "b").Flaps, "the lead came straight back")
	})
}

func TestANewLeaderPrunesNobodyUntilItKnowsWhichVotersWork(t *testing.T) {
	outlook, err := parse(t, `{leader: a, servers: [{id: a}, {id: b}, {id: c, answering: false, watched_for: 100ms, for: 100ms},
		{id: d, suffrage: non-voter, status: left}]}`).Forecast(nil)
	require.NoError(t, err)
	require.Len(t, outlook.Steps, 1)
	assert.Equal(t, 400*time.Millisecond, outlook.Steps[0].Time.Sub(outlook.Start))
}

func TestAJoinerIsNotLateForAProofFromBeforeItsTime(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		c.Add(alive("d"))
		c.Wait(time.Minute, is("d", voting))
		time.Sleep(time.Second)
		c.Add(alive("e"))
		assert.False(t, server(c.Wait(time.Second, is("e", healthy)), "e").Unproven)
	})
}

func TestAForecastTakesAnUnprovenServerToStoreTheNextProof(t *testing.T) {
	outlook, err := parse(t, `{leader: a, config: {target_voters: 3}, servers: [{id: a}, {id: b},
		{id: c, suffrage: non-voter, unproven: true}]}`).Forecast(nil)
	require.NoError(t, err)
	assert.False(t, server(outlook.End, "c").Unproven)
}
