package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

type drainCommand struct {
	serverArg
	waitFlags
}

func (c drainCommand) Run(e *env, client operator.Client) error {
	if err := confirm(e, client.Drain(e.ctx, c.ID), "%s is draining", c.ID); err != nil || !c.Wait {
		return err
	}
	a, err := c.await(e, aboutState(client, func(ctx context.Context, s autopilot.State) (answer, error) {
		outlook, err := client.Forecast(ctx, autopilot.WhatIf{})
		return drainProgress(s, outlook, c.ID), err
	}))
	if err == nil && !a.yes {
		err = fmt.Errorf("%s is still draining after %s: %s", c.ID, c.Timeout, a.reason)
	}
	return confirm(e, err, "drained: %s", a.reason)
}

// drainProgress is yes when the server does not lead, and has lost its vote or will keep it.
func drainProgress(s autopilot.State, outlook autopilot.Outlook, id raft.ServerID) answer {
	srv, _ := s.Server(id)
	end, _ := outlook.End.Server(id)
	held := slices.IndexFunc(s.Holds, func(h autopilot.Hold) bool { return h.ID == id && h.Action != autopilot.ActionRemove })
	switch {
	case srv.Suffrage != autopilot.Voter:
		return answer{true, fmt.Sprintf("%s neither leads nor votes", id)}
	case !srv.Draining:
		return no("the leader does not have it as draining")
	case s.Leader != id && held < 0 && end.Suffrage == autopilot.Voter:
		return answer{true, fmt.Sprintf("%s does not lead, and keeps its vote: %s", id, whyVoteIsKept(s.Config))}
	default:
		return waitsFor(s, id, held, "gives up its vote when its successor has one")
	}
}

// whyVoteIsKept is for a draining voter that the Promoter still wants.
func whyVoteIsKept(c autopilot.Config) string {
	if c.TargetVoters > 0 || c.ZoneTag != "" {
		return "no standby can take it over"
	}
	return fmt.Sprintf("no server can replace it, and MinQuorum is %d", c.MinQuorum)
}

// waitsFor tells what a server on its way out waits for. held is the position of its Hold, or -1.
func waitsFor(s autopilot.State, id raft.ServerID, held int, otherwise string) answer {
	switch {
	case s.Config.Paused:
		return no("the autopilot is paused; autopilot resume ends that")
	case s.Problem != "":
		return no("%s", s.Problem)
	case held >= 0:
		return no("%v", s.Holds[held])
	case s.Leader == id:
		return no("%s is handing over leadership", id)
	default:
		return no("%s %s", id, otherwise)
	}
}

type undrainCommand struct{ serverArg }

func (c undrainCommand) Run(e *env, client operator.Client) error {
	return confirm(e, client.Undrain(e.ctx, c.ID), "%s is no longer draining", c.ID)
}

type retireCommand struct {
	serverArg
	waitFlags
}

func (c retireCommand) Run(e *env, client operator.Client) error {
	if err := confirm(e, client.Retire(e.ctx, c.ID), "%s is retiring; autopilot unretire undoes that", c.ID); err != nil {
		return err
	}
	if !c.Wait {
		return c.warn(e, client)
	}
	a, err := c.await(e, aboutState(client, func(_ context.Context, s autopilot.State) (answer, error) { return retireProgress(s, c.ID), nil }))
	if err == nil && !a.yes {
		err = fmt.Errorf("%s is still a member after %s, so keep it running: %s", c.ID, c.Timeout, a.reason)
	}
	return confirm(e, err, "retired: %s", a.reason)
}

// warn tells if the server will not go by itself. A leader that hands over just now tells nothing.
func (c retireCommand) warn(e *env, client operator.Client) error {
	if outlook, err := client.Forecast(e.ctx, autopilot.WhatIf{}); err == nil {
		if a := retireProgress(outlook.End, c.ID); !a.yes {
			return e.warn("it will stay a member, as %s", a.reason)
		}
	}
	return nil
}

func retireProgress(s autopilot.State, id raft.ServerID) answer {
	switch srv, known := s.Server(id); {
	case !known || srv.Suffrage == autopilot.NonMember:
		return answer{true, fmt.Sprintf("%s has been removed, and can be stopped", id)}
	case !srv.Retired:
		return no("the leader does not have it as retired")
	default:
		return waitsFor(s, id, slices.IndexFunc(s.Holds, func(h autopilot.Hold) bool { return h.ID == id }), "is being removed")
	}
}

type unretireCommand struct{ serverArg }

func (c unretireCommand) Run(e *env, client operator.Client) error {
	return confirm(e, client.Unretire(e.ctx, c.ID), "%s is no longer retired", c.ID)
}

type reserveCommand struct {
	serverArg
	For    time.Duration `default:"10m" help:"How long the reservation lasts, unless it is released."`
	Holder string        `placeholder:"NAME" help:"Who holds it. The same name renews it; the default is a new one."`
	waitFlags
}

func (c reserveCommand) Run(e *env, client operator.Client) error {
	// With a name of its own it can ask again when an answer is lost.
	host, _ := os.Hostname() // only to help a reader
	holder := cmp.Or(c.Holder, host+"/"+rand.Text()[:8])
	a, err := c.await(e, func(ctx context.Context) (answer, error) {
		r, err := client.Reserve(ctx, c.ID, c.For, holder)
		if h := (autopilot.Hold{}); errors.As(err, &h) {
			return no("%s", h.Reason), nil
		}
		return answer{true, fmt.Sprintf("%s may stop until %s", c.ID, r.Until.Format(time.RFC3339))}, err
	})
	if err != nil {
		return err
	}
	if a.yes {
		a.reason += c.awaitHandOver(e, client)
	}
	return e.conclude(a, "reserved", "not reserved")
}

// awaitHandOver gives a reserved leader a moment, and returns a remark if it may still lead.
func (c reserveCommand) awaitHandOver(e *env, client operator.Client) string {
	paused := false
	a, _ := waitFlags{true, 5 * time.Second}.await(e, aboutState(client, func(_ context.Context, s autopilot.State) (answer, error) {
		paused = s.Leader == c.ID && s.Config.Paused
		return answer{s.Leader != c.ID || paused, fmt.Sprintf("%s is handing over leadership", c.ID)}, nil
	}))
	if a.yes && !paused {
		return ""
	}
	return "; it may still lead, so that stopping it causes an election"
}

type releaseCommand struct {
	serverArg
	Wait    bool          `help:"First wait until the server is stable."`
	Timeout time.Duration `default:"10m" help:"How long to wait."`
}

func (c releaseCommand) Run(e *env, client operator.Client) error {
	if !c.Wait {
		return confirm(e, client.Release(e.ctx, c.ID), "released: %s is not reserved", c.ID)
	}
	var w stabilityCheck
	a, err := waitFlags{true, c.Timeout}.await(e, aboutState(client, func(ctx context.Context, s autopilot.State) (answer, error) {
		srv, known := s.Server(c.ID)
		if !known {
			return answer{}, &operator.Error{StatusCode: http.StatusNotFound, Message: fmt.Sprintf("%q is neither listed nor a member", c.ID)}
		}
		a := w.stable(s, srv)
		if !a.yes {
			return a, nil
		}
		return a, client.Release(ctx, c.ID)
	}))
	if err != nil {
		return err
	}
	return e.conclude(a, "released", "not released")
}
