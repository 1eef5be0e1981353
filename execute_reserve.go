package autopilot

import (
	"context"
	"fmt"
	"time"
)

// reserve stores a Reservation where another attempt would go to raft. So no step is under way
// meanwhile, and the next one reads a Config that has it.
func (e *executor) reserve(s *State, step Step, req *request) {
	e.enter(attemptSubmitted, s.Time)
	if !e.upToDate(s) {
		e.enter(attemptIdle, s.Time)
		return
	}
	judged := s.Config.Reserved
	e.runner.Go(func(ctx context.Context) {
		err := e.runner.Bounded(ctx, func(ctx context.Context) error { return req.keep(ctx, judged) })
		e.reader.ask()
		switch {
		case err == nil:
			e.log.Info("reserved", "id", step.ID, "holder", req.holder, "reason", step.Reason)
		case ctx.Err() != nil:
			err = fmt.Errorf("reserve %q: %w", step.ID, errOutcomeUnknown)
		default:
			err = fmt.Errorf("reserve %q: %w", step.ID, err)
		}
		req.answer(err)
		e.runner.Post(func() { e.enter(attemptIdle, time.Now()) })
	})
}
