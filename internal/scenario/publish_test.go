package scenario_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestOrderOfTheListPublishesNothing(t *testing.T) {
	var (
		d      atomic.Pointer[distortion]
		passes atomic.Uint64
	)
	shuffle := distortion(func(_ context.Context, servers []autopilot.Server) ([]autopilot.Server, error) {
		slices.SortFunc(servers, func(a, b autopilot.Server) int { return strings.Compare(string(a.ID), string(b.ID)) })
		rand.New(rand.NewPCG(passes.Add(1), 0)).Shuffle(len(servers), func(i, j int) { servers[i], servers[j] = servers[j], servers[i] })
		return servers, nil
	})
	d.Store(&shuffle)
	virtual(t, cluster.Options{
		Servers: cluster.Servers("a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"), Delegate: distorted(&d),
		Config: func(c *autopilot.Config) { c.ServerStabilizationTime = 0 },
	}, func(t *testing.T, c *cluster.Cluster) {
		ctx, cancel := context.WithTimeout(t.Context(), 21*time.Second)
		defer cancel()
		go func() { // clocks and log indexes move too
			for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
				assert.NoError(t, c.Apply([]byte("x")))
			}
		}()
		var states []autopilot.State
		for s, err := range c.Leader().Autopilot.Subscribe(ctx) {
			if !errors.Is(err, autopilot.ErrNotReady) {
				states = append(states, s)
			}
		}
		time.Sleep(time.Second)
		assert.GreaterOrEqual(t, passes.Load(), uint64(20))
		require.Len(t, states, 1)
		assert.Len(t, states[0].Servers, 12)
		assert.EqualValues(t, 1, c.State().Revision)
	})
}

func TestSubscriberThatWakesTheLoopDoesNotSpinIt(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		c.Wait(time.Minute, is(c.Followers()[1], stable))
		time.Sleep(time.Second)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		states := 0
		for _, err := range c.Leader().Autopilot.Subscribe(ctx) {
			require.NoError(t, err)
			states++
			c.List.Configure(func(*autopilot.Config) {})
		}
		assert.Equal(t, 1, states)
	})
}

func TestSlowSubscriberSkipsToTheLatest(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		c.State()
		var voters []int
		for s, err := range c.Leader().Autopilot.Subscribe(t.Context()) {
			require.NoError(t, err)
			voters = append(voters, len(s.With(autopilot.Voter)))
			if len(voters) == 2 {
				assert.Len(t, s.Steps, 2)
				break
			}
			c.Add(alive("d"))
			time.Sleep(time.Minute)
		}
		assert.Equal(t, []int{3, 4}, voters)
	})
}

func TestSubscriptionFollowsLeadershipAndNeverShowsAFalseZero(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		first, next := c.Leader(), c.Node(c.Followers()[0])
		c.State()
		c.Slow(next.ID, 20*time.Millisecond)
		var seen []string
		for s, err := range next.Autopilot.Subscribe(t.Context()) {
			var follower autopilot.NotLeaderError
			switch {
			case err == nil:
				// The transfer's wait for its proof shows as a State too.
				if shown := fmt.Sprint("healthy ", s.Healthy, ", tolerance ", s.FailureTolerance); !slices.Contains(seen, shown) {
					seen = append(seen, shown)
					go func() { assert.NoError(t, next.Autopilot.Transfer(t.Context(), first.ID)) }()
				}
			case errors.As(err, &follower) && follower.Leader != "":
				seen = append(seen, "follows "+string(follower.Leader))
				if len(seen) == 1 {
					go func() { assert.NoError(t, first.Autopilot.Transfer(t.Context(), next.ID)) }()
				}
			}
			if len(seen) == 3 {
				break
			}
		}
		time.Sleep(time.Second)
		assert.Equal(t, []string{"follows " + string(first.ID), "healthy true, tolerance 1", "follows " + string(first.ID)}, seen)
	})
}

// A monitorFunc reports what a test tells it to.
type monitorFunc func(context.Context, autopilot.Reporter)

func (f monitorFunc) Watch(ctx context.Context, r autopilot.Reporter) { f(ctx, r) }

