package minifleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

var errNoLeader = errors.New("no replica leads")

func (s *System) leader(shard string) (leader *server, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, srv := range s.servers(shard) {
		if srv.raft.State() == raft.Leader && (leader == nil || srv.raft.CurrentTerm() > leader.raft.CurrentTerm()) {
			leader = srv
		}
	}
	if leader == nil {
		return nil, errNoLeader
	}
	return leader, nil
}

// Write has a client write to each of some shards until the test ends.
func (s *System) Write(every time.Duration, shards ...string) {
	ctx, cancel := context.WithCancel(context.Background())
	var clients sync.WaitGroup
	for _, shard := range shards {
		clients.Go(func() {
			for n := 0; ctx.Err() == nil; n++ {
				if leader, err := s.leader(shard); err == nil && leader.raft.Apply([]byte(strconv.Itoa(n)), time.Second).Error() == nil {
					s.mu.Lock()
					s.acknowledged[shard] = append(s.acknowledged[shard], strconv.Itoa(n))
					s.mu.Unlock()
				}
				time.Sleep(every)
			}
		})
	}
	s.t.Cleanup(func() {
		cancel()
		clients.Wait()
	})
}

// CheckWrites fails unless each shard's leader has every write that was acknowledged, and returns their number.
func (s *System) CheckWrites() (writes int) {
	s.t.Helper()
	s.mu.Lock()
	acknowledged := maps.Clone(s.acknowledged)
	s.mu.Unlock()
	for shard, commands := range acknowledged {
		leader, err := s.leader(shard)
		s.check(err)
		s.check(leader.raft.Barrier(0).Error())
		applied := map[string]bool{}
		for _, command := range leader.fsm.Logs() {
			applied[string(command)] = true
		}
		if i := slices.IndexFunc(commands, func(c string) bool { return !applied[c] }); i >= 0 {
			s.check(fmt.Errorf("%s has lost the write %s", shard, commands[i]))
		}
		writes += len(commands)
	}
	return writes
}

// Load is what one host has on its disk, and what it leads.
type Load struct {
	Host     string
	Replicas map[string]raft.ServerID // by shard
	Leaders  int
}

// Loads looks at every host, on or off. They are sorted by ID.
func (s *System) Loads() (loads []Load) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(s.hosts)) {
		load := Load{Host: id, Replicas: map[string]raft.ServerID{}}
		for shard, r := range s.hosts[id].replicas {
			load.Replicas[shard] = r.id
			if r.server != nil && r.server.raft.State() == raft.Leader {
				load.Leaders++
			}
		}
		loads = append(loads, load)
	}
	return loads
}

// Members returns raft's configuration as the replica of a shard with the longest log has it, and
// which of them run.
func (s *System) Members(shard string) (members []raft.Server, running map[raft.ServerID]bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	servers, running := s.servers(shard), map[raft.ServerID]bool{}
	for _, srv := range servers {
		running[srv.id] = true
	}
	if len(servers) > 0 {
		longest := slices.MaxFunc(servers, func(a, b *server) int { return cmp.Compare(a.raft.LastIndex(), b.raft.LastIndex()) })
		members = longest.pilot.Members()
	}
	return members, running
}
