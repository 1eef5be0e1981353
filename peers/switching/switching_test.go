// Package switching checks that a program moves from hashicorp/raft-autopilot to compat by its import
// line. The program is in this package's other files. It runs as it is, and once more built with
// that line changed. To see what each library does:
//
//	go test -v ./switching
package switching

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/racy"
)

const (
	ours   = "github.com/autopilot/autopilot/compat"
	theirs = "github.com/hashicorp/raft-autopilot"
)

// A scenario runs in virtual time, and describes how it came out. What follows " | " is shown, and
// not compared.
type scenario struct {
	name string
	want string
	run  func(*testing.T) string
}

// scenarioVariable tells the build against the peer which one scenario to run.
const scenarioVariable = "SWITCHING_SCENARIO"

func TestOneProgramOnBothLibraries(t *testing.T) {
	all, ofPeer := slices.Concat(ordinary, habits(), readings()), map[string]string{}
	for _, s := range all {
		ofPeer[s.name] = s.want
	}
	for _, d := range differences {
		all, ofPeer[d.name] = append(all, d.scenario), d.peer
	}
	all = append(all, faults...)
	if name := os.Getenv(scenarioVariable); name != "" {
		s := all[slices.IndexFunc(all, func(s scenario) bool { return s.name == name })]
		synctest.Test(t, func(t *testing.T) {
			fmt.Printf("outcome: %s\n", s.run(t))
			os.Exit(0) // the peer may be in no state to stop
		})
	}

	peer := buildAgainstPeer(t)
	for _, s := range all {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			var got string
			synctest.Test(t, func(t *testing.T) { got = s.run(t) })
			assert.Equal(t, s.want, compared(got), "compat")
			want, asserted := ofPeer[s.name]
			outcome, broke := runPeer(t, peer, s.name)
			for tries := 1; asserted && broke && tries < 5; tries++ { // its own races come and go
				outcome, broke = runPeer(t, peer, s.name)
			}
			t.Logf("%s\ncompat: %s\n  peer: %s", s.name, got, outcome)
			if asserted {
				assert.Equal(t, want, compared(outcome), "the peer")
			}
		})
	}
}

func compared(outcome string) string {
	outcome, _, _ = strings.Cut(outcome, " | ")
	return outcome
}

// buildAgainstPeer compiles this package with the import line changed, and nothing else.
func buildAgainstPeer(t *testing.T) (binary string) {
	files, err := filepath.Glob("*.go")
	require.NoError(t, err)
	dir, replace := t.TempDir(), map[string]string{}
	line := func(path string) []byte { return []byte("\n\t" + strconv.Quote(path) + "\n") }
	for _, file := range files {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		replace[file] = filepath.Join(dir, file)
		require.NoError(t, os.WriteFile(replace[file], bytes.Replace(source, line(ours), line(theirs), 1), 0o600))
	}
	overlay, err := json.Marshal(struct{ Replace map[string]string }{replace})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "overlay.json"), overlay, 0o600))

	flag, binary := "-overlay="+filepath.Join(dir, "overlay.json"), filepath.Join(dir, "peer.test")
	imports := goTool(t, "list", flag, "-f={{.TestImports}}")
	require.Contains(t, imports, theirs)
	require.NotContains(t, imports, ours)
	goTool(t, "test", flag, "-vet=off", "-c", "-o="+binary)
	return binary
}

// goTool builds as this test was built, so that it finds everything in the cache.
func goTool(t *testing.T, verb string, args ...string) string {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "go", append([]string{verb, fmt.Sprint("-race=", racy.Detector)}, args...)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return string(out)
}

// runPeer uses a process of its own, and reports whether a race or a deadlock kept it from an outcome.
func runPeer(t *testing.T, binary, name string) (outcome string, broke bool) {
	limit := time.Minute
	if name == deadlocks {
		limit = 3 * time.Second
	}
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	cmd := exec.CommandContext(ctx, binary, "-test.run=^TestOneProgramOnBothLibraries$", "-test.timeout=2m")
	cmd.Env = append(os.Environ(), scenarioVariable+"="+name, "GORACE=atexit_sleep_ms=0")
	out, err := cmd.CombinedOutput()
	if m := regexp.MustCompile(`(?m)^outcome: (.*)$`).FindSubmatch(out); m != nil {
		return string(m[1]), false
	}
	if ctx.Err() != nil {
		return fmt.Sprint("no outcome within ", limit), true
	}
	return fmt.Sprintf("%v\n%s", err, out), regexp.MustCompile("DATA RACE|concurrent map").Match(out)
}
