package autopilot

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/autopilot/autopilot/internal/backlog"
	"github.com/autopilot/autopilot/internal/raftops"
)

// A selfWatch is what a leader knows of its own disk, loop and FSM.
type selfWatch struct {
	ctx         context.Context // of the term
	gauge       *backlog.Gauge
	pulse       *raftops.Pulse
	standing    StandingMonitor
	disk        DiskMonitor
	silent      *atomic.Bool            // it has gone silent to give way
	unprotected *atomic.Pointer[string] // as the Monitor has reported it; never nil

	checksDisks bool

	lastIndex uint64
	pulsed    time.Time // when the Pulse was last taken
	excused   time.Time // until then, raft's loop had another reason to leave the Pulse waiting
	resumed   time.Time // when this process last stood still
}

// readSelf sets the leader's own facts, and those of the others that only it can ask for.
func (o *observer) readSelf(lastIndex uint64, othersKeepUp bool) {
	s, w := &o.state, &o.self
	strangers, unprotected := w.readStanding()
	s.Strangers = strangers
	leader := s.find(s.Leader)
	if leader == nil {
		return
	}
	if o.stoodStill {
		w.resumed = s.Time
	}
	asked, wrote := w.pulse.WaitingSince(), lastIndex != w.lastIndex
	hasAll := func(srv *ServerState) bool { return srv.LastIndex >= lastIndex }
	if wrote || !asked.IsZero() && !majorityOf(s, hasAll) {
		w.lastIndex, w.excused = lastIndex, s.Time
	}
	blocked := waited(asked, later(w.excused, w.resumed), s.Time)
	writing := waited(w.disk.WritingSince(), w.resumed, s.Time)

	leader.DiskHung = writing >= s.Config.stallThreshold()
	leader.Stalled = leader.DiskHung || blocked >= s.Config.stallThreshold()
	level := w.gauge.Level(w.ctx)
	leader.Backlogged, s.Busy = level != backlog.None, level == backlog.Moving && !othersKeepUp
	leader.Replaying, leader.Unprotected = leader.Backlogged && w.gauge.Replaying(), unprotected
	o.ailing = leader.Stalled || !leader.BackloggedSince.IsZero() || max(blocked, writing) >= s.Config.LastContactThreshold
	o.calm = !wrote && w.waitsForNothing()
	o.checkDisks(leader)
	o.takePulse(s.Time)
}

func (w *selfWatch) readStanding() (strangers []Stranger, unprotected string) {
	own := w.standing.Standing()
	return own.Strangers, cmp.Or(own.Unprotected, *w.unprotected.Load())
}

func (w *selfWatch) waitsForNothing() bool {
	return w.pulse.WaitingSince().IsZero() && w.disk.WritingSince().IsZero() && w.gauge.Idle() && !w.silent.Load()
}

// stillCalm is readSelf for a leader at rest. A change of raft's members is a write too.
func (o *observer) stillCalm(now time.Time) bool {
	w := &o.self
	if !o.calm || o.raft.LastIndex() != w.lastIndex || !w.waitsForNothing() {
		return false
	}
	strangers, unprotected := w.readStanding()
	if !slices.Equal(strangers, o.state.Strangers) || unprotected != o.state.find(o.state.Leader).Unprotected {
		return false
	}
	o.takePulse(now)
	return true
}

func (o *observer) takePulse(now time.Time) {
	if w := &o.self; now.Sub(later(w.pulsed, o.state.Elected)) >= o.state.Config.pulseInterval()*9/10 { // polls drift
		w.pulsed = now
		w.pulse.Take(o.raft)
	}
}

// pulseInterval is how often a leader looks at its own loop and disk, if nothing else makes it look.
func (c Config) pulseInterval() time.Duration { return c.stallThreshold() / 5 }

// checkDisks asks the others for a durable write, for as long as the leader might go silent.
func (o *observer) checkDisks(leader *ServerState) {
	w := &o.self
	_, barred := o.barredFromGivingWay()
	if leader.DiskHung && !barred {
		w.checksDisks = true
		w.disk.CheckDisks(o.state.Config.LastContactThreshold)
	} else if w.checksDisks {
		w.checksDisks = false
		w.disk.CheckDisks(0)
	}
}

// giveWayInterval keeps leadership from going round and round where whoever leads is slow.
const giveWayInterval = 10 * time.Minute

// barredFromGivingWay returns the Hold that would keep this leader from giving way.
func (o *observer) barredFromGivingWay() (Hold, bool) {
	h := Hold{Action: ActionResign, ID: o.state.Leader, Rule: RuleLeader}
	switch until := o.memory.lastGaveWay().Add(giveWayInterval); {
	case o.neverGivesWay:
		h.Reason = "the application has turned giving way off; transfer leadership by hand, or restart the leader"
	case o.state.Time.Before(until):
		h.Reason, h.Until = "it has given way within the last ten minutes, and does so no more often; if it still leads, restart it", until
	}
	return h, h.Reason != ""
}

// waited returns the time since a wait began, if one has, leaving out what came before from.
func waited(since, from, now time.Time) time.Duration {
	if since.IsZero() {
		return 0
	}
	return now.Sub(later(since, from))
}
