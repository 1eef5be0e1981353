//go:build linux

package scenario

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

func (w *world) rollOut() {
	w.t.Helper()
	status := w.startKubectl("--namespace="+w.namespace, "rollout", "status", "statefulset/kv")
	w.await("the update ends", func(c *assert.CollectT) {
		w.nudge()
		assert.True(c, status.ended())
	})
	w.succeeds(status)
}

func TestRollingUpdate(t *testing.T) {
	w := deployKV(t, 3)
	w.inKV("rollout", "restart", "statefulset/kv")
	w.rollOut()
	w.settle(3)
	w.requireNoHarm()
	_, _, stops := w.witness.seen()
	require.Len(t, stops, 3)
	for _, s := range stops {
		assert.Equal(t, stop{id: s.id, seen: true, member: true}, s)
	}
}

func TestRollingUpdateWhoseNewPodsNeverComeUp(t *testing.T) {
	for name, update := range map[string]string{
		"they are never Ready": `{"name": "kv", "image": "` + missingImage + `"}`,
		// Kubernetes alone would replace all three.
		"they pass for Ready": `{"name": "kv", "image": "` + idleImage + `", "readinessProbe": null}`,
	} {
		t.Run(name, func(t *testing.T) {
			w := deployKV(t, 3)
			last := w.pod("kv-2")
			w.inKV("patch", "statefulset/kv", "--patch", `{"spec": {"template": {"spec": {"containers": [`+update+`]}}}}`)
			w.awaitSuccessor(last)
			if name == "they pass for Ready" {
				w.awaitRefusal("kv-1", string(last.id)+`\\" is reserved`)
				w.await("the user can read why", func(c *assert.CollectT) {
					events, err := plane.core.Events(w.namespace).List(t.Context(), metav1.ListOptions{FieldSelector: "reason=FailedDelete"})
					require.NoError(c, err)
					assert.Contains(c, fmt.Sprint(events.Items), " must stay: ")
				})
			}
			w.requireKept("kv-0", `"`+string(last.id)+`" is reserved`)
			w.requireNoHarm()

			broken := w.pod("kv-2")
			w.inKV("rollout", "undo", "statefulset/kv")
			w.awaitSuccessor(broken)
			w.settle(3)
			w.requireNoHarm()
			_, _, stops := w.witness.seen()
			assert.Len(t, stops, 1)
		})
	}
}

func TestLeaderHandsOverWhileTheAutopilotIsPaused(t *testing.T) {
	w := deployKV(t, 3)
	w.steer("it is paused", func(ctx context.Context, c operator.Client) error { return c.Pause(ctx) })
	leader := w.leaderFirst()[0]
	w.replace(leader.pod.Name, w.evict)
	w.steer("it is resumed", func(ctx context.Context, c operator.Client) error { return c.Resume(ctx) })
	w.settle(3)
	w.requireNoHarm()
	_, _, stops := w.witness.seen()
	assert.Equal(t, []stop{{id: leader.id, seen: true, member: true}}, stops)
}

func TestPodReturnsWithANewIPAndWithANewVolume(t *testing.T) {
	w := deployKV(t, 3)
	w.returnsWithNewIP("kv-1")
	w.returnsWithNewVolume("kv-0")
}

func (w *world) returnsWithNewIP(name string) {
	old := w.pod(name)
	w.replace(name, w.delete)
	w.settle(3)
	assert.Equal(w.t, old.id, w.pod(name).id)
	assert.NotEqual(w.t, old.ip, w.pod(name).ip)
	w.requireNoHarm()
}

func (w *world) returnsWithNewVolume(name string) {
	old := w.pod(name)
	w.inKV("delete", "pvc", "data-"+name, "--wait=false")
	w.replace(name, w.delete)
	w.await("the pod has a new server", func(c *assert.CollectT) {
		w.nudge() // the controller makes the claim for a Pending pod, and does not watch claims
		assert.Len(c, w.running(), 3)
	})
	w.settle(3)
	assert.NotEqual(w.t, old.id, w.pod(name).id)
	w.configure(func(c *autopilot.Config) { c.DeadServerThreshold, c.StaleGrace = 0, 0 })
	w.awaitState("the old server is removed", func(c *assert.CollectT, state autopilot.State) {
		assert.NotContains(c, append(state.With(autopilot.Voter), state.With(autopilot.NonVoter)...), old.id)
	})
	w.configure(func(c *autopilot.Config) {
		c.DeadServerThreshold, c.StaleGrace = autopilot.DefaultConfig().DeadServerThreshold, autopilot.DefaultConfig().StaleGrace
	})
	w.settle(3)
	w.requireNoHarm()
}
