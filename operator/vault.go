package operator

import (
	"cmp"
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
	h.handle("GET /v1/sys/storage/raft/configuration", refuseVault, h.vaultPeers)
	h.handle("POST /v1/sys/storage/raft/remove-peer", refuseVault, h.vaultRemovePeer)
	h.handle("PUT /v1/sys/storage/raft/remove-peer", refuseVault, h.vaultRemovePeer)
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
			"cleanup_dead_servers":               boolean(&c.CleanupDeadServers),
			"max_trailing_logs":                  unlessZero(&c.MaxTrailingLogs, wholeNumber),
			"min_quorum":                         unlessZero(&c.MinQuorum, wholeNumber),
			"last_contact_threshold":             unlessZero(&c.LastContactThreshold, seconds),
			"dead_server_last_contact_threshold": unlessZero(&c.DeadServerThreshold, seconds),
			"server_stabilization_time":          unlessZero(&c.ServerStabilizationTime, seconds),
			"dr_operation_token":                 ignored,
			"disable_upgrade_migration":          negated(&c.UpgradeMigration),
		})
		if invalid := c.Validate(); err == nil && invalid != nil {
			return errors.New(vaultNames.Replace(invalid.Error()))
		}
		return err
	}))
}

// unlessZero leaves a setting as it is for a zero, which Vault's client sends for each that is not set.
func unlessZero[T comparable](to *T, read func(*T) func(json.RawMessage) error) func(json.RawMessage) error {
	return func(raw json.RawMessage) (err error) {
		var given T
		if unquoted(raw) != "" {
			err = read(&given)(raw)
		}
		*to = cmp.Or(given, *to)
		return err
	}
}

func seconds(to *time.Duration) func(json.RawMessage) error { return duration(to, "s") }

// ignored is for dr_operation_token, which opens a Vault that is a standby for disaster recovery.
// It is a secret, so no error may quote it.
func ignored(json.RawMessage) error { return nil }

func (h *Handler) vaultPeers(x exchange) error {
	s, err := h.state(x.Context())
	if err != nil {
		return err
	}
	type peer struct {
		ID              raft.ServerID      `json:"node_id"`
		Address         raft.ServerAddress `json:"address"`
		Leader          bool               `json:"leader"`
		ProtocolVersion string             `json:"protocol_version"`
		Voter           bool               `json:"voter"`
	}
	var data struct {
		Config struct {
			Servers []peer `json:"servers"`
			Index   uint64 `json:"index"` // raft does not tell
		} `json:"config"`
	}
	for _, m := range h.pilot.Members() {
		data.Config.Servers = append(data.Config.Servers, peer{m.ID, m.Address, m.ID == s.Leader, "3", m.Suffrage == raft.Voter})
	}
	return replyVault(x, data)
}

func (h *Handler) vaultRemovePeer(x exchange) error {
	var id string
	if err := readSettings(x.body, map[string]func(json.RawMessage) error{"server_id": text(&id), "dr_operation_token": ignored}); err != nil {
		return badRequest("%w", err)
	}
	if id == "" {
		return badRequest("server_id must name one server")
	}
	return done(x, h.removeByHand(x, raft.ServerID(id)))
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
