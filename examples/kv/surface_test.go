//go:build unix

package main

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/surface"
)

// The source tells which routes kv might have, and a running server which of them it does.
func TestSurface(t *testing.T) {
	t.Parallel()
	source, p := surface.Load(t, "."), start(t, t.TempDir())
	facts := slices.Concat(surface.Command(kong.Must(new(flags), kong.Name("kv")).Model.Node), source.Environment("kv"))
	serves := func(method, path string) bool {
		status, reply := p.do(method, path, "")
		require.NotZero(t, status, reply)
		return status != http.StatusNotFound && status != http.StatusMethodNotAllowed
	}
	query := func(route string, code *surface.Code) {
		for _, name := range code.Query {
			facts = append(facts, route+": query "+name)
		}
	}

	for route, code := range source.Routes() {
		if method, path, exact := strings.Cut(strings.TrimSuffix(route, "{$}"), " "); exact {
			assert.True(t, serves(method, path), "kv does not serve %s", route)
		}
		facts = append(append(facts, route+": route"), code.Replies(route)...)
		query(route, code)
	}
	query("/kv/", source.Func("server.serveKey"))

	// Keys bypass the mux, as any other path that routes names might. The handlers that kv mounts
	// have their own records, so one path of each is enough.
	for _, path := range append(source.Func("server.routes").Strings, "/instances/kv", "/ui") {
		for _, method := range surface.Methods {
			if strings.HasPrefix(path, "/") && serves(method, path) {
				facts = append(facts, method+" "+path+": route")
			}
		}
	}
	surface.Check(t, facts)
}
