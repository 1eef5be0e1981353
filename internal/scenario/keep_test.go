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

// keepTagged has a Promoter that keeps the servers with the tag "keep".
var keepTagged = cluster.Options{Servers: five, Autopilot: []autopilot.Option{
	autopilot.WithPromoter(proposing{propose: func(s autopilot.State) autopilot.Proposal {
		p := autopilot.DefaultPromoter{}.Propose(s)
		for _, srv := range s.Servers {
			if srv.Tags["keep"] != "" {
				p.Keep = append(p.Keep, srv.ID)
			}
		}
		return p
	}}),
}}

func leaveKept(c *cluster.Cluster, id raft.ServerID) {
	c.List.Edit(id, func(s *autopilot.Server) { s.Status, s.Tags = autopilot.StatusLeft, map[string]string{"keep": "yes"} })
}

func TestAKeptServerIsNotPrunedAndBlocksNoOther(t *testing.T) {
	virtual(t, keepTagged, func(t *testing.T, c *cluster.Cluster) {
		f := c.Followers()
		leaveKept(c, f[0])
		c.List.Drop(f[1])
		c.Wait(time.Second, held(f[0], autopilot.RuleKept))
		outlook, err := c.Leader().Autopilot.Forecast()
		require.NoError(t, err)
		require.Len(t, outlook.Steps, 1)
		assert.Equal(t, f[1], outlook.Steps[0].ID)
		assert.True(t, held(f[0], autopilot.RuleKept)(outlook.End))

		c.Wait(time.Minute, gone(f[1]))
		assert.Equal(t, removals(f[1]), c.Trace())
		assert.Empty(t, c.List.Released(), "the Delegate is not told to drop a server that is kept")

		c.List.Edit(f[0], func(s *autopilot.Server) { s.Tags = nil })
		c.Wait(time.Second, gone(f[0]))
	})
}

func TestAKeptServerCanBeRemovedByHand(t *testing.T) {
	virtual(t, keepTagged, func(t *testing.T, c *cluster.Cluster) {
		id := c.Followers()[0]
		leaveKept(c, id)
		c.Wait(time.Second, held(id, autopilot.RuleKept))
		require.NoError(t, c.Leader().Autopilot.Remove(t.Context(), id))
		assert.Equal(t, removals(id), c.Trace())
	})
}

func TestAKeptLeaderDoesNotHandOver(t *testing.T) {
	virtual(t, keepTagged, func(t *testing.T, c *cluster.Cluster) {
		leaveKept(c, c.Leader().ID)
		c.Wait(time.Second, held(c.Leader().ID, autopilot.RuleKept))
		time.Sleep(5 * time.Second)
		assert.Empty(t, c.Changes())
	})
}

func TestAServerIsKeptUntilItsTime(t *testing.T) {
	forAMinute := proposing{propose: func(s autopilot.State) autopilot.Proposal {
		p := autopilot.DefaultPromoter{}.Propose(s)
		p.KeepUntil = map[raft.ServerID]time.Time{}
		for _, srv := range s.Servers {
			p.KeepUntil[srv.ID] = srv.StaleSince.Add(time.Minute)
		}
		return p
	}}
	virtual(t, cluster.Options{Servers: five, Autopilot: []autopilot.Option{autopilot.WithPromoter(forAMinute)}}, func(t *testing.T, c *cluster.Cluster) {
		id, due := c.Followers()[0], time.Now().Add(time.Minute)
		c.List.Drop(id)
		s := c.Wait(time.Second, held(id, autopilot.RuleGrace))
		assert.WithinDuration(t, due, s.Holds[0].Until, 100*time.Millisecond)
		outlook, err := c.Leader().Autopilot.Forecast()
		require.NoError(t, err)
		require.Len(t, outlook.Steps, 1)
		assert.WithinDuration(t, due, outlook.Steps[0].Time, 100*time.Millisecond)
		c.Wait(2*time.Minute, gone(id))
		assert.WithinDuration(t, due, time.Now(), 200*time.Millisecond)
	})
}
