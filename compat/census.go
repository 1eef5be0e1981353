package autopilot

import (
	"cmp"
	"maps"

	"github.com/hashicorp/raft"
)

// A census is who there is at one moment, by the application's word and by raft's.
type census struct {
	members []raft.Server // sorted by ID
	listed  map[raft.ServerID]bool
	// records has one for each of these servers. A stale member keeps its last, marked as left.
	records map[raft.ServerID]Server
	// supplied has those whose record came from the application, and so has the Ext that it expects.
	supplied map[raft.ServerID]bool
	// failed has the members that are listed so, or were when they were last listed.
	failed map[raft.ServerID]bool
}

// takeCensus asks the application and raft.
func (a *Autopilot) takeCensus() *census {
	// In this order, a server that is listed and then added is not taken for stale.
	c := &census{
		members: a.core.Members(),
		listed:  map[raft.ServerID]bool{}, records: map[raft.ServerID]Server{}, supplied: map[raft.ServerID]bool{},
		failed: map[raft.ServerID]bool{},
	}
	known := a.app.KnownServers()

	last := cmp.Or(a.census.Load(), new(census))
	for _, m := range c.members {
		record, supplied := last.records[m.ID], last.supplied[m.ID]
		c.failed[m.ID] = last.failed[m.ID]
		if added, ok := a.arrivals.of(m.ID); ok && !supplied {
			record, supplied = added.Server, true
		}
		record.ID, record.Address, record.NodeStatus, record.IsLeader = m.ID, m.Address, NodeLeft, false
		c.records[m.ID] = record
		if supplied {
			c.supplied[m.ID] = true
		}
	}
	for id, s := range known {
		if s != nil {
			record := s.clone()
			record.ID = id
			c.listed[id], c.records[id], c.supplied[id], c.failed[id] = true, record, true, s.NodeStatus == NodeFailed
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
