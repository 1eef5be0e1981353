package joins_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/joins"
	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestARunningClusterIsAdoptedAsItIs(t *testing.T) {
	virtual(t, cluster.Options{Config: paused}, func(t *testing.T, w *world) {
		r, d, e := w.Leader().Raft, w.launch("d", false), w.launch("e", false)
		require.NoError(t, r.AddVoter(d.ID, d.Address, 0, 0).Error())
		require.NoError(t, r.AddNonvoter(e.ID, e.Address, 0, 0).Error())
		time.Sleep(20 * time.Second)
		outlook, err := w.Leader().Autopilot.Forecast()
		require.NoError(t, err)
		assert.Empty(t, outlook.Steps)
		assert.Zero(t, w.written(), "while it is paused, some server may not know the Store's command")

		w.List.Configure(func(c *autopilot.Config) { c.Paused = false })
		assert.Equal(t, "abcd+e", w.after(20*time.Second))
		assert.Empty(t, w.Trace())
		old := string(w.Leader().ID)
		w.newLeader()
		assert.Equal(t, "abcd+e", w.after(30*time.Second))
		assert.Subset(t, []string{"demote " + old, "promote " + old}, w.Trace(), "one of four voters may have been away")
		assert.Equal(t, 1, w.written())
	})
}

func TestEveryLeaderKnowsWhoIsToVote(t *testing.T) {
	for _, options := range [][]autopilot.Option{nil, {autopilot.WithJoinsOnRequest()}} {
		virtual(t, cluster.Options{Autopilot: options}, func(t *testing.T, w *world) {
			d := w.launch("d", false)
			d.Version, d.Tags = "1.2.3", map[string]string{"zone": "x"}
			require.NoError(t, w.join(d))
			require.NoError(t, w.join(w.launch("e", true)))
			assert.Equal(t, "abc+de", w.after(0))
			w.newLeader()
			assert.Equal(t, "abcd+e", w.after(30*time.Second))
			listed, _ := w.State().Server("d")
			assert.Equal(t, d, listed.Server)

			written := w.written()
			require.NoError(t, w.join(d))
			assert.Equal(t, written, w.written(), "joining again changes nothing")
			assert.Equal(t, []string{"add d", "add e", "promote d"}, w.Trace())
		})
	}
}

func TestAnAdoptedVoterThatIsDemotedMayVoteAgain(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, w *world) {
		down := w.Followers()[0]
		w.Kill(down)
		require.NoError(t, w.join(w.launch("d", false)))
		assert.Equal(t, strings.Replace("abcd", string(down), "", 1)+"+"+string(down), w.after(15*time.Second))
		w.newLeader()
		w.Restart(down)
		assert.Equal(t, "abcd", w.after(40*time.Second))
	})
}

func TestNoVoterIsDemotedUntilItsRecordIsStored(t *testing.T) {
	virtual(t, cluster.Options{Config: paused}, func(t *testing.T, w *world) {
		w.locked(func() { w.refuses = true })
		id := w.Followers()[0]
		w.List.Configure(func(c *autopilot.Config) { c.Paused, c.MinQuorum, c.Drained = false, 1, []raft.ServerID{id} })
		assert.Equal(t, "abc", w.after(15*time.Second))
		assert.Contains(t, w.State().Problem, errRefused.Error())
		require.ErrorIs(t, w.join(w.launch("d", false)), errRefused)

		w.locked(func() { w.refuses = false })
		time.Sleep(5 * time.Second)
		w.List.Configure(func(c *autopilot.Config) { c.Drained = nil })
		assert.Equal(t, "abc", w.after(15*time.Second))
		assert.Equal(t, []string{"demote " + string(id), "promote " + string(id)}, w.Trace())
	})
}

