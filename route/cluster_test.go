package route_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/route"
	"github.com/autopilot/autopilot/testing/cluster"
)

// routed is real raft in virtual time: the voters a, b and c and the read replica r, each with an
// operator.Handler and a Feed.
type routed struct {
	*cluster.Cluster
	t        *testing.T
	handlers map[raft.ServerID]*operator.Handler
	feeds    map[raft.ServerID]*route.Feed
	// broken makes the Delegate fail.
	broken atomic.Bool
}

type breakable struct {
	*cluster.List
	broken *atomic.Bool
}

func (d breakable) KnownServers(ctx context.Context) ([]autopilot.Server, error) {
	if d.broken.Load() {
		return nil, errors.New("the list is down")
	}
	return d.List.KnownServers(ctx)
}

// A wire carries one node's HTTP requests, with the cluster's faults. Sockets would stop virtual time.
type wire struct {
	*routed
	from raft.ServerID
}

func (w wire) RoundTrip(r *http.Request) (*http.Response, error) {
	to, reply := raft.ServerID(r.URL.Host), httptest.NewRecorder()
	if w.Connected(w.from, to) {
		r = r.Clone(r.Context())
		r.Body = http.NoBody
		w.handlers[to].ServeHTTP(reply, r)
	}
	if !w.Connected(w.from, to) {
		return nil, errors.New("no route to host")
	}
	return reply.Result(), nil
}

func withRouted(t *testing.T, test func(*testing.T, *routed)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := &routed{t: t, handlers: map[raft.ServerID]*operator.Handler{}, feeds: map[raft.ServerID]*route.Feed{}}
		servers := cluster.Servers("a", "b", "c", "r")
		for i := range servers {
			servers[i].Tags = map[string]string{"host": fmt.Sprint("10.0.0.", i+1)}
		}
		servers[3].ReadReplica = true
		c.Cluster = cluster.Start(t, cluster.Options{
			Servers: servers[:3], Pipes: true,
			Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate { return breakable{l, &c.broken} },
		})
		c.Add(servers[3])
		for _, n := range c.Nodes() {
			var err error
			c.handlers[n.ID], err = operator.NewHandler(n.Autopilot, operator.Options{
				Store: c.List, Transport: wire{c, n.ID}, URL: func(id raft.ServerID) (string, error) { return "http://" + string(id), nil },
			})
			require.NoError(t, err)
			c.feeds[n.ID], err = route.NewFeed(c.handlers[n.ID], route.FeedOptions{
				Service: "db", MaxAge: time.Minute, // longer than any run of split votes
				Describe: func(srv autopilot.ServerState, in *route.Instance) error { in.Address = srv.Tags["host"]; return nil },
			})
			require.NoError(t, err)
		}
		var running sync.WaitGroup
		t.Cleanup(running.Wait)
		for id := range c.feeds {
			running.Go(func() { c.handlers[id].Run(t.Context()) })
			running.Go(func() { c.feeds[id].Run(t.Context()) })
		}
		c.Wait(time.Minute, func(s autopilot.State) bool { r, _ := s.Server("r"); return s.Healthy && r.Stable })
		c.expect(nil)
		test(t, c)
	})
}

