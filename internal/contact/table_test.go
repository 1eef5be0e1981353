package contact_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/contact"
)

const term = 3

var (
	limits = contact.Limits{Silence: 400 * time.Millisecond, Stall: time.Second, Trailing: 10, Interval: 100 * time.Millisecond}
	b      = contact.Endpoint{ID: "b", Address: "b:1"}
	c      = contact.Endpoint{ID: "c", Address: "c:1"}
)

// A leader has a Table of b and c, and 100 entries in its log.
type leader struct {
	*contact.Table
	lastIndex uint64
}

func leading(t *testing.T, test func(*testing.T, *leader)) {
	synctest.Test(t, func(t *testing.T) {
		l := &leader{contact.NewTable(term, limits), 100}
		l.SetMembers([]raft.Server{{ID: b.ID, Address: b.Address}, {ID: c.ID, Address: c.Address}})
		l.survey()
		test(t, l)
	})
}

func (l *leader) survey() contact.Survey { return l.Survey(time.Now(), l.lastIndex, limits) }
func (l *leader) ofB() contact.Facts     { return l.survey().Members[0] }

func (l *leader) reply(from contact.Endpoint, index uint64) {
	l.Report(from, contact.Reply{ID: from.ID, Term: term, LastIndex: index})
}

func (l *leader) woken() bool {
	select {
	case <-l.Changed():
		return true
	default:
		return false
	}
}

func TestVerdicts(t *testing.T) {
	for name, test := range map[string]struct {
		reply contact.Reply
		want  string
	}{
		"caught up":         {contact.Reply{Term: term, LastIndex: 90}, "responsive"},
		"behind":            {contact.Reply{Term: term, LastIndex: 89}, "lagging"},
		"in another term":   {contact.Reply{Term: term + 1, LastIndex: 100}, "lagging"},
		"loading":           {contact.Reply{Term: term, LastIndex: 100, Loading: true}, "lagging"},
		"slow to store":     {contact.Reply{Term: term, LastIndex: 99, StalledFor: limits.Stall - 1}, "responsive"},
		"stores nothing":    {contact.Reply{Term: term, LastIndex: 99, StalledFor: limits.Stall}, "stalled"},
		"with a backlog":    {contact.Reply{Term: term, LastIndex: 100, Backlogged: true}, "responsive"},
		"from an old cache": {contact.Reply{Term: term, LastIndex: 100, Age: limits.Silence}, "silent"},
		"from another":      {contact.Reply{ID: "x", Term: term, LastIndex: 100}, "silent"},
	} {
		leading(t, func(t *testing.T, l *leader) {
			l.Report(b, test.reply)
			_, latest := l.Latest(b, time.Now())
			assert.Equal(t, test.want, latest.String(), name)
			assert.Equal(t, test.want, l.ofB().Verdict.String(), name)
		})
	}
}

func TestNothingConfirmedIsLaggingEvenBehindAShortLog(t *testing.T) {
	leading(t, func(t *testing.T, l *leader) {
		l.lastIndex = 2
		l.reply(b, 0)
		assert.Equal(t, contact.Lagging, l.ofB().Verdict)
	})
}

func TestDeadlineIsWhenTheFirstTurnsSilent(t *testing.T) {
	leading(t, func(t *testing.T, l *leader) {
		assert.Zero(t, l.survey().Deadline)
		l.reply(b, 100)
		time.Sleep(time.Millisecond)
		l.reply(c, 100)

		time.Sleep(time.Until(l.survey().Deadline) - time.Nanosecond)
		assert.Equal(t, contact.Responsive, l.ofB().Verdict)
		time.Sleep(time.Nanosecond)
		s := l.survey()
		assert.Equal(t, contact.Silent, s.Members[0].Verdict)
		assert.Equal(t, time.Millisecond, time.Until(s.Deadline))
	})
}

func TestMemberThatKeepsUpWithHeavyWritesIsResponsive(t *testing.T) {
	leading(t, func(t *testing.T, l *leader) {
		for range 20 {
			time.Sleep(limits.Interval)
			l.lastIndex += 1000
			l.reply(b, l.lastIndex-min(l.lastIndex-100, 3000))
			l.reply(c, l.lastIndex-min(l.lastIndex-100, 5000))
			l.survey()
		}
		s := l.survey()
		assert.Equal(t, contact.Responsive, s.Members[0].Verdict, "it has what the leader had 300 ms ago")
		assert.Equal(t, contact.Lagging, s.Members[1].Verdict, "it has what the leader had 500 ms ago")
	})
}

func TestBreakBetweenTwoSurveysIsToldOnce(t *testing.T) {
	leading(t, func(t *testing.T, l *leader) {
		l.reply(b, 100)
		l.survey()
		l.reply(b, 100)
		assert.False(t, l.ofB().Interrupted)
		l.reply(b, 1)
		l.reply(b, 100)
		assert.True(t, l.ofB().Interrupted)
		assert.False(t, l.ofB().Interrupted)
		time.Sleep(limits.Silence)
		l.reply(b, 100)
		assert.True(t, l.ofB().Interrupted)
	})
}

func TestOnlyNewsWakesTheLoopUnlessItIsEager(t *testing.T) {
	leading(t, func(t *testing.T, l *leader) {
		l.reply(b, 100)
		assert.True(t, l.woken())
		l.reply(b, 100)
		assert.False(t, l.woken())
		l.SetEager(true)
		l.reply(b, 100)
		assert.True(t, l.woken())
		l.SetEager(false)
		for _, news := range []bool{true, false} {
			l.Report(b, contact.Reply{ID: "x"})
			assert.Equal(t, news, l.woken())
		}
	})
}

func TestUsurperIsForgottenInTimeOrWhenTheMemberReplies(t *testing.T) {
	leading(t, func(t *testing.T, l *leader) {
		l.Report(b, contact.Reply{ID: "x"})
		time.Sleep(3 * limits.Silence)
		assert.EqualValues(t, "x", l.ofB().Usurper)
		time.Sleep(limits.Silence)
		assert.Empty(t, l.ofB().Usurper)
		l.Report(b, contact.Reply{ID: "x"})
		l.reply(b, 100)
		assert.Empty(t, l.ofB().Usurper)
	})
}

func TestOneReplyWithoutAnIDMakesAllUnidentified(t *testing.T) {
	leading(t, func(t *testing.T, l *leader) {
		l.Report(b, contact.Reply{Loading: true}) // a snapshot on its way has no ID to give
		assert.True(t, l.survey().Identified)
		l.Report(b, contact.Reply{Term: term})
		l.reply(b, 100)
		assert.False(t, l.survey().Identified)
	})
}

func TestWhatIsHeardBelongsToOneAddress(t *testing.T) {
	leading(t, func(t *testing.T, l *leader) {
		d := contact.Endpoint{ID: "d", Address: "d:1"}
		l.reply(b, 100)
		l.reply(d, 100) // before the leader has seen it join
		l.SetMembers([]raft.Server{{ID: b.ID, Address: "b:2"}, {ID: d.ID, Address: d.Address}})
		s := l.survey()
		assert.Equal(t, contact.Silent, s.Members[0].Verdict)
		assert.Equal(t, contact.Responsive, s.Members[1].Verdict)
		heard, _ := l.Latest(b, time.Now())
		assert.Zero(t, heard, "the old address is forgotten")
	})
}
