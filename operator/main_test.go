package operator_test

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/served"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestMain(m *testing.M) {
	// The tests spend most of their time waiting for a real clock. A -parallel that is given still counts.
	_ = flag.Set("test.parallel", fmt.Sprint(max(4, runtime.GOMAXPROCS(0))))
	goleak.VerifyTestMain(m)
}

const token = "s3cret"

// live is a cluster in real time, led by its first server, with a Handler on each node.
type live struct {
	*cluster.Cluster
	*served.Servers
	t *testing.T
}

func start(t *testing.T, o operator.Options, servers ...autopilot.Server) live {
	t.Helper()
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Servers: servers, Pipes: true, Config: func(c *autopilot.Config) { c.ServerStabilizationTime = 0 }})
	first := c.Nodes()[0].ID
	c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
	require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), first))
	c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
	return live{c, served.Serve(t, c, o), t}
}

var guarded = operator.Options{Authorize: operator.TokenForChanges(token)}

func (l live) client(id raft.ServerID) operator.Client {
	return operator.Client{URL: l.Of(id).URL, Token: token}
}

// ask sends a request such as "GET /ui" with the token and any further headers, and returns the status and the body.
func ask(t *testing.T, base, request, body string, headers ...string) string {
	t.Helper()
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(context.Background(), method, base+path, strings.NewReader(body))
	require.NoError(t, err)
	req.Header.Set("X-Vault-Token", token)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Set(name, value)
	}
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return fmt.Sprint(resp.StatusCode, " ", strings.TrimSpace(string(text)))
}

func eventually(t *testing.T, met func() bool) {
	t.Helper()
	require.Eventually(t, met, 30*time.Second, 20*time.Millisecond)
}
