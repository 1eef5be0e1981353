package cluster

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// Change is a call that an autopilot made to raft. It is recorded outside the autopilot, and
// outlives the node that made it.
type Change struct {
	Time   time.Time
	By     raft.ServerID
	Action autopilot.Action
	ID     raft.ServerID
	// Address is where the server is to be, for add and readdress.
	Address raft.ServerAddress
	// Err is raft's answer, once it has come.
	Err error
}

// String returns the action and the ID, as in "promote d".
func (c Change) String() string { return fmt.Sprintf("%s %s", c.Action, c.ID) }

// Changes returns every change that an autopilot has tried, in order.
func (c *Cluster) Changes() []Change {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.changes)
}

// Trace returns the changes that raft has not refused, as in "promote d". One whose leader was
// deposed before it committed is among them, as it may have been made.
func (c *Cluster) Trace() []string {
	trace := []string{}
	for _, ch := range c.Changes() {
		if ch.Err == nil || errors.Is(ch.Err, raft.ErrLeadershipLost) {
			trace = append(trace, ch.String())
		}
	}
	return trace
}

// A recorder stands between an autopilot and its raft.
type recorder struct {
	*raft.Raft
	cluster *Cluster
	node    *Node
}

// LastIndex is read in every pass, so this is where a frozen autopilot stands still.
func (r recorder) LastIndex() uint64 {
	r.node.link.awaitThaw()
	return r.Raft.LastIndex()
}

func (r recorder) Barrier(timeout time.Duration) raft.Future {
	if before := r.cluster.options.BeforeBarrier; before != nil {
		before(r.node)
	}
	return r.Raft.Barrier(timeout)
}

func (r recorder) AddVoter(id raft.ServerID, address raft.ServerAddress, prev uint64, timeout time.Duration) raft.IndexFuture {
	return r.record(Change{Action: autopilot.ActionPromote, ID: id}, func() raft.Future { return r.Raft.AddVoter(id, address, prev, timeout) })
}

func (r recorder) AddNonvoter(id raft.ServerID, address raft.ServerAddress, prev uint64, timeout time.Duration) raft.IndexFuture {
	action := autopilot.ActionAdd
	if slices.ContainsFunc(r.GetConfiguration().Configuration().Servers, func(s raft.Server) bool { return s.ID == id }) {
		action = autopilot.ActionReaddress
	}
	return r.record(Change{Action: action, ID: id, Address: address}, func() raft.Future { return r.Raft.AddNonvoter(id, address, prev, timeout) })
}

func (r recorder) DemoteVoter(id raft.ServerID, prev uint64, timeout time.Duration) raft.IndexFuture {
	return r.record(Change{Action: autopilot.ActionDemote, ID: id}, func() raft.Future { return r.Raft.DemoteVoter(id, prev, timeout) })
}

func (r recorder) RemoveServer(id raft.ServerID, prev uint64, timeout time.Duration) raft.IndexFuture {
	if prev == math.MaxUint64 { // it only asks for the configuration's index
		return r.Raft.RemoveServer(id, prev, timeout)
	}
	return r.record(Change{Action: autopilot.ActionRemove, ID: id}, func() raft.Future { return r.Raft.RemoveServer(id, prev, timeout) })
}

func (r recorder) LeadershipTransferToServer(id raft.ServerID, address raft.ServerAddress) raft.Future {
	return r.record(Change{Action: autopilot.ActionTransfer, ID: id}, func() raft.Future { return r.Raft.LeadershipTransferToServer(id, address) })
}

func (r recorder) record(change Change, submit func() raft.Future) raft.IndexFuture {
	c := r.cluster
	change.Time, change.By = time.Now(), r.node.ID
	if c.options.BeforeChange != nil {
		c.options.BeforeChange(change)
	}
	if !r.node.Up() {
		return &recorded{}
	}
	c.mu.Lock()
	c.changes = append(c.changes, change)
	f := &recorded{cluster: c, position: len(c.changes) - 1}
	c.mu.Unlock()
	f.inner = submit()
	return f
}

// A recorded future notes raft's answer. Without an inner one it belongs to a node that was killed.
type recorded struct {
	inner    raft.Future
	cluster  *Cluster
	position int
}

func (f *recorded) Error() error {
	if f.inner == nil {
		return raft.ErrRaftShutdown
	}
	err := f.inner.Error()
	f.cluster.mu.Lock()
	defer f.cluster.mu.Unlock()
	f.cluster.changes[f.position].Err = err
	return err
}

func (f *recorded) Index() uint64 { return f.inner.(raft.IndexFuture).Index() }
