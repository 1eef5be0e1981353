//go:build unix

package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/operator"
)

func TestKeysOnAnyNode(t *testing.T) {
	t.Parallel()
	leader := start(t, t.TempDir(), "--bootstrap", "--advertise", "localhost")
	follower := start(t, t.TempDir(), "--join", leader.gossip, "--advertise", "localhost", "--read-replica")
	assert.Regexp(t, "^localhost:", follower.raft)
	follower.expect(http.StatusOK, "alive", "GET", "/livez", "")
	follower.expect(http.StatusServiceUnavailable, "not part of a cluster yet", "GET", "/readyz", "")
	follower.ready()

	big := strings.Repeat("x", 1<<20)
	for path, value := range map[string]string{"a": "1", "empty": "", "a//b/../c%3F%20é": "\x00\xff<script>", "big": big} {
		follower.expect(http.StatusNotFound, "no such key", "GET", "/kv/"+path, "")
		follower.expect(http.StatusNoContent, "", "PUT", "/kv/"+path, value)
		for _, p := range []*process{leader, follower} {
			status, got := p.do("GET", "/kv/"+path, "")
			assert.True(t, status == http.StatusOK && got == value, "%s: %d", path, status)
		}
	}
	follower.expect(http.StatusNoContent, "", "DELETE", "/kv/a", "")
	leader.expect(http.StatusNotFound, "", "GET", "/kv/a", "")

	follower.expect(http.StatusRequestEntityTooLarge, "1 MiB", "PUT", "/kv/a", big+"x")
	follower.expect(http.StatusMethodNotAllowed, "", "POST", "/kv/a", "")
	for _, key := range []string{"", "%ff", strings.Repeat("k", 1025)} {
		follower.expect(http.StatusBadRequest, "a key is", "PUT", "/kv/"+key, "")
	}

	leader.expect(http.StatusConflict, "no healthy voter", "POST", "/leave", "")
	follower.expect(http.StatusOK, "removed", "POST", "/leave", "")
	follower.expect(http.StatusServiceUnavailable, "has been removed", "GET", "/readyz", "")
}

func TestOperatorsDecisionsOutlastLeadersAndRestarts(t *testing.T) {
	t.Parallel()
	nodes := trio(t)
	client := func(p *process) operator.Client { return operator.Client{URL: "http://" + p.http, Token: token} }
	require.ErrorContains(t, operator.Client{URL: "http://" + nodes[0].http}.Pause(t.Context()), "permission denied")
	require.NoError(t, client(nodes[0]).Pause(t.Context()))
	require.NoError(t, client(nodes[1]).Drain(t.Context(), raft.ServerID(nodes[2].id)))

	for _, p := range nodes {
		p.stop(syscall.SIGKILL)
	}
	for i, p := range nodes {
		nodes[i] = p.again()
		assert.NotContains(t, p.log.String(), token)
	}
	var leader *process
	eventually(t, "the new leader has the Config", func() bool {
		status, err := client(nodes[0]).Status(t.Context())
		if err != nil || status.Notice != "" || !status.State.Config.Paused {
			return false
		}
		leader = nodes[slices.IndexFunc(nodes, func(p *process) bool { return p.id == string(status.State.Leader) })]
		return len(status.State.Config.Drained) == 1
	})
	leader.expect(http.StatusOK, "autopilot_paused 1", "GET", "/metrics", "")
	leader.expect(http.StatusOK, "<title>autopilot", "GET", "/ui", "")
	leader.expect(http.StatusOK, "<title>autopilot", "GET", "/", "")
}

func refuses(t *testing.T, why, dir string, args ...string) (log string) {
	t.Helper()
	p := today.spawn(t, dir, args...)
	select {
	case <-p.exited:
	case <-time.After(time.Minute):
		t.Fatalf("it runs, and should have said %q", why)
	}
	assert.False(t, p.cmd.ProcessState.Success())
	assert.Contains(t, p.log.String(), why)
	return p.log.String()
}

