//go:build linux

package scenario

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot/operator"
)

// With three Nodes, a drained pod has nowhere to go until its Node is uncordoned.
func TestTwoDrainsAtOnce(t *testing.T) {
	w := deployKV(t, 3)
	pods := w.leaderFirst()[:2]
	drains := []*process{w.drain(pods[0]), w.drain(pods[1])}
	w.await("one drain ends", func(c *assert.CollectT) { assert.True(c, drains[0].ended() || drains[1].ended()) })
	first, second := 0, 1
	if drains[1].ended() {
		first, second = 1, 0
	}
	w.succeeds(drains[first])
	w.await("the other drain is told why it waits", func(c *assert.CollectT) {
		assert.Regexp(c, `will retry after 5s.* must stay: 1 stable voter of 3 would remain, and a majority is 2; "`+pods[first].id+`" is reserved`, drains[second].output())
	})
	w.requireNoHarm()
	require.False(t, drains[second].ended())

	w.kubectl("uncordon", pods[first].pod.Spec.NodeName)
	w.succeeds(drains[second])

	// Webhooks that know nothing of the second reservation release it.
	w.setDown("webhook", true)
	require.Len(t, w.state().Config.Reserved, 1)
	w.kubectl("uncordon", pods[second].pod.Spec.NodeName)
	w.setDown("webhook", false)
	w.settle(3)
	w.requireNoHarm()
}

func TestTwoDrainsCostTheQuorumWithoutTheWebhook(t *testing.T) {
	w := deployKV(t, 3)
	w.removeWebhook()
	for _, drain := range []*process{w.drain(w.pod("kv-0")), w.drain(w.pod("kv-1"))} {
		w.succeeds(drain)
	}
	w.requireQuorumLost()
}

func TestDrainWhileAnotherVoterIsDown(t *testing.T) {
	w := deployKV(t, 4)
	down := w.pod("kv-2")
	w.crash("kv-2")
	drain := w.drain(w.pod("kv-0"))
	w.await("the drain is told why it waits", func(c *assert.CollectT) {
		assert.Regexp(c, `kv-0 must stay: .*"`+down.id+`" is unhealthy`, drain.output())
	})
	w.requireKept("kv-1", "a majority is 2")

	// The pod that is down may go, which is how it is repaired.
	w.succeeds(w.drain(down))
	w.awaitSuccessor(down)
	assert.Regexp(t, `allowed: dry_run=false pod=kv-2 .*reason="its server is down"`, w.logs("webhook-"))
	require.False(t, drain.ended())
	w.kubectl("uncordon", down.pod.Spec.NodeName)
	w.setDown("kv-2", false)
	w.succeeds(drain)
	w.settle(3)
	w.requireNoHarm()
}

// The kv pod may not go at first, so its eviction is sent again while the webhook pod terminates.
func TestDrainOfANodeWithAWebhookPodAndAKVPod(t *testing.T) {
	for name, preStop := range map[string]bool{"as shipped": true, "without preStop": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t)
			w.sharedNode = true
			if !preStop {
				w.edits = []string{"lifecycle: {preStop", "# lifecycle: {preStop"}
			}
			w.addNodes("a", "b", "c", "a")
			w.deploy("deploy")
			pods := w.kubelet.live("kv")
			shared := slices.IndexFunc(pods, func(s sandbox) bool { return s.pod.Spec.NodeName == w.node("0") })
			other := pods[(shared+1)%3].id
			w.steer("another server is reserved", func(ctx context.Context, c operator.Client) error {
				_, err := c.Reserve(ctx, other, time.Hour, "test")
				return err
			})
			w.kubectl("--namespace="+w.webhookNamespace(), "wait", "poddisruptionbudget/webhook", "--for=jsonpath={.status.disruptionsAllowed}=1", "--timeout="+patience.String())
			require.NotEmpty(t, w.stillRoutedTo())
			drain := w.drain(pods[shared])
			w.await("the drain has asked twice, or has ended", func(c *assert.CollectT) {
				assert.True(c, drain.ended() || strings.Count(drain.output(), "must stay") >= 2)
			})
			w.steer("it is released", func(ctx context.Context, c operator.Client) error { return c.Release(ctx, other) })
			if preStop {
				w.succeeds(drain)
				w.settle(3)
			} else {
				<-drain.done
				assert.Contains(t, drain.output(), "failed calling webhook")
				assert.False(t, drain.cmd.ProcessState.Success())
			}
			w.requireNoHarm()
		})
	}
}

func TestAFailedNodeLosesItsPodWhateverTheWebhookWouldSay(t *testing.T) {
	w := deployKV(t, 3)
	// No server can be spared, and the pod's Node does not confirm its end.
	w.steer("another server is reserved", func(ctx context.Context, c operator.Client) error {
		_, err := c.Reserve(ctx, w.pod("kv-2").id, time.Hour, "test")
		return err
	})
	for _, name := range []string{"kv-0", "kv-1"} {
		w.kubelet.locked(func() { w.kubelet.lingering[name] = true })
		w.setDown("webhook", name == "kv-1")
		require.Error(t, w.delete(name))
		w.kubectl("taint", "node", w.pod(name).pod.Spec.NodeName, "failed=true:NoExecute")
		w.await(name+" is terminating", func(c *assert.CollectT) {
			pod, err := plane.core.Pods(w.namespace).Get(t.Context(), name, metav1.GetOptions{})
			require.NoError(c, err)
			assert.NotNil(c, pod.DeletionTimestamp)
		})
	}
}
