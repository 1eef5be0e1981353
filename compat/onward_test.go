package autopilot_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/operator"
)

func TestAMonitorTakesThePlaceOfFetchServerStats(t *testing.T) {
	virtual(t, "abc", func(t *testing.T, a *app) {
		pilot, id := a.start(t, autopilot.WithMonitor(a.Leader().Monitor)), a.Followers()[0]
		require.NoError(t, pilot.AddServer(a.launch("d")))
		await(t, 12*time.Second, voters(pilot, 4))
		time.Sleep(3 * time.Second)
		assert.True(t, pilot.GetState().Healthy)
		assert.Equal(t, a.Leader().Raft.LastIndex(), pilot.GetState().Servers["d"].Stats.LastIndex)

		a.Kill(id)
		a.List.SetStatus(core.StatusFailed, id)
		pilot.RemoveDeadServers()
		await(t, time.Second, voters(pilot, 3))
		assert.Zero(t, a.count("FetchServerStats"))
	})
}

func TestTheOperatorHandlerMountsOnTheCore(t *testing.T) {
	virtual(t, "abcd", func(t *testing.T, a *app) {
		pilot := a.start(t)
		h, err := operator.NewHandler(pilot.Core(), operator.Options{Store: pilot.ConfigStore(), Authorize: operator.TokenForChanges("secret")})
		require.NoError(t, err)
		serve := func(method, path string) string {
			w, r := httptest.NewRecorder(), httptest.NewRequest(method, "/v1/autopilot/"+path, strings.NewReader(""))
			r.Header.Set("Authorization", "Bearer secret")
			h.ServeHTTP(w, r)
			return w.Body.String()
		}
		assert.Contains(t, serve(http.MethodGet, "state"), `"leader":"`+string(a.Leader().ID))
		assert.Contains(t, serve(http.MethodGet, "config"), `"min_quorum":3`)
		assert.Contains(t, serve(http.MethodPost, "pause"), "the application keeps the autopilot's settings")

		_, before, err := pilot.ConfigStore().Load(t.Context())
		require.NoError(t, err)
		pilot.DisableReconciliation()
		config, after, err := pilot.ConfigStore().Load(t.Context())
		require.NoError(t, err)
		assert.True(t, config.Paused)
		assert.NotEqual(t, before, after)
	})
}

func TestWithAMonitorAJoinerIsHealthyBeforeItsFirstReport(t *testing.T) {
	for _, monitored := range []bool{false, true} {
		virtual(t, "abc", func(t *testing.T, a *app) {
			a.cache(t, false) // the next reports come in 700 ms
			options := []autopilot.Option{autopilot.WithUpdateInterval(100 * time.Millisecond)}
			if monitored {
				options = append(options, autopilot.WithMonitor(a.Leader().Monitor))
			}
			pilot := a.start(t, options...)
			require.NoError(t, pilot.AddServer(a.launch("d")))
			took := await(t, 3*time.Second, func() bool { return pilot.GetServerHealth("d").IsStable(time.Now(), 0) })
			assert.Equal(t, monitored, took < 500*time.Millisecond, took)
			took += await(t, 15*time.Second, voters(pilot, 4))
			assert.Equal(t, monitored, took < 10500*time.Millisecond, took)
		})
	}
}
