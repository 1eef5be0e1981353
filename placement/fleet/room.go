package fleet

import "slices"

// room counts the moves in flight against the limits.
type room struct {
	*leadership
	total  int
	toHost map[string]int
}

// newRoom leaves out the moves that cannot go on, as they would keep others waiting for good.
func (l *leadership) newRoom() room {
	r := room{leadership: l, toHost: map[string]int{}}
	for _, g := range l.groups {
		if g.job != nil && g.job.leader != nil {
			r.take(g.job.leader.Host)
		}
		if l.lost(g) || g.state != nil && g.state.Config.Paused {
			continue
		}
		founding := false
		for _, replica := range g.Roster.Replicas {
			switch {
			case !replica.copying() || !l.up(replica.Host):
			case g.Roster.Bootstrapped:
				r.take(replica.Host)
			default:
				founding = true
				r.toHost[replica.Host]++
			}
		}
		if founding {
			r.total++
		}
	}
	return r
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
func (r *room) startQueued(roster Roster) (started bool) {
	copying := 0
	for _, replica := range roster.Replicas {
		if replica.copying() && r.up(replica.Host) {
			copying++
		}
	}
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
