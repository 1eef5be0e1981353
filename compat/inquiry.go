package autopilot

import (
	"context"
	"time"
)

// An inquiry takes the samples of one trial, one at a time and without waiting for any. They have
// less time than the sampler's, so the core is not told of them.
type inquiry struct {
	a       *Autopilot
	answers chan *round

	busy  bool
	pause time.Duration
	next  time.Time
}

// A round is a sample that an inquiry has taken. A slow one was cut short, so a server that it lacks may be up.
type round struct {
	*sample
	began time.Time
}

// roundLimit ends a round that waits for a lost server early enough to tell of that within patience.
const roundLimit = patience * 3 / 4

func (a *Autopilot) newInquiry() *inquiry { return &inquiry{a: a, answers: make(chan *round, 1)} }

// ask begins a round if one is due. It goes by the last list and Config, where Start keeps those current.
func (q *inquiry) ask(ctx context.Context) {
	if q.busy || time.Now().Before(q.next) {
		return
	}
	a, first := q.a, q.next.IsZero()
	q.busy = true
	if first {
		a.core.Refresh() // a later round may have the newer list
	}
	go func() {
		if status, _ := a.IsRunning(); first && status != Running {
			a.read() // after an error the last ones stand
		}
		r := &round{sample: new(sample), began: time.Now()}
		if config, list := a.config.Load(), a.list.Load(); config != nil && list != nil && ctx.Err() == nil {
			r.sample = a.takeSample(ctx, config, list, roundLimit)
		}
		q.answers <- r
	}()
}

// answered must follow each round that is taken from answers.
func (q *inquiry) answered() {
	q.busy, q.pause = false, min(max(2*q.pause, 5*time.Millisecond), patience/4)
	q.next = time.Now().Add(q.pause)
}

// recentSample returns the sampler's last, unless FetchServerStats has not answered for long.
func (a *Autopilot) recentSample() *sample {
	s := a.sampler.sample.Load()
	if s == nil || time.Since(s.at) >= max(a.silenceLimit(a.config.Load()), storeLimit) {
		return nil
	}
	return s
}