// expect waits up to a second until every node that is up has all servers passing, but for some.
func (c *routed) expect(but map[raft.ServerID]route.Status) {
	c.t.Helper()
	leader, want := c.State().Leader, map[string]string{}
	for id, tags := range map[raft.ServerID]string{"a": "voter", "b": "voter", "c": "voter", "r": "non-voter read-replica"} {
		status, given := but[id]
		if !given {
			status = route.Passing
		}
		if id == leader {
			tags = "leader " + tags
		}
		want[string(id)] = string(status) + " " + tags
	}
	deadline := time.Now().Add(time.Second)
	for id, feed := range c.feeds {
		for got, err := summary(feed); c.Node(id).Up() && !maps.Equal(got, want); got, err = summary(feed) {
			require.True(c.t, time.Now().Before(deadline), "%s has %v, %v, and not %v\n%s", id, got, err, want, c.Cluster)
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// neverEmpty checks until the test ends that every node has a passing instance with each tag.
func (c *routed) neverEmpty(tags ...string) {
	var watchers sync.WaitGroup
	c.t.Cleanup(watchers.Wait)
	for id, feed := range c.feeds {
		for _, tag := range tags {
			p, node := route.NewPicker(feed, route.Query{Tags: strings.Fields(tag), OnlyPassing: true}), c.Node(id)
			watchers.Go(func() {
				for c.t.Context().Err() == nil && node.Up() {
					if _, err := p.Pick(); !assert.NoError(c.t, err, "%s, for the tag %q", id, tag) {
						return
					}
					time.Sleep(20 * time.Millisecond)
				}
			})
		}
	}
}

func (c *routed) aVotingFollower() raft.ServerID { return c.Followers()[0] }

func (c *routed) awaitUnhealthy(id raft.ServerID) {
	c.Wait(time.Minute, func(s autopilot.State) bool { srv, _ := s.Server(id); return !srv.Healthy })
}

func TestAKilledFollowerLeavesEveryFeedWithinASecond(t *testing.T) {
	withRouted(t, func(_ *testing.T, c *routed) {
		victim := c.aVotingFollower()
		c.Kill(victim)
		c.awaitUnhealthy(victim)
		c.expect(map[raft.ServerID]route.Status{victim: route.Critical})
	})
}

func TestAnElectionNeverEmptiesAFeed(t *testing.T) {
	withRouted(t, func(t *testing.T, c *routed) {
		c.neverEmpty("", route.TagLeader, route.TagReadReplica)
		require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), c.aVotingFollower()))
		c.expect(nil)

		victim := c.Leader().ID
		c.Kill(victim)
		c.awaitUnhealthy(victim)
		c.expect(map[raft.ServerID]route.Status{victim: route.Critical})
		time.Sleep(12 * time.Second) // until the read replica is stable again
	})
}

func TestADrainingLeaderServesUntilItHasHandedOver(t *testing.T) {
	withRouted(t, func(_ *testing.T, c *routed) {
		c.neverEmpty(route.TagLeader)
		old := c.Leader().ID
		c.List.Configure(func(config *autopilot.Config) { config.Paused, config.Drained = true, []raft.ServerID{old} })
		time.Sleep(time.Second)
		c.List.Configure(func(config *autopilot.Config) { config.Paused = false })
		c.Wait(time.Minute, func(s autopilot.State) bool { return s.Leader != old })
		c.expect(map[raft.ServerID]route.Status{old: route.Maintenance})
	})
}

func TestANewLeaderWithoutAListEmptiesNoFeed(t *testing.T) {
	withRouted(t, func(t *testing.T, c *routed) {
		c.neverEmpty("", route.TagLeader)
		c.List.Edit("r", func(s *autopilot.Server) { s.Drain = true })
		c.expect(map[raft.ServerID]route.Status{"r": route.Maintenance})
		c.broken.Store(true)
		victim := c.Leader().ID
		c.Kill(victim)
		c.awaitUnhealthy(victim)
		require.Empty(t, c.State().Servers[0].Tags)
		c.expect(map[raft.ServerID]route.Status{victim: route.Critical, "r": route.Maintenance})
	})
}

func TestAServerThatIsCutOffStopsAnswering(t *testing.T) {
	withRouted(t, func(t *testing.T, c *routed) {
		c.Partition("r")
		time.Sleep(58 * time.Second)
		_, err := c.feeds["r"].Table()
		assert.NoError(t, err)
		time.Sleep(3 * time.Second)
		_, err = c.feeds["r"].Table()
		assert.ErrorIs(t, err, route.ErrOutdated)

		c.Heal()
		c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
		c.expect(map[raft.ServerID]route.Status{"r": route.Warning})
	})
}
