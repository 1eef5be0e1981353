package docs_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
)

// atTop is no TestMain, as go test would then not see which files a cached result depends on.
func atTop(t *testing.T) { t.Chdir("../..") }

func contents(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return strings.ReplaceAll(string(text), "\r", "")
}

func matches(pattern, text string) (found []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	return found
}

func filesEndingIn(t *testing.T, suffix string) (files []string) {
	require.NoError(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if path == ".git" && entry.IsDir() {
			return fs.SkipDir
		}
		if strings.HasSuffix(path, suffix) {
			files = append(files, path)
		}
		return err
	}))
	return files
}

func TestPagesThatTheCodeNamesAreThere(t *testing.T) {
	atTop(t)
	for _, file := range filesEndingIn(t, ".go") {
		for _, page := range matches(`(?m)^\s*//.* ([a-z]+/[\w/-]+\.md)`, contents(t, file)) {
			assert.FileExists(t, page, file)
		}
	}
}

func TestGettingStartedShowsTheCounter(t *testing.T) {
	atTop(t)
	_, program, _ := strings.Cut(contents(t, "examples/counter/main.go"), "\npackage main\n")
	assert.Contains(t, contents(t, "docs/getting-started.md"), "```go\npackage main\n"+program+"```\n")
}

func TestTheRunbookHasEveryRiskAndAlert(t *testing.T) {
	atTop(t)
	page := contents(t, "docs/runbook.md")
	assert.ElementsMatch(t, matches(`alert: (\w+)`, contents(t, "metrics/alerts.yml")), matches("(?m)^\\| `([A-Z]\\w+)` \\|", page))
	assert.ElementsMatch(t, matches(`RiskKind = "(.*?)"`, contents(t, "state.go")), matches("(?m)^\\| `[A-Z]\\w+` \\| `([\\w-]+)` \\|", page))
}

func TestLinksInTheDocsLeadSomewhere(t *testing.T) {
	atTop(t)
	pages, err := filepath.Glob("docs/*.md")
	require.NoError(t, err)
	for _, page := range pages {
		assert.Contains(t, contents(t, "README.md"), "("+filepath.ToSlash(page)+")")
	}
	for _, page := range glob(t, "contributing/*.md") {
		assert.Contains(t, contents(t, "CONTRIBUTING.md"), "("+filepath.ToSlash(page)+")")
	}
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, page := range filesEndingIn(t, ".md") {
		for _, link := range matches(`\]\(([^):\s]+)\)`, contents(t, page)) {
			file, anchor, _ := strings.Cut(link, "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			if _, err := os.Stat(target); !assert.NoError(t, err, page) || anchor == "" {
				continue
			}
			var anchors []string
			for _, heading := range matches(`(?m)^#+ (.*)$`, contents(t, target)) {
				anchors = append(anchors, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
			}
			assert.Contains(t, anchors, anchor, "%s links to %s", page, link)
		}
	}
}

func TestDocsHaveEveryRuleAndSetting(t *testing.T) {
	atTop(t)
	const firstColumn = "(?m)^\\| `([\\w-]+)` \\|"
	holds, _, _ := strings.Cut(contents(t, "docs/runbook.md"), "## Risks and alerts")
	assert.ElementsMatch(t, matches(`Rule = "(.*?)"`, contents(t, "types.go")), matches(firstColumn, holds))

	var settings []string
	for _, f := range reflect.VisibleFields(reflect.TypeFor[autopilot.Config]()) {
		settings = append(settings, f.Name)
	}
	assert.ElementsMatch(t, settings, matches(firstColumn, contents(t, "docs/config.md")))
}

func TestDocsHaveEveryKeyOfAClusterFile(t *testing.T) {
	atTop(t)
	page := contents(t, "clusterfile/README.md")
	const server = "{leader: a, servers: [{id: a"
	for _, file := range []string{"{x: 1}", server + ", x: 1}]}", server + "}], blocked: [{x: 1}]}"} {
		_, err := clusterfile.Read(strings.NewReader(file))
		require.ErrorContains(t, err, "the keys are ")
		_, keys, _ := strings.Cut(err.Error(), "the keys are ")
		for key := range strings.SplitSeq(keys, ", ") {
			assert.Contains(t, page, "`"+key+"`")
		}
	}
}
