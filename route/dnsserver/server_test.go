package dnsserver

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/route"
)

type sourceFunc func() (*route.Table, error)

func (f sourceFunc) Table() (*route.Table, error) { return f() }

// longest is a name of 255 bytes in a domain.
func longest(domain string) string {
	return strings.Repeat("x.", (252-len(domain))/2) + strings.Repeat("y", 1+(252-len(domain))%2) + "." + domain
}

func TestAnswersFollowTheSource(t *testing.T) {
	var current atomic.Pointer[route.Table]
	c := serve(t, sourceFunc(func() (*route.Table, error) { return current.Load(), nil }), Options{})
	assert.Equal(t, "SERVFAIL", c.ask(service, dns.TypeA))
	assert.Equal(t, "REFUSED", c.ask("example.test.", dns.TypeA))
	for _, address := range []string{"10.0.0.1", "10.0.0.2"} {
		current.Store(table(t, instance("a", address, "", route.Passing)))
		assert.Equal(t, "NOERROR, "+address, c.ask(service, dns.TypeA))
	}
}

func TestRepliesWithoutAnswersFitTheLeastSize(t *testing.T) {
	failing := sourceFunc(func() (*route.Table, error) { return nil, errors.New("no leader " + strings.Repeat("é", 500)) })
	m, size := serve(t, failing, Options{}).exchange("udp", question(longest("autopilot."), dns.TypeA).SetEdns0(512, false))
	assert.Equal(t, dns.RcodeServerFailure, m.Rcode)
	assert.Contains(t, m.IsEdns0().Option[0].String(), "no leader")
	assert.LessOrEqual(t, size, 512)

	domain := strings.Repeat("d", 50) + "." + strings.Repeat("e", 49) + "."
	m, size = serve(t, table(t), Options{Domain: domain}).exchange("udp", question(strings.ToUpper(longest(domain)), dns.TypeA).SetEdns0(512, false))
	assert.Equal(t, dns.RcodeNameError, m.Rcode)
	assert.LessOrEqual(t, size, 512)
}

func TestQueriesThatCannotBeAnswered(t *testing.T) {
	c := serve(t, table(t, many(1, 2)...), Options{})
	for name, query := range map[string]struct {
		spoil func(*dns.Msg)
		rcode int
	}{
		"none":          {func(*dns.Msg) {}, dns.RcodeSuccess},
		"EDNS 1":        {func(m *dns.Msg) { m.IsEdns0().SetVersion(1) }, dns.RcodeBadVers},
		"two OPT":       {func(m *dns.Msg) { m.SetEdns0(512, false) }, dns.RcodeFormatError},
		"a named OPT":   {func(m *dns.Msg) { m.IsEdns0().Hdr.Name = "x." }, dns.RcodeFormatError},
		"no question":   {func(m *dns.Msg) { m.Question = nil }, dns.RcodeFormatError},
		"two questions": {func(m *dns.Msg) { m.Question = slices.Repeat(m.Question, 2) }, dns.RcodeFormatError},
		"chaos":         {func(m *dns.Msg) { m.Question[0].Qclass = dns.ClassCHAOS }, dns.RcodeRefused},
		"notify":        {func(m *dns.Msg) { m.Opcode = dns.OpcodeNotify }, dns.RcodeNotImplemented},
		"update":        {func(m *dns.Msg) { m.Opcode = dns.OpcodeUpdate }, dns.RcodeNotImplemented},
	} {
		m := question(service, dns.TypeA).SetEdns0(1400, true)
		query.spoil(m)
		m, _ = c.exchange("udp", m)
		assert.Equal(t, query.rcode, m.Rcode, name)
		assert.Equal(t, name == "none", len(m.Answer) > 0, name)
	}
}

