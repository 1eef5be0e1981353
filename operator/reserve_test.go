package operator_test

import (
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestReservationsChangeOnlyByTheirOwnRoutes(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a", "b", "c")...)
	client, base, ctx := l.client("b"), l.Of("b").URL, t.Context()
	var r autopilot.Reservation
	eventually(t, func() (granted bool) {
		var err error
		r, err = client.Reserve(ctx, "c", time.Hour, "<script>")
		return err == nil
	})
	assert.WithinDuration(t, time.Now().Add(time.Hour), r.Until, time.Minute)
	assert.Regexp(t, `^409 .*"rule":"live-quorum"`, ask(t, base, "POST /v1/autopilot/reserve?id=b", ""))
	assert.Regexp(t, "^400 .*positive duration", ask(t, base, "POST /v1/autopilot/reserve?id=b&for=", ""))
	assert.Regexp(t, "^404 ", ask(t, base, "POST /v1/autopilot/release?id=x", ""))
	for _, body := range []string{`{"reserved": []}`, `{"reserved": [{"id": "b", "until": "2999-01-01T00:00:00Z"}]}`} {
		assert.Regexp(t, "^400 .*reserved is no setting", ask(t, base, "PATCH /v1/autopilot/config", body))
	}

	stored, err := client.Config(ctx)
	require.NoError(t, err)
	stored.Config.Reserved, stored.Config.StaleGrace = nil, time.Hour
	outlook, err := client.Forecast(ctx, autopilot.WhatIf{Config: &stored.Config})
	require.NoError(t, err)
	assert.Equal(t, []autopilot.Reservation{r}, outlook.End.Config.Reserved)
	require.NoError(t, client.SetConfig(ctx, stored))
	assert.Equal(t, "200 true", ask(t, base, "PUT /v1/operator/autopilot/configuration", `{"LastContactThreshold": "2s", "ServerStabilizationTime": "0s"}`))
	stored, err = client.Config(ctx)
	require.NoError(t, err)
	assert.Equal(t, []autopilot.Reservation{r}, stored.Config.Reserved)
}

func TestEndedReservationsLeaveTheConfig(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a", "b", "c", "d", "e")...)
	client, ctx := l.client("a"), t.Context()
	for id, d := range map[raft.ServerID]time.Duration{"d": 300 * time.Millisecond, "e": time.Hour} {
		eventually(t, func() bool { _, err := client.Reserve(ctx, id, d, "test"); return err == nil })
	}
	require.NoError(t, client.Retire(ctx, "e"))
	eventually(t, func() bool { c, err := l.List.Config(ctx); return err == nil && len(c.Reserved) == 0 })

	require.NoError(t, client.Unretire(ctx, "e"))
	l.WaitForVoters(time.Minute, "a", "b", "c", "d", "e")
}
