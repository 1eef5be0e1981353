package main

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/operator"
)

// waitFlags let a command wait, and bound that.
type waitFlags struct {
	Wait    bool          `help:"Wait until it is so."`
	Timeout time.Duration `default:"10m" help:"How long to wait."`
}

// transient reports whether asking again may help: the cluster is between leaders, or the server is restarting.
func transient(err error) bool {
	refusal := new(operator.Error)
	return !errors.As(err, &refusal) || refusal.StatusCode >= http.StatusInternalServerError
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
	waiting, cancel := context.WithTimeout(e.ctx, c.Timeout)
	defer cancel()
	for said := ""; ; {
		v, err := client.SafeToStop(e.ctx, trimmed(c.Stop)...)
		if refusal := new(operator.Error); errors.As(err, &refusal) && transient(err) {
			v.Reason, err = err.Error(), nil // without a leader nothing is safe
		}
		if !v.Safe && c.Wait && transient(err) && signal.Sleep(waiting, 250*time.Millisecond) {
			if err != nil {
				v.Reason = err.Error()
			}
			if v.Reason != said && !c.JSON {
				said = v.Reason
				_ = e.say("waiting: %s", v.Reason) // the verdict's line reports any error
			}
			continue
		}
		if err != nil {
			return err
		}
		return c.tell(e, v, client.caveats())
	}
}

func (c checkCommand) tell(e *env, v operator.Verdict, notes caveats) (err error) {
	switch {
	case c.JSON:
		err = writeJSON(e.out, struct {
			operator.Verdict
			caveats
		}{v, notes})
	case v.Safe:
		err = e.say("safe: %s", v.Reason)
	default:
		err = e.say("not safe: %s", v.Reason)
	}
	if err == nil && !c.JSON && notes.Source != "" {
		w := bytes.NewBufferString("\n")
		notes.write(w)
		err = e.show(w)
	}
	if err == nil && !v.Safe {
		return errNo
	}
	return err
}

type forecastCommand struct {
	Stop []raft.ServerID `placeholder:"ID" help:"Suppose that these servers stop."`
	Set  []string        `sep:"none" placeholder:"KEY=VALUE" help:"Suppose this setting. Repeatable."`
	jsonFlag
}

func (c forecastCommand) Run(e *env, client *source) error {
	whatIf := autopilot.WhatIf{Stop: trimmed(c.Stop)}
	if len(c.Set) > 0 {
		stored, err := client.Config(e.ctx)
		if err == nil {
			stored.Config, err = edited(stored.Config, c.Set)
		}
		if err != nil {
			return err
		}
		whatIf.Config = &stored.Config
	}
	outlook, err := client.Forecast(e.ctx, whatIf)
	if err != nil {
		return err
	}
	if c.JSON {
		return writePlanJSON(e.out, outlook, client.caveats())
	}
	var w bytes.Buffer
	writeTimeline(&w, outlook)
	client.caveats().write(&w)
	return e.show(&w)
}

type exportCommand struct {
	JSON bool `help:"Accepted; the file is JSON in any case."`
}

func (exportCommand) Run(e *env, client *source) error {
	s, err := currentState(e, client)
	if err != nil {
		return err
	}
	file, err := clusterfile.Marshal(s)
	if err == nil {
		_, err = e.out.Write(file)
	}
	return err
}

// trimmed takes "a, b" for a,b.
func trimmed(ids []raft.ServerID) []raft.ServerID {
	for i, id := range ids {
		ids[i] = raft.ServerID(strings.TrimSpace(string(id)))
	}
	return ids
}
