package scenario_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/roster"
	"github.com/autopilot/autopilot/testing/cluster"
)

// replicas is an application whose hooks copy and drop data. It checks what each hook is promised.
type replicas struct {
	t       *testing.T
	cluster *cluster.Cluster
	roster  *roster.Roster

	mu     sync.Mutex
	has    map[raft.ServerID]bool
	calls  []string                            // that succeeded, as in "join d"
	others map[string][]raft.ServerID          // by call
	inside func(context.Context, string) error // runs at the start of each call
}

// withReplicas runs a test on a roster of the given servers, with both hooks and a client writing.
func withReplicas(t *testing.T, ids []raft.ServerID, test func(*testing.T, *cluster.Cluster, *replicas)) {
	t.Helper()
	r := &replicas{t: t, has: map[raft.ServerID]bool{}, others: map[string][]raft.ServerID{}}
	for _, id := range ids {
		r.has[id] = true
	}
	var once sync.Once
	virtual(t, cluster.Options{
		Servers: cluster.Servers(ids...),
		Delegate: func(*cluster.Node, *cluster.List) autopilot.Delegate {
			once.Do(func() {
				config := autopilot.DefaultConfig()
				quickPruning(&config)
				r.roster, _ = roster.New(autopilot.MemoryStore(config))
			})
			return r.roster
		},
		Autopilot: []autopilot.Option{autopilot.WithJoinHook(r.hook("join")), autopilot.WithLeaveHook(r.hook("leave"))},
		BeforeChange: func(ch cluster.Change) {
			r.mu.Lock()
			defer r.mu.Unlock()
			switch ch.Action {
			case autopilot.ActionAdd, autopilot.ActionPromote:
				assert.True(t, r.has[ch.ID], "%s without its replica", ch)
			case autopilot.ActionRemove:
				assert.False(t, r.has[ch.ID], "%s with its replica", ch)
			}
		},
	}, func(t *testing.T, c *cluster.Cluster) {
		r.cluster = c
		r.list(ids...)
		writing(t, c, 200*time.Millisecond)
		test(t, c, r)
	})
}

// list replaces the roster, and starts the servers that are new.
func (r *replicas) list(ids ...raft.ServerID) {
	var servers []autopilot.Server
	for _, id := range ids {
		if !slices.ContainsFunc(r.cluster.Nodes(), func(n *cluster.Node) bool { return n.ID == id }) {
			r.cluster.Add(autopilot.Server{ID: id})
		}
		servers = append(servers, autopilot.Server{ID: id, Address: r.cluster.Node(id).Address})
	}
	require.NoError(r.t, r.roster.Set(servers...))
}

func (r *replicas) hook(kind string) autopilot.Hook {
	return func(ctx context.Context, s autopilot.Server, others []autopilot.Server) error {
		call := fmt.Sprint(kind, " ", s.ID)
		r.mu.Lock()
		inside := r.inside
		r.mu.Unlock()
		if inside != nil {
			if err := inside(ctx, call); err != nil {
				return err
			}
		}
		members := r.cluster.Leader().Raft.GetConfiguration().Configuration().Servers
		if kind == "leave" {
			assert.Contains(r.t, members, raft.Server{Suffrage: raft.Nonvoter, ID: s.ID, Address: s.Address})
		}

		r.mu.Lock()
		defer r.mu.Unlock()
		r.has[s.ID], r.calls, r.others[call] = kind == "join", append(r.calls, call), nil
		for _, o := range others {
			assert.True(r.t, r.has[o.ID], "%s was given %s, which has no replica", call, o.ID)
			r.others[call] = append(r.others[call], o.ID)
		}
		return nil
	}
}

func (r *replicas) setInside(f func(context.Context, string) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.inside = f
}

func (r *replicas) made() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.calls)
}

func (r *replicas) given(call string) []raft.ServerID {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.others[call]
}

var (
	shared    = []raft.ServerID{"0-0", "0-1", "0-2"}
	dedicated = []raft.ServerID{"0-0-dedicated", "0-1-dedicated", "0-2-dedicated"}
)

func onlyMembers(ids []raft.ServerID) func(autopilot.State) bool {
	return func(s autopilot.State) bool {
		return len(s.Servers) == len(ids) && slices.Equal(s.With(autopilot.Voter), ids)
	}
}

