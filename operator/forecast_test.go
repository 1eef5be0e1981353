package operator_test

import (
	"net/url"
	"strings"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestForecastTakesAllThatCanBeSupposed(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a", "b", "c")...)
	client := l.client("b")
	replica := autopilot.Server{ID: "r &=", Address: "r:1", Version: "2", Tags: map[string]string{"zone": "x"}, ReadReplica: true, LeaderPriority: 1}
	w := autopilot.WhatIf{Stop: []raft.ServerID{"a"}, Add: []autopilot.Server{{ID: "d"}, replica}}
	outlook, err := client.Forecast(t.Context(), w)
	require.NoError(t, err)
	require.NotNil(t, outlook.Election)
	assert.Equal(t, []raft.ServerID{"b", "c"}, outlook.Election.Candidates)
	assert.EqualValues(t, "c", outlook.Election.Otherwise["c"].End.Leader)
	assert.Equal(t, []raft.ServerID{"b", "c", "d"}, outlook.End.With(autopilot.Voter))
	assert.Equal(t, []raft.ServerID{replica.ID}, outlook.End.With(autopilot.NonVoter))
	got, _ := outlook.End.Server(replica.ID)
	assert.Equal(t, replica, got.Server)

	w.StayListed = true
	outlook, err = client.Forecast(t.Context(), w)
	require.NoError(t, err)
	assert.Contains(t, outlook.End.With(autopilot.NonVoter), raft.ServerID("a"))

	_, err = client.Forecast(t.Context(), autopilot.WhatIf{Add: cluster.Servers("c")})
	require.ErrorIs(t, err, autopilot.ErrCannotAdd)
	add := func(record string) string { return "add=" + url.QueryEscape(record) + "&" }
	for query, want := range map[string]string{
		add("d"):                               "in JSON",
		add(`{"id":"d","zone":"x"}`):           "unknown field",
		add(`{"id":"d"}{"id":"e"}`):            "something follows it",
		add(`{}`):                              "it has no ID",
		strings.Repeat(add(`{"id":"d"}`), 2):   "there already is",
		strings.Repeat(add(`{"id":"d"}`), 101): "the limit is 100",
		"stay_listed=perhaps":                  "true or false",
	} {
		assert.Regexp(t, "^400 .*"+want, ask(t, l.Of("a").URL, "GET /v1/autopilot/forecast?"+query, ""))
	}
}
