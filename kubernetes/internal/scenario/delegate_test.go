//go:build linux

package scenario

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/kubernetes/pods"
	"github.com/autopilot/autopilot/operator"
)

// deployPodKV is deployKV with servers on the Delegate.
func deployPodKV(t *testing.T, zones ...string) *world {
	t.Parallel()
	w := newWorld(t)
	w.addNodes(zones...)
	w.deploy("examples/podkv")
	return w
}

func TestDelegateFollowsThePods(t *testing.T) {
	w := deployPodKV(t, "a", "b", "c", "a")
	state := w.state()
	for _, s := range w.kubelet.live("kv") {
		node, err := plane.core.Nodes().Get(t.Context(), s.pod.Spec.NodeName, metav1.GetOptions{})
		require.NoError(t, err)
		srv, _ := state.Server(s.id)
		assert.Equal(t, node.Labels[corev1.LabelTopologyZone], srv.Zone)
		assert.Regexp(t, "^"+s.pod.Name+"-[0-9a-f]{8}$", s.id)
	}
	w.returnsWithNewIP(w.leaderFirst()[0].pod.Name)
	w.returnsWithNewVolume("kv-0") // which is the one that bootstraps

	w.scale(4)
	w.awaitState("the fourth stands by", func(c *assert.CollectT, state autopilot.State) {
		assert.Len(c, state.With(autopilot.NonVoter), 1)
	})
	w.scale(3)
	w.settle(3)
	assert.Empty(t, w.state().With(autopilot.NonVoter))
	w.requireNoHarm()
}

func TestDelegateWatchesClaimsAndNodesThatHaveNoZone(t *testing.T) {
	w := deployPodKV(t, "a", "b", "")
	before := w.requestsOf(w.namespace, "kv")
	w.await("the leader has read the list ten more times", func(c *assert.CollectT) {
		assert.Greater(c, w.requestsOf(w.namespace, "kv")["list pods"], before["list pods"]+10)
	})
	for _, request := range []string{"list persistentvolumeclaims", "get nodes"} {
		assert.Equal(t, before[request], w.requestsOf(w.namespace, "kv")[request], request)
	}
	w.kubectl("label", "--overwrite", "node", w.node("2"), corev1.LabelTopologyZone+"=c")
	w.awaitState("the new zone is seen", func(c *assert.CollectT, state autopilot.State) { assert.Len(c, state.Zones, 3) })
	w.inKV("annotate", "pvc/data-kv-2", pods.IDAnnotation+"=renamed")
	w.awaitState("the claim's change is seen", func(c *assert.CollectT, state autopilot.State) {
		_, listed := state.Server("renamed")
		assert.True(c, listed)
	})
	w.requireLeastRBAC(w.namespace, "kv", w.namespace+"-zones")
}

func TestDelegateFindsServersThatHaveAllMoved(t *testing.T) {
	w := deployPodKV(t, "a", "b", "c")
	w.steer("it is paused", func(ctx context.Context, c operator.Client) error { return c.Pause(ctx) })
	before := w.kubelet.live("kv")
	w.setDown("kv", true)
	for _, s := range before {
		w.replace(s.pod.Name, w.delete)
	}
	w.setDown("kv", false)
	w.requireWritesKept()
	assert.True(t, w.state().Config.Paused, "the Config has outlasted every server")
	w.steer("it is resumed", func(ctx context.Context, c operator.Client) error { return c.Resume(ctx) })
	state := w.settle(3)
	assert.ElementsMatch(t, []raft.ServerID{before[0].id, before[1].id, before[2].id}, state.With(autopilot.Voter))
}

// With no grace and no MinQuorum, a list that lacked a server would have it removed at once.
func TestDelegateRemovesNobodyWhileTheAPIServerIsDown(t *testing.T) {
	w := deployPodKV(t, "a", "b", "c")
	w.removeWebhook()
	w.configure(func(c *autopilot.Config) { c.MinQuorum, c.StaleGrace, c.ZoneTag = 1, 0, "" })
	voters := w.settle(3).With(autopilot.Voter)
	outlasts := func(problem string) {
		first := w.awaitState("the leader says why it changes nothing", func(c *assert.CollectT, state autopilot.State) { assert.Contains(c, state.Problem, problem) })
		state := w.awaitState("that goes on", func(c *assert.CollectT, state autopilot.State) {
			assert.Greater(c, state.Time.Sub(first.Time), 5*time.Second)
		})
		require.Equal(t, voters, state.With(autopilot.Voter))
	}
	w.apiRoute.setCut(true)
	outlasts("reading the ConfigMap")
	w.requireNoHarm()

	// They restart by their stored IDs, and raft's addresses.
	w.setDown("kv", true)
	w.setDown("kv", false)
	w.requireWritesKept()

	// Now the leader has the Config, and has never had a list.
	w.inKV("patch", "role/kv", "--type=json", `--patch=[{"op": "remove", "path": "/rules/0"}]`)
	w.apiRoute.setCut(false)
	outlasts("listing the pods: pods is forbidden")

	w.kubectl("apply", "-f", "examples/podkv/rbac.yaml")
	w.settle(3)
	w.scale(2)
	w.settle(2) // so the settings do let it remove a server
}

