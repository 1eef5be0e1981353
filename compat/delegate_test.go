package autopilot_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
)

func TestEveryCallbackMayCallGetState(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		pilot := a.pilot(t, a.Leader().Raft)
		a.called = func(string) {
			assert.NotNil(t, pilot.GetState())
			assert.Nil(t, pilot.GetServerHealth("nobody"))
			pilot.IsRunning()
		}
		pilot.Start(t.Context())
		a.List.SetStatus(core.StatusLeft, a.Followers()[0])
		await(t, 5*time.Second, voters(pilot, 3))
		a.set(func() { assert.Len(t, a.calls, 5) })
	})
}

func TestNilFromTheDelegateChangesNothing(t *testing.T) {
	for name, withdraw := range map[string]func(*app){
		"config": func(a *app) { a.set(func() { a.config = nil }) },
		"list":   func(a *app) { a.List.Drop("a", "b", "c", "d") },
		"stats":  func(a *app) { a.set(func() { a.fetched = func(context.Context, stats) stats { return nil } }) },
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, "abcd", func(t *testing.T, a *app) {
				id := a.Followers()[0]
				a.List.SetStatus(core.StatusLeft, id)
				withdraw(a)
				pilot := a.start(t)
				time.Sleep(35 * time.Second)
				assert.Empty(t, trace(t, pilot))
				assert.False(t, pilot.GetState().Healthy)
				_, err := pilot.ComputeState(t.Context())
				assert.Equal(t, name == "config", err != nil)
				require.NoError(t, pilot.RemoveServer(id), "of four voters, raft's commit shows that three work without it")
				if name != "list" { // there are no statistics
					requireHeld(t, pilot.RemoveServer(a.Leader().ID), core.RuleLiveQuorum)
				}
			})
		})
	}
}

func TestTheDelegateIsCalledAtTheUpdateInterval(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		a.start(t, autopilot.WithUpdateInterval(time.Second))
		time.Sleep(1500 * time.Millisecond)
		notified, fetched := a.count("NotifyState"), a.count("FetchServerStats")
		time.Sleep(10 * time.Second)
		assert.Equal(t, notified+10, a.count("NotifyState"))
		assert.Equal(t, fetched+10, a.count("FetchServerStats"))
	})
}

func TestAFetchThatRunsToItsDeadlineCostsNobodyTheirHealth(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		a.fetched = func(ctx context.Context, s stats) stats { <-ctx.Done(); return s }
		pilot := a.start(t)
		require.NoError(t, pilot.AddServer(a.launch("d")))
		await(t, 16*time.Second, voters(pilot, 4))
		assert.Equal(t, []string{"add d", "promote d"}, trace(t, pilot))
	})
}

func TestAStuckFetchStopsNeitherUpdatesNorStop(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot, stuck := a.start(t), make(chan struct{})
		defer close(stuck)
		await(t, 5*time.Second, func() bool { return pilot.GetState().Healthy })
		a.set(func() { a.fetched = func(context.Context, stats) stats { <-stuck; return nil } })
		await(t, 8*time.Second, func() bool { return !pilot.GetState().Healthy })
		time.Sleep(time.Second)
		notified := a.count("NotifyState")
		time.Sleep(10 * time.Second)
		assert.Equal(t, notified+5, a.count("NotifyState"))
		<-pilot.Stop()
	})
}

func TestAStuckNotifyStateDelaysNoStep(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		stuck := make(chan struct{})
		defer close(stuck)
		a.called = func(method string) {
			if method == "NotifyState" {
				<-stuck
			}
		}
		pilot := a.start(t)
		require.NoError(t, pilot.AddServer(a.launch("d")))
		await(t, 13*time.Second, voters(pilot, 4))
		pilot.Stop()
		time.Sleep(time.Second)
		status, _ := pilot.IsRunning()
		assert.Equal(t, autopilot.ShuttingDown, status)
	})
}

