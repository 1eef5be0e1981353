package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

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
func (a *Autopilot) takeCensus() (*census, error) {
	if polled, ok := a.raft.(polledRaft); ok {
		if _, err := polled.term(); err != nil {
			return nil, err
		}
	}
	// In this order, a server that is listed and then added is not taken for stale.
	members, err := a.members()
	if err != nil {
		return nil, fmt.Errorf("reading raft's configuration: %w", err)
	}
	c := &census{
		members: slices.SortedFunc(slices.Values(members), func(x, y raft.Server) int { return cmp.Compare(x.ID, y.ID) }),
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
	return c, nil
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

var errNoConfig = errors.New("AutopilotConfig returned nil")

// A reading is what a sample and a State begin with. Nothing else in it counts if it has an error.
type reading struct {
	config *Config
	list   *census
	err    error
}

// read asks the application and raft.
func (a *Autopilot) read() reading {
	r := reading{config: a.readConfig(), err: errNoConfig}
	if r.config != nil {
		r.list, r.err = a.takeCensus()
	}
	return r
}

// coreDelay is how long the core has to begin a reading. It begins none until the FSM has caught up.
const coreDelay = 50 * time.Millisecond

// readWithCore is read, but a leader's core makes the calls, so that one reading serves both.
// It cannot be the other way round: the reading before a step must be new, and looks like any other.
func (a *Autopilot) readWithCore(ctx context.Context) reading {
	if _, err := a.core.State(); err != nil {
		return a.read()
	}
	answer := make(chan reading, 1)
	a.awaited.Store(&answer)
	a.core.Refresh()
	for late := time.After(coreDelay); ; {
		select {
		case r, finished := <-answer:
			if !finished && ctx.Err() == nil { // the core has given up
				return a.read()
			}
			r.err = cmp.Or(r.err, ctx.Err())
			return r
		case <-late:
			untaken := a.awaited.CompareAndSwap(&answer, nil)
			if untaken {
				return a.read()
			}
		case <-ctx.Done():
			return reading{err: ctx.Err()}
		}
	}
}

// readForCore asks for the Config last, so that a slow list does not leave it old.
func (a *Autopilot) readForCore(ctx context.Context) reading {
	answer := a.awaited.Swap(nil)
	if answer != nil {
		defer close(*answer)
	}
	var r reading
	r.list, r.err = a.takeCensus()
	if err := ctx.Err(); err != nil { // no callback may begin after Stop
		return reading{err: err}
	}
	r.config = a.readConfig()
	if r.config == nil {
		r.err = errNoConfig
	}
	if answer != nil {
		*answer <- r
	}
	return r
}
