//go:build linux

package scenario

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/raft"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/autopilot/autopilot/internal/signal"
)

// Images that are not the Dockerfile's.
const (
	missingImage = "missing" // cannot be pulled, so its pod stays Pending
	idleImage    = "idle"    // runs, and serves nothing
)

// A kubelet stands in for that of every Node of one test, and for the scheduler.
type kubelet struct {
	*world
	work sync.WaitGroup

	mu        sync.Mutex
	sandboxes []*sandbox
	down      map[string]bool // by the pod's name or its label app: the process is killed, and not started again
	lingering map[string]bool // the process of a terminating pod runs on, as during a preStop hook
}

// A sandbox is one pod's life on its Node.
type sandbox struct {
	pod *corev1.Pod
	ip  string

	// Under the kubelet's lock.
	terminating, gone bool
	ready             bool
	unreadySince      time.Time     // as it terminates
	id                raft.ServerID // of its server, while that runs and has not been told to stop
	process           *process
}

func (k *kubelet) locked(f func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	f()
}

// live returns copies of the sandboxes that have the label app.
func (k *kubelet) live(app string) (found []sandbox) {
	k.locked(func() {
		for _, s := range k.sandboxes {
			if !s.gone && s.pod.Labels["app"] == app {
				found = append(found, *s)
			}
		}
	})
	return found
}

func (k *kubelet) run(ctx context.Context) {
	defer k.work.Wait()
	for pause(ctx) {
		for _, namespace := range []string{k.namespace, k.webhookNamespace()} {
			if list, err := plane.core.Pods(namespace).List(ctx, metav1.ListOptions{}); err == nil {
				k.sync(ctx, namespace, list.Items)
			}
		}
	}
}

func (k *kubelet) sync(ctx context.Context, namespace string, pods []corev1.Pod) {
	k.locked(func() {
		for i := range pods {
			if pod := &pods[i]; pod.Spec.NodeName != "" && !slices.ContainsFunc(k.sandboxes, func(s *sandbox) bool { return s.pod.UID == pod.UID }) {
				s := &sandbox{pod: pod, ip: nextIP()}
				k.sandboxes = append(k.sandboxes, s)
				k.work.Go(func() { k.runPod(ctx, s) })
			}
		}
		for _, s := range k.sandboxes {
			stays := func(p corev1.Pod) bool { return p.UID == s.pod.UID && p.DeletionTimestamp == nil }
			s.terminating = s.terminating || s.pod.Namespace == namespace && !slices.ContainsFunc(pods, stays)
		}
	})
	if i := slices.IndexFunc(pods, func(p corev1.Pod) bool { return p.Spec.NodeName == "" }); i >= 0 && !k.realScheduler {
		k.schedule(ctx, &pods[i], pods)
	}
}

// schedule gives each kv a Node of its own, and every other pod the Node "other". It is tried again if it fails.
func (k *kubelet) schedule(ctx context.Context, pod *corev1.Pod, pods []corev1.Pod) {
	nodes, err := plane.core.Nodes().List(ctx, metav1.ListOptions{LabelSelector: "test=" + k.namespace})
	if err != nil {
		return
	}
	for _, node := range nodes.Items {
		taken := slices.ContainsFunc(pods, func(p corev1.Pod) bool { return p.Spec.NodeName == node.Name })
		other, kv := node.Name == k.node("other"), pod.Labels["app"] == "kv"
		if k.sharedNode && !kv { // one webhook pod goes to the first Node, if it may
			other = other || node.Name == k.node("0") && !slices.ContainsFunc(pods, func(p corev1.Pod) bool { return p.Spec.NodeName == node.Name })
		}
		if !node.Spec.Unschedulable && !slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Effect == corev1.TaintEffectNoExecute }) && (kv && !other && !taken || !kv && other) {
			binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: pod.Name, UID: pod.UID}, Target: corev1.ObjectReference{Kind: "Node", Name: node.Name}}
			_ = plane.core.Pods(pod.Namespace).Bind(ctx, binding, metav1.CreateOptions{})
			return
		}
	}
}

