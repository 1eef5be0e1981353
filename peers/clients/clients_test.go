// Package clients_test drives a live cluster with the official Go clients of Consul and Vault.
package clients_test

import (
	"net/http"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	vault "github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/served"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

const token = "s3cret"

// start returns a cluster in three zones that a1 leads, and the URL of b1. a2 is on a newer version.
func start(t *testing.T) (*cluster.Cluster, string) {
	t.Parallel()
	servers := cluster.Servers("a1", "b1", "c1", "a2", "b2", "r1")
	for i := range servers {
		servers[i].Version, servers[i].Tags = "1.0.0", map[string]string{"zone": string(servers[i].ID[:1])}
	}
	servers[3].Version, servers[5].ReadReplica = "2.0.0", true
	c := cluster.Start(t, cluster.Options{Servers: servers[:3], Config: func(c *autopilot.Config) {
		c.ZoneTag, c.UpgradeMigration, c.StaleGrace = "zone", true, time.Hour
	}})
	for _, s := range servers[3:] {
		c.Add(s)
	}
	whole := func(s autopilot.State) bool { return s.Healthy && len(s.With(autopilot.NonVoter)) == 3 }
	c.Wait(time.Minute, whole)
	require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "a1"))
	c.Wait(time.Minute, whole)
	return c, served.Serve(t, c, operator.Options{Authorize: operator.TokenForChanges(token)}).Of("b1").URL
}

func TestConsulsClient(t *testing.T) {
	c, url := start(t)
	client, err := consul.NewClient(&consul.Config{Address: url, Token: token})
	require.NoError(t, err)
	op := client.Operator()

	config, err := op.AutopilotGetConfiguration(&consul.QueryOptions{RequireConsistent: true})
	require.NoError(t, err)
	assert.Equal(t, &consul.AutopilotConfiguration{
		CleanupDeadServers: true, LastContactThreshold: consul.NewReadableDuration(500 * time.Millisecond), MaxTrailingLogs: 250, MinQuorum: 3,
		ServerStabilizationTime: consul.NewReadableDuration(10 * time.Second), RedundancyZoneTag: "zone", CreateIndex: 1, ModifyIndex: 1,
	}, config)
	config.MaxTrailingLogs = 99
	for _, want := range []bool{true, false} {
		set, err := op.AutopilotCASConfiguration(config, nil)
		require.NoError(t, err)
		assert.Equal(t, want, set)
	}
	assert.EqualValues(t, 99, c.State().Config.MaxTrailingLogs)
	require.NoError(t, op.AutopilotSetConfiguration(&consul.AutopilotConfiguration{MaxTrailingLogs: 7, RedundancyZoneTag: "zone"}, nil))
	config, err = op.AutopilotGetConfiguration(&consul.QueryOptions{AllowStale: true})
	require.NoError(t, err)
	assert.EqualValues(t, 7, config.MaxTrailingLogs)
	assert.Equal(t, time.Hour, c.State().Config.StaleGrace, "what Consul does not have survives")

	state, err := op.AutopilotState(nil)
	require.NoError(t, err)
	assert.Equal(t, []string{"a1", "b1", "c1"}, state.Voters)
	assert.Equal(t, []string{"r1"}, state.ReadReplicas)
	assert.Equal(t, 3, state.OptimisticFailureTolerance)
	assert.Equal(t, consul.AutopilotZone{Servers: []string{"a1", "a2"}, Voters: []string{"a1"}, FailureTolerance: 1}, state.RedundancyZones["a"])
	assert.Equal(t, consul.AutopilotServerLeader, state.Servers["a1"].Status)
	assert.Equal(t, consul.AutopilotTypeZoneStandby, state.Servers["b2"].NodeType)
	assert.Equal(t, consul.AutopilotUpgradeAwaitNewVoters, state.Upgrade.Status)
	assert.Equal(t, []string{"r1"}, state.Upgrade.OtherVersionReadReplicas)
	assert.Equal(t, consul.AutopilotZoneUpgradeVersions{TargetVersionNonVoters: []string{"a2"}, OtherVersionVoters: []string{"a1"}}, state.Upgrade.RedundancyZones["a"])

	health, err := op.AutopilotServerHealth(nil)
	require.NoError(t, err)
	assert.True(t, health.Healthy && health.Servers[0].Leader && health.Servers[0].Voter && health.Servers[0].SerfStatus == "alive")
	c.Kill("b2")
	c.Wait(time.Minute, func(s autopilot.State) bool { return !s.Healthy })
	health, err = op.AutopilotServerHealth(nil)
	require.NoError(t, err)
	assert.False(t, health.Healthy)
	assert.GreaterOrEqual(t, health.Servers[3].LastContact.Duration(), 500*time.Millisecond)
	resp, err := http.Get(url + "/v1/operator/autopilot/health")
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	assert.Equal(t, http.StatusTooManyRequests, resp.StatusCode)

	require.NoError(t, op.RaftRemovePeerByID("b2", nil))
	require.NoError(t, op.RaftRemovePeerByAddress("r1:8300", nil))
	require.ErrorContains(t, op.RaftRemovePeerByID("c1", nil), "409")
	require.ErrorContains(t, op.RaftRemovePeerByID("a2", &consul.WriteOptions{Token: "wrong"}), "403")
	for _, id := range []string{"c1", ""} {
		transfer, err := op.RaftLeaderTransfer(id, nil)
		require.NoError(t, err)
		assert.True(t, transfer.Success)
		c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
	}
	peers, err := op.RaftGetConfiguration(nil)
	require.NoError(t, err)
	require.Len(t, peers.Servers, 4)
	assert.Equal(t, &consul.RaftServer{
		ID: "a1", Node: "a1", Address: "a1:8300", Leader: true, ProtocolVersion: "3", Voter: true, LastIndex: c.Leader().Raft.LastIndex(),
	}, peers.Servers[0])
}

