package route

import (
	"fmt"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/golden"
)

func TestGoldenRoutes(t *testing.T) {
	table, err := NewTable([]Instance{{Service: "db", Node: "a", Address: "10.0.0.1", Port: 80, Tags: []string{"voter"}}}, Defaults{})
	require.NoError(t, err)
	var text strings.Builder
	for _, request := range []string{"GET /", "GET /db", "HEAD /db", "GET /db?passing&tag=voter", "GET /db?all", "GET /db?other", "POST /db"} {
		method, target, _ := strings.Cut(request, " ")
		w := httptest.NewRecorder()
		NewHandler(table).ServeHTTP(w, httptest.NewRequest(method, target, nil))
		fmt.Fprintf(&text, "== %s: %d\n%s\n", request, w.Code, w.Body)
	}
	golden.Check(t, "routes", text.String()+"== an instance\n"+golden.FieldsOf[entry](t))
}
