//go:build unix

package main

import (
	"archive/zip"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/racy"
)

// released is the commit of the last release.
const released = "ab7cb9a60e3c569c611f82532b797708c464f270"

// exitWithTest does for the released kv what TestMain does for today's.
const exitWithTest = `package main

import ("io"; "os")

func init() { go func() { io.Copy(io.Discard, os.Stdin); os.Exit(3) }() }
`

// buildReleased builds kv as it was released.
func buildReleased(t *testing.T) binary {
	t.Helper()
	in := func(dir, name string, args ...string) error {
		cmd := exec.CommandContext(t.Context(), name, args...)
		cmd.Dir = dir
		cmd.Env = append(cmd.Environ(), "GOWORK=off")
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", cmd, err, out)
		}
		return nil
	}
	if err := in("../..", "git", "cat-file", "-e", released+"^{commit}"); err != nil {
		why := fmt.Sprintf("git does not have the released commit, as in a module zip or a shallow clone: %v", err)
		require.Empty(t, os.Getenv("CI"), why)
		t.Skip(why)
	}

	dir := t.TempDir()
	archive, tree, program := filepath.Join(dir, "tree.zip"), filepath.Join(dir, "tree"), filepath.Join(dir, "kv")
	require.NoError(t, in("../..", "git", "archive", "-o", archive, released))
	files, err := zip.OpenReader(archive)
	require.NoError(t, err)
	defer files.Close()
	require.NoError(t, os.CopyFS(tree, files))
	write(t, tree, "examples/kv/exit_with_test_process.go", exitWithTest)
	// With the test's own flags, the dependencies are in the build cache already. The module's own
	// packages are not, and compile faster unoptimized.
	require.NoError(t, in(tree, "go", "build", fmt.Sprint("-race=", racy.Detector), "-gcflags=./...=-N -l", "-ldflags=-s -w",
		"-buildvcs=false", "-o", program, "./examples/kv"))
	return binary(program)
}
