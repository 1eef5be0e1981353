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

func TestNewKeysStayOutOfTheJSONUntilTheyAreSet(t *testing.T) {
	c := DefaultConfig()
	c.Retired, c.Reserved = []raft.ServerID{}, []Reservation{}
	data, err := json.Marshal(c)
	require.NoError(t, err)
	assert.NotRegexp(t, "stall|replica|retired|reserved", string(data))
	assert.Equal(t, 5*time.Second, DefaultConfig().stallThreshold())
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
