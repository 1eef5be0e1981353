package operator

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// forwardedHeader marks a request from another server. It is never passed on, so none can loop.
const forwardedHeader = "Autopilot-Forwarded"

func (h *Handler) mayForward(x exchange, leader raft.ServerID) bool {
	return leader != "" && h.options.URL != nil && x.Header.Get(forwardedHeader) == ""
}

// forward has the leader answer. If it returns an error it has written nothing.
func (h *Handler) forward(x exchange, leader raft.ServerID) error {
	return h.forwardEdited(x, leader, func(body []byte) ([]byte, error) { return body, nil })
}

// forwardEdited is forward for an answer that edit may change or refuse.
func (h *Handler) forwardEdited(x exchange, leader raft.ServerID, edit func(body []byte) ([]byte, error)) error {
	x.turn.end()
	ctx := x.Context()
	if !changes(x.Request) { // a transfer changes the leader, and its answer is still wanted
		var cancel context.CancelFunc
		ctx, cancel = h.whileLedBy(ctx, leader)
		defer cancel()
	}
	base, err := h.options.URL(leader)
	if err != nil {
		return unreachable(leader, err)
	}
	req, err := http.NewRequestWithContext(ctx, x.Method, strings.TrimSuffix(base, "/")+x.URL.Path+"?"+x.URL.RawQuery, bytes.NewReader(x.body))
	if err != nil {
		return unreachable(leader, err)
	}
	for _, name := range []string{"Authorization", "X-Consul-Token", "X-Vault-Token", "Cookie"} {
		req.Header[name] = x.Header[name]
	}
	resp, body, err := Client{HTTP: h.peers, forwarded: true}.send(req)
	if err != nil {
		return unreachable(leader, err)
	}
	body, err = edit(body)
	if err == nil {
		x.send(resp.StatusCode, resp.Header.Get("Content-Type"), body)
	}
	return err
}

func unreachable(leader raft.ServerID, err error) error {
	if withURL := new(url.Error); errors.As(err, &withURL) {
		err = withURL.Err // the query may have a token in it
	}
	return failure(http.StatusBadGateway, "the leader %q cannot be reached: %w", leader, err)
}

// whileLedBy returns a context that ends when this server stops following a leader, so that
// nothing keeps waiting for one that hangs.
func (h *Handler) whileLedBy(ctx context.Context, leader raft.ServerID) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for _, err := range h.pilot.Subscribe(ctx) {
			if leaderIn(err) != leader {
				cancel(errors.New("it no longer leads"))
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// leaderIn returns the leader that a follower's error names.
func leaderIn(err error) raft.ServerID {
	var follower autopilot.NotLeaderError
	errors.As(err, &follower)
	return follower.Leader
}
