package operator_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestThresholdsGiveNoZeroForOneThatIsNotSet(t *testing.T) {
	unset := operator.Thresholds(autopilot.Config{})
	assert.Equal(t, "5s", unset["StallThreshold"])
	assert.NotContains(t, unset, "DeadReplicaThreshold")
	assert.Subset(t, operator.Thresholds(autopilot.Config{StallThreshold: 8 * time.Second, DeadReplicaThreshold: 9 * time.Second}),
		map[string]string{"StallThreshold": "8s", "DeadReplicaThreshold": "9s"})
}

// asLastRelease has a server send its Status without thresholds and diagnosis.
func (h *hosts) asLastRelease(id raft.ServerID) {
	handler, _ := h.Load(id)
	h.Store(id, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		sent := httptest.NewRecorder()
		handler.(http.Handler).ServeHTTP(sent, r)
		var fields map[string]json.RawMessage
		_ = json.Unmarshal(sent.Body.Bytes(), &fields)
		delete(fields, "thresholds")
		delete(fields, "diagnosis")
		w.WriteHeader(sent.Code)
		_ = json.NewEncoder(w).Encode(fields)
	}))
}

// sent returns a Status as the page gets it, with nothing that a Client adds.
func (h *hosts) sent(t *testing.T, id raft.ServerID, query string) (status operator.Status) {
	resp, err := h.RoundTrip(httptest.NewRequestWithContext(t.Context(), http.MethodGet, h.client(id).URL+"/v1/autopilot/state"+query, nil))
	require.NoError(t, err)
	defer resp.Body.Close()
	require.NoError(t, json.NewDecoder(resp.Body).Decode(&status))
	return status
}

func TestThresholdsFollowALeaderOfTheLastRelease(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, c *cluster.Cluster, h *hosts) {
		assert.Equal(t, "5s", h.sent(t, "a", "").Thresholds["StallThreshold"])
		h.asLastRelease("a")
		c.List.Configure(func(c *autopilot.Config) { c.StallThreshold = 8 * time.Second })
		time.Sleep(5 * time.Second)
		require.Empty(t, h.sent(t, "a", "").Thresholds)
		for how, status := range map[string]operator.Status{"by a Client": h.status(t, "a"), "forwarded": h.sent(t, "b", ""), "mirrored": h.sent(t, "b", "?local")} {
			assert.Equal(t, "8s", status.Thresholds["StallThreshold"], how)
		}
	})
}

func TestDiagnosisIsTheSameFromAServerOfTheLastRelease(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, c *cluster.Cluster, h *hosts) {
		assert.Nil(t, h.sent(t, "b", "").Diagnosis)
		c.List.Edit("c", func(s *autopilot.Server) { s.ReadReplica = true })
		c.List.Configure(func(c *autopilot.Config) { c.MinQuorum = 1 })
		c.List.SetStatus(autopilot.StatusLeft, "d")
		time.Sleep(time.Minute)
		c.Kill("a")
		time.Sleep(time.Minute)
		for id, want := range map[raft.ServerID]string{
			"b": `{"needed": 2, "voters": 2, "faults": {"a": "unreachable"}}`,
			"c": `{"needed": 2, "voters": 2, "calls_nobody": true}`,
			"d": `{"removed": true}`,
		} {
			sent := h.sent(t, id, "").Diagnosis
			h.asLastRelease(id)
			for _, d := range []*operator.Diagnosis{sent, h.status(t, id).Diagnosis} {
				text, err := json.Marshal(d)
				require.NoError(t, err)
				assert.JSONEq(t, want, string(text), id)
			}
		}
	})
}
