//go:build unix

package operator_test

import (
	"flag"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/browser"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

var screenshots = flag.String("screenshots", "", "a folder for pictures of the status page")

func TestPageShowsStallsAndBacklogs(t *testing.T) {
	program := browser.Find(t)
	l := start(t, guarded, cluster.Servers("a", "b", "c", "d", "e")...)
	l.List.Configure(func(c *autopilot.Config) { c.StallThreshold, c.Paused = time.Second, true })
	b := browser.Open(t, program, l.Of("b").URL+"/ui")
	b.Resize(1000)
	l.StickFSM("b")
	l.FillDisk("c")
	for range 3 { // each in a batch of its own, as the one that an FSM is stuck on does not show
		require.NoError(t, l.Apply(nil))
		require.Eventually(t, func() bool { return l.Node("b").Raft.AppliedIndex() >= l.Node("a").Raft.CommitIndex() }, time.Minute, time.Millisecond)
	}
	b.Shows("backlogged for", "its FSM has had a backlog", "it is stalled: it answers", "unresponsive for")
	l.HangDisk("a")
	l.Node("a").Raft.Apply(nil, 0)
	b.Shows("The leader is stalled", "disk hung", "resign a")
	b.Photograph(*screenshots, "stalled")
}

func TestPageAgreesWithItself(t *testing.T) {
	program := browser.Find(t)
	l := start(t, guarded, cluster.Servers("n1", "n10", "n2", "n3")...)
	b := browser.Open(t, program, l.Of("n3").URL+"/ui")
	b.Resize(1000)
	b.Shows("● live", "of 4 members")
	assert.Equal(t, "n1,n2,n3,n10", b.Eval(`[...document.querySelectorAll(".server h3")].map(h => h.textContent)`))

	b.Eval(`getSelection().selectAllChildren(document.querySelector("[data-key=n2] h3"))`)
	l.List.Configure(func(c *autopilot.Config) { c.Paused, c.Drained = true, []raft.ServerID{"n10", "n2"} })
	l.List.Set(autopilot.Server{ID: "n0", Address: "n0:1"})
	seen := b.Shows("✓ Healthy", "of 4 members; 1 more listed", "… it is not in raft's configuration", "drainingvoter")
	assert.NotRegexp(t, "unhealthy|drained", seen.Present)
	b.Shows("promote n0", "The autopilot is taken to be resumed now")
	assert.Equal(t, "n2", b.Eval("getSelection()"), "a section and a card have come before it, and its own card has changed")

	l.List.Drop("n0")
	l.List.Configure(func(c *autopilot.Config) { c.Paused = false })
	b.Shows("drainednon-voter", "drainedvoter", "it keeps its vote, as no server can take it")
	b.Photograph(*screenshots, "drained")

	l.List.Configure(func(c *autopilot.Config) {
		c.Drained, c.Retired = nil, []raft.ServerID{"n9"}
		c.Reserved = []autopilot.Reservation{{ID: "n2", Until: time.Now().Add(time.Hour), Holder: "deploy"}}
	})
	b.Shows("n2reserved", "it may be stopped by deploy; that ends in 59 min", "Retired, and kept out: n9")
	l.List.Configure(func(c *autopilot.Config) { c.Paused, c.Retired, c.MinQuorum = true, []raft.ServerID{"n10"}, 5 })
	b.Shows("n10retiring", "! Healthy, at risk", "Risk: Too few voters")
	b.Photograph(*screenshots, "reserved")

	l.List.Configure(func(c *autopilot.Config) { c.Paused, c.Retired, c.Reserved, c.MinQuorum = false, nil, nil, 3 })
	l.List.SetStatus(autopilot.StatusLeft, "n3")
	seen = b.Shows("✕ No longer a member", "This server has been removed from the cluster", "it is listed as left")
	assert.NotRegexp(t, "(?i)no leader|to elect", seen.Present)
	b.Photograph(*screenshots, "removed")
}

func TestPageFollowsTheCluster(t *testing.T) {
	program := browser.Find(t)
	inZone := func(s autopilot.Server, version string) autopilot.Server {
		s.Version, s.Tags = version, map[string]string{"zone": string(s.ID[:1])}
		return s
	}
	l := start(t, guarded, cluster.Servers("a1", "b1", "c1")...)
	l.List.Configure(func(c *autopilot.Config) { c.ZoneTag, c.UpgradeMigration = "zone", true })
	for _, n := range l.Nodes() {
		l.List.Edit(n.ID, func(s *autopilot.Server) { *s = inZone(*s, "1.9.0") })
	}
	for _, s := range cluster.Servers("a2", "b2", "c2") {
		l.Add(inZone(s, "1.9.0"))
	}
	l.Add(inZone(autopilot.Server{ID: "c3", ReadReplica: true}, "1.9.0"))
	b := browser.Open(t, program, l.Of("b1").URL+"/ui")
	b.Resize(1000)
	b.Shows("✓ Healthy", "of 7 members", "Can lose 1", "or 4 one by one", "standby", "● live")
	b.Photograph(*screenshots, "healthy")

	choose := func(choice string) {
		b.Eval(fmt.Sprintf(`(s => (s.value = %q, s.dispatchEvent(new Event("change"))))(document.querySelector("select"))`, choice))
	}
	choose("if the zone a stops")
	b.Shows("nowelection", "which of b1, c1 wins; what follows is if b1 does", "elected + 5 min 0 sremove a", "If c1 wins: demote a1, ",
		"In the end, if b1 wins, b1 leads", "Risk in the end: losing the zone", "The Delegate is taken to list a1, a2 as failed")
	assert.Equal(t, "if the zone a stops", b.Eval(`document.querySelector("select").value`), "the choice outlasts a redraw")
	b.Photograph(*screenshots, "forecast")
	choose("")
	b.Shows("No step follows")

	l.Kill("c1", "c2")
	l.List.SetStatus(autopilot.StatusFailed, "c1", "c2")
	b.Shows("✕ 2 unhealthy", "✕ lost", "voter, on loan", "demote c1", "remove c2", "less than DeadServerThreshold (5m0s)")
	b.Shows("In the end a1 leads, the voters are a1, ", "it has failed: it has been silent for DeadServerThreshold (5m0s)")
	b.Shows("Risk: A zone is down", "Risk: One zone holds the quorum")
	assert.Contains(t, b.Eval(`document.getElementById("cluster").firstChild.textContent`), "Risk: ", "risks lead the page")
	for _, scheme := range []string{"dark", "light"} {
		b.Prefer(scheme)
		assert.Empty(t, b.FaintTexts(), scheme)
		b.Photograph(*screenshots, "lost-zone-"+scheme)
	}
	b.Resize(360)
	assert.Equal(t, "360", b.Eval("document.documentElement.scrollWidth"), "it fits a phone")
	b.Photograph(*screenshots, "phone")
	b.Resize(1000)

	require.NoError(t, l.Leader().Autopilot.Transfer(t.Context(), "b1"))
	seen := b.Shows("b1leads", "s, counted from the election", "(5m0s), counted from this leader's election")
	assert.NotContains(t, seen.Present, "not-stable")
	require.NoError(t, l.Leader().Autopilot.Transfer(t.Context(), "a1"))

	l.Restart("c1")
	l.List.SetStatus(autopilot.StatusAlive, "c1")
	l.List.SetStatus(autopilot.StatusLeft, "c2")
	l.WaitForVoters(time.Minute, "a1", "b1", "c1")
	l.List.Configure(func(c *autopilot.Config) { c.Paused = true })
	l.List.Edit("b2", func(s *autopilot.Server) { s.Version = "1.10.0" })
	seen = b.Shows("Upgrade to 1.10.0", "await-new-voters", "0 of 3 votes moved", "Paused")
	assert.NotContains(t, seen.Present, "one by one", "no standby steps in while it is paused")
	l.List.Configure(func(c *autopilot.Config) { c.Drained = []raft.ServerID{"b2"} })
	b.Shows("the new version has 1 healthy server, 1 of them draining")
	b.Photograph(*screenshots, "upgrade")

	const markup = `<img src=x onerror="document.title='run'">`
	l.List.Set(autopilot.Server{ID: markup, Address: markup, Version: markup, Tags: map[string]string{"zone": markup}})
	b.Shows("zone " + markup)
	assert.Equal(t, "0", b.Eval("document.images.length"))
	l.List.Drop(markup)

	discovery, err := l.Node("b1").Monitor.Discovery(raft.Server{ID: "b1", Address: l.Node("b1").Address})
	require.NoError(t, err)
	discovery.AddStranger(autopilot.Stranger{Address: "x:1", Identity: markup})
	b.Shows("Strangers", "x:1", "of the cluster "+markup)

	l.Kill("a1", "c1")
	l.Stop("a1")
	b.Shows("No leader", "This server's raft configuration", "s old", "This server, b1", "last entry", "it cannot reach a1, c1", "✕ unreachable")
	assert.Contains(t, b.Eval(`document.getElementById("notices").textContent`), "of the cluster "+markup)
	assert.Equal(t, "0", b.Eval("document.images.length"))
	b.Photograph(*screenshots, "no-leader")
	l.Stop("b1")
	b.Shows("Lost contact with this server")
}

func TestPageAsksForTheToken(t *testing.T) {
	program := browser.Find(t)
	l := start(t, operator.Options{Token: token, Authorize: func(_ *http.Request, given string, _ bool) bool { return given == token }})
	b := browser.Open(t, program, l.Of("b").URL+"/ui")
	enter := func(text string) {
		b.Eval(fmt.Sprintf(`document.querySelector("input").value = %q, document.querySelector("form button").click()`, text))
	}
	assert.NotContains(t, b.Shows("A token is needed").All, "voter")
	enter("wrong")
	b.Shows("does not accept the token")
	enter(" " + token + " ")
	b.Shows("● live", "of 3 members", "a leads")
	b.Eval("document.body.replaceChildren(), location.reload()")
	b.Shows("● live")
	assert.NotContains(t, b.Eval("location.href + document.cookie + JSON.stringify(localStorage)"), token)
}
