//go:build unix

package operator_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/browser"
	"github.com/autopilot/autopilot/testing/cluster"
)

// openAtTheEnd opens b's page on a cluster with a countdown, and scrolls to its end. The server in the countdown is
// off the list, as that for one that has only failed is not shown for a moment after the leader's process stood still.
func openAtTheEnd(t *testing.T, l live, program string) *browser.Window {
	l.List.Configure(func(c *autopilot.Config) { c.StaleGrace = 5 * time.Minute })
	l.Add(autopilot.Server{ID: "d", ReadReplica: true})
	l.Wait(time.Minute, func(s autopilot.State) bool { d, _ := s.Server("d"); return d.Healthy })
	l.Kill("d")
	l.List.Drop("d")
	b := browser.Open(t, program, l.Of("b").URL+"/ui")
	b.Resize(1000)
	b.Shows("● live", "remove d", "ends in 4 min", "silent for ")
	assert.NotEqual(t, "0", b.Eval("scrollTo(0, 1e6), scrollY"))
	return b
}

func TestPageWhenTheLeaderHangs(t *testing.T) {
	program := browser.Find(t)
	// However busy the machine is, a stays the leader: it alone votes, and b does not give up on it.
	l := start(t, guarded, cluster.Servers("a")...)
	follower := l.Add(autopilot.Server{ID: "b", ReadReplica: true})
	patient := follower.Raft.ReloadableConfig()
	patient.HeartbeatTimeout, patient.ElectionTimeout = time.Minute, time.Minute
	require.NoError(t, follower.Raft.ReloadConfig(patient))
	l.Start(follower)
	b := openAtTheEnd(t, l, program)

	l.Hang("a")
	seen := b.Shows("Waiting for an answer", "s old") // before any request has failed
	assert.Regexp(t, `✕ .* \d s old`, seen.Header)

	seen = b.Shows(`The leader "a" cannot be reached: it does not answer`, "it knows of a leader")
	assert.Regexp(t, `✕ No word from the leader .* \d+ s old`, seen.Header)
	assert.NotRegexp(t, `● live|Lost contact|ends in|silent for \d|✓`, seen.Present)
	assert.Regexp(t, `was to end at \d\d:\d\d:\d\d`, seen.Present)
	b.Photograph(*screenshots, "hung-leader")

	l.Mend("a")
	b.Shows("● live", "ends in 4 min")
}

func TestPageWhenTheLeaderIsKilled(t *testing.T) {
	program := browser.Find(t)
	l := start(t, guarded)
	b := openAtTheEnd(t, l, program)
	l.Kill("a", "c")
	l.Stop("a")
	assert.NotRegexp(t, `● live|Lost contact|ends in|✓`, b.Shows("s old").Present)
	b.Eval(`window.said = []; new MutationObserver(changes => said.push(...changes.flatMap(c => [...c.addedNodes].map(n => n.textContent)), ...changes.filter(c => c.type === "characterData")))
		.observe(document.querySelector("[role=alert]"), {subtree: true, childList: true, characterData: true})`)

	seen := b.Shows("This server, b", "2 of 3 voters, to elect a leader", "it cannot reach a, c", "✕ unreachable")
	assert.Regexp(t, `✕ No leader .* \d+ s old`, seen.Header)
	eventually(t, func() bool { return b.Look().Header != seen.Header })
	assert.Contains(t, []string{"", "✕ No leader"}, b.Eval("said"), "a screen reader is told once, and not of the age")
	assert.Equal(t, "✕ No leader", b.Eval(`document.querySelector("[role=alert]").textContent`))
	for _, scheme := range []string{"dark", "light"} {
		b.Prefer(scheme)
		assert.Empty(t, b.FaintTexts(), scheme)
		b.Photograph(*screenshots, "killed-leader-"+scheme)
	}

	l.Stop("b")
	assert.Regexp(t, `✕ Lost contact .* \d+ s old`, b.Shows("Lost contact with this server").Header)
}
