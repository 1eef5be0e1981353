package webhook

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"
	corev1 "k8s.io/api/core/v1"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/kubernetes/internal/set"
	"github.com/autopilot/autopilot/operator"
)

// A cluster is the StatefulSet as Kubernetes has it, and its servers as their leader sees them.
type cluster struct {
	set.Set
	state  autopilot.State
	client operator.Client // of a server that reaches the leader
}

// A reply is what a pod's operator API said.
type reply struct {
	client operator.Client
	status operator.Status
	err    error
}

// askTimeout is well above the 3 s that a follower waits for its leader.
const askTimeout = 5 * time.Second

var errNoIP = errors.New("it has no IP")

func (h *Handler) ask(ctx context.Context, pod *corev1.Pod) reply {
	if !set.HasIP(pod) {
		return reply{err: errNoIP}
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	r := reply{client: h.client(pod)}
	r.status, r.err = r.client.Status(ctx)
	return r
}

func (r reply) fromLeader() bool { return r.err == nil && r.status.Notice == "" }

func (r reply) inNoCluster() bool {
	return r.err == nil && !r.fromLeader() && len(r.status.Members) == 0
}

// silent reports whether no process answered. A refused token or a bad certificate is an answer.
func (r reply) silent() bool {
	op := new(net.OpError)
	return errors.Is(r.err, errNoIP) || errors.Is(r.err, context.DeadlineExceeded) || errors.As(r.err, &op) && op.Op == "dial"
}

func (r reply) trouble() error {
	if r.err != nil {
		return r.err
	}
	return errors.New(r.status.Notice)
}

// askAll returns the first reply that has the leader's State. Failing that it returns an answer, if there is one.
func (h *Handler) askAll(ctx context.Context, pods []*corev1.Pod) reply {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	replies := make(chan reply, len(pods))
	for _, pod := range pods {
		go func() { replies <- h.ask(ctx, pod) }()
	}
	best := reply{err: errNoIP}
	for range pods {
		r := <-replies
		if r.fromLeader() {
			return r
		}
		if best.silent() && !errors.Is(r.err, errNoIP) {
			best = r
		}
	}
	return best
}

// await polls the leader's State until done accepts it, and reports whether it did. It leaves time to answer.
func (h *Handler) await(ctx context.Context, c *cluster, done func() bool) bool {
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithDeadline(ctx, deadline.Add(-time.Second))
	defer cancel()
	for !done() {
		if !pause(ctx, 100*time.Millisecond) {
			return false
		}
		if r := h.askAll(ctx, c.Pods); r.fromLeader() {
			c.state, c.client = *r.status.State, r.client
		}
	}
	return true
}

// runsIn reports whether a server is named like a pod, or has its IP or its DNS name.
func runsIn(srv autopilot.ServerState, pod *corev1.Pod) bool {
	at := func(address raft.ServerAddress) bool {
		host, _, _ := net.SplitHostPort(string(address))
		label, _, _ := strings.Cut(host, ".")
		return label == pod.Name || set.HasIP(pod) && slices.ContainsFunc(pod.Status.PodIPs, func(ip corev1.PodIP) bool { return ip.IP == host })
	}
	return string(srv.ID) == pod.Name || at(srv.Address) || at(srv.OwnAddress)
}

// serverIn returns the server of a pod. A dead one may have had the same address, so one that answers comes first.
func (c *cluster) serverIn(pod *corev1.Pod) (found autopilot.ServerState, ok bool) {
	for _, srv := range c.state.Servers {
		if runsIn(srv, pod) && (!ok || srv.Answering || !found.Answering && srv.Status == autopilot.StatusAlive) {
			found, ok = srv, true
		}
	}
	return found, ok
}

// checkPlaces returns an error if a member that answers is in none of the pods, as far as can be told.
// Addresses of a kind that we do not know would otherwise make every pod pass for no member.
func (c *cluster) checkPlaces() error {
	for _, srv := range c.state.Servers {
		if isMember(srv) && srv.Answering && !slices.ContainsFunc(c.Pods, func(p *corev1.Pod) bool { return runsIn(srv, p) }) {
			return fmt.Errorf("it may be the server %q, whose address %s is that of no pod", srv.ID, srv.Address)
		}
	}
	return nil
}

// stopping returns the voters whose pods are terminating. They may answer, and be stable, until the last moment.
func (c *cluster) stopping() (ids []raft.ServerID) {
	for _, pod := range c.Pods {
		if srv, _ := c.serverIn(pod); pod.DeletionTimestamp != nil && srv.Suffrage == autopilot.Voter {
			ids = append(ids, srv.ID)
		}
	}
	return ids
}

// checkSpare is SafeToStop with the terminating pods. One that an annotation let go has no reservation,
// so the leader does not know that it is stopping.
func (c *cluster) checkSpare(srv autopilot.ServerState) error {
	stopping := c.stopping()
	safe, reason := c.state.SafeToStop(append(stopping, srv.ID)...)
	if safe || srv.Suffrage != autopilot.Voter {
		return nil
	}
	for _, other := range stopping {
		reason += fmt.Sprintf("; the pod of %q is terminating", other)
	}
	if len(c.state.With(autopilot.Voter)) < 3 {
		return withOverride(errors.New(reason))
	}
	return errors.New(reason)
}

func isMember(srv autopilot.ServerState) bool {
	return srv.Suffrage == autopilot.Voter || srv.Suffrage == autopilot.NonVoter
}
