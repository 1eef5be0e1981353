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

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A terseRaft has only the methods of the interface, and the one figure in Stats that raft-autopilot reads.
type terseRaft struct{ autopilot.Raft }

func (r terseRaft) Stats() map[string]string {
	return map[string]string{"last_log_term": r.Raft.Stats()["last_log_term"]}
}

func TestStartedEverywhereItFollowsLeadership(t *testing.T) {
	for name, wrap := range map[string]func(*raft.Raft) autopilot.Raft{
		"whole raft":         func(r *raft.Raft) autopilot.Raft { return r },
		"only the interface": func(r *raft.Raft) autopilot.Raft { return struct{ autopilot.Raft }{r} },
		"only last_log_term": func(r *raft.Raft) autopilot.Raft { return terseRaft{r} },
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
	for name, c := range map[string]struct{ bare, terse, applied bool }{
		"whole raft":                        {},
		"only the interface":                {bare: true},
		"only last_log_term":                {terse: true},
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
				if c.terse {
					r = terseRaft{r}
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

// An electedRaft is in a term of which its log has no entry yet.
type electedRaft struct{ autopilot.Raft }

func (r electedRaft) Stats() map[string]string {
	stats := r.Raft.Stats()
	stats["term"] += "0"
	return stats
}

func TestTheCurrentTermCountsWhereStatsHasBoth(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		s, err := a.pilot(t, electedRaft{a.Leader().Raft}).ComputeState(t.Context())
		require.NoError(t, err)
		assert.False(t, s.Servers[a.Followers()[0]].Health.Healthy, "it has not heard of that term")
	})
}

func TestWithOnlyLastLogTermNoStepComesBeforeTheFSMHasCaughtUp(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		leader := a.Leader()
		a.StickFSM(leader.ID)
		leader.Raft.Apply([]byte("x"), 0)
		a.List.SetStatus(core.StatusLeft, a.Followers()[0])
		pilot := a.pilot(t, terseRaft{leader.Raft})
		pilot.Start(t.Context())
		time.Sleep(15 * time.Second)
		require.True(t, voters(pilot, 4)())
		a.MendFSM()
		await(t, 5*time.Second, voters(pilot, 3))
	})
}

// An attachedMonitor keeps what the core tells a monitor of its server.
type attachedMonitor struct {
	core.Monitor
	local core.Local
}

func (m *attachedMonitor) Attach(local core.Local) error {
	m.local = local
	return nil
}

func TestWithOnlyLastLogTermAMonitorIsToldNothingOfTheFSM(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		m := &attachedMonitor{Monitor: a.Leader().Monitor}
		a.pilot(t, terseRaft{a.Leader().Raft}, autopilot.WithMonitor(m)).Start(t.Context())
		time.Sleep(5 * time.Second)
		assert.False(t, m.local.Replaying())
		_, known := m.local.Backlog()
		assert.False(t, known)
	})
}
