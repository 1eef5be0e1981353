package call

import "time"

// A Pace is a wait that doubles each time, up to a limit.
type Pace struct{ First, Limit time.Duration }

// DefaultPace is the Pace for what does no harm by failing.
var DefaultPace = Pace{First: time.Second, Limit: time.Minute}

// Doubled returns First doubled n times. A First beyond the Limit stays as it is.
func (p Pace) Doubled(n int) time.Duration {
	d := p.First
	for ; n > 0 && d < p.Limit; n-- {
		d = min(2*d, p.Limit)
	}
	return d
}

// A Backoff spaces out the tries at something that fails. Its zero value has not failed.
type Backoff struct {
	Failures int
	Cause    string    // of the last
	Until    time.Time // when the next try is due
}

// Fail records a failure.
func (b *Backoff) Fail(err error, now time.Time, pace Pace) {
	b.Cause, b.Until = err.Error(), now.Add(pace.Doubled(b.Failures))
	b.Failures++
}

// Waiting reports whether it is too early for the next try.
func (b Backoff) Waiting(now time.Time) bool { return now.Before(b.Until) }
