package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/operator"
)

// waitFlags let a command wait, and bound that.
type waitFlags struct {
	Wait    bool          `help:"Wait until it has taken effect or the answer is yes, and show what holds it up."`
	Timeout time.Duration `default:"10m" help:"How long to wait."`
}

// An answer is a yes or a no, and why.
type answer struct {
	yes    bool
	reason string
}

func no(format string, args ...any) answer { return answer{reason: fmt.Sprintf(format, args...)} }

// A question is put to the cluster, perhaps many times.
type question func(context.Context) (answer, error)

// transient reports whether asking again may help: the cluster is between leaders, or the server is restarting.
func transient(err error) bool {
	refusal := new(operator.Error)
	return !errors.As(err, &refusal) || refusal.StatusCode >= http.StatusInternalServerError
}

// await asks once or, with --wait, until the answer is yes or the time is over. It says each new reason for a no.
// A server that knows of no leader answers no; one that cannot be reached is an error in the end.
func (f waitFlags) await(e *env, q question) (answer, error) {
	waiting, cancel := context.WithTimeout(e.ctx, f.Timeout)
	defer cancel()
	for said := ""; ; {
		a, err := q(e.ctx)
		if err != nil {
			a = no("%v", err)
		}
		if errors.As(err, new(*operator.Error)) && transient(err) {
			err = nil
		}
		if a.yes || !f.Wait || !transient(err) || !signal.Sleep(waiting, 100*time.Millisecond) {
			return a, err
		}
		if a.reason != said {
			said = a.reason
			_ = e.say("waiting: %s", said) // the last line reports any error
		}
	}
}

// conclude says the answer, and makes a no the exit status 2.
func (e *env) conclude(a answer, yes, not string) error {
	if a.yes {
		return e.say("%s: %s", yes, a.reason)
	}
	if err := e.say("%s: %s", not, a.reason); err != nil {
		return err
	}
	return errNo
}

// aboutState makes a question of one about the leader's State.
func aboutState(client operator.Client, q func(context.Context, autopilot.State) (answer, error)) question {
	return func(ctx context.Context) (answer, error) {
		status, err := client.Status(ctx)
		if err != nil || status.Notice != "" {
			return no("%s", status.Notice), err
		}
		return q(ctx, *status.State)
	}
}

// A stabilityCheck tells whether servers are stable now, and not just were when a command began: one that was
// stopped a moment before passes for stable until the leader has missed it.
type stabilityCheck struct{ began time.Time } // by the leader's clock

func (w *stabilityCheck) stable(s autopilot.State, srv autopilot.ServerState) answer {
	if w.began.IsZero() || s.Time.Before(w.began) { // another leader's clock may be behind
		w.began = s.Time
	}
	switch {
	case !srv.Healthy:
		return no("%s is unhealthy, as %s", srv.ID, srv.Reason)
	case srv.Replaying:
		return no("%s is still replaying its log", srv.ID)
	case !srv.Stable:
		return no("%s is healthy, but not yet stable", srv.ID)
	case srv.LastContact.Sub(w.began) < s.Config.LastContactThreshold:
		return no("making sure that %s stays up", srv.ID)
	default:
		return answer{true, fmt.Sprintf("%s is stable", srv.ID)}
	}
}

type waitCommand struct {
	Timeout time.Duration `default:"10m" help:"How long to wait."`
}

func (c waitCommand) Run(e *env, client operator.Client) error {
	var w stabilityCheck
	a, err := waitFlags{true, c.Timeout}.await(e, aboutState(client, func(ctx context.Context, s autopilot.State) (answer, error) {
		if a := w.allStable(s); !a.yes {
			return a, nil
		}
		return nothingDue(ctx, client, s)
	}))
	if err != nil {
		return err
	}
	return e.conclude(a, "settled", "not settled")
}

// allStable names the server that is furthest from it.
func (w *stabilityCheck) allStable(s autopilot.State) answer {
	first := answer{yes: true}
	for _, srv := range s.Servers {
		switch a := w.stable(s, srv); {
		case srv.Suffrage == autopilot.NonMember || a.yes:
		case !srv.Healthy:
			return a
		case first.yes:
			first = a
		}
	}
	return first
}

func nothingDue(ctx context.Context, client operator.Client, s autopilot.State) (answer, error) {
	if s.Problem != "" {
		return no("%s", s.Problem), nil
	}
	for _, h := range s.Holds {
		if h.Rule == autopilot.RulePaused {
			return no("%v", h), nil
		}
	}
	outlook, err := client.Forecast(ctx, autopilot.WhatIf{})
	switch {
	case err != nil:
		return answer{}, err
	case len(outlook.Steps) > 0 && !outlook.Steps[0].Time.After(outlook.Start):
		return no("%s %q is due", outlook.Steps[0].Action, outlook.Steps[0].ID), nil
	case len(s.Holds) > 0:
		return no("%v", s.Holds[0]), nil
	case outlook.End.Revision != s.Revision || outlook.End.Term != s.Term: // a step may have been taken in between
		return no("the cluster has just changed"), nil
	default:
		return answer{true, "every member is stable, and no step is due"}, nil
	}
}

type checkCommand struct {
	Stop []raft.ServerID `required:"" placeholder:"ID" help:"The servers to stop."`
	waitFlags
	jsonFlag
}

func (c checkCommand) Run(e *env, client *source) error {
	if len(c.Stop) == 0 {
		return errors.New("--stop names no server")
	}
	progress := *e
	if c.JSON {
		progress.out = io.Discard
	}
	a, err := c.await(&progress, func(ctx context.Context) (answer, error) {
		v, err := client.SafeToStop(ctx, trimIDs(c.Stop)...)
		return answer{v.Safe, v.Reason}, err
	})
	if err != nil {
		return err
	}
	verdict, notes := progress.conclude(a, "safe", "not safe"), client.caveats()
	if c.JSON {
		err = writeJSON(e.out, struct {
			operator.Verdict
			caveats
		}{operator.Verdict{Safe: a.yes, Reason: a.reason}, notes})
	} else if notes.Source != "" {
		w := bytes.NewBufferString("\n")
		notes.write(w)
		err = e.show(w)
	}
	return cmp.Or(err, verdict)
}

// trimIDs takes "a, b" for a,b.
func trimIDs(ids []raft.ServerID) []raft.ServerID {
	for i, id := range ids {
		ids[i] = raft.ServerID(strings.TrimSpace(string(id)))
	}
	return ids
}
