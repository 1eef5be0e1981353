package autopilot

import (
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// heartbeats knows whom the leader's raft fails to reach. That is the one thing that raft tells of a
// single follower, and it needs nothing of the application. It shows a process that is gone at once,
// and a host that has dropped off the network only after the transport's timeout.
type heartbeats struct {
	failed sync.Map // from raft.ServerID to the time.Time of the last, unless one has succeeded since
}

// watchHeartbeats has raft tell of them until stop is called.
func (a *Autopilot) watchHeartbeats() (stop func()) {
	// The filter does the work, as a channel would drop news when it is full.
	o := raft.NewObserver(nil, false, func(o *raft.Observation) bool {
		switch news := o.Data.(type) {
		case raft.FailedHeartbeatObservation:
			a.heartbeats.failed.Store(news.PeerID, time.Now())
		case raft.ResumedHeartbeatObservation:
			a.heartbeats.failed.Delete(news.PeerID)
		case raft.PeerObservation: // raft begins or ends its heartbeats to that one
			a.heartbeats.failed.Delete(news.Peer.ID)
		}
		return false
	})
	a.raft.RegisterObserver(o)
	return func() { a.raft.DeregisterObserver(o) }
}

// unreachable reports whether the last heartbeat to a member has failed. Raft tries again within its
// HeartbeatTimeout, so an older failure may be of an earlier term, which no success follows.
func (a *Autopilot) unreachable(id raft.ServerID) bool {
	at, failed := a.heartbeats.failed.Load(id)
	return failed && time.Since(at.(time.Time)) < 2*a.gauges.ReloadableConfig().HeartbeatTimeout
}
