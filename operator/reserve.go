package operator

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/cas"
	"github.com/autopilot/autopilot/internal/document"
	"github.com/autopilot/autopilot/internal/signal"
)

func (h *Handler) reserve(x exchange) error {
	id, err := idParameter(x)
	if err != nil {
		return err
	}
	query := x.URL.Query()
	d, err := document.ParseDuration(cmp.Or(query.Get("for"), "10m"))
	switch {
	case err != nil || d <= 0 || query.Has("for") && query.Get("for") == "":
		return badRequest("for must be a positive duration such as 10m, not %q", query.Get("for"))
	case !utf8.ValidString(query.Get("holder")):
		return badRequest("holder must be UTF-8")
	case len(query.Get("holder")) > document.MaxName:
		return badRequest("holder is longer than %d KiB", document.MaxName>>10)
	}
	r, err := h.pilot.Reserve(x.Context(), requestStore{h.options.Store, x.Context()}, id, d, query.Get("holder"))
	if err != nil {
		return err
	}
	return reply(x, http.StatusOK, r)
}

func (h *Handler) release(x exchange) error {
	srv, err := h.serverOf(x, "release", isReserved)
	if err == nil {
		err = h.pilot.Release(x.Context(), h.options.Store, srv.ID)
	}
	return done(x, err)
}

func isReserved(c autopilot.Config, id raft.ServerID) bool {
	return slices.ContainsFunc(c.Reserved, func(r autopilot.Reservation) bool { return r.ID == id })
}

func hasReservation(c autopilot.Config, r autopilot.Reservation) bool {
	return slices.ContainsFunc(c.Reserved, func(other autopilot.Reservation) bool { return other.ID == r.ID && other.Until.Equal(r.Until) })
}

// dropEndedReservations takes those out of the Config that have expired or whose server has been removed,
// until ctx ends. One of the latter would otherwise hold again if its server came back.
func (h *Handler) dropEndedReservations(ctx context.Context) {
	for s, err := range h.pilot.Subscribe(ctx) {
		for err == nil && s.Problem == "" && h.dropEnded(ctx, s) != nil && signal.Sleep(ctx, time.Second) {
			s, err = h.pilot.State()
		}
	}
}

func (h *Handler) dropEnded(ctx context.Context, s autopilot.State) error {
	ended := func(r autopilot.Reservation) bool {
		srv, _ := s.Server(r.ID)
		return !srv.Reserved && hasReservation(s.Config, r) // any other is newer than s
	}
	if !slices.ContainsFunc(s.Config.Reserved, ended) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	ctx = withReason(ctx, "the reservation has expired, or its server has been removed")
	dropped := false
	err := cas.Edit(ctx, h.options.Store, func(c *autopilot.Config, _ uint64) (bool, error) {
		dropped = slices.ContainsFunc(c.Reserved, ended)
		c.Reserved = slices.DeleteFunc(slices.Clone(c.Reserved), ended)
		return dropped, nil
	})
	if dropped {
		h.pilot.Refresh()
	}
	return err
}
