package safety_test

import (
	"cmp"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/testkit/racy"
)

// during returns an event between two times in seconds. One that ends at 55 lasts.
func during(from, to float64, kind string, id raft.ServerID) event {
	seconds := func(n float64) time.Duration { return time.Duration(n * float64(time.Second)) }
	return event{kind: kind, id: id, other: id, at: seconds(from), lasts: seconds(to) - seconds(from)}
}

func lasting(from float64, kind string, id raft.ServerID) event {
	return during(from, (storm + lull).Seconds(), kind, id)
}

func distorting(distortion string, id raft.ServerID) event {
	e := lasting(0, "distort", id)
	e.distortion = distortion
	return e
}

func (e event) by(delay time.Duration) event {
	e.delay = delay
	return e
}

// tell runs a schedule that was written by hand under the same judge, and returns what that has excused.
func tell(t *testing.T, plan schedule) (outcome, []loss) {
	plan.seed, plan.family, plan.faultsEnd = 1, cmp.Or(plan.family, fixedFaults), storm+lull
	plan.writeEvery = cmp.Or(plan.writeEvery, 250*time.Millisecond)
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
		"the leader's disk hangs":   {voters: 3, events: []event{lasting(1, "hang disk", "a")}},
		"the leader's FSM is stuck": {voters: 3, events: []event{lasting(1, "stick FSM", "a")}},
		"a follower's disk hangs":   {voters: 3, standbys: 1, events: []event{lasting(1, "hang disk", "b")}},
		"a stuck FSM is preferred":  {voters: 3, events: []event{lasting(1, "stick FSM", "b"), lasting(5, "prefer", "b")}},
		"two disks of an idle cluster hang, and a third voter is drained": {voters: 5, idle: storm, events: []event{
			lasting(1, "hang disk", "b"), lasting(1, "hang disk", "c"), lasting(3, "drain", "d"),
		}},

		"a proof blocks an idle leader's loop on its hung disk, and its link turns slow": {voters: 3, standbys: 1, idle: storm, events: []event{
			lasting(0.6, "hang disk", "a"), during(0.7, 3, "kill", "c"), lasting(2, "slow link", "a").by(300 * time.Millisecond),
		}},

		"an FSM sticks just before its server is to get the lead": {voters: 3, events: []event{
			lasting(8.5, "stick FSM", "b"), lasting(8.5, "stick FSM", "c"), during(9.1, 10.1, "drain", "a"), during(20, 20, "stick FSM", "b"),
		}},
		"two FSMs stick just before a third voter is drained": {voters: 5, events: []event{
			during(8.5, 30, "stick FSM", "b"), during(8.5, 30, "stick FSM", "c"), lasting(9.1, "drain", "d"),
		}},

		"the list has a wrong address for a voter that restarts": {voters: 3, events: []event{
			distorting("has misaddressed", "c"), during(2.7, 3.5, "kill", "c"), lasting(12.6, "partition", "a"),
		}},
		"the list lacks the new address of a leader that is drained beside a dead voter": {family: displacements, voters: 3, events: []event{
			distorting("stays as it is now", "a"), lasting(1, "kill", "c"), during(1.5, 3, "kill", "b"), lasting(1.5, "move", "a"), lasting(8, "drain", "a"),
		}},

		"a fourth server votes and dies, and then the leader dies": {voters: 3, events: []event{
			lasting(0, "join", "a"), lasting(20, "kill", "d"), lasting(25, "kill", "a"),
		}},
		"a voter restarts, its standby dies, and then the leader dies": {voters: 3, standbys: 1, events: []event{
			during(1, 2.5, "kill", "c"), lasting(4.5, "kill", "d"), lasting(9.5, "kill", "a"),
		}},
		"a lost zone returns, and the zone that had its vote is lost": {voters: 3, standbys: 3, zoned: true, events: []event{
			during(1, 16, "kill zone", "c"), lasting(29, "kill zone", "a"),
		}},
	} {
		for _, audited := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				if racy.Detector && plan.events[0].distortion != "" {
					t.Skip("raft has a data race where an address changes")
				}
				t.Parallel()
				plan := plan
				plan.audited = audited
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
		"a voter on a slow link wins every election": {voters: 5, hasty: true, compacts: true, events: []event{
			lasting(0.56, "slow link", "a").by(300 * ms), during(0.57, 1.42, "kill", "b"), lasting(0.58, "hang disk", "b"),
			during(0.6, 2.79, "kill", "d"), during(0.67, 7.8, "kill", "e"),
		}},
		"a candidate still names the dead leader": {voters: 3, events: []event{
			during(1, 9, "kill", "b"), lasting(2, "transfer", "c"), during(8.9, 15, "slow disk", "b").by(3000 * ms), lasting(9.7, "kill", "c"),
		}},
		"a busy leader's FSM sticks, and it is cut off for a moment": {voters: 5, standbys: 1, compacts: true, writeEvery: 50 * ms, events: []event{
			lasting(1.3, "stick FSM", "a"), during(3.19, 4, "partition", "a"), lasting(14, "fill disk", "a"),
		}},
		"a server with a stuck FSM is elected, and raft backs off to the start of its log": {voters: 3, hasty: true, compacts: true, writeEvery: 50 * ms, events: []event{
			lasting(0.38, "stick FSM", "b"), during(0.42, 5.31, "partition", "a"), during(1.17, 3.5, "hang disk", "c"), during(2.28, 5.45, "kill", "a"),
			during(14.45, 15.31, "partition", "c"),
		}},
		"an FSM sticks on a server with a slow disk": {voters: 5, writeEvery: 50 * ms, events: []event{
			lasting(1.12, "slow link", "c").by(300 * ms), during(1.72, 7.53, "hang disk", "e"), during(2.85, 3.78, "kill", "a"),
			lasting(14.35, "slow disk", "d").by(300 * ms), lasting(14.67, "stick FSM", "d"),
		}},
		"the FSM sticks on a leader with a slow disk": {voters: 5, standbys: 1, events: []event{
			lasting(0.26, "slow disk", "a").by(700 * ms), lasting(2.26, "stick FSM", "a"),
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
	_, excused := tell(t, schedule{family: displacements, voters: 3, standbys: 1, events: []event{
		lasting(1, "kill", "c"), lasting(1, "drain", "b"), lasting(4.1, "reuse", "a"),
	}})
	assert.Contains(t, excused, loss{lostForGood, displacedVoter})
}
