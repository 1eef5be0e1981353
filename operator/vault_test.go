package operator_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/testing/cluster"
)

func TestVaultsZeroMeansUnchanged(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a")...)
	const write = "PUT /v1/sys/storage/raft/autopilot/configuration"
	assert.Equal(t, "204 ", ask(t, l.Of("a").URL, write, `{"server_stabilization_time": 3, "dead_server_last_contact_threshold": "1d", "dr_operation_token": "x"}`))
	want := l.State().Config
	assert.Equal(t, []time.Duration{3 * time.Second, 24 * time.Hour}, []time.Duration{want.ServerStabilizationTime, want.DeadServerThreshold})

	want.CleanupDeadServers = false
	assert.Equal(t, "204 ", ask(t, l.Of("a").URL, write, `{"cleanup_dead_servers": false, "min_quorum": 0, "max_trailing_logs": "0",
		"last_contact_threshold": "0s", "dead_server_last_contact_threshold": 0, "server_stabilization_time": ""}`))
	assert.Equal(t, want, l.State().Config)
}

func TestVaultsPeerRoutes(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a", "b", "c", "d")...)
	const remove = "PUT /v1/sys/storage/raft/remove-peer"
	for _, step := range [][3]string{
		{`^400 .*server_id must`, remove, `{}`},
		{`^404 `, remove, `{"server_id": "x"}`},
		{`^204 `, remove, `{"dr_operation_token": "", "server_id": "d"}`},
		{`^409 {"errors":.*min-quorum`, remove, `{"server_id": "c"}`},
		{`^200 {"data":{"config":{"servers":\[{"node_id":"a","address":"a:8300","leader":true,"protocol_version":"3","voter":true},{[^}]*},{"node_id":"c"[^}]*}]`,
			"GET /v1/sys/storage/raft/configuration"},
	} {
		assert.Regexp(t, step[0], ask(t, l.Of("b").URL, step[1], step[2]))
	}
}
