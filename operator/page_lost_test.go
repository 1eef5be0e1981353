//go:build unix

package operator_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot"
)

// header returns the text of the header, if it is in sight.
func (b *browser) header() string {
	return b.eval(`(h => h.getBoundingClientRect().top === 0 ? h.textContent : "out of sight")(document.querySelector("header"))`)
}

// text is what the page says of the present, which is all but the history.
func (b *browser) text() string {
	return b.eval(`[...document.querySelectorAll("body > :not(main), main > :not(#past)")].map(e => e.textContent).join("")`)
}

// openAtTheEnd opens b's page on a cluster with a countdown, and scrolls to its end.
func openAtTheEnd(t *testing.T) (live, *browser) {
	program := findBrowser(t)
	l := start(t, guarded)
	l.Add(autopilot.Server{ID: "d", ReadReplica: true})
	l.Wait(time.Minute, func(s autopilot.State) bool { return len(s.With(autopilot.NonVoter)) == 1 })
	l.Kill("d")
	b := openBrowser(t, program, l.Of("b").URL+"/ui")
	b.resize(1000)
	b.shows("● live", "remove d", "ends in 4 min")
	assert.NotEqual(t, "0", b.eval("scrollTo(0, 1e6), scrollY"))
	return l, b
}

func TestPageWhenTheLeaderHangs(t *testing.T) {
	l, b := openAtTheEnd(t)
	l.Hang("a")
	b.shows("Waiting for an answer", "s old") // before any request has failed
	assert.Regexp(t, `✕ .* \d s old`, b.header())

	b.shows(`The leader "a" cannot be reached: it does not answer`, "it knows of a leader")
	assert.Regexp(t, `✕ No word from the leader .* \d+ s old`, b.header())
	assert.NotRegexp(t, `● live|Lost contact|ends in|silent for \d|✓`, b.text())
	assert.Regexp(t, `was to end at \d\d:\d\d:\d\d`, b.text())
	b.photograph(*screenshots, "hung-leader")

	l.Mend("a")
	b.shows("● live", "ends in 4 min")
}

func TestPageWhenTheLeaderIsKilled(t *testing.T) {
	l, b := openAtTheEnd(t)
	l.Kill("a", "c")
	l.Stop("a")
	b.shows("s old")
	assert.NotRegexp(t, `● live|Lost contact|ends in|✓`, b.text())
	b.eval(`window.said = []; new MutationObserver(changes => said.push(...changes.flatMap(c => [...c.addedNodes].map(n => n.textContent)), ...changes.filter(c => c.type === "characterData")))
		.observe(document.querySelector("[role=alert]"), {subtree: true, childList: true, characterData: true})`)

	b.shows("This server, b", "2 of 3 voters, to elect a leader", "it cannot reach a, c", "✕ unreachable")
	assert.Regexp(t, `✕ No leader .* \d+ s old`, b.header())
	was := b.header()
	eventually(t, func() bool { return b.header() != was })
	assert.Contains(t, []string{"", "✕ No leader"}, b.eval("said"), "a screen reader is told once, and not of the age")
	assert.Equal(t, "✕ No leader", b.eval(`document.querySelector("[role=alert]").textContent`))
	for _, scheme := range []string{"dark", "light"} {
		b.prefer(scheme)
		assert.Empty(t, b.faintTexts(), scheme)
		b.photograph(*screenshots, "killed-leader-"+scheme)
	}

	l.Stop("b")
	b.shows("Lost contact with this server")
	assert.Regexp(t, `✕ Lost contact .* \d+ s old`, b.header())
}
