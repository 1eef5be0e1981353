package dnsserver

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/route"
)

func TestSixHundredInstancesFitOneTCPAnswer(t *testing.T) {
	c := serve(t, table(t, many(600, 30)...), Options{})
	m, size := c.exchange("tcp", question(service, dns.TypeSRV))
	t.Log(size, "bytes")
	assert.False(t, m.Truncated)
	assert.Equal(t, []int{600, 600}, []int{len(m.Answer), len(m.Extra)})
	assert.Len(t, strings.TrimSuffix(m.Answer[0].(*dns.SRV).Target, "."), 45)

	_, records, err := c.resolver().LookupSRV(t.Context(), "", "", service) // it asks over UDP first
	require.NoError(t, err)
	assert.Len(t, records, 600)
}

func TestFiveThousandInstancesAreCutToFit(t *testing.T) {
	c := serve(t, table(t, many(5000, 30)...), Options{})
	for _, way := range []struct {
		network      string
		offer, limit int
	}{{"udp", 0, 512}, {"udp", 100, 512}, {"udp", 800, 800}, {"udp", 4096, 1232}, {"tcp", 0, 65535}, {"tcp", 512, 65535}} {
		for qtype, recordSize := range map[uint16]int{dns.TypeA: 16, dns.TypeSRV: 65} {
			query := question(service, qtype)
			if way.offer > 0 {
				query.SetEdns0(uint16(way.offer), false)
			}
			m, size := c.exchange(way.network, query)
			assert.True(t, m.Truncated, way)
			assert.True(t, size <= way.limit && size+recordSize > way.limit, "%v: %d bytes", way, size)
			assert.Len(t, m.Extra, len(query.Extra), "the OPT record alone is kept")
			assert.Len(t, m.Answer, len(dns.Dedup(append([]dns.RR{}, m.Answer...), nil)))
		}
	}
	_, records, err := c.resolver().LookupSRV(t.Context(), "", "", service)
	require.NoError(t, err)
	assert.Greater(t, len(records), 1000)
}

func TestTheRecordsThatAreKeptAreDrawnByWeight(t *testing.T) {
	instances := many(1000, 5)
	for i := range instances {
		instances[i].Checks[0].Status, instances[i].Weights.Warning = route.Warning, []int{9, 1, 0, 0}[i%4]
	}
	r, kept, all := seeded(table(t, instances...), Options{}), map[uint16]float64{}, 0.0
	for range 500 {
		for _, rr := range r.reply(question(service, dns.TypeSRV), false).Answer {
			kept[rr.(*dns.SRV).Weight]++
			all++
		}
	}
	assert.Zero(t, kept[0])
	assert.InDelta(t, 0.9, kept[9]/all, 0.015)
}

// The sizes are worked out before the answer is packed, so packing is the judge.
func TestAdditionalRecordsGoFirstAndEveryAnswerFits(t *testing.T) {
	random, seen := rand.New(rand.NewPCG(1, 0)), map[string]int{}
	for range 400 {
		tag := strings.Repeat("é", 1+random.IntN(30))
		var instances []route.Instance
		for i := range 1 + random.IntN(16) {
			address := fmt.Sprintf([]string{"10.0.0.%d", "fd00::%d"}[random.IntN(2)], i+1)
			node := fmt.Sprint(strings.Repeat([]string{"n", "?"}[random.IntN(2)], random.IntN(40)), i)
			instances = append(instances, instance(node, address, "", route.Passing, tag))
		}
		query, limit := question([]string{service, escape(tag) + ".DB.service.AutoPilot."}[random.IntN(2)], dns.TypeSRV), 512
		if random.IntN(2) == 0 {
			limit += random.IntN(700)
			query.SetEdns0(uint16(limit), false)
		}
		m := seeded(table(t, instances...), Options{}).reply(query, false)
		packet, err := m.Pack()
		require.NoError(t, err)
		require.LessOrEqual(t, len(packet), limit)
		require.Equal(t, len(m.Answer) < len(instances), m.Truncated)
		switch additional := len(m.Extra) - len(query.Extra); {
		case m.Truncated:
			require.Zero(t, additional)
			seen["answers cut"]++
		case additional < len(instances):
			require.Greater(t, len(packet)+2+10+16, limit, "another would have fitted")
			seen["additional cut"]++
		default:
			seen["whole"]++
		}
	}
	assert.Len(t, seen, 3, seen)
}
