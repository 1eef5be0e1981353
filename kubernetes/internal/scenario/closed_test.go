//go:build linux

package scenario

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot"
)

// callWebhook sends each webhook pod the review of an eviction, as any other pod could.
func (w *world) callWebhook(path string) (statuses []int) {
	review := fmt.Sprintf(`{"request": {"operation": "CREATE", "subResource": "eviction", "namespace": %q, "name": "kv-0", "resource": {"resource": "pods"}, "object": {}}}`, w.namespace)
	for _, s := range w.kubelet.live("webhook") {
		if s.ready {
			status, _ := request(w.t.Context(), http.MethodPost, "https://"+s.ip+":8443"+path, review)
			statuses = append(statuses, status)
		}
	}
	return slices.Compact(statuses)
}

// No NetworkPolicy is enforced here, so this is what holds without one.
func (w *world) requireClosed() {
	w.t.Helper()
	w.requireWritesKept()
	term := w.state().Term
	plain, err := raft.NewTCPTransport("127.0.0.1:0", nil, 1, time.Second, io.Discard)
	require.NoError(w.t, err)
	defer plain.Close()
	for _, s := range w.kubelet.live("kv") {
		for _, base := range []string{s.url(), "http://" + s.ip + ":8500"} {
			for _, call := range []string{"GET /kv/key0", "PUT /kv/key0", "GET /v1/autopilot/state", "GET /metrics", "POST /v1/autopilot/backup", "POST /v1/autopilot/pause"} {
				method, path, _ := strings.Cut(call, " ")
				status, _ := request(w.t.Context(), method, base+path, "", "wrong")
				assert.Equal(w.t, http.StatusForbidden, status, call)
			}
		}
		status, _ := request(w.t.Context(), http.MethodGet, "http://"+s.ip+":8300/v1/autopilot/state", "")
		assert.Zero(w.t, status)
		call := &raft.AppendEntriesRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: 3}, Term: term + 1000}
		require.Error(w.t, plain.AppendEntries(s.id, raft.ServerAddress(s.ip+":8300"), call, new(raft.AppendEntriesResponse)))
	}
	for _, path := range []string{"/validate", "/validate/", "/validate/" + w.token} {
		assert.Equal(w.t, []int{http.StatusForbidden}, w.callWebhook(path))
	}
	state := w.state()
	assert.Empty(w.t, state.Config.Reserved)
	assert.Less(w.t, state.Term, term+1000)
}

func TestACallerWithoutTheSecretOrTheTokenGetsNothing(t *testing.T) {
	w := deployKV(t, 3)
	w.requireClosed()
	for _, s := range w.kubelet.live("webhook") {
		assert.Contains(t, s.pod.Spec.Containers[0].Args, "--url=https://{ip}:8501")
	}

	earlier := &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions("an-earlier-pod")}
	pods := plane.core.Pods(w.namespace)
	for _, err := range []error{
		pods.EvictV1(t.Context(), &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Name: "kv-0", Namespace: w.namespace}, DeleteOptions: earlier}),
		pods.Delete(t.Context(), "kv-0", *earlier),
	} {
		assert.True(t, apierrors.IsConflict(err), err)
	}
	assert.Contains(t, w.logs("webhook-"), "the request is for an earlier pod")
	assert.Empty(t, w.state().Config.Reserved)
}

func TestTheWebhookCanRequireTheAPIServersCertificate(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.edits = []string{"- --listen=:8443", "- --listen=:8443\n            - --client-ca=" + plane.path("client.crt") + "\n            - --client-name=api-server"}
	w.addNodes("a", "b", "c")
	w.deploy("deploy") // which sees the API server's calls answered
	path := w.kubectl("get", "validatingwebhookconfiguration", w.webhookNamespace(), "-o=jsonpath={.webhooks[0].clientConfig.service.path}")
	assert.Equal(t, []int{http.StatusForbidden}, w.callWebhook(path))
	assert.Empty(t, w.state().Config.Reserved)
}

// released is the commit of the last release.
const released = "ab7cb9a60e3c569c611f82532b797708c464f270"

