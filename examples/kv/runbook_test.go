//go:build unix

package main

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/operator"
)

// programs is a folder that TestMain removes.
var programs string

var buildCLI = sync.OnceValue(func() error {
	// With the test's own flags, the dependencies are in the build cache already.
	out, err := exec.Command("go", "build", fmt.Sprint("-race=", racy.Detector), "-ldflags=-s -w", "-buildvcs=false",
		"-o", filepath.Join(programs, "autopilot"), "../../cmd/autopilot").CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
})

// shell runs a script that may call autopilot.
func shell(dir, script string) (string, error) {
	if err := buildCLI(); err != nil {
		return "", err
	}
	out, err := shellCommand(dir, script).CombinedOutput()
	return string(out), err
}

func shellCommand(dir, script string) *exec.Cmd {
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "PATH="+programs+":"+os.Getenv("PATH"), "AUTOPILOT_TOKEN="+token, "GORACE=atexit_sleep_ms=0")
	return cmd
}

// scriptsIn returns the shell scripts under a heading in the docs.
func scriptsIn(t *testing.T, page, heading string) (scripts []string) {
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(text), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, match := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
		scripts = append(scripts, match[1])
	}
	require.NotEmpty(t, scripts, heading)
	return scripts
}

const runbook = "../../docs/runbook.md"

func cli(t *testing.T, command string) string {
	t.Helper()
	out, err := shell("", command)
	require.NoError(t, err, out)
	return out
}

func runbookRecoversALostQuorum(t *testing.T) {
	scripts := scriptsIn(t, runbook, "After a lost quorum")
	require.Len(t, scripts, 2)

	home := t.TempDir()
	nodes := named(t, filepath.Join(home, "data"), 3, "--config", write(t, home, "c.yaml", "{target_voters: 3, server_stabilization_time: 500ms}"))
	n1, old := nodes[0], nodes[0].identity()
	n4 := start(t, filepath.Join(home, "data", "n4"), append(joining(n1), "--id", "n4")...).ready()
	ours := strings.NewReplacer("127.0.0.1:8501", n1.http, "127.0.0.1:8504", n4.http)
	ask, apply := ours.Replace(scripts[0]), ours.Replace(scripts[1])
	n1.healthy(3)
	out, err := shell(home, ask)
	require.Error(t, err)
	require.Contains(t, out, "has a leader, so there is nothing to recover")

	// The standby misses a write, which n1 must have, as the other two are no majority without it.
	n4.stop(syscall.SIGKILL)
	nodes[2].stop(syscall.SIGKILL)
	n1.put("k", "v")
	nodes[1].stop(syscall.SIGKILL)
	waitFor(t, func(c *assert.CollectT) {
		own := get[operator.Status](c, n1, "state").Standing
		require.NotNil(c, own)
		require.Empty(t, own.EmptyVoters, "that was so only at the first election")
		require.Len(c, own.Unreachable, 2)
	})
	n4 = n4.again()
	waitFor(t, func(c *assert.CollectT) {
		out, err = shell(home, "set +e\n"+ask) // status ends with 2
		require.NoError(c, err, out)
	})
	for _, want := range []string{"it cannot reach n2, n3", "Keep n1", "Any write that was acknowledged", "taken for lost: n2, n3", "run this again with --apply"} {
		assert.Contains(t, out, want)
	}
	assert.Contains(t, cli(t, "autopilot status --addr "+n4.http+" || test $? = 2"), "it has no vote, so it calls nobody")

	out, err = shell(home, apply)
	require.Error(t, err)
	require.Contains(t, out, "nothing has been changed, as the answer was not yes")
	out, err = shell(home, "echo yes | "+apply)
	require.NoError(t, err, out)
	n1.stopsForARecovery()
	n4.stopsForARecovery()
	n1 = n1.again()
	n4 = n4.again()
	n4.reads("k", "v")
	require.NotEqual(t, old, n1.healthy(2).Identity)

	n4.tells("", `the cluster is recovered from n1 alone +writes from index \d+ on may be missing`)

	// The lost servers return with their data, and are a second cluster.
	term := n1.healthy(2).Term
	n2, n3 := nodes[1].again(), nodes[2].again()
	n2.put("k", "split")
	n1.seesStranger(old)
	n2.seesStranger(n1.healthy(2).Identity)
	s := n1.healthy(2)
	assert.Len(t, s.Servers, 2)
	assert.Equal(t, term, s.Term)
	for _, p := range []*process{n1, n2} {
		assert.Regexp(t, `^! Risks\n(.*\n)* +stranger +servers of another cluster`, cli(t, "autopilot status --addr "+p.http))
	}
	n1.expect(http.StatusOK, `autopilot_risk{kind="stranger"} 1`, "GET", "/metrics", "")
	out, err = shell(home, "autopilot pause --addr "+strings.Join([]string{n2.http, n3.http, n1.http, n4.http}, ","))
	require.Error(t, err)
	assert.Contains(t, out, "the servers are of different clusters")

	// The same command takes each of them in, once it has no leader.
	n3.stop(syscall.SIGTERM)
	waitFor(t, func(c *assert.CollectT) {
		out, err = shell(home, "autopilot recover --apply --yes "+n1.http+" "+n2.http)
		require.NoError(c, err, out)
	})
	n2.stopsForARecovery()
	assert.False(t, n2.again().healthy(3).Config.Paused)

	waitFor(t, func(c *assert.CollectT) { // a read shows only the leader's copy
		require.NoError(c, operator.Client{URL: "http://" + n1.http, Token: token}.Transfer(t.Context(), "n4"))
	})
	n4.reads("k", "v")
	s = n4.healthy(3)
	assert.Equal(t, raft.ServerID("n4"), s.Leader)
	assert.Empty(t, s.With(autopilot.NonVoter))
}
