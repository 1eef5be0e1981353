package clusterfile_test

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
)

const clean = `config:
  min_quorum: 2
leader: "1"
servers:
  - id: "1"
  - id: "007"
    status: failed
    suffrage: non-voter
    tags: {rack: "1.10"}
`

func read(t *testing.T, text string) clusterfile.Cluster {
	t.Helper()
	c, err := clusterfile.Read(strings.NewReader(text))
	require.NoError(t, err)
	return c
}

func TestReadsFilesAsPeopleSaveThem(t *testing.T) {
	want := read(t, clean)
	require.Equal(t, []raft.ServerID{"007"}, want.Down)
	require.Equal(t, []raft.ServerID{"007"}, want.State.With(autopilot.NonVoter))
	require.Equal(t, "1.10", want.State.Servers[0].Tags["rack"])

	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(clean)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	const json = "{\n\t\"config\": {\"min_quorum\": 2}, \"leader\": 1, \"servers\": [{\"id\": 1, \"lag\": null},\n" +
		`{"id": "007", "status": "failed", "suffrage": "non-voter", "tags": {"rack": 1.10}}]}`
	for name, text := range map[string]string{
		"CRLF":            strings.ReplaceAll(clean, "\n", "\r\n"),
		"byte-order mark": "\ufeff" + clean,
		"UTF-16":          string(wide),
		"letter case":     strings.NewReplacer("failed", "FAILED", "non-voter", "Non-Voter").Replace(clean),
		"raft's spelling": strings.ReplaceAll(clean, "non-voter", "Nonvoter"),
		"numeric IDs":     strings.ReplaceAll(clean, `"`, ""),
		"document marks":  "---\n" + clean + "---\n",
		"merge key":       strings.ReplaceAll(clean, "status: failed", "<<: &dead {status: failed}"),
		"null":            clean + "    lag: null\n",
		"3.0 for 3":       strings.ReplaceAll(clean, "quorum: 2", "quorum: 2.0"),
		"JSON":            json,
		"JSON with mark":  "\ufeff" + json,
	} {
		assert.Equal(t, want, read(t, text), name)
	}
}

