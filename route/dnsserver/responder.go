package dnsserver

import (
	"cmp"
	"context"
	"iter"
	"math"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/autopilot/autopilot/route"
	"github.com/autopilot/autopilot/route/internal/derived"
	"github.com/autopilot/autopilot/route/internal/weighted"
)

// maxUDPSize fits in the smallest packet that IPv6 must carry, so that no answer is fragmented.
const maxUDPSize = 1232

// A responder turns a query into its reply.
type responder struct {
	domain       string // in lower case, with the final dot
	addressLimit int
	ttl          uint32
	zone         *derived.Value[route.Table, *zone]
	random       weighted.Random
	hosts        *hosts
}

func newResponder(open context.Context, source route.Source, o Options) *responder {
	r := &responder{
		domain: dns.CanonicalName(o.Domain), addressLimit: cmp.Or(o.ARecordLimit, math.MaxInt),
		ttl: uint32(o.TTL / time.Second), random: rand.Uint64N,
		hosts: &hosts{open: open, resolver: o.Resolver, now: time.Now, known: map[string]*host{}},
	}
	r.zone = derived.New(source.Table, func(t *route.Table) *zone { return newZone(t, r.domain, o.OnlyPassing) })
	return r
}

func (r *responder) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	_, overTCP := w.LocalAddr().(*net.TCPAddr)
	_ = w.WriteMsg(r.reply(query, overTCP)) // the client has gone
}

func (r *responder) reply(query *dns.Msg, overTCP bool) *dns.Msg {
	m := new(dns.Msg).SetReply(query)
	size, edns := dns.MinMsgSize, query.IsEdns0()
	if edns != nil {
		m.SetEdns0(maxUDPSize, edns.Do())
		size = min(max(size, int(edns.UDPSize())), maxUDPSize)
	}
	if overTCP {
		size = dns.MaxMsgSize
	}
	m.Rcode = errorCode(query)
	if m.Rcode == dns.RcodeSuccess {
		r.answer(m, size)
	}
	m.Compress = true
	return m
}

// errorCode returns the code for a query that cannot be answered whatever its name.
func errorCode(query *dns.Msg) int {
	edns := query.IsEdns0()
	for _, rr := range query.Extra {
		if opt, is := rr.(*dns.OPT); is && (opt != edns || opt.Hdr.Name != ".") {
			return dns.RcodeFormatError // RFC 6891, section 6.1.1
		}
	}
	switch {
	case query.Opcode != dns.OpcodeQuery:
		return dns.RcodeNotImplemented
	case len(query.Question) != 1 || query.Question[0].Qclass == 0: // package dns lets a packet end early
		return dns.RcodeFormatError
	case edns != nil && edns.Version() != 0:
		return dns.RcodeBadVers
	}
	q := query.Question[0]
	if q.Qclass != dns.ClassINET && q.Qclass != dns.ClassANY || q.Qtype == dns.TypeAXFR || q.Qtype == dns.TypeIXFR {
		return dns.RcodeRefused
	}
	return dns.RcodeSuccess
}

// answer fills in the reply to a sound query, in up to size bytes.
func (r *responder) answer(m *dns.Msg, size int) {
	q := m.Question[0]
	name := strings.ToLower(q.Name) // package dns has escaped all but ASCII
	if !r.owns(name) {
		m.Rcode = dns.RcodeRefused
		return
	}
	z, err := r.zone.Load()
	if err != nil {
		m.Rcode = dns.RcodeServerFailure
		addExtendedError(m, err)
		return
	}
	m.Authoritative = true
	found := z.names[name]
	if found == nil {
		m.Rcode, found = dns.RcodeNameError, noRecords
	}
	switch rrtype, set := found.set(q.Qtype); {
	case name == r.domain && (q.Qtype == dns.TypeSOA || q.Qtype == dns.TypeANY):
		m.Answer = []dns.RR{r.soa()}
	case set == nil:
	case set == found.hosts && rrtype != dns.TypeCNAME:
		resolved, err := r.resolve(z, rrtype, set)
		if len(resolved) == 0 && err != nil {
			m.Rcode, m.Authoritative = dns.RcodeServerFailure, false
			addExtendedError(m, err)
			return
		}
		r.draw(m, rrtype, slices.Values(resolved), len(resolved), size)
	default:
		r.draw(m, rrtype, set.Order(r.random), set.Len(), size)
	}
	if len(m.Answer) == 0 && !m.Truncated {
		m.Ns = []dns.RR{r.soa()}
	}
}

// resolve returns the A or AAAA records of some hosts, drawn by weight, and the error of any that failed.
func (r *responder) resolve(z *zone, rrtype uint16, set *weighted.Set[endpoint]) (resolved []endpoint, err error) {
	var lookups []func() ([]net.IP, error)
	for e := range set.Order(r.random) {
		lookup := func() ([]net.IP, error) { return z.addresses(e.target, r.random), nil }
		if !r.owns(e.target) { // a resolver would only bring the query back here
			lookup = r.hosts.start(e.target)
		}
		lookups = append(lookups, lookup)
		if len(lookups) == maxHosts {
			break
		}
	}
	seen := map[string]bool{}
	for _, wait := range lookups {
		ips, failure := wait()
		err = cmp.Or(err, failure)
		for _, ip := range ips {
			if (len(ip) == net.IPv4len) == (rrtype == dns.TypeA) && !seen[string(ip)] {
				seen[string(ip)], resolved = true, append(resolved, endpoint{ip: ip})
			}
		}
	}
	return resolved, err
}

