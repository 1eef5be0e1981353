package operator

import (
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

func refuseVault(x exchange, status int, err error) {
	_ = reply(x, status, map[string][]string{"errors": {err.Error()}})
}

func replyVault[T any](x exchange, data T) error {
	return reply(x, http.StatusOK, map[string]T{"data": data})
}

func (h *Handler) routeVault() {
	const prefix = " /v1/sys/storage/raft/autopilot/"
	h.handle("GET"+prefix+"state", refuseVault, h.vaultState)
	h.handle("GET"+prefix+"configuration", refuseVault, h.vaultGetConfig)
	h.handle("POST"+prefix+"configuration", refuseVault, h.vaultMergeConfig)
	h.handle("PUT"+prefix+"configuration", refuseVault, h.vaultMergeConfig)
}

func (h *Handler) vaultGetConfig(x exchange) error {
	stored, err := h.config(x, false)
	if err != nil {
		return err
	}
	c := stored.Config
	return replyVault(x, struct {
		Cleanup          bool   `json:"cleanup_dead_servers"`
		LastContact      string `json:"last_contact_threshold"`
		DeadServer       string `json:"dead_server_last_contact_threshold"`
		MaxTrailingLogs  uint64 `json:"max_trailing_logs"`
		MinQuorum        int    `json:"min_quorum"`
		Stabilization    string `json:"server_stabilization_time"`
		DisableMigration bool   `json:"disable_upgrade_migration"`
	}{
		c.CleanupDeadServers, c.LastContactThreshold.String(), c.DeadServerThreshold.String(), c.MaxTrailingLogs, c.MinQuorum,
		c.ServerStabilizationTime.String(), !c.UpgradeMigration,
	})
}

var vaultNames = strings.NewReplacer("MinQuorum", "min_quorum", "LastContactThreshold", "last_contact_threshold",
	"ServerStabilizationTime", "server_stabilization_time", "DeadServerThreshold", "dead_server_last_contact_threshold")

func (h *Handler) vaultMergeConfig(x exchange) error {
	return done(x, h.editConfig(x, func(c *autopilot.Config) error {
		err := readSettings(x.body, map[string]func(json.RawMessage) error{
			"cleanup_dead_servers": truth(&c.CleanupDeadServers), "max_trailing_logs": whole(&c.MaxTrailingLogs), "min_quorum": whole(&c.MinQuorum),
			"last_contact_threshold":             duration(&c.LastContactThreshold, "s"),
			"dead_server_last_contact_threshold": duration(&c.DeadServerThreshold, "s"),
			"server_stabilization_time":          duration(&c.ServerStabilizationTime, "s"),
			"disable_upgrade_migration":          negated(&c.UpgradeMigration),
		})
		if invalid := c.Validate(); err == nil && invalid != nil {
			return errors.New(vaultNames.Replace(invalid.Error()))
		}
		return err
	}))
}

type vaultServer struct {
	ID             raft.ServerID      `json:"id"`
	Name           raft.ServerID      `json:"name"`
	Address        raft.ServerAddress `json:"address"`
	NodeStatus     string             `json:"node_status"`
	Version        string             `json:"version"`
	LastContact    string             `json:"last_contact"`
	LastTerm       uint64             `json:"last_term"`
	LastIndex      uint64             `json:"last_index"`
	Healthy        bool               `json:"healthy"`
	StableSince    time.Time          `json:"stable_since"`
	RedundancyZone string             `json:"redundancy_zone,omitempty"`
	UpgradeVersion string             `json:"upgrade_version,omitempty"`
	ReadReplica    bool               `json:"-"`
	Status         string             `json:"status"`
	Meta           map[string]string  `json:"-"`
	NodeType       autopilot.NodeType `json:"node_type"`
}

type vaultZone struct {
	Servers          []raft.ServerID `json:"servers"`
	Voters           []raft.ServerID `json:"voters"`
	FailureTolerance int             `json:"failure_tolerance"`
}

type vaultVersions struct {
	TargetVersionVoters       []raft.ServerID `json:"target_version_voters,omitempty"`
	TargetVersionNonVoters    []raft.ServerID `json:"target_version_non_voters,omitempty"`
	TargetVersionReadReplicas []raft.ServerID `json:"target_version_read_replicas,omitempty"`
	OtherVersionVoters        []raft.ServerID `json:"other_version_voters,omitempty"`
	OtherVersionNonVoters     []raft.ServerID `json:"other_version_non_voters,omitempty"`
	OtherVersionReadReplicas  []raft.ServerID `json:"other_version_read_replicas,omitempty"`
}

type vaultUpgrade struct {
	Status        autopilot.UpgradeStatus `json:"status"`
	TargetVersion string                  `json:"target_version,omitempty"`
	vaultVersions
	Zones map[string]vaultVersions `json:"redundancy_zones,omitempty"`
}

func (h *Handler) vaultState(x exchange) error {
	s, err := h.state(x.Context())
	if err != nil {
		return err
	}
	state := struct {
		Healthy    bool                          `json:"healthy"`
		Tolerance  int                           `json:"failure_tolerance"`
		Optimistic int                           `json:"optimistic_failure_tolerance"`
		Leader     raft.ServerID                 `json:"leader"`
		Voters     []raft.ServerID               `json:"voters"`
		NonVoters  []raft.ServerID               `json:"non_voters"`
		Servers    map[raft.ServerID]vaultServer `json:"servers"`
		Zones      map[string]vaultZone          `json:"redundancy_zones,omitempty"`
		Upgrade    vaultUpgrade                  `json:"upgrade_info"`
	}{
		s.Healthy, s.FailureTolerance, s.OptimisticFailureTolerance, s.Leader, s.With(autopilot.Voter), s.With(autopilot.NonVoter),
		map[raft.ServerID]vaultServer{}, map[string]vaultZone{},
		vaultUpgrade{s.Upgrade.Status, s.Upgrade.TargetVersion, vaultVersions(versionsOf(s, "")), map[string]vaultVersions{}},
	}
	for _, srv := range membersOf(s) {
		state.Servers[srv.ID] = vaultServer(describe(s, srv))
	}
	for _, z := range s.Zones {
		state.Zones[z.Name] = vaultZone{z.Servers, z.Voters, z.FailureTolerance}
		state.Upgrade.Zones[z.Name] = vaultVersions(versionsOf(s, z.Name))
	}
	return replyVault(x, state)
}
