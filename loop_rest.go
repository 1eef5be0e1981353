package autopilot

import "time"

// A loop with something amiss or under way makes a pass in each checkInterval. Otherwise it rests: the
// members' replies are watched for it, and it wakes only to look at the Delegate and at its own raft.

// idle reports whether only news or a deadline can change what the pass has found.
func (l *leadership) idle(o *observation) bool {
	return o.calm && o.state.Healthy && len(o.state.Blocked) == 0 && l.executor.idle(o) && l.publisher.shows(o)
}

// endOfRest comes a little after the leader's own raft is to be looked at, so that a poll of the Delegate
// at the default interval serves for both.
func (l *leadership) endOfRest(now time.Time) time.Time {
	c := &l.observer.state.Config
	return sooner(now.Add(max(c.pulseInterval()*5/4, c.checkInterval())), l.deadline, now)
}

// restsOn reports whether a loop that was woken for no news can do without a pass until wake.
func (l *leadership) restsOn(now, wake time.Time) bool {
	// Another Promoter may go by the time. So does the forgiving of flaps, which is in no hurry.
	const longest = 10 * time.Second
	due := !l.deadline.IsZero() && !now.Before(l.deadline) || !l.proposer.builtIn() || now.Sub(l.observer.state.Time) >= longest
	return !due && l.contacts.RestOn(now, wake) && l.observer.stillCalm(now)
}
