//go:build linux

package scenario

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// A world is one test's copy of the manifests, with its Nodes and processes.
type world struct {
	t              *testing.T
	dir, namespace string
	token          string
	realScheduler  bool
	edits          []string // of the manifests, as pairs of old and new
	sharedNode     bool     // a webhook pod runs beside a kv pod, and its Service is slow to drop one that terminates
	kubelet        *kubelet
	witness        *witness
	apiRoute       *forwarder // from the pods to the API server
	webhookRoute   *forwarder // from the API server to the webhook's Service

	processes struct {
		sync.Mutex
		all []*process
	}
}

var worlds atomic.Int32

func newWorld(t *testing.T) *world {
	needPlane(t)
	w := &world{t: t, dir: t.TempDir(), namespace: fmt.Sprint("raft-kv", worlds.Add(1))}
	w.kubelet, w.witness = &kubelet{world: w, down: map[string]bool{}, lingering: map[string]bool{}}, &witness{world: w}
	w.apiRoute = forward(t, plane.ip+":0", func() []string { return []string{plane.ip + ":6443"} })
	t.Cleanup(w.end)
	return w
}

// deployKV returns a cluster of three with the webhook, on as many Nodes as asked for.
func deployKV(t *testing.T, nodes int) *world {
	t.Parallel()
	w := newWorld(t)
	w.addNodes(strings.Split("abcabc"[:nodes], "")...)
	w.deploy("deploy")
	return w
}

func (w *world) webhookNamespace() string { return w.namespace + "-webhook" }
func (w *world) node(name string) string  { return w.namespace + "-" + name }

// addNodes adds one in each zone that it is given, and one for the pods that are not kv's.
func (w *world) addNodes(zones ...string) {
	room := corev1.ResourceList{"cpu": resource.MustParse("64"), "memory": resource.MustParse("64Gi"), "pods": resource.MustParse("100")}
	for i, zone := range append(zones, zones[0]) {
		name := w.node(fmt.Sprint(i))
		if i == len(zones) {
			name = w.node("other")
		}
		_, err := plane.core.Nodes().Create(w.t.Context(), &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"test": w.namespace, corev1.LabelHostname: name, corev1.LabelTopologyZone: zone}},
			Status:     corev1.NodeStatus{Capacity: room, Allocatable: room},
		}, metav1.CreateOptions{})
		require.NoError(w.t, err)
	}
}

// copyManifests copies those of a checkout into a folder of the test's.
func (w *world) copyManifests(from, to, tag string) {
	ours := strings.NewReplacer(append([]string{"raft-kv", w.namespace, "newTag: dev", "newTag: " + tag}, w.edits...)...)
	for _, pattern := range []string{"deploy/*", "examples/podkv/*.yaml", "upgrade/*/*"} {
		files, err := fs.Glob(os.DirFS(from+"/kubernetes"), pattern)
		require.NoError(w.t, err)
		for _, file := range files {
			text, err := os.ReadFile(filepath.Join(from, "kubernetes", file))
			require.NoError(w.t, err)
			require.NoError(w.t, os.MkdirAll(filepath.Dir(filepath.Join(w.dir, to, file)), 0o700))
			require.NoError(w.t, os.WriteFile(filepath.Join(w.dir, to, file), []byte(ours.Replace(string(text))), 0o600))
		}
	}
}

