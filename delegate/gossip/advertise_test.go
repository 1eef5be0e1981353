package gossip_test

import (
	"context"
	"errors"
	"log"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/memberlist"
	"github.com/hashicorp/serf/serf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/gossip"
	"github.com/autopilot/autopilot/internal/testkit/output"
)

const staleIP, rightIP, otherIP = "127.0.0.2", "127.0.0.3", "127.0.0.4"

// A resolver gives its answers in turn. Each is a list of IPs, and the empty one is a failure.
type resolver struct {
	mu      sync.Mutex
	answers []string
	asked   int
}

func (r *resolver) set(answers ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.answers, r.asked = answers, 0
}

func (r *resolver) lookup(_ context.Context, network, _ string) (ips []netip.Addr, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for text := range strings.FieldsSeq(r.answers[r.asked%len(r.answers)]) {
		if ip := netip.MustParseAddr(text); network == "ip" || ip.Is4() == (network == "ip4") {
			ips = append(ips, ip)
		}
	}
	r.asked++
	if len(ips) == 0 {
		return nil, errors.New("no answer")
	}
	return ips, nil
}

func (r *resolver) awaitLookups(t *testing.T, n int) {
	t.Helper()
	eventually(t, "the name is resolved again", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.asked >= n
	})
}

// named returns the options of the server b, which listens at rightIP and advertises a name.
func named(t *testing.T, join ...*gossip.Gossip) gossip.Options {
	l, err := net.Listen("tcp", rightIP+":0")
	if err != nil {
		t.Skip("this system has only one loopback address:", err)
	}
	require.NoError(t, l.Close())
	o := options("b", join...)
	o.Bind, o.Advertise, o.Tune = at(rightIP, o.Bind), "b.test", reconnecting
	return o
}

// at returns an address with another IP.
func at(ip, address string) string {
	_, port, _ := net.SplitHostPort(address)
	return net.JoinHostPort(ip, port)
}

// startNamed starts a server whose name leads to staleIP.
func startNamed(t *testing.T, o gossip.Options) (*gossip.Gossip, *resolver) {
	t.Helper()
	g, dns := gossip.New(o), &resolver{answers: []string{staleIP}}
	g.SetLookup(dns.lookup)
	require.NoError(t, g.StartWithoutIdentity())
	t.Cleanup(func() { assert.NoError(t, g.Close()) })
	return g, dns
}

func movesTo(t *testing.T, g *gossip.Gossip, address string) {
	t.Helper()
	eventually(t, "it advertises "+address, func() bool { return g.Addr() == address })
}

func TestServerMovesOnceItsNameIsRight(t *testing.T) {
	t.Parallel()
	a := start(t, options("a"))
	o := named(t, a)
	b, dns := startNamed(t, o)
	require.Equal(t, at(staleIP, o.Bind), b.Addr())
	eventually(t, "the other has the stale record", func() bool { _, known := a.Server("b"); return known })

	dns.set(otherIP + " " + rightIP)
	movesTo(t, b, o.Bind)
	require.NoError(t, b.Update(func(s *autopilot.Server) { s.Version = "2.0.0" }))
	lists(t, a, "a alive, b 2.0.0 alive")
	lists(t, b, "a alive, b 2.0.0 alive")
	lists(t, start(t, options("c", b)), "a alive, b 2.0.0 alive, c alive")

	require.NoError(t, b.Leave())
	lists(t, a, "a alive, b 2.0.0 left, c alive")
}

// The server has nobody to join. It is behind a NAT that passes on both the old IP and the new one.
func TestServerThatMovesKeepsItsPeersRecordAndIdentity(t *testing.T) {
	t.Parallel()
	o := named(t)
	o.Tune = func(c *serf.Config) {
		reconnecting(c)
		m := c.MemberlistConfig
		nat, err := memberlist.NewNetTransport(&memberlist.NetTransportConfig{BindAddrs: []string{staleIP, otherIP}, BindPort: m.BindPort, Logger: log.Default()})
		if assert.NoError(t, err) {
			m.Transport = nat
		}
	}
	dns := &resolver{answers: []string{staleIP}}
	b := newNode(t, "ours", o)
	b.SetLookup(dns.lookup)
	b.start(t)
	a := startNode(t, blank, options("a", b.Gossip))
	a.learns(t, "ours")
	require.NoError(t, b.Update(func(s *autopilot.Server) { s.Version = "2.0.0" }))
	lists(t, a.Gossip, "a alive, b 2.0.0 alive")
	lists(t, b.Gossip, "a alive, b 2.0.0 alive")

	for i, ip := range []string{otherIP, staleIP} {
		dns.set(ip)
		movesTo(t, b.Gossip, at(ip, o.Bind))
		lists(t, b.Gossip, "a alive, b 2.0.0 alive")
		require.NoError(t, b.Update(func(s *autopilot.Server) { s.LeaderPriority = i + 1 }))
		eventually(t, "the new record counts", func() bool { s, _ := a.Server("b"); return s.LeaderPriority == i+1 })
		lists(t, a.Gossip, "a alive, b 2.0.0 alive")
	}
	startNode(t, blank, options("c", b.Gossip)).learns(t, "ours")
}

func TestServerStaysWhileItsNameMayBeRight(t *testing.T) {
	t.Parallel()
	for name, answers := range map[string][]string{
		"it leads to a NAT":         {staleIP},
		"it has several addresses":  {rightIP + " " + staleIP, otherIP + " " + staleIP},
		"it gives one at a time":    {rightIP, otherIP, staleIP},
		"lookups fail":              {""},
		"only those for IPv4 fail":  {"::1"},
		"it leads to every address": {"0.0.0.0"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var starts atomic.Int32
			o := named(t)
			o.Tune = func(c *serf.Config) { reconnecting(c); starts.Add(1) }
			b, dns := startNamed(t, o)
			dns.set(answers...)
			dns.awaitLookups(t, 10)
			assert.Equal(t, at(staleIP, o.Bind), b.Addr())
			assert.EqualValues(t, 1, starts.Load())
		})
	}
}

func TestMoveKeepsThePortAndIsTriedAgain(t *testing.T) {
	t.Parallel()
	var log output.Buffer
	var broken atomic.Bool
	o := named(t)
	o.Bind, o.Logger, o.Alone = rightIP+":0", hclog.New(&hclog.LoggerOptions{Output: &log}), func() bool { return true }
	o.Tune = func(c *serf.Config) {
		reconnecting(c)
		if broken.Load() {
			c.MemberlistConfig.SecretKey = []byte("short")
		}
	}
	b, dns := startNamed(t, o)
	want := at(rightIP, b.Addr())
	broken.Store(true)
	dns.set(rightIP)
	eventually(t, "the failure is logged", func() bool { return strings.Contains(log.String(), "could not restart") })
	_, err := b.KnownServers(t.Context())
	require.Error(t, err)

	broken.Store(false)
	movesTo(t, b, want)
	lists(t, b, "b alive")
}

func TestCloseDuringAMoveFreesThePort(t *testing.T) {
	t.Parallel()
	var starts atomic.Int32
	moving := make(chan struct{})
	o := named(t)
	o.Tune = func(c *serf.Config) {
		reconnecting(c)
		if starts.Add(1) == 2 {
			close(moving)
		}
	}
	b, dns := startNamed(t, o)
	dns.set(rightIP)
	select {
	case <-moving:
	case <-time.After(30 * time.Second):
		t.Fatal("it does not move")
	}
	require.NoError(t, b.Close())
	l, err := net.Listen("tcp", o.Bind)
	require.NoError(t, err)
	require.NoError(t, l.Close())
}
