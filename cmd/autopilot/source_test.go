package main

import (
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const samples = "../../internal/foreign/testdata/"

func TestPlanReadsWhatVaultPrints(t *testing.T) {
	r := invoke("", "plan", samples+"vault-cli.txt", "--config", samples+"vault-config.txt")
	assert.Regexp(t, `(?s)^Nothing will change.*remove v3  cleanup-off.*Read from Vault\n.*what our rules would do`, r.stdout, r.stderr)
	r = invoke("", "plan", samples+"vault-api.json", "--json", "--set", "MinQuorum=2", "--set", "dead-server-last-contact-threshold=1d")
	assert.Regexp(t, `(?s)"at": 86381\.\d+,\s+"action": "remove",\s+"id": "v3".*"source": "Vault",\s+"notes": \[`, r.stdout, r.stderr)
}

func TestPlanPointsOutATagThatNoServerHas(t *testing.T) {
	const file = "{config: {redundancy_zone_tag: AZ}, leader: a, servers: [{id: a, tags: {az: east}}]}"
	assert.Contains(t, invoke(file, "plan", "-").stdout, `ZoneTag is "AZ", and no server has that tag`)
	assert.Contains(t, invoke(file, "plan", "-", "--json").stdout, "no server has that tag")
	assert.NotContains(t, invoke(file, "plan", "-", "--set", "redundancy_zone_tag=az").stdout, "no server has that tag")
}

// The Consul that tests can install is too old to have a state.
func TestLooksAtAConsulWithAState(t *testing.T) {
	state, err := os.ReadFile(samples + "consul-state.json")
	require.NoError(t, err)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, http.MethodGet, r.Method)
		assert.Empty(t, r.Header.Get("X-Vault-Token"))
		body, found := map[string]string{
			"/v1/status/leader":                    `"10.0.0.1:8300"`,
			"/v1/operator/autopilot/state":         string(state),
			"/v1/operator/autopilot/configuration": `{"LastContactThreshold": "200ms", "MinQuorum": 0, "RedundancyZoneTag": "az", "OfALaterRelease": 1}`,
		}[r.URL.Path]
		switch {
		case !found:
			http.NotFound(w, r)
		case strings.Contains(r.URL.Path, "operator") && r.Header.Get("X-Consul-Token") != "reader":
			http.Error(w, "Permission denied", http.StatusForbidden)
		default:
			_, _ = w.Write([]byte(body))
		}
	}))
	defer server.Close()
	t.Setenv("AUTOPILOT_ADDR", server.URL)
	t.Setenv("VAULT_TOKEN", "other")
	t.Setenv("CONSUL_HTTP_TOKEN", "")
	expect(t, 1, `Permission denied; set \$CONSUL_HTTP_TOKEN`, "check", "--stop", "a2", "--wait")

	t.Setenv("CONSUL_HTTP_TOKEN", "reader")
	expect(t, 0, `✕ unhealthy.*id-b2 +10.0.0.4:8300 +zone-standby +b +1.20.1.*Read from Consul`, "status")
	expect(t, 0, `none, and Consul does not tell why.*now +promote id-b2.*what our rules would do`, "why", "b2")
	expect(t, 0, `^safe: no voter would stop\n\nRead from Consul`, "check", "--stop", "a2")
	expect(t, 2, `"safe": false.*"source": "Consul"`, "check", "--stop", "c1", "--json")
	expect(t, 1, `Consul has no server "x"`, "check", "--stop", "x", "--wait")
	expect(t, 0, `no quorum.*Read from Consul`, "forecast", "--stop", "a1")
	expect(t, 0, `zone_tag: "az"`, "config", "get")
	assert.Contains(t, invoke(invoke("", "export").stdout, "plan", "-").stdout, "promote id-b2")
}

func expect(t *testing.T, status int, pattern string, args ...string) {
	t.Helper()
	r := invoke("", args...)
	assert.Regexp(t, "(?s)"+pattern, r.stdout+r.stderr, args)
	assert.Equal(t, status, r.status, args)
}
