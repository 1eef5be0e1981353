package autopilot

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// Config is what operators decide. Start from DefaultConfig: the zero value is not valid.
type Config struct {
	// CleanupDeadServers allows stale and failed servers to be pruned.
	CleanupDeadServers bool
	// MinQuorum is the fewest voters that demoting and pruning may leave.
	MinQuorum int
	// LastContactThreshold is how long a server may be silent and still count as answering.
	// It must be well above raft's heartbeat interval, which is up to a fifth of HeartbeatTimeout.
	LastContactThreshold time.Duration
	// MaxTrailingLogs is how many entries a server may be behind and still count as caught up.
	MaxTrailingLogs uint64
	// ServerStabilizationTime is how long a server must be healthy before it gets a vote.
	ServerStabilizationTime time.Duration
	// StaleGrace is how long a server must be missing from the list before it is pruned.
	StaleGrace time.Duration
	// DeadServerThreshold is how long a failed server must be silent before it is pruned.
	DeadServerThreshold time.Duration
	// DeadReplicaThreshold takes its place for a read replica. Zero means the same.
	DeadReplicaThreshold time.Duration
	// StallThreshold is how long a server may store nothing that it is sent before it is stalled, and
	// how long it may be backlogged and stay healthy. Zero means DefaultStallThreshold.
	StallThreshold time.Duration

	// TargetVoters is how many servers vote; the others stand by. With 0 it is the number of zones,
	// and without zones every server votes.
	TargetVoters int
	// ZoneTag names the tag that holds a server's redundancy zone. Votes are spread over the zones.
	ZoneTag string
	// UpgradeMigration moves the votes to the highest version once it has enough servers. It needs
	// TargetVoters or ZoneTag.
	UpgradeMigration bool
	// VersionTag names a tag to use in place of Server.Version.
	VersionTag string

	// Drained names servers that are to hand over leadership and, if they can be spared, their votes.
	Drained []raft.ServerID
	// Retired names servers that are to be drained, then removed, and never added while they are named.
	Retired []raft.ServerID
	// Reserved has the servers that may stop at any moment. Leave it to Autopilot.Reserve and Release.
	Reserved []Reservation
	// Paused makes the autopilot observe and plan, and take no step unless asked by hand. The monitor
	// goes on fencing off empty disks and other clusters.
	Paused bool
}

// DefaultStallThreshold is what a StallThreshold of zero stands for. DefaultConfig leaves it at zero.
const DefaultStallThreshold = 5 * time.Second

// DefaultConfig returns settings that suit raft's default timing.
func DefaultConfig() Config {
	return Config{
		CleanupDeadServers:      true,
		MinQuorum:               3,
		LastContactThreshold:    500 * time.Millisecond,
		MaxTrailingLogs:         250,
		ServerStabilizationTime: 10 * time.Second,
		StaleGrace:              30 * time.Second,
		DeadServerThreshold:     5 * time.Minute,
	}
}

// Validate returns an error that names the first field that is out of range.
func (c Config) Validate() error {
	switch {
	case c.MinQuorum < 1:
		return fmt.Errorf("MinQuorum must be at least 1, not %d", c.MinQuorum)
	case c.LastContactThreshold <= 0:
		return fmt.Errorf("LastContactThreshold must be positive, not %s", c.LastContactThreshold)
	case c.ServerStabilizationTime < 0:
		return fmt.Errorf("ServerStabilizationTime must be 0s or more, not %s", c.ServerStabilizationTime)
	case c.StaleGrace < 0:
		return fmt.Errorf("StaleGrace must be 0s or more, not %s", c.StaleGrace)
	case c.DeadServerThreshold < 0:
		return fmt.Errorf("DeadServerThreshold must be 0s or more, not %s", c.DeadServerThreshold)
	case c.DeadReplicaThreshold < 0:
		return fmt.Errorf("DeadReplicaThreshold must be 0s or more, not %s", c.DeadReplicaThreshold)
	case c.StallThreshold < 0:
		return fmt.Errorf("StallThreshold must be 0s or more, not %s", c.StallThreshold)
	case c.TargetVoters != 0 && c.TargetVoters < c.MinQuorum:
		return fmt.Errorf("TargetVoters must be 0 or at least MinQuorum (%d), not %d", c.MinQuorum, c.TargetVoters)
	case slices.Contains(c.Drained, ""):
		return errors.New("the list Drained must not have an empty ID")
	case slices.Contains(c.Retired, ""):
		return errors.New("the list Retired must not have an empty ID")
	}
	return validateReservations(c.Reserved)
}

