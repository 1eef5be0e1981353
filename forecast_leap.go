package autopilot

import (
	"cmp"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// A pass for each of thousands of failed non-voters would take the square of their number. So a forecast
// guesses a run of such removals, and has the planner confirm its last. It finds what the passes would:
// the built-in Promoter does not change its mind and change it back as dead non-voters go.

// shortestLeap is about as many passes as a leap costs.
const shortestLeap = 8

// leap takes all but the last of the removals that the planner's step begins. It reports whether there were any.
func (f *forecast) leap(step Step) bool {
	if !f.builtIn() || !f.stopping.noticed.IsZero() || step.Action != ActionRemove || !deadWeight(f.state.find(step.ID)) {
		return false
	}
	for run := f.guessRun(); len(run) >= shortestLeap && run[0].ID == step.ID; run = run[:len(run)/2] {
		taken, last := run[:len(run)-1], run[len(run)-1]
		after := f.state.without(taken)
		after.Time = last.Time
		if next := f.plan(&after).step; next.Action != last.Action || next.ID != last.ID {
			continue
		}
		for _, step := range taken {
			step.Number = uint64(len(f.Steps) + 1)
			f.Steps = append(f.Steps, step)
		}
		f.state, f.attempt = after, forecastAttempt{}
		return true
	}
	return false
}

func (f *forecast) plan(s *State) decision {
	deriveHealth(s)
	return reconcile(s, f.propose(s))
}

// deadWeight reports whether srv is a silent non-voter that is on its way to being pruned.
func deadWeight(srv *ServerState) bool {
	return pruneClass(srv) > 0 && !srv.voter() && !srv.HadVote && !srv.Answering && !srv.Superseded && !srv.Retired && !srv.claimsAddress()
}

// guessRun returns the removals of dead weight that the guard allows before anything else is due.
func (f *forecast) guessRun() (run []Step) {
	type removal struct {
		move
		due time.Time
	}
	s := f.state
	p := newPlanner(&s, f.propose(&s))
	var queue []removal
	for i := range s.Servers {
		// These two rules hold no less once others have gone.
		if m := (move{action: ActionRemove, server: &s.Servers[i]}); pruneClass(m.server) > 0 && p.minQuorum(m)+p.stillAnswering(m) == "" {
			end, _ := p.graceEnd(m)
			queue = append(queue, removal{m, later(s.Time, end)})
		}
	}
	slices.SortStableFunc(queue, func(a, b removal) int { return cmp.Or(a.due.Compare(b.due), pruningOrder(a.server, b.server)) })
	for _, r := range queue {
		s.Time = r.due
		if _, held := p.firstHold(r.move); held || !deadWeight(r.server) {
			break
		}
		p.forget(r.move)
		run = append(run, Step{Time: r.due, Action: ActionRemove, ID: r.server.ID, Reason: whyPruned(&s.Config, r.server)})
	}
	if len(run) < shortestLeap {
		return nil
	}
	others := f.state.without(run)
	horizon := f.plan(&others).deadline
	return slices.DeleteFunc(run, func(step Step) bool { return !horizon.IsZero() && step.Time.After(horizon) })
}

// without returns s as it is once the servers of some steps have gone.
func (s *State) without(steps []Step) State {
	gone := make(map[raft.ServerID]bool, len(steps))
	for _, step := range steps {
		gone[step.ID] = true
	}
	after := *s
	after.Servers = slices.DeleteFunc(slices.Clone(s.Servers), func(srv ServerState) bool { return gone[srv.ID] })
	return after
}
