package main

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/served"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

// serveFive starts a cluster that a leads, and that needs no token.
func serveFive(t *testing.T) live {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a", "b", "c", "d", "e"), Config: func(c *autopilot.Config) {
		c.ServerStabilizationTime, c.LastContactThreshold = 0, time.Second
	}})
	healthy := func(s autopilot.State) bool { return s.Healthy }
	c.Wait(time.Minute, healthy)
	require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "a"))
	c.Wait(time.Minute, healthy)
	return live{c, served.Serve(t, c, operator.Options{Authorize: func(*http.Request, string, bool) bool { return true }})}
}

func (l live) addr(ids ...raft.ServerID) string {
	var urls []string
	for _, id := range ids {
		urls = append(urls, l.nodes.Of(id).URL)
	}
	return strings.Join(urls, ",")
}

func TestCommandsPassOverServersThatCannotServe(t *testing.T) {
	l := serveFive(t)
	l.nodes.Stop("b")
	l.nodes.Hang("c")
	l.cluster.Partition("d")
	require.Eventually(t, func() bool { return l.cluster.Node("d").Autopilot.Standing().Reason != "" }, time.Minute, 10*time.Millisecond)

	assert.Zero(t, invoke("", "pause", "--addr", l.addr("c", "b", "d", "e")).status)
	assert.True(t, l.cluster.State().Config.Paused)
	assert.Contains(t, invoke("", "config", "get", "--addr", " "+l.addr("d")+", "+l.addr("b", "e")+",").stdout, "min_quorum")
	assert.NotContains(t, invoke("", "status", "--addr", l.addr("d", "e")).stdout, "No current state")
	assert.Contains(t, invoke("", "status", "--addr", l.addr("b", "d")).stdout, "d:8300  voter, this server", "what is left is shown")

	l.nodes.Stop("d")
	r := invoke("", "status", "--addr", l.addr("b", "d"))
	assert.Equal(t, 1, r.status)
	assert.Equal(t, 2, strings.Count(r.stderr, "connection refused"), r.stderr)
}

func TestWatchOutlivesAServerThatHangs(t *testing.T) {
	l := serveFive(t)
	client, err := (&remote{Addr: l.addr("b", "c")}).source()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second) // less than a request's own timeout
	defer cancel()
	out, in := io.Pipe()
	defer out.Close()
	context.AfterFunc(ctx, func() { in.Close() })
	go func() { _ = statusCommand{Watch: true}.Run(&env{ctx: ctx, out: in}, client) }()
	lines := bufio.NewScanner(out)
	await := func(text string) {
		for !strings.Contains(lines.Text(), text) {
			require.True(t, lines.Scan(), "the watch never showed %q", text)
			require.NotContains(t, lines.Text(), "No current state")
		}
	}
	await("Servers")
	l.nodes.Hang("b")
	for _, version := range []string{"1.1.1", "2.2.2", "3.3.3"} { // a poll that was open may bring the first
		l.cluster.List.Edit("e", func(s *autopilot.Server) { s.Version = version })
		await(version)
	}
}

func TestChangeIsSentOnce(t *testing.T) {
	l := serveFive(t)
	var changes atomic.Int32
	losing := func(id raft.ServerID) string { // the answer to a change
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method != http.MethodGet {
				changes.Add(1)
				defer panic(http.ErrAbortHandler)
				w = httptest.NewRecorder()
			}
			l.nodes.Of(id).Config.Handler.ServeHTTP(w, r)
		}))
		t.Cleanup(server.Close)
		return server.URL
	}
	r := invoke("", "pause", "--addr", losing("b")+","+losing("c"))
	assert.Equal(t, 1, r.status)
	assert.Contains(t, r.stderr, "the change may have been made")
	assert.EqualValues(t, 1, changes.Load())
	assert.True(t, l.cluster.State().Config.Paused)
}

func TestSlowAnswerIsNotAskedForAgain(t *testing.T) {
	t.Parallel()
	var asked atomic.Int32
	slow := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "forecast") {
			asked.Add(1)
			time.Sleep(1500 * time.Millisecond) // past the first probe
		}
		_, _ = io.WriteString(w, "{}")
	})
	a, b := httptest.NewServer(slow), httptest.NewServer(slow)
	defer a.Close()
	defer b.Close()
	client, err := (&remote{Addr: a.URL + "," + b.URL}).client()
	require.NoError(t, err)
	_, err = client.Forecast(t.Context(), autopilot.WhatIf{})
	require.NoError(t, err)
	assert.EqualValues(t, 1, asked.Load())
}

func TestBadAddressesAreRefusedAtOnce(t *testing.T) {
	for addr, want := range map[string]string{
		",":                           "names no server",
		"127.0.0.1:1,127.0.0.1:x":     "invalid port",
		"127.0.0.1:1,ftp://127.0.0.1": `"ftp://127.0.0.1" is neither`,
	} {
		assert.Contains(t, invoke("", "status", "--addr", addr).stderr, want)
	}
}
