//go:build unix

package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/output"
)

var kills = flag.Int("kills", 6, "with -procedures, how many restores to kill a process in at random")

var procedures = flag.Bool("procedures", false, "run the scripts of the runbook and of kv's page on real processes, and more kills, for about six minutes")

// A site is a cluster under writes, whose servers the runbook's scripts may stop and restart.
type site struct {
	t    *testing.T
	dir  string
	args []string

	readBack func() // stops the writes, and reads each that was acknowledged

	mu       sync.Mutex
	nodes    map[string]*process
	down     int
	mostDown int // at once, by restart_server
	asked    []string
	broken   bool          // a server that is restarted does not come back
	livesFor time.Duration // if not 0, a server that is restarted is back at once, and dies after so long
}

func newSite(t *testing.T, size int, config string) *site {
	if !*procedures {
		t.Skip("it runs with -procedures")
	}
	require.NoError(t, buildCLI())
	s := &site{t: t, dir: t.TempDir(), nodes: map[string]*process{}}
	if !strings.Contains(config, "server_stabilization_time") {
		config += ", server_stabilization_time: 1s"
	}
	s.args = []string{"--config", write(t, s.dir, "config.yaml", "{"+config+"}")}
	for _, p := range named(t, s.dir, size, s.args...) {
		s.nodes[p.id] = p
	}
	s.nodes["n1"].put("first", "")
	s.keepWriting()
	return s
}

func (s *site) running() []*process {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.nodes), func(a, b *process) int { return strings.Compare(a.id, b.id) })
}

func (s *site) keepWriting() {
	ctx, stop := context.WithCancel(context.Background())
	acknowledged := make(chan []string)
	go func() {
		var keys []string
		for n := 0; sleep(ctx, 100*time.Millisecond); n++ {
			nodes, key := s.running(), fmt.Sprint("/kv/k", n)
			if status, _ := nodes[n%len(nodes)].within(2*time.Second, "PUT", key, ""); status == http.StatusNoContent {
				keys = append(keys, key)
			}
		}
		acknowledged <- keys
	}()
	s.readBack = func() {
		stop()
		keys, p := <-acknowledged, s.running()[0]
		p.put("last", "")
		assert.NotEmpty(s.t, keys)
		for _, key := range keys {
			p.expect(http.StatusOK, "", "GET", key, "")
		}
	}
	s.t.Cleanup(stop)
}

// run runs a script. Its start_server, restart_server and stop_server ask this test, over a pair of pipes.
func (s *site) run(script string) (string, error) {
	var addresses []string
	for _, p := range s.running() {
		addresses = append(addresses, p.http)
	}
	cmd := shellCommand(s.dir, `ask() { echo "$@" >&3; read -r _ <&4; }
		restart_server() { ask restart "$1"; }
		stop_server() { ask stop "$1"; }
		start_server() { ask start "$1"; }
		`+script)
	requests, ask, err := os.Pipe()
	require.NoError(s.t, err)
	answers, answer, err := os.Pipe()
	require.NoError(s.t, err)
	var out output.Buffer
	cmd.Env, cmd.ExtraFiles = append(cmd.Env, "AUTOPILOT_ADDR="+strings.Join(addresses, ",")), []*os.File{ask, answers}
	cmd.Stdout, cmd.Stderr = &out, &out
	require.NoError(s.t, cmd.Start())
	defer requests.Close()
	defer answer.Close()
	require.NoError(s.t, errors.Join(ask.Close(), answers.Close()))
	for lines := bufio.NewScanner(requests); lines.Scan(); {
		verb, id, _ := strings.Cut(lines.Text(), " ")
		s.act(verb, id)
		_, err = answer.WriteString("\n")
		require.NoError(s.t, err)
	}
	err = cmd.Wait()
	return out.String(), err
}

