package scenario_test

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/stories"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestStories(t *testing.T) { stories.Run(t, nil) }

func wrap(w *cluster.Wiring) {
	w.Monitor = monitor.Wrap(w.Transport)
	w.Transport = w.Monitor.Transport()
}

// wire is what the README shows, but for the identity.
func wire(w *cluster.Wiring) (err error) {
	wrap(w)
	w.Logs, err = w.Monitor.WatchDisk(w.Logs, w.Stable)
	return err
}

// onlyB has b set up in another way.
func onlyB(setUp func(*cluster.Wiring) error) func(raft.ServerID, *cluster.Wiring) error {
	return func(id raft.ServerID, w *cluster.Wiring) error {
		if id == "b" {
			return setUp(w)
		}
		return wire(w)
	}
}

func unprotected(s autopilot.State) string {
	for _, r := range s.Risks {
		if r.Kind == autopilot.RiskUnprotected {
			return r.Reason
		}
	}
	return ""
}

func TestMistakeOfOneServerIsARiskWhoeverLeads(t *testing.T) {
	const rawLogs = "on b, raft writes its log past the monitor: give raft.NewRaft the LogStore that mon.WatchDisk returns"
	for name, tt := range map[string]struct {
		options cluster.Options
		want    string
	}{
		"no WatchDisk": {
			cluster.Options{SetUp: onlyB(func(w *cluster.Wiring) error { wrap(w); return nil })},
			"on b, nothing guards against a disk that is wiped or hangs: call mon.WatchDisk(logs, stable) before raft.NewRaft",
		},
		"the unwrapped store": {
			cluster.Options{SetUp: onlyB(func(w *cluster.Wiring) error {
				wrap(w)
				_, err := w.Monitor.WatchDisk(w.Logs, w.Stable)
				return err
			})},
			rawLogs,
		},
		"the unwrapped store, after a look at the wrapped one": {
			cluster.Options{SetUp: onlyB(func(w *cluster.Wiring) error {
				wrap(w)
				logs, err := w.Monitor.WatchDisk(w.Logs, w.Stable)
				if err == nil {
					_, err = raft.HasExistingState(logs, w.Stable, raft.NewInmemSnapshotStore())
				}
				return err
			})},
			rawLogs,
		},
		"the unwrapped store, after a write to the wrapped one": {
			cluster.Options{SetUp: onlyB(func(w *cluster.Wiring) error {
				wrap(w)
				logs, err := w.Monitor.WatchDisk(w.Logs, w.Stable)
				if err != nil {
					return err
				}
				_, err = logs.LastIndex()
				return errors.Join(err, logs.StoreLog(&raft.Log{Index: 1, Term: 1, Type: raft.LogNoop}), w.Logs.DeleteRange(1, 1))
			})},
			rawLogs,
		},
		"a type that hides the Monitor": {
			cluster.Options{Monitor: func(n *cluster.Node) autopilot.Monitor {
				if n.ID == "b" {
					return struct{ autopilot.Monitor }{n.Monitor}
				}
				return n.Monitor
			}},
			"on b, no autopilot is attached to the monitor",
		},
	} {
		for _, pipes := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", pipes ", pipes), func(t *testing.T) {
				tt.options.Pipes = pipes
				virtual(t, tt.options, func(t *testing.T, c *cluster.Cluster) {
					for _, leader := range []raft.ServerID{"a", "b"} {
						lead(t, c, leader)
						assert.Contains(t, unprotected(c.State()), tt.want, "%s leads", leader)
					}
				})
			})
		}
	}
}

func TestRightSetUpsRaiseNoRisk(t *testing.T) {
	type counting struct{ *monitor.Monitor }
	for name, o := range map[string]cluster.Options{
		"the README's": {},
		"in memory":    {SetUp: func(_ raft.ServerID, w *cluster.Wiring) error { wrap(w); w.Monitor.InMemory(); return nil }},
		"a cache over the watched store": {SetUp: func(_ raft.ServerID, w *cluster.Wiring) (err error) {
			if err = wire(w); err == nil {
				w.Logs, err = raft.NewLogCache(16, w.Logs)
			}
			return err
		}},
		"a type that embeds the Monitor": {Monitor: func(n *cluster.Node) autopilot.Monitor { return counting{n.Monitor} }},
	} {
		t.Run(name, func(t *testing.T) {
			var log logBook
			o.Logger = log.logger()
			piped(t, o, nil, func(t *testing.T, c *cluster.Cluster) {
				c.Restart("b")
				c.Wipe("c")
				lead(t, c, "a")
				assert.Empty(t, c.State().Risks)
				assert.Zero(t, log.count("unprotected"), "not even for a moment")
				if name == "in memory" {
					return
				}

				cl := newClient(t, c)
				c.HangDisk("a")
				time.Sleep(30 * time.Second)
				assert.Less(t, cl.outage(), 15*time.Second)
			})
		})
	}
}

