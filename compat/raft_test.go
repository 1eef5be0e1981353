package autopilot_test

import (
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	autopilot "github.com/autopilot/autopilot/compat"
)

func TestStartedEverywhereItFollowsLeadership(t *testing.T) {
	for name, wrap := range map[string]func(*raft.Raft) autopilot.Raft{
		"whole raft":         func(r *raft.Raft) autopilot.Raft { return r },
		"only the interface": func(r *raft.Raft) autopilot.Raft { return struct{ autopilot.Raft }{r} },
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
