package operator

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/metadata"
)

// A Recovery makes one survivor of a lost quorum a cluster of its own, which the others then join with no data.
// `autopilot recover` works one out.
type Recovery struct {
	// Keep is the survivor whose log is kept, and Index that of its last entry. Any later write is lost.
	Keep  raft.ServerID `json:"keep"`
	Index uint64        `json:"index"`
	// From is the identity of the cluster that has lost its quorum, and Identity that of the new one.
	From     string `json:"from"`
	Identity string `json:"identity"`
	// Join is where the others find the one that is kept.
	Join string `json:"join"`
}

// A Survivor is what a server tells of itself for a recovery.
type Survivor struct {
	ID raft.ServerID `json:"id"`
	// Join is for a Recovery that keeps this server.
	Join string `json:"join"`
	// Last is the last Recovery that it has been through, if there was one.
	Last *Recovery `json:"last,omitempty"`
}

// A Recoverer carries out a Recovery on one server. Package node has one.
type Recoverer interface {
	// Survivor returns an error if this server cannot take part.
	Survivor() (Survivor, error)
	// Recover notes what this server is to do when it next starts, and has it stop.
	Recover(Recovery) error
}

// A recoveryOrder names the server and its last entry, so that a plan which is out of date is refused.
type recoveryOrder struct {
	Recovery
	ID        raft.ServerID `json:"id"`
	LastIndex uint64        `json:"last_index"`
}

func (h *Handler) routeRecovery() {
	h.handle("GET /v1/autopilot/recover", refuseAPI, func(x exchange) error {
		s, err := h.survivor(x)
		if err != nil {
			return err
		}
		return reply(x, http.StatusOK, s)
	})
	h.handle("POST /v1/autopilot/recover", refuseAPI, h.recover)
}

func (h *Handler) survivor(x exchange) (Survivor, error) {
	switch {
	case x.URL.RawQuery != "":
		return Survivor{}, badRequest("this route takes no parameters")
	case h.options.Recoverer == nil:
		return Survivor{}, failure(http.StatusNotImplemented, "this server cannot recover by itself; that needs package node")
	}
	s, err := h.options.Recoverer.Survivor()
	if err != nil {
		return s, failure(http.StatusNotImplemented, "%w", err)
	}
	return s, nil
}

func (h *Handler) recover(x exchange) error {
	self, err := h.survivor(x)
	if err != nil {
		return err
	}
	var order recoveryOrder
	if err = json.Unmarshal(x.body, &order); err == nil {
		err = metadata.CheckName(order.Identity)
	}
	switch own := h.pilot.Standing(); {
	case err != nil:
		return badRequest("reading the recovery: %w", err)
	case order.Keep == "" || order.Identity == order.From:
		return badRequest("a recovery needs a server to keep, and a new identity")
	case order.ID != self.ID:
		return failure(http.StatusConflict, "this server is %q, not %q", self.ID, order.ID)
	case own.Reason == "":
		return failure(http.StatusConflict, "%s has a leader, so there is nothing to recover", self.ID)
	case own.Identity != "" && own.Identity != order.From:
		return failure(http.StatusConflict, "%s is of the cluster %s, not of %s", self.ID, own.Identity, order.From)
	case own.LastIndex != order.LastIndex:
		return failure(http.StatusConflict, "the log of %s has changed since it was asked; ask again", self.ID)
	}
	return done(x, h.options.Recoverer.Recover(order.Recovery))
}

// Survivor asks one server whether it can take part in a Recovery.
func (c Client) Survivor(ctx context.Context) (Survivor, error) {
	return get[Survivor](ctx, c, "recover", nil)
}

// Recover has one server note its part in a Recovery and stop. Begin with the server to keep. The server refuses if
// it has a leader, or has another ID or last entry than the caller has seen in its Status.
func (c Client) Recover(ctx context.Context, r Recovery, id raft.ServerID, lastIndex uint64) error {
	body, err := json.Marshal(recoveryOrder{r, id, lastIndex})
	if err == nil {
		_, err = c.do(ctx, http.MethodPost, "recover", nil, string(body))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", id, err)
	}
	return nil
}