func TestAMalformedPacketGetsFORMERROrNothing(t *testing.T) {
	c := serve(t, table(t, many(1, 2)...), Options{})
	good := question(service, dns.TypeA)
	good.Id = 1
	whole, err := good.Pack()
	require.NoError(t, err)
	good.Id = 2
	packets := [][]byte{
		slices.Concat(whole[:12], []byte{0xc0, 12, 0, 1, 0, 1}), // a name that points at itself
		slices.Concat(whole[:12], []byte{0x80, 0, 0, 1, 0, 1}),  // a reserved kind of label
		slices.Concat(whole[:2], []byte{0x80}, whole[3:]),       // a reply
	}
	for n := 1; n < len(whole); n++ {
		packets = append(packets, whole[:n])
	}
	for _, network := range []string{"udp", "tcp"} {
		conn, formerr, answered := c.dial(network), 0, 0
		for _, packet := range packets {
			_, err := conn.Write(packet)
			require.NoError(t, err)
			require.NoError(t, conn.WriteMsg(good))
			for want := answered + 1; answered < want; {
				m, err := conn.ReadMsg()
				require.NoError(t, err)
				if m.Id == good.Id {
					require.Len(t, m.Answer, 1)
					answered++
				} else {
					require.Equal(t, dns.RcodeFormatError, m.Rcode)
					formerr++
				}
			}
		}
		if network == "tcp" { // over UDP, the last may still be on their way
			assert.Equal(t, 2+len(whole)-12, formerr, "all that have a query's header")
		}
	}
}

// FuzzQuery has any packet that package dns can read get a reply that it can write, and that fits.
func FuzzQuery(f *testing.F) {
	for _, m := range []*dns.Msg{
		question(service, dns.TypeSRV), question("_db._tcp.autopilot.", dns.TypeANY).SetEdns0(4096, true),
		question(longest("autopilot."), dns.TypeA), question(".", dns.TypeNS), {},
	} {
		packet, err := m.Pack()
		require.NoError(f, err)
		f.Add(packet)
	}
	r := newResponder(f.Context(), table(f, many(40, 8)...), Options{Domain: "autopilot"})
	f.Fuzz(func(t *testing.T, packet []byte) {
		var query, reply dns.Msg
		if query.Unpack(packet) != nil {
			return
		}
		packet, err := r.reply(&query, false).Pack()
		require.NoError(t, err)
		require.NoError(t, reply.Unpack(packet))
		limit := 512
		if edns := query.IsEdns0(); edns != nil {
			limit = min(max(limit, int(edns.UDPSize())), 1232)
		}
		require.LessOrEqual(t, len(packet), limit)
	})
}

func TestBadOptionsAreNamed(t *testing.T) {
	for why, o := range map[string]Options{
		`not "a..b"`: {Domain: "a..b"}, `not "."`: {Domain: "."}, "up to 100 characters": {Domain: strings.Repeat("a.", 50) + "a"},
		"must not be negative": {ARecordLimit: -1}, "not 5ns": {TTL: 5}, "not -1s": {TTL: -time.Second},
	} {
		_, err := Listen("127.0.0.1:0", table(t), o)
		assert.ErrorContains(t, err, why)
	}
	_, err := Listen("127.0.0.1:0", nil, Options{})
	assert.ErrorContains(t, err, "the Source is nil")

	taken := serve(t, table(t), Options{}).address
	_, err = Listen(taken, table(t), Options{})
	assert.ErrorContains(t, err, taken)
}

func TestCloseEndsRunAndItsConnections(t *testing.T) {
	s, err := Listen("127.0.0.1:0", table(t), Options{})
	require.NoError(t, err)
	conn := run(t, s).dial("tcp")
	require.NoError(t, conn.WriteMsg(question(service, dns.TypeA)))
	_, err = conn.ReadMsg()
	require.NoError(t, err)
	assert.ErrorContains(t, s.Run(t.Context()), "called already")
	require.NoError(t, s.Close())
	_, err = conn.ReadMsg()
	assert.ErrorIs(t, err, io.EOF)

	unused, err := Listen("127.0.0.1:0", table(t), Options{})
	require.NoError(t, err)
	assert.NoError(t, unused.Close())
	assert.NoError(t, unused.Close())
	assert.NoError(t, unused.Run(t.Context()))
}

func TestRunReportsASocketThatFails(t *testing.T) {
	s, err := Listen("127.0.0.1:0", table(t), Options{})
	require.NoError(t, err)
	require.NoError(t, s.tcp.Close())
	assert.ErrorIs(t, s.Run(t.Context()), net.ErrClosed)
}

func TestAClientThatDoesNotReadIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		_, err := (&conn{ours, func() bool { return true }}).Write([]byte("answer"))
		assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
		_, err = theirs.Read(make([]byte, 1))
		assert.ErrorIs(t, err, io.EOF)
	})
}
