package operator

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

func refuseConsul(x exchange, status int, err error) { http.Error(x.w, err.Error(), status) }

func (h *Handler) routeConsul() {
	for route, serve := range map[string]func(exchange) error{
		"GET /v1/operator/autopilot/configuration": h.consulGetConfig,
		"PUT /v1/operator/autopilot/configuration": h.consulPutConfig,
		"GET /v1/operator/autopilot/health":        h.consulHealth,
		"GET /v1/operator/autopilot/state":         h.consulState,
		"GET /v1/operator/raft/configuration":      h.consulPeers,
		"DELETE /v1/operator/raft/peer":            h.consulRemovePeer,
		"POST /v1/operator/raft/transfer-leader":   h.consulTransfer,
	} {
		h.handle(route, refuseConsul, func(x exchange) error {
			// Consul's clients send parameters that mean nothing here, so only near misses are refused.
			for name := range x.URL.Query() {
				if lower := strings.ToLower(name); lower != name && (lower == "id" || lower == "cas" || lower == "dc") {
					return badRequest("unknown parameter %q; write %s", name, lower)
				}
			}
			if i := slices.IndexFunc(x.URL.Query()["dc"], func(dc string) bool { return dc != "" }); i >= 0 && isChange(x.Request) {
				return badRequest("this cluster has no datacenters, so a change that is meant for %q might act on the wrong one; leave out dc", x.URL.Query()["dc"][i])
			}
			return serve(x)
		})
	}
}

func (h *Handler) consulGetConfig(x exchange) error {
	stored, err := h.config(x, x.URL.Query().Has("stale"))
	if err != nil {
		return err
	}
	c := stored.Config
	return reply(x, http.StatusOK, struct {
		CleanupDeadServers                            bool
		LastContactThreshold, ServerStabilizationTime string
		MaxTrailingLogs                               uint64
		MinQuorum                                     int
		RedundancyZoneTag, UpgradeVersionTag          string
		DisableUpgradeMigration                       bool
		CreateIndex, ModifyIndex                      uint64
	}{
		c.CleanupDeadServers, c.LastContactThreshold.String(), c.ServerStabilizationTime.String(), c.MaxTrailingLogs, c.MinQuorum,
		c.ZoneTag, c.VersionTag, !c.UpgradeMigration, min(1, stored.Index), stored.Index,
	})
}

// consulPutConfig replaces the settings that Consul has, and keeps the others.
func (h *Handler) consulPutConfig(x exchange) error {
	err := h.editConfig(x, func(c *autopilot.Config) error {
		d, index := autopilot.DefaultConfig(), uint64(0)
		c.CleanupDeadServers, c.LastContactThreshold, c.MaxTrailingLogs = d.CleanupDeadServers, d.LastContactThreshold, d.MaxTrailingLogs
		c.ServerStabilizationTime, c.ZoneTag, c.VersionTag, c.UpgradeMigration, c.MinQuorum = d.ServerStabilizationTime, "", "", false, 0
		err := readSettings(x.body, map[string]func(json.RawMessage) error{
			"cleanupdeadservers": boolean(&c.CleanupDeadServers), "maxtrailinglogs": wholeNumber(&c.MaxTrailingLogs), "minquorum": wholeNumber(&c.MinQuorum),
			"lastcontactthreshold": duration(&c.LastContactThreshold, "ns"), "serverstabilizationtime": duration(&c.ServerStabilizationTime, "ns"),
			"redundancyzonetag": text(&c.ZoneTag), "upgradeversiontag": text(&c.VersionTag), "disableupgrademigration": negated(&c.UpgradeMigration),
			"createindex": wholeNumber(&index), "modifyindex": wholeNumber(&index),
		})
		if t := c.LastContactThreshold; err == nil && t > 0 && t < time.Millisecond {
			return fmt.Errorf(`LastContactThreshold is %s, as a bare number is nanoseconds; give it a unit, as in "200ms"`, t)
		}
		if c.MinQuorum == 0 { // what Consul's client sends when it is not set
			c.MinQuorum = d.MinQuorum
		}
		return err
	})
	if err != nil && (!errors.Is(err, ErrConfigChanged) || !x.URL.Query().Has("cas")) {
		return err
	}
	return reply(x, http.StatusOK, err == nil)
}

