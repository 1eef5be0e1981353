package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/installed"
	"github.com/autopilot/autopilot/internal/testkit/served"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

var vendors = flag.Bool("vendors", false, "run the tests that need the programs vault and consul")

// A vendor is the program vault or consul. It gets none of the user's environment but what a test sets.
type vendor struct {
	t          *testing.T
	path, home string
}

func newVendor(t *testing.T, name string) vendor {
	if !*vendors {
		t.Skip("it needs -vendors")
	}
	for _, key := range []string{"AUTOPILOT_TOKEN", "VAULT_TOKEN", "CONSUL_HTTP_TOKEN"} {
		t.Setenv(key, "")
	}
	return vendor{t, installed.Program(t, name), t.TempDir()}
}

func (v vendor) command(address, args string) *exec.Cmd {
	cmd := exec.Command(v.path, strings.Fields(args)...)
	cmd.Dir, cmd.Env = v.home, []string{
		"HOME=" + v.home, "CHECKPOINT_DISABLE=1", "VAULT_ADDR=" + address, "CONSUL_HTTP_ADDR=" + address, "VAULT_TOKEN=" + os.Getenv("VAULT_TOKEN"),
	}
	return cmd
}

// run repeats a command until it succeeds, as the server may be starting.
func (v vendor) run(address, args string) (output string) {
	v.t.Helper()
	require.EventuallyWithT(v.t, func(t *assert.CollectT) {
		out, err := v.command(address, args).CombinedOutput()
		require.NoError(t, err, "%s", out)
		output = string(out)
	}, time.Minute, 200*time.Millisecond, args)
	return output
}

func (v vendor) write(name, text string) string {
	path := filepath.Join(v.home, name)
	require.NoError(v.t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func await(t *testing.T, pattern string, args ...string) {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		r := invoke("", args...)
		require.Regexp(t, "(?s)"+pattern, r.stdout+r.stderr)
	}, 2*time.Minute, 200*time.Millisecond)
}

const vaultConfig = `disable_mlock = true
api_addr = "http://127.0.0.1:%[2]s"
cluster_addr = "https://127.0.0.1:%[3]s"
listener "tcp" {
  address = "127.0.0.1:%[2]s"
  cluster_address = "127.0.0.1:%[3]s"
  tls_disable = true
}
storage "raft" {
  path = "%[1]s"
  node_id = "%[1]s"
  autopilot_reconcile_interval = "1s"
  autopilot_update_interval = "500ms"
}
`

func TestLooksAtARealVault(t *testing.T) {
	v, ports := newVendor(t, "vault"), installed.FreePorts(t, 6)
	var (
		urls    []string
		servers []*exec.Cmd
		secrets struct {
			Keys  []string `json:"unseal_keys_b64"`
			Token string   `json:"root_token"`
		}
	)
	for i, id := range []string{"v1", "v2", "v3"} {
		require.NoError(t, os.Mkdir(filepath.Join(v.home, id), 0o700))
		v.write(id+".hcl", fmt.Sprintf(vaultConfig, id, ports[i], ports[3+i]))
		urls, servers = append(urls, "http://127.0.0.1:"+ports[i]), append(servers, v.command("", "server -config "+id+".hcl"))
		installed.Start(t, servers[i])
	}
	require.NoError(t, json.Unmarshal([]byte(v.run(urls[0], "operator init -key-shares=1 -key-threshold=1 -format=json")), &secrets))
	t.Setenv("AUTOPILOT_ADDR", urls[0])
	expect(t, 2, `^not safe: Vault answers .* 503 .*sealed`, "check", "--stop", "v3")
	for i, url := range urls {
		if i > 0 {
			v.run(url, "operator raft join "+urls[0])
		}
		v.run(url, "operator unseal "+secrets.Keys[0])
	}
	expect(t, 1, `403 .*set \$VAULT_TOKEN`, "status")

	t.Setenv("VAULT_TOKEN", secrets.Token)
	t.Setenv("AUTOPILOT_ADDR", urls[1]) // a standby
	await(t, `^safe: 2 stable voters of 3.*Read from Vault`, "check", "--stop", "v3")
	expect(t, 0, `^✓ healthy.*voters +v1, v2, v3.*failure tolerance +1.*does not tell`, "status")
	expect(t, 2, `^not safe`, "check", "--stop", "v2,v3")
	expect(t, 0, `remove v3 +cleanup-off.*what our rules would do`, "forecast", "--stop", "v3")

	require.NoError(t, servers[2].Process.Kill())
	await(t, `^! Risks\s+no-tolerance.*\n✕ unhealthy.*v3 .*has not replied`, "status")
	expect(t, 2, `^not safe.*"v3" is unhealthy`, "check", "--stop", "v2")
	expect(t, 0, `^v3 \(voter\).*has not replied.*remove v3 +cleanup-off.*Read from Vault`, "why", "v3")
	expect(t, 0, `\+23h59m[\d.]+s +remove v3`, "forecast", "--set", "cleanup_dead_servers=true", "--set", "min_quorum=2")
	for _, format := range []string{"", "-format=json", "-format=yaml"} {
		state := v.write("state", v.run(urls[0], "operator raft autopilot state "+format))
		config := v.write("config", v.run(urls[0], "operator raft autopilot get-config "+format))
		expect(t, 0, `remove v3 +cleanup-off.*Read from Vault`, "plan", state, "--config", config)
	}
	expect(t, 1, `is an autopilot mounted there`, "remove", "v3")
	assert.Contains(t, v.run(urls[0], "operator raft list-peers"), "v3")
}