func TestTakesConsulsAndVaultsNamesForSettings(t *testing.T) {
	want := autopilot.DefaultConfig()
	want.ZoneTag, want.VersionTag, want.UpgradeMigration, want.DeadServerThreshold, want.MinQuorum = "az", "build", true, 24*time.Hour, 5
	for _, text := range []string{
		"{redundancy_zone_tag: az, upgrade_version_tag: build, disable_upgrade_migration: false, dead_server_last_contact_threshold: 1d, min_quorum: 5}",
		`{"RedundancyZoneTag": "az", "UpgradeVersionTag": "build", "DisableUpgradeMigration": false, "dead-server-threshold": "24h", "MinQuorum": 5}`,
	} {
		got, err := clusterfile.ReadConfig(strings.NewReader(text), autopilot.DefaultConfig())
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	got, err := clusterfile.ReadConfig(strings.NewReader("disable_upgrade_migration: true"), want)
	require.NoError(t, err)
	assert.False(t, got.UpgradeMigration)
	for _, text := range []string{"{upgrade_migration: true, disable_upgrade_migration: true}", "{min_quorum: 3, MinQuorum: 5}"} {
		_, err := clusterfile.ReadConfig(strings.NewReader(text), want)
		assert.ErrorContains(t, err, "are one setting; give only one")
	}
}

func TestOnlyVersionsThatAreNewerDrawVotes(t *testing.T) {
	for versions, steps := range map[[2]string]int{
		{"1.4.0", "7f3a9c1"}: 0, {"1.4.0", "7319021"}: 0, {"v1.4.0-12-g7f3a9c1", "v1.4.0"}: 0, {"v1.4.0", "v1.4.0-12-g7f3a9c1"}: 7,
	} {
		outlook, err := read(t, fmt.Sprintf(`{config: {upgrade_migration: true, target_voters: 3}, leader: a, servers: [
			&old {id: a, version: %s}, {<<: *old, id: b}, {<<: *old, id: c},
			&new {id: d, version: %s, suffrage: non-voter}, {<<: *new, id: e}, {<<: *new, id: f}]}`, versions[0], versions[1])).Forecast(nil)
		require.NoError(t, err)
		assert.Len(t, outlook.Steps, steps, versions)
		d, _ := outlook.End.Server("d")
		assert.Equal(t, !strings.Contains(versions[1], "."), strings.Contains(d.Warning, "does not parse"), versions)
	}
}

func TestReadsEveryJSONEscape(t *testing.T) {
	c := read(t, `{"leader": "a\/\ud83d\ude00", "servers": [{"id": "a/😀"}]}`)
	assert.Equal(t, raft.ServerID("a/😀"), c.State.Leader)
}

func TestErrorsNameThePlace(t *testing.T) {
	const head = "leader: a\nservers:\n  - id: a\n"
	for text, want := range map[string]string{
		"":                         "the file is empty",
		"# only a comment\n":       "the file is empty",
		"[a, b]":                   "line 1: expected keys and values",
		"leader: a\n":              `line 1: "servers" is missing`,
		"servers: [{id: a}]":       `line 1: "leader" is missing`,
		"leader: a\nservers: a":    "line 2: servers: expected a list",
		"leader: a\nservers: []":   `line 1: leader: "a" is not among the servers`,
		"leader: a\n\tservers: []": "line 2: found a tab character",

		head + "leeder:\n  b: c":                                        `line 4: unknown key "leeder"; the keys are config, leader, servers`,
		head + "    stauts: left":                                       `line 4: servers[0]: unknown key "stauts"`,
		head + "config: {quorum: 3}":                                    `line 4: config: unknown key "quorum"`,
		head + "leader: b":                                              `line 4: mapping key "leader" already defined at line 1`,
		head + "  - id: a":                                              `line 4: servers[1]: the ID "a" is already that of servers[0], on line 3`,
		head + "  - status: left":                                       `line 4: servers[1]: "id" is missing`,
		head + "  - id: ''":                                             "line 4: servers[1].id: it is empty",
		head + "  - id: [b]":                                            "line 4: servers[1].id: expected a single value",
		head + "  - b":                                                  "line 4: servers[1]: expected keys and values",
		head + "    suffrage: non-voter":                                `line 1: leader: "a" is no voter`,
		head + "    status: dead":                                       `line 4: servers[0].status: "dead" is none of [alive unknown failed left stale]`,
		head + "    status:":                                            `line 4: servers[0].status: "" is none of`,
		"```yaml\n" + head:                                              "neither YAML nor JSON: found character that cannot start any token, such as",
		head + "    answering: maybe":                                   `line 4: servers[0].answering: "maybe" is neither true nor false`,
		head + "    answering: false":                                   `line 3: servers[0]: "a" is the leader, which always answers`,
		head + "    lag: -1":                                            `line 4: servers[0].lag: "-1" is no whole number of 0 or more`,
		head + "    for: 1w":                                            `line 4: servers[0].for: "1w" is no duration`,
		head + "    tags: {zone: [a]}":                                  `line 4: servers[0].tags."zone": expected a single value`,
		head + "config: {stale_grace: 30}":                              "line 4: config.stale_grace: the duration 30 has no unit",
		head + "config: {stale_grace: -1s}":                             "line 4: config.stale_grace: the duration -1s is negative",
		head + "config: {min_quorum: 0}":                                "line 4: config.min_quorum: MinQuorum must be at least 1, not 0",
		head + "config: {target_voters: 4, min_quorum: 5}":              "line 4: config.target_voters: TargetVoters must be 0 or at least MinQuorum (5), not 4",
		head + "config: {drained: a}":                                   "line 4: config.drained: expected a list",
		head + "config: {min_quorum: 2.5}":                              `line 4: config.min_quorum: "2.5" is no whole number`,
		head + "  - {id: b, address: 'a:8300'}":                         `line 4: servers[1]: "a" and "b" cannot both be at "a:8300"`,
		head + "  - {id: b, status: stale, suffrage: none}":             `line 4: servers[1]: "b" is neither listed`,
		head + "    loading: true":                                      `line 3: servers[0]: "a" is the leader, which always answers and has no lag`,
		head + "    flaps: -1":                                          `line 4: servers[0].flaps: "-1" is no whole number of 0 or more`,
		head + "    awaits_request: true":                               `line 3: servers[0]: "a" is in raft already`,
		head + "  - {id: b, answering_at_raft_address: true}":           `line 4: servers[1]: "b" has no raft_address other than its address`,
		head + "led_for: 5":                                             "line 4: led_for: the duration 5 has no unit",
		head + "blocked: [{action: add, rule: hook}]":                   `line 4: blocked[0]: it needs an "action", a "rule" and a "reason"`,
		head + "blocked: [{action: add, rule: grace}]":                  `line 4: blocked[0].rule: "grace" is none of [delegate hook retry leader]`,
		head + "blocked: [{action: add, rule: leader, reason: x}]":      `line 4: blocked[0]: the action "resign" and the rule "leader" go only`,
		head + "config: {stall_threshold: 5}":                           "line 4: config.stall_threshold: the duration 5 has no unit",
		head + "  - {id: b, disk_hung: true}":                           `line 4: servers[1]: "b" does not lead, and only a leader knows`,
		head + "    disk_hung: true\n    stalled: false":                `line 3: servers[0]: "a" has disk_hung, so it is stalled`,
		head + "    disk_hung: true\n    disk_works: true":              `line 3: servers[0]: "a" has disk_hung, so it is stalled`,
		head + "  - {id: b, status: failed, stalled: true}":             `line 4: servers[1]: "b" is no member that answers`,
		head + "  - {id: b, suffrage: none, backlogged: true}":          `line 4: servers[1]: "b" is no member that answers`,
		head + "  - {id: b, backlogged_for: 3s}":                        `line 4: servers[1]: "b" has a backlogged_for but no backlog`,
		head + "  - {id: b, unresponsive_for: 3s}":                      `line 4: servers[1]: "b" is no member that is silent, lagging or stalled`,
		head + "blocked: [{action: add, id: b, rule: hook, reason: x}]": `line 4: blocked[0]: "b" is not among the servers`,
		head + "---\n" + head:                                           "line 4: a second document",

		"{\"leader\": \"a\",\n\"servers\": [\n{\"id\": \"a\",\n\"for\": 5}]}": "line 4: servers[0].for: the duration 5 has no unit",
		"{\"leader\": \"a\",\n\"leader\": \"b\"}":                             `line 2: mapping key "leader" already defined at line 1`,
	} {
		_, err := clusterfile.Read(strings.NewReader(text))
		if assert.ErrorContains(t, err, want, text) {
			assert.NotContains(t, err.Error(), "\n")
		}
	}
}

func TestPlansForDisksAndFSMsInTrouble(t *testing.T) {
	const standby = ", {id: d, suffrage: non-voter}]\nconfig: {target_voters: 3}"
	const barred = "\nblocked: [{action: resign, id: a, rule: leader, reason: too soon, ends_in: 1m}]"
	for servers, want := range map[string][]string{
		"[{id: a}, {id: b, stalled: true}, {id: c}" + standby:                                              {"0s demote b", "0s promote d"},
		"[{id: a}, {id: b, lag: 999}, {id: c}" + standby:                                                   {"0s demote b", "0s promote d"},
		"[{id: a}, {id: b, lag: 999, for: 4s}, {id: c}" + standby:                                          {"6s demote b", "6s promote d"},
		"[{id: a}, {id: b, lag: 999, unresponsive_for: 3s}, {id: c}" + standby:                             {"7s demote b", "7s promote d"},
		"[{id: a, disk_hung: true}, {id: b}, {id: c}]":                                                     {"0s resign a"},
		"[{id: a, disk_hung: true}, {id: b}, {id: c}]" + barred:                                            {"1m0s resign a"},
		"[{id: a, disk_hung: true}, {id: b, disk_works: false}, {id: c}]":                                  {"resign a: live-quorum"},
		"[{id: a, stalled: true}, {id: b}, {id: c}]":                                                       {"resign a: leader"},
		"[{id: a, backlogged: true}, {id: b}, {id: c}]":                                                    {"0s transfer b"},
		"[{id: a, backlogged: true, backlogged_for: 1s}, {id: b}, {id: c}]\nconfig: {stall_threshold: 3s}": {"2s transfer b"},
		"[{id: a, backlogged: true}, {id: b, backlogged: true}, {id: c}]":                                  nil,
	} {
		outlook, err := read(t, "leader: a\nservers: "+servers).Forecast(nil)
		require.NoError(t, err)
		var got []string
		for _, step := range outlook.Steps {
			got = append(got, fmt.Sprintf("%s %s %s", step.Time.Sub(outlook.Start), step.Action, step.ID))
		}
		for _, h := range outlook.End.Holds {
			if h.Action == autopilot.ActionResign {
				got = append(got, fmt.Sprintf("%s %s: %s", h.Action, h.ID, h.Rule))
			}
		}
		assert.Equal(t, want, got, servers)
	}
}

// blanks never ends.
type blanks struct{}

func (blanks) Read(b []byte) (int, error) {
	clear(b)
	return len(b), nil
}

func TestRefusesFilesOver64MiB(t *testing.T) {
	_, err := clusterfile.Read(io.MultiReader(strings.NewReader(clean), blanks{}))
	assert.EqualError(t, err, "the file is larger than 64 MiB")
}

func Example() {
	c, err := clusterfile.Read(strings.NewReader(`
leader: a
servers: [{id: a}, {id: b}, {id: c}, {id: d, status: failed, for: 2m}]`))
	if err != nil {
		panic(err)
	}
	outlook, err := c.Forecast(nil)
	if err != nil {
		panic(err)
	}
	for _, step := range outlook.Steps {
		fmt.Println(step.Action, step.ID, "in", step.Time.Sub(outlook.Start))
	}
	// Output:
	// demote d in 0s
	// remove d in 3m0s
}
