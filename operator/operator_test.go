package operator_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestClientSteersThroughAFollower(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a", "b", "c", "d/?&e")...)
	c, ctx := l.client("b"), t.Context()
	const odd = "d/?&e"

	before, err := c.Status(ctx)
	require.NoError(t, err)
	assert.EqualValues(t, "a", before.State.Leader)
	same, err := c.NextStatus(ctx, before, 50*time.Millisecond)
	require.NoError(t, err)
	assert.Equal(t, before.Cursor, same.Cursor)
	changed := make(chan operator.Status)
	go func() { next, _ := c.NextStatus(ctx, before, 30*time.Second); changed <- next }()
	require.NoError(t, c.Pause(ctx))
	assert.True(t, (<-changed).State.Config.Paused)

	require.NoError(t, c.Drain(ctx, odd))
	require.ErrorIs(t, c.Drain(ctx, "x"), autopilot.ErrUnknownServer)
	outlook, err := c.Forecast(ctx, autopilot.WhatIf{})
	require.NoError(t, err)
	require.Len(t, outlook.Steps, 1)
	assert.Equal(t, autopilot.ActionDemote, outlook.Steps[0].Action)

	stored, err := c.Config(ctx)
	require.NoError(t, err)
	stored.Config.Drained = nil
	outlook, err = c.Forecast(ctx, autopilot.WhatIf{Config: &stored.Config})
	require.NoError(t, err)
	assert.Empty(t, outlook.Steps)
	for stop, lost := range map[string]bool{"a": false, "b,c": true, "a,b,c," + odd: true} {
		var ids []raft.ServerID
		for id := range strings.SplitSeq(stop, ",") {
			ids = append(ids, raft.ServerID(id))
		}
		outlook, err = c.Forecast(ctx, autopilot.WhatIf{Stop: ids})
		require.NoError(t, err)
		verdict, err := c.SafeToStop(ctx, ids...)
		require.NoError(t, err)
		assert.Equal(t, []bool{lost, !lost}, []bool{outlook.NoQuorum, verdict.Safe}, stop)
	}
	require.NoError(t, c.SetConfig(ctx, stored))
	require.ErrorIs(t, c.SetConfig(ctx, stored), operator.ErrConfigChanged)
	assert.Empty(t, l.State().Config.Drained)
	require.NoError(t, c.Resume(ctx))

	require.NoError(t, c.Remove(ctx, odd))
	var hold autopilot.Hold
	require.ErrorAs(t, c.Remove(ctx, "c"), &hold)
	assert.Equal(t, autopilot.RuleMinQuorum, hold.Rule)
	require.NoError(t, c.Transfer(ctx, "c"))
	assert.EqualValues(t, "c", l.Leader().ID)
}

func TestDrainsAtOnceAreAllKept(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a", "b", "c", "d", "e")...)
	require.NoError(t, l.client("a").Pause(t.Context()))
	var operators sync.WaitGroup
	for _, n := range l.Nodes() {
		operators.Go(func() { assert.NoError(t, l.client(n.ID).Drain(t.Context(), n.ID)) })
	}
	operators.Wait()
	require.NoError(t, l.client("b").Undrain(t.Context(), "c"))
	assert.Equal(t, []raft.ServerID{"a", "b", "d", "e"}, l.State().Config.Drained)
}

func TestFollowerShowsWhatItKnowsWithoutALeader(t *testing.T) {
	l := start(t, guarded)
	mirrored := func() (s operator.Status) {
		require.NoError(t, json.Unmarshal([]byte(ask(t, l.Of("b").URL, "GET /v1/autopilot/state?local", "")[4:]), &s))
		return s
	}
	eventually(t, func() bool { return mirrored().Notice == "" })
	first := mirrored().State.Time
	eventually(t, func() bool { s := mirrored(); return s.Notice == "" && s.State.Time.Sub(first) > 1500*time.Millisecond })

	l.Kill("a", "c")
	l.Stop("a")
	var status operator.Status
	eventually(t, func() bool {
		status, _ = l.client("b").Status(t.Context())
		return strings.Contains(status.Notice, "there is no leader")
	})
	assert.EqualValues(t, "a", status.State.Leader)
	assert.Positive(t, status.Age)
	assert.Len(t, status.Members, 3)
	for request, want := range map[string]string{
		"POST /v1/autopilot/pause":                        `^503 .*no leader is known`,
		"GET /v1/operator/autopilot/health":               `^503 not the leader`,
		"GET /v1/operator/autopilot/configuration?stale=": `^200 .*"MinQuorum":3`,
		"GET /v1/operator/raft/configuration?stale":       `^200 .*"ID":"c"`,
	} {
		assert.Regexp(t, want, ask(t, l.Of("b").URL, request, ""))
	}
}

