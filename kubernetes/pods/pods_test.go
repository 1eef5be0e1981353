package pods

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"

	"github.com/autopilot/autopilot"
)

// internal/scenario tests the rest, on a real API server.

func TestBadOptions(t *testing.T) {
	_, err := New(Options{})
	require.ErrorContains(t, err, "Port must be from 1 to 65535, not 0")
	_, err = New(Options{Port: 8300})
	require.ErrorContains(t, err, "a namespace and a name are required")
	_, err = ConfigMapStore(nil, "a", "b", autopilot.Config{})
	require.ErrorContains(t, err, "MinQuorum must be at least 1")
}

func TestOnlyAStoredIDOutlastsTheAPIServer(t *testing.T) {
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) }))
	defer api.Close()
	d, err := New(Options{API: &rest.Config{Host: api.URL}, Namespace: "a", StatefulSet: "db", Port: 8300})
	require.NoError(t, err)
	stable := raft.NewInmemStore()
	_, err = d.ID(t.Context(), "db-0", stable)
	require.ErrorContains(t, err, "reading the StatefulSet")

	require.NoError(t, stable.Set([]byte("autopilot-pod-id"), []byte("db-0-3f2a9c1e"))) // users' volumes have this key
	id, err := d.ID(t.Context(), "db-0", stable)
	require.NoError(t, err)
	assert.EqualValues(t, "db-0-3f2a9c1e", id)
}
