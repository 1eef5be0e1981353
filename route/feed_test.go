package route_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/route"
)

type mirrorFunc func() operator.Status

func (f mirrorFunc) Status() operator.Status { return f() }

// looks returns a Feed that has looked once at each State.
func looks(t *testing.T, o route.FeedOptions, states ...autopilot.State) *route.Feed {
	var status operator.Status
	var stop context.CancelFunc
	o.Service, o.MaxAge = "db", time.Hour
	feed, err := route.NewFeed(mirrorFunc(func() operator.Status { stop(); return status }), o)
	require.NoError(t, err)
	for i, s := range states {
		ctx, cancel := context.WithCancel(t.Context())
		s.Revision, status.State, stop = uint64(i), &s, cancel
		feed.Run(ctx)
	}
	return feed
}

func healthyState(edits ...func(*autopilot.ServerState)) autopilot.State {
	s := autopilot.State{Leader: "a", Elected: time.Unix(1000, 0), Config: autopilot.DefaultConfig()}
	for _, id := range []raft.ServerID{"a", "b"} {
		s.Servers = append(s.Servers, autopilot.ServerState{
			Server:   autopilot.Server{ID: id, Address: "10.0.0.1:8300", Status: autopilot.StatusAlive},
			Suffrage: autopilot.Voter, Answering: true, Healthy: true, HealthySince: s.Elected.Add(time.Minute), Stable: id == s.Leader,
		})
	}
	for _, edit := range edits {
		edit(&s.Servers[1])
	}
	return s
}

// summary gives the status and the tags of each instance, by node.
func summary(source route.Source) (map[string]string, error) {
	table, err := source.Table()
	if err != nil {
		return nil, err
	}
	all := map[string]string{}
	for _, in := range table.All() {
		all[in.Node] = strings.Join(append([]string{string(in.Status())}, in.Tags...), " ")
	}
	return all, nil
}

func TestHowServersBecomeInstances(t *testing.T) {
	type server = *autopilot.ServerState
	elected := healthyState().Elected
	for _, c := range []struct {
		want string
		edit func(server)
	}{
		{"passing voter", func(server) {}},
		{"passing voter eu-1", func(s server) { s.Zone = "eu-1" }},
		{"passing voter", func(s server) { s.Zone = "Leader" }},
		{"passing non-voter", func(s server) { s.Suffrage, s.Stable = autopilot.NonVoter, true }},
		{"passing non-voter read-replica", func(s server) {
			s.Suffrage, s.ReadReplica, s.HealthySince = autopilot.NonVoter, true, elected.Add(500*time.Millisecond)
		}},
		{"warning non-voter", func(s server) { s.Suffrage, s.HealthySince = autopilot.NonVoter, elected.Add(501*time.Millisecond) }},
		{"warning non-voter", func(s server) { s.Suffrage, s.Healthy, s.HealthySince = autopilot.NonVoter, false, time.Time{} }},
		{"warning voter", func(s server) { s.Healthy, s.Lagging = false, true }},
		{"critical voter", func(s server) { s.Healthy, s.Answering = false, false }},
		{"critical", func(s server) { s.Suffrage, s.Healthy, s.Answering = autopilot.NonMember, false, false }},
		{"maintenance voter", func(s server) { s.Draining = true }},
	} {
		got, err := summary(looks(t, route.FeedOptions{}, healthyState(c.edit)))
		require.NoError(t, err)
		assert.Equal(t, map[string]string{"a": "passing leader voter", "b": c.want}, got)
	}

	o := route.FeedOptions{Defaults: route.Defaults{Nodes: map[string]route.Weights{"B": {Passing: 9, Warning: 2}}}}
	table, err := looks(t, o, healthyState(func(s server) { s.Address, s.Healthy, s.Reason = "[fd00::1]:8300", false, "it lags" })).Table()
	require.NoError(t, err)
	assert.Equal(t, route.Instance{
		Service: "db", Node: "b", Address: "fd00::1", Port: 8300, Tags: []string{"voter"}, Weights: route.Weights{Passing: 9, Warning: 2},
		Checks: []route.Check{{Name: "autopilot", Status: route.Warning, Reason: "it lags"}},
	}, table.All()[1])
}

