package operator

import (
	"errors"
	"fmt"
	"slices"

	"github.com/autopilot/autopilot"
)

// removal tells what a server without a leader knows of its own removal, or nothing.
//
// Raft tries once to send a server the entry that removes it. That need not be committed, and a joiner
// replays configurations without itself too, so only the leader's own step makes it certain.
func (h *Handler) removal() string {
	members := h.members()
	if h.options.ID == "" || len(members) == 0 || slices.ContainsFunc(members, func(m Member) bool { return m.ID == h.options.ID }) {
		return ""
	}
	h.mirror.mu.Lock()
	last := h.mirror.status.State
	h.mirror.mu.Unlock()
	if last != nil {
		for _, step := range slices.Backward(last.Steps) {
			if step.ID == h.options.ID && step.Action == autopilot.ActionRemove {
				return fmt.Sprintf("this server has been removed from the cluster by %q, as %s", last.Leader, step.Reason)
			} else if step.ID == h.options.ID {
				break
			}
		}
	}
	return "this server is not in the last raft configuration that it was sent: it has been removed, unless it was cut off while it was joining"
}

// explainRemoval adds to the error of a server that knows no leader that it is no member, if it is none.
func (h *Handler) explainRemoval(err error) error {
	if errors.Is(err, autopilot.NotLeaderError{}) {
		if removal := h.removal(); removal != "" {
			return fmt.Errorf("%w: %s", err, removal)
		}
	}
	return err
}
