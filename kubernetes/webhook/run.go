package webhook

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/kubernetes/internal/set"
)

// Run finishes what reviews have begun, here or in an earlier process, until ctx ends. It releases each
// reservation once the pod's successor is stable, and unretires a server when the StatefulSet grows again.
func (h *Handler) Run(ctx context.Context) {
	seen, warned := successorTimes{}, time.Time{}
	for sleep(ctx, time.Second) {
		s, pending, err := h.followUp(ctx, seen)
		if err == nil && !pending {
			err = h.api.AwaitChange(ctx, s, h.woken)
		}
		if err == nil {
			warned = time.Time{}
		} else if ctx.Err() == nil && time.Since(warned) > time.Minute {
			warned = time.Now()
			h.log.Warn("cannot look after reservations and retirements", "error", err)
		}
	}
}

// wake tells Run of work that no change to a pod may follow.
func (h *Handler) wake() {
	select {
	case h.woken <- struct{}{}:
	default:
	}
}

// successorTimes has, for each holder, when its pod's successor was first seen running, by the leader's clock.
type successorTimes map[holder]time.Time

// followUp does what is due, and reports whether more may come due while no pod changes.
func (h *Handler) followUp(ctx context.Context, seen successorTimes) (s set.Set, pending bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	s, err = h.api.Read(ctx)
	if err != nil {
		return s, false, err
	}
	r := h.ask(ctx, s.Pods...)
	if !r.fromLeader() {
		return s, false, fmt.Errorf("no leader answers: %w", r.cause())
	}
	c, before := &cluster{Set: s, state: *r.status.State, client: r.client}, maps.Clone(seen)
	clear(seen)
	for _, reservation := range c.state.Config.Reserved {
		who, ours := holderOf(reservation)
		if !ours {
			continue
		}
		if pod := c.Pod(who.pod); pod != nil && pod.UID != who.uid && set.Running(pod) {
			seen[who] = before[who]
			if seen[who].IsZero() || c.state.Time.Before(seen[who]) { // another leader's clock may be behind
				seen[who] = c.state.Time
			}
		}
		pending, err = true, errors.Join(err, h.releaseOrRenew(ctx, c, reservation, who, seen[who]))
	}
	retiring, unretireErr := h.unretireWanted(ctx, c)
	return s, pending || retiring, errors.Join(err, unretireErr)
}

// releaseOrRenew releases a reservation that has served, and renews one that is still needed.
func (h *Handler) releaseOrRenew(ctx context.Context, c *cluster, r autopilot.Reservation, who holder, successorSeen time.Time) error {
	if reason := c.releaseReason(r, who, successorSeen); reason != "" {
		if err := c.client.Release(ctx, r.ID); err != nil {
			return fmt.Errorf("releasing %q: %w", r.ID, err)
		}
		h.log.Info("released", "pod", who.pod, "id", r.ID, "reason", reason)
	} else if r.Until.Sub(c.state.Time) < reserveFor/2 {
		if _, err := c.client.Reserve(ctx, r.ID, reserveFor, r.Holder); err != nil {
			return fmt.Errorf("renewing a reservation: %w", err)
		}
	}
	return nil
}

// releaseReason returns why a reservation is no longer needed, if it is not.
func (c *cluster) releaseReason(r autopilot.Reservation, who holder, successorSeen time.Time) string {
	pod := c.Pod(who.pod)
	switch {
	case pod == nil && !c.Wants(who.pod):
		return "the pod has been scaled away"
	case pod == nil, pod.DeletionTimestamp != nil:
		return ""
	case pod.UID == who.uid:
		if granted := r.Until.Add(-reserveFor); c.state.Time.Sub(granted) > giveUpAfter {
			return "the pod was not deleted after all"
		}
		return ""
	}
	// A server that was stopped a moment ago passes for stable until the leader has missed it.
	if srv, _ := c.serverIn(pod); set.Running(pod) && srv.Stable && srv.LastContact.Sub(successorSeen) >= c.state.Config.LastContactThreshold {
		return "the pod's successor is stable"
	}
	return ""
}