func TestAServerThatIsDescribedBadlyIsLeftOutAlone(t *testing.T) {
	for why, spoil := range map[string]func(*route.Instance) error{
		"no such tag":    func(*route.Instance) error { return errors.New("no such tag") },
		"passing weight": func(in *route.Instance) error { in.Weights.Passing = 70000; return nil },
	} {
		var log bytes.Buffer
		got, err := summary(looks(t, route.FeedOptions{
			Logger: hclog.New(&hclog.LoggerOptions{Output: &log}),
			Describe: func(srv autopilot.ServerState, in *route.Instance) error {
				if srv.ID == "b" {
					return spoil(in)
				}
				return nil
			},
		}, healthyState(), healthyState()))
		require.NoError(t, err)
		assert.Equal(t, map[string]string{"a": "passing leader voter"}, got)
		assert.Regexp(t, `^[^\n]*leaving a server out[^\n]*node \\"b\\"[^\n]*`+why+`[^\n]*\n$`, log.String(), "it is logged once")
	}
}

func TestAFeedIsOutdatedPastMaxAge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, began := healthyState(), time.Now()
		feed, err := route.NewFeed(mirrorFunc(func() operator.Status {
			if age := time.Since(began) - time.Second; age >= 0 {
				return operator.Status{State: &s, Age: age.Seconds(), Notice: "there is no leader"}
			}
			return operator.Status{}
		}), route.FeedOptions{Service: "db"})
		require.NoError(t, err)
		at := func(d time.Duration) string {
			time.Sleep(time.Until(began.Add(d)))
			synctest.Wait()
			_, err := feed.Table()
			assert.True(t, err == nil || errors.Is(err, route.ErrOutdated))
			return fmt.Sprint(err)
		}
		assert.Contains(t, at(0), "not running")
		ctx, stop := context.WithCancel(t.Context())
		go feed.Run(ctx)
		assert.Contains(t, at(0), "no State has come")
		assert.Equal(t, "<nil>", at(time.Second))
		first, _ := feed.Table()
		assert.Equal(t, "<nil>", at(5*time.Second))
		stop() // it expires all the same
		assert.Equal(t, "<nil>", at(11*time.Second-time.Millisecond))
		last, _ := feed.Table()
		assert.Same(t, first, last)
		assert.Contains(t, at(11*time.Second+time.Millisecond), "more than 10s old: there is no leader")
	})
}

func TestBadFeedOptionsAreNamed(t *testing.T) {
	for why, o := range map[string]route.FeedOptions{
		"a service is":          {},
		"MaxAge must be":        {Service: "db", MaxAge: 10},
		"the cluster's default": {Service: "db", Defaults: route.Defaults{Cluster: route.Weights{Passing: -1}}},
		"the Mirror is nil":     {Service: "db"},
	} {
		_, err := route.NewFeed((*operator.Handler)(nil), o)
		assert.ErrorContains(t, err, why)
	}
}

func TestAStallIsRememberedUntilTheServerHasCaughtUp(t *testing.T) {
	type server = *autopilot.ServerState
	var states []autopilot.State
	for _, c := range []struct {
		want string
		edit func(server)
	}{
		{"critical voter", func(s server) { s.Healthy, s.Lagging, s.Stalled = false, true, true }},
		{"critical voter", func(s server) { s.Healthy, s.Answering = false, false }},
		{"critical voter", func(s server) { s.Healthy, s.Lagging = false, true }},
		{"passing voter", func(s server) { s.Responsive = true }},
		{"warning voter", func(s server) { s.Healthy, s.Lagging = false, true }},
	} {
		s := healthyState(c.edit)
		s.Servers[0].Stable = true
		s.Servers = append(s.Servers, s.Servers[0])
		s.Servers[2].ID = "c"
		states = append(states, s)
		got, err := summary(looks(t, route.FeedOptions{}, states...))
		require.NoError(t, err)
		assert.Equal(t, c.want, got["b"], len(states))
	}
}
