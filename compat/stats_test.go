package autopilot_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
)

// cache has the statistics come from reports that the servers send every two seconds. LastContact
// is the age of the last or, if frozen, what it said.
func (a *app) cache(t *testing.T, frozen bool) {
	type report struct {
		autopilot.ServerStats
		at time.Time
	}
	reports, leader := map[raft.ServerID]report{}, a.Leader().ID
	var sending sync.WaitGroup
	sending.Go(func() {
		for ; t.Context().Err() == nil; time.Sleep(2 * time.Second) {
			for _, n := range a.Nodes() {
				if a.Connected(n.ID, leader) {
					a.set(func() {
						reports[n.ID] = report{autopilot.ServerStats{LastTerm: n.Raft.CurrentTerm(), LastIndex: n.Raft.LastIndex()}, time.Now()}
					})
				}
			}
		}
	})
	t.Cleanup(sending.Wait)
	a.config.LastContactThreshold = 10 * time.Second
	a.fetched = func(context.Context, stats) stats {
		all := stats{}
		a.set(func() {
			for id, r := range reports {
				all[id] = &r.ServerStats
				if !frozen {
					r.LastContact = time.Since(r.at)
				}
			}
		})
		return all
	}
	time.Sleep(1300 * time.Millisecond)
}

func TestCachedFiguresOfDeadVotersCostNoQuorum(t *testing.T) {
	for name, c := range map[string]struct {
		frozen bool
		status core.Status
	}{
		"aging, and not yet missed": {false, core.StatusAlive},
		"aging, and failed":         {false, core.StatusFailed},
		"frozen, and failed":        {true, core.StatusFailed},
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, "abcde", func(t *testing.T, a *app) {
				a.cache(t, c.frozen)
				pilot, f := a.start(t), a.Followers()
				time.Sleep(15 * time.Second)
				a.Kill(f[2], f[3])
				a.List.SetStatus(c.status, f[2], f[3])
				if err := pilot.RemoveServer(f[0]); c.status == core.StatusAlive {
					require.ErrorAs(t, err, new(core.Hold))
				} else { // it may go once a dead one has
					await(t, 10*time.Second, voters(pilot, 3))
					assert.NotEqual(t, "remove "+string(f[0]), trace(t, pilot)[0])
				}
				assert.NoError(t, a.Apply([]byte("x")))
			})
		})
	}
}

func TestCachedFiguresPromoteTheLivingAndNotTheDead(t *testing.T) {
	virtual(t, "a", func(t *testing.T, a *app) {
		a.cache(t, false)
		pilot := a.start(t)
		require.NoError(t, pilot.AddServer(a.launch("b")))
		time.Sleep(8 * time.Second)
		a.Kill("b")
		time.Sleep(30 * time.Second)
		require.NoError(t, pilot.AddServer(a.launch("c")))
		await(t, 20*time.Second, voters(pilot, 2))
		assert.Equal(t, []string{"add b", "add c", "promote c"}, trace(t, pilot))
	})
}

func TestBusyClusterWithCachedFiguresPrunes(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		a.config.MaxTrailingLogs = 2
		a.cache(t, false)
		pilot, dead := a.start(t), a.Followers()[0]
		a.Kill(dead)
		a.List.SetStatus(core.StatusFailed, dead)
		await(t, 30*time.Second, func() bool { return a.Apply([]byte("x")) == nil && voters(pilot, 3)() })
	})
}

// byAddress fetches as an RPC does: whoever is at a server's address answers for it.
type byAddress struct{ *app }

func (a byAddress) KnownServers() servers {
	known := a.app.KnownServers()
	for id, s := range known {
		if s != nil {
			s.Address, s.Ext = a.Node(id).Address, "the application's"
		}
	}
	return known
}

func (a byAddress) FetchServerStats(ctx context.Context, asked servers) stats {
	all := stats{}
	for id, s := range asked {
		_ = s.Ext.(string)
		for _, n := range a.Nodes() {
			if n.Up() && n.Address == s.Address {
				all[id] = a.app.FetchServerStats(ctx, servers{n.ID: s})[n.ID]
			}
		}
	}
	return all
}

// extPromoter counts on the Ext of every server that has not left.
type extPromoter struct{ autopilot.StablePromoter }

func (*extPromoter) GetServerExt(_ *autopilot.Config, s *autopilot.ServerState) any {
	if s.Server.NodeStatus == autopilot.NodeLeft {
		return nil
	}
	return s.Server.Ext.(string)
}

func startByAddress(t *testing.T, a *app) *autopilot.Autopilot {
	pilot := autopilot.New(a.Leader().Raft, byAddress{a}, autopilot.WithPromoter(new(extPromoter)), autopilot.WithLogger(hclog.NewNullLogger()))
	t.Cleanup(func() { <-pilot.Stop() })
	pilot.Start(t.Context())
	return pilot
}

