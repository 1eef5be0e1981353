package cluster

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"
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
