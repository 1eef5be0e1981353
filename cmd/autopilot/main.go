// Autopilot tells what a raft cluster's autopilot will do, and why.
//
//	autopilot plan cluster.yaml
package main

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"
)

type cli struct {
	Plan planCommand `cmd:"" help:"Tell what will happen to a cluster, and when, if nothing else changes."`
}

// streams are what a command reads and writes.
type streams struct {
	in  io.Reader
	out io.Writer
}

func main() { os.Exit(run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) }

// run returns the exit status.
func run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	helped := false
	parser := kong.Must(new(cli), kong.Name("autopilot"), kong.Writers(stdout, stderr),
		kong.Description("Tells what a raft cluster's autopilot will do, and why."),
		kong.Exit(func(int) { helped = true }))
	if len(args) == 0 {
		args = []string{"--help"}
	}
	command, err := parser.Parse(args)
	switch {
	case helped:
		return 0
	case err != nil:
		err = fmt.Errorf("%w (see autopilot --help)", err)
	default:
		err = command.Run(streams{stdin, stdout})
	}
	if err != nil {
		_, _ = fmt.Fprintln(stderr, "autopilot:", plain(err.Error()))
		return 1
	}
	return 0
}

// plain escapes what a terminal would act on, as IDs and addresses may hold anything.
func plain[T ~string](text T) string {
	var b strings.Builder
	for _, r := range string(text) {
		if strconv.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}
