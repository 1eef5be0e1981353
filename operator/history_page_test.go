//go:build unix

package operator_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/browser"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestPageShowsTheHistoryWithoutAQuorum(t *testing.T) {
	program := browser.Find(t)
	const markup = `<img src=x onerror="document.title='run'">`
	l := start(t, operator.Options{Authorize: func(r *http.Request, _ string, _ bool) bool {
		operator.NameCaller(r, markup)
		return true
	}}, cluster.Servers("a", "b", "c")...)
	for range 15 {
		require.NoError(t, l.client("a").Pause(t.Context()))
		require.NoError(t, l.client("a").Resume(t.Context()))
	}
	b := browser.Open(t, program, l.Of("b").URL+"/ui")
	b.Resize(1000)
	l.Kill("c")
	b.Shows("the autopilot is resumed", "asked by "+markup, "c is unhealthy", "the risk no-tolerance begins", "Show older events")
	assert.Equal(t, "0", b.Eval("document.images.length"))
	assert.Equal(t, "History", b.Eval(`document.querySelector("header a[href='#past']").textContent`))
	const unfolded = `document.querySelector("#past details").open`
	assert.Equal(t, "false", b.Eval(unfolded), "an incident is one row")
	b.Eval(`document.querySelector("#past summary").click(), draw(), document.querySelector("select").focus()`)
	assert.Equal(t, "true", b.Eval(unfolded))

	l.Kill("a")
	l.Stop("a")
	b.Shows("This server is not in touch with a leader, so another may have later events.")
	b.Photograph(*screenshots, "history")
	b.Shows("There is no forecast while the state is old")
	assert.Equal(t, "SELECT", b.Eval("document.activeElement.tagName"), "the menu keeps the focus")
	l.Hang("b")
	b.Eval(`document.querySelector("#past button").click()`)
	b.Shows("history cannot be brought up to date", "Show older events")
	l.Mend("b")
	assert.NotContains(t, b.Eval("document.body.textContent"), "first recorded")
	b.Shows("the Config is first recorded", "a leads")
	b.Resize(360)
	assert.Equal(t, "360", b.Eval("document.documentElement.scrollWidth"), "it fits a phone")
	b.Photograph(*screenshots, "history-phone")

	l.Stop("b")
	b.Shows("history cannot be brought up to date", "c is unhealthy")
}
