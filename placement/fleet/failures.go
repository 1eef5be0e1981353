package fleet

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement"
)

const (
	// maxTries is how often a write to a host may fail in a row before its shard turns elsewhere.
	maxTries = 5
	// avoidFor is how long a failure counts against its host. That host is likely the lightest, so the
	// planner would otherwise choose it again at once.
	avoidFor = 15 * time.Minute
)

// A failure is a replica that was given up on a host that is up.
type failure struct {
	seen   time.Time
	reason string
}

// watchFailures finds the replicas to give up, and the hosts on which that has happened to more
// than one shard. A single shard may itself be at fault, and fail on every host in turn.
func (l *leadership) watchFailures() {
	first, avoided := map[string]*group{}, map[string]string{}
	for _, g := range l.groups {
		l.timeUnhealthy(g)
		for _, r := range g.Roster.Replicas {
			if reason := l.whyGivenUp(g, r); reason != "" {
				g.failures[r.Host] = failure{l.now, reason}
			} else if r.Phase == PhaseActive && g.server(r.ID).Healthy {
				delete(g.failures, r.Host)
			}
		}
		for host, f := range g.failures {
			switch other := first[host]; {
			case !l.up(host) || l.now.Sub(f.seen) >= avoidFor:
				delete(g.failures, host)
			case other == nil:
				first[host] = g
			case avoided[host] == "":
				avoided[host] = fmt.Sprintf("replicas of %q and %q have failed there, the latter so: %s", other.ID, g.ID, f.reason)
			}
		}
	}
	l.avoided = avoided
}

// timeUnhealthy keeps the time since which each replica that may be replaced has been seen unhealthy.
func (l *leadership) timeUnhealthy(g *group) {
	if g.state == nil && !g.leaderless() {
		return // between two leaders
	}
	var since map[raft.ServerID]time.Time
	for _, r := range g.Roster.Replicas {
		srv := g.server(r.ID)
		if g.state == nil || srv.Healthy || !l.up(r.Host) || r.Phase != PhaseJoining && r.Phase != PhaseActive || whyNotReplaced(r, srv) != "" {
			continue
		}
		if since == nil {
			since = map[raft.ServerID]time.Time{}
		}
		since[r.ID] = g.unhealthySince[r.ID]
		if since[r.ID].IsZero() {
			since[r.ID] = l.now
		}
	}
	g.unhealthySince = since
}

// whyNotReplaced says why a replica is not replaced, however long it is unhealthy. A large copy takes its
// time on any host, and to begin it again would never end.
func whyNotReplaced(r Replica, srv autopilot.ServerState) string {
	switch {
	case srv.Loading || r.Phase == PhaseJoining && srv.Answering && !srv.Stalled:
		return "it is not replaced while it catches up"
	case srv.Reserved:
		return "it is not replaced while it is reserved"
	case r.Group == placement.GroupCover:
		return "it covers its host, so no other can replace it; mend it, or drain the host"
	default:
		return ""
	}
}

// whyGivenUp is empty unless r has failed for good on a host that is up.
func (l *leadership) whyGivenUp(g *group, r Replica) string {
	// A creation may have worked, and only its answers been lost.
	if b := g.retries[r.dueWrite()]; b.Failures >= maxTries && !g.server(r.ID).Responsive {
		return b.Cause
	}
	if since, is := g.unhealthySince[r.ID]; is && g.state != nil && g.stateTime.Sub(since) >= l.options.DownWait {
		return fmt.Sprintf("replica %q has not been healthy for DownWait: %s", r.ID, g.server(r.ID).Reason)
	}
	return ""
}

// hostsToAvoid returns those on which the shard has failed, and the others. A replica that is there
// and may yet do well stays.
func (l *leadership) hostsToAvoid(g *group, others map[string]string) []string {
	hosts := slices.AppendSeq(slices.Collect(maps.Keys(g.failures)), maps.Keys(others))
	for _, r := range g.Roster.Replicas {
		switch {
		case r.beingRemoved() || r.Phase == PhaseQueued:
		case r.Leaving && !g.server(r.ID).Healthy && l.up(r.Host): // it may be one that the last Controller gave up
			hosts = append(hosts, r.Host)
		case l.whyGivenUp(g, r) == "":
			hosts = slices.DeleteFunc(hosts, func(host string) bool { return host == r.Host })
		}
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// unreplaced returns the replicas that have been given up, and that some moves leave where they are.
func (l *leadership) unreplaced(g *group, moves []placement.Move) (replicas []Replica) {
	for _, r := range g.Roster.Replicas {
		if g.tagErr == nil && !r.Leaving && r.Group != placement.GroupCover && l.whyGivenUp(g, r) != "" &&
			!slices.ContainsFunc(moves, func(m placement.Move) bool { return m.Host == r.Host }) {
			replicas = append(replicas, r)
		}
	}
	return replicas
}
