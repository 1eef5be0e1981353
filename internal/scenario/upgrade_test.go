package scenario_test

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func transfers(trace []string) int {
	return len(slices.DeleteFunc(trace, func(name string) bool { return !strings.HasPrefix(name, "transfer") }))
}

// blueGreen adds a new server to each zone, and returns the changes that follow the last.
func blueGreen(t *testing.T, c *cluster.Cluster) []string {
	c.List.Configure(func(c *autopilot.Config) { c.UpgradeMigration = true })
	green := zoned("2.0.0", "a2", "b2", "c2")
	c.Add(green[0])
	c.Add(green[1])
	time.Sleep(time.Minute)
	s := c.WaitForVoters(0, "a1", "b1", "c1")
	assert.Equal(t, autopilot.UpgradeAwaitNewVoters, s.Upgrade.Status)

	changes := since(c)
	c.Add(green[2])
	s = c.WaitForVoters(time.Minute, "a2", "b2", "c2")
	assert.Equal(t, autopilot.Upgrade{
		Status: autopilot.UpgradeAwaitServerRemoval, Reason: s.Upgrade.Reason, TargetVersion: "2.0.0",
		New: []raft.ServerID{"a2", "b2", "c2"}, Old: []raft.ServerID{"a1", "b1", "c1"},
	}, s.Upgrade)
	time.Sleep(time.Minute)
	return changes()
}

func TestBlueGreenUpgradeMovesLeadershipOnce(t *testing.T) {
	threeZones(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		assert.Equal(t, []string{"add c2", "promote b2", "demote b1", "promote a2", "transfer a2", "demote a1", "promote c2", "demote c1"},
			blueGreen(t, c))
		c.List.Drop("a1", "b1", "c1")
		c.Wait(time.Minute, func(s autopilot.State) bool { return s.Upgrade.Status == autopilot.UpgradeIdle })
	})
}

func TestBlueGreenUpgradeSurvivesTheLeadersDeath(t *testing.T) {
	for _, before := range []string{"promote b2", "demote b1", "promote a2", "transfer a2"} {
		t.Run("before "+before, func(t *testing.T) {
			var (
				running atomic.Pointer[cluster.Cluster]
				once    sync.Once
			)
			threeZones(t, cluster.Options{BeforeChange: func(ch cluster.Change) {
				if ch.String() == before {
					once.Do(func() { running.Load().Kill(ch.By) })
				}
			}}, nil, func(t *testing.T, c *cluster.Cluster) {
				running.Store(c)
				assert.LessOrEqual(t, transfers(blueGreen(t, c)), 1)
				assert.False(t, c.Node("a1").Up())
			})
		})
	}
}

// Without c1, the others could commit one change after another. It would then vote for none of them.
func TestSlowVoterIsNotLeftChangesBehind(t *testing.T) {
	var running atomic.Pointer[cluster.Cluster]
	threeZones(t, cluster.Options{BeforeChange: func(ch cluster.Change) {
		switch ch.String() {
		case "promote b2":
			running.Load().Slow("c1", 20*time.Millisecond)
		case "transfer a2":
			running.Load().Kill("a1")
		}
	}}, nil, func(t *testing.T, c *cluster.Cluster) {
		running.Store(c)
		blueGreen(t, c)
		assert.False(t, c.Node("a1").Up())
	})
}

func TestRollingUpgradeInPlaceKeepsEveryVote(t *testing.T) {
	threeZones(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		c.List.Configure(func(c *autopilot.Config) { c.UpgradeMigration = true })
		changes := since(c)
		for _, id := range []raft.ServerID{"b1", "c1", "a1"} {
			c.Wait(time.Minute, func(s autopilot.State) bool { safe, _ := s.SafeToStop(id); return safe })
			require.NoError(t, c.Node(id).Autopilot.HandOver(t.Context()))
			c.Kill(id)
			time.Sleep(3 * time.Second)
			c.List.Edit(id, func(s *autopilot.Server) { s.Version = "v2" })
			c.Restart(id)
		}
		s := c.Wait(time.Minute, allStable)
		assert.Equal(t, autopilot.UpgradeIdle, s.Upgrade.Status)
		assert.Equal(t, []string{"transfer b1"}, changes())
	})
}

func TestUpgradeStatus(t *testing.T) {
	// Each server is its version, with a + for a voter. The first leads.
	for servers, want := range map[string]autopilot.UpgradeStatus{
		"+1.2 +v1.2.0 +1.2.0+build": autopilot.UpgradeIdle,
		"+1 +1 +nonsense":           autopilot.UpgradeIdle,
		"+1 +1 +1 2 2":              autopilot.UpgradeAwaitNewVoters,
		"+2 +2 +2-rc1":              autopilot.UpgradeAwaitNewVoters,
		"+1 +1 +1 2 2 2":            autopilot.UpgradePromoting,
		"+1 +1 +1 +2 2 2":           autopilot.UpgradeDemoting,
		"+1 1 1 +2 +2 +2":           autopilot.UpgradeLeaderTransfer,
		"+2 +2 +2 1 1 1 1":          autopilot.UpgradeAwaitNewServers,
		"+2 +2 +2 1 1 1":            autopilot.UpgradeAwaitServerRemoval,
	} {
		text := "config: {paused: true, upgrade_migration: true, target_voters: 3}\nleader: a\nservers:\n"
		for i, word := range strings.Fields(servers) {
			version, votes := strings.CutPrefix(word, "+")
			text += "- {id: " + string(rune('a'+i)) + ", version: " + version + ", suffrage: " + map[bool]string{true: "voter", false: "non-voter"}[votes] + "}\n"
		}
		outlook, err := parse(t, text).Forecast(nil)
		require.NoError(t, err)
		assert.Equal(t, want, outlook.End.Upgrade.Status, servers)
	}
}

func TestVersionThatDoesNotParseIsPointedOut(t *testing.T) {
	var log logBook
	virtual(t, cluster.Options{Logger: log.logger()}, func(t *testing.T, c *cluster.Cluster) {
		warned := func(s autopilot.ServerState) bool { return s.Warning != "" }
		c.List.Edit("b", func(s *autopilot.Server) { s.Version = "latest" })
		s := c.Wait(time.Second, is("b", warned))
		assert.Equal(t, `its version "latest" does not parse, so it counts as not known`, server(s, "b").Warning)
		c.List.Edit("b", func(s *autopilot.Server) { s.Version = "1" })
		c.Wait(time.Second, func(s autopilot.State) bool { return !is("b", warned)(s) })
		assert.Equal(t, 1, log.count("bad record"))
	})
}
