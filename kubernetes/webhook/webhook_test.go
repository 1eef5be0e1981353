package webhook

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/autopilot/autopilot/operator"
)

// withBrokenAPI returns a Handler that can read nothing but its namespace, which has this metadata.
func withBrokenAPI(t *testing.T, metadata string) *Handler {
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/api/v1/namespaces/ours" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "Namespace", "metadata": %s}`, metadata)
	}))
	t.Cleanup(api.Close)
	h, err := NewHandler(Options{
		API: &rest.Config{Host: api.URL}, Namespace: "ours", StatefulSet: "kv",
		Client: func(*corev1.Pod) operator.Client { return operator.Client{URL: api.URL} },
	})
	require.NoError(t, err)
	return h
}

func TestBadRequests(t *testing.T) {
	h := withBrokenAPI(t, "{}")
	for _, c := range []struct {
		method, body string
		status       int
		message      string
	}{
		{"GET", "", 405, "POST an AdmissionReview"},
		{"POST", "", 400, "no AdmissionReview"},
		{"POST", "[]", 400, "no AdmissionReview"},
		{"POST", "{}", 400, "has no request"},
		{"POST", strings.Repeat(" ", maxReview+1), 413, "larger than 6 MiB"},
	} {
		w := httptest.NewRecorder()
		h.ServeHTTP(w, httptest.NewRequest(c.method, "/", strings.NewReader(c.body)))
		assert.Equal(t, c.status, w.Code, c.message)
		assert.Contains(t, w.Body.String(), c.message)
	}
}

// A user's configuration may send the webhook more than the shipped one does.
func TestOnlyOurPodsAreGuarded(t *testing.T) {
	h := withBrokenAPI(t, "{}")
	deletion := func(namespace, resource, name string) string {
		return fmt.Sprintf(`"operation": "DELETE", "namespace": %q, "resource": {"resource": %q}, "oldObject": {"metadata": {"name": %q}}`, namespace, resource, name)
	}
	const pods = `"namespace": "ours", "resource": {"resource": "pods"}, "name": "kv-1", `
	for request, refusal := range map[string]string{
		deletion("ours", "pods", "kv-1"):                                        "kv-1 must stay: reading the StatefulSet",
		pods + `"operation": "CREATE", "subResource": "eviction", "object": {}`: "kv-1 must stay: reading the StatefulSet",
		pods + `"operation": "CREATE", "subResource": "eviction"`:               "reading the Eviction",
		pods + `"operation": "DELETE"`:                                          "reading the pod",
		pods + `"operation": "CREATE"`:                                          "",
		pods + `"operation": "CREATE", "subResource": "binding"`:                "",
		deletion("theirs", "pods", "kv-1"):                                      "",
		deletion("ours", "secrets", "kv-1"):                                     "",
		deletion("ours", "pods", "kv-01"):                                       "",
		deletion("ours", "pods", "kv--1"):                                       "",
		deletion("ours", "pods", "kv-backup-1"):                                 "",
		deletion("ours", "pods", "1"):                                           "",
	} {
		w := httptest.NewRecorder()
		h.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/", strings.NewReader(`{"kind": "AdmissionReview", "request": {"uid": "7", `+request+`}}`)))
		var review admissionv1.AdmissionReview
		require.NoError(t, json.Unmarshal(w.Body.Bytes(), &review), request)
		assert.EqualValues(t, "7", review.Response.UID)
		require.Equal(t, refusal == "", review.Response.Allowed, request)
		if refusal != "" {
			assert.EqualValues(t, http.StatusTooManyRequests, review.Response.Result.Code)
			assert.Contains(t, review.Response.Result.Message, refusal)
		}
	}
}

func TestNamespaceThatHasLostItsRoleCanBeDeleted(t *testing.T) {
	request := &admissionv1.AdmissionRequest{Operation: admissionv1.Delete, Namespace: "ours"}
	request.Resource.Resource, request.OldObject.Raw = "pods", []byte(`{"metadata": {"name": "kv-1"}}`)
	require.Error(t, withBrokenAPI(t, "{}").review(t.Context(), request))
	require.NoError(t, withBrokenAPI(t, `{"deletionTimestamp": "2026-01-01T00:00:00Z"}`).review(t.Context(), request))
}

func TestOptionsAreRequired(t *testing.T) {
	_, err := NewHandler(Options{})
	require.ErrorContains(t, err, "Client is required")
	_, err = NewHandler(Options{Client: func(*corev1.Pod) operator.Client { return operator.Client{} }})
	require.ErrorContains(t, err, "a namespace and a name are required")
}
