package autopilot

import (
	"context"
	"slices"
	"time"

	"github.com/autopilot/autopilot/internal/signal"
)

// Standing returns what this server knows by itself. It works on any server, and without Run.
func (a *Autopilot) Standing() Standing { return observeStanding(a.raft, a.standing) }

// Steps returns the last 64 changes that this process made, oldest first, as State does. It works on
// any server, so it also has the transfer that ended this one's leadership.
func (a *Autopilot) Steps() []Step { return slices.Clone(a.memory.recentSteps()) }

// settle is how long a cause must last to be logged. Every new cluster's servers are empty at first.
const settle = 5 * time.Second

// logStanding tells of strangers, and of an election that an empty disk or a move holds up, until ctx ends.
func (a *Autopilot) logStanding(ctx context.Context) {
	var told Standing
	for {
		changed := a.standing.StandingChanged()
		s := a.Standing()
		for _, stranger := range s.Strangers {
			if !slices.Contains(told.Strangers, stranger) {
				a.log.Warn("a server of another cluster is there, and is ignored", "address", stranger.Address, "identity", stranger.Identity)
			}
		}
		told.Strangers = s.Strangers
		if s.Reason != "" && s.Reason != told.Reason && (s.Empty || len(s.EmptyVoters) > 0 || len(s.Unmet) > 0) {
			if signal.Sleep(ctx, settle) && a.Standing().Reason == s.Reason {
				a.log.Warn("no leader", "reason", s.Reason)
				told.Reason = s.Reason
			}
		} else if s.Reason == "" {
			told.Reason = ""
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}
