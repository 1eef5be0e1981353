package autopilot_test

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	autopilot "github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestStartedEverywhereItFollowsLeadership(t *testing.T) {
	for name, wrap := range map[string]func(*raft.Raft) autopilot.Raft{
		"whole raft":         func(r *raft.Raft) autopilot.Raft { return r },
		"only the interface": func(r *raft.Raft) autopilot.Raft { return struct{ autopilot.Raft }{r} },
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, "abc", func(t *testing.T, a *app) {
				pilots := map[raft.ServerID]*autopilot.Autopilot{}
				for _, n := range a.Nodes() {
					pilots[n.ID] = a.pilot(t, wrap(n.Raft))
					pilots[n.ID].Start(t.Context())
				}
				first, next := a.Leader().ID, a.Followers()[0]
				require.NoError(t, pilots[first].AddServer(a.launch("d")))
				time.Sleep(3 * time.Second)
				require.NoError(t, pilots[first].Core().Transfer(t.Context(), next))

				await(t, 15*time.Second, voters(pilots[next], 4))
				assert.Equal(t, []string{"promote d"}, trace(t, pilots[next]))
				time.Sleep(3 * time.Second)
				assert.Equal(t, next, pilots[first].GetState().Leader)
				assert.True(t, pilots[first].GetState().Healthy)
			})
		})
	}
}

// A configuredFSM knows the last entry that raft gave it, which is never a barrier.
type configuredFSM struct {
	raft.MockFSM
	index atomic.Uint64
}

func (f *configuredFSM) StoreConfiguration(index uint64, _ raft.Configuration) { f.index.Store(index) }

func TestStepsAreProvenWhateverTheRaftAndTheStatisticsShow(t *testing.T) {
	for name, c := range map[string]struct{ bare, applied bool }{
		"whole raft":                        {},
		"only the interface":                {bare: true},
		"statistics of what an FSM applied": {applied: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				a := newApp(t, cluster.Options{
					Servers: cluster.Servers("a", "b", "c", "d", "e"), Pipes: true,
					FSM: func(raft.ServerID) raft.FSM { return new(configuredFSM) },
				})
				a.fetched = func(_ context.Context, all stats) stats {
					for id, s := range all {
						if c.applied {
							s.LastIndex = a.Node(id).FSM.(*configuredFSM).index.Load()
						}
					}
					return all
				}
				r, f := autopilot.Raft(a.Leader().Raft), a.Followers()
				if c.bare {
					r = struct{ autopilot.Raft }{r}
				}
				require.NoError(t, r.RemoveServer("nobody", 0, 0).Error()) // so that every FSM has had an entry
				pilot := a.pilot(t, r)
				pilot.Start(t.Context())
				time.Sleep(15 * time.Second)

				a.HangDisk(f[0], f[1])
				require.ErrorContains(t, pilot.RemoveServer(f[2]), "have not stored the entry")
				require.NoError(t, a.Apply([]byte("x")))

				a.MendDisk()
				time.Sleep(15 * time.Second)
				began := time.Now()
				require.NoError(t, pilot.RemoveServer(f[2]))
				assert.Less(t, time.Since(began), 5*time.Second)
			})
		})
	}
}

func TestLeaderGivesWayOnlyIfAnOptionAsks(t *testing.T) {
	for _, options := range [][]autopilot.Option{nil, {autopilot.WithGivingWay()}} {
		virtual(t, "abc", func(t *testing.T, a *app) {
			leader := a.Leader()
			a.start(t, options...)
			a.StickFSM(leader.ID)
			for range 3 {
				leader.Raft.Apply([]byte("x"), 0)
				time.Sleep(time.Second)
			}
			time.Sleep(15 * time.Second)
			assert.Equal(t, options != nil, a.Leader() != leader)
		})
	}
}