func TestALeaderDiesInTheMiddleOfAJoin(t *testing.T) {
	for name, c := range map[string]struct {
		added bool
		want  string
	}{"after the record is stored": {false, "abc"}, "after the server is added": {true, "abcd"}} {
		t.Run(name, func(t *testing.T) {
			var (
				armed, adding atomic.Pointer[cluster.Node]
				before        atomic.Uint64
				w             *world
			)
			o := cluster.Options{
				BeforeChange: func(cluster.Change) {
					if leader := armed.Swap(nil); leader != nil && c.added {
						before.Store(leader.Raft.LastIndex())
						adding.Store(leader)
					} else if leader != nil {
						w.Partition(leader.ID)
					}
				},
				AfterStore: func(id raft.ServerID, index, _ uint64) { // another voter has the entry
					if leader := adding.Load(); leader != nil && id != leader.ID && id != "d" && index > before.Load() {
						w.Kill(leader.ID)
					}
				},
			}
			virtual(t, o, func(t *testing.T, started *world) {
				w = started
				d, old := w.launch("d", false), w.Leader()
				armed.Store(old)
				if err := w.joinAt(old, d); !c.added { // otherwise the answer races with the leader's end
					require.Error(t, err)
				}
				adding.Store(nil)
				w.Kill(old.ID)
				w.Heal()
				w.State()
				w.Restart(old.ID)
				assert.Equal(t, c.want, w.after(30*time.Second), "it is out, or in as what it asked for")
				require.NoError(t, w.join(d))
				assert.Equal(t, "abcd", w.after(15*time.Second))
			})
		})
	}
}

func TestSilencePrunesReplicasAndVotersAtTheirOwnTimes(t *testing.T) {
	for _, c := range []struct {
		voters, replicas time.Duration
		first            string
	}{{time.Minute, 20 * time.Second, "abc+d"}, {20 * time.Second, time.Minute, "abc+e"}} {
		o := cluster.Options{Config: func(config *autopilot.Config) {
			config.DeadServerThreshold, config.DeadReplicaThreshold = c.voters, c.replicas
		}}
		virtual(t, o, func(t *testing.T, w *world) {
			require.NoError(t, errors.Join(w.join(w.launch("d", false)), w.join(w.launch("e", true))))
			time.Sleep(15 * time.Second)
			w.Kill("d", "e")
			assert.Equal(t, "abc+de", w.after(19*time.Second), "a dead fourth voter is demoted")
			assert.Equal(t, c.first, w.after(2*time.Second))
			assert.Equal(t, c.first, w.after(38*time.Second))
			assert.Equal(t, "abc", w.after(2*time.Second))
			var reasons []string
			for _, step := range w.State().Steps[4:] {
				reasons = append(reasons, string(step.ID)+": "+step.Reason)
			}
			assert.ElementsMatch(t, []string{
				"d: it has failed: it has been silent for DeadServerThreshold", "e: it has failed: it has been silent for DeadReplicaThreshold",
			}, reasons)
		})
	}
}

func TestAPrunedServerComesBackOnlyByJoiningAndAsWhatItThenAsks(t *testing.T) {
	virtual(t, cluster.Options{Config: func(c *autopilot.Config) { c.DeadServerThreshold = 5 * time.Second }}, func(t *testing.T, w *world) {
		d := w.launch("d", false)
		require.NoError(t, w.join(d))
		require.Equal(t, "abcd", w.after(15*time.Second))
		w.Kill("d")
		require.Equal(t, "abc", w.after(10*time.Second))
		w.Restart("d")
		assert.Equal(t, "abc", w.after(15*time.Second))
		d.ReadReplica = true
		require.NoError(t, w.join(d))
		assert.Equal(t, "abc+d", w.after(30*time.Second))
	})
}

func TestJoiningAgainChangesARole(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, w *world) {
		d := w.launch("d", true)
		for _, want := range []string{"abc+d", "abcd", "abc+d"} {
			require.NoError(t, w.join(d))
			assert.Equal(t, want, w.after(15*time.Second))
			d.ReadReplica = !d.ReadReplica
		}
	})
}

