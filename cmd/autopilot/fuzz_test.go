package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzPlace(f *testing.F) {
	example, err := os.ReadFile("../../examples/placement.yaml")
	require.NoError(f, err)
	f.Add(string(example))
	f.Add(`{"hosts": [{"id": "a", "capacity": 0.5, "tags": {"z": "1", "r": "1"}}, {"id": "b", "tags": {"z": "2", "r": "1"}}],
		"shards": [{"id": "s", "tags": {"placement:member": "2", "placement:vary": "z;r", "placement:cover": "z"}, "replicas": [{"host": "c", "group": "cover"}]}]}`)
	f.Fuzz(func(t *testing.T, file string) {
		var r result
		requireInLine(t, file, func() { r = invoke(file, "place", "-") })
		require.Equal(t, r.status, strings.Count(r.stderr, "\n"), "an error has one line")
		require.Equal(t, r.status == 0, r.stdout != "")
		require.NotContains(t, r.stdout+r.stderr, "\x1b")
	})
}
