//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/route"
)

// A nameServer is a process that was started with --dns.
type nameServer struct {
	*process
	resolver *net.Resolver
}

func asNameServer(p *process) nameServer {
	_, address, _ := strings.Cut(p.lines("answering DNS")[0], "address=")
	return nameServer{p, &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, address)
	}}}
}

// weights returns the SRV weights under a name, by the server's ID and port.
func (n nameServer) weights(name string) (map[string]uint16, error) {
	_, records, err := n.resolver.LookupSRV(context.Background(), "", "", name)
	found := map[string]uint16{}
	for _, r := range records {
		found[fmt.Sprintf("%s:%d", strings.TrimSuffix(r.Target, ".node.autopilot."), r.Port)] = r.Weight
	}
	return found, err
}

func (n nameServer) key() string { return n.id + n.http[strings.LastIndex(n.http, ":"):] }

// view returns what a server knows of the cluster, and whether it is current.
func (n nameServer) view() (status operator.Status, current bool) {
	_, body := n.do("GET", "/v1/autopilot/state?local", "")
	return status, json.Unmarshal([]byte(body), &status) == nil && status.Notice == ""
}

// neverEmpty keeps asking for names until it is stopped, and fails the test at an empty answer.
func (n nameServer) neverEmpty(names ...string) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var client sync.WaitGroup
	client.Go(func() {
		for sleep(ctx, 20*time.Millisecond) {
			for _, name := range names {
				_, err := n.weights(name)
				failure := new(net.DNSError)
				assert.False(n.t, errors.As(err, &failure) && failure.IsNotFound, "%s has an empty answer for %s", n.id, name)
			}
		}
	})
	stop = func() { cancel(); client.Wait() }
	n.t.Cleanup(stop)
	return stop
}

// The bound of one second on these delays is checked in virtual time, in package route.
func TestDNSFollowsTheCluster(t *testing.T) {
	t.Parallel()
	const service, leaderName = "kv.service.autopilot.", "leader.kv.service.autopilot."
	var nodes []nameServer
	want := map[string]uint16{}
	for _, weight := range []uint16{600, 100, 100, 7, 1} {
		args := []string{"--bootstrap-expect", "5", "--dns", "127.0.0.1:0", "--dns-only-passing"}
		if weight != 1 {
			args = append(args, "--weights", fmt.Sprint(weight, "/3"))
		}
		if len(nodes) > 0 {
			args = append(args, "--join", nodes[0].gossip)
		}
		n := asNameServer(start(t, t.TempDir(), args...))
		nodes, want[n.key()] = append(nodes, n), weight
	}
	poll := func(what string, met func() bool) {
		t.Helper()
		require.Eventually(t, met, time.Minute, 20*time.Millisecond, what)
	}
	allServeTheRest := func() {
		t.Helper()
		for _, n := range nodes {
			poll(n.id+" has every live server", func() bool { got, _ := n.weights(service); return maps.Equal(got, want) })
		}
	}
	// leader returns the position of the leader, once every node's DNS names it.
	leader := func() (i int) {
		t.Helper()
		poll("leader. is the leader", func() bool {
			status, current := nodes[0].view()
			i = slices.IndexFunc(nodes, func(n nameServer) bool { return current && n.id == string(status.State.Leader) })
			return i >= 0 && !slices.ContainsFunc(nodes, func(n nameServer) bool {
				got, _ := n.weights(leaderName)
				return len(got) != 1 || got[nodes[i].key()] == 0
			})
		})
		return i
	}
	allServeTheRest()
	poll("an address", func() bool {
		ips, _ := nodes[0].resolver.LookupIP(t.Context(), "ip4", "KV.Service.Autopilot.")
		return fmt.Sprint(ips) == "[127.0.0.1]"
	})
	poll("the leader as JSON", func() bool {
		var found []route.Instance
		_, body := nodes[1].do("GET", "/instances/kv?tag=leader", "")
		return json.Unmarshal([]byte(body), &found) == nil && len(found) == 1 &&
			slices.ContainsFunc(nodes, func(n nameServer) bool { return n.http == found[0].HostPort() })
	})

	stopAsking := map[string]func(){}
	for _, n := range nodes {
		stopAsking[n.id] = n.neverEmpty(service, leaderName)
	}
	for offset, role := range []string{"the leader", "a follower"} {
		i := (leader() + offset) % len(nodes)
		victim := nodes[i]
		nodes = slices.Delete(nodes, i, i+1)
		delete(want, victim.key())
		stopAsking[victim.id]() // its port may go to another test
		victim.stop(syscall.SIGKILL)
		killed := time.Now()
		poll("it is seen to be unhealthy", func() bool {
			return slices.ContainsFunc(nodes, func(n nameServer) bool {
				status, current := n.view()
				if !current {
					return false
				}
				srv, _ := status.State.Server(raft.ServerID(victim.id))
				return !srv.Healthy
			})
		})
		seen := time.Now()
		allServeTheRest()
		gone := time.Now()
		leader()
		t.Logf("%s was seen unhealthy %d ms after the kill, and left every answer %d ms later", role, seen.Sub(killed).Milliseconds(), gone.Sub(seen).Milliseconds())
	}
}
