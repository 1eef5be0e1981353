package main

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/backup"
	"github.com/autopilot/autopilot/internal/testkit/golden"
	"github.com/autopilot/autopilot/placement"
)

func TestGoldenHelp(t *testing.T) {
	t.Setenv("COLUMNS", "200")
	commands := []string{"--help"}
	for _, command := range kong.Must(new(cli)).Model.Leaves(false) {
		commands = append(commands, command.Path()+" --help")
	}
	var text strings.Builder
	for _, command := range commands {
		r := invoke("", strings.Fields(command)...)
		require.Zero(t, r.status, r.stderr)
		fmt.Fprintf(&text, "== autopilot %s\n%s\n", command, r.stdout)
	}
	golden.Check(t, "help", text.String())
}

// The help names only the variables that stand for a flag.
func TestGoldenVariables(t *testing.T) {
	files, err := filepath.Glob("*.go")
	require.NoError(t, err)
	names := map[string]bool{}
	for _, file := range slices.DeleteFunc(files, func(file string) bool { return strings.HasSuffix(file, "_test.go") }) {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		for _, m := range regexp.MustCompile(`Getenv\("(\w+)"\)`).FindAllStringSubmatch(string(source), -1) {
			names[m[1]] = true
		}
	}
	golden.Check(t, "variables", strings.Join(slices.Sorted(maps.Keys(names)), "\n")+"\n")
}

// The other commands print a reply of package operator or a cluster file, which have golden files there.
func TestGoldenJSON(t *testing.T) {
	golden.Check(t, "json", strings.Join([]string{
		"== plan, forecast", golden.FieldsOf[planJSON](t),
		"== why", golden.FieldsOf[explanation](t),
		"== place", golden.FieldsOf[placement.Result](t),
		"== recover", golden.FieldsOf[recovery](t),
		"== backup inspect", golden.FieldsOf[backup.Info](t),
		"== status and check, beside the server's reply", golden.FieldsOf[caveats](t),
		"== version", golden.Fields(t, invoke("", "version", "--json").stdout),
	}, "\n"))
}
