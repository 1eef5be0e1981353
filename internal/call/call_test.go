package call_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/call"
)

var errNoSpace = errors.New("no space")

// loop runs a test in virtual time. The test is the loop, and takes in one result with next.
func loop(t *testing.T, test func(t *testing.T, r *call.Runner, next func())) {
	synctest.Test(t, func(t *testing.T) {
		r := call.NewRunner(t.Context(), new(call.Group))
		test(t, r, func() { (<-r.Results())() })
	})
}

func returning(err error) func(context.Context) error {
	return func(context.Context) error { return err }
}

func TestCallbackIsRepeatedLessAndLessOften(t *testing.T) {
	loop(t, func(t *testing.T, r *call.Runner, next func()) {
		var (
			c     call.Callback
			waits []float64
		)
		for range 8 {
			c.Start(r, returning(errNoSpace), func() { waits = append(waits, time.Until(c.Until).Seconds()) })
			assert.Equal(t, call.Running, c.Phase())
			next()
			assert.Equal(t, call.Failed, c.Phase())
			assert.True(t, c.Waiting(time.Now()))
			time.Sleep(time.Until(c.Until))
			assert.False(t, c.Waiting(time.Now()))
		}
		assert.Equal(t, []float64{1, 2, 4, 8, 16, 32, 60, 60}, waits)
		assert.Equal(t, "no space", c.Cause)
	})
}

func TestRejectedSuccessGoesOnBackingOff(t *testing.T) {
	loop(t, func(t *testing.T, r *call.Runner, next func()) {
		var c call.Callback
		for _, want := range []time.Duration{time.Second, 2 * time.Second} {
			c.Start(r, returning(nil), func() {})
			next()
			assert.Equal(t, call.Succeeded, c.Phase())
			c.Reject(errNoSpace)
			assert.Equal(t, call.Failed, c.Phase())
			assert.Equal(t, want, time.Until(c.Until))
		}
		c.Drop()
		assert.Equal(t, call.Idle, c.Phase())
		assert.Zero(t, c.Backoff)
	})
}

func TestDroppedCallbackIsBusyUntilItReturns(t *testing.T) {
	loop(t, func(t *testing.T, r *call.Runner, next func()) {
		var c call.Callback
		c.Start(r, func(ctx context.Context) error {
			<-ctx.Done()
			time.Sleep(time.Hour)
			return nil
		}, func() { t.Error("the result of a dropped call was taken in") })
		synctest.Wait()
		c.Drop()
		assert.Equal(t, call.Stopping, c.Phase())
		assert.True(t, c.Busy())
		started := c.Started()
		next()
		assert.Equal(t, time.Hour, time.Since(started))
		assert.Equal(t, call.Idle, c.Phase())
	})
}

func TestSuccessThatIsDroppedOnItsWayToTheLoopDoesNotCount(t *testing.T) {
	loop(t, func(t *testing.T, r *call.Runner, next func()) {
		var c call.Callback
		c.Start(r, returning(nil), func() {})
		synctest.Wait()
		c.Drop()
		next()
		assert.Equal(t, call.Idle, c.Phase())
	})
}

func TestBoundedGivesUpOnACallThatIgnoresItsContext(t *testing.T) {
	loop(t, func(t *testing.T, r *call.Runner, _ func()) {
		answerAfter := func(d time.Duration) error {
			return r.CallWithTimeout(t.Context(), func(context.Context) error { time.Sleep(d); return errNoSpace })
		}
		require.ErrorIs(t, answerAfter(9*time.Second), errNoSpace)
		require.EqualError(t, answerAfter(11*time.Second), "no answer within 10s")
		time.Sleep(time.Second)
	})
}

func TestNothingIsCalledOrLeftWaitingOnceTheLoopHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, end := context.WithCancel(t.Context())
		group := new(call.Group)
		r := call.NewRunner(ctx, group)
		end()
		late := func(context.Context) error { t.Error("a call began"); return errNoSpace }
		new(call.Callback).Start(r, late, func() {})
		require.ErrorIs(t, r.CallWithTimeout(ctx, late), context.Canceled)
		group.Wait()
	})
}

func TestDrainWaitsAMomentAndNoLonger(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var group call.Group
		for takes, want := range map[time.Duration]time.Duration{time.Millisecond: time.Millisecond, time.Hour: 25 * time.Millisecond} {
			began := time.Now()
			group.Go(func() { time.Sleep(takes) })
			group.Drain()
			assert.Equal(t, want, time.Since(began))
			group.Wait()
			synctest.Wait()
		}
	})
}

func TestPaceThatBeginsBeyondItsLimitStaysThere(t *testing.T) {
	assert.Equal(t, time.Hour, call.Pace{First: time.Hour, Limit: time.Minute}.Doubled(3))
	assert.Equal(t, time.Minute, call.DefaultPace.Doubled(1000))
}

func TestPhasesHaveNames(t *testing.T) {
	var names []string
	for p := call.Idle; p <= call.Failed; p++ {
		names = append(names, p.String())
	}
	assert.Equal(t, []string{"idle", "running", "stopping", "succeeded", "failed"}, names)
}
