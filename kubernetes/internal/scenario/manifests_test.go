//go:build linux

package scenario

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot/internal/testkit/installed"
)

// It is not parallel, as the scheduler would take the other tests' pods too.
func TestManifestsSpreadThePodsAndCanBeAppliedAgain(t *testing.T) {
	w := newWorld(t)
	scheduler := installed.Program(t, "kube-scheduler")
	w.realScheduler = true
	w.addNodes("a", "a", "a", "b", "c")
	for i := range 7 {
		_, err := plane.core.PersistentVolumes().Create(t.Context(), &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(w.namespace, "-", i)},
			Spec: corev1.PersistentVolumeSpec{
				Capacity: corev1.ResourceList{"storage": resource.MustParse("1Gi")}, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
				ClaimRef:               &corev1.ObjectReference{Namespace: w.namespace, Name: fmt.Sprint("data-kv-", i)},
				PersistentVolumeSource: corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: w.dir}},
			},
		}, metav1.CreateOptions{})
		require.NoError(t, err)
	}
	_, err := w.start("scheduler", nil, scheduler, "--kubeconfig="+plane.admin, "--secure-port=0", "--leader-elect=false")
	require.NoError(t, err)
	w.deploy("deploy")
	var zones []string
	for _, s := range w.kubelet.live("kv") {
		node, err := plane.core.Nodes().Get(t.Context(), s.pod.Spec.NodeName, metav1.GetOptions{})
		require.NoError(t, err)
		zones = append(zones, node.Labels[corev1.LabelTopologyZone])
	}
	assert.ElementsMatch(t, []string{"a", "b", "c"}, zones)
	startup := w.pod("kv-0").pod.Spec.Containers[0].StartupProbe
	assert.GreaterOrEqual(t, startup.PeriodSeconds*startup.FailureThreshold, int32(3600), "a large snapshot takes long to restore")

	// Neither the Secrets nor the trust in the certificate may be lost.
	secrets := w.kubectl("get", "secrets", "--all-namespaces", "-o=jsonpath={..data}")
	w.kubectl("apply", "-k", "deploy")
	w.awaitWebhook()
	w.makeSecrets()
	assert.Equal(t, secrets, w.kubectl("get", "secrets", "--all-namespaces", "-o=jsonpath={..data}"))
	w.awaitWebhook()

	w.setDown("kv", true) // only their places matter now
	w.scale(7)
	w.await("a seventh pod finds no room on six Nodes", func(c *assert.CollectT) {
		waiting, err := plane.core.Pods(w.namespace).List(t.Context(), metav1.ListOptions{FieldSelector: "spec.nodeName="})
		require.NoError(c, err)
		require.Len(c, waiting.Items, 1)
		require.Len(c, w.kubelet.live("kv"), 6)
		assert.Contains(c, fmt.Sprint(waiting.Items[0].Status.Conditions), "didn't match pod anti-affinity rules")
	})
}

func TestCertificateOfAnotherAuthorityAndRemoval(t *testing.T) {
	w := deployKV(t, 3)
	for _, args := range [][]string{
		{"-subj", "/CN=authority", "-keyout", "ca.key", "-out", "ca.crt"},
		{"-subj", "/CN=webhook", "-keyout", "tls.key", "-out", "tls.crt", "-CA", "ca.crt", "-CAkey", "ca.key",
			"-addext", "subjectAltName=DNS:webhook." + w.webhookNamespace() + ".svc"},
	} {
		openssl, err := w.start("openssl", nil, "openssl", append([]string{"req", "-x509", "-newkey", "rsa:2048", "-nodes"}, args...)...)
		require.NoError(t, err)
		w.succeeds(openssl)
	}
	w.kubectl("--namespace="+w.webhookNamespace(), "delete", "secret/webhook-tls")
	w.kubectl("--namespace="+w.webhookNamespace(), "create", "secret", "generic", "webhook-tls", "--from-file=ca.crt,tls.crt,tls.key")
	for _, s := range w.kubelet.live("webhook") { // a kubelet updates the files under a running process
		_, err := w.kubelet.mount(t.Context(), &s, s.pod.Spec.Volumes[0])
		require.NoError(t, err)
	}
	w.await("the API server does not trust it yet", func(c *assert.CollectT) {
		w.webhookRoute.setCut(false)
		assert.ErrorContains(c, w.evict("kv-0", metav1.DryRunAll), "unknown authority")
	})
	w.makeSecrets()
	w.awaitWebhook()

	w.kubectl("delete", "-k", "deploy")
	assert.Empty(t, w.running())
}
