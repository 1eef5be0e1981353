package gossip

import (
	"errors"
	"sync/atomic"

	"github.com/hashicorp/serf/serf"
)

// A restartGuard keeps out news of this server's last process until this one has announced itself.
// Memberlist listens before it announces, and would take the old record for its own and keep it.
// From then on memberlist refutes such news.
type restartGuard struct {
	next          serf.MergeDelegate // may be nil
	name, started string
	announced     atomic.Bool
}

func guardRestart(conf *serf.Config) {
	if m := conf.MemberlistConfig; conf.Merge == nil && (m.Alive != nil || m.Merge != nil) {
		return // serf would drop these delegates of the application's for the guard
	}
	conf.Merge = &restartGuard{next: conf.Merge, name: conf.NodeName, started: conf.Tags[tagStarted]}
}

var errOldRecord = errors.New(routine + "this server has yet to announce its new record")

// NotifyMerge implements serf.MergeDelegate. Each member of a list comes by again, alone.
func (r *restartGuard) NotifyMerge(members []*serf.Member) error {
	if r.next != nil {
		if err := r.next.NotifyMerge(members); err != nil {
			return err
		}
	}
	if r.announced.Load() || len(members) != 1 || members[0].Name != r.name {
		return nil
	}
	if members[0].Tags[tagStarted] != r.started {
		return errOldRecord
	}
	r.announced.Store(true)
	return nil
}
