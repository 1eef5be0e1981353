package scenario_test

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/testing/cluster"
)

var (
	forecastSeeds = flag.Int("forecasts", 8, "how many random clusters to forecast and then run")
	firstForecast = flag.Int("forecast-seed", 1, "the seed of the first of them")
)

// lateness is how far from its forecast time a step may be made. A transfer that is late puts off what follows it.
const lateness = 250 * time.Millisecond

// TestForecastsComeTrue forecasts a random change to a random cluster, and then makes that change on real
// raft. A seed fixes all but raft's own timing, so a failure prints what it needs.
func TestForecastsComeTrue(t *testing.T) {
	for seed := *firstForecast; seed < *firstForecast+*forecastSeeds; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				p := &playwright{stage: &stage{t: t}, rand: rand.New(rand.NewPCG(uint64(seed), 0))}
				p.setUp()
				pause(p.Cluster, p.chance(40))
				for range p.rand.IntN(5) {
					p.disturb()
				}
				p.comesTrue(p.suppose(p.State()))
			})
		})
	}
}

// comesTrue holds a forecast to every step, its order and its time, to its end, and to there being no
// further step. It returns the Outlook as it was given.
func (st *stage) comesTrue(w autopilot.WhatIf) autopilot.Outlook {
	t := st.t
	t.Helper()
	// Servers that stop together are taken to fall silent in the same instant, so all are heard just before.
	require.NoError(t, st.Apply(nil))
	synctest.Wait()
	before, made := st.State(), len(st.Changes())
	given, err := st.Leader().Autopilot.ForecastIf(w)
	outlook, delay := given, time.Duration(0)
	defer func() {
		if t.Failed() {
			t.Log(describe(before, w, outlook, st.Changes()[made:]))
		}
	}()
	require.NoError(t, err)
	st.enact(w)
	require.Equal(t, slices.Contains(w.Stop, before.Leader) && !given.NoQuorum, given.Election != nil, "an election")
	if e := given.Election; e != nil {
		winner, elected := st.awaitElection()
		require.Contains(t, e.Candidates, winner)
		delay = elected.Sub(e.Time)
		if strings.Contains(fmt.Sprint(given.Assumptions), "A reservation expires by the clock") {
			outlook = st.forecastAfterDelay(before, w, delay)
		}
		if winner != e.Candidates[0] {
			outlook = outlook.Election.Otherwise[winner]
		}
	}
	c := outlook.End.Config
	time.Sleep(time.Until(outlook.End.Time.Add(delay)) + max(c.DeadServerThreshold, c.StaleGrace, c.ServerStabilizationTime) + time.Second)

	changes := slices.DeleteFunc(st.Changes()[made:], func(ch cluster.Change) bool { return ch.Err != nil })
	want, _ := names(outlook)
	var got []string
	for _, ch := range changes {
		got = append(got, ch.String())
	}
	require.Equal(t, want, got)
	putOff := delay
	for i, step := range outlook.Steps {
		assert.WithinRange(t, changes[i].Time, step.Time.Add(delay-lateness), step.Time.Add(putOff+lateness), want[i])
		if step.Action == autopilot.ActionTransfer {
			putOff = max(putOff, changes[i].Time.Sub(step.Time))
		}
	}
	if outlook.NoQuorum {
		assert.ErrorIs(t, st.Apply(nil), raft.ErrNotLeader)
	} else {
		assert.Equal(t, verdicts(outlook.End), verdicts(st.State()))
	}
	return given
}

// forecastAfterDelay is the forecast for an election that takes so long. It leaves that much less of each
// reservation, and changes nothing else.
func (st *stage) forecastAfterDelay(s autopilot.State, w autopilot.WhatIf, delay time.Duration) autopilot.Outlook {
	config := *cmp.Or(w.Config, &s.Config)
	config.Paused, config.Reserved = false, slices.Clone(config.Reserved)
	for i := range config.Reserved {
		config.Reserved[i].Until = config.Reserved[i].Until.Add(-delay)
	}
	w.Config, w.StayListed = &config, st.declared
	outlook, err := autopilot.ForecastIf(s, nil, w)
	require.NoError(st.t, err)
	return outlook
}

// awaitElection returns who wins the next one, and when, even if it hands over at once.
func (st *stage) awaitElection() (raft.ServerID, time.Time) {
	won := make(chan raft.Observation, 1)
	for _, n := range st.Nodes() {
		n.Raft.RegisterObserver(raft.NewObserver(won, false, func(o *raft.Observation) bool { return o.Data == raft.Leader }))
	}
	select {
	case o := <-won:
		nodes := st.Nodes()
		return nodes[slices.IndexFunc(nodes, func(n *cluster.Node) bool { return n.Raft == o.Raft })].ID, time.Now()
	case <-time.After(time.Minute):
		st.t.Fatal("nobody was elected")
		return "", time.Time{}
	}
}

// verdicts has all that a State concludes, without its clocks and figures.
func verdicts(s autopilot.State) string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s leads; healthy %t, tolerance %d and %d\nzones %v\nupgrade %v\n",
		s.Leader, s.Healthy, s.FailureTolerance, s.OptimisticFailureTolerance, s.Zones, s.Upgrade)
	for _, srv := range s.Servers {
		fmt.Fprintf(&b, "%s: %s, %s, %s, stable %t, %q\n", srv.ID, srv.Suffrage, srv.NodeType, srv.Status, srv.Stable, srv.Reason)
	}
	fmt.Fprintln(&b, s.Risks)
	for _, h := range s.Holds {
		fmt.Fprintln(&b, h)
	}
	return b.String()
}

func describe(before autopilot.State, w autopilot.WhatIf, o autopilot.Outlook, changes []cluster.Change) string {
	var b strings.Builder
	file, _ := clusterfile.Marshal(before)
	supposed, _ := json.Marshal(w)
	fmt.Fprintf(&b, "\n%s\nsupposing %s\nforecast:\n", strings.Join(strings.Fields(string(file)), " "), supposed)
	for _, step := range o.Steps {
		fmt.Fprintf(&b, "%10s  %s %s: %s\n", step.Time.Sub(o.Start), step.Action, step.ID, step.Reason)
	}
	b.WriteString("what happened:\n")
	for _, ch := range changes {
		fmt.Fprintf(&b, "%10s  %s, by %s: %v\n", ch.Time.Sub(o.Start), ch, ch.By, ch.Err)
	}
	return b.String()
}