func TestTheApplicationsLimitsDecideHealth(t *testing.T) {
	for name, spoil := range map[string]func(*autopilot.ServerStats){
		"out of contact":   func(s *autopilot.ServerStats) { s.LastContact = 501 * time.Millisecond },
		"never in contact": func(s *autopilot.ServerStats) { s.LastContact = -1 },
		"in an old term":   func(s *autopilot.ServerStats) { s.LastTerm-- },
		"behind":           func(s *autopilot.ServerStats) { s.LastIndex -= 2 },
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, "abc", func(t *testing.T, a *app) {
				a.config.MaxTrailingLogs = 1
				pilot := a.start(t)
				require.NoError(t, pilot.AddServer(a.launch("d")))
				time.Sleep(5 * time.Second)
				require.True(t, pilot.GetServerHealth("d").Healthy)
				a.set(func() { a.fetched = func(_ context.Context, s stats) stats { spoil(s["d"]); return s } })
				time.Sleep(2100 * time.Millisecond)
				assert.False(t, pilot.GetServerHealth("d").Healthy)
				s, err := pilot.Core().State()
				require.NoError(t, err)
				assert.False(t, s.Healthy, "the core knows as soon")
				time.Sleep(10 * time.Second)
				assert.Equal(t, []string{"add d"}, trace(t, pilot))
			})
		})
	}
}

func TestAServerThatDiesBetweenUpdatesIsNotPromoted(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot := a.start(t, autopilot.WithReconciliationDisabled())
		require.NoError(t, pilot.AddServer(a.launch("d")))
		await(t, 15*time.Second, held(pilot, "d", core.RulePaused))
		time.Sleep(time.Second) // halfway to the next
		a.Kill("d")
		pilot.EnableReconciliation()
		time.Sleep(10 * time.Second)
		assert.Equal(t, []string{"add d"}, trace(t, pilot))
	})
}

type fixedClock time.Time

func (c fixedClock) Now() time.Time { return time.Time(c) }

func TestATimeProviderStampsStatesAndHastensNothing(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		then := time.Now().AddDate(-1, 0, 0)
		pilot := a.start(t, autopilot.WithTimeProvider(fixedClock(then)))
		require.NoError(t, pilot.AddServer(a.launch("d")))
		assert.GreaterOrEqual(t, await(t, 13*time.Second, voters(pilot, 4)), 10*time.Second)
		assert.Equal(t, &autopilot.ServerHealth{Healthy: true, StableSince: then}, pilot.GetServerHealth("d"))
	})
}

func TestTheListAndTheConfigAreReadOncePerUpdate(t *testing.T) {
	for _, monitored := range []bool{false, true} {
		virtual(t, "abc", func(t *testing.T, a *app) {
			var options []autopilot.Option
			if monitored {
				options = append(options, autopilot.WithMonitor(a.Leader().Monitor))
			}
			a.called = func(string) { time.Sleep(100 * time.Millisecond) }
			a.start(t, options...)
			time.Sleep(5 * time.Second) // between two updates
			lists, configs := a.count("KnownServers"), a.count("AutopilotConfig")
			time.Sleep(20 * time.Second)
			assert.Equal(t, lists+10, a.count("KnownServers"))
			assert.Equal(t, configs+10, a.count("AutopilotConfig"))
		})
	}
}

func TestAStepGoesByTheListAndTheConfigOfItsOwnMoment(t *testing.T) {
	for name, withdraw := range map[string]func(*app){
		"list":   func(a *app) { a.List.Drop("d") },
		"config": func(a *app) { a.set(func() { a.config = nil }) },
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, "abc", func(t *testing.T, a *app) {
				a.config.ServerStabilizationTime = 11 * time.Second // halfway between two updates
				pilot := a.start(t)
				require.NoError(t, pilot.AddServer(a.launch("d")))
				time.Sleep(5 * time.Second)
				outlook, err := pilot.Core().Forecast()
				require.NoError(t, err)
				require.Equal(t, []string{"promote d"}, describe(outlook.Steps))
				time.Sleep(time.Until(outlook.Steps[0].Time) - time.Millisecond)
				withdraw(a)
				assert.Equal(t, []string{"add d"}, trace(t, pilot))
			})
		})
	}
}

func TestUpdatesGoOnWhileTheCoreWaitsForTheFSM(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		a.StickFSM(a.Leader().ID)
		a.Leader().Raft.Apply([]byte("x"), 0)
		pilot, id := a.start(t), a.Followers()[0]
		time.Sleep(15 * time.Second)
		require.True(t, pilot.GetServerHealth(id).Healthy)
		a.List.SetStatus(core.StatusFailed, id)
		await(t, 2200*time.Millisecond, func() bool { return !pilot.GetServerHealth(id).Healthy })
	})
}