func (s *site) act(verb, id string) {
	if verb == "start" {
		p := start(s.t, filepath.Join(s.dir, id), slices.Concat(s.args, []string{"--id", id}, joining(s.running()...))...)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.nodes[id] = p
		return
	}
	s.mu.Lock()
	p, broken := s.nodes[id], s.broken
	delete(s.nodes, id)
	s.asked, s.down = append(s.asked, verb+" "+id), s.down+1
	s.mostDown = max(s.mostDown, s.down)
	s.mu.Unlock()
	require.NotNil(s.t, p, "%s is down already", id)

	p.stop(syscall.SIGKILL)
	if verb == "stop" || broken {
		return
	}
	if s.livesFor == 0 {
		time.Sleep(time.Second)
	}
	p = p.again(joining(s.running()...)...)
	if s.livesFor > 0 {
		time.AfterFunc(s.livesFor, func() { p.signal(syscall.SIGKILL) })
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.nodes[id], s.down = p, s.down-1
}

func (s *site) must(script string) string {
	s.t.Helper()
	out, err := s.run(script)
	require.NoError(s.t, err, out)
	return out
}

func TestTwoRollingRestartsAtOnce(t *testing.T) {
	s := newSite(t, 3, "min_quorum: 3")
	forwards := scriptsIn(t, runbook, "Restart every server")[0]
	var scripts sync.WaitGroup
	for _, script := range []string{forwards, forwards, strings.Replace(forwards, "n1 n2 n3", "n3 n2 n1", 1)} {
		scripts.Go(func() { t.Run("script", func(*testing.T) { s.must(script) }) })
	}
	scripts.Wait()
	assert.Len(t, s.asked, 9)
	assert.Equal(t, 1, s.mostDown)
	assert.Empty(t, s.running()[0].healthy(3).Config.Reserved)
	s.readBack()
}

// The standbys take over, so that the cluster could spare one server after another.
func TestRollingRestartStopsAtAServerThatDoesNotComeBack(t *testing.T) {
	s := newSite(t, 5, "target_voters: 3")
	s.must("autopilot wait")
	s.broken = true
	out, err := s.run(strings.Replace(scriptsIn(t, runbook, "Restart every server")[0], "release $id --wait", "release $id --wait --timeout 6s", 1))
	require.EqualError(t, err, "exit status 2", out)
	assert.Contains(t, out, "not released: n1 is unhealthy")
	assert.Equal(t, []string{"restart n1"}, s.asked)
	s.readBack()
}

// The restart is over before the leader misses the server. The threshold is long so that this holds on a slow machine.
func TestRollingRestartStopsAtABuildThatDiesAfterSevenSeconds(t *testing.T) {
	s := newSite(t, 3, "server_stabilization_time: 10s, last_contact_threshold: 2s")
	s.must("autopilot wait; autopilot transfer n3; autopilot wait")
	s.livesFor = 7 * time.Second
	out, err := s.run(strings.Replace(scriptsIn(t, runbook, "Restart every server")[0], "release $id --wait", "release $id --wait --timeout 13s", 1))
	require.EqualError(t, err, "exit status 2", out)
	assert.Contains(t, out, "waiting: n1 is healthy, but not yet stable")
	assert.Contains(t, out, "not released: n1 is unhealthy")
	require.Equal(t, []string{"restart n1"}, s.asked)
	s.mu.Lock()
	delete(s.nodes, "n1")
	s.mu.Unlock()
	s.readBack()
}

func TestReplacingTheLeaderLeavesNoGhost(t *testing.T) {
	s := newSite(t, 3, "min_quorum: 3")
	s.must("autopilot wait; autopilot transfer n3")
	n4 := start(t, filepath.Join(s.dir, "n4"), slices.Concat(s.args, []string{"--id", "n4"}, joining(s.running()...))...)
	s.must(scriptsIn(t, runbook, "Replace a server")[0])
	assert.Equal(t, []raft.ServerID{"n1", "n2", "n4"}, n4.healthy(3).With(autopilot.Voter))

	n4.logs("EventMemberFailed: n3")
	s.must("autopilot transfer n4; autopilot wait")
	assert.Len(t, n4.healthy(3).Servers, 3)
	s.readBack()
}

func TestGrowingFromThreeToFive(t *testing.T) {
	s := newSite(t, 3, "min_quorum: 3")
	assert.Regexp(t, `voters +n1, n2, n3, n4, n5\n`, s.must(scriptsIn(t, runbook, "Grow a cluster")[0]))
	assert.Empty(t, s.running()[0].healthy(5).Risks)
	s.readBack()
}

func TestShrinkingFromFiveToThree(t *testing.T) {
	s := newSite(t, 5, "min_quorum: 5")
	s.must("autopilot wait; autopilot transfer n4")
	s.must(scriptsIn(t, runbook, "Shrink a cluster")[0])
	state := s.running()[0].healthy(3)
	assert.Empty(t, state.With(autopilot.NonVoter))
	assert.Empty(t, state.Risks)
	s.readBack()
}

func TestWalkthroughOfThreeZones(t *testing.T) {
	if !*procedures {
		t.Skip("it runs with -procedures")
	}
	require.NoError(t, buildCLI())
	built, err := exec.Command("go", "build", "-buildvcs=false", "-o", filepath.Join(programs, "kv"), ".").CombinedOutput()
	require.NoError(t, err, string(built))

	// No other test has these ports.
	script := strings.NewReplacer(":83", ":293", ":85", ":295").Replace(strings.Join(scriptsIn(t, "README.md", "Three zones"), "echo '== next'\n"))
	var out output.Buffer
	cmd := shellCommand(t.TempDir(), script+"wait")
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr, cmd.WaitDelay = &out, &out, &syscall.SysProcAttr{Setpgid: true}, time.Second
	require.NoError(t, cmd.Start())
	killAll := func() { _ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) } // they may have exited
	defer killAll()
	defer time.AfterFunc(3*time.Minute, killAll).Stop()
	require.NoError(t, cmd.Wait(), out.String())

	parts := strings.Split(out.String(), "== next\n")
	require.Len(t, parts, 3)
	assert.Regexp(t, `voters +a1, b1, c1\n +non-voters +a2, b2, c2\n`, parts[0])
	assert.NotContains(t, parts[0], "Risks")
	assert.Regexp(t, `! Risks\n +zone-holds-quorum .*\n +zone-down +in the zone c`, parts[1])
	assert.Regexp(t, `voters +a\d, b\d, c\d\n`, parts[2])
	assert.NotContains(t, parts[2], "! Risks")
	assert.Contains(t, parts[2], "a whole zone was down")
	assert.Contains(t, parts[2], "zone-down")
	t.Log(out.String())
}