// clone returns a copy with its lists sorted, so that their order never matters.
func (c Config) clone() Config {
	c.Drained, c.Retired, c.Reserved = sortedSet(c.Drained), sortedSet(c.Retired), sortedReservations(c.Reserved)
	return c
}

func sortedSet(ids []raft.ServerID) []raft.ServerID {
	ids = append([]raft.ServerID(nil), ids...)
	slices.Sort(ids)
	return slices.Compact(ids)
}

// Equal reports whether two Configs say the same. The order of their lists does not matter.
func (c Config) Equal(o Config) bool { return c.clone().equal(o.clone()) }

// equal is for Configs that clone has made.
func (c Config) equal(o Config) bool {
	return c.CleanupDeadServers == o.CleanupDeadServers && c.MinQuorum == o.MinQuorum &&
		c.LastContactThreshold == o.LastContactThreshold && c.MaxTrailingLogs == o.MaxTrailingLogs &&
		c.ServerStabilizationTime == o.ServerStabilizationTime && c.StaleGrace == o.StaleGrace &&
		c.DeadServerThreshold == o.DeadServerThreshold && c.DeadReplicaThreshold == o.DeadReplicaThreshold &&
		c.TargetVoters == o.TargetVoters && c.ZoneTag == o.ZoneTag &&
		c.StallThreshold == o.StallThreshold && c.UpgradeMigration == o.UpgradeMigration && c.VersionTag == o.VersionTag &&
		slices.Equal(c.Drained, o.Drained) && slices.Equal(c.Retired, o.Retired) &&
		slices.EqualFunc(c.Reserved, o.Reserved, Reservation.equal) && c.Paused == o.Paused
}

// checkInterval is the longest that the leader goes without looking at a cluster that is not at rest.
func (c Config) checkInterval() time.Duration {
	return max(c.LastContactThreshold/4, 5*time.Millisecond)
}

// proofWindow is how far apart servers may store a proof. A Monitor may report only once in a
// LastContactThreshold.
func (c Config) proofWindow() time.Duration { return max(c.stallThreshold(), 2*c.LastContactThreshold) }

// probeInterval is how often a leader looks at its own loop and disk, if nothing else makes it look.
func (c Config) probeInterval() time.Duration { return c.stallThreshold() / 5 }

func (c Config) stallThreshold() time.Duration {
	return cmp.Or(c.StallThreshold, DefaultStallThreshold)
}

// deadThreshold returns how long srv must be silent before it is pruned, and the name of that setting.
func (c Config) deadThreshold(srv *ServerState) (time.Duration, string) {
	if c.DeadReplicaThreshold > 0 && srv.ReadReplica && !srv.voter() {
		return c.DeadReplicaThreshold, "DeadReplicaThreshold"
	}
	return c.DeadServerThreshold, "DeadServerThreshold"
}

// MarshalJSON writes every key of a cluster file's config, with durations such as "1m30s" and an empty
// list as []. So the result replaces the whole of a Config that it is decoded into.
func (c Config) MarshalJSON() ([]byte, error) {
	c.Drained = append([]raft.ServerID{}, c.Drained...)
	c.Retired = append([]raft.ServerID{}, c.Retired...)
	c.Reserved = append([]Reservation{}, c.Reserved...)
	return json.Marshal(c.wire())
}

// UnmarshalJSON sets the fields that data names and leaves the others, so decode into DefaultConfig.
// A list that data names, even as null, is replaced by a new slice, or by nil if it is empty. Unknown
// keys are skipped, as a later release may have stored them. After an error c is as it was.
func (c *Config) UnmarshalJSON(data []byte) error {
	// Package json would decode into the old elements, which copies of c share.
	next := *c
	next.Drained, next.Retired, next.Reserved = nil, nil, nil
	if err := json.Unmarshal(data, next.wire()); err != nil {
		return err
	}
	var named struct{ Drained, Retired, Reserved json.RawMessage }
	if err := json.Unmarshal(data, &named); err != nil {
		return err
	}
	next.Drained = decodedList(named.Drained, next.Drained, c.Drained)
	next.Retired = decodedList(named.Retired, next.Retired, c.Retired)
	next.Reserved = decodedList(named.Reserved, next.Reserved, c.Reserved)
	*c = next
	return nil
}

// decodedList returns the old list if the JSON has no text for it.
func decodedList[T any](text json.RawMessage, decoded, old []T) []T {
	switch {
	case text == nil:
		return old
	case len(decoded) == 0:
		return nil
	}
	return decoded
}