func TestJoiningAgainChangesAnAddress(t *testing.T) {
	racy.Skip(t)
	virtual(t, cluster.Options{}, func(t *testing.T, w *world) {
		id := w.Followers()[0]
		var hold autopilot.Hold
		require.ErrorAs(t, w.join(autopilot.Server{ID: id, Address: "elsewhere", ReadReplica: true}), &hold)
		assert.Equal(t, autopilot.RuleAddressConflict, hold.Rule)
		assert.NotContains(t, w.value(), "read_replica", "a refused call changes nothing")

		moved := w.Move(id, "")
		time.Sleep(time.Second)
		require.NoError(t, w.join(autopilot.Server{ID: id, Address: moved.Address}))
		w.WaitForVoters(30*time.Second, "a", "b", "c")
		assert.Equal(t, []string{"readdress " + string(id)}, w.Trace())
	})
}

func TestANewServerTakesTheAddressOfADeadOneAndNoOther(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, w *world) {
		old := w.Node(w.Followers()[0])
		d := autopilot.Server{ID: "d", Address: old.Address}
		require.ErrorAs(t, w.join(d), new(autopilot.Hold))
		w.Kill(old.ID)
		w.Add(d)
		time.Sleep(2 * time.Second)
		require.NoError(t, w.join(d))
		time.Sleep(15 * time.Second)
		assert.Equal(t, []string{"remove " + string(old.ID), "add d", "promote d"}, w.Trace())
	})
}

func TestAServerRemovedByHandStaysOutAndIsForgotten(t *testing.T) {
	slowly := autopilot.WithLeaveHook(func(context.Context, autopilot.Server, []autopilot.Server) error {
		time.Sleep(15 * time.Second)
		return nil
	})
	virtual(t, cluster.Options{Autopilot: []autopilot.Option{slowly}}, func(t *testing.T, w *world) {
		require.NoError(t, w.join(w.launch("d", false)))
		time.Sleep(15 * time.Second)
		require.NoError(t, w.Leader().Autopilot.Remove(t.Context(), "d"))
		assert.Equal(t, "abc", w.after(15*time.Second))
		require.NoError(t, w.join(w.launch("e", true)))
		assert.Equal(t, `{"servers":[{"id":"a","address":"a:8300","status":"unknown"},{"id":"b","address":"b:8300","status":"unknown"},`+
			`{"id":"c","address":"c:8300","status":"unknown"},{"id":"e","address":"e:8300","status":"unknown","read_replica":true}]}`,
			w.value(), "users store this, so every release must read it")
	})
}

func TestJoinsAtOnceLoseNoRecord(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, w *world) {
		var calls sync.WaitGroup
		for _, id := range "defgh" {
			s := w.launch(raft.ServerID(id), id == 'h')
			for range 2 {
				calls.Go(func() { assert.NoError(t, w.join(s)) })
			}
		}
		calls.Wait()
		assert.Equal(t, "abcdefg+h", w.after(20*time.Second))
	})
}

func TestBadCallsNameTheCause(t *testing.T) {
	_, err := joins.New(nil, nil)
	require.ErrorContains(t, err, "the Store is nil")
	alone, err := joins.New(nil, new(store))
	require.NoError(t, err)
	_, err = alone.KnownServers(t.Context())
	require.ErrorContains(t, err, "give autopilot.New the *Members")

	virtual(t, cluster.Options{Config: paused}, func(t *testing.T, w *world) {
		require.ErrorContains(t, w.join(autopilot.Server{ID: "d"}), "no Address")
		require.ErrorAs(t, w.joinAt(w.Node(w.Followers()[0]), w.launch("d", false)), new(autopilot.NotLeaderError))
		assert.Zero(t, w.written())

		require.NoError(t, w.Apply([]byte(`{"Value":"eA=="}`)))
		w.Wait(2*time.Second, func(s autopilot.State) bool { return strings.Contains(s.Problem, "does not have what was put there") })
	})
}
