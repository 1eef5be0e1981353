//go:build unix

package operator_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/cpu"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

// BenchmarkChangeReaches1000Watchers ends when the last has read the whole State of 500 servers. The
// watchers are on loopback, and in the same process.
func BenchmarkChangeReaches1000Watchers(b *testing.B) {
	const watchers, servers = 1000, 500
	c := cluster.Start(b, cluster.Options{Servers: cluster.Servers("a")})
	for i := range servers - 1 { // failed ones are not added, so that raft has no work
		id := fmt.Sprint("server-", i)
		c.List.Set(autopilot.Server{ID: raft.ServerID(id), Address: raft.ServerAddress(id), Status: autopilot.StatusFailed, Tags: map[string]string{"zone": "a"}})
	}
	c.Wait(time.Minute, func(s autopilot.State) bool { return len(s.Servers) == servers && s.Servers[0].Stable }) // or that would wake them
	h, err := operator.NewHandler(c.Leader().Autopilot, operator.Options{Store: c.List})
	require.NoError(b, err)
	var arrived atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { arrived.Add(1); h.ServeHTTP(w, r) }))
	defer server.Close()
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: watchers}}
	defer client.CloseIdleConnections()

	var used time.Duration
	b.ResetTimer()
	defer b.StopTimer()
	for n := range b.N {
		b.StopTimer()
		arrived.Store(0)
		var all sync.WaitGroup
		url, tag := server.URL+"/v1/autopilot/state?after="+h.Status().Cursor, fmt.Sprint("change-", n)
		for range watchers {
			all.Go(func() { watch(b, client, url, tag) })
		}
		for arrived.Load() < watchers {
			time.Sleep(time.Millisecond)
		}
		time.Sleep(time.Second) // for the last to begin its wait
		b.StartTimer()
		before := cpu.Used()
		c.List.Configure(func(c *autopilot.Config) { c.VersionTag = tag })
		all.Wait()
		used += cpu.Used() - before
	}
	b.ReportMetric(used.Seconds()/float64(b.N), "CPU-s/op")
}

func watch(b *testing.B, client *http.Client, url, want string) {
	req, _ := http.NewRequestWithContext(context.Background(), http.MethodGet, url, nil) // the URL is the server's
	resp, err := client.Do(req)
	if !assert.NoError(b, err) {
		return
	}
	defer resp.Body.Close()
	head := make([]byte, 2000)
	_, err = io.ReadFull(resp.Body, head)
	assert.True(b, err == nil && bytes.Contains(head, []byte(want)), "%s", head)
	_, err = io.Copy(io.Discard, resp.Body)
	assert.NoError(b, err)
}
