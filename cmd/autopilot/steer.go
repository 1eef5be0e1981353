package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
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

type drainCommand struct {
	serverArg
	waitFlags
}

func (c drainCommand) Run(e *env, client operator.Client) error {
	if err := confirm(e, client.Drain(e.ctx, c.ID), "%s is draining", c.ID); err != nil || !c.Wait {
		return err
	}
	ctx, cancel := context.WithTimeout(e.ctx, c.Timeout)
	defer cancel()
	for said := ""; ; {
		progress, over, err := c.progress(ctx, client)
		if err != nil && !transient(err) {
			return err
		} else if err != nil {
			progress = "waiting: " + err.Error()
		}
		if progress != said && ctx.Err() == nil {
			if said, err = progress, e.say("%s", progress); err != nil || over {
				return err
			}
		}
		if !signal.Sleep(ctx, 100*time.Millisecond) {
			return fmt.Errorf("%s is still draining after %s: %s", c.ID, c.Timeout, said)
		}
	}
}

// progress tells how far the drain is. It is over when the server does not lead, and has lost its
// vote or will keep it. The forecast knows which.
func (c drainCommand) progress(ctx context.Context, client operator.Client) (text string, over bool, err error) {
	status, err := client.Status(ctx)
	if err != nil || status.Notice != "" {
		return "waiting: " + status.Notice, false, err
	}
	s := *status.State
	outlook, err := client.Forecast(ctx, autopilot.WhatIf{})
	if err != nil {
		return "", false, err
	}
	srv, known := s.Server(c.ID)
	end, _ := outlook.End.Server(c.ID)
	held := slices.IndexFunc(s.Holds, func(h autopilot.Hold) bool {
		return h.ID == c.ID && h.Action != autopilot.ActionRemove || h.Rule == autopilot.RulePaused
	})
	switch {
	case !known || srv.Suffrage != autopilot.Voter:
		return fmt.Sprintf("drained: %s neither leads nor votes", c.ID), true, nil
	case !srv.Draining:
		return "waiting: the leader does not have it as draining", false, nil
	case held >= 0:
		return "waiting: " + s.Holds[held].Error(), false, nil
	case s.Leader == c.ID:
		return fmt.Sprintf("waiting: %s is handing over leadership", c.ID), false, nil
	case end.Suffrage == autopilot.Voter:
		return fmt.Sprintf("drained: %s does not lead, and keeps its vote: no server can replace it, and the cluster cannot spare it", c.ID), true, nil
	default:
		return fmt.Sprintf("waiting: %s gives up its vote when its successor is stable", c.ID), false, nil
	}
}

type undrainCommand struct{ serverArg }

func (c undrainCommand) Run(e *env, client operator.Client) error {
	return confirm(e, client.Undrain(e.ctx, c.ID), "%s is no longer draining", c.ID)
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