// fatal keeps the error that ends a Cluster's start.
type fatal struct {
	cluster.TB
	message string
}

func (f *fatal) Fatalf(format string, args ...any) {
	f.message = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func TestUnwrappedTransportIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ended := &fatal{TB: t}, make(chan struct{})
		go func() {
			defer close(ended)
			cluster.Start(f, cluster.Options{SetUp: func(_ raft.ServerID, w *cluster.Wiring) error {
				inner := w.Transport
				defer func() { w.Transport = inner }()
				return wire(w)
			}})
		}()
		<-ended
		assert.Contains(t, f.message, "give raft.NewRaft mon.Transport()")
	})
}

func TestLateWatchDiskIsAnError(t *testing.T) {
	virtual(t, cluster.Options{UnwatchedDisks: true}, func(t *testing.T, c *cluster.Cluster) {
		store := raft.NewInmemStore()
		_, err := c.Node("a").Monitor.WatchDisk(store, store)
		require.ErrorContains(t, err, "call WatchDisk before raft.NewRaft")
		assert.Contains(t, c.Node("a").Autopilot.Standing().Unprotected, "call mon.WatchDisk")
	})
}

// A thin transport loses a part of each append or its reply, as some on gRPC do.
type thin struct {
	*raft.NetworkTransport
	lose func(*raft.AppendEntriesRequest, *raft.AppendEntriesResponse)
}

func (t thin) AppendEntries(id raft.ServerID, to raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	own := *req
	t.lose(&own, resp)
	defer t.lose(&own, resp)
	return t.NetworkTransport.AppendEntries(id, to, &own, resp)
}

func network(s raft.StreamLayer) *raft.NetworkTransport {
	return raft.NewNetworkTransportWithLogger(s, 3, 2*time.Second, new(logBook).logger())
}

func TestTransportThatDropsFieldsIsARisk(t *testing.T) {
	type (
		request = raft.AppendEntriesRequest
		reply   = raft.AppendEntriesResponse
	)
	for want, losses := range map[string][]func(*request, *reply){
		"on b, c, replies come without the ID and Addr": {
			func(_ *request, r *reply) { r.ID, r.Addr = nil, nil },
			func(_ *request, r *reply) { r.ID = nil },
			func(_ *request, r *reply) { r.Addr = nil },
		},
		"on b, c, requests arrive without": {
			func(r *request, _ *reply) { r.Leader = nil }, //nolint:staticcheck // deprecated, and so a transport may drop it
			func(r *request, _ *reply) { r.ID = nil },
		},
	} {
		for _, lose := range losses {
			virtual(t, cluster.Options{Pipes: true, Transport: func(s raft.StreamLayer) raft.Transport { return thin{network(s), lose} }},
				func(t *testing.T, c *cluster.Cluster) {
					c.Wait(time.Minute, allStable)
					if c.Leader().ID != "a" {
						require.NoError(t, c.Leader().Raft.LeadershipTransferToServer("a", c.Node("a").Address).Error())
					}
					assert.Contains(t, unprotected(c.Wait(time.Minute, func(s autopilot.State) bool { return s.Leader == "a" && allStable(s) })), want)
				})
		}
	}
}

// A strict transport counts what raft itself never does to a pipeline, and what some transports panic at.
type strict struct {
	*raft.NetworkTransport
	opened, misuses *atomic.Int64
}

type strictPipeline struct {
	raft.AppendPipeline
	sending, closed atomic.Bool
	misuses         *atomic.Int64
}

func (t strict) AppendEntriesPipeline(id raft.ServerID, to raft.ServerAddress) (raft.AppendPipeline, error) {
	p, err := t.NetworkTransport.AppendEntriesPipeline(id, to)
	if err != nil {
		return nil, err
	}
	t.opened.Add(1)
	return &strictPipeline{AppendPipeline: p, misuses: t.misuses}, nil
}

