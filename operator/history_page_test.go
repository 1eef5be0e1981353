//go:build unix

package operator_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestPageShowsTheHistoryWithoutAQuorum(t *testing.T) {
	program := findBrowser(t)
	const markup = `<img src=x onerror="document.title='run'">`
	l := start(t, operator.Options{Authorize: func(r *http.Request, _ string, _ bool) bool {
		operator.NameCaller(r, markup)
		return true
	}}, cluster.Servers("a", "b", "c")...)
	for range 15 {
		require.NoError(t, l.client("a").Pause(t.Context()))
		require.NoError(t, l.client("a").Resume(t.Context()))
	}
	b := openBrowser(t, program, l.Of("b").URL+"/ui")
	b.resize(1000)
	l.Kill("c")
	b.shows("paused: true → false", "asked by "+markup, "c is unhealthy", "the risk no-tolerance begins", "Show older events")
	assert.Equal(t, "0", b.eval("document.images.length"))

	l.Kill("a")
	l.Stop("a")
	b.shows("This server is not in touch with a leader, so another may have later events.")
	b.photograph(*screenshots, "history")
	assert.NotContains(t, b.eval("document.body.textContent"), "first recorded")
	b.eval(`document.querySelector("#past button").click()`)
	b.shows("the Config is first recorded", "a leads")
	b.resize(360)
	assert.Equal(t, "360", b.eval("document.documentElement.scrollWidth"), "it fits a phone")
	b.photograph(*screenshots, "history-phone")

	l.Stop("b")
	b.shows("history cannot be brought up to date", "c is unhealthy")
}
