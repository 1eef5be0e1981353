package safety_test

import (
	"cmp"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/testkit/faultplan"
	"github.com/autopilot/autopilot/internal/testkit/racy"
)

// during returns an event between two times in seconds. One that ends at 55 lasts.
func during(from, to float64, kind string, id raft.ServerID) event {
	seconds := func(n float64) time.Duration { return time.Duration(n * float64(time.Second)) }
	return event{Kind: kind, ID: id, Other: id, At: seconds(from), Lasts: seconds(to) - seconds(from)}
}

func lasting(from float64, kind string, id raft.ServerID) event {
	return during(from, (faultplan.Storm + faultplan.Lull).Seconds(), kind, id)
}

func distorting(distortion string, id raft.ServerID) event {
	e := lasting(0, "distort", id)
	e.Distortion = distortion
	return e
}

func by(delay time.Duration, e event) event {
	e.Delay = delay
	return e
}

// tell runs a schedule that was written by hand under the same judge, and returns what that has excused.
func tell(t *testing.T, plan schedule) (outcome, []loss) {
	plan.Seed, plan.Family, plan.FaultsEnd = 1, cmp.Or(plan.Family, faultplan.FixedFaults), faultplan.Storm+faultplan.Lull
	plan.WriteEvery = cmp.Or(plan.WriteEvery, 250*time.Millisecond)
	totals := newReport(t)
	o := judgeSchedule(t, plan, totals)
	var excused []loss
	for l := range totals.losses {
		excused = append(excused, l)
	}
	return o, excused
}

// TestSimulationStories has a schedule for each rule that few random ones call for. None needs an excuse.
func TestSimulationStories(t *testing.T) {
	for name, plan := range map[string]schedule{
		"the leader's disk hangs":   {Voters: 3, Events: []event{lasting(1, "hang disk", "a")}},
		"the leader's FSM is stuck": {Voters: 3, Events: []event{lasting(1, "stick FSM", "a")}},
		"a follower's disk hangs":   {Voters: 3, Standbys: 1, Events: []event{lasting(1, "hang disk", "b")}},
		"a stuck FSM is preferred":  {Voters: 3, Events: []event{lasting(1, "stick FSM", "b"), lasting(5, "prefer", "b")}},
		"two disks of an idle cluster hang, and a third voter is drained": {Voters: 5, Idle: faultplan.Storm, Events: []event{
			lasting(1, "hang disk", "b"), lasting(1, "hang disk", "c"), lasting(3, "drain", "d"),
		}},

		"a proof blocks an idle leader's loop on its hung disk, and its link turns slow": {Voters: 3, Standbys: 1, Idle: faultplan.Storm, Events: []event{
			lasting(0.6, "hang disk", "a"), during(0.7, 3, "kill", "c"), by(300*time.Millisecond, lasting(2, "slow link", "a")),
		}},

		"an FSM sticks just before its server is to get the lead": {Voters: 3, Events: []event{
			lasting(8.5, "stick FSM", "b"), lasting(8.5, "stick FSM", "c"), during(9.1, 10.1, "drain", "a"), during(20, 20, "stick FSM", "b"),
		}},
		"two FSMs stick just before a third voter is drained": {Voters: 5, Events: []event{
			during(8.5, 30, "stick FSM", "b"), during(8.5, 30, "stick FSM", "c"), lasting(9.1, "drain", "d"),
		}},

		"the list has a wrong address for a voter that restarts": {Voters: 3, Events: []event{
			distorting("has misaddressed", "c"), during(2.7, 3.5, "kill", "c"), lasting(12.6, "partition", "a"),
		}},
		"the list lacks the new address of a leader that is drained beside a dead voter": {Family: faultplan.Displacements, Voters: 3, Events: []event{
			distorting("stays as it is now", "a"), lasting(1, "kill", "c"), during(1.5, 3, "kill", "b"), lasting(1.5, "move", "a"), lasting(8, "drain", "a"),
		}},

		"a fourth server votes and dies, and then the leader dies": {Voters: 3, Events: []event{
			lasting(0, "join", "a"), lasting(20, "kill", "d"), lasting(25, "kill", "a"),
		}},
		"a voter restarts, its standby dies, and then the leader dies": {Voters: 3, Standbys: 1, Events: []event{
			during(1, 2.5, "kill", "c"), lasting(4.5, "kill", "d"), lasting(9.5, "kill", "a"),
		}},
		"a lost zone returns, and the zone that had its vote is lost": {Voters: 3, Standbys: 3, Zoned: true, Events: []event{
			during(1, 16, "kill zone", "c"), lasting(29, "kill zone", "a"),
		}},
	} {
		for _, audited := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				if racy.Detector && plan.Events[0].Distortion != "" {
					t.Skip("raft has a data race where an address changes")
				}
				t.Parallel()
				plan := plan
				plan.Audited = audited
				o, excused := tell(t, plan)
				assert.LessOrEqual(t, len(o.working.seconds), 15, "seconds without writes")
				assert.Empty(t, excused)
			})
		}
	}
}

