package fleet

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/placement"
)

// A job is the writes of one pass to one shard. A shard has one at a time, and a slow one holds up
// no other shard.
type job struct {
	roster   Roster
	changed  bool      // the Roster is to be stored first
	replicas []Replica // to create or delete
	leader   *Replica
	reasons  map[string]string     // by host, for the replica that comes, goes or changes its group there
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
	due := map[string]bool{moveLeader: !next.moving() && !next.deletionBegun(), setRoster: j.changed}
	for _, r := range next.Replicas {
		name := r.dueWrite()
		if name == "" || !p.up(r.Host) {
			continue
		}
		due[name], due[setRoster] = true, true
		if g.backsOff(name, p.now) {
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
	defer func() {
		if !j.changed || g.job != nil { // until then, the failures are the grounds for the change
			maps.DeleteFunc(g.retries, func(name string, _ call.Backoff) bool { return !due[name] })
		}
	}()
	if !j.changed && len(j.replicas) == 0 || g.backsOff(setRoster, p.now) {
		return false
	}
	if next.deletionBegun() && !p.budget.takeDeletion() {
		p.markWaiting(g)
		return false
	}
	j.reasons = p.reasons(g)
	p.start(ctx, g, j)
	return true
}

func (p *pass) reasons(g *group) map[string]string {
	reasons := map[string]string{}
	for _, m := range slices.Backward(p.plan.moves[g.ID]) { // a change of group is told by its deletion
		reasons[m.Host] = m.Reason
		if m.Action == placement.ActionDelete && slices.Contains(p.hostsToAvoid(g, p.avoided), m.Host) {
			reasons[m.Host] = cmp.Or(g.failures[m.Host].reason, p.avoided[m.Host], m.Reason)
		}
	}
	for _, r := range g.Roster.Replicas {
		if g.deleting() {
			reasons[r.Host] = "the shard is marked for deletion"
		} else if p.lost(r) {
			reasons[r.Host] = "its host is not listed"
		}
	}
	return reasons
}

// start reports whether it has started the job. One that follows from an old State is dropped, and
// the next pass decides again on a new one.
func (l *leadership) start(ctx context.Context, g *group, j *job) bool {
	g.askSoon()
	if g.Roster.Revision > 0 && !g.fresh && !g.deleting() {
		return false
	}
	shard, stored := g.ID, g.Roster
	g.job, j.done = j, make(chan map[string]error, 1)
	l.calls.Go(func() { j.done <- l.runJob(ctx, shard, stored, j) })
	return true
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
			log := log
			if !slices.ContainsFunc(stored.Replicas, func(o Replica) bool { return o.ID == r.ID && o.Group == r.Group && o.Leaving == r.Leaving }) {
				log = log.With("reason", j.reasons[r.Host])
			}
			if !slices.Contains(stored.Replicas, r) {
				log.Info("replica", "id", r.ID, "group", r.Group, "phase", r.Phase, "leaving", r.Leaving)
			}
		}
		if next.Deleted() {
			log.Info("shard deleted")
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
		b.Fail(fmt.Errorf("%s failed: %w", name, err), time.Now(), call.DefaultPace)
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
