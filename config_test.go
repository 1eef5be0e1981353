package autopilot

import (
	"encoding/json"
	"reflect"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var unusual = Config{
	MinQuorum: 5, LastContactThreshold: time.Second, MaxTrailingLogs: 7, ServerStabilizationTime: 90 * time.Second,
	StaleGrace: 0, DeadServerThreshold: time.Hour, StallThreshold: time.Minute, TargetVoters: 7, ZoneTag: "zone", UpgradeMigration: true,
	VersionTag: "image", Drained: []raft.ServerID{"a"}, Paused: true, DeadReplicaThreshold: 2 * time.Minute,
	Retired: []raft.ServerID{"b"}, Reserved: []Reservation{{"c", time.Date(2030, 1, 2, 3, 4, 5, 6, time.UTC), "a script"}},
}

// A field that is added to Config and forgotten in equal or in the JSON form fails here.
func TestEveryFieldOfConfigIsComparedAndStored(t *testing.T) {
	for i := range reflect.TypeFor[Config]().NumField() {
		c := DefaultConfig()
		reflect.ValueOf(&c).Elem().Field(i).Set(reflect.ValueOf(unusual).Field(i))
		assert.False(t, c.equal(DefaultConfig()), reflect.TypeFor[Config]().Field(i).Name)

		data, err := json.Marshal(c)
		require.NoError(t, err)
		back := DefaultConfig()
		require.NoError(t, json.Unmarshal(data, &back))
		assert.Equal(t, c, back)
	}
}

func TestConfigFromJSONKeepsWhatIsNotNamed(t *testing.T) {
	c, want := DefaultConfig(), DefaultConfig()
	want.StaleGrace = 90 * time.Second
	require.NoError(t, json.Unmarshal([]byte(`{"stale_grace": "1m30s", "min_quorum": null, "from_a_later_release": 1}`), &c))
	assert.Equal(t, want, c)
	assert.ErrorContains(t, json.Unmarshal([]byte(`{"stale_grace": 30}`), &c), "stale_grace")
}

func TestConfigJSONHasEveryKey(t *testing.T) {
	data, err := json.Marshal(DefaultConfig())
	require.NoError(t, err)
	var keys map[string]json.RawMessage
	require.NoError(t, json.Unmarshal(data, &keys))
	assert.Len(t, keys, reflect.TypeFor[Config]().NumField())
	for key, want := range map[string]string{
		"drained": "[]", "retired": "[]", "reserved": "[]", "stall_threshold": `"0s"`, "dead_replica_threshold": `"0s"`,
	} {
		assert.Equal(t, want, string(keys[key]), key)
	}
	assert.Equal(t, 5*time.Second, DefaultConfig().stallThreshold())
}

// An FSM may decode each Config over the one before.
func TestConfigDecodedOverAnotherReplacesIt(t *testing.T) {
	data, err := json.Marshal(DefaultConfig())
	require.NoError(t, err)
	c := unusual.clone()
	require.NoError(t, json.Unmarshal(data, &c))
	assert.Equal(t, DefaultConfig(), c)
}

func TestListThatTheJSONNamesIsReplaced(t *testing.T) {
	until := unusual.Reserved[0].Until
	for data, edit := range map[string]func(*Config){
		`{}`:                 func(*Config) {},
		`null`:               func(*Config) {},
		`{"drained": null}`:  func(c *Config) { c.Drained = nil },
		`{"retired": null}`:  func(c *Config) { c.Retired = nil },
		`{"Reserved": null}`: func(c *Config) { c.Reserved = nil },
		`{"drained": [], "retired": [], "reserved": []}`:                         func(c *Config) { c.Drained, c.Retired, c.Reserved = nil, nil, nil },
		`{"drained": ["x"], "retired": ["y"]}`:                                   func(c *Config) { c.Drained, c.Retired = []raft.ServerID{"x"}, []raft.ServerID{"y"} },
		`{"reserved": [{"id": "z", "until": "2030-01-02T03:04:05.000000006Z"}]}`: func(c *Config) { c.Reserved = []Reservation{{ID: "z", Until: until}} },
	} {
		before, want := unusual.clone(), unusual.clone()
		edit(&want)
		c := before
		require.NoError(t, json.Unmarshal([]byte(data), &c))
		assert.Equal(t, want, c, data)
		assert.Equal(t, unusual, before, "%s has changed a copy", data)
	}
}

func TestConfigThatCannotBeDecodedChangesNothing(t *testing.T) {
	c := unusual.clone()
	require.ErrorContains(t, json.Unmarshal([]byte(`{"min_quorum": 1, "drained": [], "reserved": 7}`), &c), "reserved")
	assert.Equal(t, unusual, c)
}

func TestConfigOfAnEarlierReleaseDecodes(t *testing.T) {
	const stored = `{"cleanup_dead_servers":true,"min_quorum":5,"last_contact_threshold":"500ms","max_trailing_logs":250,
		"server_stabilization_time":"10s","stale_grace":"30s","dead_server_threshold":"5m0s","target_voters":0,"zone_tag":"",
		"upgrade_migration":false,"version_tag":"","drained":null,"paused":false}`
	c, want := DefaultConfig(), DefaultConfig()
	want.MinQuorum = 5
	require.NoError(t, json.Unmarshal([]byte(stored), &c))
	assert.Equal(t, want, c)
}

func TestConfigsAreEqualInAnyOrderOfDrained(t *testing.T) {
	a, b := DefaultConfig(), DefaultConfig()
	a.Drained, b.Drained = []raft.ServerID{"x", "y"}, []raft.ServerID{"y", "x", "y"}
	assert.True(t, a.Equal(b))
	b.Drained = []raft.ServerID{"x y"}
	assert.False(t, a.Equal(b))
}

func TestMemoryStoreComparesAndSets(t *testing.T) {
	store := MemoryStore(DefaultConfig())
	_, index, err := store.Load(t.Context())
	require.NoError(t, err)
	for _, want := range []bool{true, false} {
		set, err := store.CompareAndSet(t.Context(), unusual, index)
		require.NoError(t, err)
		assert.Equal(t, want, set)
	}
	c, _, err := store.Load(t.Context())
	require.NoError(t, err)
	assert.Equal(t, unusual, c)
}
