package safety_test

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/faultplan"
)

var crowds = flag.Int("crowds", 100, "how many mass failures to forecast both ways")

// stepwise has a Propose of its own, so its forecasts make a pass for every step.
type stepwise struct {
	autopilot.DefaultPromoter
	proposals *int
}

func (p stepwise) Propose(s autopilot.State) autopilot.Proposal {
	*p.proposals++
	return p.DefaultPromoter.Propose(s)
}

// crowd returns a State of a few voters and many others, most of which are dead. Their clocks are up to spread apart.
func crowd(d faultplan.Dice, others int, spread time.Duration) autopilot.State {
	now := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	ago := func() time.Time { return now.Add(-spread * time.Duration(d.IntN(others)) / time.Duration(others)) }
	s := autopilot.State{Time: now, Elected: now.Add(-time.Hour), Leader: "00000", Config: autopilot.DefaultConfig()}
	voters, odd := 3+d.IntN(4), faultplan.Pick(d, 4, 12, 1000)
	for i := range voters + others {
		id := raft.ServerID(fmt.Sprintf("%05d", i))
		srv := autopilot.ServerState{
			Server: autopilot.Server{
				ID: id, Address: raft.ServerAddress(id), Status: autopilot.StatusAlive, ReadReplica: i >= voters && d.IntN(odd) == 0,
				Version: faultplan.Pick(d, "1.0.0", "1.1.0"), Tags: map[string]string{"zone": fmt.Sprint(d.IntN(6))},
			},
			Suffrage: autopilot.NonVoter, RaftAddress: raft.ServerAddress(id), WatchedSince: s.Elected,
		}
		if i < voters {
			srv.Suffrage = autopilot.Voter
		}
		srv.Answering = (i < voters) != (i > voters/2 && d.IntN(odd) == 0)
		if srv.Answering {
			srv.HealthySince = ago()
		} else {
			srv.Status, srv.SilentSince = autopilot.StatusFailed, ago()
		}
		if i > 0 && d.IntN(odd) == 0 {
			srv.Status = faultplan.Pick(d, autopilot.StatusLeft, autopilot.StatusFailed, autopilot.StatusUnknown)
			srv.Stale, srv.StaleSince = srv.Status == autopilot.StatusUnknown, ago()
		}
		s.Servers = append(s.Servers, srv)
	}
	return s
}

func TestForecastOfAMassFailureIsThatOfAPassForEachStep(t *testing.T) {
	removals := 0
	for seed := range uint64(*crowds) {
		d := faultplan.NewDice(seed, 0)
		s := crowd(d, 10+d.IntN(40), faultplan.Pick(d, 0, time.Second, time.Minute, 10*time.Minute))
		c := &s.Config
		c.MinQuorum, c.ZoneTag, c.UpgradeMigration = faultplan.Pick(d, 1, 3, 5, 20), faultplan.Pick(d, "", "zone"), d.IntN(2) == 0
		c.ServerStabilizationTime, c.DeadReplicaThreshold = faultplan.Pick(d, 10*time.Second, 280*time.Second), faultplan.Pick(d, 0, time.Minute)
		proposals := 0
		want, err := autopilot.Forecast(s, stepwise{proposals: &proposals})
		require.NoError(t, err)
		require.GreaterOrEqual(t, proposals, len(want.Steps)/2, "a swap is two steps")
		got, err := autopilot.Forecast(s, nil)
		require.NoError(t, err)
		require.Equal(t, want.Steps, got.Steps, "seed %d", seed)
		require.Equal(t, want, got, "seed %d", seed)
		removals += len(got.Steps)
	}
	require.Greater(t, removals, 10**crowds)
}

func TestForecastTakesItsShortCutForAPromoterThatEmbedsTheBuiltInOne(t *testing.T) {
	s := crowd(faultplan.NewDice(3, 0), 300, 0)
	allocations := func(p autopilot.Promoter) float64 { // each pass makes some
		return testing.AllocsPerRun(1, func() {
			_, err := autopilot.Forecast(s, p)
			require.NoError(t, err)
		})
	}
	builtIn := allocations(nil)
	require.Greater(t, allocations(stepwise{proposals: new(int)}), 2*builtIn)
	require.Less(t, allocations(struct{ autopilot.DefaultPromoter }{}), 1.2*builtIn)
}

func BenchmarkForecastOfAMassFailure(b *testing.B) {
	for _, spread := range []time.Duration{0, time.Minute} {
		for _, others := range []int{500, 5000} {
			b.Run(fmt.Sprintf("over=%s/non-voters=%d", spread, others), func(b *testing.B) {
				s := crowd(faultplan.NewDice(3, 0), others, spread)
				for i := range s.Servers {
					if srv := &s.Servers[i]; srv.Suffrage == autopilot.NonVoter {
						srv.Status, srv.Stale, srv.Answering = autopilot.StatusFailed, false, false
					}
				}
				for b.Loop() {
					outlook, err := autopilot.Forecast(s, nil)
					require.NoError(b, err)
					require.GreaterOrEqual(b, len(outlook.Steps), others)
				}
			})
		}
	}
}
