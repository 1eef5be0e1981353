package operator

import (
	"fmt"
	"net/http"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// A roll is one of the Config's lists of servers.
type roll func(*autopilot.Config) *[]raft.ServerID

func drained(c *autopilot.Config) *[]raft.ServerID { return &c.Drained }
func retired(c *autopilot.Config) *[]raft.ServerID { return &c.Retired }

func idOf(x exchange) (raft.ServerID, error) {
	if id := x.URL.Query().Get("id"); id != "" {
		return raft.ServerID(id), nil
	}
	return "", badRequest("id must name one server")
}

// serverOf returns the server that a request names. One that the State lacks is refused as mistyped,
// unless the Config names it still.
func (h *Handler) serverOf(x exchange, verb string, named func(autopilot.Config, raft.ServerID) bool) (autopilot.ServerState, error) {
	id, err := idOf(x)
	if err != nil {
		return autopilot.ServerState{}, err
	}
	s, err := h.state(x.Context())
	if err != nil {
		return autopilot.ServerState{}, err
	}
	srv, known := s.Server(id)
	srv.ID = id
	if !known && !named(s.Config, id) {
		return srv, fmt.Errorf("%s %q: %w", verb, id, autopilot.ErrUnknownServer)
	}
	return srv, nil
}

func (r roll) has(c autopilot.Config, id raft.ServerID) bool { return slices.Contains(*r(&c), id) }

// set has the list name a server, or not.
func (r roll) set(id raft.ServerID, named bool) func(*autopilot.Config) error {
	return func(c *autopilot.Config) error {
		list := slices.DeleteFunc(slices.Clone(*r(c)), func(other raft.ServerID) bool { return other == id })
		if named {
			list = append(list, id)
		}
		*r(c) = list
		return nil
	}
}

func (h *Handler) editing(verb string, r roll, named bool) func(exchange) error {
	return func(x exchange) error {
		srv, err := h.serverOf(x, verb, r.has)
		if err != nil {
			return err
		}
		return done(x, h.editConfig(x, r.set(srv.ID, named)))
	}
}

func (h *Handler) undrain(x exchange) error {
	switch srv, err := h.serverOf(x, "undrain", roll(drained).has); {
	case err != nil:
		return err
	case srv.Drain:
		return failure(http.StatusConflict, "%q drains by its own record, which only the application can change", srv.ID)
	case srv.Retired && srv.Suffrage != autopilot.NonMember:
		return failure(http.StatusConflict, "%q drains because it is retired; unretire it", srv.ID)
	default:
		return done(x, h.editConfig(x, roll(drained).set(srv.ID, false)))
	}
}

func (h *Handler) pausing(paused bool) func(exchange) error {
	return func(x exchange) error {
		return done(x, h.editConfig(x, func(c *autopilot.Config) error { c.Paused = paused; return nil }))
	}
}

func (h *Handler) remove(x exchange) error {
	id, err := idOf(x)
	if err != nil {
		return err
	}
	return done(x, h.pilot.Remove(x.Context(), id))
}

func (h *Handler) transfer(x exchange) error { return done(x, h.transferTo(x)) }

func (h *Handler) transferTo(x exchange) error {
	id, err := idOf(x)
	if err != nil && x.URL.Query().Has("id") { // as from a script's empty variable
		return err
	}
	return h.pilot.Transfer(x.Context(), id)
}
