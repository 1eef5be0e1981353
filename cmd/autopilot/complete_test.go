package main

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/installed"
)

func TestCompletion(t *testing.T) {
	l := serveFive(t)
	l.cluster.List.Configure(func(c *autopilot.Config) {
		c.Paused, c.Retired = true, append(c.Retired, "x:1 $(y)", "x\x1b[2J")
	})
	l.cluster.Wait(time.Minute, func(s autopilot.State) bool { return s.Config.Paused })
	addr := "--addr " + l.addr("b")

	for line, want := range map[string]string{
		"un":                                "undrain|unretire",
		"comp":                              "completion",
		"completion ":                       "bash|zsh|fish",
		"config ":                           "get|set",
		"drain a --w":                       "--wait",
		"drain a --timeout ":                "",
		"status --no=":                      "",
		addr + " drain --wait ":             "a|b|c|d|e|x:1 $(y)",
		"drain " + addr + " --timeout 1s b": "b",
		"transfer " + addr + " c":           "c",
		"check " + addr + " --stop=a,x,":    "--stop=a,x,b|--stop=a,x,c|--stop=a,x,d|--stop=a,x,e|--stop=a,x,x:1 $(y)",
		"why --addr 127.0.0.1:x ":           "",
	} {
		r := invoke("", append([]string{"complete", "--"}, strings.Split(line, " ")...)...)
		assert.Equal(t, result{stdout: want}, result{r.status, strings.ReplaceAll(strings.TrimSpace(r.stdout), "\n", "|"), r.stderr}, line)
	}
	assert.Equal(t, result{status: 2}, invoke("", "complete", "--", "plan", ""), "a file")
	assert.Equal(t, result{status: 2}, invoke("", "complete", "--", "status", "--ca-cert", ""), "a file")

	// Each shell types a line at a prompt, with tabs, and shows the words that autopilot is then given.
	for shell, setUp := range map[string]string{
		"bash --norc --noprofile": "source <(autopilot completion bash)",
		"zsh -f":                  "autoload -U compinit; compinit -D -u; source <(autopilot completion zsh)",
		"fish --no-config":        "autopilot completion fish | source",
	} {
		name := strings.Fields(shell)[0]
		t.Run(name, func(t *testing.T) {
			installed.Program(t, name)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			typed := "autopilot " + addr + " chec\t--sto\ta,b --stop=c,x:\t--ca-cert=complete_t\t--client-key complete_t\t"
			cmd := exec.CommandContext(ctx, installed.Program(t, "zsh"), "-f", "testdata/type.zsh", shell, setUp, typed)
			cmd.Env = append(os.Environ(), "HOME="+t.TempDir(), "TERM=dumb", "GORACE=atexit_sleep_ms=0")
			output, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s", output)
			assert.Contains(t, string(output), "<check><--stop><a,b><--stop=c,x:1 $(y)><--ca-cert=complete_test.go><--client-key><complete_test.go>")
		})
	}
}
