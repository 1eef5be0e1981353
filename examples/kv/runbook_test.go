//go:build unix

package main

import (
	"fmt"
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
	text, err := os.ReadFile("../../docs/" + page)
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(text), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, match := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
		scripts = append(scripts, match[1])
	}
	require.NotEmpty(t, scripts, heading)
	return scripts
}

func cli(t *testing.T, command string) string {
	t.Helper()
	out, err := shell("", command)
	require.NoError(t, err, out)
	return out
}

func runbookRecoversALostQuorum(t *testing.T) {
	scripts := scriptsIn(t, "runbook.md", "After a lost quorum")
	require.Len(t, scripts, 2)

	home := t.TempDir()
	nodes := named(t, filepath.Join(home, "data"), 3, "--config", write(t, home, "c.yaml", "{target_voters: 3, server_stabilization_time: 500ms}"))
	n1, old := nodes[0], nodes[0].identity()
	n4 := start(t, filepath.Join(home, "data", "n4"), append(joining(n1), "--id", "n4")...).ready()
	ours := strings.NewReplacer("127.0.0.1:8501", n1.http, "127.0.0.1:8504", n4.http, "127.0.0.1:8310", n1.raft)
	ask, prepare := ours.Replace(scripts[0]), ours.Replace(scripts[1])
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
		out, err = shell(home, ask)
		require.NoError(c, err, out)
	})
	for _, want := range []string{"it cannot reach n2, n3", "Keep n1", "Any write that was acknowledged", "taken for lost: n2, n3", "Empty the data folder of n4"} {
		assert.Contains(t, out, want)
	}
	assert.Contains(t, prepare, "'"+regexp.MustCompile(`\[\{"id".*\]`).FindString(out)+"'")
	assert.Contains(t, cli(t, "autopilot status --addr "+n4.http), "it has no vote, so it calls nobody")

	n1.stop(syscall.SIGTERM)
	n4.stop(syscall.SIGTERM)
	out, err = shell(home, prepare)
	require.NoError(t, err, out)
	n1 = n1.again()
	n4 = n4.again()
	n4.reads("k", "v")
	require.NotEqual(t, old, n1.identity())

	// A lost server returns with its data. It is a stranger until that is gone.
	term := n1.healthy(1).Term
	n2 := nodes[1].again()
	n1.seesStranger(old)
	n2.seesStranger(n1.identity())
	s := n1.healthy(1)
	assert.Len(t, s.Servers, 2)
	assert.Equal(t, term, s.Term)
	n2.wipe().again().healthy(3)

	waitFor(t, func(c *assert.CollectT) { // a read shows only the leader's copy
		require.NoError(c, operator.Client{URL: "http://" + n1.http, Token: token}.Transfer(t.Context(), "n4"))
	})
	n4.reads("k", "v")
	s = n4.healthy(3)
	assert.Equal(t, raft.ServerID("n4"), s.Leader)
	assert.Empty(t, s.With(autopilot.NonVoter))
}
