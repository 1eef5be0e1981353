package main

import (
	"cmp"
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	peer "github.com/hashicorp/raft-autopilot"
)

// A cost is the time and the allocations of one pass.
type cost struct {
	time   time.Duration
	allocs int64
}

// Each cost is the least of several short runs, which leaves out what else the machine did.
const (
	runs      = 12
	benchtime = "100ms"
)

func least(costs []cost) cost {
	return slices.MinFunc(costs, func(a, b cost) int { return cmp.Compare(a.time, b.time) })
}

func cpuRows() ([]row, error) {
	sizes := []int{5, 50, 500, 5000}
	ours, err := ourCosts()
	if err != nil || len(ours) != len(sizes) {
		return nil, fmt.Errorf("running BenchmarkPass: %d results: %w", len(ours), err)
	}
	var rows []row
	var peerAllocs, ourAllocs []string
	for i, servers := range sizes {
		theirs := peerCost(servers)
		target := theirs.time
		if servers >= 500 {
			target /= 5
		}
		rows = append(rows, row{
			fmt.Sprintf("CPU for a pass at %d servers (peer: ComputeState alone)", servers),
			short(theirs.time), "the same", short(ours[i].time), short(target), ours[i].time <= target,
		})
		peerAllocs, ourAllocs = append(peerAllocs, fmt.Sprint(theirs.allocs)), append(ourAllocs, fmt.Sprint(ours[i].allocs))
	}
	return append(rows, row{
		"allocations for a pass with no change, at each size", strings.Join(peerAllocs, ", "), "the same", strings.Join(ourAllocs, ", "),
		"the same few", ours[0].allocs < 10 && len(slices.Compact(slices.Clone(ourAllocs))) == 1,
	}), nil
}

// ourCosts runs the library's own benchmark, as a pass is not part of its API.
func ourCosts() (bySize []cost, err error) {
	var costs []cost
	out, err := exec.Command("go", "test", "-C", "..", "-run", "^$", "-bench", "^BenchmarkPass$", "-benchtime", benchtime, "-count", fmt.Sprint(runs), ".").CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("%w\n%s", err, out)
	}
	for _, m := range regexp.MustCompile(`(\d+)[.\d]* ns/op.* (\d+) allocs/op`).FindAllStringSubmatch(string(out), -1) {
		ns, _ := strconv.ParseInt(m[1], 10, 64)
		allocs, _ := strconv.ParseInt(m[2], 10, 64)
		costs = append(costs, cost{time.Duration(ns), allocs})
	}
	for size := range slices.Chunk(costs, runs) {
		bySize = append(bySize, least(size))
	}
	return bySize, nil
}

// still is a leader and an application to which nothing happens, as in BenchmarkPass. All their
// answers are made beforehand.
type still struct {
	peer.Raft
	raft.ConfigurationFuture
	theirs
	members   []raft.Server
	known     map[raft.ServerID]*peer.Server
	stats     map[raft.ServerID]*peer.ServerStats
	raftStats map[string]string
}

func (s *still) GetConfiguration() raft.ConfigurationFuture   { return s }
func (s *still) Configuration() raft.Configuration            { return raft.Configuration{Servers: s.members} }
func (*still) Error() error                                   { return nil }
func (*still) LastIndex() uint64                              { return 100 }
func (*still) State() raft.RaftState                          { return raft.Leader }
func (s *still) Leader() raft.ServerAddress                   { return s.members[0].Address }
func (s *still) Stats() map[string]string                     { return s.raftStats }
func (s *still) KnownServers() map[raft.ServerID]*peer.Server { return s.known }

func (s *still) FetchServerStats(context.Context, map[raft.ServerID]*peer.Server) map[raft.ServerID]*peer.ServerStats {
	return s.stats
}

func peerCost(servers int) cost {
	s := &still{
		known: map[raft.ServerID]*peer.Server{}, stats: map[raft.ServerID]*peer.ServerStats{}, raftStats: map[string]string{"last_log_term": "1"},
	}
	for i := range servers {
		m := raft.Server{ID: raft.ServerID(fmt.Sprint("server-", i)), Address: raft.ServerAddress(fmt.Sprint("host-", i, ":8300"))}
		s.members = append(s.members, m)
		s.known[m.ID] = &peer.Server{ID: m.ID, Address: m.Address, NodeStatus: peer.NodeAlive, NodeType: peer.NodeVoter, IsLeader: i == 0}
		s.stats[m.ID] = &peer.ServerStats{LastTerm: 1, LastIndex: 100}
	}
	pilot := peer.New(s, s, peer.WithLogger(hclog.NewNullLogger()))
	var costs []cost
	for range runs {
		result := testing.Benchmark(func(b *testing.B) {
			for b.Loop() {
				if state, err := pilot.ComputeState(context.Background()); err != nil || !state.Healthy {
					panic(fmt.Sprint("the peer finds the cluster unhealthy: ", err))
				}
			}
		})
		costs = append(costs, cost{time.Duration(result.NsPerOp()), result.AllocsPerOp()})
	}
	return least(costs)
}
