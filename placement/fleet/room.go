package fleet

import "slices"

// room counts the moves in flight against the limits.
type room struct {
	*leadership
	total  int
	toHost map[string]int
}

// newRoom leaves out the moves that cannot go on, as they would keep others waiting for good. One
// that has stalled still counts for its host, which is the likely cause.
func (l *leadership) newRoom() room {
	r := room{leadership: l, toHost: map[string]int{}}
	for _, g := range l.groups {
		if g.job != nil && g.job.leader != nil {
			r.take(g.job.leader.Host)
		}
		for _, replica := range g.Roster.Replicas {
			if replica.copying() && l.up(replica.Host) && (l.inFlight(g, replica) || g.stalled(replica)) {
				r.toHost[replica.Host]++
			}
		}
		r.total += l.flying(g, g.Roster)
	}
	return r
}

// stalled reports whether a replica's creation has failed, or it has not been heard from since.
func (g *group) stalled(r Replica) bool {
	if _, failed := g.retries[r.errand()]; failed {
		return g.job == nil || !slices.Contains(g.job.replicas, r)
	}
	if g.state == nil || r.Phase != PhaseJoining {
		return false
	}
	srv, _ := g.state.Server(r.ID)
	return silentFor(g.state, srv) >= electionTime
}

func (l *leadership) inFlight(g *group, r Replica) bool {
	frozen := g.job == nil && l.lost(g) || g.state != nil && g.state.Config.Paused
	return r.copying() && l.up(r.Host) && !frozen && !g.stalled(r)
}

// flying counts a shard's moves in flight. A bootstrap is one.
func (l *leadership) flying(g *group, roster Roster) (n int) {
	for _, r := range roster.Replicas {
		if l.inFlight(g, r) {
			n++
		}
	}
	if !roster.Bootstrapped {
		return min(n, 1)
	}
	return n
}

// retry takes room for one more try at a creation, beside some others of its shard.
func (r *room) retry(g *group, roster Roster, others int) bool {
	n := r.flying(g, roster) + others
	switch {
	case !roster.Bootstrapped && n > 0:
	case r.total >= r.options.MaxMoves || n >= r.options.MaxMovesPerShard:
		return false
	default:
		r.total++
	}
	return true
}

func (r *room) fits(host string) bool {
	return r.total < r.options.MaxMoves && r.toHost[host] < r.options.MaxMovesPerHost
}

func (r *room) take(host string) {
	r.total++
	r.toHost[host]++
}

// startFounders starts all the members of a new shard, or none.
func (r *room) startFounders(roster Roster) bool {
	if slices.ContainsFunc(roster.Replicas, func(replica Replica) bool { return replica.member() && !r.fits(replica.Host) }) {
		return false
	}
	r.total++
	for i, replica := range roster.Replicas {
		if replica.member() {
			roster.Replicas[i].Phase = PhaseCreating
			r.toHost[replica.Host]++
		}
	}
	return true
}

// startQueued starts the queued replicas that there is room for, and reports whether it did any.
// No other takes the shard's room while a member waits.
func (r *room) startQueued(g *group, roster Roster) (started bool) {
	copying := r.flying(g, roster)
	for _, members := range [...]bool{true, false} {
		waits := false
		for i, replica := range roster.Replicas {
			if replica.Phase != PhaseQueued || replica.member() != members || !r.up(replica.Host) {
				continue
			}
			// A host holds one replica of a shard, so the last must be gone.
			occupied := slices.ContainsFunc(roster.Replicas, func(o Replica) bool { return o.Host == replica.Host && o.retired() })
			if occupied || copying >= r.options.MaxMovesPerShard || !r.fits(replica.Host) {
				waits = true
				continue
			}
			roster.Replicas[i].Phase, started = PhaseCreating, true
			r.take(replica.Host)
			copying++
		}
		if waits {
			break
		}
	}
	return started
}