func TestBadRequestsChangeNothing(t *testing.T) {
	l := start(t, guarded)
	before, index, _ := l.List.Load(t.Context())
	const own, consul, vault = "PATCH /v1/autopilot/config", "PUT /v1/operator/autopilot/configuration", "POST /v1/sys/storage/raft/autopilot/configuration"
	for _, bad := range [][]string{ // the answer, the request, its body, and headers
		{`^400 .*min_quorum: MinQuorum must be`, own, `{"paused": true, "min_quorum": 0}`},
		{`^400 .*stale_grace.*no unit`, own, `{"stale_grace": 30}`},
		{`^400 .*unknown key \\"pasued`, own, `{"pasued": true}`},
		{`^400 .*cas must be`, own + "?cas=x", `{}`},
		{`^409 .*has changed`, own + "?cas=99", `{"paused": true}`},
		{`^413 `, own, strings.Repeat(" ", 1<<20) + "{}"},
		{`^400 MaxTrailingLogs: -1 is not valid`, consul, `{"MaxTrailingLogs": -1}`},
		{`^400 LastContactThreshold must be positive`, consul, `{"LastContactThreshold": "0s"}`},
		{`^400 the body must be a JSON object`, consul, `null`},
		{`^200 false`, consul + "?cas=99", `{}`},
		{`^400 {"errors":\["last_contact_threshold must be`, vault, `{"last_contact_threshold": "-1s"}`},
		{`^400 .*server_stabilization_time: \\"soon`, vault, `{"server_stabilization_time": "soon"}`},
		{`^400 .*max_trailing_logs: \\"null\\" is not valid: it must be a whole number`, vault, `{"max_trailing_logs": "null"}`},
		{`^400 .*the body is empty`, own, " "},
		{`^400 .*unknown field`, vault, `{"quorum": 3}`},
		{`^400 give either`, "DELETE /v1/operator/raft/peer", ""},
		{`^400 give either`, "DELETE /v1/operator/raft/peer?id=b&address=b:8300", ""},
		{`^404 `, "DELETE /v1/operator/raft/peer?address=x:1", ""},
		{`^400 .*id must`, "POST /v1/autopilot/remove", ""},
		{`^400 .*the query`, "POST /v1/autopilot/transfer?id=%zz", ""},
		{`^400 .*wait must`, "GET /v1/autopilot/state?wait=1h", ""},
		{`^404 `, "GET /v1/autopilot/check?stop=x", ""},
		{`^400 .*unknown parameter \\"stops\\"; this route takes stop`, "GET /v1/autopilot/check?stops=a&stops=b", ""},
		{`^400 .*unknown parameter \\"id\\"; this route takes none`, "POST /v1/autopilot/pause?id=b", ""},
		{`^400 .*takes no body`, "POST /v1/autopilot/transfer", `{"id": "c"}`},
		{`^400 .*id must`, "POST /v1/autopilot/transfer?id=", ""},
		{`^400 .*id is given twice`, "POST /v1/autopilot/transfer?id=b&id=c", ""},
		{`^400 .*id must`, "POST /v1/operator/raft/transfer-leader?id=", ""},
		{`^400 unknown parameter "ID"`, "POST /v1/operator/raft/transfer-leader?ID=c", ""},
		{`^400 this route takes no body`, "POST /v1/operator/raft/transfer-leader", `{"id": "c"}`},
		{`^400 unknown parameter "CAS"`, consul + "?CAS=99", `{}`},
		{`^400 LastContactThreshold is 200ns`, consul, `{"LastContactThreshold": 200}`},
		{`^400 the field "minquorum" is given twice`, consul, `{"MinQuorum": 3, "minquorum": 5}`},
		{`^400 .*given twice`, vault, `{"min_quorum": 5, "min_quorum": 3}`},
		{`^400 .*local takes no value`, "GET /v1/autopilot/state?local=false", ""},
		{`^404 .*"code":"unknown-server"`, "POST /v1/autopilot/drain?id=x", "{ }"},
		{`^405 `, "GET /v1/autopilot/pause", ""},
		{`^409 .*"rule":"min-quorum","reason":"2 voters`, "POST /v1/autopilot/remove?id=c", ""},
		{`^409 .*min-quorum: 2 voters`, "DELETE /v1/operator/raft/peer?id=c", ""},
		{`^403 .*permission denied`, "POST /v1/autopilot/pause", "", "X-Vault-Token: wrong"},
		{`^403 .*cross-origin`, "POST /v1/autopilot/pause", "", "Sec-Fetch-Site: cross-site"},
		{`^403 .*cross-origin`, "POST /v1/autopilot/pause", "", "Origin: https://elsewhere.example"},
	} {
		assert.Regexp(t, bad[0], ask(t, l.Of("b").URL, bad[1], bad[2], bad[3:]...), bad[1])
	}
	after, afterIndex, _ := l.List.Load(t.Context())
	assert.Equal(t, before, after)
	assert.Equal(t, index, afterIndex)
	assert.LessOrEqual(t, len(l.Changes()), 1, "but for the first transfer")
}

