package autopilot

import "time"

// A loop with something amiss or under way makes a pass in each checkInterval. Otherwise it rests: the
// members' replies are watched for it, and it wakes only to look at the Delegate and at its own raft.

// idle reports whether only news or a deadline can change what the pass has found.
func (l *leadership) idle(o *observation) bool {
	return o.calm && o.state.Healthy && len(o.state.Blocked) == 0 && l.executor.idle() && l.publisher.shows(o)
}

// endOfRest comes a little after the leader's own raft is to be looked at, so that a poll of the Delegate
// at the default interval serves for both.
func (l *leadership) endOfRest(now time.Time) time.Time {
	c := &l.observer.state.Config
	return sooner(now.Add(max(c.pulseInterval()*5/4, c.checkInterval())), l.deadline, now)
}

// restOn reports whether a loop that has been woken can do without a pass, and until when.
func (l *leadership) restOn(now time.Time) (wake time.Time, rests bool) {
	// Another Promoter may go by the time. So does the forgiving of flaps, which is in no hurry.
	const longest = 10 * time.Second
	due := !l.deadline.IsZero() && !now.Before(l.deadline) || !l.proposer.builtIn() || now.Sub(l.observer.state.Time) >= longest
	wake = l.endOfRest(now)
	return wake, !due && l.executor.idle() && l.contacts.RestOn(now, wake) && l.observer.nothingNew(now)
}
