package docs_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const architecture = "contributing/architecture.md"

func glob(t *testing.T, pattern string) []string {
	files, err := filepath.Glob(pattern)
	require.NoError(t, err)
	return files
}

func TestArchitectureNamesWhatIsThere(t *testing.T) {
	atTop(t)
	page := contents(t, architecture)
	for _, file := range matches("`([\\w/*]+\\.go)`", page) {
		assert.NotEmpty(t, glob(t, file), file)
	}
	for _, file := range glob(t, "*.go") {
		if !strings.HasSuffix(file, "_test.go") {
			assert.Contains(t, page, "`"+file+"`")
		}
	}
	for _, folder := range glob(t, "internal/*") {
		assert.Contains(t, page, "`"+filepath.Base(folder)+"`")
	}
	for _, file := range []string{"execute.go", "delegate.go"} {
		names := matches(`Phase\) String\(\) string {\n(.*)`, contents(t, file))
		phases := matches(`"([\w-]+)"`, strings.Join(names, ""))
		require.NotEmpty(t, phases, file)
		for _, phase := range phases[1:] { // the first is that nothing is under way
			assert.Contains(t, page, "| `"+phase+"` |")
		}
	}
}