func TestVendorsNumbersAndOmissions(t *testing.T) {
	l := start(t, guarded)
	assert.Equal(t, "204 ", ask(t, l.Of("b").URL, "PUT /v1/sys/storage/raft/autopilot/configuration",
		"\ufeff"+`{"dead_server_last_contact_threshold": 90, "server_stabilization_time": "2", "max_trailing_logs": "7", "min_quorum": 3.0}`))
	want := autopilot.DefaultConfig()
	want.DeadServerThreshold, want.ServerStabilizationTime, want.MaxTrailingLogs = 90*time.Second, 2*time.Second, 7
	assert.Equal(t, want, l.State().Config)

	assert.Equal(t, "200 true", ask(t, l.Of("b").URL, "PUT /v1/operator/autopilot/configuration", `{"lastContactThreshold": 7e8}`))
	want = autopilot.DefaultConfig()
	want.DeadServerThreshold, want.LastContactThreshold = 90*time.Second, 700*time.Millisecond
	assert.Equal(t, want, l.State().Config)
}

func TestStallThresholdIsKeptUntilItIsReset(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a")...)
	url, client := l.Of("a").URL, l.client("a")
	require.Equal(t, "204 ", ask(t, url, "PATCH /v1/autopilot/config", `{"stall_threshold": "9s"}`))
	require.Equal(t, "204 ", ask(t, url, "POST /v1/sys/storage/raft/autopilot/configuration", `{"min_quorum": 4}`))
	require.Equal(t, "200 true", ask(t, url, "PUT /v1/operator/autopilot/configuration", `{}`))
	stored, err := client.Config(t.Context())
	require.NoError(t, err)
	require.Equal(t, 9*time.Second, stored.Config.StallThreshold)

	stored.Config.StallThreshold = 0
	outlook, err := client.Forecast(t.Context(), autopilot.WhatIf{Config: &stored.Config})
	require.NoError(t, err)
	assert.Zero(t, outlook.End.Config.StallThreshold)
	require.NoError(t, client.SetConfig(t.Context(), stored))
	assert.Contains(t, ask(t, url, "GET /v1/autopilot/config", ""), `"stall_threshold":"0s"`)
}

