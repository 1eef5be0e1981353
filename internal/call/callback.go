package call

import (
	"context"
	"time"
)

// Phase is how far a Callback has come.
//
//	Idle ──Start──▶ Running ──returns──▶ Succeeded or Failed ──Start──▶ Running
//	                Running ──Drop─────▶ Stopping ──returns──▶ Idle
//	                                     Succeeded or Failed ──Drop───▶ Idle
type Phase uint8

// The phases.
const (
	Idle Phase = iota
	Running
	Stopping // its context is cancelled, and it has yet to return
	Succeeded
	Failed
)

func (p Phase) String() string {
	return [...]string{"idle", "running", "stopping", "succeeded", "failed"}[p]
}

// A Callback is a call that something waits for, and that is repeated until it succeeds. Its zero
// value is Idle. Only the loop may use it, and it must not be copied while it is Busy.
type Callback struct {
	Backoff
	phase   Phase
	started time.Time
	cancel  context.CancelFunc
}

// Phase returns how far it has come.
func (c *Callback) Phase() Phase { return c.phase }

// Busy reports whether the application is still in the call, wanted or not.
func (c *Callback) Busy() bool { return c.phase == Running || c.phase == Stopping }

// Started returns when the latest call began.
func (c *Callback) Started() time.Time { return c.started }

// Start calls f off the loop, with no time limit. Unless the Callback is dropped meanwhile, the loop
// then takes in the result and calls returned. The Callback must not be Busy.
func (c *Callback) Start(r *Runner, f func(context.Context) error, returned func()) {
	ctx, cancel := context.WithCancel(r.ctx)
	c.phase, c.started, c.cancel = Running, time.Now(), cancel
	r.group.Go(func() {
		defer cancel()
		err := ctx.Err()
		if err == nil {
			err = f(ctx)
		}
		r.Post(func() {
			switch {
			case c.phase == Stopping || r.ctx.Err() != nil:
				*c = Callback{}
				return
			case err != nil:
				c.Reject(err)
			default:
				c.phase = Succeeded // its failures still count, as it may yet be rejected
			}
			returned()
		})
	})
}

// Reject makes it Failed. That is also the end of a success that turns out to have had no effect.
func (c *Callback) Reject(err error) {
	c.phase = Failed
	c.Fail(err, time.Now(), DefaultPace)
}

// Drop forgets it. One that is running is told to stop, and stays Busy until it has.
func (c *Callback) Drop() {
	if !c.Busy() {
		*c = Callback{}
		return
	}
	c.phase = Stopping
	c.cancel()
}
