package fleet

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/autopilot/autopilot/internal/call"
)

// A job is the writes of one pass to one shard. A shard has one at a time, and a slow one holds up
// no other shard.
type job struct {
	roster   Roster
	changed  bool      // the Roster is to be stored first
	replicas []Replica // to create or delete
	leader   *Replica
	done     chan map[string]error // the outcome of each write, by its name
}

const (
	setRoster  = "setting the roster"
	moveLeader = "moving the leader"
)

// dueWrite names the write that is due for r, if any is.
func (r Replica) dueWrite() string {
	switch {
	case r.Phase == PhaseCreating && !r.Leaving:
		return fmt.Sprintf("creating replica %q", r.ID)
	case r.Phase == PhaseDeleting:
		return fmt.Sprintf("deleting replica %q", r.ID)
	default:
		return ""
	}
}

// write starts a job that stores next and does what it calls for, and reports whether there is any.
func (p *pass) write(ctx context.Context, g *group, next Roster) bool {
	j, retries := &job{roster: next, changed: !next.equal(g.Roster)}, 0
	due := map[string]bool{moveLeader: !next.moving(), setRoster: j.changed}
	for _, r := range next.Replicas {
		name := r.dueWrite()
		if name == "" || !p.up(r.Host) {
			continue
		}
		if due[name], due[setRoster] = true, true; g.backsOff(name, p.now) {
			continue
		}
		if r.copying() && g.stalled(r) {
			if !p.budget.takeRetry(g, next, retries) {
				continue
			}
			retries++
		}
		j.replicas = append(j.replicas, r)
	}
	maps.DeleteFunc(g.retries, func(name string, _ call.Backoff) bool { return !due[name] })
	if !j.changed && len(j.replicas) == 0 || g.backsOff(setRoster, p.now) {
		return false
	}
	p.start(ctx, g, j)
	return true
}

func (l *leadership) start(ctx context.Context, g *group, j *job) {
	shard, stored := g.ID, g.Roster
	g.job, j.done = j, make(chan map[string]error, 1)
	l.calls.Go(func() { j.done <- l.runJob(ctx, shard, stored, j) })
}

// runJob stores the Roster before it acts on it, so that no replica exists that is not on record.
func (l *leadership) runJob(ctx context.Context, shard string, stored Roster, j *job) map[string]error {
	outcome, log := map[string]error{}, l.options.Logger.With("shard", shard)
	try := func(name string, write func(context.Context, Fence) error) bool {
		outcome[name] = l.withTimeout(ctx, func(ctx context.Context) error { return write(ctx, Fence{shard, l.term, stored.Revision}) })
		return outcome[name] == nil
	}
	store := func(next Roster) bool {
		next.Revision = stored.Revision + 1
		if !try(setRoster, func(ctx context.Context, f Fence) error { return l.backend.SetRoster(ctx, f, next.clone()) }) {
			return false
		}
		for _, r := range next.Replicas {
			if !slices.Contains(stored.Replicas, r) {
				log.Info("replica", "id", r.ID, "group", r.Group, "phase", r.Phase, "leaving", r.Leaving)
			}
		}
		stored = next
		return true
	}

	if j.leader != nil && try(moveLeader, func(ctx context.Context, f Fence) error { return l.backend.MoveLeader(ctx, f, *j.leader) }) {
		log.Info("leader moved", "to", j.leader.ID)
	}
	if j.changed && !store(j.roster) {
		return outcome
	}
	next := stored.clone()
	for _, r := range j.replicas {
		i := slices.Index(next.Replicas, r)
		if r.Phase == PhaseCreating {
			if try(r.dueWrite(), func(ctx context.Context, f Fence) error { return l.backend.CreateReplica(ctx, f, r, stored.founders()) }) {
				next.Replicas[i].Phase = PhaseJoining
			}
		} else if try(r.dueWrite(), func(ctx context.Context, f Fence) error { return l.backend.DeleteReplica(ctx, f, r) }) {
			next.Replicas = slices.Delete(next.Replicas, i, i+1)
			log.Info("replica deleted", "id", r.ID)
		}
	}
	if !next.equal(stored) {
		store(next)
	}
	return outcome
}

// finishJob ends the group's job if that is done, and spaces out the next tries at what failed.
func (g *group) finishJob() {
	if g.job == nil || len(g.job.done) == 0 {
		return
	}
	for name, err := range <-g.job.done {
		if err == nil {
			delete(g.retries, name)
			continue
		}
		b := g.retries[name]
		b.Fail(fmt.Errorf("%s failed: %w", name, err), time.Now(), call.Usual)
		g.retries[name] = b
	}
	g.job = nil
}

func (g *group) backsOff(name string, now time.Time) bool { return g.retries[name].Waiting(now) }

func (g *group) sortedRetries() (retries []call.Backoff) {
	for _, name := range slices.Sorted(maps.Keys(g.retries)) {
		retries = append(retries, g.retries[name])
	}
	return retries
}
