package dnsserver

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/route"
)

func TestNames(t *testing.T) {
	hosted := instance("h", "Web1.example.test", "", route.Passing)
	hosted.Service = "Web"
	c := serve(t, table(t, hosted,
		instance("A", "10.0.0.1", "", route.Passing, "Leader", "leader", "v1.2", "us east"),
		instance("b.rack1", "fd00::2", "", route.Passing, "tcp", "leader.service"),
		instance("c", "10.0.0.3", "", route.Critical, "dead"),
	), Options{})
	const (
		a, b          = "1 1 80 a.node.autopilot.", "1 1 80 b.rack1.node.autopilot."
		empty, absent = "NOERROR, SOA", "NXDOMAIN, SOA"
	)
	for query, want := range map[string]string{
		"SRV db.service.autopilot.":            "NOERROR, " + a + ", " + b,
		"SRV dB.SerVice.AUTOPILOT.":            "NOERROR, " + a + ", " + b,
		"SRV _db._tcp.autopilot.":              "NOERROR, " + a + ", " + b,
		"SRV _db._tcp.service.autopilot.":      "NOERROR, " + a + ", " + b,
		"SRV tcp.db.service.autopilot.":        "NOERROR, " + b,
		"SRV LEADER.db.service.autopilot.":     "NOERROR, " + a,
		"SRV _db._leader.autopilot.":           "NOERROR, " + a,
		"SRV _db._leader.service.autopilot.":   "NOERROR, " + a,
		"SRV v1.2.db.service.autopilot.":       "NOERROR, " + a,
		"SRV _db._v1.2.autopilot.":             "NOERROR, " + a,
		`SRV us\ east.db.service.autopilot.`:   "NOERROR, " + a,
		"A db.service.autopilot.":              "NOERROR, 10.0.0.1",
		"ANY db.service.autopilot.":            "NOERROR, 10.0.0.1",
		"AAAA db.service.autopilot.":           "NOERROR, fd00::2",
		"A a.node.autopilot.":                  "NOERROR, 10.0.0.1",
		"AAAA b.rack1.node.autopilot.":         "NOERROR, fd00::2",
		"A c.node.autopilot.":                  "NOERROR, 10.0.0.3",
		"SRV web.service.autopilot.":           "NOERROR, 1 1 80 web1.example.test.",
		"A web.service.autopilot.":             "SERVFAIL",
		"CNAME web.service.autopilot.":         empty,
		"SRV h.node.autopilot.":                "NOERROR, web1.example.test.",
		"AAAA h.node.autopilot.":               "NOERROR, web1.example.test.",
		"SOA autopilot.":                       "NOERROR, ns.autopilot. hostmaster.autopilot. 1 3600 600 86400 0",
		"A dead.db.service.autopilot.":         empty,
		"AAAA leader.db.service.autopilot.":    empty,
		"TXT db.service.autopilot.":            empty,
		"SRV a.node.autopilot.":                empty,
		"A autopilot.":                         empty,
		"A service.autopilot.":                 empty,
		"A 2.db.service.autopilot.":            empty,
		"A _tcp.autopilot.":                    empty,
		"A rack1.node.autopilot.":              empty,
		"A nothing.service.autopilot.":         absent,
		"A nothing.db.service.autopilot.":      absent,
		"A nothing.node.autopilot.":            absent,
		"A 0a000009.addr.autopilot.":           absent,
		`A db\.service.autopilot.`:             absent,
		"A example.test.":                      "REFUSED",
		"A db.service.notautopilot.":           "REFUSED",
		`A db.service\.autopilot.`:             "REFUSED",
		"A db.service.autopilot.example.test.": "REFUSED",
		"NS .":                                 "REFUSED",
		"AXFR autopilot.":                      "REFUSED",
	} {
		qtype, name, _ := strings.Cut(query, " ")
		assert.Equal(t, want, c.ask(name, dns.StringToType[qtype]), query)
	}
}

func TestTheDomainAndTheTTL(t *testing.T) {
	hosted := instance("h", "h.example.test", "", route.Passing)
	c := serve(t, table(t, instance("a", "10.0.0.1", "", route.Passing), hosted), Options{Domain: "Prod.Example.test.", TTL: 5 * time.Second})
	assert.Equal(t, "REFUSED", c.ask(service, dns.TypeA))
	reply := func(name string, qtype uint16) *dns.Msg {
		m, _ := c.exchange("udp", question(name+".prod.example.test.", qtype))
		return m
	}
	m := reply("db.service", dns.TypeSRV)
	assert.EqualValues(t, 5, m.Answer[0].Header().Ttl)
	assert.Equal(t, "[a.node.prod.example.test.\t5\tIN\tA\t10.0.0.1]", fmt.Sprint(m.Extra))
	assert.Regexp(t, `^\[prod.example.test.\t5\tIN\tSOA\t.* 5]$`, fmt.Sprint(reply("nothing", dns.TypeA).Ns))
	assert.Zero(t, reply("h.node", dns.TypeA).Answer[0].Header().Ttl)
}

func TestEveryTargetResolvesToItsOwnInstance(t *testing.T) {
	var instances []route.Instance
	for i, node := range []string{
		"plain", "UPPER", "under_score", "7", "dotted.name", "with space", "nœud", "-dash", "a..b", "dot.", "*", `back\`, "10.0.0.1:8300",
		strings.Repeat("x", 64), strings.Repeat("x.", 130) + "x", "twin", "twin", "Case", "case",
	} {
		in := instance(node, fmt.Sprintf([]string{"10.0.0.%d", "fd00::%d"}[i%2], i+1), "", route.Passing)
		in.Port = i
		instances = append(instances, in)
	}
	resolver := serve(t, table(t, instances...), Options{}).resolver()
	_, records, err := resolver.LookupSRV(t.Context(), "", "", service)
	require.NoError(t, err)
	require.Len(t, records, len(instances))
	for _, r := range records {
		addresses, err := resolver.LookupHost(t.Context(), r.Target)
		require.NoError(t, err)
		assert.Equal(t, []string{instances[r.Port].Address}, addresses, r.Target)
		assert.Equal(t, r.Port < 5, strings.HasSuffix(r.Target, ".node.autopilot."), r.Target)
	}
}

// FuzzNames has any node resolve through its SRV target, and any tag that fits in a label through its bytes.
func FuzzNames(f *testing.F) {
	f.Add("a", "b")
	f.Add(`\046..`, "\x00 '@;()\"\\\xffÉ")
	f.Add(strings.Repeat("x.", 120)+"x", "_db._tcp")
	f.Fuzz(func(t *testing.T, node, tag string) {
		if node == "" || tag == "" {
			return
		}
		r := seeded(table(t, instance(node, "10.0.0.1", "", route.Passing, tag)), Options{})
		ask := func(name string, qtype uint16) dns.RR {
			packet, err := r.reply(question(name, qtype), false).Pack()
			require.NoError(t, err)
			var m dns.Msg
			require.NoError(t, m.Unpack(packet))
			require.Len(t, m.Answer, 1, name)
			return m.Answer[0]
		}
		assert.Equal(t, "10.0.0.1", dns.Field(ask(ask(service, dns.TypeSRV).(*dns.SRV).Target, dns.TypeA), 1))
		if len(tag) < 64 && !strings.Contains(tag, ".") {
			label, _, err := dns.UnpackDomainName(append(append([]byte{byte(len(tag))}, tag...), 0), 0)
			require.NoError(t, err)
			ask(label+service, dns.TypeA)
		}
	})
}
