package main

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// allocated returns all that f allocates, which is more than it holds at any time.
func allocated(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

// requireInLine fails if f allocates out of proportion to a file.
func requireInLine(t *testing.T, file string, f func()) {
	t.Helper()
	require.Less(t, allocated(f), uint64(16<<20+2000*len(file)))
}

func numbered(format string, n int) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, format, i)
	}
	return b.String()
}

func TestHostileFilesGetShortRefusals(t *testing.T) {
	const head = "leader: a\nservers:\n- id: a\n"
	repeat := strings.Repeat
	for want, file := range map[string]string{
		`mapping key "a" already defined`:  "config: {<<: {" + repeat("a,", 8000) + "}}",
		"more than 1000 keys":              "config: {<<: {" + numbered("a%d,", 8000) + "}}",
		"aliases stand for more":           "config: {drained: [&a " + repeat("x", 200_000) + repeat(", *a", 5000) + "]}",
		"more than a million values":       "m0: &m {" + numbered("k%d,", 900) + "}\nconfig: {<<: [" + repeat("*m,", 2000) + "]}",
		"%TAG is not supported":            "%TAG !a! " + repeat("x", 200_000) + "\n---\n[" + repeat("!a!b c,", 5000) + "]",
		"servers: more than 10000 items":   `{"leader": "a", "servers": [` + repeat("0,", 4<<20) + "0]}",
		"up to 500000 keys and values":     "servers: [" + repeat("a,", 1<<20) + "]",
		"YAML may have up to 16 MiB":       repeat("x", 17<<20),
		"id: it is longer than 4 KiB":      head + "- id: " + repeat("x", 500_000),
		"address: it is longer than 4 KiB": `{"leader": "a", "servers": [{"id": "a", "address": "` + repeat(`\n`, 500_000) + `"}]}`,
		"it is longer than 64 KiB":         head + "  tags: {t: " + repeat("x", 500_000) + "}",
		"a key is longer than 4 KiB":       `{"` + repeat("x", 500_000) + `": 1}`,
		"a key must be a single value":     "{[a]: b}",
		"unknown key":                      `{"` + repeat(`\u0000`, 4000) + `": 1}`,
		"exceeded max depth":               repeat("[", 100_000),
		"unknown anchor":                   "*" + repeat("x", 100_000),
	} {
		var r result
		assert.Less(t, allocated(func() { r = invoke(file, "plan", "-") }), uint64(128<<20), want)
		require.Less(t, len(r.stderr), 1000, want)
		assert.Contains(t, r.stderr, want)
		assert.Equal(t, 1, r.status)
	}
}

func TestASmallPlacementFileCannotAskForMuch(t *testing.T) {
	hosts := "hosts:\n- {id: special, tags: {edge: 1}}\n" + numbered("- id: h%d\n", 2500) + "shards:\n"
	for shards, want := range map[string]string{
		numbered("- {id: s%d, tags: {placement:member: 1, placement:cover: ''}}\n", 1000):   "more than 2000000 replicas",
		numbered("- {id: s%d, tags: {placement:member: 1000}}\n", 2001):                     "more than 2000000 replicas",
		"- {id: s, tags: {placement:vary: '" + numbered("k%d;", 9000) + "'}}":               "different filters and vary keys",
		numbered("- {id: s%d, tags: {placement:member: 1, placement:cover: edge}}\n", 1000): "^$",
	} {
		assert.Regexp(t, want, invoke(hosts+shards, "place", "-").stderr)
	}
}

func TestALongIDPadsNoOtherRow(t *testing.T) {
	file := "leader: a\nservers:\n- id: a\n- {id: " + strings.Repeat("x", 4096) + ", lag: 999}\n" + numbered("- {id: s%d, lag: 999, suffrage: non-voter}\n", 500)
	r := invoke(file, "plan", "-")
	require.Zero(t, r.status, r.stderr)
	assert.Less(t, len(r.stdout), 10*len(file))
}

func TestAFileAtTheLimitsOpens(t *testing.T) {
	file := `{"leader": "a", "servers": [` + numbered(`{"id": "s%d", "read_replica": true, "suffrage": "non-voter"},`, 9999) +
		`{"id": "a", "address": "` + strings.Repeat("x", 4096) + `", "tags": {` + numbered(`"k%d": "",`, 999) + `"t": "` + strings.Repeat(`\u00e9`, 32<<10) + `"}}]}`
	requireInLine(t, file, func() { assert.Contains(t, invoke(file, "plan", "-").stdout, "Nothing will change") })
}
