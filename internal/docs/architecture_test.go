package docs_test

import (
	"go/types"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/surface"
)

const architecture = "docs/architecture.md"

// A stage is a row of the architecture's table of the root.
type stage struct {
	name string
	row  int
	pure bool
}

func glob(t *testing.T, pattern string) []string {
	files, err := filepath.Glob(pattern)
	require.NoError(t, err)
	return files
}

// stagesByFile reads the table, which must have every source file of the root once.
func stagesByFile(t *testing.T) map[string]stage {
	_, table, _ := strings.Cut(contents(t, architecture), "| stage | files | job |")
	table, _, _ = strings.Cut(table, "\n\n")
	stages := map[string]stage{}
	for row, cells := range regexp.MustCompile(`(?m)^\| (\w+) \| (.*?) \| (.*) \|$`).FindAllStringSubmatch(table, -1) {
		for _, pattern := range matches("`(.*?)`", cells[2]) {
			for _, file := range glob(t, pattern) {
				require.NotContains(t, stages, file, "it is in two stages")
				stages[file] = stage{cells[1], row, strings.HasSuffix(cells[3], "Pure.")}
			}
		}
	}
	for _, file := range glob(t, "*.go") {
		if _, found := stages[file]; !found && !strings.HasSuffix(file, "_test.go") {
			t.Fatalf("%s is in no stage of %s", file, architecture)
		}
	}
	return stages
}

func TestEachStageUsesOnlyTheStagesBeforeIt(t *testing.T) {
	stages, between := stagesByFile(t), 0
	for _, r := range surface.Load(t, ".").References() {
		user, used := stages[filepath.Base(r.At.Filename)], stages[filepath.Base(r.DeclaredIn)]
		if r.DeclaredIn != "" && used != user {
			between++
			assert.Less(t, used.row, user.row, "%s: %s uses %s, of the later stage %s", r.At, user.name, r.Object.Name(), used.name)
		}
		if user.pure {
			assert.False(t, used.name == "memory" || hasEffects(r.Object), "%s: %s is pure, and uses %s", r.At, user.name, r.Object)
		}
	}
	assert.Positive(t, between)
}

// hasEffects reports whether a name from another package is of the clock, of goroutines or of the root's mechanism.
func hasEffects(object types.Object) bool {
	if object.Pkg() == nil {
		return false
	}
	if f, ok := object.(*types.Func); ok && slices.Contains([]string{"time.Now", "time.Since", "time.Until", "time.Sleep"}, f.FullName()) {
		return true
	}
	return slices.Contains([]string{"context", "sync", "atomic", "rand", "os", "hclog", "raftops", "contact", "call", "signal"}, object.Pkg().Name())
}

func TestArchitectureNamesWhatIsThere(t *testing.T) {
	page := contents(t, architecture)
	for _, file := range matches("`([\\w/*]+\\.go)`", page) {
		assert.NotEmpty(t, glob(t, file), file)
	}
	for _, folder := range glob(t, "internal/*") {
		assert.Contains(t, page, "`"+filepath.Base(folder)+"`")
	}
	for _, file := range []string{"execute_attempt.go", "memory_removal.go"} {
		phases := matches(`"([\w-]+)"[,}]`, contents(t, file))
		require.NotEmpty(t, phases, file)
		for _, phase := range phases[1:] { // the first is that nothing is under way
			assert.Contains(t, page, "| `"+phase+"` |")
		}
	}
}