func TestWithoutAnAuthorizerEveryChangeIsRefused(t *testing.T) {
	l := start(t, operator.Options{})
	for _, request := range []string{
		"PATCH /v1/autopilot/config", "POST /v1/autopilot/drain", "POST /v1/autopilot/undrain", "POST /v1/autopilot/pause",
		"POST /v1/autopilot/resume", "POST /v1/autopilot/remove", "POST /v1/autopilot/transfer",
		"PUT /v1/operator/autopilot/configuration", "DELETE /v1/operator/raft/peer", "POST /v1/operator/raft/transfer-leader",
		"POST /v1/sys/storage/raft/autopilot/configuration", "PUT /v1/sys/storage/raft/autopilot/configuration",
	} {
		assert.Regexp(t, "^403 ", ask(t, l.Of("a").URL, request+"?id=b", "{}", "X-Vault-Token: "), request)
	}
	assert.Regexp(t, "^200 ", ask(t, l.Of("a").URL, "GET /v1/autopilot/state", ""))
}

func TestAuthorizerSeesReadsAndTheMirror(t *testing.T) {
	l := start(t, operator.Options{Token: token, Authorize: func(_ *http.Request, given string, _ bool) bool { return given == token }})
	for _, path := range []string{"/v1/autopilot/state", "/v1/operator/autopilot/health"} {
		assert.Regexp(t, "^403 ", ask(t, l.Of("b").URL, "GET "+path, "", "X-Consul-Token: wrong"))
		assert.Regexp(t, "^200 ", ask(t, l.Of("b").URL, "GET "+path, ""))
	}
	eventually(t, func() bool {
		return !strings.Contains(ask(t, l.Of("b").URL, "GET /v1/autopilot/state?local", ""), "notice")
	})
}

func TestForwardingCannotLoopOrBeRedirected(t *testing.T) {
	l := start(t, guarded)
	var (
		mux      http.ServeMux
		requests atomic.Int32
		base     atomic.Pointer[string]
	)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { requests.Add(1); mux.ServeHTTP(w, r) }))
	defer server.Close()
	h, err := operator.NewHandler(l.Node("b").Autopilot, operator.Options{
		Store: l.List, Transport: server.Client().Transport, URL: func(raft.ServerID) (string, error) { return *base.Load(), nil },
	})
	require.NoError(t, err)
	mux.Handle("/admin/", http.StripPrefix("/admin", h))
	mux.Handle("/moved/", http.RedirectHandler(server.URL+"/elsewhere", http.StatusTemporaryRedirect))

	for leaderURL, want := range map[string]string{"/admin": `^503 .*the leader is \\"a`, "/moved": "^307 "} {
		requests.Store(0)
		address := server.URL + leaderURL
		base.Store(&address)
		assert.Regexp(t, want, ask(t, server.URL, "GET /admin/v1/autopilot/config", ""))
		assert.EqualValues(t, 2, requests.Load())
	}
	assert.Contains(t, ask(t, server.URL, "GET /admin/ui/", ""), "<title>")
}

func TestAnEditThatTheDelegateDoesNotShowIsAnError(t *testing.T) {
	l := start(t, guarded)
	h, err := operator.NewHandler(l.Node("a").Autopilot, operator.Options{Store: autopilot.MemoryStore(l.State().Config), Authorize: guarded.Authorize})
	require.NoError(t, err)
	miswired := httptest.NewServer(h)
	defer miswired.Close()
	err = operator.Client{URL: miswired.URL, Token: token}.Pause(t.Context())
	require.ErrorContains(t, err, "the Config is stored but not in effect")
}

func TestChangesForAnotherDatacenterOrAnUnreadableHolderAreRefused(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a", "b", "c", "d")...)
	for request, want := range map[string]string{
		"DELETE /v1/operator/raft/peer?id=d&dc=west":      `^400 .*meant for "west"`,
		"DELETE /v1/operator/raft/peer?id=d&DC=west":      `^400 unknown parameter "DC"`,
		"POST /v1/operator/raft/transfer-leader?dc=west":  "^400",
		"PUT /v1/operator/autopilot/configuration?dc=two": "^400 .*no datacenters",
		"GET /v1/operator/raft/configuration?dc=west":     "^200",
		"POST /v1/autopilot/reserve?id=d&holder=%ff":      "^400 .*holder must be UTF-8",
	} {
		assert.Regexp(t, want, ask(t, l.Of("b").URL, request, ""))
	}
	assert.Empty(t, l.State().Config.Reserved)
	assert.Len(t, l.State().Servers, 4)
}