func TestNothingStartsASecondCluster(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	a := start(t, dir, "--bootstrap", "--id", "a").ready()
	a.expect(http.StatusNoContent, "", "PUT", "/kv/k", "v")
	refuses(t, "in use by another process", dir)

	b := start(t, t.TempDir(), "--bootstrap", "--join", a.gossip)
	b.logs("not bootstrapping")
	b.ready().expect(http.StatusOK, "v", "GET", "/kv/k", "")
	b.expect(http.StatusAccepted, "still a member", "POST", "/leave", "") // MinQuorum is 3
	b.stop(syscall.SIGKILL)
	a.stop(syscall.SIGTERM)
	assert.True(t, a.cmd.ProcessState.Success())

	refuses(t, `belongs to the server "a", not to "b"`, dir, "--bootstrap", "--id", "b")
	a = a.again()
	a.logs("not bootstrapping.*this server has state")
	a.stop(syscall.SIGKILL)

	write(t, dir, "node.json", `{"format": 2, "id": "a"}`)
	refuses(t, "has the format 2", dir)
	require.NoError(t, os.Remove(filepath.Join(dir, "node.json")))
	refuses(t, "no node.json", dir, "--bootstrap")
}

func TestBootstrapExpectWaitsForAgreement(t *testing.T) {
	t.Parallel()
	a := start(t, t.TempDir(), "--id", "a", "--bootstrap-expect", "2")
	start(t, t.TempDir(), "--id", "r", "--bootstrap-expect", "2", "--read-replica", "--join", a.gossip)
	a.logs("1 of 2 servers have met")
	start(t, t.TempDir(), "--id", "b", "--bootstrap-expect", "3", "--join", a.gossip)
	a.logs(`expects 3 servers, and this server 2`)
	a.expect(http.StatusServiceUnavailable, "not part of a cluster", "GET", "/readyz", "")
}