func TestReplicasAreReplacedByName(t *testing.T) {
	for _, killIn := range []string{"no hook", "join 0-1-dedicated", "leave 0-1"} {
		t.Run("the leader is killed in "+killIn, func(t *testing.T) {
			withReplicas(t, shared, func(t *testing.T, c *cluster.Cluster, r *replicas) {
				var killed atomic.Pointer[cluster.Node]
				r.setInside(func(ctx context.Context, call string) error {
					if call == killIn && killed.CompareAndSwap(nil, c.Leader()) {
						c.Kill(killed.Load().ID)
						<-ctx.Done()
					}
					return ctx.Err()
				})
				restart := func() {
					time.Sleep(5 * time.Second)
					if killed.Load() != nil && !c.Node(killed.Load().ID).Up() {
						c.Restart(killed.Load().ID)
					}
				}

				all := slices.Sorted(slices.Values(slices.Concat(shared, dedicated))) // newcomers in between
				r.list(all...)
				restart()
				c.Wait(time.Minute, onlyMembers(all))
				r.list(dedicated...)
				restart()
				c.Wait(time.Minute, onlyMembers(dedicated))

				assert.Equal(t, killIn != "no hook", killed.Load() != nil)
				removed := slices.DeleteFunc(c.Trace(), func(name string) bool { return name[:3] != "rem" })
				assert.ElementsMatch(t, removals(shared...), slices.Compact(slices.Sorted(slices.Values(removed))))
				for i := range 3 {
					assert.NotEmpty(t, r.given("join "+string(dedicated[i])))
					assert.Equal(t, dedicated, r.given("leave "+string(shared[i])))
					assert.NotContains(t, r.made(), "leave "+string(dedicated[i]))
				}
			})
		})
	}
}

func TestWholeRosterIsReplacedAtOnce(t *testing.T) {
	withReplicas(t, shared, func(t *testing.T, c *cluster.Cluster, r *replicas) {
		c.State()
		r.list(dedicated...)
		c.Wait(time.Minute, onlyMembers(dedicated))
		assert.Equal(t, shared, r.given("join 0-0-dedicated"))
	})
}

func TestServerListedAgainAfterItsLeaveHookGetsTheJoinHook(t *testing.T) {
	all := []raft.ServerID{"a", "b", "c", "d"}
	for _, newLeader := range []bool{false, true} {
		withReplicas(t, all, func(t *testing.T, c *cluster.Cluster, r *replicas) {
			lead(t, c, "a")
			r.setInside(func(_ context.Context, call string) error {
				if call == "leave d" { // it goes on, and drops the replica, though it is told to stop
					r.list(all...)
					time.Sleep(3 * time.Second)
				}
				return nil
			})
			changes := since(c)
			r.list(all[:3]...)
			c.Wait(time.Minute, is("d", func(s autopilot.ServerState) bool { return !voting(s) }))
			if newLeader {
				r.setInside(func(context.Context, string) error { return errors.New("not now") })
				time.Sleep(20 * time.Second)
				require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "b"))
				time.Sleep(20 * time.Second)
				assert.False(t, server(c.State(), "d").Stable)
				r.setInside(nil)
			}
			c.Wait(time.Minute, onlyMembers(all))
			assert.Equal(t, []string{"leave d", "join d"}, r.made())
			assert.NotContains(t, changes(), "remove d")
		})
	}
}

func TestTroubledHookHoldsThatServerAlone(t *testing.T) {
	for reason, trouble := range map[string]func(context.Context, <-chan struct{}) error{
		"did not succeed: no space": func(context.Context, <-chan struct{}) error { return errors.New("no space") },
		"has not returned yet":      func(_ context.Context, mended <-chan struct{}) error { <-mended; return nil },
	} {
		t.Run(reason, func(t *testing.T) {
			withReplicas(t, []raft.ServerID{"a", "b", "c", "d", "e"}, func(t *testing.T, c *cluster.Cluster, r *replicas) {
				lead(t, c, "a")
				var tries atomic.Int32
				mended := make(chan struct{})
				r.setInside(func(ctx context.Context, call string) error {
					if call == "join x" {
						tries.Add(1)
					}
					if call == "join x" || call == "leave d" {
						return trouble(ctx, mended)
					}
					return nil
				})
				r.list("a", "b", "c", "x", "y")
				time.Sleep(time.Minute)

				s := c.WaitForVoters(0, "a", "b", "c", "y")
				assert.True(t, gone("e")(s))
				assert.Equal(t, "the join hook "+reason, holdOf(s, "x", autopilot.RuleHook).Reason)
				assert.Equal(t, "the leave hook "+reason, holdOf(s, "d", autopilot.RuleHook).Reason)
				assert.LessOrEqual(t, tries.Load(), int32(6), "it backs off")
				outlook, err := c.Leader().Autopilot.Forecast()
				require.NoError(t, err)
				assert.Empty(t, outlook.Steps)

				r.setInside(nil)
				close(mended)
				c.Wait(2*time.Minute, onlyMembers([]raft.ServerID{"a", "b", "c", "x", "y"}))
			})
		})
	}
}

