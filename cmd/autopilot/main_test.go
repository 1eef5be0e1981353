package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type result struct {
	status         int
	stdout, stderr string
}

func invoke(stdin string, args ...string) result {
	var stdout, stderr strings.Builder
	status := run(args, strings.NewReader(stdin), &stdout, &stderr)
	return result{status, stdout.String(), stderr.String()}
}

func TestBadFileGetsOneLineAndStatus1(t *testing.T) {
	file := filepath.Join(t.TempDir(), "cluster.yaml")
	require.NoError(t, os.WriteFile(file, []byte("leader: a\nservers:\n  - id: a\n    for: 30\n"), 0o600))
	want := "autopilot: " + file + ": line 4: servers[0].for: the duration 30 has no unit; write 30s for seconds\n"
	assert.Equal(t, result{1, "", want}, invoke("", "plan", file))
}

func TestMisuse(t *testing.T) {
	for want, args := range map[string][]string{
		"no such file":   {"plan", "missing.yaml"},
		"is a directory": {"plan", "testdata"},
		"<file>":         {"plan"},
		"--yaml":         {"plan", "--yaml", "-"},
		"is empty":       {"plan", "-"},
	} {
		r := invoke("", args...)
		assert.Equal(t, 1, r.status, args)
		assert.Contains(t, r.stderr, want)
		assert.Equal(t, 1, strings.Count(r.stderr, "\n"), r.stderr)
	}
}

func TestHelp(t *testing.T) {
	for _, args := range [][]string{nil, {"--help"}, {"plan", "--help"}} {
		r := invoke("", args...)
		assert.Zero(t, r.status)
		assert.Contains(t, r.stdout, "Usage: autopilot")
	}
}

func TestIDsStayText(t *testing.T) {
	r := invoke(`{"leader": "a", "servers": [{"id": "a"}, {"id": "é\u001b[2J\nb\tc", "suffrage": "none"}]}`, "plan", "-")
	assert.Contains(t, r.stdout, `promote é\x1b[2J\nb\tc`)
	assert.NotContains(t, r.stdout, "\x1b")
}

func TestPlaceJSON(t *testing.T) {
	const file = "\ufeffhosts:\r\n- {id: 1, down: yes}\r\n- {id: 2, capacity: 1.5}\r\nshards:\r\n" +
		"- {id: 07, tags: {placement:member: 1, placement:replica:read: 1}, replicas: [{host: 1, group: Member}]}\r\n- id: new\r\n"
	assert.JSONEq(t, `{
		"moves": [
			{"action": "create", "shard": "07", "host": "2", "group": "member", "reason": "it replaces another"},
			{"action": "delete", "shard": "07", "host": "1", "group": "member", "reason": "its host is down"}],
		"unplaced": [
			{"shard": "07", "group": "read", "missing": 1, "cause": "impossible", "reason": "impossible: the shard's other replicas need the hosts that match"},
			{"shard": "new", "group": "", "missing": 0, "cause": "invalid", "reason": "shard \"new\": it has no tag placement:member"}],
		"shards": [
			{"id": "07", "tags": {"placement:member": "1", "placement:replica:read": "1"}, "replicas": [{"host": "2", "group": "member"}]},
			{"id": "new", "replicas": []}]}`, invoke(file, "place", "-", "--json").stdout)
}

func TestBadPlacementFile(t *testing.T) {
	for file, want := range map[string]string{
		"shards: []":                                     `line 1: "hosts" is missing`,
		"hosts: []":                                      `line 1: "shards" is missing`,
		"hosts:\n- id: a\n- id: a":                       `line 3: hosts[1]: the ID "a" is already that of hosts[0], on line 2`,
		"hosts: [{down: true}]":                          `line 1: hosts[0]: "id" is missing`,
		"hosts: [{id: a, capacity: 0}]":                  `line 1: hosts[0].capacity: "0" is no number above 0, such as 2 or 1.5`,
		"hosts: [{id: a, capacity: '1,5'}]":              `line 1: hosts[0].capacity: "1,5" is no number above 0, such as 2 or 1.5`,
		"hosts: [{id: a, tags: [zone=a]}]":               `line 1: hosts[0].tags: expected keys and values`,
		"shards: [{id: s, replicas: [{group: member}]}]": `line 1: shards[0].replicas[0]: "host" is missing`,
		"shards: [{id: s, replica: []}]":                 `line 1: shards[0]: unknown key "replica"; the keys are id, tags, replicas, avoid`,
		"hosts: &all [*all]":                             `the file's aliases stand for more than a million values or 16 MiB`,
		"a: &a [" + strings.Repeat("x, ", 4000) + "]\nb: [" + strings.Repeat("*a, ", 4000) + "]": `the file's aliases stand for more than a million values or 16 MiB`,
	} {
		assert.Equal(t, result{1, "", "autopilot: standard input: " + want + "\n"}, invoke(file, "place", "-"))
	}
}

func TestJSONHasListsEvenWhenEmpty(t *testing.T) {
	assert.JSONEq(t, `{"steps": [], "held": [], "leader": "a", "voters": ["a"], "non_voters": [], "failure_tolerance": 0,
		"optimistic_failure_tolerance": 0, "node_types": {"a": "voter"}, "upgrade": {"status": "disabled"},
		"risks": [{"kind": "no-tolerance", "reason": "the responsive voters, 1 of 1, are a bare majority, so the loss of any one stops the cluster; the voters: a"}]}`,
		invoke("{config: {min_quorum: 1}, leader: a, servers: [{id: a}]}", "plan", "-", "--json").stdout)
}
