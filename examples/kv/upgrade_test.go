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
	"stale_grace": "45s", "dead_server_threshold": "1h0m0s", "target_voters": 3, "version_tag": "build", "drained": ["n9"],
	"stall_threshold": "15s"}`

// An upgrade is a cluster under writes, and the Config that the released kv has stored in it.
type upgrade struct {
	*fleet
	history *history
	stored  rawConfig
	changes []operator.Event // of the Config, as the servers' histories have them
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
	identity := u.node(0).identity()
	u.checkIdentity(identity)
	u.storeConfig(upgradeSettings)
	u.awaitChange(operator.ConfigChange{Key: "stall_threshold", New: `"15s"`})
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
		u.checkIdentity(identity)
		if i == 0 { // today's kv stores a Config, which the other two must read
			u.storeConfig(`{"stall_threshold": "20s"}`)
			u.awaitChange(operator.ConfigChange{Key: "stall_threshold", Old: `"15s"`, New: `"20s"`})
			for _, key := range []string{"dead_replica_threshold", "retired", "reserved"} {
				require.Contains(t, u.stored.Config, key)
				delete(u.stored.Config, key) // the released kv leaves it out while it is zero or empty
			}
		}
		if i < 2 {
			u.checkLedBy(i + 1) // which is still old
		}
		if i == 1 { // the released kv takes every key that today's Config writes
			u.storeWholeConfig(func(c *autopilot.Config) { c.MaxTrailingLogs = 400 })
			u.awaitChange(operator.ConfigChange{Key: "max_trailing_logs", Old: "300", New: "400"})
		}
	}

	phase("keep a stranger out")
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
		u.checkIdentity(identity)
	}

	phase("check")
	u.history.stop()
	for i := range 3 { // a read shows only the leader's copy
		require.EventuallyWithT(t, func(c *assert.CollectT) { u.lead(c, i) }, time.Minute, 50*time.Millisecond)
		u.history.check(t, u.node(i))
	}
	u.node(0).expect(http.StatusOK, `"stall_threshold":"20s"`, "GET", "/v1/autopilot/config", "")
	for i := range 3 { // through the terms of both versions and a rollback, no change is lost or made up
		waitFor(t, func(c *assert.CollectT) {
			require.Equal(c, u.changes, eventsAt(c, u.node(i), operator.EventConfig))
			require.Empty(c, eventsAt(c, u.node(i), operator.EventGap))
		})
	}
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

// storeWholeConfig edits the Config, and sends all of its JSON.
func (u *upgrade) storeWholeConfig(edit func(*autopilot.Config)) {
	waitFor(u.t, func(c *assert.CollectT) {
		want := get[operator.StoredConfig](c, u.node(0), "config").Config
		edit(&want)
		settings, err := json.Marshal(want)
		require.NoError(c, err)
		status, reply := u.node(0).do("PATCH", "/v1/autopilot/config", string(settings))
		require.Equal(c, http.StatusNoContent, status, reply)
		require.Equal(c, want, get[operator.StoredConfig](c, u.node(0), "config").Config)
		u.stored = get[rawConfig](c, u.node(0), "config")
	})
}

// awaitChange waits until every server's history has the changes so far, and ends with this one.
func (u *upgrade) awaitChange(last operator.ConfigChange) {
	u.t.Helper()
	before := u.changes
	waitFor(u.t, func(c *assert.CollectT) {
		events := eventsAt(c, u.node(0), operator.EventConfig)
		require.NotEmpty(c, events)
		require.Contains(c, events[len(events)-1].Changes, last)
		if before != nil {
			require.Equal(c, before, events[:len(events)-1])
		}
		for i := 1; i < 3; i++ {
			require.Equal(c, events, eventsAt(c, u.node(i), operator.EventConfig))
		}
		u.changes = events
	})
}

func eventsAt(c *assert.CollectT, p *process, kind operator.EventKind) []operator.Event {
	return slices.DeleteFunc(get[operator.History](c, p, "history").Events, func(e operator.Event) bool { return e.Kind != kind })
}

func (u *upgrade) checkIdentity(identity string) {
	u.t.Helper()
	for i := range 3 {
		require.Equal(u.t, identity, u.node(i).identity())
	}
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
