package cluster

import (
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// Partition cuts the given nodes off from all the others, both ways. Calls across the cut hang
// until it is healed or they time out. It outlasts restarts.
func (c *Cluster) Partition(ids ...raft.ServerID) {
	c.net.change(func() { c.net.partitions = append(c.net.partitions, slices.Clone(ids)) })
}

// Cut loses what one node sends to another, its replies too. The other way stays open.
func (c *Cluster) Cut(from, to raft.ServerID) {
	c.net.change(func() { c.net.cuts[[2]raft.ServerID{from, to}] = true })
}

// Uncut undoes one Cut.
func (c *Cluster) Uncut(from, to raft.ServerID) {
	c.net.change(func() { delete(c.net.cuts, [2]raft.ServerID{from, to}) })
}

// Slow delays each message to or from a node.
func (c *Cluster) Slow(id raft.ServerID, delay time.Duration) {
	c.net.change(func() { c.net.delays[id] = delay })
}

// Heal undoes every Partition, Cut and Slow.
func (c *Cluster) Heal() {
	c.net.change(func() {
		c.net.partitions = nil
		clear(c.net.cuts)
		clear(c.net.delays)
	})
}

// Connected reports whether two nodes are up, and messages get through both ways.
func (c *Cluster) Connected(a, b raft.ServerID) bool {
	c.t.Helper()
	x, y := c.Node(a).link, c.Node(b).link
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	return !x.down && !y.down && !c.net.blocked(x, y) && !c.net.blocked(y, x)
}

// Freeze stops a node's autopilot and its traffic for a while, as a pause of its process would,
// and returns when that is over. Raft's timers run on, so a leader that is frozen for longer than
// its LeaderLeaseTimeout steps down.
func (c *Cluster) Freeze(id raft.ServerID, d time.Duration) {
	c.t.Helper()
	l := c.Node(id).link
	c.net.change(func() { l.frozen = true })
	time.Sleep(d)
	c.net.change(func() { l.frozen = false })
}

// HangDisk has every write to the nodes' log, stable and snapshot stores wait. Reads go on. The writes
// that wait are made when the disk is mended, and lost if the node is killed first.
//
// Use it with Options.Pipes or TCP: on raft's in-memory transport heartbeats wait for the disk too.
func (c *Cluster) HangDisk(ids ...raft.ServerID) {
	c.t.Helper()
	c.diskFaults.set(fault{hung: true}, c.orAll(ids))
}

// FillDisk has every write to the nodes' log and snapshot stores fail. The stable store still works,
// as its few values need no new room. (Raft panics if it cannot write its term.)
func (c *Cluster) FillDisk(ids ...raft.ServerID) {
	c.t.Helper()
	c.diskFaults.set(fault{full: true}, c.orAll(ids))
}

// SlowDisk has every write to the nodes' log, stable and snapshot stores take a while, one after
// another. A batch of entries is one write, and so is a snapshot.
func (c *Cluster) SlowDisk(perWrite time.Duration, ids ...raft.ServerID) {
	c.t.Helper()
	c.diskFaults.set(fault{delay: perWrite}, c.orAll(ids))
}

// MendDisk undoes HangDisk, FillDisk and SlowDisk.
func (c *Cluster) MendDisk(ids ...raft.ServerID) {
	c.t.Helper()
	c.diskFaults.set(fault{}, c.orAll(ids))
}

// StickFSM has the nodes' state machines wait at the next entry or snapshot that raft gives them.
// Raft gives them no barrier, so a barrier waits only behind something else.
func (c *Cluster) StickFSM(ids ...raft.ServerID) {
	c.t.Helper()
	c.fsmFaults.set(fault{hung: true}, c.orAll(ids))
}

// SlowFSM has the nodes' state machines take a while for each entry, in a batch too, and as long to
// restore a snapshot.
func (c *Cluster) SlowFSM(perEntry time.Duration, ids ...raft.ServerID) {
	c.t.Helper()
	c.fsmFaults.set(fault{delay: perEntry}, c.orAll(ids))
}

// MendFSM undoes StickFSM and SlowFSM.
func (c *Cluster) MendFSM(ids ...raft.ServerID) {
	c.t.Helper()
	c.fsmFaults.set(fault{}, c.orAll(ids))
}

// orAll returns ids, which must be those of nodes, or every node's if there are none.
func (c *Cluster) orAll(ids []raft.ServerID) (all []raft.ServerID) {
	c.t.Helper()
	for _, id := range ids {
		all = append(all, c.Node(id).ID)
	}
	if len(ids) == 0 {
		for _, n := range c.Nodes() {
			all = append(all, n.ID)
		}
	}
	return all
}

// A fault is what is wrong with a disk or a state machine. The zero value is nothing.
type fault struct {
	hung, full bool
	delay      time.Duration
}

// faults has the faults of all disks, or of all state machines.
type faults struct {
	mu      sync.Mutex
	on      map[raft.ServerID]fault
	changed signal.Signal
}

func (f *faults) set(to fault, ids []raft.ServerID) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.on == nil {
		f.on = map[raft.ServerID]fault{}
	}
	for _, id := range ids {
		f.on[id] = to
	}
	f.changed.Raise()
}

// wait returns when a node has had the time for so many operations, or has been killed, with the
// fault that it then has. A node that is starting does not wait, or the test would.
func (f *faults) wait(n *Node, operations int) fault {
	if !n.started.Load() {
		return fault{}
	}
	for began := time.Now(); ; {
		f.mu.Lock()
		on, changed := f.on[n.ID], f.changed.Next()
		f.mu.Unlock()
		var done <-chan time.Time
		if !on.hung {
			left := time.Duration(operations)*on.delay - time.Since(began)
			if left <= 0 {
				return on
			}
			done = time.After(left)
		}
		select {
		case <-done:
		case <-changed:
		case <-n.life.Done():
			return on
		}
	}
}
