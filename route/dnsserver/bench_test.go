package dnsserver

import (
	"fmt"
	"sync"
	"testing"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
)

// fixed returns a handler that does the least it can to send the records of a reply.
func fixed(reply *dns.Msg) dns.HandlerFunc {
	return func(w dns.ResponseWriter, query *dns.Msg) {
		m := new(dns.Msg).SetReply(query)
		m.Authoritative, m.Truncated, m.Compress, m.Answer, m.Extra = true, reply.Truncated, true, reply.Answer, reply.Extra
		_ = w.WriteMsg(m) // the client fails the benchmark
	}
}

// each runs a benchmark for each type and number of instances, with a query that allows 512 bytes.
func each(b *testing.B, bench func(*testing.B, *responder, *dns.Msg)) {
	for _, qtype := range []uint16{dns.TypeSRV, dns.TypeA} {
		for _, n := range []int{5, 50, 5000} {
			b.Run(fmt.Sprint(dns.TypeToString[qtype], "/", n), func(b *testing.B) {
				r, query := newResponder(b.Context(), table(b, many(n, 8)...), Options{Domain: "autopilot"}), question(service, qtype)
				require.NotEmpty(b, r.reply(query, false).Answer)
				bench(b, r, query)
			})
		}
	}
}

// BenchmarkQueries has eight clients ask over loopback UDP. They do not parse the replies, so that
// the server's share of the time is as large as it can be.
func BenchmarkQueries(b *testing.B) {
	each(b, func(b *testing.B, r *responder, query *dns.Msg) {
		packet, err := query.Pack()
		require.NoError(b, err)
		for i, handler := range []dns.Handler{fixed(r.reply(query, false)), r} {
			b.Run([]string{"fixed", "ours"}[i], func(b *testing.B) {
				s, err := Listen("127.0.0.1:0", table(b), Options{})
				require.NoError(b, err)
				s.handler = handler
				c := run(b, s)
				const clients = 8
				var asking sync.WaitGroup
				b.ResetTimer()
				for first := range clients {
					conn, reply := c.dial("udp").Conn, make([]byte, 512)
					asking.Go(func() {
						for n := first; n < b.N; n += clients {
							_, err := conn.Write(packet)
							if err == nil {
								_, err = conn.Read(reply)
							}
							if err != nil {
								b.Error(err)
								return
							}
						}
					})
				}
				asking.Wait()
				b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "queries/s")
			})
		}
	})
}

// BenchmarkAnswer makes and packs an answer, with no socket.
func BenchmarkAnswer(b *testing.B) {
	each(b, func(b *testing.B, r *responder, query *dns.Msg) {
		b.ReportAllocs()
		for b.Loop() {
			if _, err := r.reply(query, false).Pack(); err != nil {
				b.Fatal(err)
			}
		}
	})
}

// BenchmarkZone is what the first query after a change pays.
func BenchmarkZone(b *testing.B) {
	t := table(b, many(5000, 8)...)
	for b.Loop() {
		newZone(t, "autopilot.", false)
	}
}
