package route_test

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/autopilot/autopilot/internal/surface"
	"github.com/autopilot/autopilot/route"
)

// NewHandler has no mux, and refuses what it does not know, so it is asked what it takes.
func TestSurface(t *testing.T) {
	code := surface.Load(t, ".").Func("NewHandler")
	h := route.NewHandler(table(t, instance("a", 1, 1)))
	takes := func(method, target string) bool {
		w := httptest.NewRecorder()
		h.ServeHTTP(w, httptest.NewRequest(method, target, nil))
		return w.Code == http.StatusOK
	}

	facts := code.Replies("GET /{service}")
	for pattern, path := range map[string]string{"/": "/", "/{service}": "/db"} {
		for _, method := range surface.Methods {
			if takes(method, path) {
				facts = append(facts, method+" "+pattern+": route")
			}
		}
		for _, name := range code.Strings {
			if takes(http.MethodGet, path+"?"+url.QueryEscape(name)+"=true") {
				facts = append(facts, "GET "+pattern+": query "+name)
			}
		}
	}
	surface.Check(t, facts)
}