func (h *Handler) consulHealth(x exchange) error {
	s, err := h.state(x.Context())
	if err != nil {
		return err
	}
	type server struct {
		ID, Name                         raft.ServerID
		Address                          raft.ServerAddress
		SerfStatus, Version, LastContact string
		LastTerm, LastIndex              uint64
		Leader, Healthy, Voter           bool
		StableSince                      time.Time
	}
	health := struct {
		Healthy          bool
		FailureTolerance int
		Servers          []server
	}{Healthy: s.Healthy, FailureTolerance: s.FailureTolerance}
	for _, srv := range membersOf(s) {
		d := describe(s, srv)
		health.Servers = append(health.Servers, server{
			d.ID, d.Name, d.Address, d.NodeStatus, d.Version, d.LastContact, d.LastTerm, d.LastIndex,
			srv.ID == s.Leader, d.Healthy, srv.Suffrage == autopilot.Voter, d.StableSince,
		})
	}
	if !s.Healthy {
		return reply(x, http.StatusTooManyRequests, health)
	}
	return reply(x, http.StatusOK, health)
}

func (h *Handler) consulState(x exchange) error {
	s, err := h.state(x.Context())
	if err != nil {
		return err
	}
	type upgrade struct {
		Status        autopilot.UpgradeStatus
		TargetVersion string `json:",omitempty"`
		consulVersions
		RedundancyZones map[string]consulVersions `json:",omitempty"`
	}
	state := struct {
		Healthy                                      bool
		FailureTolerance, OptimisticFailureTolerance int
		Leader                                       raft.ServerID
		Voters                                       []raft.ServerID
		Servers                                      map[raft.ServerID]consulServer
		RedundancyZones                              map[string]consulZone `json:",omitempty"`
		Upgrade                                      upgrade
		ReadReplicas                                 []raft.ServerID `json:",omitempty"`
	}{
		s.Healthy, s.FailureTolerance, s.OptimisticFailureTolerance, s.Leader, s.With(autopilot.Voter), map[raft.ServerID]consulServer{},
		map[string]consulZone{}, upgrade{s.Upgrade.Status, s.Upgrade.TargetVersion, versionsOf(s, ""), map[string]consulVersions{}}, nil,
	}
	for _, srv := range membersOf(s) {
		state.Servers[srv.ID] = describe(s, srv)
		if srv.ReadReplica {
			state.ReadReplicas = append(state.ReadReplicas, srv.ID)
		}
	}
	for _, z := range s.Zones {
		state.RedundancyZones[z.Name] = consulZone{z.Servers, z.Voters, z.FailureTolerance}
		state.Upgrade.RedundancyZones[z.Name] = versionsOf(s, z.Name)
	}
	return reply(x, http.StatusOK, state)
}

func (h *Handler) consulPeers(x exchange) error {
	s, err := h.state(x.Context())
	if err != nil && !x.URL.Query().Has("stale") {
		return err
	}
	type peer struct {
		ID, Node        raft.ServerID
		Address         raft.ServerAddress
		Leader, Voter   bool
		ProtocolVersion string
		LastIndex       uint64
	}
	var configuration struct {
		Servers []peer
		Index   uint64 // raft does not tell
	}
	for _, m := range h.pilot.Members() {
		srv, _ := s.Server(m.ID)
		configuration.Servers = append(configuration.Servers,
			peer{m.ID, m.ID, m.Address, m.ID == s.Leader || m.ID == leaderIn(err), m.Suffrage == raft.Voter, "3", srv.LastIndex})
	}
	return reply(x, http.StatusOK, configuration)
}

func (h *Handler) consulRemovePeer(x exchange) error {
	query := x.URL.Query()
	id, address := raft.ServerID(query.Get("id")), raft.ServerAddress(query.Get("address"))
	if query.Has("id") == query.Has("address") || id == "" && address == "" {
		return badRequest("give either id or address")
	}
	if address != "" {
		s, err := h.state(x.Context())
		if err != nil {
			return err
		}
		i := slices.IndexFunc(s.Servers, func(srv autopilot.ServerState) bool { return srv.RaftAddress == address })
		if i < 0 {
			return fmt.Errorf("remove the server at %q: %w", address, autopilot.ErrUnknownServer)
		}
		id = s.Servers[i].ID
	}
	return h.removeByHand(x, id) // 200, as the client takes 204 for an error
}

func (h *Handler) consulTransfer(x exchange) error {
	if err := checkNoBody(x); err != nil {
		return err
	}
	if err := h.transferTo(x); err != nil {
		return err
	}
	return reply(x, http.StatusOK, struct{ Success bool }{true})
}
