package fleet

import "slices"

// moveBudget counts the moves in flight against the limits.
type moveBudget struct {
	*leadership
	total  int
	toHost map[string]int
}

// newMoveBudget leaves out the moves that cannot go on, as they would keep others waiting for good.
// One that has stalled still counts for its host, which is the likely cause.
func (l *leadership) newMoveBudget() moveBudget {
	b := moveBudget{leadership: l, toHost: map[string]int{}}
	for _, g := range l.groups {
		if g.job != nil && g.job.leader != nil {
			b.take(g.job.leader.Host)
		}
		if g.job != nil && g.Roster.deletionBegun() {
			b.total++
		}
		for _, replica := range g.Roster.Replicas {
			if replica.copying() && l.up(replica.Host) && (l.inFlight(g, replica) || g.stalled(replica)) {
				b.toHost[replica.Host]++
			}
		}
		b.total += l.movesInFlight(g, g.Roster)
	}
	return b
}

// stalled reports whether a replica's creation has failed, or it has not been heard from since.
func (g *group) stalled(r Replica) bool {
	if _, failed := g.retries[r.dueWrite()]; failed {
		return g.job == nil || !slices.Contains(g.job.replicas, r)
	}
	if g.state == nil || r.Phase != PhaseJoining {
		return false
	}
	return silentFor(g.state, g.server(r.ID)) >= electionTime
}

func (l *leadership) inFlight(g *group, r Replica) bool {
	frozen := g.job == nil && g.leaderless() || g.state != nil && g.state.Config.Paused
	return r.copying() && l.up(r.Host) && !frozen && !g.stalled(r)
}

// movesInFlight counts a shard's moves in flight. A bootstrap is one.
func (l *leadership) movesInFlight(g *group, roster Roster) (n int) {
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

// takeRetry takes room for one more try at a creation, beside some others of its shard.
func (b *moveBudget) takeRetry(g *group, roster Roster, others int) bool {
	n := b.movesInFlight(g, roster) + others
	switch {
	case !roster.Bootstrapped && n > 0:
	case b.total >= b.options.MaxMoves || n >= b.options.MaxMovesPerShard:
		return false
	default:
		b.total++
	}
	return true
}

// takeDeletion takes room for the deletion of a shard.
func (b *moveBudget) takeDeletion() bool {
	if b.total >= b.options.MaxMoves {
		return false
	}
	b.total++
	return true
}

func (b *moveBudget) fits(host string) bool {
	return b.total < b.options.MaxMoves && b.toHost[host] < b.options.MaxMovesPerHost
}

func (b *moveBudget) take(host string) {
	b.total++
	b.toHost[host]++
}

// startFounders starts all the members of a new shard, or none.
func (b *moveBudget) startFounders(roster Roster) bool {
	if slices.ContainsFunc(roster.Replicas, func(replica Replica) bool { return replica.member() && !b.fits(replica.Host) }) {
		return false
	}
	b.total++
	for i, replica := range roster.Replicas {
		if replica.member() {
			roster.Replicas[i].Phase = PhaseCreating
			b.toHost[replica.Host]++
		}
	}
	return true
}

// startQueued starts the queued replicas that there is room for, and reports whether it did any.
// No other takes the shard's room while a member waits.
func (b *moveBudget) startQueued(g *group, roster Roster) (started bool) {
	copying := b.movesInFlight(g, roster)
	for _, members := range [...]bool{true, false} {
		waits := false
		for i, replica := range roster.Replicas {
			if replica.Phase != PhaseQueued || replica.member() != members || !b.up(replica.Host) {
				continue
			}
			// A host holds one replica of a shard, so the last must be gone.
			occupied := slices.ContainsFunc(roster.Replicas, func(o Replica) bool { return o.Host == replica.Host && o.beingRemoved() })
			if occupied || copying >= b.options.MaxMovesPerShard || !b.fits(replica.Host) {
				waits = true
				continue
			}
			roster.Replicas[i].Phase, started = PhaseCreating, true
			b.take(replica.Host)
			copying++
		}
		if waits {
			break
		}
	}
	return started
}
