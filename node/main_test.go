package node_test

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/output"
	"github.com/autopilot/autopilot/internal/testkit/ports"
	"github.com/autopilot/autopilot/node"
	"github.com/autopilot/autopilot/operator"
)

func TestMain(m *testing.M) {
	// The tests spend most of their time waiting for a real clock. A -parallel that is given still counts.
	_ = flag.Set("test.parallel", fmt.Sprint(max(6, runtime.GOMAXPROCS(0))))
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/hashicorp/memberlist.(*Memberlist).probeNode")) // it waits out a last ping
}

const token = "s3cret"

var (
	free                = ports.Range{First: 28000}
	secret, otherSecret = []byte("0123456789abcdef0123456789abcdef"), []byte("fedcba9876543210fedcba9876543210")
)

// A journal is an FSM that keeps every write. Like most, it panics at a command that it does not know.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (j *journal) Apply(l *raft.Log) any {
	line, known := strings.CutPrefix(string(l.Data), "write ")
	if !known {
		panic(fmt.Sprintf("unknown command %q", l.Data))
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, line)
	return len(j.lines)
}

func (j *journal) all() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.lines)
}

func (j *journal) Snapshot() (raft.FSMSnapshot, error) { return lines(j.all()), nil }

func (j *journal) Restore(from io.ReadCloser) error {
	var restored []string
	if err := json.NewDecoder(from).Decode(&restored); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = restored
	return nil
}

type lines []string

func (l lines) Persist(sink raft.SnapshotSink) error { return json.NewEncoder(sink).Encode(l) }
func (lines) Release()                               {}

func quickRaft() *raft.Config {
	c := raft.DefaultConfig()
	c.HeartbeatTimeout, c.ElectionTimeout, c.LeaderLeaseTimeout = 500*time.Millisecond, 500*time.Millisecond, 500*time.Millisecond
	return c
}

func quickConfig() *autopilot.Config {
	c := autopilot.DefaultConfig()
	c.ServerStabilizationTime, c.LastContactThreshold = 100*time.Millisecond, 500*time.Millisecond
	return &c
}

// A server is one run of a program on node. It takes writes at POST /write.
type server struct {
	*node.Node
	t       *testing.T
	options node.Options
	journal *journal
	log     *output.Buffer
	web     *httptest.Server
}

// optionsFor returns those of n servers, named a, b and so on, that are to form a cluster.
func optionsFor(t *testing.T, n int, edits ...func(*node.Options)) []node.Options {
	all, addresses := make([]node.Options, n), make([]string, n)
	for i := range all {
		addresses[i] = free.Next()
	}
	for i := range all {
		all[i] = node.Options{
			Dir: t.TempDir(), ID: raft.ServerID(rune('a' + i)), Address: addresses[i], Join: addresses, Expect: n, Secret: secret,
			Token: token, Raft: quickRaft(), Config: quickConfig(),
		}
		for _, edit := range edits {
			edit(&all[i])
		}
	}
	return all
}

func start(t *testing.T, o node.Options) *server {
	t.Helper()
	s := &server{t: t, options: o, journal: new(journal), log: new(output.Buffer)}
	if o.FSM == nil {
		o.FSM = s.journal
	}
	o.Logger = slog.New(slog.NewTextHandler(s.log, nil))
	var err error
	s.Node, err = node.Start(t.Context(), o)
	require.NoError(t, err)
	mux := http.NewServeMux()
	mux.Handle("/", s.Handler())
	mux.Handle("POST /write", s.Protect(s.OnLeader("write", func(w http.ResponseWriter, r *http.Request) error {
		line, _ := io.ReadAll(r.Body) // it is in memory
		err := node.Await(r.Context(), s.Raft().Apply(append([]byte("write "), line...), time.Second))
		if err == nil {
			_, _ = fmt.Fprint(w, s.ID())
		}
		return err
	})))
	s.web = httptest.NewServer(mux)
	t.Cleanup(func() {
		s.stop()
		if text := s.log.String(); t.Failed() {
			t.Logf("%s ends with:\n%s", s.ID(), text[max(0, len(text)-3000):])
		}
	})
	return s
}

