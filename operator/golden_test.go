package operator_test

import (
	"encoding/json"
	"fmt"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/golden"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A transcript has what a leader's Handler answers.
type transcript struct {
	strings.Builder
	t       *testing.T
	handler *operator.Handler
}

// checkTranscript runs requests on a paused cluster that a leads. It has zones, and a voter, a non-voter and a
// read replica at each of two versions, so that the replies for Consul and Vault leave no field out.
func checkTranscript(t *testing.T, name string, requests func(*transcript)) {
	synctest.Test(t, func(t *testing.T) {
		servers := cluster.Servers("a", "b", "c", "d", "e", "f", "g")
		for i := range servers {
			servers[i].Version = []string{"1.0.0", "2.0.0"}[i%2]
			servers[i].Tags = map[string]string{"zone": "east", "build": servers[i].Version}
			servers[i].ReadReplica = i >= 5
		}
		c := cluster.Start(t, cluster.Options{Servers: servers[:3], Config: func(c *autopilot.Config) {
			c.ZoneTag, c.VersionTag, c.UpgradeMigration, c.Paused = "zone", "build", true, true
		}})
		for _, s := range servers[3:] {
			require.NoError(t, c.Leader().Raft.AddNonvoter(s.ID, c.Add(s).Address, 0, 0).Error())
		}
		stable := func(s autopilot.State) bool {
			return s.Healthy && len(s.With(autopilot.NonVoter)) == 4 && s.Servers[6].Stable
		}
		c.Wait(time.Minute, stable)
		require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "a"))
		c.Wait(time.Minute, stable)

		h, err := operator.NewHandler(c.Leader().Autopilot, operator.Options{Store: c.List, Authorize: guarded.Authorize})
		require.NoError(t, err)
		go h.Run(t.Context())
		synctest.Wait()
		tr := &transcript{t: t, handler: h}
		requests(tr)
		golden.Check(t, name, tr.String())
	})
}

// send writes down the status of a request such as "PATCH /path BODY", and returns any JSON in the reply.
func (tr *transcript) send(request string) string {
	method, rest, _ := strings.Cut(request, " ")
	target, body, _ := strings.Cut(rest, " ")
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(tr.t.Context(), method, target, strings.NewReader(body))
	r.Header.Set("Authorization", "Bearer "+token)
	tr.handler.ServeHTTP(w, r)
	contentType := w.Header().Get("Content-Type")
	fmt.Fprintf(tr, "== %s\n%s\n", request, strings.TrimSpace(fmt.Sprint(w.Code, " ", contentType)))
	if contentType != "application/json" {
		return ""
	}
	return w.Body.String()
}

// ask also writes down the fields of each reply.
func (tr *transcript) ask(requests ...string) {
	for _, request := range requests {
		if reply := tr.send(request); reply != "" {
			tr.WriteString(golden.Fields(tr.t, reply))
		}
	}
}

// askFor writes down all the fields of a T, which the reply must be, as no one reply has them all.
func askFor[T any](tr *transcript, request string) {
	decoder := json.NewDecoder(strings.NewReader(tr.send(request)))
	decoder.DisallowUnknownFields()
	require.NoError(tr.t, decoder.Decode(new(T)), request)
	tr.WriteString(golden.FieldsOf[T](tr.t))
}

func TestGoldenAPI(t *testing.T) {
	checkTranscript(t, "api", func(tr *transcript) {
		askFor[operator.Status](tr, "GET /v1/autopilot/state")
		askFor[operator.StoredConfig](tr, "GET /v1/autopilot/config")
		askFor[autopilot.Outlook](tr, "GET /v1/autopilot/forecast")
		askFor[operator.Verdict](tr, "GET /v1/autopilot/check?stop=b")
		askFor[operator.History](tr, "GET /v1/autopilot/history")
		askFor[autopilot.Reservation](tr, "POST /v1/autopilot/reserve?id=b&holder=me")
		tr.ask("GET /v1/autopilot/history/copy", "POST /v1/autopilot/reserve?id=c", "POST /v1/autopilot/drain?id=x",
			"GET /ui", "GET /ui/", "GET /ui/page.css", "GET /ui/page.js")

		// A refusal names all the parameters, or keys, that the route takes.
		for _, route := range []string{
			"GET state", "GET config", "PATCH config", "GET forecast", "GET check", "GET history", "GET history/copy",
			"GET history/sighting", "GET recover", "POST recover", "POST backup", "POST restore",
			"POST drain", "POST undrain", "POST retire", "POST unretire", "POST reserve", "POST release",
			"POST pause", "POST resume", "POST remove", "POST transfer",
		} {
			tr.WriteString(tr.send(strings.Replace(route, " ", " /v1/autopilot/", 1) + "?other"))
		}
		tr.WriteString(tr.send("PATCH /v1/autopilot/config other: 1"))
		tr.WriteString("== GET /v1/autopilot/recover, on package node\n" + golden.FieldsOf[operator.Survivor](t))
	})
}

func TestGoldenConsul(t *testing.T) {
	checkTranscript(t, "consul", func(tr *transcript) {
		tr.ask(
			"GET /v1/operator/autopilot/configuration",
			"GET /v1/operator/autopilot/health",
			"GET /v1/operator/autopilot/state",
			"GET /v1/operator/raft/configuration",
			`PUT /v1/operator/autopilot/configuration {"CleanupDeadServers": true, "LastContactThreshold": "1s", "MaxTrailingLogs": 9, `+
				`"MinQuorum": 3, "ServerStabilizationTime": "1s", "RedundancyZoneTag": "zone", "UpgradeVersionTag": "build", `+
				`"DisableUpgradeMigration": false, "CreateIndex": 1, "ModifyIndex": 1}`,
			"DELETE /v1/operator/raft/peer",
			"DELETE /v1/operator/raft/peer?id=f",
			"DELETE /v1/operator/raft/peer?address=g:8300",
			"POST /v1/operator/raft/transfer-leader?id=b",
		)
	})
}

func TestGoldenVault(t *testing.T) {
	checkTranscript(t, "vault", func(tr *transcript) {
		tr.ask(
			"GET /v1/sys/storage/raft/autopilot/state",
			"GET /v1/sys/storage/raft/autopilot/configuration",
			"GET /v1/sys/storage/raft/configuration",
			`POST /v1/sys/storage/raft/autopilot/configuration {"cleanup_dead_servers": true, "last_contact_threshold": "1s", `+
				`"dead_server_last_contact_threshold": "1h", "max_trailing_logs": 9, "min_quorum": 3, "server_stabilization_time": "1s", `+
				`"disable_upgrade_migration": false, "dr_operation_token": ""}`,
			"PUT /v1/sys/storage/raft/autopilot/configuration {}",
			`POST /v1/sys/storage/raft/remove-peer {"server_id": "f", "dr_operation_token": ""}`,
			"PUT /v1/sys/storage/raft/remove-peer {}",
		)
	})
}
