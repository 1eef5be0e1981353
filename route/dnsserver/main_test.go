package dnsserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/autopilot/autopilot/route"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const service = "db.service.autopilot."

func instance(node, address, weights string, status route.Status, tags ...string) route.Instance {
	w, _ := route.ParseWeights(weights) // none, if it is empty
	return route.Instance{Service: "db", Node: node, Address: address, Port: 80, Weights: w, Tags: tags, Checks: []route.Check{{Status: status}}}
}

// many returns passing IPv4 instances whose nodes' names have the given length.
func many(n, length int) (instances []route.Instance) {
	for i := range n {
		instances = append(instances, instance(fmt.Sprintf("n%0*d", length-1, i), fmt.Sprintf("10.0.%d.%d", i/256, i%256), fmt.Sprint(1+i%100, "/1"), route.Passing))
	}
	return instances
}

func table(t testing.TB, instances ...route.Instance) *route.Table {
	t.Helper()
	table, err := route.NewTable(instances, route.Defaults{})
	require.NoError(t, err)
	return table
}

// unreachable keeps the tests' look-ups from the system's resolver.
var unreachable = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
	return nil, errors.New("unreachable")
}}

// seeded returns a responder whose draws are repeatable, for one goroutine.
func seeded(source route.Source, o Options) *responder {
	o.Domain, o.Resolver = "autopilot", cmp.Or(o.Resolver, unreachable)
	r := newResponder(context.Background(), source, o)
	r.random = rand.New(rand.NewPCG(1, 0)).Uint64N
	return r
}

// A client asks one server on loopback.
type client struct {
	t       testing.TB
	address string
}

func serve(t testing.TB, source route.Source, o Options) client {
	t.Helper()
	o.Resolver = cmp.Or(o.Resolver, unreachable)
	s, err := Listen("127.0.0.1:0", source, o)
	require.NoError(t, err)
	return run(t, s)
}

func run(t testing.TB, s *Server) client {
	ended := make(chan error)
	go func() { ended <- s.Run(t.Context()) }()
	t.Cleanup(func() { assert.NoError(t, <-ended) })
	return client{t, s.Addr()}
}

func (c client) resolver() *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, c.address)
	}}
}

func (c client) dial(network string) *dns.Conn {
	conn, err := dns.Dial(network, c.address)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { conn.Close() })
	conn.UDPSize = dns.MaxMsgSize
	require.NoError(c.t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return conn
}

// exchange returns the reply to a query, and its size on the wire.
func (c client) exchange(network string, query *dns.Msg) (*dns.Msg, int) {
	c.t.Helper()
	conn, m := c.dial(network), new(dns.Msg)
	defer conn.Close()
	require.NoError(c.t, conn.WriteMsg(query))
	var header dns.Header
	packet, err := conn.ReadMsgHeader(&header)
	require.NoError(c.t, err)
	require.NoError(c.t, m.Unpack(packet))
	require.Equal(c.t, []int{int(header.Ancount), int(header.Arcount)}, []int{len(m.Answer), len(m.Extra)})
	require.Equal(c.t, query.Id, m.Id)
	require.False(c.t, m.RecursionAvailable)
	return m, len(packet)
}

func question(name string, qtype uint16) *dns.Msg { return new(dns.Msg).SetQuestion(name, qtype) }

// ask returns the code of a reply, its answers in sorted order, and then the type of its authority.
func (c client) ask(name string, qtype uint16) string {
	c.t.Helper()
	m, _ := c.exchange("udp", question(name, qtype))
	var answers []string
	for _, rr := range m.Answer {
		assert.Equal(c.t, name, rr.Header().Name)
		answers = append(answers, strings.TrimPrefix(rr.String(), rr.Header().String()))
	}
	slices.Sort(answers)
	for _, rr := range m.Ns {
		answers = append(answers, dns.TypeToString[rr.Header().Rrtype])
	}
	assert.Equal(c.t, m.Rcode == dns.RcodeSuccess || m.Rcode == dns.RcodeNameError, m.Authoritative)
	return strings.Join(append([]string{dns.RcodeToString[m.Rcode]}, answers...), ", ")
}
