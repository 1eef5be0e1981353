package main

import (
	"encoding/pem"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/served"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"autopilot": main}) }

type liveKey struct{}

type live struct {
	cluster *cluster.Cluster
	nodes   *served.Servers
}

// setUp gives a script a live cluster of a, b, c and d. a leads, and the script talks to b.
func setUp(e *testscript.Env) error {
	t := e.T().(testing.TB)
	c := cluster.Start(t, cluster.Options{
		Servers: cluster.Servers("a", "b", "c", "d"),
		Config: func(c *autopilot.Config) {
			c.ServerStabilizationTime, c.LastContactThreshold = 200*time.Millisecond, time.Second
		},
	})
	healthy := func(s autopilot.State) bool { return s.Healthy }
	c.Wait(time.Minute, healthy)
	if err := c.Leader().Autopilot.Transfer(t.Context(), "a"); err != nil {
		return err
	}
	c.Wait(time.Minute, healthy)
	nodes := served.Serve(t, c, operator.Options{Authorize: operator.TokenForChanges("s3cret")})
	secure := httptest.NewTLSServer(nodes.Of("b").Config.Handler)
	t.Cleanup(secure.Close)

	e.Values[liveKey{}] = live{c, nodes}
	e.Setenv("AUTOPILOT_ADDR", nodes.Of("b").URL)
	e.Setenv("AUTOPILOT_TOKEN", "s3cret")
	e.Setenv("TLS_ADDR", secure.Listener.Addr().String())
	e.Setenv("GORACE", "atexit_sleep_ms=0")
	return os.WriteFile(filepath.Join(e.WorkDir, "ca.pem"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600)
}

func TestScripts(t *testing.T) {
	node := func(do func(live, raft.ServerID)) func(*testscript.TestScript, bool, []string) {
		return func(ts *testscript.TestScript, _ bool, ids []string) {
			for _, id := range ids {
				do(ts.Value(liveKey{}).(live), raft.ServerID(id))
			}
		}
	}
	testscript.Run(t, testscript.Params{Dir: "testdata/script", Setup: setUp, Cmds: map[string]func(*testscript.TestScript, bool, []string){
		// crash returns once the leader has noticed, and halt at once.
		"crash": node(func(l live, id raft.ServerID) {
			l.cluster.Kill(id)
			l.cluster.Wait(time.Minute, func(s autopilot.State) bool { srv, _ := s.Server(id); return !srv.Answering })
		}),
		"fail":    node(func(l live, id raft.ServerID) { l.cluster.List.SetStatus(autopilot.StatusFailed, id) }),
		"halt":    node(func(l live, id raft.ServerID) { l.cluster.Kill(id); l.nodes.Stop(id) }),
		"restart": node(func(l live, id raft.ServerID) { l.cluster.Restart(id) }),
		"status": func(ts *testscript.TestScript, _ bool, args []string) { // status N ARGS... checks the exit status
			err := ts.Exec("autopilot", args[1:]...)
			if err == nil || err.Error() != "exit status "+args[0] {
				ts.Fatalf("got %v, want exit status %s", err, args[0])
			}
		},
	}})
}
