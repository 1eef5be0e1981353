package operator_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestHostileRequestsGetShortRefusals(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a")...)
	const own, forecast = "PATCH /v1/autopilot/config", "GET /v1/autopilot/forecast?config="
	long := strings.Repeat("x", 200_000)
	for _, bad := range [][3]string{ // the answer, the request and its body
		{`^400 .*no YAML anchor, alias or merge`, forecast + url.QueryEscape("{<<: {"+strings.Repeat("a,", 8000)+"}}")},
		{`^400 .*no YAML anchor, alias or merge`, own, "drained: [&a " + long + strings.Repeat(", *a", 5000) + "]"},
		{`^400 .*already defined`, forecast + url.QueryEscape("{"+strings.Repeat("a,", 8000)+"}")},
		{`^400 .*up to 25000 keys and values`, own, "drained: [" + strings.Repeat("a,", 400_000) + "]"},
		{`^400 .*more than 10000 items`, own, `{"drained": [` + strings.Repeat("1,", 400_000) + "1]}"},
		{`^400 .*longer than 4 KiB`, own, "zone_tag: " + long},
		{`^400 .*longer than 4 KiB`, "PUT /v1/operator/autopilot/configuration", `{"RedundancyZoneTag": "` + long + `"}`},
		{`^400 .*unknown parameter`, "GET /v1/autopilot/state?" + long},
		{`^404 .*no such member`, "GET /v1/autopilot/check?stop=" + long},
		{`^413 .*a read takes none`, "GET /v1/operator/autopilot/health", long},
	} {
		answer := ask(t, l.Of("a").URL, bad[1], bad[2])
		require.Less(t, len(answer), 1100)
		assert.Regexp(t, bad[0], answer)
	}
	assert.Equal(t, "204 ", ask(t, l.Of("a").URL, own, "# plain YAML\nzone_tag: 'a&b *c <<'\nstale_grace: 1d\ndrained:\n  - x\n"))
	assert.Equal(t, "a&b *c <<", l.State().Config.ZoneTag)
}

// A Config that was stored before there were limits still governs, and can be edited.
func TestAStoredConfigIsNotHeldToTheLimits(t *testing.T) {
	l := start(t, guarded, cluster.Servers("a")...)
	c, index, err := l.List.Load(t.Context())
	require.NoError(t, err)
	c.VersionTag = strings.Repeat("x", 100_000)
	_, err = l.List.CompareAndSet(t.Context(), c, index)
	require.NoError(t, err)
	require.NoError(t, l.client("a").Pause(t.Context()))
	assert.Equal(t, c.VersionTag, l.State().Config.VersionTag)
	assert.Empty(t, l.State().Problem)
}

// stuckPromoter holds up each forecast that supposes a MinQuorum of 99.
type stuckPromoter struct {
	autopilot.DefaultPromoter
	entered *atomic.Int32
	release chan struct{}
}

func (p stuckPromoter) Propose(s autopilot.State) autopilot.Proposal {
	if s.Config.MinQuorum == 99 {
		p.entered.Add(1)
		<-p.release
	}
	return p.DefaultPromoter.Propose(s)
}

func TestReadersCannotCrowdOutOthers(t *testing.T) {
	t.Parallel()
	promoter := stuckPromoter{entered: new(atomic.Int32), release: make(chan struct{})}
	c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a"), Autopilot: []autopilot.Option{autopilot.WithPromoter(promoter)}})
	eventually(t, func() bool { s, err := c.Nodes()[0].Autopilot.State(); return err == nil && s.Healthy })
	h, err := operator.NewHandler(c.Leader().Autopilot, operator.Options{Store: c.List, Authorize: guarded.Authorize})
	require.NoError(t, err)

	ctx, cancel := context.WithCancel(t.Context())
	send := func(method, route string) int {
		w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, method, "/v1/autopilot/"+route, nil)
		r.Header.Set("X-Vault-Token", token)
		h.ServeHTTP(w, r)
		return w.Code
	}
	var readers sync.WaitGroup
	defer readers.Wait()
	defer close(promoter.release)
	defer cancel()
	flood := func(n, status int, route string) *atomic.Int32 {
		answered := new(atomic.Int32)
		for range n {
			readers.Go(func() {
				if send(http.MethodGet, route) == status {
					answered.Add(1)
				}
			})
		}
		return answered
	}

	refused := flood(40, http.StatusServiceUnavailable, "forecast?config=min_quorum:+99")
	eventually(t, func() bool { return refused.Load() >= 40-33 && promoter.entered.Load() > 0 })
	assert.EqualValues(t, 1, promoter.entered.Load())

	poll := "state?wait=30s&after=" + h.Status().Cursor
	cutShort := flood(1030, http.StatusOK, poll)
	require.Eventually(t, func() bool { return cutShort.Load() >= 1030-1024 }, 20*time.Second, 20*time.Millisecond)
	eventually(t, func() bool { return send(http.MethodGet, "check?stop=a") == http.StatusOK })
	assert.Equal(t, http.StatusNoContent, send(http.MethodPost, "pause"))
}
