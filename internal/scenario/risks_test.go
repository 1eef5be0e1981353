package scenario_test

import (
	"testing"
	"time"

	"github.com/hashicorp/raft"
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
			{Kind: autopilot.RiskNoTolerance, Reason: "the responsive voters, 2 of 3, are a bare majority, so the loss of any one stops the cluster; not responsive: c1"},
			{Kind: autopilot.RiskZoneHoldsQuorum, Reason: "losing the zone a (a1) or b (b1) would leave no majority of the 3 voters"},
			{Kind: autopilot.RiskZoneDown, Reason: "in the zone c (c1, c2), every server that may vote is silent or stalled"},
		}, c.State().Risks)

		s := c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
		assert.Equal(t, []autopilot.Risk{{Kind: autopilot.RiskZoneHoldsQuorum, Reason: "losing the zone a (a1, a2) would leave no majority of the 3 voters"}}, s.Risks)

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
			`VersionTag is "image", and no server has that tag, so no version is known; the tags that they have: zone`}}, s.Risks)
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

func TestASlipInAZoneTagDoesNotHideThatOneZoneHoldsTheQuorum(t *testing.T) {
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.ZoneTag = "zone" }}, func(t *testing.T, c *cluster.Cluster) {
		for third, want := range map[string]string{
			"east":  "losing the zone east (a, c) would leave no majority of the 3 voters",
			"East":  `losing the zone East (a, c) would leave no majority of the 3 voters; the tags ["East" "east"] are taken for one zone here, but for several when votes are given, so spell them alike`,
			"":      `losing the zone east (a) or west (b) may leave no majority of the 3 voters, as the tag "zone" is missing on c, which may be in it`,
			"north": "",
		} {
			for id, zone := range map[raft.ServerID]string{"a": "east", "b": "west", "c": third} {
				c.List.Edit(id, func(s *autopilot.Server) { s.Tags = map[string]string{"zone": zone} })
			}
			time.Sleep(time.Second)
			var got string
			for _, r := range c.State().Risks {
				got += r.Reason
			}
			assert.Equal(t, want, got)
		}
	})
}

func TestAnUpgradeSaysWhichVersionItTakesForTheNewer(t *testing.T) {
	o := cluster.Options{Servers: cluster.Servers("a", "b", "c"), Config: func(c *autopilot.Config) { c.UpgradeMigration, c.TargetVoters = true, 3 }}
	for i := range o.Servers {
		o.Servers[i].Version = "2.4.0"
	}
	virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
		for _, id := range []raft.ServerID{"x", "y", "z"} {
			c.Add(autopilot.Server{ID: id, Version: "2.4.0-release.1"})
		}
		time.Sleep(time.Minute)
		assert.Equal(t, "no voter runs an older version; if you want 2.4.0, then x, y, z can be taken off the list; "+
			"2.4.0 counts as newer than 2.4.0-release.1, as a suffix after a hyphen marks a pre-release, which comes before the release", c.State().Upgrade.Reason)
	})
}
