package main

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDocsShowWhatPlanAndPlacePrint(t *testing.T) {
	t.Chdir("../..")
	pages, err := filepath.Glob("docs/*.md")
	require.NoError(t, err)
	transcript, shown := regexp.MustCompile("(?s)```console\n\\$ [^\n]*autopilot (plan|place) (\\S+)\n(.*?)```"), 0
	for _, page := range append(pages, "placement/README.md") {
		text, err := os.ReadFile(page)
		require.NoError(t, err)
		for _, m := range transcript.FindAllStringSubmatch(string(text), -1) {
			assert.Equal(t, result{stdout: m[3]}, invoke("", m[1], m[2]), page)
			shown++
		}
	}
	assert.GreaterOrEqual(t, shown, 3)
}

func TestTheDocsClusterFileIsPlanned(t *testing.T) {
	text, err := os.ReadFile("../../docs/cli.md")
	require.NoError(t, err)
	file := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(string(text))[1]
	assert.Regexp(t, `demote c .*\n.*promote d .*\n.*remove c`, invoke(file, "plan", "-").stdout)
}