// TestSimulationOutages has schedules in which raft by itself stops for long, or for good, in some runs.
func TestSimulationOutages(t *testing.T) {
	const ms = time.Millisecond
	for name, plan := range map[string]schedule{
		"a voter on a slow link wins every election": {Voters: 5, Hasty: true, Compacts: true, Events: []event{
			by(300*ms, lasting(0.56, "slow link", "a")), during(0.57, 1.42, "kill", "b"), lasting(0.58, "hang disk", "b"),
			during(0.6, 2.79, "kill", "d"), during(0.67, 7.8, "kill", "e"),
		}},
		"a candidate still names the dead leader": {Voters: 3, Events: []event{
			during(1, 9, "kill", "b"), lasting(2, "transfer", "c"), by(3000*ms, during(8.9, 15, "slow disk", "b")), lasting(9.7, "kill", "c"),
		}},
		"a busy leader's FSM sticks, and it is cut off for a moment": {Voters: 5, Standbys: 1, Compacts: true, WriteEvery: 50 * ms, Events: []event{
			lasting(1.3, "stick FSM", "a"), during(3.19, 4, "partition", "a"), lasting(14, "fill disk", "a"),
		}},
		"a server with a stuck FSM is elected, and raft backs off to the start of its log": {Voters: 3, Hasty: true, Compacts: true, WriteEvery: 50 * ms, Events: []event{
			lasting(0.38, "stick FSM", "b"), during(0.42, 5.31, "partition", "a"), during(1.17, 3.5, "hang disk", "c"), during(2.28, 5.45, "kill", "a"),
			during(14.45, 15.31, "partition", "c"),
		}},
		"an FSM sticks on a server with a slow disk": {Voters: 5, WriteEvery: 50 * ms, Events: []event{
			by(300*ms, lasting(1.12, "slow link", "c")), during(1.72, 7.53, "hang disk", "e"), during(2.85, 3.78, "kill", "a"),
			by(300*ms, lasting(14.35, "slow disk", "d")), lasting(14.67, "stick FSM", "d"),
		}},
		"the FSM sticks on a leader with a slow disk": {Voters: 5, Standbys: 1, Events: []event{
			by(700*ms, lasting(0.26, "slow disk", "a")), lasting(2.26, "stick FSM", "a"),
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o, excused := tell(t, plan)
			t.Log(o)
			assert.LessOrEqual(t, len(o.working.seconds), 30, "seconds without writes")
			assert.Empty(t, excused)
		})
	}
}

// The quorum is gone for the while when a is destroyed, and only later is it seen to be gone for good: c
// never heard that d has b's vote.
func TestSimulationExplainsALossForGood(t *testing.T) {
	_, excused := tell(t, schedule{Family: faultplan.Displacements, Voters: 3, Standbys: 1, Events: []event{
		lasting(1, "kill", "c"), lasting(1, "drain", "b"), lasting(4.1, "reuse", "a"),
	}})
	assert.Contains(t, excused, loss{lostForGood, displacedVoter})
}