// deploy does what the docs say. The manifests differ from the shipped ones in the namespaces' names alone.
func (w *world) deploy(kustomization string) {
	w.copyManifests(checkout, "", "dev")
	assert.NotContains(w.t, w.kubectl("apply", "-k", kustomization), "Warning")
	w.makeSecretsOf(map[bool]string{true: "released/"}[strings.HasPrefix(kustomization, "released/")] + "deploy")
	secret, err := plane.core.Secrets(w.namespace).Get(w.t.Context(), "kv", metav1.GetOptions{})
	require.NoError(w.t, err)
	w.token = strings.TrimSpace(string(secret.Data["token"]))

	// In kube-proxy's place.
	service, err := plane.core.Services(w.webhookNamespace()).Get(w.t.Context(), "webhook", metav1.GetOptions{})
	require.NoError(w.t, err)
	port := service.Spec.Ports[0]
	w.webhookRoute = forward(w.t, fmt.Sprint(service.Spec.ClusterIP, ":", port.Port), func() (targets []string) {
		if ip := w.stillRoutedTo(); ip != "" {
			return []string{fmt.Sprint(ip, ":", port.TargetPort.IntVal)}
		}
		for _, s := range w.kubelet.live(service.Spec.Selector["app"]) {
			if s.ready {
				targets = append(targets, fmt.Sprint(s.ip, ":", port.TargetPort.IntVal))
			}
		}
		return targets
	})

	var work sync.WaitGroup
	w.t.Cleanup(work.Wait)
	for _, run := range []func(context.Context){w.kubelet.run, w.witness.write, w.witness.watch} {
		work.Go(func() { run(w.t.Context()) })
	}
	// Shorter waits, and a longer silence for a busy machine.
	w.configure(func(c *autopilot.Config) {
		c.ServerStabilizationTime, c.LastContactThreshold = time.Second, 2*time.Second
	})
	w.settle(3)
	w.awaitWebhook()
}

func (w *world) makeSecrets() { w.makeSecretsOf("deploy") }

func (w *world) makeSecretsOf(folder string) {
	script, err := w.start("secrets.sh", nil, "bash", folder+"/secrets.sh", "--kubeconfig="+plane.admin)
	require.NoError(w.t, err)
	w.succeeds(script)
}

// stillRoutedTo returns the webhook pod on the shared Node until seven seconds after it has begun to terminate.
func (w *world) stillRoutedTo() (ip string) {
	w.kubelet.locked(func() {
		for _, s := range w.kubelet.sandboxes {
			if w.sharedNode && s.pod.Labels["app"] == "webhook" && s.pod.Spec.NodeName == w.node("0") && (s.ready || time.Since(s.unreadySince) < 7*time.Second) {
				ip = s.ip
			}
		}
	})
	return ip
}

// awaitWebhook waits until the API server asks the webhook, which lets a pod go.
func (w *world) awaitWebhook() {
	w.t.Helper()
	allowed := func() int { return strings.Count(w.logs("webhook-"), "allowed: dry_run=true") }
	before := allowed()
	w.await("the webhook is asked", func(c *assert.CollectT) {
		require.NoError(c, w.evict("kv-0", metav1.DryRunAll))
		require.NoError(c, w.delete("kv-0", metav1.DryRunAll))
		assert.Greater(c, allowed(), before)
	})
}

func (w *world) start(name string, env []string, program string, args ...string) (*process, error) {
	w.processes.Lock()
	defer w.processes.Unlock()
	p, err := startProcess(filepath.Join(w.dir, fmt.Sprintf("%s.%d.log", name, len(w.processes.all))), env, program, args...)
	if err == nil {
		w.processes.all = append(w.processes.all, p)
	}
	return p, err
}

// logs returns the output of every process so far whose name has a prefix.
func (w *world) logs(prefix string) (text string) {
	w.processes.Lock()
	defer w.processes.Unlock()
	for _, p := range w.processes.all {
		if strings.HasPrefix(filepath.Base(p.log), prefix) {
			text += p.output()
		}
	}
	return text
}

func (w *world) end() {
	assert.NotContains(w.t, w.logs("webhook-"), "DATA RACE")
	for _, p := range w.processes.all {
		p.kill()
		if w.t.Failed() && (!strings.Contains(p.log, "kubectl.") || !p.cmd.ProcessState.Success()) {
			w.t.Logf("%s %s ends with:\n%s", filepath.Base(p.log), p.cmd.Args[1:], p.tail())
		}
	}
	err := plane.core.Nodes().DeleteCollection(context.Background(), metav1.DeleteOptions{}, metav1.ListOptions{LabelSelector: "test=" + w.namespace})
	assert.NoError(w.t, err)
}

func (w *world) await(what string, check func(*assert.CollectT)) {
	w.t.Helper()
	began := time.Now()
	require.EventuallyWithT(w.t, check, patience, 200*time.Millisecond, what)
	w.t.Logf("%s, after %s", what, time.Since(began).Round(100*time.Millisecond))
}