func TestTheMoveFromTheLastReleasesManifests(t *testing.T) {
	t.Parallel()
	w, tree := newWorld(t), t.TempDir()
	if output, err := exec.Command("sh", "-ec", `git -C "$0" archive -o "$2/tar" "$1"; tar -xf "$2/tar" -C "$2"`, checkout, released, tree).CombinedOutput(); err != nil {
		require.Empty(t, os.Getenv("CI"), string(output))
		t.Skipf("git does not have the released commit: %s", output)
	}
	require.NoError(t, plane.buildImage(tree, "released-image"))
	w.copyManifests(tree, "released", "released")
	w.addNodes("a", "b", "c")
	w.deploy("released/deploy")
	w.requireWritesKept()

	for _, round := range []string{"upgrade/round-1", "upgrade/round-2", "deploy"} {
		w.kubectl("apply", "-k", round)
		w.makeSecrets()
		w.rollOut()
		w.settle(3)
		w.requireNoHarm()
		status, _ := request(t.Context(), http.MethodGet, "http://"+w.pod("kv-0").ip+":8500/kv/key0", "")
		assert.Equal(t, round != "upgrade/round-1", status == http.StatusForbidden, "clients have until the second round to get the token")
	}
	w.requireClosed()
	_, _, stops := w.witness.seen()
	require.Len(t, stops, 9)
	for _, s := range stops {
		assert.Equal(t, stop{id: s.id, seen: true, member: true}, s)
	}
	w.witness.mu.Lock()
	defer w.witness.mu.Unlock()
	t.Logf("the longest time without a write was %s", w.witness.longestGap)
}

func TestALostQuorumIsRecoveredWithOneCommand(t *testing.T) {
	w := deployKV(t, 5)
	w.scale(5)
	w.settle(5)
	w.requireWritesKept()
	pods := w.leaderFirst() // whose log has every acknowledged write
	for _, s := range pods[2:] {
		w.setDown(s.pod.Name, true)
	}
	w.requireQuorumLost()
	recoverWith := func(pods ...sandbox) {
		command := []string{"/autopilot", "recover", "--apply", "--yes"}
		for _, s := range pods {
			command = append(command, s.ip+":8501")
		}
		w.await("the recovery is accepted", func(c *assert.CollectT) {
			p := w.exec(w.kubelet.live("webhook")[0], command...)
			<-p.done
			assert.True(c, p.cmd.ProcessState.Success(), p.output())
		})
	}
	recoverWith(pods[:2]...)
	w.requireWritesKept()

	// A lost pod returns with its volume.
	w.setDown(pods[2].pod.Name, false)
	recoverWith(pods[0], pods[2])
	state := w.awaitState("three vote", func(c *assert.CollectT, state autopilot.State) { assert.Len(c, state.With(autopilot.Voter), 3) })
	assert.Contains(t, state.Identity, "+")
	w.requireWritesKept()
}

// The CronJob's pod is run by hand, at a pod's IP in place of the Service's name.
func TestTheCronJobSavesBackups(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.edits = []string{"policies.yaml]", "policies.yaml, backup.yaml]"}
	w.addNodes("a", "b", "c")
	w.deploy("deploy")
	var template corev1.PodTemplateSpec
	require.NoError(t, json.Unmarshal([]byte(w.inKV("get", "cronjob/kv-backup", "-o=jsonpath={.spec.jobTemplate.spec.template}")), &template))
	job := &sandbox{pod: &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "backup", Namespace: w.namespace}, Spec: template.Spec}}
	env := &job.pod.Spec.Containers[0].Env
	name, port, _ := strings.Cut((*env)[0].Value, ":")
	*env = append(*env, corev1.EnvVar{Name: "AUTOPILOT_ADDR", Value: w.pod("kv-1").ip + ":" + port}, corev1.EnvVar{Name: "AUTOPILOT_SERVER_NAME", Value: name})
	for range 8 {
		w.await("a backup is saved", func(c *assert.CollectT) {
			p, err := w.kubelet.startContainer(t.Context(), job)
			require.NoError(c, err)
			<-p.done
			assert.True(c, p.cmd.ProcessState.Success(), p.output())
		})
	}
	files, err := filepath.Glob(filepath.Join(w.dir, "*", "kv.backup*"))
	require.NoError(t, err)
	assert.Len(t, files, 7)
}
