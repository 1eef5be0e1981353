package switching

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/testing/cluster"
)

// Programs come by their statistics in one of two ways. Some ask each server when they are asked.
// In others each server reports now and then, and the leader answers from the last reports.

// roundTrip is how long it takes to ask the servers.
const roundTrip = 10 * time.Millisecond

func (d *delegate) FetchServerStats(_ context.Context, servers map[raft.ServerID]*autopilot.Server) map[raft.ServerID]*autopilot.ServerStats {
	d.locked(func() {})
	defer time.Sleep(read(d.program, &d.fetchTime))
	d.mu.Lock()
	defer d.mu.Unlock()
	d.asked = slices.Sorted(maps.Keys(servers))
	all := map[raft.ServerID]*autopilot.ServerStats{}
	for _, n := range d.nodes.Nodes() {
		switch r, reported := d.reports[n.ID]; {
		case servers[n.ID] == nil:
		case reported && n.ID != d.self:
			all[n.ID] = &autopilot.ServerStats{LastContact: time.Since(r.at), LastTerm: r.term, LastIndex: r.applied}
		case n.Up() && (d.reports == nil || n.ID == d.self):
			all[n.ID] = d.ask(n)
		}
	}
	if d.editStats != nil {
		d.editStats(all)
	}
	return all
}

func (p *program) ask(n *cluster.Node) *autopilot.ServerStats {
	stats := &autopilot.ServerStats{LastIndex: n.Raft.LastIndex()}
	stats.LastTerm, _ = strconv.ParseUint(n.Raft.Stats()["last_log_term"], 10, 64)
	if n.ID == p.cutOff {
		stats.LastContact = time.Minute
	} else if n.Raft.State() != raft.Leader {
		stats.LastContact = time.Since(n.Raft.LastContact())
	}
	return stats
}

// asking has the statistics take a round trip.
func (p *program) asking() { p.change(func() { p.fetchTime = roundTrip }) }

// A report is what a server last told the leader.
type report struct {
	term, applied uint64
	at            time.Time
}

// reporting has each server report what its FSM has applied, every two seconds.
func (p *program) reporting() {
	p.config.LastContactThreshold, p.reports, p.reportEvery = 10*time.Second, map[raft.ServerID]report{}, 2*time.Second
	go func() {
		for turn := 0; ; turn++ { // each at a time of its own
			for i, n := range p.nodes.Nodes() {
				if n.Up() && i%4 == turn%4 {
					p.change(func() { p.reports[n.ID] = report{n.Raft.CurrentTerm(), n.FSM.(*fsm).applied.Load(), time.Now()} })
				}
			}
			select {
			case <-time.After(read(p, &p.reportEvery) / 4):
			case <-p.ended:
				return
			}
		}
	}()
	time.Sleep(2170 * time.Millisecond) // out of step with the updates
}

// An fsm knows the last entry that raft gave it, which is never a barrier.
type fsm struct {
	raft.MockFSM
	applied atomic.Uint64
}

func (f *fsm) StoreConfiguration(index uint64, _ raft.Configuration) { f.applied.Store(index) }
