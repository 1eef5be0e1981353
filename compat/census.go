package autopilot

import (
	"maps"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
)

// A census is who there is at one moment, by the application's word and by raft's.
type census struct {
	members []raft.Server // sorted by ID
	listed  map[raft.ServerID]bool
	joining []Server // as passed to AddServer
	// records has one for each of these servers. A stale member keeps its last, marked as left.
	records map[raft.ServerID]Server
}

// takeCensus asks the application and raft.
func (a *Autopilot) takeCensus() *census {
	known := a.app.KnownServers()
	// In this order, a server that is joining is missing from neither.
	joining := a.requested(core.ActionAdd)
	c := &census{joining: joining, members: a.core.Members(), listed: map[raft.ServerID]bool{}, records: map[raft.ServerID]Server{}}

	var last map[raft.ServerID]Server
	if previous := a.census.Load(); previous != nil {
		last = previous.records
	}
	for _, m := range c.members {
		record := last[m.ID]
		record.ID, record.Address, record.NodeStatus, record.IsLeader = m.ID, m.Address, NodeLeft, false
		c.records[m.ID] = record
	}
	for _, s := range c.joining {
		c.records[s.ID] = s
	}
	for id, s := range known {
		if s != nil {
			record := s.clone()
			record.ID = id
			c.listed[id], c.records[id] = true, record
		}
	}
	a.census.Store(c)
	return c
}

// record returns a copy for the application or its Promoter to keep.
func (c *census) record(id raft.ServerID) *Server {
	record := c.records[id]
	record.ID, record.Meta = id, maps.Clone(record.Meta)
	return &record
}

func (s *Server) clone() Server {
	record := *s
	record.Meta = maps.Clone(s.Meta)
	return record
}

// readConfig asks the application, which may answer nil.
func (a *Autopilot) readConfig() *Config {
	config := a.app.AutopilotConfig()
	if config != nil {
		own := *config
		config = &own
	}
	a.config.Store(config)
	return config
}
