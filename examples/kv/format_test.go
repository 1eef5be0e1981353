//go:build unix

package main

import (
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// The folder was written by kv in format 1: a snapshot, and a log with every kind of command. Every
// later version must open it whole, so never write it again. A new format gets a folder beside it.
func TestOpensAFolderOfFormat1(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/format-1")))
	p := start(t, dir).ready()
	assert.Equal(t, "n1", p.id)

	for path, want := range map[string]string{
		"kept": "from the snapshot", "logged": "from the log", "overwritten": "new", "empty": "", "a/b%20é": "\x00\xff\n",
	} {
		status, value := p.do("GET", "/kv/"+path, "")
		assert.Equal(t, http.StatusOK, status, path)
		assert.Equal(t, want, value, path)
	}
	p.expect(http.StatusNotFound, "", "GET", "/kv/deleted-early", "")
	p.expect(http.StatusNotFound, "", "GET", "/kv/deleted-late", "")
	p.expect(http.StatusNoContent, "", "PUT", "/kv/later", "v")

	stored, err := operator.Client{URL: "http://" + p.http}.Config(t.Context())
	require.NoError(t, err)
	assert.Equal(t, autopilot.Config{
		MinQuorum: 1, LastContactThreshold: 750 * time.Millisecond, MaxTrailingLogs: 99, ServerStabilizationTime: 7 * time.Second,
		StaleGrace: 45 * time.Second, DeadServerThreshold: time.Hour, TargetVoters: 3, ZoneTag: "zone",
		UpgradeMigration: true, VersionTag: "build", Drained: []raft.ServerID{"n9"}, Paused: true,
	}, stored.Config)
}
