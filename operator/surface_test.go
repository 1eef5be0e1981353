package operator_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/surface"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

// The source tells which names a route might take, and a leader's Handler which of them it does.
func TestSurface(t *testing.T) {
	t.Parallel()
	const module = "github.com/autopilot/autopilot"
	source := surface.Load(t, ".")
	configKeys := source.Import(module + "/clusterfile").Func("ReadConfig").Strings

	c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a")})
	c.Wait(time.Minute, func(s autopilot.State) bool { return s.Healthy })
	h, err := operator.NewHandler(c.Leader().Autopilot, operator.Options{Store: c.List, Authorize: func(_ *http.Request, given string, _ bool) bool {
		return given == token
	}})
	require.NoError(t, err)

	var facts []string
	for route, code := range source.Routes("(*" + module + "/operator.Handler).handle") {
		method, path, _ := strings.Cut(strings.TrimSuffix(route, "{$}"), " ")
		send := func(token, query, body string) *httptest.ResponseRecorder {
			w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), method, path+"?"+query, strings.NewReader(body))
			r.Header.Set("Authorization", "Bearer "+token)
			h.ServeHTTP(w, r)
			require.Equal(t, route, r.Pattern, "the Handler does not serve this route")
			return w
		}
		refusal := send("wrong", "", "")
		require.Equal(t, http.StatusForbidden, refusal.Code, route)
		facts = append(facts, route+": route", route+": refusal as "+refusal.Header().Get("Content-Type"))
		facts = append(facts, code.Replies(route)...)

		for _, name := range code.Query {
			if !strings.Contains(send(token, name, "").Body.String(), "unknown parameter") {
				facts = append(facts, route+": query "+name)
			}
		}
		sendKey := func(key string) *httptest.ResponseRecorder { return send(token, "", fmt.Sprintf("{%q: null}", key)) }
		if readsBody := strings.Contains(sendKey("no_such_key").Body.String(), "no_such_key"); readsBody {
			for _, key := range slices.Concat(code.Strings, configKeys) {
				if sendKey(key).Code < http.StatusMultipleChoices {
					facts = append(facts, route+": body "+key)
				}
			}
		}
	}
	surface.Check(t, facts)
}
