//go:build linux

package scenario

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot/operator"
)

const unguarded = "autopilot.raft/unguarded"

// addPod makes one that no controller owns, and that may run in a restricted namespace.
func (w *world) addPod(namespace, name string) {
	w.kubectl("--namespace="+namespace, "run", name, "--image="+idleImage, "--override-type=strategic", fmt.Sprintf(`--overrides={"spec": {
		"securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
		"containers": [{"name": %q, "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}}]}}`, name))
}

func TestDryRunsChangeNothing(t *testing.T) {
	w := deployKV(t, 3)
	for _, s := range w.kubelet.live("kv") {
		w.kubectl("drain", "--dry-run=server", s.pod.Spec.NodeName)
		w.remove(s.pod.Name, func(pod string, _ ...string) error { return w.delete(pod, metav1.DryRunAll) })
	}
	assert.Empty(t, w.state().Config.Reserved)
	assert.NotContains(t, w.logs("webhook-"), "dry_run=false")

	// It is refused as the real thing would be.
	w.steer("kv-0 is reserved by hand", func(ctx context.Context, c operator.Client) error {
		_, err := c.Reserve(ctx, w.pod("kv-0").id, time.Hour, "repairs")
		return err
	})
	assert.True(t, apierrors.IsTooManyRequests(w.evict("kv-1", metav1.DryRunAll)))
	w.requireKept("kv-0", `reserved by "repairs"`)
	require.Len(t, w.state().Config.Reserved, 1)
	assert.Equal(t, "repairs", w.state().Config.Reserved[0].Holder)
}

// With one of three voters down, the cluster can spare nothing.
func TestWhatIsHarmlessIsNeverBlocked(t *testing.T) {
	w := deployKV(t, 4)
	w.steer("it is paused", func(ctx context.Context, c operator.Client) error { return c.Pause(ctx) })
	w.scale(4)
	w.await("a server runs that is no member", func(c *assert.CollectT) { assert.Len(c, w.running(), 4) })
	w.crash("kv-2")
	w.requireKept("kv-0", "a majority is 2")

	w.replace("kv-3", w.evict)
	for _, name := range []string{"backup", "kv-7"} {
		w.addPod(w.namespace, name)
		w.remove(name, w.evict)
	}
	w.replace("kv-2", w.delete)
	assert.Empty(t, w.state().Config.Reserved)
	w.requireNoHarm()

	w.inKV("annotate", "statefulset/kv", unguarded+"=true")
	assert.NoError(t, w.evict("kv-0", metav1.DryRunAll))
	w.inKV("annotate", "statefulset/kv", unguarded+"-")

	// Without this condition, the webhook itself must tell that the namespace is being deleted.
	w.kubectl("patch", "validatingwebhookconfiguration", w.webhookNamespace(), "--patch",
		`{"webhooks": [{"name": "deletions.autopilot.raft", "matchConditions": [{"name": "namespace-stays", "$patch": "delete"}]}]}`)
	w.kubectl("delete", "namespace", w.namespace)
}

// The leader knows nothing of a pod that an annotation has let go, and its server is stable to the last.
func TestTerminatingPodCountsAsStopped(t *testing.T) {
	w := deployKV(t, 3)
	w.kubelet.locked(func() { w.kubelet.lingering["kv-2"] = true })
	w.inKV("annotate", "pod/kv-2", unguarded+"=true")
	require.NoError(t, w.evict("kv-2"))
	w.inKV("annotate", "pod/kv-2", unguarded+"-")
	assert.Empty(t, w.state().Config.Reserved)

	w.requireKept("kv-1", `the pod of "`+string(w.pod("kv-2").id)+`" is terminating`)
	require.NoError(t, w.evict("kv-2"))
	require.NoError(t, w.delete("kv-2"))
	w.kubelet.locked(func() { w.kubelet.lingering["kv-2"] = false })
	w.settle(3)
	w.requireNoHarm()
}

// The API server asks the budget after the webhook, and tells the webhook nothing.
func TestReservationEndsWhenABudgetHoldsTheEviction(t *testing.T) {
	w := deployKV(t, 3)
	w.inKV("create", "poddisruptionbudget", "kv", "--selector=app=kv", "--min-available=3")
	w.inKV("wait", "poddisruptionbudget/kv", "--for=jsonpath={.status.currentHealthy}=3", "--timeout="+patience.String())
	w.await("the budget holds it", func(c *assert.CollectT) { assert.ErrorContains(c, w.evict("kv-0"), "disruption budget") })
	require.Len(t, w.state().Config.Reserved, 1)
	w.settle(3) // long before it would expire
}

func TestWithoutALeaderServersThatAnswerAreKept(t *testing.T) {
	w := deployKV(t, 3)
	w.setDown("kv-1", true)
	w.setDown("kv-2", true)
	w.requireQuorumLost()
	w.requireKept("kv-0", "its server answers, and no leader does .*annotate the pod with "+unguarded+"=true")

	w.replace("kv-1", w.delete)
	w.replace("kv-2", w.evict)
	w.inKV("annotate", "pod/kv-0", unguarded+"=true")
	require.NoError(t, w.evict("kv-0", metav1.DryRunAll))
	w.setDown("kv-1", false)
	w.setDown("kv-2", false)
	w.settle(3)
	w.requireWritesKept()
}

func TestWebhookThatIsDownHoldsOnlyOurPods(t *testing.T) {
	w := deployKV(t, 3)
	w.apiRoute.setCut(true)
	w.requireKept("kv-0", "reading the StatefulSet")
	w.apiRoute.setCut(false)

	w.setDown("webhook", true)
	for _, err := range []error{w.evict("kv-0"), w.delete("kv-0")} {
		assert.True(t, apierrors.IsInternalError(err), err)
	}
	w.addPod(w.namespace, "backup")
	assert.NoError(t, w.evict("backup"))
	w.addPod(w.webhookNamespace(), "kv-0")
	w.kubectl("--namespace="+w.webhookNamespace(), "delete", "pods", "--all")

	old := w.pod("kv-1")
	w.inKV("annotate", "pod/kv-1", unguarded+"=true")
	require.NoError(t, w.delete("kv-1"))
	w.awaitSuccessor(old)
	w.settle(3)
	w.requireNoHarm()
	w.kubectl("delete", "namespace", w.namespace)
}
