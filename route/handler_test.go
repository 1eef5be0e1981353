package route_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/route"
)

func TestInstancesOverHTTP(t *testing.T) {
	var source changing
	server := httptest.NewServer(http.StripPrefix("/instances", route.NewHandler(&source)))
	defer server.Close()
	ask := func(method, path string) (int, string) {
		req, err := http.NewRequestWithContext(t.Context(), method, server.URL+"/instances/"+path, nil)
		require.NoError(t, err)
		resp, err := server.Client().Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		assert.Equal(t, "application/json", resp.Header.Get("Content-Type"))
		return resp.StatusCode, strings.TrimSpace(string(body))
	}
	answer := func(method, path string) string {
		status, body := ask(method, path)
		return fmt.Sprint(status, " ", body)
	}
	assert.Equal(t, `503 {"error":"no current instances are known"}`, answer("GET", "db"))

	other := instance("web1", 0, 0)
	other.Service = "web"
	source.Store(table(t, other, tagged(instance("a", 0, 0), "x", "Y"), tagged(instance("b", 100, 7, route.Warning), "x"),
		tagged(instance("c", 1, 1, route.Critical), "x"), instance("d", 1, 1, route.Maintenance), instance("e", 5, 5, "OK")))
	for path, want := range map[string]string{
		"db": "a b e", "DB?passing": "a", "db?passing=false": "a b e", "db?tag=X": "a b", "db?tag=x&tag=y": "a",
		"db?all": "a b c d e", "db?all&tag=x": "a b c", "": "a b e web1", "web": "web1", "web/": "web1",
	} {
		_, body := ask("GET", path)
		var got []route.Instance
		require.NoError(t, json.Unmarshal([]byte(body), &got), body)
		assert.Equal(t, want, nodes(got), path)
		if path == "db" {
			assert.Equal(t, source.Load().Select(route.Query{Service: "db"}), table(t, got...).All(), "a client can make the same Table")
		}
	}
	for path, want := range map[string]string{
		"nothing":                              `200 []`,
		"web":                                  `200 [{"service":"web","node":"web1","address":"10.0.0.1","port":80,"weights":{"passing":1,"warning":1},"status":"passing","weight":1}]`,
		"db?passing=maybe":                     `400 {"error":"passing must be true or false, not \"maybe\""}`,
		"db?" + strings.Repeat("tag=a&", 2000): `400 {"error":"the path and the query are longer than 8 KiB"}`,
		"db/x":                                 `400 {"error":"the path \"/db/x\" should be one service's name"}`,
		"db?pasing":                            `400 {"error":"\"pasing\" is none of passing, tag and all"}`,
		"db?all&passing":                       `400 {"error":"all and passing cannot be used together"}`,
		"db?tag=%zz":                           `400 {"error":"the query: invalid URL escape \"%zz\""}`,
	} {
		assert.Equal(t, want, answer("GET", path))
	}
	assert.Equal(t, `405 {"error":"use GET"}`, answer("POST", "db"))
}