// owns reports whether a name is in the domain. A dot may be escaped, so a suffix does not tell.
func (r *responder) owns(name string) bool {
	for at, end := 0, false; !end; at, end = dns.NextLabel(name, at) {
		if name[at:] == r.domain {
			return true
		}
	}
	return false
}

// set returns the records that answer a type. One set is enough for ANY (RFC 8482).
func (r *records) set(qtype uint16) (rrtype uint16, set *weighted.Set[endpoint]) {
	switch every := qtype == dns.TypeANY; {
	case r.hosts != nil && r.srv == nil: // a node, which has no other records, so it can be an alias whatever the type
		return dns.TypeCNAME, r.hosts
	case qtype == dns.TypeSRV:
		return dns.TypeSRV, r.srv
	case r.a != nil && (qtype == dns.TypeA || every):
		return dns.TypeA, r.a
	case r.aaaa != nil && (qtype == dns.TypeAAAA || every):
		return dns.TypeAAAA, r.aaaa
	case qtype == dns.TypeA || every:
		return dns.TypeA, r.hosts
	case qtype == dns.TypeAAAA:
		return dns.TypeAAAA, r.hosts
	default:
		return qtype, nil
	}
}

// draw answers with as many of n records as fit. It never looks at the others.
func (r *responder) draw(m *dns.Msg, rrtype uint16, order iter.Seq[endpoint], n, size int) {
	// A record begins with a pointer to the question's name, and its type, class, TTL and length.
	const preamble = 2 + 10
	limit, room := r.addressLimit, size-m.Len()
	switch rrtype {
	case dns.TypeSRV:
		limit = n
	case dns.TypeCNAME:
		limit = 1
	}
	drawn := make([]endpoint, 0, min(limit, n, room/(preamble+net.IPv4len)))
	for e := range order {
		room -= preamble + e.size(rrtype)
		if room < 0 {
			m.Truncated = true
			break
		}
		drawn = append(drawn, e)
		if len(drawn) == limit {
			break
		}
	}
	m.Answer = make([]dns.RR, len(drawn))
	for i, e := range drawn {
		m.Answer[i] = e.record(m.Question[0].Name, rrtype, r.ttl)
	}
	if rrtype == dns.TypeSRV && !m.Truncated {
		r.addTargets(m, drawn, room, size)
	}
}

// addTargets adds the addresses of as many SRV targets as fit in the room that is left. Leaving
// some out does not make an answer truncated (RFC 2181, section 9).
func (r *responder) addTargets(m *dns.Msg, drawn []endpoint, room, size int) {
	added := make(map[string]bool, len(drawn))
	extra := make([]dns.RR, 0, len(drawn)+len(m.Extra))
	for _, e := range drawn {
		if e.ip == nil || added[e.target] {
			continue
		}
		rrtype := dns.TypeA
		if len(e.ip) == net.IPv6len {
			rrtype = dns.TypeAAAA
		}
		added[e.target], extra = true, append(extra, e.record(e.target, rrtype, r.ttl))
		room -= dns.Len(extra[len(extra)-1])
	}
	m.Extra = append(extra, m.Extra...)
	if room < 0 { // only then does it matter how well their names compress
		m.Truncate(size)
		m.Truncated = false
	}
}

// size returns the most that a record's data takes. An SRV target is never compressed (RFC 2782).
func (e endpoint) size(rrtype uint16) int {
	switch rrtype {
	case dns.TypeSRV:
		return 6 + len(e.target) + 1
	case dns.TypeCNAME:
		return len(e.target) + 1
	default:
		return len(e.ip)
	}
}

func (e endpoint) record(name string, rrtype uint16, ttl uint32) dns.RR {
	header := dns.RR_Header{Name: name, Rrtype: rrtype, Class: dns.ClassINET, Ttl: ttl}
	switch rrtype {
	case dns.TypeSRV:
		return &dns.SRV{Hdr: header, Priority: 1, Weight: uint16(min(e.weight, math.MaxUint16)), Port: e.port, Target: e.target}
	case dns.TypeA:
		return &dns.A{Hdr: header, A: e.ip}
	case dns.TypeAAAA:
		return &dns.AAAA{Hdr: header, AAAA: e.ip}
	default:
		header.Ttl = 0 // it may be one of several, drawn for this query
		return &dns.CNAME{Hdr: header, Target: e.target}
	}
}

// soa tells resolvers how long to cache an empty answer (RFC 2308). Its other figures are for zone
// transfers, which are refused.
func (r *responder) soa() dns.RR {
	return &dns.SOA{
		Hdr: dns.RR_Header{Name: r.domain, Rrtype: dns.TypeSOA, Class: dns.ClassINET, Ttl: r.ttl},
		Ns:  "ns." + r.domain, Mbox: "hostmaster." + r.domain, Serial: 1, Refresh: 3600, Retry: 600, Expire: 86400, Minttl: r.ttl,
	}
}

// addExtendedError gives a client that speaks EDNS the cause of a SERVFAIL (RFC 8914). Dig prints it.
func addExtendedError(m *dns.Msg, err error) {
	const fits = 220 // in 512 bytes, with the longest question
	if edns, text := m.IsEdns0(), err.Error(); edns != nil {
		text = strings.ToValidUTF8(text[:min(len(text), fits)], "")
		edns.Option = append(edns.Option, &dns.EDNS0_EDE{InfoCode: dns.ExtendedErrorCodeNotReady, ExtraText: text})
	}
}