func (s *server) stop() {
	_ = s.Close(context.Background()) // a test that cares has asked before
	s.web.Close()
}

func (s *server) restart(edits ...func(*node.Options)) *server {
	s.t.Helper()
	s.stop()
	for _, edit := range edits {
		edit(&s.options)
	}
	return start(s.t, s.options)
}

func (s *server) client() operator.Client {
	return operator.Client{URL: s.web.URL, Token: token, HTTP: s.web.Client()}
}

// ask sends a request such as "GET /ui" with the token and any further headers, and returns the status and the body.
func (s *server) ask(request, body string, headers ...string) string {
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(context.Background(), method, s.web.URL+path, strings.NewReader(body))
	if err != nil {
		return err.Error()
	}
	req.Header.Set("Authorization", "Bearer "+token)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Set(name, value)
	}
	req.Host = req.Header.Get("Host")
	resp, err := s.web.Client().Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, " ", strings.TrimSpace(string(text)))
}

// write repeats a write until it is acknowledged.
func (s *server) write(line string) {
	s.t.Helper()
	eventually(s.t, "a write of "+line, func() bool { return strings.HasPrefix(s.ask("POST /write", line), "200") })
}

func (s *server) has(lines ...string) {
	s.t.Helper()
	eventually(s.t, fmt.Sprint(s.ID(), " has every acknowledged write"), func() bool {
		stored := map[string]bool{}
		for _, line := range s.journal.all() {
			stored[line] = true
		}
		return !slices.ContainsFunc(lines, func(line string) bool { return !stored[line] })
	})
}

func (s *server) logs(text string) {
	s.t.Helper()
	eventually(s.t, "the log has "+text, func() bool { return strings.Contains(s.log.String(), text) })
}

// sees waits until the leader's State, as this server gives it, meets a condition.
func (s *server) sees(what string, met func(autopilot.State) bool) (state autopilot.State) {
	s.t.Helper()
	eventually(s.t, what, func() bool {
		status, err := s.client().Status(s.t.Context())
		if err != nil || status.Notice != "" {
			return false
		}
		state = *status.State
		return met(state)
	})
	return state
}

func (s *server) seesVoters(n int) autopilot.State {
	s.t.Helper()
	return s.sees(fmt.Sprint(n, " healthy voters"), func(s autopilot.State) bool {
		return s.Healthy && s.Problem == "" && len(s.Servers) == n && len(s.With(autopilot.Voter)) == n
	})
}

func (s *server) pause() {
	s.t.Helper()
	eventually(s.t, "a pause", func() bool { return s.client().Pause(s.t.Context()) == nil })
}

// form starts a cluster, and waits until it is healthy.
func form(t *testing.T, all []node.Options) (servers []*server) {
	t.Helper()
	for _, o := range all {
		servers = append(servers, start(t, o))
	}
	for _, s := range servers {
		s.seesVoters(len(all))
	}
	return servers
}

func trio(t *testing.T, edits ...func(*node.Options)) []*server {
	t.Helper()
	return form(t, optionsFor(t, 3, edits...))
}

// byRole returns the leader first.
func byRole(servers []*server) []*server {
	leader := servers[0].sees("a leader", func(autopilot.State) bool { return true }).Leader
	i := slices.IndexFunc(servers, func(s *server) bool { return s.ID() == leader })
	return slices.Concat(servers[i:], servers[:i])
}

// roll restarts one server at a time with other options, and writes through each.
func roll(servers []*server, edit func(*node.Options)) (written []string) {
	for i := range servers {
		servers[i] = servers[i].restart(edit)
		servers[i].seesVoters(len(servers))
		written = append(written, fmt.Sprint("after a restart ", time.Now()))
		servers[i].write(written[i])
	}
	return written
}

func eventually(t *testing.T, what string, met func() bool) {
	t.Helper()
	for end := time.Now().Add(*patience); !met(); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(end), "waited in vain: %s", what)
	}
}

var patience = flag.Duration("patience", time.Minute, "how long a test waits for a condition")
