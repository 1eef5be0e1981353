package fleet_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/placement"
	"github.com/autopilot/autopilot/placement/fleet"
)

// Applications have stored this JSON. Every later version must read it whole, so never edit it.
func TestReadsWhatApplicationsHaveStored(t *testing.T) {
	type stored struct {
		Host  fleet.Host
		Shard fleet.Shard
		Gate  fleet.Gate
	}
	var got stored
	require.NoError(t, json.Unmarshal([]byte(`{
		"Host": {"id": "a1", "tags": {"zone": "a"}, "capacity": 1.5, "down": true, "drain": true, "address": "a1:7000"},
		"Shard": {"id": "s", "tags": {"placement:member": "3"}, "roster": {"revision": 9, "voters": 3, "bootstrapped": true, "replicas": [
			{"id": "a1-r1", "host": "a1", "address": "a1:7000", "group": "member", "phase": "active", "leaving": true, "lost": true},
			{"phase": "queued"}, {"phase": "creating"}, {"phase": "joining"}, {"phase": "removing"}, {"phase": "deleting"}]}},
		"Gate": {"term": 4, "revisions": {"s": 9}}}`), &got))
	assert.Equal(t, stored{
		Host: fleet.Host{Host: placement.Host{ID: "a1", Tags: map[string]string{"zone": "a"}, Capacity: 1.5, Down: true, Drain: true}, Address: "a1:7000"},
		Shard: fleet.Shard{ID: "s", Tags: map[string]string{"placement:member": "3"}, Roster: fleet.Roster{
			Revision: 9, Voters: 3, Bootstrapped: true, Replicas: []fleet.Replica{
				{ID: "a1-r1", Host: "a1", Address: "a1:7000", Group: placement.GroupMember, Phase: fleet.PhaseActive, Leaving: true, Lost: true},
				{Phase: fleet.PhaseQueued}, {Phase: fleet.PhaseCreating}, {Phase: fleet.PhaseJoining}, {Phase: fleet.PhaseRemoving}, {Phase: fleet.PhaseDeleting},
			},
		}},
		Gate: fleet.Gate{Term: 4, Revisions: map[string]uint64{"s": 9}},
	}, got)
}

// An FSM may decode each Roster over the one before, where another replica stood in the same place.
func TestRosterDecodedOverAnotherReplacesIt(t *testing.T) {
	stored := fleet.Roster{Replicas: []fleet.Replica{{ID: "a", Leaving: true, Lost: true}, {ID: "b"}}}
	next := fleet.Roster{Replicas: []fleet.Replica{{ID: "b"}}}
	text, err := json.Marshal(next)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &stored))
	assert.Equal(t, next, stored)
}
