package gossip

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"
	"github.com/hashicorp/serf/serf"

	"github.com/autopilot/autopilot"
)

// A member is one instance of serf that has announced itself. A server that moved has two for a while.
type member struct {
	autopilot.Server // no ID if its tags have never been readable
	started          time.Time
	clusterTags      clusterTags
	problem          string // with its latest tags
	forgotten        bool   // pruned, and not listed until it is alive again
}

func (m *member) alive() bool { return m.Status == autopilot.StatusAlive }

// refresh reads serf's members. One whose tags are malformed keeps its last good record, if any.
func (g *Gossip) refresh() {
	defer g.changed.Raise()
	g.mu.Lock()
	defer g.mu.Unlock()
	members, byID := map[string]*member{}, map[raft.ServerID]*member{}
	s := g.serf.Load()
	for _, sm := range s.Members() {
		members[sm.Name] = g.read(sm)
	}
	// Serf forgets a failed member after a day, and DeadServerThreshold may be longer. Tuned to forget
	// sooner, it may do so before the failure was read here.
	for name, m := range g.members {
		if members[name] == nil && m.Status != autopilot.StatusLeft && !m.forgotten && g.byID[m.ID] == m && g.mayBeInRaft(m.ID) {
			members[name], m.Status = m, autopilot.StatusFailed
		} else if members[name] == nil && m.forgotten {
			g.pruned[m.ID] = true
		}
	}
	maps.DeleteFunc(members, func(name string, m *member) bool { return name != s.name && g.filter.foreign(m.clusterTags) })
	for _, m := range members {
		if other := byID[m.ID]; m.ID != "" && (other == nil || m.outranks(other)) {
			byID[m.ID] = m
		}
	}
	g.members, g.byID = members, byID
}

func (g *Gossip) read(sm serf.Member) *member {
	m := new(member)
	if old := g.members[sm.Name]; old != nil {
		*m = *old
	}
	if s, started, err := decode(sm.Tags); err == nil {
		m.Server, m.started, m.problem = s, started, ""
	} else if m.problem != err.Error() {
		m.problem = err.Error()
		g.options.Logger.Warn("ignoring the tags of a member", "member", sm.Name, "error", err)
	}
	m.Status, m.clusterTags = statusOf(sm.Status), clusterTagsIn(sm.Tags)
	if m.alive() && g.filter.displaced(sm.Name, m.started) {
		m.Status = autopilot.StatusFailed
	}
	m.forgotten = m.forgotten && !m.alive()
	return m
}

// keepReportingAlive tells the Monitor who is alive, and where.
func (g *Gossip) keepReportingAlive() {
	for {
		changed, alive := g.changed.Next(), map[raft.ServerID]raft.ServerAddress{}
		g.mu.RLock()
		for id, m := range g.byID {
			if m.alive() {
				alive[id] = m.Address
			}
		}
		g.mu.RUnlock()
		if err := g.filter.discovery.Meet(alive); err != nil {
			g.options.Logger.Warn("could not store which servers this one has met", "error", err)
		}
		select {
		case <-changed:
		case <-g.life.Done():
			return
		}
	}
}

// raftMembers returns raft's configuration, or nil if there is no autopilot to tell.
func (g *Gossip) raftMembers() []raft.Server {
	if local := g.local.Load(); local != nil {
		return (*local).Members()
	}
	if g.monitor != nil {
		return g.filter.discovery.Members()
	}
	return nil
}

func (g *Gossip) mayBeInRaft(id raft.ServerID) bool {
	members := g.raftMembers()
	return members == nil || slices.ContainsFunc(members, func(s raft.Server) bool { return s.ID == id })
}

// outranks reports whether m speaks for its ID in place of another process with that ID. Of two that
// are alive it is the older, so that a twin with an empty disk does not take a voter's traffic.
func (m *member) outranks(other *member) bool {
	if m.alive() != other.alive() {
		return m.alive()
	}
	newer := cmp.Or(m.started.Compare(other.started), cmp.Compare(m.Address, other.Address)) > 0
	return newer != m.alive()
}

func statusOf(s serf.MemberStatus) autopilot.Status {
	switch s {
	case serf.StatusFailed:
		return autopilot.StatusFailed
	case serf.StatusLeft:
		return autopilot.StatusLeft
	default: // a member that is said to be leaving may yet refute that
		return autopilot.StatusAlive
	}
}

// KnownServers implements autopilot.Delegate. It fails until this server has exchanged its list
// with another, so that a leader that has just restarted removes nobody. Two live processes with
// one ID are both listed, which has the autopilot hold that server. A member of raft's that gossip
// has not heard of is listed as failed: after a cold start it may only be late. A server that is neither
// alive nor raft's member is not listed, whichever leader removed it.
func (g *Gossip) KnownServers(context.Context) ([]autopilot.Server, error) {
	if err := g.checkGossiping(); err != nil {
		return nil, err
	}
	alone := !g.synced.Load() && g.options.Alone != nil && g.options.Alone()
	members := g.raftMembers()
	g.mu.Lock()
	defer g.mu.Unlock()
	if !alone && !g.synced.Load() { // under the lock, as a move empties the list
		return nil, errors.New("gossip: this server has not joined the others yet")
	}
	inRaft := make(map[raft.ServerID]bool, len(members))
	for _, s := range members {
		inRaft[s.ID] = true
	}
	maps.DeleteFunc(g.pruned, func(id raft.ServerID, _ bool) bool { return g.byID[id] != nil || !inRaft[id] })
	var servers []autopilot.Server
	for _, s := range members {
		if g.byID[s.ID] == nil && !g.pruned[s.ID] {
			servers = append(servers, autopilot.Server{ID: s.ID, Address: s.Address, Status: autopilot.StatusFailed})
		}
	}
	for _, m := range g.members {
		if m.ID != "" && !m.forgotten && (m.alive() || g.byID[m.ID] == m && (members == nil || inRaft[m.ID])) {
			servers = append(servers, m.record())
		}
	}
	slices.SortFunc(servers, func(a, b autopilot.Server) int {
		return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.Address, b.Address))
	})
	return servers, nil
}

func (m *member) record() autopilot.Server {
	s := m.Server
	s.Tags = maps.Clone(s.Tags)
	return s
}

// Server returns the latest record of a server, for its tags. It works before the list is synced.
func (g *Gossip) Server(id raft.ServerID) (autopilot.Server, bool) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if m := g.byID[id]; m != nil {
		return m.record(), true
	}
	return autopilot.Server{}, false
}

// ServerAddr implements raft.ServerAddressProvider. For a server that gossip has not heard of,
// raft falls back on the address in its configuration.
func (g *Gossip) ServerAddr(id raft.ServerID) (raft.ServerAddress, error) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if m := g.byID[id]; m != nil {
		return m.Address, nil
	}
	return "", fmt.Errorf("gossip: server %q is not known", id)
}

// RemoveFailedServer implements autopilot.Delegate. Serf is not told, so that it keeps trying to
// reach a server that was only cut off.
func (g *Gossip) RemoveFailedServer(_ context.Context, s autopilot.Server) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch m := g.byID[s.ID]; {
	case m == nil:
		g.pruned[s.ID] = true
	case m.alive():
		return errors.New("it is alive in the gossip; have it leave, or stop it")
	default:
		m.forgotten = true
	}
	return nil
}