func (k *kubelet) runPod(ctx context.Context, s *sandbox) {
	var (
		p        *process
		phase    = corev1.PodPending
		reported string
	)
	for ; ctx.Err() == nil; pause(ctx) {
		var down, stop bool
		k.locked(func() {
			down, stop = k.down[s.pod.Name] || k.down[s.pod.Labels["app"]], s.terminating && !k.lingering[s.pod.Name]
		})
		if stop {
			k.terminate(ctx, s, p)
			break
		}
		switch image := s.pod.Spec.Containers[0].Image; {
		case image == missingImage:
		case image == idleImage:
			phase = corev1.PodRunning
		case p != nil && (down || p.ended()):
			p.kill()
			p = nil
			k.locked(func() { s.id, s.process = "", nil })
		case p == nil && !down && reported != "":
			var err error
			p, err = k.startContainer(ctx, s)
			if err == nil {
				phase = corev1.PodRunning
			} else if !apierrors.IsNotFound(err) && ctx.Err() == nil { // a Secret may come later
				k.t.Logf("starting %s: %v", s.pod.Name, err)
			}
		}
		ready := phase == corev1.PodRunning && probe(ctx, s)
		k.locked(func() {
			s.ready, s.process = ready, p
			if p != nil && s.id == "" {
				s.id = idIn(p.output())
			}
		})
		if status := statusOf(s, phase, ready); status != reported && report(ctx, s, status) == nil {
			reported = status
		}
	}
	if p != nil {
		p.kill()
	}
}

// terminate ends the process, and then the pod.
func (k *kubelet) terminate(ctx context.Context, s *sandbox, p *process) {
	var id raft.ServerID
	k.locked(func() { id, s.id, s.ready, s.unreadySince = s.id, "", false, time.Now() })
	if hooks := s.pod.Spec.Containers[0].Lifecycle; hooks != nil && p != nil {
		signal.Sleep(ctx, time.Duration(hooks.PreStop.Sleep.Seconds)*time.Second)
	}
	if p != nil {
		k.witness.stopping(ctx, id)
		_ = p.cmd.Process.Signal(syscall.SIGTERM) // it may have ended
		select {
		case <-p.done:
		case <-ctx.Done():
		case <-time.After(time.Duration(*s.pod.Spec.TerminationGracePeriodSeconds) * time.Second):
		}
		p.kill()
	}
	k.locked(func() { s.gone = true })
	options := metav1.DeleteOptions{GracePeriodSeconds: new(int64), Preconditions: metav1.NewUIDPreconditions(string(s.pod.UID))}
	for ; ctx.Err() == nil; pause(ctx) {
		if err := plane.core.Pods(s.pod.Namespace).Delete(ctx, s.pod.Name, options); err == nil || apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
			return
		}
	}
}

func probe(ctx context.Context, s *sandbox) bool {
	p := s.pod.Spec.Containers[0].ReadinessProbe
	if p == nil {
		return true
	}
	status, _ := request(ctx, http.MethodGet, fmt.Sprintf("%s://%s:%d%s", p.HTTPGet.Scheme, s.ip, p.HTTPGet.Port.IntVal, p.HTTPGet.Path), "")
	return status == http.StatusOK
}

func statusOf(s *sandbox, phase corev1.PodPhase, ready bool) string {
	condition := map[bool]string{true: "True", false: "False"}[ready]
	return fmt.Sprintf(`{"metadata": {"uid": %q}, "status": {"phase": %q, "podIP": %q, "podIPs": [{"ip": %[3]q}], "conditions": [{"type": "Ready", "status": %q}]}}`,
		s.pod.UID, phase, s.ip, condition)
}

func report(ctx context.Context, s *sandbox, status string) error {
	_, err := plane.core.Pods(s.pod.Namespace).Patch(ctx, s.pod.Name, types.StrategicMergePatchType, []byte(status), metav1.PatchOptions{}, "status")
	return err
}
