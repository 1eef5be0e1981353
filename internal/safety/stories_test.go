package safety_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
)

func lasting(kind string, id raft.ServerID, at time.Duration) event {
	return event{kind: kind, aim: id, at: at, lasts: storm + lull - at}
}

// tell runs a schedule that was written by hand.
func tell(t *testing.T, plan schedule) (o outage, counts map[string]int) {
	plan.writeEvery, counts = 250*time.Millisecond, map[string]int{}
	synctest.Test(t, func(t *testing.T) { simulate(t, plan, false, &report{counts: counts}, &o) })
	return o, counts
}

// TestSimulationStories has a schedule for each rule that few random ones call for, under the same judge.
func TestSimulationStories(t *testing.T) {
	for name, plan := range map[string]schedule{
		"the leader's disk hangs":   {voters: 3, events: []event{lasting("hang disk", "a", time.Second)}},
		"the leader's FSM is stuck": {voters: 3, events: []event{lasting("stick FSM", "a", time.Second)}},
		"a follower's disk hangs":   {voters: 3, standbys: 1, events: []event{lasting("hang disk", "b", time.Second)}},
		"a stuck FSM is preferred":  {voters: 3, events: []event{lasting("stick FSM", "b", time.Second), lasting("prefer", "b", 5*time.Second)}},
		"two disks of an idle cluster hang, and a third voter is drained": {voters: 5, idle: storm, events: []event{
			lasting("hang disk", "b", time.Second), lasting("hang disk", "c", time.Second), lasting("drain", "d", 3*time.Second),
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o, _ := tell(t, plan)
			assert.LessOrEqual(t, o.seconds, 15, "seconds without writes")
		})
	}
}

// The quorum is gone for the while when a is destroyed, and only later is it seen to be gone for good: c
// never heard that d has b's vote.
func TestSimulationExplainsALossForGood(t *testing.T) {
	_, counts := tell(t, schedule{voters: 3, standbys: 1, events: []event{
		lasting("kill", "c", time.Second), lasting("drain", "b", time.Second), lasting("reuse", "a", 4100*time.Millisecond),
	}})
	assert.Equal(t, 1, counts["quorum lost for good: a voter was destroyed or moved"])
}
