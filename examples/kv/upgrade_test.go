//go:build unix

package main

import (
	"encoding/json"
	"net/http"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// None of these is a default. With a MinQuorum of 2, the guard would let a voter go.
const upgradeSettings = `{"min_quorum": 2, "last_contact_threshold": "750ms", "max_trailing_logs": 300, "server_stabilization_time": "200ms",
	"stale_grace": "45s", "dead_server_threshold": "1h0m0s", "target_voters": 3, "version_tag": "build", "drained": ["n9"]}`

// An upgrade is a cluster under writes, and the Config that the released kv has stored in it.
type upgrade struct {
	*fleet
	history *history
	stored  rawConfig
}

// A rawConfig has the keys that a server sent, whichever today's Config has.
type rawConfig struct {
	Config map[string]any
	Index  uint64
}

func TestRollingUpgrade(t *testing.T) {
	t.Parallel()
	began := time.Now()
	phase := func(name string) { t.Logf("%4.1fs  %s", time.Since(began).Seconds(), name) }
	old := buildReleased(t)

	phase("start the released kv")
	u := &upgrade{fleet: &fleet{t: t, nodes: old.trio(t)}}
	u.all = slices.Clone(u.nodes)
	stranger := start(t, t.TempDir(), "--bootstrap", "--id", u.node(1).id)
	u.storeConfig(upgradeSettings)
	u.history = record(u.fleet)
	u.checkLedBy(1)

	// The first to stop is a follower, and the other two lead when they do.
	for i := range 3 {
		phase("replace " + u.node(i).id)
		u.node(i).stop(syscall.SIGTERM)
		require.True(t, u.node(i).cmd.ProcessState.Success())
		u.awaitWrites()
		u.set(i, u.node(i).again(u.joining(i)...))
		u.checkLedBy(i)
		if i == 0 { // a setting that the other two do not know
			u.storeConfig(`{"stall_threshold": "20s"}`)
			delete(u.stored.Config, "stall_threshold")
		}
		if i < 2 {
			u.checkLedBy(i + 1)                   // which is still old
			waitFor(t, func(c *assert.CollectT) { // its term must last until a newer server has looked
				u.lead(c, i+1)
				_, events := u.node(0).do("GET", "/v1/autopilot/history", "")
				require.Contains(c, events, u.node(i+1).id+" leads, and keeps no history")
			})
		}
	}

	phase("gain an identity")
	identity := u.node(0).identity()
	for i := range 3 {
		require.Equal(t, identity, u.node(i).identity())
	}
	stranger.stop(syscall.SIGKILL)
	stranger = stranger.again("--join", u.node(0).gossip)
	u.node(0).seesStranger(stranger.identity())
	stranger.seesStranger(identity)
	stranger.stop(syscall.SIGKILL)

	phase("roll one back, and forward again")
	for _, b := range []binary{old, today} {
		p := u.node(0)
		p.stop(syscall.SIGTERM)
		u.set(0, b.start(t, p.dir, p.args...))
		u.checkLedBy(0)
	}
	require.Equal(t, identity, u.node(0).identity())

	phase("check")
	u.history.stop()
	for i := range 3 { // a read shows only the leader's copy
		require.EventuallyWithT(t, func(c *assert.CollectT) { u.lead(c, i) }, time.Minute, 50*time.Millisecond)
		u.history.check(t, u.node(i))
	}
	u.node(0).expect(http.StatusOK, `"stall_threshold":"20s"`, "GET", "/v1/autopilot/config", "")
	waitFor(t, func(c *assert.CollectT) { // through the terms of released leaders, and a rollback
		_, events := u.node(2).do("GET", "/v1/autopilot/history", "")
		require.Contains(c, events, `{"key":"stall_threshold","old":"","new":"\"20s\""}`)
		require.Contains(c, events, u.node(1).id+" leads, and keeps no history")
	})
	assert.Zero(t, u.steps("(remove|demote)"))
	for _, p := range u.all {
		assert.Empty(t, p.lines("raft: updating configuration"), "raft's members have changed")
	}
	phase("done")
}

func (u *upgrade) storeConfig(settings string) {
	var want map[string]any
	require.NoError(u.t, json.Unmarshal([]byte(settings), &want))
	require.EventuallyWithT(u.t, func(c *assert.CollectT) {
		status, reply := u.node(0).do("PATCH", "/v1/autopilot/config", settings)
		require.Equal(c, http.StatusNoContent, status, reply)
		u.stored = get[rawConfig](c, u.node(0), "config")
		require.Subset(c, u.stored.Config, want)
	}, time.Minute, 50*time.Millisecond)
}

// lead makes server i the leader, by way of another server, and returns its State.
func (u *upgrade) lead(c *assert.CollectT, i int) *autopilot.State {
	client, id := operator.Client{URL: "http://" + u.node((i+2)%3).http, Token: token}, raft.ServerID(u.node(i).id)
	if s := stateAt(c, u.node(i), "state"); s.Leader != id {
		require.NoError(c, client.Transfer(u.t.Context(), id))
	}
	s := stateAt(c, u.node(i), "state")
	require.Equal(c, id, s.Leader)
	return s
}

// checkLedBy waits until the cluster is whole and every server does its work, all within one term of server i.
func (u *upgrade) checkLedBy(i int) {
	u.t.Helper()
	require.EventuallyWithT(u.t, func(c *assert.CollectT) {
		led, before := u.lead(c, i), u.acknowledged()
		for j := range 3 {
			p := u.node(j)
			// A follower passes on the leader's bytes for the first, and has decoded them for the second.
			for _, route := range []string{"state", "state?local"} {
				s := stateAt(c, p, route)
				require.Equal(c, led.Term, s.Term, route)
				require.True(c, s.Healthy, route)
				require.Len(c, s.With(autopilot.Voter), 3, route)
				require.Equal(c, 2, s.Config.MinQuorum, route)
			}
			for _, route := range []string{"config", "config?local"} {
				got := get[rawConfig](c, p, route)
				require.Subset(c, got.Config, u.stored.Config, route)
				require.Equal(c, u.stored.Index, got.Index, route)
			}
			require.True(c, get[operator.Verdict](c, p, "check?stop="+p.id).Safe)
			require.Empty(c, get[autopilot.Outlook](c, p, "forecast").Steps)
			status, reply := p.do("PUT", "/kv/probe", "")
			require.Equal(c, http.StatusNoContent, status, reply)
		}
		require.Eventually(c, u.writesSince(before), 10*time.Second, 20*time.Millisecond, "writes go on")
		require.Equal(c, led.Term, stateAt(c, u.node(i), "state").Term)
	}, time.Minute, 50*time.Millisecond)
}

func (u *upgrade) awaitWrites() {
	u.t.Helper()
	eventually(u.t, "writes go on", u.writesSince(u.acknowledged()))
}

func (u *upgrade) writesSince(before int) func() bool {
	return func() bool { return u.acknowledged() >= before+6 }
}

func (u *upgrade) acknowledged() int {
	u.history.mu.Lock()
	defer u.history.mu.Unlock()
	return len(u.history.acknowledged)
}

func stateAt(c *assert.CollectT, p *process, route string) *autopilot.State {
	status := get[operator.Status](c, p, route)
	require.Empty(c, status.Notice, "%s at %s", route, p.id)
	require.NotNil(c, status.State)
	return status.State
}

func get[T any](c *assert.CollectT, p *process, route string) (answer T) {
	status, reply := p.do("GET", "/v1/autopilot/"+route, "")
	require.Equal(c, http.StatusOK, status, "%s at %s: %s", route, p.id, reply)
	require.NoError(c, json.Unmarshal([]byte(reply), &answer))
	return answer
}
