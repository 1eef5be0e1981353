package surface

import (
	"encoding/json"
	"math"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/surface/testdata/sample"
)

// seen describes decoded JSON as a shape does a type.
func seen(path string, value any) []string {
	switch value := value.(type) {
	case map[string]any:
		lines := []string{path + " object"}
		for key, v := range value {
			lines = append(lines, seen(path+"."+key, v)...)
		}
		return lines
	case []any:
		return append(seen(path+"[]", value[0]), path+" array")
	case float64:
		if value == math.Trunc(value) {
			return []string{path + " integer"}
		}
		return []string{path + " number"}
	case bool:
		return []string{path + " boolean"}
	default:
		return []string{path + " string"}
	}
}

func TestRoutesAreReadFromSource(t *testing.T) {
	routes := Load(t, "./testdata/sample").Routes()
	require.Len(t, routes, 2)

	t.Run("the fields are those that encoding/json writes", func(t *testing.T) {
		w := httptest.NewRecorder()
		sample.Mux().ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/full", nil))
		var body any
		require.NoError(t, json.Unmarshal(w.Body.Bytes(), &body))

		facts := routes["GET /full"].JSON("")
		assert.Contains(t, facts, "$.data.times object, optional")
		for i, fact := range facts {
			facts[i] = strings.TrimSuffix(strings.Join(strings.Fields(fact)[:2], " "), ",")
		}
		assert.ElementsMatch(t, seen("$", body), facts)
	})

	t.Run("every branch counts", func(t *testing.T) {
		code := routes["GET /either"]
		assert.Equal(t, []string{"long", "short"}, code.Query)
		assert.ElementsMatch(t, []string{
			"r: reply $ object", "r: reply $.A integer", "r: reply $.B integer, in some cases",
			"r: refusal $ object", "r: refusal $.error string",
		}, code.Replies("r"))
	})
}
