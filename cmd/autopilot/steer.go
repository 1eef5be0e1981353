package main

import (
	"bufio"
	"errors"
	"fmt"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/operator"
)

type serverArg struct {
	ID raft.ServerID `arg:"" help:"The server."`
}

// confirm says what was done, unless that failed.
func confirm(e *env, err error, format string, args ...any) error {
	if err != nil {
		return err
	}
	return e.say(format, args...)
}

type yesFlag struct {
	Yes bool `help:"Do not ask."`
}

// ask returns an error unless the operator agrees.
func (f yesFlag) ask(e *env, warning string) error {
	if f.Yes {
		return nil
	}
	_, _ = fmt.Fprintf(e.warnings, "%s Type yes to go on: ", warning)
	answer, _ := bufio.NewReader(e.in).ReadString('\n') // no answer is no
	if !strings.EqualFold(strings.TrimSpace(answer), "yes") {
		return errors.New("nothing has been changed, as the answer was not yes; a script can give --yes")
	}
	return nil
}

type removeCommand struct{ serverArg }

func (c removeCommand) Run(e *env, client operator.Client) error {
	return confirm(e, client.Remove(e.ctx, c.ID), "%s has been removed", c.ID)
}

type transferCommand struct {
	ID *string `arg:"" optional:"" help:"The next leader. The default is the best placed voter."`
}

func (c transferCommand) Run(e *env, client operator.Client) error {
	switch {
	case c.ID == nil:
		return confirm(e, client.Transfer(e.ctx, ""), "another server leads")
	case *c.ID == "": // as from a script's empty variable
		return errors.New("the ID is empty; leave it out for the best placed voter")
	default:
		return confirm(e, client.Transfer(e.ctx, raft.ServerID(*c.ID)), "%s leads", *c.ID)
	}
}

type pauseCommand struct{}

func (pauseCommand) Run(e *env, client operator.Client) error {
	return confirm(e, client.Pause(e.ctx), "paused: the autopilot observes, and changes nothing")
}

type resumeCommand struct{}

func (resumeCommand) Run(e *env, client operator.Client) error {
	return confirm(e, client.Resume(e.ctx), "resumed")
}
