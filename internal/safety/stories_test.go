package safety_test

import (
	"cmp"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
)

// during returns an event between two times in seconds. One that ends at 55 lasts.
func during(from, to float64, kind string, id raft.ServerID) event {
	seconds := func(n float64) time.Duration { return time.Duration(n * float64(time.Second)) }
	return event{kind: kind, id: id, other: id, at: seconds(from), lasts: seconds(to) - seconds(from)}
}

func lasting(from float64, kind string, id raft.ServerID) event {
	return during(from, (storm + lull).Seconds(), kind, id)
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

// The quorum is gone for the while when a is destroyed, and only later is it seen to be gone for good: c
// never heard that d has b's vote.
func TestSimulationExplainsALossForGood(t *testing.T) {
	_, excused := tell(t, schedule{family: displacements, voters: 3, standbys: 1, events: []event{
		lasting(1, "kill", "c"), lasting(1, "drain", "b"), lasting(4.1, "reuse", "a"),
	}})
	assert.Contains(t, excused, loss{lostForGood, displacedVoter})
}
