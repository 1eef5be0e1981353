package scenario_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A distortion changes the List's answer.
type distortion func(context.Context, []autopilot.Server) ([]autopilot.Server, error)

func distorted(d *atomic.Pointer[distortion]) func(*cluster.Node, *cluster.List) autopilot.Delegate {
	return func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
		return delegate{List: l, servers: func(ctx context.Context) ([]autopilot.Server, error) {
			servers, err := l.KnownServers(ctx)
			if distort := d.Load(); distort != nil {
				return (*distort)(ctx, servers)
			}
			return servers, err
		}}
	}
}

func adding(extra ...autopilot.Server) distortion {
	return func(_ context.Context, servers []autopilot.Server) ([]autopilot.Server, error) {
		return slices.Concat(servers, extra), nil
	}
}

func TestBadListChangesNothing(t *testing.T) {
	for problem, distort := range map[string]distortion{
		"no route to host": func(context.Context, []autopilot.Server) ([]autopilot.Server, error) {
			return nil, errors.New("no route to host")
		},
		"it is empty": func(context.Context, []autopilot.Server) ([]autopilot.Server, error) { return nil, nil },
		"no answer within 10s": func(_ context.Context, servers []autopilot.Server) ([]autopilot.Server, error) {
			time.Sleep(11 * time.Second)
			return servers, nil
		},
		`the server at "x:1" has no ID`:        adding(autopilot.Server{Address: "x:1"}),
		`server "x" has no Address`:            adding(autopilot.Server{ID: "x"}),
		`server "x" has the invalid Status(9)`: adding(autopilot.Server{ID: "x", Address: "x:1", Status: 9}),
	} {
		t.Run(problem, func(t *testing.T) {
			var d atomic.Pointer[distortion]
			virtual(t, cluster.Options{Servers: five, Config: quickPruning, Delegate: distorted(&d)}, func(t *testing.T, c *cluster.Cluster) {
				victim := c.Followers()[0]
				c.List.SetStatus(autopilot.StatusUnknown, victim)
				c.State()
				time.Sleep(time.Millisecond)
				d.Store(&distort)
				c.Kill(victim)
				c.Wait(time.Second, is(victim, silent)) // health is tracked all the same

				time.Sleep(30 * time.Second)
				s := c.State()
				assert.Contains(t, s.Problem, problem)
				assert.Equal(t, s.Problem, holdOf(s, victim, autopilot.RuleDelegate).Reason)
				assert.Empty(t, c.Changes())

				d.Store(nil)
				assert.Empty(t, c.Wait(15*time.Second, gone(victim)).Problem)
				time.Sleep(11 * time.Second) // for the calls that were given up on
			})
		})
	}
}

func TestInvalidConfigChangesNothing(t *testing.T) {
	for field, spoil := range map[string]func(*autopilot.Config){
		"MinQuorum":               func(c *autopilot.Config) { c.MinQuorum = 0 },
		"TargetVoters":            func(c *autopilot.Config) { c.TargetVoters = 2 },
		"LastContactThreshold":    func(c *autopilot.Config) { c.LastContactThreshold = 0 },
		"ServerStabilizationTime": func(c *autopilot.Config) { c.ServerStabilizationTime = -1 },
		"StaleGrace":              func(c *autopilot.Config) { c.StaleGrace = -1 },
		"DeadServerThreshold":     func(c *autopilot.Config) { c.DeadServerThreshold = -1 },
	} {
		virtual(t, cluster.Options{Config: spoil}, func(t *testing.T, c *cluster.Cluster) {
			c.Add(alive("d"))
			time.Sleep(3 * time.Second)
			assert.Contains(t, c.State().Problem, field+" must be")
			assert.Empty(t, c.Changes())
		})
	}
}

func TestIDListedTwice(t *testing.T) {
	var d atomic.Pointer[distortion]
	virtual(t, cluster.Options{Servers: five, Delegate: distorted(&d)}, func(t *testing.T, c *cluster.Cluster) {
		f := c.Followers()
		distort := adding(
			autopilot.Server{ID: f[0], Address: "before:1", Status: autopilot.StatusLeft}, // the live record wins
			autopilot.Server{ID: f[1], Address: c.Node(f[1]).Address},                     // they agree
			autopilot.Server{ID: f[2], Address: "a-twin:1", Status: autopilot.StatusAlive},
			autopilot.Server{ID: "x", Address: "x:1"}, autopilot.Server{ID: "x", Address: "x:2"},
		)
		d.Store(&distort)
		c.Kill(f[2])
		c.Add(alive("y"))
		s := c.Wait(time.Minute, is("y", voting))

		assert.Equal(t, []string{"add y", "demote " + string(f[2]), "promote y"}, c.Trace())
		assert.Equal(t, autopilot.StatusAlive, server(s, f[0]).Status)
		assert.Equal(t, autopilot.StatusAlive, server(s, f[1]).Status)
		assert.True(t, held(f[2], autopilot.RuleListConflict)(s))
		assert.True(t, held("x", autopilot.RuleListConflict)(s))
		x := server(s, "x")
		assert.NotEqual(t, x.Address, x.ConflictAddress)
		assert.Contains(t, fmt.Sprint(s.Holds), fmt.Sprintf("at %s and at %s", x.Address, x.ConflictAddress))
		assert.Empty(t, s.Problem)
	})
}

// quiet hides that the List is a Notifier.
type quiet struct{ autopilot.Delegate }

func TestDelegateIsPolledAndReadAgainBeforeEachStep(t *testing.T) {
	virtual(t, cluster.Options{
		Delegate:  func(_ *cluster.Node, l *cluster.List) autopilot.Delegate { return quiet{l} },
		Autopilot: []autopilot.Option{autopilot.WithPollInterval(time.Minute)},
	}, func(t *testing.T, c *cluster.Cluster) {
		c.State()
		c.Add(alive("d"))
		time.Sleep(50 * time.Second)
		assert.Empty(t, c.Trace())
		c.Wait(11*time.Second, is("d", healthy))

		pause(c, true) // the next poll is long after the promotion is due
		c.Wait(11*time.Second, held("d", autopilot.RulePaused))
		assert.Equal(t, []string{"add d"}, c.Trace())
	})
}