func TestReplyFromALaterTermShowsOnlyIfTheLeaderStays(t *testing.T) {
	var ahead atomic.Uint64
	reports := func(n *cluster.Node) autopilot.Monitor {
		return monitorFunc(func(ctx context.Context, r autopilot.Reporter) {
			for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
				for _, m := range r.Members() {
					r.Report(m.ID, m.Address, autopilot.Stats{Term: n.Raft.CurrentTerm() + ahead.Load(), LastIndex: n.Raft.LastIndex()})
				}
			}
		})
	}
	virtual(t, cluster.Options{Monitor: reports}, func(t *testing.T, c *cluster.Cluster) {
		c.Wait(time.Minute, allStable)
		ahead.Store(1)
		time.Sleep(100 * time.Millisecond)
		assert.Equal(t, 1, c.State().FailureTolerance)
		time.Sleep(200 * time.Millisecond)
		assert.Equal(t, "it is not in the leader's term", server(c.State(), c.Followers()[0]).Reason)
	})
}

func TestFollowerNamesTheLeader(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		c.State()
		leader, f := c.Leader(), c.Followers()
		pilot := c.Node(f[0]).Autopilot
		_, stateErr := pilot.State()
		_, forecastErr := pilot.Forecast()
		for _, err := range []error{stateErr, forecastErr, pilot.Remove(t.Context(), f[1]), pilot.Transfer(t.Context(), f[1])} {
			assert.Equal(t, autopilot.NotLeaderError{Leader: leader.ID, Address: leader.Address}, err)
			assert.ErrorIs(t, err, raft.ErrNotLeader)
			assert.ErrorContains(t, err, fmt.Sprintf("not the leader: the leader is %q", leader.ID))
		}

		c.Kill(leader.ID, f[1])
		time.Sleep(5 * time.Second)
		_, err := pilot.State()
		assert.EqualError(t, err, "not the leader, and no leader is known")
	})
}

func TestStateHasCurrentFiguresAndIsTheCallersOwn(t *testing.T) {
	servers := cluster.Servers("a", "b", "c")
	servers[0].Tags = map[string]string{"rack": "1"}
	virtual(t, cluster.Options{Servers: servers}, func(t *testing.T, c *cluster.Cluster) {
		victim := c.Followers()[0]
		c.State()
		c.Kill(victim)
		before := c.Wait(time.Second, is(victim, silent))
		before.Servers[0].Tags["rack"] = "spoilt"
		for range 7 {
			require.NoError(t, c.Apply([]byte("x")))
		}
		s := c.State()
		assert.Equal(t, before.Revision, s.Revision)
		assert.Equal(t, time.Now(), s.Time)
		assert.Equal(t, c.Leader().Raft.LastIndex(), server(s, s.Leader).LastIndex)
		assert.Equal(t, server(before, victim).Lag+7, server(s, victim).Lag)
		assert.Equal(t, "1", s.Servers[0].Tags["rack"])
		assert.False(t, s.Healthy)
		assert.Equal(t, "it has not replied within LastContactThreshold", server(s, victim).Reason)
	})
}

func TestPausedAutopilotForecastsWhatItThenDoes(t *testing.T) {
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.Paused, c.DeadServerThreshold = true, time.Minute }},
		func(t *testing.T, c *cluster.Cluster) {
			victim := c.Followers()[0]
			c.Kill(victim)
			c.List.SetStatus(autopilot.StatusFailed, victim)
			c.Add(alive("d"))
			time.Sleep(20 * time.Second)
			assert.Empty(t, c.Changes())
			assert.Equal(t, autopilot.ActionAdd, holdOf(c.State(), "d", autopilot.RulePaused).Action)

			outlook, err := c.Leader().Autopilot.Forecast()
			require.NoError(t, err)
			pause(c, false)
			s := c.Wait(time.Minute, gone(victim))
			require.Len(t, outlook.Steps, 4)
			require.Len(t, s.Steps, 4)
			for i, want := range outlook.Steps {
				assert.WithinDuration(t, want.Time, s.Steps[i].Time, 100*time.Millisecond)
				want.Time = s.Steps[i].Time
				assert.Equal(t, want, s.Steps[i])
			}
			assert.Equal(t, outlook.End.With(autopilot.Voter), s.With(autopilot.Voter))
		})
}

func TestPromoterSeesThePublishedRevision(t *testing.T) {
	var seen atomic.Uint64
	promoter := proposing{propose: func(s autopilot.State) autopilot.Proposal {
		seen.Store(s.Revision)
		return autopilot.DefaultPromoter{}.Propose(s)
	}}
	virtual(t, cluster.Options{Autopilot: []autopilot.Option{autopilot.WithPromoter(promoter)}}, func(t *testing.T, c *cluster.Cluster) {
		s := c.Wait(time.Minute, allStable)
		time.Sleep(time.Second)
		assert.Equal(t, s.Revision, seen.Load())
	})
}
