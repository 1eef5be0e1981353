//go:build unix

package main

import (
	"context"
	"flag"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/output"
	"github.com/autopilot/autopilot/internal/testkit/ports"
)

// TestMain makes the test binary a kv server when a test starts it as one.
func TestMain(m *testing.M) {
	if os.Getenv("KV_TEST_PROCESS") == "" {
		var err error
		programs, err = os.MkdirTemp("", "kv-test")
		if err != nil {
			panic(err)
		}
		defer os.RemoveAll(programs)
		// The tests spend most of their time waiting for a real clock. A -parallel that is given still counts.
		_ = flag.Set("test.parallel", strconv.Itoa(max(4, runtime.GOMAXPROCS(0))))
		m.Run()
		return
	}
	go func() { // it must not outlive the test
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(3)
	}()
	useFailingDisk()
	main()
}

const token = "s3cret"

// A process is one run of kv.
type process struct {
	t      *testing.T
	cmd    *exec.Cmd
	log    output.Buffer
	exited chan struct{}

	dir                    string
	args                   []string
	id, raft, gossip, http string
}

// A binary is the path of a kv program.
type binary string

var (
	today = binary(os.Args[0])
	free  = ports.Range{First: 20000}
)

// spawn runs kv on free loopback ports, unless args name others.
func (b binary) spawn(t *testing.T, dir string, args ...string) *process {
	t.Helper()
	p := &process{t: t, dir: dir, args: args, exited: make(chan struct{})}
	p.cmd = exec.Command(string(b), slices.Concat([]string{"--data", dir, "--raft", free.Next(), "--gossip", free.Next(), "--http", free.Next()}, args)...)
	p.cmd.Env, p.cmd.Stderr = append(os.Environ(), "KV_TEST_PROCESS=1", "AUTOPILOT_TOKEN="+token, "GORACE=atexit_sleep_ms=0"), &p.log
	_, err := p.cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, p.cmd.Start())
	go func() {
		_ = p.cmd.Wait() // tests read ProcessState
		close(p.exited)
	}()
	t.Cleanup(func() {
		p.stop(syscall.SIGKILL)
		for _, report := range strings.Split(p.log.String(), "WARNING: DATA RACE")[1:] {
			// Raft's own race at a change of address is not kv's; see internal/testkit/racy.
			report, _, _ = strings.Cut(report, "Goroutine ")
			require.Regexp(t, `[Ww]rite at .*\n.*raft.\(\*Raft\).startStopReplication`, report)
		}
		if t.Failed() {
			t.Logf("%s at %s:\n%s", p.id, p.raft, strings.Join(p.lines(`kv: |autopilot|entering|panic|serf: Event`), "\n"))
		}
	})
	return p
}

var startedLine = regexp.MustCompile(`started: id=(\S+) raft=(\S+) gossip=(\S+) http=(\S+)`)

func start(t *testing.T, dir string, args ...string) *process {
	t.Helper()
	return today.start(t, dir, args...)
}

// start runs kv and waits until it listens.
func (b binary) start(t *testing.T, dir string, args ...string) *process {
	t.Helper()
	p := b.spawn(t, dir, args...)
	p.logs(startedLine.String())
	m := startedLine.FindStringSubmatch(p.log.String())
	p.id, p.raft, p.gossip, p.http = m[1], m[2], m[3], m[4]
	return p
}

// again starts today's kv with the folder and the addresses of a process that has stopped.
func (p *process) again(args ...string) *process {
	p.t.Helper()
	return start(p.t, p.dir, slices.Concat(p.args, []string{"--raft", p.raft, "--gossip", p.gossip, "--http", p.http}, args)...)
}

func (p *process) signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) } // it may have exited

func (p *process) stop(s syscall.Signal) {
	p.signal(s)
	<-p.exited
}

func (p *process) lines(pattern string) []string {
	return regexp.MustCompile(`.*(?:`+pattern+`).*`).FindAllString(p.log.String(), -1)
}

func (p *process) logs(pattern string) {
	p.t.Helper()
	eventually(p.t, "the log has "+pattern, func() bool { return len(p.lines(pattern)) > 0 })
}

func (p *process) ready() *process {
	p.t.Helper()
	eventually(p.t, p.id+" is ready", func() bool { status, _ := p.do("GET", "/readyz", ""); return status == http.StatusOK })
	return p
}

func eventually(t *testing.T, what string, met func() bool) {
	t.Helper()
	require.Eventually(t, met, 60*time.Second, 50*time.Millisecond, what)
}

var web = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 16}}

func (p *process) do(method, path, body string) (status int, reply string) {
	return p.within(20*time.Second, method, path, body)
}

// within returns the status 0 and the error if there is no reply.
func (p *process) within(timeout time.Duration, method, path, body string) (status int, reply string) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, "http://"+p.http+path, strings.NewReader(body))
	if err != nil {
		return 0, err.Error()
	}
	req.Header.Set("Authorization", "Bearer "+token)
	resp, err := web.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		return 0, err.Error()
	}
	return resp.StatusCode, string(text)
}

func (p *process) expect(status int, contains, method, path, body string) {
	p.t.Helper()
	got, reply := p.do(method, path, body)
	require.Equal(p.t, status, got, reply)
	require.Contains(p.t, reply, contains)
}

func write(t *testing.T, dir, name, text string) string {
	path := filepath.Join(dir, name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func trio(t *testing.T, args ...string) []*process { return today.trio(t, args...) }

// trio starts a cluster of three with --bootstrap-expect, and waits until all are ready.
func (b binary) trio(t *testing.T, args ...string) []*process {
	args = append([]string{"--bootstrap-expect", "3"}, args...)
	first := b.start(t, t.TempDir(), args...)
	args = append(args, "--join", first.gossip)
	nodes := []*process{first, b.start(t, t.TempDir(), args...), b.start(t, t.TempDir(), args...)}
	for _, p := range nodes {
		p.ready()
	}
	return nodes
}