func TestNewIDAtAnOldAddressThatAnswersForBoth(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot, old := startByAddress(t, a), a.Node(a.Followers()[0])
		time.Sleep(10 * time.Second)
		a.Kill(old.ID)
		a.List.Drop(old.ID)
		a.Add(core.Server{ID: "d", Address: old.Address, Status: core.StatusAlive})
		require.NoError(t, pilot.AddServer(&autopilot.Server{ID: "d", Address: old.Address}))
		await(t, 20*time.Second, voters(pilot, 3))
		assert.Equal(t, []string{"remove " + string(old.ID), "add d", "promote d"}, trace(t, pilot))
	})
}

func TestCallbacksGetNoRecordThatTheApplicationDidNotMake(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		unheardOf := a.Followers()[0]
		a.Kill(unheardOf)
		a.List.Drop(unheardOf)
		pilot := startByAddress(t, a)
		time.Sleep(10500 * time.Millisecond)
		e := a.launch("e")
		require.NoError(t, a.Leader().Raft.AddNonvoter(e.ID, e.Address, 0, 0).Error())
		time.Sleep(30 * time.Second)
		assert.Equal(t, []string{"demote " + string(unheardOf), "remove " + string(unheardOf), "promote e"}, trace(t, pilot))
	})
}

func TestRemoveServerInsideRemoveFailedServer(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		pilot, dead := a.pilot(t, a.Leader().Raft), a.Followers()[0]
		a.called = func(method string) {
			if method == "RemoveFailedServer" {
				assert.NoError(t, pilot.RemoveServer(dead))
			}
		}
		pilot.Start(t.Context())
		time.Sleep(5 * time.Second)
		a.Kill(dead)
		a.List.SetStatus(core.StatusFailed, dead)
		await(t, 3*time.Second, voters(pilot, 3))
		assert.Equal(t, []string{"remove " + string(dead)}, trace(t, pilot))
	})
}

func TestCachedFiguresDelayNoStepThatACommitProves(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		a.cache(t, false)
		pilot, dead := a.start(t), a.Followers()[0]
		a.Kill(dead)
		a.List.SetStatus(core.StatusLeft, dead)
		time.Sleep(15 * time.Second)
		require.NoError(t, pilot.AddServer(a.launch("d")))
		time.Sleep(5 * time.Second)
		outlook, err := pilot.Core().Forecast()
		require.NoError(t, err)
		require.Equal(t, []string{"demote " + string(dead), "promote d", "remove " + string(dead)}, describe(outlook.Steps))
		await(t, 15*time.Second, func() bool { return len(pilot.Core().Members()) == 3 })
		assert.WithinDuration(t, outlook.Steps[0].Time, time.Now(), 200*time.Millisecond)
	})
}

// In each case the cache has every server as it was a moment before the fault.
func TestACommitProvesNoStepThatNeedsMore(t *testing.T) {
	for name, c := range map[string]struct {
		voters string
		cached bool
		fault  func(a *app, followers []raft.ServerID)
	}{
		"the majority would need the newcomer": {"a", true, func(a *app, _ []raft.ServerID) { a.Partition("e") }},
		"raft cannot reach the newcomer":       {"ab", true, func(a *app, _ []raft.ServerID) { a.Kill("e") }},
		"the statistics show who lacks it":     {"ab", false, func(a *app, _ []raft.ServerID) { a.HangDisk("e") }},
		"the entry does not commit": {"abcd", true, func(a *app, f []raft.ServerID) {
			a.List.Drop("e")
			a.List.SetStatus(core.StatusLeft, f[0])
			a.HangDisk(f[1], f[2])
		}},
		"a live voter of three is to go": {"abc", true, func(a *app, f []raft.ServerID) {
			a.List.Drop("e")
			a.List.SetStatus(core.StatusLeft, f[0])
			a.Partition(f[1])
		}},
	} {
		t.Run(name, func(t *testing.T) {
			piped(t, c.voters, func(t *testing.T, a *app) {
				a.config.MinQuorum = 1
				if c.cached {
					a.cache(t, false)
				}
				pilot, f := a.start(t, autopilot.WithReconciliationDisabled()), a.Followers()
				require.NoError(t, pilot.AddServer(a.launch("e")))
				await(t, 20*time.Second, held(pilot, "e", core.RulePaused))
				c.fault(a, f)
				pilot.EnableReconciliation()
				time.Sleep(5 * time.Second)
				assert.Equal(t, []string{"add e"}, trace(t, pilot))
				assert.True(t, voters(pilot, len(c.voters))())
			})
		})
	}
}

func TestAServerWhoseFiguresAreAllZeroIsSilent(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		dead := a.Followers()[0]
		a.fetched = func(_ context.Context, all stats) stats {
			all[dead] = new(autopilot.ServerStats)
			return all
		}
		a.Kill(dead)
		a.List.SetStatus(core.StatusUnknown, dead)
		await(t, 15*time.Second, voters(a.start(t), 3))
	})
}
