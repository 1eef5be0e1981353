package autopilot

import (
	"errors"
	"fmt"
	"slices"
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
	// Paused makes the autopilot observe and plan, and change nothing unless asked by hand.
	Paused bool
}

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
	case c.TargetVoters != 0 && c.TargetVoters < c.MinQuorum:
		return fmt.Errorf("TargetVoters must be 0 or at least MinQuorum (%d), not %d", c.MinQuorum, c.TargetVoters)
	case slices.Contains(c.Drained, ""):
		return errors.New("the list Drained must not have an empty ID")
	}
	return nil
}

// clone returns a copy with Drained sorted, so that the order of that list never matters.
func (c Config) clone() Config {
	c.Drained = slices.Compact(slices.Sorted(slices.Values(c.Drained)))
	return c
}

// Equal reports whether two Configs say the same. The order of Drained does not matter.
func (c Config) Equal(o Config) bool { return c.clone().equal(o.clone()) }

// equal is for Configs that clone has made.
func (c Config) equal(o Config) bool {
	return c.CleanupDeadServers == o.CleanupDeadServers && c.MinQuorum == o.MinQuorum &&
		c.LastContactThreshold == o.LastContactThreshold && c.MaxTrailingLogs == o.MaxTrailingLogs &&
		c.ServerStabilizationTime == o.ServerStabilizationTime && c.StaleGrace == o.StaleGrace &&
		c.DeadServerThreshold == o.DeadServerThreshold && c.TargetVoters == o.TargetVoters && c.ZoneTag == o.ZoneTag &&
		c.UpgradeMigration == o.UpgradeMigration && c.VersionTag == o.VersionTag &&
		slices.Equal(c.Drained, o.Drained) && c.Paused == o.Paused
}

// pulse is the longest that the leader goes without looking at the cluster.
func (c Config) pulse() time.Duration {
	return max(c.LastContactThreshold/4, 5*time.Millisecond)
}