func TestLooksAtARealConsul(t *testing.T) {
	v, ports := newVendor(t, "consul"), installed.FreePorts(t, 9)
	var last *exec.Cmd
	for i := range 3 {
		v.write(fmt.Sprint(i, ".json"), fmt.Sprintf(`{"server": true, "node_name": "c%d", "data_dir": "c%[1]d", "bind_addr": "127.0.0.1",
			"bootstrap_expect": 3, "retry_join": ["127.0.0.1:%s"], "retry_interval": "1s", "disable_update_check": true,
			"autopilot": {"cleanup_dead_servers": false, "server_stabilization_time": "1s", "last_contact_threshold": "1s"},
			"ports": {"http": %s, "serf_lan": %s, "server": %s, "serf_wan": -1, "dns": -1}}`, i, ports[3], ports[i], ports[3+i], ports[6+i]))
		last = v.command("", fmt.Sprint("agent -config-file ", i, ".json"))
		installed.Start(t, last)
	}
	url := "http://127.0.0.1:" + ports[0]
	t.Setenv("AUTOPILOT_ADDR", url)
	await(t, `^safe: 2 stable voters of 3.*Read from Consul.*the server named c2`, "check", "--stop", "c2")
	require.NoError(t, last.Process.Kill())
	await(t, `listed as failed.*cleanup-off.*Read from Consul`, "why", "c2")
	await(t, `^not safe.*is unhealthy`, "check", "--stop", "c1")
	await(t, `^! Risks\s+no-tolerance.*\n✕ unhealthy`, "status")
	await(t, `Steps\n[^\n]*remove`, "forecast", "--set", "CleanupDeadServers=true", "--set", "MinQuorum=2")
	expect(t, 0, `remove v3 +cleanup-off`, "plan", samples+"vault-cli.txt", "--config", v.write("config", v.run(url, "operator autopilot get-config")))
}

func TestVaultsCommandsSteerOurCluster(t *testing.T) {
	v := newVendor(t, "vault")
	c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a", "b", "c", "d")})
	healthy := func(s autopilot.State) bool { return s.Healthy }
	c.Wait(time.Minute, healthy)
	require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "a"))
	c.Wait(time.Minute, healthy)
	url := served.Serve(t, c, operator.Options{Authorize: operator.TokenForChanges("s3cret")}).Of("b").URL
	refused := func(args string) string {
		out, err := v.command(url, args).CombinedOutput()
		require.Error(t, err)
		return string(out)
	}
	assert.Regexp(t, `a +a:8300 +leader +true\nb +b:8300 +follower +true`, v.run(url, "operator raft list-peers"))
	assert.Contains(t, refused("operator raft remove-peer d"), "permission denied")

	t.Setenv("VAULT_TOKEN", "s3cret")
	want := c.State().Config
	want.DeadServerThreshold = 24 * time.Hour
	v.run(url, "operator raft autopilot set-config -dead-server-last-contact-threshold=1d -min-quorum=0 -server-stabilization-time=0 -dr-token=x")
	v.run(url, "write sys/storage/raft/autopilot/configuration dead_server_last_contact_threshold=1d max_trailing_logs=0")
	assert.Equal(t, want, c.State().Config)
	assert.Regexp(t, `Dead Server Last Contact Threshold +24h`, v.run(url, "operator raft autopilot get-config"))
	assert.Contains(t, invoke(v.run(url, "operator raft autopilot state"), "plan", "-").stdout, "a, b, c, d")

	assert.Contains(t, v.run(url, "operator raft remove-peer d"), "Peer removed successfully")
	assert.Contains(t, refused("operator raft remove-peer c"), "min-quorum")
	assert.Len(t, regexp.MustCompile(`:8300`).FindAllString(v.run(url, "operator raft list-peers"), -1), 3)
}
