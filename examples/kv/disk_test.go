//go:build unix

package main

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/folder"
)

// A failingDisk is a store whose writes do what a file in the data folder says.
type failingDisk struct {
	folder.Bolt
	faultFile string
}

func useFailingDisk() {
	open := folder.OpenBolt
	folder.OpenBolt = func(o raftboltdb.Options) (folder.Bolt, error) {
		bolt, err := open(o)
		return failingDisk{bolt, filepath.Join(filepath.Dir(o.Path), "fault")}, err
	}
}

func (d failingDisk) write(do func() error) error {
	for {
		switch fault, _ := os.ReadFile(d.faultFile); string(fault) { // most have none
		case "full":
			return errors.New("no space left on device")
		case "hung":
			time.Sleep(10 * time.Millisecond)
		default:
			return do()
		}
	}
}

func (d failingDisk) StoreLogs(logs []*raft.Log) error {
	return d.write(func() error { return d.Bolt.StoreLogs(logs) })
}

func (d failingDisk) Set(key, value []byte) error {
	return d.write(func() error { return d.Bolt.Set(key, value) })
}

func (p *process) disk(fault string) { write(p.t, p.dir, "fault", fault) }

func (p *process) notReady(reason string) {
	p.t.Helper()
	require.EventuallyWithT(p.t, func(c *assert.CollectT) {
		status, reply := p.do("GET", "/readyz", "")
		require.Equal(c, http.StatusServiceUnavailable, status)
		require.Contains(c, reply, reason)
	}, time.Minute, 20*time.Millisecond)
}

// steadyTrio returns a cluster that goes by some settings, with its leader first.
func steadyTrio(t *testing.T, settings string) []*process {
	nodes := trio(t, "--config", write(t, t.TempDir(), "config.yaml", settings))
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		s := stateAt(c, nodes[0], "state")
		require.True(c, s.Healthy && s.Config.StallThreshold > 0 && get[rawConfig](c, nodes[0], "config").Index > 0)
		i := slices.IndexFunc(nodes, func(p *process) bool { return p.id == string(s.Leader) })
		nodes[0], nodes[i] = nodes[i], nodes[0]
	}, time.Minute, 50*time.Millisecond)
	return nodes
}

func TestALeaderWhoseDiskHangsGivesWay(t *testing.T) {
	t.Parallel()
	nodes := steadyTrio(t, "{stall_threshold: 700ms}")
	old := nodes[0]

	for _, p := range nodes {
		p.disk("hung")
	}
	old.within(100*time.Millisecond, "PUT", "/kv/k", "in doubt")
	old.logs("hold began: action=resign .*rule=live-quorum")
	for _, p := range nodes {
		require.EventuallyWithT(t, func(c *assert.CollectT) { require.False(c, stateAt(c, p, "state?local").Healthy) }, time.Minute, 20*time.Millisecond)
		p.expect(http.StatusOK, "ready", "GET", "/readyz", "") // none is worse than another
	}

	nodes[1].disk("")
	nodes[2].disk("")
	old.logs("step: action=resign")
	old.notReady("")
	eventually(t, "a write succeeds", func() bool {
		status, _ := nodes[1].within(time.Second, "PUT", "/kv/k", "after")
		return status == http.StatusNoContent
	})
	old.disk("")
	old.ready().expect(http.StatusOK, "after", "GET", "/kv/k", "")
}

func TestAServerWhoseDiskFailsIsNotReady(t *testing.T) {
	t.Parallel()
	nodes := steadyTrio(t, "{stall_threshold: 700ms, server_stabilization_time: 0s, paused: true}")
	leader, follower := nodes[0], nodes[1]

	follower.disk("full")
	leader.expect(http.StatusNoContent, "", "PUT", "/kv/k", "1")
	follower.notReady("it is stalled: it answers, but has stored nothing")
	leader.ready()
	follower.disk("")
	follower.ready()

	leader.disk("hung")
	leader.within(100*time.Millisecond, "PUT", "/kv/k", "2")
	leader.notReady("it is stalled: a write to its log store has hung")
	follower.ready()
}
