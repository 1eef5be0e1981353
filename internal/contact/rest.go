package contact

import (
	"time"

	"github.com/autopilot/autopilot/internal/signal"
)

// A rest is a time without Surveys. It lasts while every member replies in each Limits.Interval, and says
// what it said before. Each such round also shows that this process runs, which the Surveys would have.
type rest struct {
	on       bool
	news     bool // some reply since the last Survey has differed from the one before
	alarm    *time.Timer
	round    uint64    // counts them, so that an entry can tell whether it has replied in this one
	left     int       // members that have not
	ranUntil time.Time // when the last round ended
}

// Rest has Changed tell of any reply that has news or is overdue, until the next Survey. No Survey is
// needed before wake to find that a member is silent. It reports false if there is news already, or
// the last Survey's deadline is too near.
func (t *Table) Rest(now, deadline, wake time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.ordered) == 0 {
		t.rest.on, t.rest.ranUntil = true, wake // nothing shows otherwise, and there is nobody to misjudge
		return true
	}
	if t.rest.news || deadline.Sub(now) < 2*t.limits.Interval {
		return false
	}
	if t.rest.alarm == nil {
		t.rest.alarm = time.AfterFunc(t.limits.Interval, func() { signal.Poke(t.changed) })
	}
	t.rest.on = true
	t.beginRound(now)
	return true
}

// StillResting reports whether a Rest still holds, which it then may until wake.
func (t *Table) StillResting(now, wake time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.rest.on || t.rest.news || now.Sub(t.rest.ranUntil) >= t.limits.Interval {
		return false
	}
	if len(t.ordered) == 0 {
		t.rest.ranUntil = wake
	}
	return true
}

// RanUntil returns until when this process is taken to have run without a break since the last Survey, or
// zero if there has been no Rest.
func (t *Table) RanUntil() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.rest.ranUntil
}

func (t *Table) beginRound(now time.Time) {
	t.rest.round, t.rest.left, t.rest.ranUntil = t.rest.round+1, len(t.ordered), now
	t.rest.alarm.Reset(t.limits.Interval)
}

// countReply is told of a reply before its entry has it.
func (t *Table) countReply(e *entry, reply Reply, now time.Time) {
	t.rest.news = t.rest.news || reply != e.Reply || reply.Age > 0 || !e.member
	if !t.rest.on {
		return
	}
	if t.rest.news || now.Sub(t.rest.ranUntil) > t.limits.Interval {
		t.endRest()
		signal.Poke(t.changed)
		return
	}
	if e.round != t.rest.round {
		e.round, t.rest.left = t.rest.round, t.rest.left-1
		if t.rest.left == 0 {
			t.beginRound(now)
		}
	}
}

func (t *Table) endRest() {
	t.rest.on = false
	if t.rest.alarm != nil {
		t.rest.alarm.Stop()
	}
}
