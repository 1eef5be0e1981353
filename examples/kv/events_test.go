//go:build unix

package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/operator"
)

// tells waits until `autopilot history` prints something at this server.
func (p *process) tells(flags, pattern string) (out string) {
	p.t.Helper()
	waitFor(p.t, func(c *assert.CollectT) {
		var err error
		out, err = shell("", "autopilot history --addr "+p.http+" "+flags)
		require.NoError(c, err, out)
		require.Regexp(c, pattern, out)
	})
	return out
}

func eventsOutlastLeadersRestartsAndTheQuorum(t *testing.T) {
	nodes := leaderFirst(named(t, t.TempDir(), 3))
	first, second, third := nodes[0], nodes[1], nodes[2]
	cli(t, "autopilot config set stale_grace=45s --addr "+second.http)
	const change = `stale_grace: "30s" → "45s" +asked with PATCH /v1/autopilot/config\n`
	second.tells("", change)

	first.stop(syscall.SIGKILL)
	story := `(?s)` + first.id + ` leads.*` + change + `.* leads, after ` + first.id + `.*` + first.id + ` is unhealthy.*the risk no-tolerance begins`
	t.Log(third.tells("--since 1h", story))
	assert.NotContains(t, third.tells("--id "+first.id, first.id+" is unhealthy"), "stale_grace")
	third.tells("--since 2999-01-01", "^No events")

	second.stop(syscall.SIGKILL)
	third.tells("", story+".*Note: this server is not in touch with a leader")
	var before, after operator.History
	require.NoError(t, json.Unmarshal([]byte(third.tells("--json", "")), &before))
	waitFor(t, func(c *assert.CollectT) {
		stored, err := os.ReadFile(filepath.Join(third.dir, "history.jsonl"))
		require.NoError(c, err)
		require.Contains(c, string(stored), "no-tolerance")
		require.NotContains(t, string(stored), token)
	})

	third.stop(syscall.SIGKILL)
	third = third.again()
	third.tells("", story+".*Note: this server is not in touch with a leader")

	// The first leader was down for half of the story.
	first = first.again(joining(third)...)
	require.NoError(t, json.Unmarshal([]byte(first.tells("--json", first.id+" is healthy")), &after))
	for _, e := range before.Events {
		if e.Kind == operator.EventLeader || e.Kind == operator.EventConfig {
			assert.Contains(t, after.Events, e)
		}
	}
	first.tells("", story)
}