func TestDelegateRefusesAVolumeUnderANewClaim(t *testing.T) {
	w := deployPodKV(t, "a", "b", "c")
	claim := func() (*corev1.PersistentVolumeClaim, error) {
		return plane.core.PersistentVolumeClaims(w.namespace).Get(t.Context(), "data-kv-1", metav1.GetOptions{})
	}
	old := w.pod("kv-1")
	first, err := claim()
	require.NoError(t, err)
	w.crash("kv-1")
	w.inKV("delete", "pvc", first.Name, "--wait=false")
	w.replace("kv-1", w.delete)
	w.await("the volume is restored under a new claim", func(c *assert.CollectT) {
		w.nudge()
		second, err := claim()
		require.NoError(c, err)
		require.NotEqual(c, first.UID, second.UID)
		require.NoError(c, os.Rename(w.volumeOf(first), w.volumeOf(second)))
	})
	w.setDown("kv-1", false)
	advice := pods.IDAnnotation + "=" + string(old.id)
	w.await("the server says what to do", func(c *assert.CollectT) { assert.Contains(c, w.logs("kv-1"), "annotate the claim with "+advice) })
	w.inKV("annotate", "pvc", first.Name, advice)
	w.settle(3)
	assert.Equal(t, old.id, w.pod("kv-1").id)
	w.requireNoHarm()
}

func TestDelegateSignalsItsChanges(t *testing.T) {
	w := deployPodKV(t, "a", "b", "c")
	options := pods.Options{API: plane.api, Namespace: w.namespace, StatefulSet: "kv", Port: 8300}
	d, err := pods.New(options)
	require.NoError(t, err)
	first := w.pod("kv-0")
	_, err = d.ServerAddr(first.id)
	require.ErrorContains(t, err, "no pod is known")

	awaitSignal := func(change func()) {
		changed := d.Changed()
		change()
		select {
		case <-changed:
		case <-time.After(patience):
			t.Fatal("no change is signalled")
		}
	}
	awaitSignal(func() { go d.Run(t.Context()) })
	address, err := d.ServerAddr(first.id)
	require.NoError(t, err)
	assert.EqualValues(t, first.ip+":8300", address)

	awaitSignal(func() { w.inKV("label", "pod/kv-0", "version=2.0.0", pods.ZoneTag+"=nowhere") })
	servers, err := d.KnownServers(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "2.0.0", servers[0].Tags["version"])
	assert.Contains(t, []string{"a", "b", "c"}, servers[0].Tags[pods.ZoneTag])
	require.ErrorContains(t, d.RemoveFailedServer(t.Context(), servers[0]), "its pod is running")

	// A server between two pods is failed, and not missing.
	w.succeeds(w.drain(first))
	servers, err = d.KnownServers(t.Context())
	require.NoError(t, err)
	require.Len(t, servers, 3)
	assert.Equal(t, autopilot.StatusFailed, servers[0].Status)
	require.NoError(t, d.RemoveFailedServer(t.Context(), servers[0]))

	for message, edit := range map[string]func(*pods.Options){
		`"other" not found`:      func(o *pods.Options) { o.StatefulSet = "other" },
		`Volume is "logs", and `: func(o *pods.Options) { o.Volume = "logs" },
	} {
		wrong := options
		edit(&wrong)
		d, err := pods.New(wrong)
		require.NoError(t, err)
		_, err = d.KnownServers(t.Context())
		assert.ErrorContains(t, err, message)
		_, err = d.ID(t.Context(), "kv-0", raft.NewInmemStore())
		assert.ErrorContains(t, err, message)
	}
}

func TestConfigMapStore(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	first := autopilot.DefaultConfig()
	first.MinQuorum = 5
	store, err := pods.ConfigMapStore(plane.api, w.namespace, "config", first)
	require.NoError(t, err)
	w.kubectl("create", "namespace", w.namespace)
	_, _, err = store.Load(ctx)
	require.ErrorContains(t, err, `"config" not found`)

	w.inKV("create", "configmap", "config", "--from-literal=other=stays")
	config, index, err := store.Load(ctx)
	require.NoError(t, err)
	assert.True(t, first.Equal(config))

	config.Reserved = []autopilot.Reservation{{ID: "a", Until: time.Now().Add(time.Hour), Holder: "me"}}
	var winners atomic.Int32
	var writers sync.WaitGroup
	for range 8 {
		writers.Go(func() {
			if set, err := store.CompareAndSet(ctx, config, index); assert.NoError(t, err) && set {
				winners.Add(1)
			}
		})
	}
	writers.Wait()
	assert.EqualValues(t, 1, winners.Load())
	stored, next, err := store.Load(ctx)
	require.NoError(t, err)
	assert.True(t, config.Equal(stored))
	assert.NotEqual(t, index, next)
	assert.Equal(t, "stays", w.inKV("get", "configmap/config", "-o=jsonpath={.data.other}"))

	w.inKV("patch", "configmap/config", "--patch", `{"data": {"config.json": "{\"stale_grace\": \"soon\"}"}}`)
	_, _, err = store.Load(ctx)
	require.ErrorContains(t, err, `config.json in the ConfigMap config: time: invalid duration "soon"`)
}
