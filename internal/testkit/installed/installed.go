// Package installed runs other projects' programs in tests.
package installed

import (
	"bytes"
	"net"
	"os"
	"os/exec"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

// Program returns the path of a program. Without it the test is skipped, or fails if $CI is set.
func Program(t *testing.T, name string) string {
	t.Helper()
	for _, candidate := range []string{name, "/usr/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	require.Empty(t, os.Getenv("CI"), "%s is not on PATH", name)
	t.Skipf("%s is not on PATH", name)
	return ""
}

// Start runs a server until the test ends, and shows its output if the test has failed.
func Start(t *testing.T, server *exec.Cmd) {
	t.Helper()
	var output bytes.Buffer
	server.Stdout, server.Stderr = &output, &output
	require.NoError(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Kill() // the test may have done so
		_ = server.Wait()
		if t.Failed() {
			t.Logf("%s ends with:\n%s", server, output.Bytes()[max(0, output.Len()-2000):])
		}
	})
}

// FreePorts returns ports of loopback that were free for TCP a moment ago.
func FreePorts(t *testing.T, n int) (ports []string) {
	t.Helper()
	for range n {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()
		ports = append(ports, strconv.Itoa(l.Addr().(*net.TCPAddr).Port))
	}
	return ports
}
