package webhook

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/autopilot/autopilot"
)

const (
	// reserveFor outlasts a restart of the webhook. Run renews a reservation when half of it is over.
	reserveFor = 10 * time.Minute
	// giveUpAfter is when a pod that was allowed to go and is still there will stay, as when a disruption
	// budget has held it. The API server gives a request a minute.
	giveUpAfter = time.Minute
)

// A holder is our name on a reservation. It tells any webhook which pod the reservation was made for.
type holder struct {
	pod string
	uid types.UID
}

func (h holder) String() string { return "kubernetes/" + h.pod + "/" + string(h.uid) }

func holderOf(r autopilot.Reservation) (holder, bool) {
	parts := strings.Split(r.Holder, "/")
	if len(parts) != 3 || parts[0] != "kubernetes" {
		return holder{}, false
	}
	return holder{parts[1], types.UID(parts[2])}, true
}

// reserve sets aside the server of a pod that will be made again, and sees that it does not lead.
func (h *Handler) reserve(ctx context.Context, c *cluster, pod *corev1.Pod, srv autopilot.ServerState, dryRun bool) (string, error) {
	if err := c.checkSafeToStop(srv); err != nil {
		return "", err
	}
	id := srv.ID
	var earlier holder
	if i := slices.IndexFunc(c.state.Config.Reserved, func(r autopilot.Reservation) bool { return r.ID == id && c.state.Time.Before(r.Until) }); i >= 0 {
		earlier, _ = holderOf(c.state.Config.Reserved[i])
		if earlier.pod != pod.Name {
			return "", fmt.Errorf("its server %q is reserved by %q, and must be released first", id, c.state.Config.Reserved[i].Holder)
		}
	}
	if dryRun {
		return fmt.Sprintf("%q would be reserved", id), nil
	}
	if earlier.uid != "" && earlier.uid != pod.UID { // a successor that goes before it is stable, as in a rollback
		if err := c.client.Release(ctx, id); err != nil {
			return "", fmt.Errorf("releasing %q from the pod before it: %w", id, err)
		}
	}
	defer h.wake()
	if _, err := c.client.Reserve(ctx, id, reserveFor, holder{pod.Name, pod.UID}.String()); err != nil {
		return "", reasonOf(err)
	}
	return fmt.Sprintf("%q is reserved", id), h.handOver(ctx, c, id)
}

// handOver waits until a reserved server does not lead. It asks for that only while the autopilot is paused.
func (h *Handler) handOver(ctx context.Context, c *cluster, id raft.ServerID) error {
	// Leadership may have moved to it just before it was reserved.
	done := func() bool {
		srv, _ := c.state.Server(id)
		return srv.Reserved && c.state.Leader != id
	}
	if c.state.Config.Paused && c.state.Leader == id {
		if err := c.client.Transfer(ctx, ""); err != nil {
			return fmt.Errorf("its server %q leads, and cannot hand over: %w", id, reasonOf(err))
		}
	}
	if !h.await(ctx, c, done) {
		return fmt.Errorf("its server %q has yet to hand over leadership%s", id, c.holdsOn(id))
	}
	return nil
}

// holdsOn returns the reasons of a server's Holds, each after a semicolon.
func (c *cluster) holdsOn(id raft.ServerID) (reasons string) {
	for _, hold := range c.state.Holds {
		if hold.ID == id {
			reasons += "; " + hold.Error()
		}
	}
	return reasons
}