func TestVaultsClient(t *testing.T) {
	c, url := start(t)
	client, err := vault.NewClient(&vault.Config{Address: url})
	require.NoError(t, err)
	sys := client.Sys()

	config, err := sys.RaftAutopilotConfiguration()
	require.NoError(t, err)
	assert.Equal(t, &vault.AutopilotConfig{
		CleanupDeadServers: true, LastContactThreshold: 500 * time.Millisecond, DeadServerLastContactThreshold: 5 * time.Minute,
		MaxTrailingLogs: 250, MinQuorum: 3, ServerStabilizationTime: 10 * time.Second,
	}, config)
	config.DeadServerLastContactThreshold = time.Hour
	client.SetToken("wrong")
	require.ErrorContains(t, sys.PutRaftAutopilotConfiguration(config), "permission denied")
	client.SetToken(token)
	require.NoError(t, sys.PutRaftAutopilotConfiguration(config))
	_, err = client.Logical().Write("sys/storage/raft/autopilot/configuration", map[string]any{"max_trailing_logs": "9"}) // as its CLI does
	require.NoError(t, err)
	config.MaxTrailingLogs = 9
	again, err := sys.RaftAutopilotConfiguration()
	require.NoError(t, err)
	assert.Equal(t, config, again)

	c.Kill("b2")
	c.Wait(time.Minute, func(s autopilot.State) bool { return !s.Healthy })
	state, err := sys.RaftAutopilotState()
	require.NoError(t, err)
	assert.False(t, state.Healthy)
	assert.Equal(t, "a1", state.Leader)
	assert.Equal(t, 1, state.FailureTolerance)
	assert.Equal(t, []string{"a2", "b2", "r1"}, state.NonVoters)
	assert.Equal(t, "zone-voter", state.Servers["b1"].NodeType)
	assert.Equal(t, "b", state.Servers["b1"].RedundancyZone)
	assert.Equal(t, vault.AutopilotZone{Servers: []string{"b1", "b2"}, Voters: []string{"b1"}}, state.RedundancyZones["b"])
	assert.Equal(t, "2.0.0", state.Upgrade.TargetVersion)
	assert.Equal(t, []string{"a2"}, state.Upgrade.RedundancyZones["a"].TargetVersionNonVoters)
}
