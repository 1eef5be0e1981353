package webhook

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/kubernetes/internal/set"
)

// decide returns why a pod may go, having made that safe, or else an error with why not.
func (h *Handler) decide(ctx context.Context, name string, only *metav1.Preconditions, dryRun bool) (reason string, err error) {
	s, err := h.api.Read(ctx)
	if apierrors.IsNotFound(err) {
		return "the StatefulSet has been deleted", nil
	} else if err != nil {
		return "", err
	}
	pod := s.Pod(name)
	if reason := unguarded(s, pod); reason != "" {
		return reason, nil
	}
	if only != nil && only.UID != nil && *only.UID != pod.UID {
		return "the request is for an earlier pod of that name, so the API server will refuse it", nil
	}

	// The pod's own server comes first: should there be two clusters, its word is for the one that it is in.
	own := h.ask(ctx, pod)
	r := own
	if !r.fromLeader() {
		r = h.ask(ctx, slices.DeleteFunc(slices.Clone(s.Pods), func(p *corev1.Pod) bool { return p == pod })...)
	}
	if !r.fromLeader() {
		return withoutLeader(pod, own, r)
	}
	c := &cluster{Set: s, state: *r.status.State, client: r.client}

	srv, known := c.serverIn(pod)
	if own.status.ID != "" { // a server without a leader says who it is
		srv, known = c.state.Server(own.status.ID)
	}
	reason, err = c.harmless(srv, own)
	switch {
	case err != nil:
		return "", err
	case reason != "":
		if known && !s.Wants(name) && !dryRun {
			if err := h.retire(ctx, c, name, srv.ID); err != nil {
				h.log.Warn("cannot retire a server that is scaled away", "pod", name, "id", srv.ID, "error", err)
			}
		}
		return reason, nil
	case !s.Wants(name):
		return h.scaleDown(ctx, c, pod, srv, dryRun)
	default:
		return h.reserve(ctx, c, pod, srv, dryRun)
	}
}

// unguarded returns why Kubernetes alone shows that a pod may go, if it does.
func unguarded(s set.Set, pod *corev1.Pod) string {
	switch {
	case pod == nil:
		return "the StatefulSet has no such pod"
	case pod.DeletionTimestamp != nil:
		return "it is terminating already"
	case pod.Annotations[overrideAnnotation] == "true", s.Annotations[overrideAnnotation] == "true":
		return "the annotation " + overrideAnnotation + " is set"
	case slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Reason == "DeletionByTaintManager" && c.Status == corev1.ConditionTrue
	}):
		return "its Node has a NoExecute taint" // that controller would not ask again
	case s.DeletionTimestamp != nil:
		return "the StatefulSet is being deleted"
	}
	return ""
}

// withoutLeader keeps every server that an election may need.
func withoutLeader(pod *corev1.Pod, own, others reply) (reason string, err error) {
	switch {
	case own.inNoCluster():
		return "its server is in no cluster yet", nil
	case !own.silent():
		err = fmt.Errorf("its server answers, and no leader does (%w)", own.cause())
	case others.silent() && set.HasIP(pod) && ready(pod):
		// More likely than that all are down is that the webhook is cut off, or has the wrong port.
		err = fmt.Errorf("it is Ready, and the webhook reaches no server (%w)", own.err)
	default:
		return "its server is down", nil
	}
	return "", withOverride(err)
}

// withOverride is for a refusal that waiting may not end.
func withOverride(err error) error {
	return fmt.Errorf("%w; to override this, annotate the pod with %s=true", err, overrideAnnotation)
}

func ready(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// harmless returns why the cluster loses nothing with a pod, if it does not.
func (c *cluster) harmless(srv autopilot.ServerState, own reply) (reason string, err error) {
	if !srv.Answering && !own.silent() && own.status.ID == "" && !own.inNoCluster() {
		if err := c.checkAllMatched(); err != nil {
			return "", withOverride(err)
		}
	}
	switch {
	case !isMember(srv):
		return "its server is no member", nil
	case !srv.Answering && own.silent():
		return "its server is down", nil
	// It can neither store a reservation nor hand over, and the others elect nobody while it runs.
	case srv.Stalled && srv.ID == c.state.Leader && c.checkSafeToStop(srv) == nil:
		return "its server leads, and is stalled", nil
	}
	return "", nil
}

// reasonOf leaves of a Hold what a reader of kubectl's output needs.
func reasonOf(err error) error {
	if h := (autopilot.Hold{}); errors.As(err, &h) {
		return errors.New(h.Reason)
	}
	return err
}