func (p *strictPipeline) AppendEntries(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) (raft.AppendFuture, error) {
	p.sending.Store(true)
	defer p.sending.Store(false)
	if p.closed.Load() {
		p.misuses.Add(1)
	}
	return p.AppendPipeline.AppendEntries(req, resp)
}

func (p *strictPipeline) Close() error {
	if p.closed.Swap(true) || p.sending.Load() {
		p.misuses.Add(1)
	}
	return p.AppendPipeline.Close()
}

func TestPipelineIsClosedOnceAndNotDuringASend(t *testing.T) {
	var opened, misuses atomic.Int64
	o := cluster.Options{Transport: func(s raft.StreamLayer) raft.Transport { return strict{network(s), &opened, &misuses} }}
	piped(t, o, nil, func(t *testing.T, c *cluster.Cluster) {
		newClient(t, c)
		before := opened.Load()
		c.FillDisk("c")
		time.Sleep(10 * time.Second)
		c.MendDisk()
		c.Wait(time.Minute, allStable)
		assert.Greater(t, opened.Load(), before)
		assert.Zero(t, misuses.Load())
	})
}

// identities has each server set the identity that the map has for it at its start. Two names are for Rename.
type identities map[raft.ServerID][2]string

func (n identities) setUp(id raft.ServerID, w *cluster.Wiring) error {
	switch name, err := n[id], wire(w); {
	case err != nil || name[0] == "":
		return err
	case name[1] != "":
		return w.Monitor.Rename(name[0], name[1])
	default:
		return w.Monitor.SetIdentity(name[0])
	}
}

// restart has a server start again with a name, or with two for Rename.
func (n identities) restart(c *cluster.Cluster, id raft.ServerID, name ...string) {
	n[id] = [2]string{name[0], append(name, "")[1]}
	c.Restart(id)
}

// An identity is rolled out one server at a time. The first has a typo, and leads for a while.
func TestLearnedIdentityYieldsToOneThatIsSet(t *testing.T) {
	n := identities{}
	piped(t, cluster.Options{SetUp: n.setUp}, nil, func(t *testing.T, c *cluster.Cluster) {
		n.restart(c, "b", "orders-prd")
		c.Wait(time.Minute, allStable)
		lead(t, c, "b")
		require.NoError(t, c.Apply([]byte("key")))
		require.Equal(t, "orders-prd", c.Node("a").Autopilot.Standing().Identity)

		n.restart(c, "a", "orders-prod")
		n.restart(c, "c", "orders-prod")
		c.Wait(time.Minute, func(s autopilot.State) bool { return s.Leader != "b" && len(s.Strangers) == 1 })
		n.restart(c, "b", "orders-prd", "orders-prod")
		c.Wait(time.Minute, allStable)
		assert.True(t, hasKey(t, c))
	})
}

func TestClusterIsRenamedOneServerAtATime(t *testing.T) {
	n := identities{"a": {"old"}, "b": {"old"}, "c": {"old"}}
	piped(t, cluster.Options{SetUp: n.setUp}, nil, func(t *testing.T, c *cluster.Cluster) {
		cl := newClient(t, c)
		for _, name := range [][]string{{"old", "new"}, {"new"}} {
			for _, id := range []raft.ServerID{"b", "c", "a"} {
				n.restart(c, id, name...)
				time.Sleep(time.Second)
				c.Wait(time.Minute, allStable)
				lead(t, c, id) // so that the next is a follower, and each name leads the other
				assert.Empty(t, c.State().Strangers)
			}
		}
		assert.Zero(t, cl.outage())
		for _, node := range c.Nodes() {
			assert.Equal(t, "new", node.Autopilot.Standing().Identity)
		}
	})
}

type withoutCandidate struct{ *raft.NetworkTransport }

func (t withoutCandidate) RequestVote(id raft.ServerID, to raft.ServerAddress, req *raft.RequestVoteRequest, resp *raft.RequestVoteResponse) error {
	own := *req
	own.Candidate = nil //nolint:staticcheck // deprecated, and so a transport may drop it
	return t.NetworkTransport.RequestVote(id, to, &own, resp)
}

// The first voters cannot be told that they are founders.
func TestTransportThatDropsTheCandidateFormsAClusterWithARisk(t *testing.T) {
	o := cluster.Options{Transport: func(s raft.StreamLayer) raft.Transport { return withoutCandidate{network(s)} }}
	piped(t, o, nil, func(t *testing.T, c *cluster.Cluster) {
		assert.Contains(t, unprotected(c.State()), "requests arrive without")
	})
}
