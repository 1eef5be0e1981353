package contact_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/contact"
)

// rounds has some members reply twice in each Interval.
func (l *leader) rounds(n int, from ...contact.Endpoint) {
	for range n {
		time.Sleep(limits.Interval / 2)
		for _, e := range from {
			l.reply(e, l.lastIndex)
		}
	}
	synctest.Wait()
}

func (l *leader) rest() bool {
	return l.Rest(time.Now(), l.survey().Deadline, time.Now().Add(time.Second))
}
func (l *leader) restsOn() bool { return l.StillResting(time.Now(), time.Now().Add(time.Second)) }

func TestWhatEndsARest(t *testing.T) {
	for name, event := range map[string]func(*leader){
		"a member that misses an Interval": func(l *leader) { l.rounds(2, b) },
		"a new index":                      func(l *leader) { l.reply(b, 101) },
		"a backlog":                        func(l *leader) { l.Report(b, contact.Reply{ID: b.ID, Term: term, LastIndex: 100, Backlogged: true}) },
		"another server's reply":           func(l *leader) { l.Report(b, contact.Reply{ID: "x"}) },
		"a new member":                     func(l *leader) { l.reply(contact.Endpoint{ID: "d", Address: "d:1"}, 100) },
	} {
		t.Run(name, func(t *testing.T) {
			leading(t, func(t *testing.T, l *leader) {
				l.rounds(1, b, c)
				l.woken()
				require.True(t, l.rest())
				l.rounds(100, b, c)
				require.False(t, l.woken())
				require.True(t, l.restsOn())
				assert.Equal(t, time.Now(), l.RanUntil(), "the replies show that this process runs")

				event(l)
				assert.True(t, l.woken())
				assert.False(t, l.restsOn())
			})
		})
	}
}

func TestNoRestBeginsOnAnOutdatedSurveyOrNearItsDeadline(t *testing.T) {
	leading(t, func(t *testing.T, l *leader) {
		l.rounds(1, b, c)
		deadline := l.survey().Deadline
		l.Report(b, contact.Reply{ID: b.ID, Term: term, LastIndex: 100, Backlogged: true})
		assert.False(t, l.Rest(time.Now(), deadline, time.Now().Add(time.Second)))

		l.rounds(5, b)
		assert.False(t, l.rest(), "c is about to be silent")
	})
}