// awaitState returns the first State that passes a check.
func (w *world) awaitState(what string, check func(*assert.CollectT, autopilot.State)) (state autopilot.State) {
	w.t.Helper()
	w.await(what, func(c *assert.CollectT) {
		var err error
		state, _, err = w.leader(w.t.Context())
		require.NoError(c, err)
		check(c, state)
	})
	return state
}

func (w *world) state() autopilot.State {
	w.t.Helper()
	return w.awaitState("there is a leader", func(*assert.CollectT, autopilot.State) {})
}

// steer makes a change until it succeeds, as an election may come between.
func (w *world) steer(what string, change func(context.Context, operator.Client) error) {
	w.t.Helper()
	w.await(what, func(c *assert.CollectT) {
		_, client, err := w.leader(w.t.Context())
		require.NoError(c, err)
		require.NoError(c, change(w.t.Context(), client))
	})
}

func (w *world) configure(edit func(*autopilot.Config)) {
	w.t.Helper()
	w.steer("the Config is set", func(ctx context.Context, client operator.Client) error {
		stored, err := client.Config(ctx)
		if err != nil {
			return err
		}
		edit(&stored.Config)
		return client.SetConfig(ctx, stored)
	})
}

// settle waits until n pods are Ready, their servers are stable and the only voters, and nothing is reserved.
func (w *world) settle(n int) autopilot.State {
	w.t.Helper()
	return w.awaitState(fmt.Sprint(n, " stable voters run"), func(c *assert.CollectT, state autopilot.State) {
		list, err := plane.core.Pods(w.namespace).List(w.t.Context(), metav1.ListOptions{LabelSelector: "app=kv"})
		require.NoError(c, err)
		require.Len(c, list.Items, n)
		for _, pod := range list.Items {
			require.Nil(c, pod.DeletionTimestamp, pod.Name)
			require.True(c, slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
				return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
			}), "%s is Ready", pod.Name)
		}
		require.Len(c, w.running(), n)
		require.ElementsMatch(c, w.running(), state.With(autopilot.Voter))
		for _, s := range w.kubelet.live("kv") {
			srv, _ := state.Server(s.id)
			assert.True(c, srv.Stable, "%s: %s", s.pod.Name, srv.Reason)
			assert.Equal(c, raft.ServerAddress(s.ip+":8300"), srv.RaftAddress)
		}
		assert.Empty(c, state.Config.Reserved)
	})
}

// pod returns the sandbox that a pod has now.
func (w *world) pod(name string) sandbox {
	w.t.Helper()
	all := w.kubelet.live("kv")
	i := slices.IndexFunc(all, func(s sandbox) bool { return s.pod.Name == name })
	require.GreaterOrEqual(w.t, i, 0, "%s is on no Node", name)
	return all[i]
}

// leaderFirst returns the pods, with that of the leader ahead.
func (w *world) leaderFirst() []sandbox {
	all, leader := w.kubelet.live("kv"), w.state().Leader
	i := slices.IndexFunc(all, func(s sandbox) bool { return s.id == leader })
	all[0], all[i] = all[i], all[0]
	return all
}

// setDown kills the processes of a pod or an app and keeps them down, or lets them start again.
func (w *world) setDown(name string, down bool) {
	w.t.Helper()
	w.kubelet.locked(func() { w.kubelet.down[name] = down })
	if down {
		w.await(name+" is down", func(c *assert.CollectT) {
			for _, s := range append(w.kubelet.live("kv"), w.kubelet.live("webhook")...) {
				assert.False(c, s.process != nil && (s.pod.Name == name || s.pod.Labels["app"] == name))
			}
		})
	}
}

// crash is setDown for a server, until the leader has missed it.
func (w *world) crash(name string) {
	w.t.Helper()
	id := w.pod(name).id
	w.setDown(name, true)
	w.awaitState("the leader misses "+name, func(c *assert.CollectT, state autopilot.State) {
		srv, _ := state.Server(id)
		assert.False(c, srv.Answering)
	})
}
