package autopilot

import (
	"cmp"
	"maps"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
)

// longGrace is how long a member may be missing from the list if it answers, or AddServer has just
// added it. The list may well be what is wrong then.
func (a *Autopilot) longGrace() time.Duration {
	return cmp.Or(a.staleGrace, core.DefaultConfig().StaleGrace)
}

// shortGrace is that of any other, and the core's StaleGrace.
func (a *Autopilot) shortGrace() time.Duration {
	return cmp.Or(a.staleGrace, min(a.reconcileInterval, a.longGrace()))
}

// longGraces returns when each of the longer ones ends.
func (a *Autopilot) longGraces(state *core.State) map[raft.ServerID]time.Time {
	ends := map[raft.ServerID]time.Time{}
	for i := range state.Servers {
		switch srv := &state.Servers[i]; {
		case !srv.Stale:
		case srv.Answering:
			ends[srv.ID] = srv.StaleSince.Add(a.longGrace())
		default:
			if added, ok := a.recentAdds.of(srv.ID); ok {
				ends[srv.ID] = added.at.Add(a.longGrace())
			}
		}
	}
	return ends
}

// recentAdds has the recent calls of AddServer.
type recentAdds struct {
	mu    sync.Mutex
	calls map[raft.ServerID]recentAdd
}

type recentAdd struct {
	Server
	at time.Time
}

// note adds a call, and forgets those that are older than keep.
func (r *recentAdds) note(s *Server, keep time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.calls == nil {
		r.calls = map[raft.ServerID]recentAdd{}
	}
	maps.DeleteFunc(r.calls, func(_ raft.ServerID, old recentAdd) bool { return time.Since(old.at) > keep })
	r.calls[s.ID] = recentAdd{s.clone(), time.Now()}
}

func (r *recentAdds) of(id raft.ServerID) (recentAdd, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	call, ok := r.calls[id]
	return call, ok
}
