package webhook

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/hashicorp/raft"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/autopilot/autopilot"
)

// scaleDown has the server of a pod that will not be made again removed from the cluster.
func (h *Handler) scaleDown(ctx context.Context, c *cluster, pod *corev1.Pod, srv autopilot.ServerState, dryRun bool) (string, error) {
	if !srv.Retired {
		if err := h.checkOrder(c, pod); err != nil {
			return "", err
		}
		if err := c.checkMinQuorum(srv); err != nil {
			return "", err
		}
		// The guard judges the removal, and would count on a voter whose pod is terminating.
		if err := c.checkSafeToStop(srv); err != nil && len(c.stopping()) > 0 {
			return "", err
		}
	}
	if dryRun {
		return fmt.Sprintf("%q would be retired first", srv.ID), nil
	}
	if err := h.retire(ctx, c, pod.Name, srv.ID); err != nil {
		return "", fmt.Errorf("retiring its server %q: %w", srv.ID, err)
	}
	removed := func() bool {
		now, _ := c.state.Server(srv.ID)
		return !isMember(now)
	}
	if !h.await(ctx, c, removed) {
		return "", fmt.Errorf("its server %q is retired, and has yet to be removed%s", srv.ID, c.holdsOn(srv.ID))
	}
	return fmt.Sprintf("%q is retired, and has been removed", srv.ID), nil
}

// checkOrder has the highest ordinal go first. That order needs no lock among requests, or among webhooks.
func (h *Handler) checkOrder(c *cluster, pod *corev1.Pod) error {
	mine, _ := h.api.Ordinal(pod.Name)
	for _, other := range c.Pods {
		theirs, _ := h.api.Ordinal(other.Name)
		if srv, _ := c.serverIn(other); theirs > mine && !c.Wants(other.Name) && isMember(srv) {
			return fmt.Errorf("servers are retired one at a time, and that of %s is first", other.Name)
		}
	}
	return nil
}

// checkMinQuorum keeps a server from being retired in vain: it would be drained, and never removed.
func (c *cluster) checkMinQuorum(srv autopilot.ServerState) error {
	mayVote := func(s autopilot.ServerState) bool { return s.Suffrage == autopilot.Voter || isMember(s) && s.Eligible }
	left := 0
	for _, other := range c.state.Servers {
		if other.ID != srv.ID && mayVote(other) && !other.Retired {
			left++
		}
	}
	if floor := c.state.Config.MinQuorum; mayVote(srv) && left < floor {
		advice := "lower it with `autopilot config set min_quorum=" + fmt.Sprint(left) + "`"
		if left == 0 {
			advice = "stop the cluster by annotating the StatefulSet with " + overrideAnnotation + "=true"
		}
		return fmt.Errorf("MinQuorum is %d, and scaling down would leave %d to vote; scale %s up again, or %s", floor, left, c.Name, advice)
	}
	return nil
}

// retire notes that we retired a server, and does so. Only those in the notes are ever unretired, so an
// operator's own retirements stand.
func (h *Handler) retire(ctx context.Context, c *cluster, pod string, id raft.ServerID) error {
	if srv, _ := c.state.Server(id); srv.Retired {
		return nil
	}
	defer h.wake()
	if err := h.note(ctx, pod, &id); err != nil {
		return err
	}
	if err := c.client.Retire(ctx, id); err != nil {
		return err
	}
	return h.note(ctx, pod, &id) // if the StatefulSet was scaled up meanwhile, Run has dropped the first
}

func (h *Handler) notesName() string { return h.api.Name + "-retired" }

// note stores the ID that a pod's server had when it was retired or, with nil, drops that.
func (h *Handler) note(ctx context.Context, pod string, id *raft.ServerID) error {
	patch, err := json.Marshal(map[string]map[string]*raft.ServerID{"data": {pod: id}})
	if err == nil {
		_, err = h.api.Core.ConfigMaps(h.api.Namespace).Patch(ctx, h.notesName(), types.MergePatchType, patch, metav1.PatchOptions{})
	}
	if err != nil {
		return fmt.Errorf("writing to the ConfigMap %s: %w", h.notesName(), err)
	}
	return nil
}

// unretireWanted lets back the servers whose pods the StatefulSet wants again. It reports whether a
// retired server's pod is still there, as no pod changes if the StatefulSet then grows.
func (h *Handler) unretireWanted(ctx context.Context, c *cluster) (pending bool, err error) {
	notes, err := h.api.Core.ConfigMaps(h.api.Namespace).Get(ctx, h.notesName(), metav1.GetOptions{})
	if err != nil {
		return false, fmt.Errorf("reading the ConfigMap %s: %w", h.notesName(), err)
	}
	for pod, id := range notes.Data {
		pending = pending || c.Pod(pod) != nil
		if c.Wants(pod) {
			err = errors.Join(err, h.unretire(ctx, c, pod, raft.ServerID(id)))
		}
	}
	return pending, err
}

func (h *Handler) unretire(ctx context.Context, c *cluster, pod string, id raft.ServerID) error {
	// c is older than the notes, and may be from before the scaling down that wrote them.
	if now, err := h.api.Read(ctx); err != nil || !now.Wants(pod) {
		return err
	}
	if err := c.client.Unretire(ctx, id); err != nil && !errors.Is(err, autopilot.ErrUnknownServer) {
		return fmt.Errorf("unretiring %q: %w", id, err)
	}
	h.log.Info("unretired", "pod", pod, "id", id, "reason", "the StatefulSet wants the pod again")
	return h.note(ctx, pod, nil)
}
