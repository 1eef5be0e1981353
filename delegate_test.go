package autopilot

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/call"
)

func TestPhasesOfARemoval(t *testing.T) {
	for name, test := range map[string]struct {
		events           []removalEvent
		phase            string
		leaving, hadVote bool
	}{
		"listed":                  {[]removalEvent{unlistCalled}, "unlisting", false, false},
		"no longer failed":        {[]removalEvent{unlistCalled, unlistOutdated}, "none", false, false},
		"a voter":                 {[]removalEvent{unlistCalled, demotionBegun}, "demoting", true, true},
		"a non-voter":             {[]removalEvent{leaveHookCalled}, "leave-hook", true, false},
		"past its hook":           {[]removalEvent{demotionBegun, leaveHookCalled, leaveHookSucceeded}, "ready", true, true},
		"listed again as failed":  {[]removalEvent{leaveHookCalled, leaveHookSucceeded, unlistCalled, unlistOutdated}, "ready", true, false},
		"promoted by other code":  {[]removalEvent{leaveHookCalled, leaveHookSucceeded, demotionBegun}, "demoting", true, true},
		"wanted after its hook":   {[]removalEvent{demotionBegun, leaveHookCalled, leaveHookSucceeded, wantedAgain}, "none", false, false},
		"removed before its hook": {[]removalEvent{demotionBegun, serverGone}, "none", false, false},
	} {
		var r removal
		for _, event := range test.events {
			r.handle(event)
		}
		assert.Equal(t, test.phase, r.phase.String(), name)
		assert.Equal(t, test.leaving, r.leaving(), name)
		assert.Equal(t, test.hadVote, r.hadVote, name)
	}
}

func TestServerThatIsWantedAgainIsLeavingUntilItsHookHasStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r removal
		runner := call.NewRunner(t.Context(), new(call.Group))
		r.handle(leaveHookCalled)
		r.leave.Start(runner, func(ctx context.Context) error { <-ctx.Done(); return nil }, func() {})
		r.handle(wantedAgain)
		assert.Equal(t, "cancelling", r.phase.String())
		assert.True(t, r.leaving())

		(<-runner.Results())()
		r.handle(wantedAgain)
		assert.True(t, r.idle())
	})
}
