// Package surface guards what users rely on and apidiff cannot see: flags, routes, JSON fields and
// metrics. A package's TestSurface derives these facts from its code, and Check compares them with
// the record in its testdata.
package surface

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Check fails the test unless the facts are the lines of testdata/surface.txt. With RECORD_SURFACE
// set, as by .ci/api --record, it takes in new facts. It never lets one go.
func Check(t *testing.T, facts []string) {
	t.Helper()
	if t.Failed() { // the facts may be wrong, and what is recorded stays for good
		return
	}
	require.NotEmpty(t, facts)
	added, err := compare("testdata/surface.txt", facts, os.Getenv("RECORD_SURFACE") != "")
	if err != nil {
		t.Fatal(err)
	}
	for _, fact := range added {
		t.Log("recorded:", fact)
	}
}

func compare(path string, facts []string, record bool) (added []string, err error) {
	text, err := os.ReadFile(path)
	if err != nil { // not made anew, which would take in any break
		return nil, fmt.Errorf("reading the record, which for a new package is an empty file: %w", err)
	}
	recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	facts = sorted(facts)
	gone, added := without(recorded, facts), without(facts, recorded)
	switch {
	case len(gone) > 0:
		return nil, fmt.Errorf("this would break those who rely on %s:%s%s", path, list("gone", gone), list("new", added))
	case len(added) == 0:
		return nil, nil
	case !record:
		return nil, fmt.Errorf("if these are to be kept for good, run .ci/api --record and commit %s:%s", path, list("new", added))
	}
	return added, os.WriteFile(path, []byte(strings.Join(facts, "\n")+"\n"), 0o644)
}

func sorted(lines []string) []string { return slices.Compact(slices.Sorted(slices.Values(lines))) }

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}

func list(label string, lines []string) string {
	var b strings.Builder
	for _, line := range lines {
		fmt.Fprintf(&b, "\n%-4s  %s", label, line)
	}
	return b.String()
}