func TestJoinHookIsStoppedWhenItsServerIsDropped(t *testing.T) {
	withReplicas(t, shared, func(t *testing.T, c *cluster.Cluster, r *replicas) {
		stopped := make(chan struct{})
		r.setInside(func(ctx context.Context, _ string) error {
			<-ctx.Done()
			close(stopped)
			return ctx.Err()
		})
		r.list(append(slices.Clone(shared), "x")...)
		c.Wait(time.Second, held("x", autopilot.RuleHook))
		r.list(shared...)
		<-stopped
		assert.Empty(t, c.Trace())
	})
}

func TestRemovalByHandRunsTheLeaveHook(t *testing.T) {
	withReplicas(t, []raft.ServerID{"a", "b", "c", "d"}, func(t *testing.T, c *cluster.Cluster, r *replicas) {
		lead(t, c, "a")
		pilot, changes := c.Leader().Autopilot, since(c)
		assertHeld(t, pilot.Remove(t.Context(), "d"), autopilot.RuleDelegate, "it is in the roster")

		r.list("a", "b", "c")
		r.setInside(func(context.Context, string) error { time.Sleep(time.Second); return nil })
		require.NoError(t, pilot.Remove(t.Context(), "d"))
		assert.Equal(t, []string{"demote d", "remove d"}, changes())
		assert.Equal(t, []string{"leave d"}, r.made())
	})
}

func TestNoHookRunsWhilePaused(t *testing.T) {
	var calls atomic.Int32
	hook := func(context.Context, autopilot.Server, []autopilot.Server) error { calls.Add(1); return nil }
	virtual(t, cluster.Options{
		Servers: five, Config: quickPruning, Autopilot: []autopilot.Option{autopilot.WithJoinHook(hook), autopilot.WithLeaveHook(hook)},
	}, func(t *testing.T, c *cluster.Cluster) {
		standby(c, "x")
		c.Add(alive("y"))
		lead := c.Followers()[0]
		c.List.Drop(c.Leader().ID)
		require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), lead))
		time.Sleep(time.Minute)
		assert.EqualValues(t, 1, calls.Load())
	})
}

func TestRemovalThatWaitsForItsHookKeepsNoOtherRequestWaiting(t *testing.T) {
	withReplicas(t, []raft.ServerID{"a", "b", "c", "d", "e"}, func(t *testing.T, c *cluster.Cluster, r *replicas) {
		lead(t, c, "a")
		r.setInside(func(ctx context.Context, call string) error {
			if call == "leave e" {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		r.list("a", "b", "c")
		pilot, removed := c.Leader().Autopilot, make(chan error)
		go func() { removed <- pilot.Remove(t.Context(), "e") }()
		time.Sleep(time.Second)
		require.NoError(t, pilot.Remove(t.Context(), "d"))
		require.NoError(t, pilot.HandOver(t.Context()))
		assert.ErrorIs(t, <-removed, raft.ErrNotLeader)
	})
}

func TestHooksForOneServerDoNotOverlap(t *testing.T) {
	withReplicas(t, shared, func(t *testing.T, c *cluster.Cluster, r *replicas) {
		var running atomic.Int32
		r.setInside(func(context.Context, string) error { // slow to stop
			assert.EqualValues(t, 1, running.Add(1))
			defer running.Add(-1)
			time.Sleep(3 * time.Second)
			return nil
		})
		withX := append(slices.Clone(shared), "x")
		for _, list := range [][]raft.ServerID{withX, shared, withX} {
			r.list(list...)
			time.Sleep(time.Second)
		}
		c.Wait(time.Minute, onlyMembers(withX))

		r.list(shared...)
		c.Wait(time.Minute, held("x", autopilot.RuleHook))
		r.list(withX...)
		time.Sleep(time.Second)
		assert.Equal(t, autopilot.Hold{
			Action: autopilot.ActionPromote, ID: "x", Rule: autopilot.RuleHook, Reason: "the leave hook has not returned yet",
		}, holdOf(c.State(), "x", autopilot.RuleHook))
		c.Wait(time.Minute, onlyMembers(withX))
	})
}

func TestLeaveHookIsGivenSomebodyWhateverTheListSays(t *testing.T) {
	withReplicas(t, []raft.ServerID{"a", "b", "c", "d"}, func(t *testing.T, c *cluster.Cluster, r *replicas) {
		lead(t, c, "a")
		c.Kill("d")
		require.NoError(t, r.roster.Set(autopilot.Server{ID: "x", Address: "x:1", Status: autopilot.StatusFailed}))
		c.Wait(time.Minute, gone("d"))
		assert.Equal(t, []raft.ServerID{"a", "b", "c"}, r.given("leave d"))
	})
}
