package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"os"
	"time"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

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
	a, _ := waitFlags{true, 5 * time.Second}.await(e, ofState(client, func(_ context.Context, s autopilot.State) (answer, error) {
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
	var w watch
	a, err := waitFlags{true, c.Timeout}.await(e, ofState(client, func(ctx context.Context, s autopilot.State) (answer, error) {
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
