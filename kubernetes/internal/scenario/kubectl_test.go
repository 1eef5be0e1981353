//go:build linux

package scenario

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	policyv1 "k8s.io/api/policy/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func (w *world) startKubectl(args ...string) *process {
	p, err := w.start("kubectl", nil, "kubectl", append([]string{"--kubeconfig=" + plane.admin}, args...)...)
	require.NoError(w.t, err)
	return p
}

// succeeds waits for a process to end well, and returns its output.
func (w *world) succeeds(p *process) string {
	w.t.Helper()
	select {
	case <-p.done:
	case <-time.After(patience):
	}
	require.True(w.t, p.ended() && p.cmd.ProcessState.Success(), "%s\n%s", p.cmd, p.output())
	return p.output()
}

func (w *world) kubectl(args ...string) string {
	w.t.Helper()
	return w.succeeds(w.startKubectl(args...))
}

// inKV is kubectl in kv's namespace.
func (w *world) inKV(args ...string) string {
	w.t.Helper()
	return w.kubectl(append([]string{"--namespace=" + w.namespace}, args...)...)
}

func (w *world) drain(s sandbox) *process { return w.startKubectl("drain", s.pod.Spec.NodeName) }

func (w *world) evict(pod string, dryRun ...string) error {
	eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Name: pod, Namespace: w.namespace}, DeleteOptions: &metav1.DeleteOptions{DryRun: dryRun}}
	return plane.core.Pods(w.namespace).EvictV1(w.t.Context(), eviction)
}

func (w *world) delete(pod string, dryRun ...string) error {
	return plane.core.Pods(w.namespace).Delete(w.t.Context(), pod, metav1.DeleteOptions{DryRun: dryRun})
}

// remove asks until a pod may go, as the cluster of a busy machine is not always stable.
func (w *world) remove(pod string, how func(string, ...string) error) {
	w.t.Helper()
	w.await(pod+" may go", func(c *assert.CollectT) { assert.NoError(c, how(pod)) })
}

// replace removes a pod, and waits for its successor to be on a Node.
func (w *world) replace(pod string, how func(string, ...string) error) {
	w.t.Helper()
	old := w.pod(pod)
	w.remove(pod, how)
	w.awaitSuccessor(old)
}

func (w *world) awaitSuccessor(old sandbox) {
	w.t.Helper()
	w.await(old.pod.Name+" has a successor", func(c *assert.CollectT) {
		assert.True(c, slices.ContainsFunc(w.kubelet.live("kv"), func(s sandbox) bool { return s.pod.Name == old.pod.Name && s.pod.UID != old.pod.UID }))
	})
}

// requireKept has a pod evicted and deleted. Each must be refused every time, and in the end for a reason that matches.
func (w *world) requireKept(pod, reason string) {
	w.t.Helper()
	for _, how := range []func(string, ...string) error{w.evict, w.delete} {
		w.await(pod+" is kept", func(c *assert.CollectT) {
			err := how(pod)
			assert.Error(w.t, err, "%s was let go", pod)
			var refusal *apierrors.StatusError
			require.ErrorAs(c, err, &refusal)
			assert.EqualValues(c, http.StatusTooManyRequests, refusal.Status().Code)
			assert.Regexp(c, pod+" must stay: .*"+reason, refusal.Status().Message)
		})
	}
}

// awaitRefusal waits until the StatefulSet's controller is refused. Its events would not do, as it
// drops them after the first 25.
func (w *world) awaitRefusal(pod, reason string) {
	w.t.Helper()
	w.await("the controller may not delete "+pod, func(c *assert.CollectT) {
		w.nudge()
		assert.Regexp(c, "refused: dry_run=false pod="+pod+" user=.*statefulset-controller reason=.*"+reason, w.logs("webhook-"))
	})
}

func (w *world) removeWebhook() {
	w.kubectl("delete", "validatingwebhookconfiguration", w.webhookNamespace())
	w.setDown("webhook", true)
	w.await("the webhook is not asked", func(c *assert.CollectT) { assert.NoError(c, w.delete("kv-0", metav1.DryRunAll)) })
}

// requireLeastRBAC compares what a Role and a ClusterRole grant with what the API server's audit log has of their user.
func (w *world) requireLeastRBAC(namespace, account, clusterRole string) {
	w.t.Helper()
	var roles rbacv1.RoleList
	require.NoError(w.t, json.Unmarshal([]byte(w.inKV("get", "-o=json", "role/"+account, "clusterrole/"+clusterRole)), &roles))
	var granted []string
	for _, role := range roles.Items {
		for _, rule := range role.Rules {
			for _, verb := range rule.Verbs {
				granted = append(granted, verb+" "+strings.Join(rule.Resources, ","))
			}
		}
	}
	require.ElementsMatch(w.t, granted, slices.Collect(maps.Keys(w.requestsOf(namespace, account))))
}

// requestsOf counts a service account's requests in the audit log, by verb and resource.
func (w *world) requestsOf(namespace, account string) map[string]int {
	audit, err := os.ReadFile(plane.path("audit"))
	require.NoError(w.t, err)
	used := map[string]int{}
	for line := range strings.Lines(string(audit)) {
		var event struct {
			Verb      string
			User      struct{ Username string }
			ObjectRef struct{ Resource string }
		}
		if json.Unmarshal([]byte(line), &event) == nil && event.User.Username == "system:serviceaccount:"+namespace+":"+account { // the last may be half written
			used[event.Verb+" "+event.ObjectRef.Resource]++
		}
	}
	return used
}

// nudge has the StatefulSet's controller look again, as the docs advise.
func (w *world) nudge() {
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {"nudged": "%d"}}}`, time.Now().Unix()/2)
	plane.core.RESTClient().Patch(types.MergePatchType).AbsPath("/apis/apps/v1/namespaces", w.namespace, "statefulsets/kv").Body(patch).Do(w.t.Context())
}
