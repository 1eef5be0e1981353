package scenario_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
)

func parse(t *testing.T, text string) clusterfile.Cluster {
	t.Helper()
	c, err := clusterfile.Read(strings.NewReader(text))
	require.NoError(t, err)
	return c
}

func names(o autopilot.Outlook) (steps, holds []string) {
	for _, s := range o.Steps {
		steps = append(steps, fmt.Sprintf("%s %s", s.Action, s.ID))
	}
	for _, h := range o.End.Holds {
		holds = append(holds, fmt.Sprintf("%s %s: %s", h.Action, h.ID, h.Rule))
	}
	return steps, holds
}

func wanting(leader raft.ServerID, voters ...raft.ServerID) autopilot.Promoter {
	return proposing{propose: func(autopilot.State) autopilot.Proposal { return autopilot.Proposal{Voters: voters, Leader: leader} }}
}

func TestNoProposalGetsPastTheGuard(t *testing.T) {
	c := parse(t, `{leader: a, servers: [{id: a}, {id: b}, {id: c}, {id: d}, {id: e},
		{id: x, suffrage: non-voter, answering: false}]}`)
	const deadNonVoter = "promote x: not-stable"
	for name, want := range map[string]struct {
		promoter     autopilot.Promoter
		steps, holds []string
	}{
		"nobody":          {wanting(""), nil, []string{"demote a: bad-proposal"}},
		"only strangers":  {wanting("", "y"), nil, []string{"demote a: bad-proposal", "promote y: bad-proposal"}},
		"only the dead":   {wanting("", "x", "x"), nil, []string{"demote a: bad-proposal", deadNonVoter}},
		"too few":         {wanting("", "a"), []string{"demote b", "demote c"}, []string{"demote d: min-quorum", "demote e: min-quorum"}},
		"not the leader":  {wanting("", "c", "d", "e"), []string{"demote b", "transfer c", "demote a"}, nil},
		"another leader":  {wanting("e", "a", "b", "c", "d", "e"), []string{"transfer e"}, nil},
		"non-voter leads": {wanting("x", "a", "b", "c", "d", "e"), nil, []string{"transfer x: bad-proposal"}},
		"stranger leads":  {wanting("y", "a", "b", "c", "d", "e"), nil, []string{"transfer y: bad-proposal"}},
		"edits its State": {proposing{propose: func(s autopilot.State) autopilot.Proposal {
			slices.Reverse(s.Servers)
			for i := range s.Servers {
				x := &s.Servers[i]
				x.Answering, x.Responsive, x.Healthy, x.Stable = true, true, true, true
			}
			return autopilot.DefaultPromoter{}.Propose(s)
		}}, nil, []string{deadNonVoter}},
	} {
		t.Run(name, func(t *testing.T) {
			outlook, err := c.Forecast(want.promoter)
			require.NoError(t, err)
			steps, holds := names(outlook)
			assert.Equal(t, want.steps, steps)
			assert.Equal(t, want.holds, holds)
		})
	}
}

func TestNoProposalGivesAVoteToAReplicaOrADrainingServer(t *testing.T) {
	outlook, err := parse(t, `{leader: a, servers: [{id: a}, {id: b, drain: true}, {id: c},
		{id: r, suffrage: non-voter, read_replica: true}, {id: x, suffrage: non-voter, drain: true}]}`).
		Forecast(wanting("b", "a", "b", "c", "r", "x"))
	require.NoError(t, err)
	steps, holds := names(outlook)
	assert.Empty(t, steps)
	assert.Equal(t, []string{"transfer b: bad-proposal", "promote r: bad-proposal", "promote x: bad-proposal"}, holds)
}

func TestForecastEndsIfThePromoterNeverSettles(t *testing.T) {
	_, err := parse(t, "{leader: a, servers: [{id: a}, {id: b}]}").Forecast(proposing{propose: func(s autopilot.State) autopilot.Proposal {
		return autopilot.Proposal{Voters: []raft.ServerID{"a", "b"}, Leader: map[raft.ServerID]raft.ServerID{"a": "b", "b": "a"}[s.Leader]}
	}})
	assert.ErrorContains(t, err, "does not settle")
}

func TestForecastLeavesItsInputAloneAndIgnoresItsOrder(t *testing.T) {
	const text = "{leader: a, servers: [{id: a}, {id: b}, {id: c, status: failed}, {id: d, suffrage: none}, {id: e, suffrage: none}]}"
	c := parse(t, text)
	want, err := c.Forecast(nil)
	require.NoError(t, err)
	assert.Equal(t, parse(t, text), c)

	slices.Reverse(c.State.Servers)
	got, err := c.Forecast(nil)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func TestForecastNamesWhatIsWrongWithAState(t *testing.T) {
	for want, spoil := range map[string]func(*clusterfile.Cluster){
		"MinQuorum":                  func(c *clusterfile.Cluster) { c.State.Config.MinQuorum = 0 },
		"no Time":                    func(c *clusterfile.Cluster) { c.State.Time = time.Time{} },
		`"a" appears twice`:          func(c *clusterfile.Cluster) { c.State.Servers[1].ID = "a" },
		`"b" has no Address`:         func(c *clusterfile.Cluster) { c.State.Servers[1].Address = "" },
		`"b": suffrage ""`:           func(c *clusterfile.Cluster) { c.State.Servers[1].Suffrage = "" },
		`the leader "z" is no voter`: func(c *clusterfile.Cluster) { c.State.Leader = "z" },
		`the leader "a" is down`:     func(c *clusterfile.Cluster) { c.Down = []raft.ServerID{"a"} },
		`"z": no such member`:        func(c *clusterfile.Cluster) { c.Down = []raft.ServerID{"z"} },
	} {
		c := parse(t, "{leader: a, servers: [{id: a}, {id: b}]}")
		spoil(&c)
		_, err := c.Forecast(nil)
		assert.ErrorContains(t, err, want)
	}
}

// To a new leader, a stale voter is a zone of its own.
func TestAVoterOfNoKnownZoneDoesNotHaveAnUpgradeGoToAndFro(t *testing.T) {
	outlook, err := parse(t, `{leader: a1, config: {zone_tag: zone, upgrade_migration: true}, servers: [
		{id: a1, version: 1.0.0, tags: {zone: a}}, {id: b1, status: stale, for: 0s}, {id: b2, version: 2.0.0, tags: {zone: b}},
		{id: a2, version: 2.0.0, tags: {zone: a}, suffrage: non-voter}, {id: c2, version: 2.0.0, tags: {zone: c}, suffrage: non-voter}]}`).Forecast(nil)
	require.NoError(t, err)
	assert.Equal(t, []raft.ServerID{"a2", "b2", "c2"}, outlook.End.With(autopilot.Voter))
}