// wireConfig points into a Config.
type wireConfig struct {
	CleanupDeadServers      *bool            `json:"cleanup_dead_servers"`
	MinQuorum               *int             `json:"min_quorum"`
	LastContactThreshold    *duration        `json:"last_contact_threshold"`
	MaxTrailingLogs         *uint64          `json:"max_trailing_logs"`
	ServerStabilizationTime *duration        `json:"server_stabilization_time"`
	StaleGrace              *duration        `json:"stale_grace"`
	DeadServerThreshold     *duration        `json:"dead_server_threshold"`
	DeadReplicaThreshold    *duration        `json:"dead_replica_threshold"`
	StallThreshold          *duration        `json:"stall_threshold"`
	TargetVoters            *int             `json:"target_voters"`
	ZoneTag                 *string          `json:"zone_tag"`
	UpgradeMigration        *bool            `json:"upgrade_migration"`
	VersionTag              *string          `json:"version_tag"`
	Drained                 *[]raft.ServerID `json:"drained"`
	Retired                 *[]raft.ServerID `json:"retired"`
	Reserved                *[]Reservation   `json:"reserved"`
	Paused                  *bool            `json:"paused"`
}

func (c *Config) wire() *wireConfig {
	return &wireConfig{
		&c.CleanupDeadServers, &c.MinQuorum, (*duration)(&c.LastContactThreshold), &c.MaxTrailingLogs,
		(*duration)(&c.ServerStabilizationTime), (*duration)(&c.StaleGrace), (*duration)(&c.DeadServerThreshold),
		(*duration)(&c.DeadReplicaThreshold), (*duration)(&c.StallThreshold),
		&c.TargetVoters, &c.ZoneTag, &c.UpgradeMigration, &c.VersionTag, &c.Drained, &c.Retired, &c.Reserved, &c.Paused,
	}
}

type duration time.Duration

func (d duration) MarshalText() ([]byte, error) { return []byte(time.Duration(d).String()), nil }

func (d *duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	if err == nil {
		*d = duration(parsed)
	}
	return err
}

// A ConfigStore keeps the Config. The application replicates it, usually through its FSM, so that
// what operators decide outlasts a change of leader and a restart.
type ConfigStore interface {
	// Load returns the Config, and an index that changes whenever the Config does. It may answer
	// from this server's own copy.
	Load(ctx context.Context) (c Config, index uint64, err error)
	// CompareAndSet stores c, which is valid, if the index is still the one given, and reports
	// whether it did. It is called on the leader.
	CompareAndSet(ctx context.Context, c Config, index uint64) (bool, error)
}

// configWait is how long a Delegate may take to show an edit of the Config.
const configWait = 5 * time.Second

// AwaitConfig waits until the autopilot goes by the Config that store has. Call it on the leader after an edit,
// as Reserve, Release and the operator API do. It returns an error if the Delegate does not show that Config within
// five seconds, which usually means that the Delegate reads another store. It returns nil if leadership ends.
func (a *Autopilot) AwaitConfig(ctx context.Context, store ConfigStore) error {
	a.Refresh()
	ctx, cancel := context.WithTimeoutCause(ctx, configWait, errConfigNotShown)
	defer cancel()
	for {
		changed := a.changed.Next()
		s, err := a.State()
		if err != nil {
			return nil //nolint:nilerr // the next leader begins by reading the Config
		}
		if stored, _, err := store.Load(ctx); err == nil && stored.Equal(s.Config) {
			return nil
		}
		select {
		case <-changed:
		case <-time.After(configWait / 20): // the store tells of no change
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

var errConfigNotShown = fmt.Errorf("the Config is stored but not in effect, as the Delegate has not shown it within %s; "+
	"the Delegate must read the ConfigStore that was edited", configWait)

// MemoryStore returns a ConfigStore that starts with c and is not replicated. It suits tests, and
// a Config that never changes.
func MemoryStore(c Config) ConfigStore { return &memoryStore{config: c.clone(), index: 1} }

type memoryStore struct {
	mu     sync.Mutex
	config Config
	index  uint64
}

func (m *memoryStore) Load(context.Context) (Config, uint64, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.config.clone(), m.index, nil
}

func (m *memoryStore) CompareAndSet(_ context.Context, c Config, index uint64) (bool, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if index != m.index {
		return false, nil
	}
	m.config, m.index = c.clone(), index+1
	return true, nil
}