func TestAdvertiseTakesAnIPv6AddressWithOrWithoutBrackets(t *testing.T) {
	t.Parallel()
	for _, host := range []string{"::1", "[::1]"} {
		p := start(t, t.TempDir(), "--advertise", host)
		for _, address := range []string{p.raft, p.gossip, p.http} {
			assert.Regexp(t, `^"?\[::1\]:\d+"?$`, address) // the log may quote it
		}
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	refuses(t, "line 1: stale_grace: the duration 30 has no unit", dir, "--config", write(t, dir, "c.yaml", "stale_grace: 30"))
	refuses(t, "can't be used together", dir, "--bootstrap", "--bootstrap-expect", "3")
	refuses(t, "cannot --bootstrap", dir, "--bootstrap", "--read-replica")
	for _, host := range []string{"localhost:1", "[::1]:1", "[localhost]"} {
		refuses(t, "--advertise takes a host without a port", dir, "--advertise", host)
	}
	refuses(t, "the address to join", dir, "--join", "localhost")
	refuses(t, "not base64", dir, "--gossip-key", "?")
	refuses(t, "the other keys: key size", dir, "--gossip-key", "MDEyMzQ1Njc4OWFiY2RlZg==, c2hvcnQ=")
	refuses(t, "--weights: the passing weight must be from 1 to 65535, not 0", dir, "--weights", "0/7")
	refuses(t, "needs --dns", dir, "--dns-only-passing")
	refuses(t, "--dns: dnsserver: address 127.0.0.1: missing port", dir, "--dns", "127.0.0.1")
}

func TestRecoveryWithPeersJSON(t *testing.T) {
	t.Parallel()
	nodes := trio(t, "--config", write(t, t.TempDir(), "c.yaml", "server_stabilization_time: 1s"))
	survivor := nodes[0]
	survivor.expect(http.StatusNoContent, "", "PUT", "/kv/k", "v")
	for _, p := range nodes { // the write is certain to be on a majority only, and this must be on all
		eventually(t, "replication", func() bool {
			db, err := os.ReadFile(filepath.Join(p.dir, "raft.db"))
			return err == nil && strings.Contains(string(db), `"key":"k"`)
		})
	}
	nodes[1].stop(syscall.SIGKILL)
	nodes[2].stop(syscall.SIGKILL)
	eventually(t, "the quorum is lost", func() bool {
		_, reason := survivor.do("GET", "/readyz", "")
		return strings.Contains(reason, "no leader")
	})
	survivor.stop(syscall.SIGTERM)

	const peers = `[{"id": %q, "address": %q}]`
	write(t, survivor.dir, "peers.json", fmt.Sprintf(peers, "typo", survivor.raft))
	refuses(t, "does not name this server", survivor.dir)
	right := fmt.Sprintf(`the file must read [{"id":%q,"address":%q}]`, survivor.id, survivor.raft)
	for text, why := range map[string]string{
		`["127.0.0.1:8310", "127.0.0.1:8320"]`: "a list of addresses",
		`{"id": "n1"}`:                         "cannot be read",
		fmt.Sprintf(`[{"id": %q, "address": "a:1"}, {"id": "b", "address": "b:1"}]`, survivor.id): "names other servers too",
		fmt.Sprintf(`[{"id": %q, "address": "a:1", "non_voter": true}]`, survivor.id):             "an address and a vote",
	} {
		write(t, survivor.dir, "peers.json", text)
		assert.Contains(t, refuses(t, why, survivor.dir, "--raft", survivor.raft), right)
	}
	file := write(t, survivor.dir, "peers.json", fmt.Sprintf(peers, survivor.id, survivor.raft))
	survivor = survivor.again().ready()
	assert.NoFileExists(t, file)
	survivor.expect(http.StatusOK, "v", "GET", "/kv/k", "")

	// The newcomer gets the data, and the Config, by the snapshot that recovery made.
	newcomer := start(t, t.TempDir(), "--join", survivor.gossip).ready()
	survivor.logs("action=promote id=" + newcomer.id + " reason")
	survivor.stop(syscall.SIGTERM)
	survivor.again().ready()
	newcomer.expect(http.StatusOK, "v", "GET", "/kv/k", "")
}

func TestStoredFormatsOfALaterVersionAreRefused(t *testing.T) {
	f := newFSM()
	assert.PanicsWithValue(t, "kv: log entry 7: it has the format 2, and this kv reads only 1", func() {
		f.Apply(&raft.Log{Index: 7, Data: []byte(`{"format": 2, "op": "put", "key": "k"}`)})
	})
	assert.ErrorContains(t, f.Restore(io.NopCloser(strings.NewReader(`{"format": 2}`))), "the snapshot has the format 2")
}

const secret = "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="

func TestWithASecretKeysNeedTheToken(t *testing.T) {
	t.Parallel()
	nodes := trio(t, "--secret", secret)
	for _, p := range nodes {
		p.expect(http.StatusNoContent, "", "PUT", "/kv/a", p.id)
		for _, path := range []string{"/kv/a", "/instances/kv", "/metrics"} {
			resp, err := web.Get("http://" + p.http + path)
			require.NoError(t, err)
			resp.Body.Close()
			assert.Equal(t, http.StatusForbidden, resp.StatusCode, path)
			waitFor(t, func(c *assert.CollectT) { // the instances come with the leader's first State
				status, reply := p.do("GET", path, "")
				require.Equal(c, http.StatusOK, status, reply)
			})
		}
	}
	start(t, t.TempDir(), "--join", nodes[0].gossip).logs("cannot join yet")
}

// Each sends all of a value but its last byte.
func TestSlowUploadsTakeBoundedMemory(t *testing.T) {
	if racy.Detector || runtime.GOOS != "linux" {
		t.Skip("it reads the peak of memory from /proc, which the race detector multiplies")
	}
	t.Parallel()
	p := start(t, t.TempDir(), "--bootstrap").ready()
	request := fmt.Appendf(nil, "PUT /kv/slow HTTP/1.1\r\nHost: %s\r\nContent-Length: %d\r\n\r\n%s", p.http, maxValue, make([]byte, maxValue-1))
	answers := make(chan string, 300)
	for range cap(answers) {
		conn, err := net.Dial("tcp", p.http)
		require.NoError(t, err)
		defer conn.Close()
		go func() {
			_, _ = conn.Write(request) // it may be refused half way
			line, _ := bufio.NewReader(conn).ReadString('\n')
			answers <- line
		}()
	}
	p.expect(http.StatusNoContent, "", "PUT", "/kv/small", "it is not held up")
	for range cap(answers) {
		assert.Regexp(t, "^$| 503 | 408 ", <-answers)
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	require.NoError(t, err)
	peak, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	require.NoError(t, err)
	t.Logf("the peak is %d MiB", peak>>10)
	assert.Less(t, peak>>10, 150)
}
