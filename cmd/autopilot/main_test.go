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

func TestJSONHasListsEvenWhenEmpty(t *testing.T) {
	assert.JSONEq(t, `{"steps": [], "held": [], "leader": "a", "voters": ["a"], "non_voters": [], "failure_tolerance": 0,
		"optimistic_failure_tolerance": 0, "node_types": {"a": "voter"}, "upgrade": {"status": "disabled"}}`,
		invoke("{leader: a, servers: [{id: a}]}", "plan", "-", "--json").stdout)
}
