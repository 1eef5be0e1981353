package clusterfile_test

import (
	"bytes"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/clusterfile"
)

// Any file gets one short line of error, or else a plan that ends and that can be written and read again.
func FuzzRead(f *testing.F) {
	f.Add(clean)
	f.Add(`{"leader": "a", "config": {"zone_tag": "z", "upgrade_migration": true, "drained": ["a"]}, "servers": [{"id": "a", "version": "1.0", "tags": {"z": "1"}},
		{"id": "b", "version": "2", "suffrage": "none", "leader_priority": 2}, {"id": "c", "status": "stale", "for": "5s", "lag": 900}]}`)
	f.Add("leader: a\nservers:\n- {id: a, address: x, raft_address: y}\n- &b {id: b, address: y, raft_address: x, status: unknown}\n- {<<: *b, id: c, raft_address: z, drain: on}\n")
	f.Fuzz(func(t *testing.T, text string) {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		c, err := clusterfile.Read(strings.NewReader(text))
		runtime.ReadMemStats(&after)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(16<<20+4000*len(text)))
		if err != nil {
			require.Less(t, len(err.Error()), 1000)
			require.NotContains(t, err.Error(), "\n")
			return
		}
		outlook, err := c.Forecast(nil)
		require.NoError(t, err)
		data, err := clusterfile.Marshal(outlook.End)
		require.NoError(t, err)
		_, err = clusterfile.Read(bytes.NewReader(data))
		require.NoError(t, err, "%s", data)
	})
}
