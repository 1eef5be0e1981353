package foreign_test

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/foreign"
)

func sample(t testing.TB, name string) string {
	text, err := os.ReadFile(filepath.Join("testdata", name))
	require.NoError(t, err)
	return string(text)
}

// account returns who printed a text, its servers that are not healthy, and the steps to come.
func account(t *testing.T, text string) string {
	t.Helper()
	r, err := foreign.Read([]byte(text))
	require.NoError(t, err)
	c := r.Config()
	c.MinQuorum = 2
	s, err := r.State(c)
	require.NoError(t, err)
	lines := []string{fmt.Sprintf("%s, %d servers, %d zones", r.Product(), len(s.Servers), len(s.Zones))}
	for _, srv := range s.Servers {
		if !srv.Healthy {
			lines = append(lines, fmt.Sprintf("%s (%s) answers: %t", srv.ID, srv.NodeType, srv.Answering))
		}
	}
	outlook, err := r.Forecast(c, autopilot.WhatIf{})
	require.NoError(t, err)
	for _, step := range outlook.Steps {
		lines = append(lines, fmt.Sprintf("%s %s at %s", step.Action, step.ID, step.Time.Sub(s.Time).Round(5*time.Second)))
	}
	return strings.Join(lines, "; ")
}

func TestEveryFormTellsTheSame(t *testing.T) {
	for names, want := range map[string]string{
		"vault-cli.txt vault-cli.json vault-cli.yaml vault-api.json vault-read.json vault-read.yaml": "Vault, 3 servers, 0 zones; v3 (voter) answers: false; remove v3 at 4m40s",
		"vault-joining.txt":  "Vault, 3 servers, 0 zones; v3 (voter) answers: true; promote v2 at 10s",
		"consul-health.json": "Consul, 2 servers, 0 zones",
		"consul-state.txt consul-state.json": "Consul, 6 servers, 3 zones; id-b1 (zone-voter) answers: false; id-r1 (read-replica) answers: true; " +
			"demote id-b1 at 10s; promote id-b2 at 10s; remove id-b1 at 5m0s",
	} {
		for name := range strings.FieldsSeq(names) {
			text := sample(t, name)
			assert.Equal(t, want, account(t, text), name)
			assert.Equal(t, want, account(t, strings.ReplaceAll(text, "\n", " \r\n")), name)
			if strings.HasSuffix(name, ".txt") {
				assert.Equal(t, want, account(t, strings.NewReplacer("\n", "\x1b[0m\r", " ", "\u00a0").Replace(text)), name)
				assert.Equal(t, want, account(t, "$ a prompt\n\n"+text), name)
				assert.Equal(t, want, account(t, strings.ReplaceAll(text, "\n", "\n    ")), name)
			}
		}
	}
}

func TestRefusesWhatIsNotWhole(t *testing.T) {
	text := sample(t, "vault-cli.txt")
	for want, bad := range map[string]string{
		`line 7: Voters."v3": "v3" is no voter among the servers`: text[:strings.LastIndex(text, "\n   v3")],
		`line 31: Servers."v3": a server needs`:                   text[:strings.LastIndex(text, "      Last Contact")],
		`line 11: Servers."v1".Status: "" is none of`:             strings.Replace(text, "      Address:           127.0.0.1:38211\n      Status:            leader", "      Status:", 1),
		`both "v1" and "v2" are said to lead`:                     strings.Replace(text, "Status:            voter", "Status: leader", 1),
		"add -format=json":                                        sample(t, "vault-read.txt"),
		foreign.ErrNoReport.Error():                               "{leader: a, servers: [{id: a, tags: {failure_tolerance: 1}}]}",
	} {
		_, err := foreign.Read([]byte(bad))
		assert.ErrorContains(t, err, want)
	}
}

func TestSettingsAsTheyPrintThem(t *testing.T) {
	vault, consul := autopilot.DefaultConfig(), autopilot.DefaultConfig()
	vault.CleanupDeadServers, vault.LastContactThreshold, vault.DeadServerThreshold, vault.MaxTrailingLogs = false, 10*time.Second, 24*time.Hour, 1000
	vault.UpgradeMigration, consul.UpgradeMigration, consul.LastContactThreshold = true, true, 200*time.Millisecond
	for text, want := range map[string]autopilot.Config{
		sample(t, "vault-config.txt"):                      vault,
		sample(t, "vault-config.json"):                     vault,
		`{"data": ` + sample(t, "vault-config.json") + `}`: vault,
		sample(t, "consul-config.txt"):                     consul,
		`{"LastContactThreshold": "200ms", "MinQuorum": 0, "DisableUpgradeMigration": false, "ModifyIndex": 4}`: consul,
	} {
		got, err := foreign.ReadConfig([]byte(text), autopilot.DefaultConfig())
		require.NoError(t, err)
		assert.Equal(t, want, got, text)
	}
	for text, want := range map[string]string{
		"min_quorum: 0": "MinQuorum must be at least 1",
		"{disable_upgrade_migration: true, min_quorom: 5}":                 `unknown key "min_quorom"`,
		strings.Replace(sample(t, "vault-config.txt"), "1000", "1,000", 1): `line 8: Max Trailing Logs: "1,000" is no whole number`,
	} {
		_, err := foreign.ReadConfig([]byte(text), autopilot.DefaultConfig())
		assert.ErrorContains(t, err, want)
	}
}

// Any text gets one short line of error or a plan that ends, for memory in line with its size.
func FuzzRead(f *testing.F) {
	for _, name := range []string{"vault-cli.txt", "vault-api.json", "consul-state.txt", "consul-health.json", "vault-config.txt", "consul-config.txt"} {
		f.Add(sample(f, name))
	}
	f.Fuzz(func(t *testing.T, text string) {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, configErr := foreign.ReadConfig([]byte(text), autopilot.DefaultConfig())
		r, err := foreign.Read([]byte(text))
		if err == nil {
			_, err := r.Forecast(r.Config(), autopilot.WhatIf{})
			require.NoError(t, err)
		}
		runtime.ReadMemStats(&after)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(16<<20+2000*len(text)))
		require.NotContains(t, fmt.Sprint(err, configErr), "\n")
		require.Less(t, len(fmt.Sprint(err, configErr)), 2000)
	})
}
