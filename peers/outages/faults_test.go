package outages_test

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/testkit/faultplan"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A fault is an event of a schedule that every contender can meet: one of a process, a link, a disk or an FSM. The
// others are requests to this autopilot, or concern its list.
type fault struct {
	faultplan.Event
	on []raft.ServerID // or one side of a partition
}

// A world is a cluster with its faults, each of which holds from its event's beginning to its end.
type world struct {
	*cluster.Cluster
	ids          []raft.ServerID
	faults       []fault
	endPipelines map[raft.ServerID]func() // of the servers that have no monitor

	mu    sync.Mutex
	began time.Time // zero until the cluster has settled
}

// newWorld has no standbys, which raft alone could not use. An event that aims at one hits a voter instead.
func newWorld(plan faultplan.Schedule) *world {
	w := &world{endPipelines: map[raft.ServerID]func(){}}
	for _, name := range faultplan.Names[:plan.Voters] {
		w.ids = append(w.ids, raft.ServerID(name))
	}
	for _, e := range plan.Events {
		place := strings.Index(faultplan.Names, string(e.ID)) % plan.Voters
		e.Other = w.ids[strings.Index(faultplan.Names, string(e.Other))%plan.Voters]
		f := fault{e, []raft.ServerID{w.ids[place]}}
		switch e.Kind {
		case "kill", "cut", "slow link":
		case "kill zone", "partition zone":
			f.Kind, f.on = strings.TrimSuffix(e.Kind, " zone"), nil
			for i := place % 3; i < plan.Voters; i += 3 {
				f.on = append(f.on, w.ids[i])
			}
		case "partition":
			if e.WithOther {
				f.on = append(f.on, e.Other)
			}
		case "hang disk", "fill disk", "slow disk", "stick FSM", "slow FSM":
			if e.Everywhere {
				f.on = w.ids
			}
		default:
			continue
		}
		w.faults = append(w.faults, f)
	}
	return w
}

// start returns when a has led for longer than either autopilot needs to find every server stable.
func (w *world) start(c *cluster.Cluster) {
	w.mu.Lock()
	w.Cluster = c
	w.mu.Unlock()
	for w.Leader().ID != "a" {
		_ = w.Leader().Raft.LeadershipTransferToServer("a", w.Node("a").Address).Error() // the loop sees to it
		time.Sleep(time.Second)
	}
	time.Sleep(13 * time.Second)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.began = time.Now()
}

// started returns nil until there is a cluster.
func (w *world) started() *cluster.Cluster {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.Cluster
}

// faultsAt returns those that hold at a time of the schedule.
func (w *world) faultsAt(at time.Duration) []fault {
	return slices.DeleteFunc(slices.Clone(w.faults), func(f fault) bool { return at < f.At || at >= f.At+f.Lasts })
}

func (f fault) severs(from, to raft.ServerID) bool {
	return f.Kind == "cut" && from == f.on[0] && to == f.Other && from != to ||
		f.Kind == "partition" && slices.Contains(f.on, from) != slices.Contains(f.on, to)
}

func (f fault) harms(id raft.ServerID) bool {
	return f.Kind != "cut" && f.Kind != "partition" && slices.Contains(f.on, id)
}

// play injects the faults, and returns for each second whether a majority was sound throughout.
func (w *world) play() (sound []bool) {
	var changes []time.Duration
	for _, f := range w.faults {
		changes = append(changes, f.At, f.At+f.Lasts)
	}
	slices.Sort(changes)
	for _, at := range changes {
		time.Sleep(time.Until(w.began.Add(at)))
		for _, id := range w.ids {
			w.inject(id, w.faultsAt(at))
		}
	}
	time.Sleep(time.Until(w.began.Add(measured)))

	for at := time.Duration(0); at < measured; at += time.Second {
		during := slices.DeleteFunc(slices.Clone(w.faults), func(f fault) bool { return f.At >= at+time.Second || f.At+f.Lasts <= at })
		sound = append(sound, hasSoundMajority(w.ids, nil, during, len(w.ids)/2+1))
	}
	return sound
}

// inject gives a server the latest fault of each of its parts, and mends the other parts.
func (w *world) inject(id raft.ServerID, faults []fault) {
	up, link, disk, fsm := true, time.Duration(0), func() { w.MendDisk(id) }, func() { w.MendFSM(id) }
	for _, f := range faults {
		if !f.harms(id) {
			continue
		}
		switch f.Kind {
		case "kill":
			up = false
		case "slow link":
			link = f.Delay
		case "hang disk":
			disk = func() { w.HangDisk(id) }
		case "fill disk":
			disk = func() { w.FillDisk(id) }
		case "slow disk":
			disk = func() { w.SlowDisk(f.Delay, id) }
		case "stick FSM":
			fsm = func() { w.StickFSM(id) }
		case "slow FSM":
			fsm = func() { w.SlowFSM(f.Delay, id) }
		}
	}
	disk()
	fsm()
	w.Slow(id, link)
	for _, to := range w.ids {
		if slices.ContainsFunc(faults, func(f fault) bool { return f.severs(id, to) }) {
			w.Cut(id, to)
		} else {
			w.Uncut(id, to)
		}
	}
	if !up {
		w.kill(id)
	} else if !w.Node(id).Up() {
		w.Restart(id)
	}
}

func (w *world) kill(ids ...raft.ServerID) {
	w.Kill(ids...)
	for _, id := range ids {
		if end := w.endPipelines[id]; end != nil {
			end()
		}
	}
}

// hasSoundMajority reports whether some of the candidates bring a group up to size, in which no fault harms a
// server or parts two.
func hasSoundMajority(candidates, group []raft.ServerID, faults []fault, size int) bool {
	for i, id := range candidates {
		unsound := slices.ContainsFunc(faults, func(f fault) bool {
			return f.harms(id) || slices.ContainsFunc(group, func(other raft.ServerID) bool { return f.severs(id, other) || f.severs(other, id) })
		})
		if !unsound && hasSoundMajority(candidates[i+1:], append(slices.Clone(group), id), faults, size) {
			return true
		}
	}
	return len(group) >= size
}

// toDetect is about how long serf takes to declare a server failed in a small cluster.
const toDetect = 5 * time.Second

// failed is the failure detector that both autopilots get. Gossip finds a way round a link that is cut one way.
func (w *world) failed(id, seenFrom raft.ServerID) bool {
	w.mu.Lock()
	began := w.began
	w.mu.Unlock()
	now := time.Since(began)
	return !began.IsZero() && slices.ContainsFunc(w.faultsAt(now), func(f fault) bool {
		return now-f.At >= toDetect && (f.Kind == "kill" && f.harms(id) || f.Kind == "partition" && f.severs(seenFrom, id))
	})
}
