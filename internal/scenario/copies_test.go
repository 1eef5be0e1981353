package scenario_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/internal/safety"
	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/testing/cluster"
)

// forecasts returns what the leader foresees, and what others do from its State's JSON and from its export.
func forecasts(t *testing.T, c *cluster.Cluster) map[string]autopilot.Outlook {
	t.Helper()
	live, err := c.Leader().Autopilot.Forecast()
	require.NoError(t, err)

	data, err := json.Marshal(c.State())
	require.NoError(t, err)
	var decoded autopilot.State
	require.NoError(t, json.Unmarshal(data, &decoded))
	fromJSON, err := autopilot.Forecast(decoded, nil)
	require.NoError(t, err)

	data, err = clusterfile.Marshal(c.State())
	require.NoError(t, err)
	fromFile, err := parse(t, string(data)).Forecast(nil)
	require.NoError(t, err)
	return map[string]autopilot.Outlook{"live": live, "JSON": fromJSON, "export": fromFile}
}

func TestNoForecastAddsAServerThatWaitsForARequest(t *testing.T) {
	virtual(t, onRequest(), func(t *testing.T, c *cluster.Cluster) {
		c.Add(alive("d"))
		c.Wait(time.Second, held("d", autopilot.RuleOnRequest))
		for source, outlook := range forecasts(t, c) {
			steps, holds := names(outlook)
			assert.Empty(t, steps, source)
			assert.Equal(t, []string{"add d: on-request"}, holds, source)
		}
	})
}

func TestEveryForecastKeepsAFlappingServerWaiting(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		c.Add(alive("d"))
		c.Wait(time.Minute, is("d", voting))
		c.Partition("d")
		c.List.Edit("d", func(s *autopilot.Server) { s.ReadReplica = true })
		c.Wait(time.Minute, is("d", func(s autopilot.ServerState) bool { return !voting(s) && silent(s) }))
		c.List.Edit("d", func(s *autopilot.Server) { s.ReadReplica = false })
		c.Heal()
		s := c.Wait(time.Minute, is("d", healthy))
		left := 2*stabilization - s.Time.Sub(server(s, "d").HealthySince)
		for source, outlook := range forecasts(t, c) {
			steps, _ := names(outlook)
			require.Equal(t, []string{"promote d"}, steps, source)
			assert.Equal(t, left, outlook.Steps[0].Time.Sub(outlook.Start), source)
		}
	})
}

// internal/safety has the same property for random States. These are the ones that a leader really
// has, with an application whose every callback may be slow or fail.
func TestLiveStatesGiveTheSameForecastWhenCopied(t *testing.T) {
	seeds := uint64(8)
	if racy.Detector { // it makes parsing slow, and CI also runs without it
		seeds = 2
	}
	for seed := range seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			var failing atomic.Bool
			trouble := func(ctx context.Context) error {
				select {
				case <-time.After(400 * time.Millisecond):
				case <-ctx.Done():
				}
				if failing.Load() {
					return errors.New("not now")
				}
				return ctx.Err()
			}
			hook := func(ctx context.Context, _ autopilot.Server, _ []autopilot.Server) error { return trouble(ctx) }
			o := cluster.Options{
				Servers: five, Autopilot: []autopilot.Option{autopilot.WithJoinHook(hook), autopilot.WithLeaveHook(hook)},
				Raft: func(c *raft.Config) { c.CommitTimeout = 200 * time.Millisecond },
				Config: func(c *autopilot.Config) {
					quickPruning(c)
					c.ServerStabilizationTime, c.TargetVoters = time.Second, 3*int(seed%2)
				},
				Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
					return delegate{List: l, remove: func(ctx context.Context, s autopilot.Server) error {
						if err := trouble(ctx); err != nil {
							return err
						}
						return l.RemoveFailedServer(ctx, s)
					}}
				},
			}
			virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
				random, checked := rand.New(rand.NewPCG(seed, 0)), 0
				for range 25 {
					disturb(c, random, &failing)
					for range 4 {
						time.Sleep(time.Duration(random.Int64N(int64(600 * time.Millisecond))))
						for _, n := range c.Nodes() {
							if s, err := n.Autopilot.State(); err == nil {
								require.NoError(t, safety.CheckCopies(s))
								checked++
							}
						}
					}
				}
				assert.Positive(t, checked)
				c.Heal()
			})
		})
	}
}

// disturb makes one random change to a cluster or to its list.
func disturb(c *cluster.Cluster, random *rand.Rand, failing *atomic.Bool) {
	n := c.Nodes()[random.IntN(len(c.Nodes()))]
	switch random.IntN(8) {
	case 0:
		c.Add(alive(raft.ServerID(fmt.Sprint("x", len(c.Nodes())))))
	case 1:
		c.Heal()
		c.Partition(n.ID)
	case 2:
		c.Heal()
	case 3:
		c.List.Drop(n.ID)
	case 4:
		failing.Store(!failing.Load())
	case 5:
		c.Restart(n.ID)
	default:
		c.List.Set(autopilot.Server{ID: n.ID, Address: n.Address, Status: autopilot.Status(random.IntN(4)), Drain: random.IntN(4) == 0})
	}
}
