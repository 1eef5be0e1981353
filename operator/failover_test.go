package operator_test

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestAnyOfStaysWithTheServerThatAnswered(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, c *cluster.Cluster, h *hosts) {
		h.Delete(raft.ServerID("b"))
		c.Partition("c")
		time.Sleep(10 * time.Second)
		client, began := operator.AnyOf(h.client("b"), h.client("c"), h.client("d")), time.Now()
		for range 3 {
			status, err := client.Status(t.Context())
			require.NoError(t, err)
			assert.Empty(t, status.Notice)
		}
		assert.Equal(t, 2*time.Second, time.Since(began), "only the first read waits for the server that hangs")
		assert.Equal(t, h.client("d").URL, client.Current().URL)
		require.NoError(t, client.Pause(t.Context()), "each server is shown its own token")
	})
}

func TestAnyOfGivesTheAnswerThatItHasWhenTimeIsUp(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, _ *cluster.Cluster, h *hosts) {
		h.Delete(raft.ServerID("a"))
		ctx, cancel := context.WithTimeout(t.Context(), 5500*time.Millisecond)
		defer cancel()
		status, err := operator.AnyOf(h.client("a"), h.client("b"), h.client("c")).Status(ctx)
		require.NoError(t, err)
		assert.Equal(t, `the leader "a" cannot be reached: it does not answer`, status.Notice)
	})
}

func TestAnyOfPassesOverAServerThatHasOnlyItsMirror(t *testing.T) {
	l := start(t, guarded)
	busy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !r.URL.Query().Has("local") {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		l.Of("a").Config.Handler.ServeHTTP(w, r)
	}))
	defer busy.Close()
	client := operator.AnyOf(operator.Client{URL: busy.URL}, operator.Client{URL: l.Of("a").URL})
	client.Token = token
	status, err := client.Status(t.Context())
	require.NoError(t, err)
	assert.Empty(t, status.Notice)
	assert.Equal(t, l.client("a"), client.Current())
}

func TestAnyOfKeepsTheCauseWhenNoServerAnswers(t *testing.T) {
	l := start(t, guarded)
	l.Stop("b")
	l.Stop("c")
	_, err := operator.AnyOf(l.client("b"), l.client("c")).Status(t.Context())
	var op *net.OpError
	require.ErrorAs(t, err, &op)
	assert.Equal(t, "dial", op.Op)

	assert.EqualError(t, operator.AnyOf().Pause(t.Context()), "asking servers: none was given")
}
