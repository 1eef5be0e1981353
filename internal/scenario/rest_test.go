package scenario_test

import (
	"context"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestIdleLeaderMakesAPassInTenSeconds(t *testing.T) {
	for _, ids := range [][]raft.ServerID{{"a"}, {"a", "b", "c"}} {
		virtual(t, cluster.Options{Servers: cluster.Servers(ids...)}, func(t *testing.T, c *cluster.Cluster) {
			time.Sleep(30 * time.Second)
			before := c.Leader().Autopilot.Counters().Passes
			time.Sleep(time.Minute)
			assert.InDelta(t, 6, c.Leader().Autopilot.Counters().Passes-before, 1)
		})
	}
}

// onlyTypes changes who may vote, and leaves Propose to the built-in Promoter.
type onlyTypes struct{ autopilot.DefaultPromoter }

func (onlyTypes) NodeType(autopilot.Server) autopilot.NodeType { return autopilot.TypeVoter }

// generic has a Propose of its own, which the compiler reaches through code that it generates.
type generic[T any] struct{ autopilot.DefaultPromoter }

func (p generic[T]) Propose(s autopilot.State) autopilot.Proposal {
	return p.DefaultPromoter.Propose(s)
}

func TestOnlyAPromoterWithItsOwnProposeIsAskedAtEachPoll(t *testing.T) {
	for name, tc := range map[string]struct {
		promoter autopilot.Promoter
		passes   int
	}{
		"embedded":                   {onlyTypes{}, 6},
		"behind a pointer":           {&onlyTypes{}, 6},
		"embedded twice":             {struct{ autopilot.Promoter }{&onlyTypes{}}, 6},
		"its own":                    {proposing{propose: autopilot.DefaultPromoter{}.Propose}, 60},
		"its own, embedded":          {&struct{ proposing }{proposing{propose: onlyTypes{}.Propose}}, 60},
		"its own, on a generic type": {generic[int]{}, 60},
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, cluster.Options{Autopilot: []autopilot.Option{autopilot.WithPromoter(tc.promoter)}}, func(t *testing.T, c *cluster.Cluster) {
				time.Sleep(30 * time.Second)
				before := c.Leader().Autopilot.Counters().Passes
				time.Sleep(time.Minute)
				assert.InDelta(t, tc.passes, c.Leader().Autopilot.Counters().Passes-before, 1)
			})
		})
	}
}

func TestLeaderAtRestFindsSilenceInTime(t *testing.T) {
	for phase := time.Duration(0); phase < time.Second; phase += 130 * time.Millisecond {
		virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
			lead(t, c, "a")
			time.Sleep(30*time.Second + phase)
			c.Kill("c")
			time.Sleep(autopilot.DefaultConfig().LastContactThreshold + time.Millisecond)
			assert.False(t, server(c.State(), "c").Answering)
		})
	}
}

func TestLeaderDoesNotRestWhileAHookRuns(t *testing.T) {
	hook := autopilot.WithJoinHook(func(context.Context, autopilot.Server, []autopilot.Server) error {
		time.Sleep(2 * time.Second)
		return nil
	})
	virtual(t, cluster.Options{Autopilot: []autopilot.Option{hook}}, func(t *testing.T, c *cluster.Cluster) {
		pause(c, true)
		require.NoError(t, c.Leader().Raft.AddNonvoter("x", c.Add(alive("x")).Address, 0, 0).Error())
		time.Sleep(time.Minute)
		pause(c, false)
		c.Wait(200*time.Millisecond, held("x", autopilot.RuleHook))
		c.Wait(2500*time.Millisecond, is("x", voting))
	})
}
