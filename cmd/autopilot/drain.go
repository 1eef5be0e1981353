package main

import (
	"context"
	"fmt"
	"slices"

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
	a, err := c.await(e, ofState(client, func(ctx context.Context, s autopilot.State) (answer, error) {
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
		return obstacle(s, id, held, "gives up its vote when its successor has one")
	}
}

// whyVoteIsKept is for a draining voter that the Promoter still wants.
func whyVoteIsKept(c autopilot.Config) string {
	if c.TargetVoters > 0 || c.ZoneTag != "" {
		return "no standby can take it over"
	}
	return fmt.Sprintf("no server can replace it, and MinQuorum is %d", c.MinQuorum)
}

// obstacle tells what a server on its way out waits for. held is the position of its Hold, or -1.
func obstacle(s autopilot.State, id raft.ServerID, held int, otherwise string) answer {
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
	a, err := c.await(e, ofState(client, func(_ context.Context, s autopilot.State) (answer, error) { return retireProgress(s, c.ID), nil }))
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
		return obstacle(s, id, slices.IndexFunc(s.Holds, func(h autopilot.Hold) bool { return h.ID == id }), "is being removed")
	}
}

type unretireCommand struct{ serverArg }

func (c unretireCommand) Run(e *env, client operator.Client) error {
	return confirm(e, client.Unretire(e.ctx, c.ID), "%s is no longer retired", c.ID)
}
