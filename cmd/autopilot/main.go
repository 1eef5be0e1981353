// Autopilot shows what a raft cluster's autopilot does and why, and steers it.
//
//	autopilot status
//	autopilot why ID
//	autopilot plan cluster.yaml
//
// docs/cli.md has every command.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/mattn/go-isatty"
)

type cli struct {
	Remote remote `embed:""`

	Status   statusCommand   `cmd:"" group:"Look" help:"Show the servers, what is held, and the last steps. Exit with 2 if the quorum is lost."`
	Why      whyCommand      `cmd:"" group:"Look" help:"Explain one server: its health, its vote, and what will become of it."`
	History  historyCommand  `cmd:"" group:"Look" help:"Tell what has happened, and why. It needs no leader."`
	Check    checkCommand    `cmd:"" group:"Look" help:"Exit with 0 if it is safe to stop some servers now, and with 2 if not."`
	Wait     waitCommand     `cmd:"" group:"Look" help:"Wait until every member is stable and no step is due; exit with 2 if that takes too long."`
	Forecast forecastCommand `cmd:"" group:"Look" help:"Tell what will happen, or would if servers stopped or settings changed."`
	Export   exportCommand   `cmd:"" group:"Look" help:"Print the cluster as a cluster file for plan."`
	Plan     planCommand     `cmd:"" group:"Look" help:"Tell what will happen to the cluster in a file, and when."`
	Place    placeCommand    `cmd:"" group:"Look" help:"Tell where the replicas of the shards in a file should go."`

	Config   configCommand   `cmd:"" group:"Steer" help:"Read or change the Config."`
	Reserve  reserveCommand  `cmd:"" group:"Steer" help:"Set a server aside to be stopped: exit with 0 if the cluster can spare it, and with 2 if not."`
	Release  releaseCommand  `cmd:"" group:"Steer" help:"End a reservation."`
	Drain    drainCommand    `cmd:"" group:"Steer" help:"Have a server hand over leadership and, if it can be spared, its vote."`
	Undrain  undrainCommand  `cmd:"" group:"Steer" help:"End a drain."`
	Retire   retireCommand   `cmd:"" group:"Steer" help:"Drain a server, remove it and keep it out."`
	Unretire unretireCommand `cmd:"" group:"Steer" help:"Undo a retirement."`
	Remove   removeCommand   `cmd:"" group:"Steer" help:"Remove a server now, if the guard allows."`
	Transfer transferCommand `cmd:"" group:"Steer" help:"Move leadership."`
	Pause    pauseCommand    `cmd:"" group:"Steer" help:"Have the autopilot observe and change nothing."`
	Resume   resumeCommand   `cmd:"" group:"Steer" help:"End a pause."`

	Backup  backupCommand  `cmd:"" group:"Back up and recover" help:"Save, check or restore a backup."`
	Recover recoverCommand `cmd:"" group:"Back up and recover" help:"After a lost quorum, tell which survivor to keep. With --apply, recover from it."`

	Completion completionCommand `cmd:"" help:"Print a script that has bash, zsh or fish complete commands, flags and server IDs."`
	Complete   completeCommand   `cmd:"" hidden:""`
	Version    versionCommand    `cmd:"" help:"Print this program's version."`
}

// env is what a command runs in.
type env struct {
	ctx      context.Context
	in       io.Reader
	out      io.Writer
	warnings io.Writer
	terminal bool
	colour   bool
	watched  bool // the warnings go to a terminal
}

// warn prints one line, apart from what a script reads.
func (e *env) warn(format string, args ...any) error {
	_, err := fmt.Fprintln(e.warnings, "warning:", escape(fmt.Sprintf(format, args...)))
	return err
}

// open opens a file, or standard input for "-", and returns what to call it in an error.
func (e *env) open(path string) (in io.ReadCloser, name string, err error) {
	if path == "-" {
		return io.NopCloser(e.in), "standard input", nil
	}
	in, err = os.Open(path)
	return in, path, err
}

// errNo is a check's answer of no, which it has printed already.
var errNo = errors.New("no")

func main() { os.Exit(run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) }

func isTerminal(w io.Writer) bool {
	f, isFile := w.(*os.File)
	return isFile && isatty.IsTerminal(f.Fd()) && os.Getenv("TERM") != "dumb"
}

// run returns the exit status.
func run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	var c cli
	e, helped := &env{ctx: context.Background(), in: stdin, out: stdout, warnings: stderr}, false
	e.terminal, e.watched = isTerminal(stdout), isTerminal(stderr)
	e.colour = e.terminal && os.Getenv("NO_COLOR") == ""
	parser := kong.Must(&c, kong.Name("autopilot"), kong.Writers(stdout, stderr), kong.ConfigureHelp(kong.HelpOptions{Compact: true}),
		kong.Description("Shows what a raft cluster's autopilot does and why, and steers it. It sends the token in $AUTOPILOT_TOKEN."),
		kong.Exit(func(int) { helped = true }), kong.BindToProvider(c.Remote.client), kong.BindToProvider(c.Remote.source))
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
		err = command.Run(e)
	}
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errNo):
		return 2
	default:
		if strings.Contains(err.Error(), "the token is missing") && os.Getenv("AUTOPILOT_TOKEN") == "" {
			err = fmt.Errorf("%w; $AUTOPILOT_TOKEN is not set", err)
		}
		_, _ = fmt.Fprintln(stderr, "autopilot:", escape(err.Error()))
		return 1
	}
}

type versionCommand struct{ jsonFlag }

func (c versionCommand) Run(e *env) error {
	version := "unknown"
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		version = info.Main.Version
	}
	if c.JSON {
		return writeJSON(e.out, map[string]string{"version": version})
	}
	return e.say("autopilot %s", version)
}
