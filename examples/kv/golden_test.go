//go:build unix

package main

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/golden"
)

func TestGoldenHelp(t *testing.T) {
	t.Parallel()
	cmd := exec.Command(string(today), "--help")
	cmd.Env = append(os.Environ(), "KV_TEST_PROCESS=1", "COLUMNS=200")
	_, err := cmd.StdinPipe() // kv ends when that does
	require.NoError(t, err)
	help, err := cmd.Output()
	require.NoError(t, err)
	golden.Check(t, "help", string(help))
}

// The handlers that kv mounts have golden files of their own, so one path of each is enough.
func TestGoldenRoutes(t *testing.T) {
	t.Parallel()
	p := start(t, t.TempDir(), "--bootstrap").ready()
	eventually(t, "the first instances", func() bool {
		status, _ := p.do(http.MethodGet, "/instances/kv", "")
		return status != http.StatusServiceUnavailable
	})
	var text strings.Builder
	for _, request := range []string{
		"PUT /kv/key", "GET /kv/key", "DELETE /kv/key", "GET /livez", "GET /readyz", "GET /standing",
		"GET /metrics", "GET /instances/kv", "GET /v1/autopilot/state", "GET /", "POST /leave",
	} {
		method, path, _ := strings.Cut(request, " ")
		status, _ := p.do(method, path, "")
		fmt.Fprintf(&text, "%s: %d\n", request, status)
	}
	golden.Check(t, "routes", text.String())
}
