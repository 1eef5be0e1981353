package main

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/operator"
)

var cet = time.FixedZone("CET", 3600)

func TestSinceTakesDurationsAndTimes(t *testing.T) {
	now := time.Date(2026, 2, 1, 8, 30, 0, 0, cet)
	for text, want := range map[string]string{
		"12h": "2026-01-31 20:30:00", " 2d ": "2026-01-30 08:30:00", "22:00": "2026-01-31 22:00:00", "7:15:30": "2026-02-01 07:15:30",
		"2026-01-05": "2026-01-05 00:00:00", "2026-01-05 22:10": "2026-01-05 22:10:00", "2026-01-05 22:10:09": "2026-01-05 22:10:09",
		"2026-01-05T22:10:09Z": "2026-01-05 23:10:09",
	} {
		got, err := parseSince(text, now)
		require.NoError(t, err, text)
		assert.Equal(t, want, got.In(cet).Format(time.DateTime), text)
	}
	for _, text := range []string{"", "12", "-1h", "yesterday", "25:00", "01/02/2026"} {
		_, err := parseSince(text, now)
		assert.ErrorContains(t, err, "--since takes", text)
	}
}

func TestHistoryIsPrintedByDayAndAsText(t *testing.T) {
	night := time.Date(2026, 1, 31, 22, 59, 59, 0, time.UTC)
	var w bytes.Buffer
	writeHistory(&w, operator.History{Notices: []string{"a\x1b[2J"}, Events: []operator.Event{
		{Time: night, Summary: "n1 is healthy"},
		{Time: night.Add(time.Second), Summary: "n2\nleads", Reason: "asked by \x1b[31m"},
		{Time: night.Add(time.Minute), Summary: "min_quorum: 3 → 5; paused: false → true; target_voters: 0 → 5", Reason: "asked"},
	}}, cet, false)
	assert.Equal(t, `Saturday 2026-01-31, CET
  23:59:59  n1 is healthy

Sunday 2026-02-01, CET
  00:00:00  n2\nleads  asked by \x1b[31m
  00:00:59  min_quorum: 3 → 5; paused: false → true; target_voters: 0 → 5  asked

Note: a\x1b[2J.
`, w.String())
}

func TestHistoryNamesWhoKeepsNone(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	assert.Contains(t, invoke("", "history", "--addr", server.URL).stderr, "is an autopilot mounted there? (Consul and Vault keep no history)")
}
