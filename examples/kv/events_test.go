//go:build unix

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/browser"
	"github.com/autopilot/autopilot/operator"
)

// tells waits until `autopilot history` prints something at this server.
func (p *process) tells(flags, pattern string) (out string) {
	p.t.Helper()
	waitFor(p.t, func(c *assert.CollectT) {
		var err error
		out, err = shell("", "autopilot history --all --addr "+p.http+" "+flags)
		require.NoError(c, err, out)
		require.Regexp(c, pattern, out)
	})
	return out
}

func eventsOutlastLeadersRestartsAndTheQuorum(t *testing.T) {
	nodes := leaderFirst(named(t, t.TempDir(), 3))
	first, second, third := nodes[0], nodes[1], nodes[2]
	cli(t, "autopilot config set stale_grace=45s --addr "+second.http)
	const change = `stale_grace goes from 30s to 45s +asked by \S+ \(claimed\) with PATCH /v1/autopilot/config\n`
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

func (p *process) events(since time.Time) []operator.Event {
	history, err := p.client().History(p.t.Context(), operator.HistoryFilter{Since: since})
	require.NoError(p.t, err)
	return history.Events
}

func frozenLeaderInventsNothing(t *testing.T) {
	nodes := leaderFirst(named(t, t.TempDir(), 3, "--config", write(t, t.TempDir(), "c.yaml", "last_contact_threshold: 1s")))
	for _, frozen := range []time.Duration{5 * time.Second, 3 * time.Second} {
		old, began := nodes[0], time.Now()
		old.signal(syscall.SIGSTOP)
		nodes[1].put("k", "v")
		time.Sleep(time.Until(began.Add(frozen)))
		old.signal(syscall.SIGCONT)
		nodes = leaderFirst(nodes)
		time.Sleep(2 * time.Second) // for whatever it has to record
		for _, e := range old.events(began) {
			assert.False(t, string(e.Recorder) == old.id && (e.Kind == operator.EventUnhealthy || e.Kind == operator.EventRisk), "%+v", e)
		}
	}
}

func outageOfEveryProcessIsRecorded(t *testing.T) {
	nodes := leaderFirst(named(t, t.TempDir(), 3, "--version", "1.2.3"))
	time.Sleep(5 * time.Second) // in which nothing is written
	began := time.Now()
	for _, p := range nodes {
		p.stop(syscall.SIGKILL)
	}
	time.Sleep(6 * time.Second)
	for i, p := range nodes {
		nodes[i] = p.again()
	}
	out := nodes[0].tells("--since "+began.Format(time.RFC3339Nano), "the cluster had no leader for")
	for _, p := range nodes {
		nodes[0].tells("--since "+began.Format(time.RFC3339Nano), p.id+` starts +its version is 1.2.3; it last knew of a leader \d+s before`)
	}
	events := nodes[0].events(began)
	outage := events[slices.IndexFunc(events, func(e operator.Event) bool { return e.Kind == operator.EventOutage })]
	assert.WithinDuration(t, began, outage.Since, 4*time.Second, out)
	assert.Greater(t, outage.Time.Sub(outage.Since), 6*time.Second)
}

func statusTellsWhyThereIsNoLeader(t *testing.T) {
	nodes := leaderFirst(named(t, t.TempDir(), 3))
	fails := func(pattern string) {
		waitFor(t, func(c *assert.CollectT) {
			out, err := shell("", "autopilot status --addr "+nodes[0].http)
			require.EqualError(c, err, "exit status 2", out)
			require.Regexp(c, pattern, out)
		})
	}
	for _, p := range nodes {
		p.disk("full")
	}
	nodes[0].within(100*time.Millisecond, "PUT", "/kv/k", "v")
	fails(`no leader +its (log|stable) store fails with ".*no space left on device"`)
	// A follower is sent nothing, as nobody can store a vote.
	waitFor(t, func(c *assert.CollectT) {
		own := get[operator.Status](c, nodes[1], "state").Standing
		require.NotNil(c, own)
		require.Contains(c, own.Reason, `its stable store fails with "no space left on device"`)
	})
	for _, p := range nodes {
		p.disk("")
	}
	nodes[0].put("k", "v")
	nodes[0].healthy(3)
	nodes[1].stop(syscall.SIGKILL)
	nodes[2].stop(syscall.SIGKILL)
	fails(`(?s)the quorum is lost and writes have stopped.*it cannot reach n\d, n\d.*run autopilot recover`)
}

func TestOnAPhoneTheFirstScreenNamesTheServerAtFault(t *testing.T) {
	program, home := browser.Find(t), t.TempDir()
	t.Parallel()
	args := []string{"--bootstrap-expect", "3", "--config", write(t, home, "c.yaml", "zone_tag: zone")}
	var nodes []*process
	for _, zone := range []string{"east", "west", "north"} {
		nodes = append(nodes, start(t, filepath.Join(home, zone), slices.Concat(args, joining(nodes...), []string{"--zone", zone, "--id", zone + "-17"})...))
	}
	nodes = leaderFirst(nodes)
	b := browser.Open(t, program, "http://"+nodes[1].http+"/ui")
	b.Resize(360)
	nodes[2].stop(syscall.SIGKILL)
	b.Shows("Risk: A zone is down", "not responsive: "+nodes[2].id, "("+nodes[2].id+"), every server")
	const smallestScreen = 568 // pixels
	assert.Contains(t, b.Eval(fmt.Sprintf(`[...document.querySelectorAll(".notice")].filter(n => n.getBoundingClientRect().bottom <= %d).map(n => n.textContent)`, smallestScreen)), "not responsive: "+nodes[2].id)
	assert.Equal(t, "360", b.Eval("document.documentElement.scrollWidth"))
	assert.NotContains(t, b.Look().Present, "one by one")
}
