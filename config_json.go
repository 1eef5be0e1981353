package autopilot

import (
	"encoding/json"
	"time"

	"github.com/hashicorp/raft"
)

// MarshalJSON writes the keys of a cluster file's config, with durations such as "1m30s".
func (c Config) MarshalJSON() ([]byte, error) { return json.Marshal(c.wire()) }

// UnmarshalJSON sets the fields that data names and leaves the others, so decode into DefaultConfig.
// It skips unknown keys, which a later release may have stored.
func (c *Config) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, c.wire()) }

// wireConfig points into a Config.
type wireConfig struct {
	CleanupDeadServers      *bool            `json:"cleanup_dead_servers"`
	MinQuorum               *int             `json:"min_quorum"`
	LastContactThreshold    *duration        `json:"last_contact_threshold"`
	MaxTrailingLogs         *uint64          `json:"max_trailing_logs"`
	ServerStabilizationTime *duration        `json:"server_stabilization_time"`
	StaleGrace              *duration        `json:"stale_grace"`
	DeadServerThreshold     *duration        `json:"dead_server_threshold"`
	TargetVoters            *int             `json:"target_voters"`
	ZoneTag                 *string          `json:"zone_tag"`
	UpgradeMigration        *bool            `json:"upgrade_migration"`
	VersionTag              *string          `json:"version_tag"`
	Drained                 *[]raft.ServerID `json:"drained"`
	Paused                  *bool            `json:"paused"`
}

func (c *Config) wire() *wireConfig {
	return &wireConfig{
		&c.CleanupDeadServers, &c.MinQuorum, (*duration)(&c.LastContactThreshold), &c.MaxTrailingLogs,
		(*duration)(&c.ServerStabilizationTime), (*duration)(&c.StaleGrace), (*duration)(&c.DeadServerThreshold),
		&c.TargetVoters, &c.ZoneTag, &c.UpgradeMigration, &c.VersionTag, &c.Drained, &c.Paused,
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
