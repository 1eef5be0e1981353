package scenario_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func risks(s autopilot.State) (kinds []autopilot.RiskKind) {
	for _, r := range s.Risks {
		kinds = append(kinds, r.Kind)
	}
	return kinds
}

func TestRisksOfAZoneThatIsLostAndPruned(t *testing.T) {
	threeZones(t, cluster.Options{}, oneStandbyEach, func(t *testing.T, c *cluster.Cluster) {
		assert.Empty(t, c.State().Risks)
		c.List.Configure(func(c *autopilot.Config) { c.DeadServerThreshold = 20 * time.Second })
		c.Kill("c1", "c2")
		c.List.SetStatus(autopilot.StatusFailed, "c1", "c2")
		time.Sleep(2 * threshold)
		assert.Equal(t, []autopilot.Risk{
			{Kind: autopilot.RiskNoTolerance, Reason: "the responsive voters, 2 of 3, are a bare majority, so the loss of any one stops the cluster"},
			{Kind: autopilot.RiskZoneHoldsQuorum, Reason: "losing the zone a or b would leave no majority of the 3 voters"},
			{Kind: autopilot.RiskZoneDown, Reason: "in the zone c, every server that may vote is silent or stalled"},
		}, c.State().Risks)

		s := c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
		assert.Equal(t, []autopilot.Risk{{Kind: autopilot.RiskZoneHoldsQuorum, Reason: "losing the zone a would leave no majority of the 3 voters"}}, s.Risks)

		c.Add(zoned("1.0.0", "c3")[0])
		assert.Equal(t, []autopilot.RiskKind{autopilot.RiskZoneHoldsQuorum}, risks(c.Wait(time.Second, is("c3", func(autopilot.ServerState) bool { return true }))),
			"a zone whose first server is on its way is not down")
		assert.Empty(t, c.WaitForVoters(time.Minute, "a1", "b1", "c3").Risks)
	})
}

func TestRisksOfOneHealthyVoter(t *testing.T) {
	virtual(t, cluster.Options{Servers: alone}, func(t *testing.T, c *cluster.Cluster) {
		s := c.State()
		assert.True(t, s.Healthy)
		assert.Equal(t, []autopilot.RiskKind{autopilot.RiskBelowMinQuorum, autopilot.RiskNoTolerance}, risks(s))
	})
}

func TestRiskOfAMisspeltTag(t *testing.T) {
	threeZones(t, cluster.Options{}, oneStandbyEach, func(t *testing.T, c *cluster.Cluster) {
		c.List.Configure(func(c *autopilot.Config) { c.ZoneTag, c.VersionTag = "zoen", "image" })
		s := c.Wait(time.Second, func(s autopilot.State) bool { return s.Config.ZoneTag == "zoen" })
		assert.Equal(t, []autopilot.Risk{{Kind: autopilot.RiskTagUnused, Reason: `ZoneTag is "zoen", and no server has that tag, so each is a zone of its own; ` +
			`VersionTag is "image", and no server has that tag, so no version is known`}}, s.Risks)
	})
}

// A leader that has stood still watches every server anew, and meanwhile calls no zone down.
func TestRiskOfALostZoneOutlastsAPauseOfTheLeader(t *testing.T) {
	threeZones(t, cluster.Options{}, oneStandbyEach, func(t *testing.T, c *cluster.Cluster) {
		c.Kill("c1", "c2")
		c.List.SetStatus(autopilot.StatusFailed, "c1", "c2")
		time.Sleep(30 * time.Second)
		require.Contains(t, risks(c.State()), autopilot.RiskZoneDown)

		c.Freeze(c.Leader().ID, 400*time.Millisecond)
		time.Sleep(420 * time.Millisecond)
		c.List.Configure(func(c *autopilot.Config) { c.MaxTrailingLogs++ }) // any news has the risks listed again
		time.Sleep(2 * threshold)
		assert.Contains(t, risks(c.State()), autopilot.RiskZoneDown)
	})
}
