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

const (
	// askTimeout is well above the 3 s that a follower waits for its leader.
	askTimeout = 5 * time.Second
	// failoverTime is how long operator.AnyOf takes to move on from a server that hangs.
	failoverTime = 2 * time.Second
)

var errNoIP = errors.New("it has no IP")

func (h *Handler) servers(pods []*corev1.Pod) (servers []operator.Client) {
	for _, pod := range pods {
		if set.HasIP(pod) {
			servers = append(servers, h.client(pod))
		}
	}
	return servers
}

// ask returns the leader's State from any of the pods, the first if it can. Failing that it returns an
// answer, if there is one.
func (h *Handler) ask(ctx context.Context, pods ...*corev1.Pod) reply {
	servers := h.servers(pods)
	if len(servers) == 0 {
		return reply{err: errNoIP}
	}
	timeout := askTimeout
	if len(servers) > 1 {
		timeout += failoverTime
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	client := operator.AnyOf(servers...)
	status, err := client.Status(ctx)
	return reply{client.Current(), status, err}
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

func (r reply) cause() error {
	if r.err != nil {
		return r.err
	}
	return errors.New(r.status.Notice)
}

// await polls the leader's State until done accepts it, and reports whether it did. It leaves time to answer.
func (h *Handler) await(ctx context.Context, c *cluster, done func() bool) bool {
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithDeadline(ctx, deadline.Add(-time.Second))
	defer cancel()
	// The same server is asked for as long as it serves, so that one that hangs does not hold up each poll.
	servers := operator.AnyOf(append([]operator.Client{c.client}, h.servers(c.Pods)...)...)
	for !done() {
		if !sleep(ctx, 100*time.Millisecond) {
			return false
		}
		if status, err := servers.Status(ctx); err == nil && status.Notice == "" {
			c.state, c.client = *status.State, servers.Current()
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

// checkAllMatched returns an error if a member that answers is in none of the pods, as far as can be told.
// Addresses of a kind that we do not know would otherwise make every pod pass for no member.
func (c *cluster) checkAllMatched() error {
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

// checkSafeToStop is SafeToStop with the terminating pods. One that an annotation let go has no reservation,
// so the leader does not know that it is stopping.
func (c *cluster) checkSafeToStop(srv autopilot.ServerState) error {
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
