package dnsserver

import (
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/route"
)

func TestSRVRecordsCarryTheWeights(t *testing.T) {
	mixed := table(t,
		instance("a", "10.0.0.1", "", route.Passing), instance("b", "10.0.0.2", "600/30", route.Passing),
		instance("c", "10.0.0.3", "100/7", route.Passing), instance("d", "10.0.0.4", "100/7", route.Passing),
		instance("e", "10.0.0.5", "100/7", route.Warning), instance("f", "10.0.0.6", "100/7", route.Critical),
		instance("g", "10.0.0.7", "100/7", route.Maintenance))
	record := func(weight int, node string) string { return fmt.Sprintf("1 %d 80 %s.node.autopilot.", weight, node) }
	passing := []string{record(1, "a"), record(600, "b"), record(100, "c"), record(100, "d")}
	cases := map[client][]string{
		serve(t, mixed, Options{ARecordLimit: 1}):                              append(slices.Clone(passing), record(7, "e")),
		serve(t, mixed, Options{OnlyPassing: true}):                            passing,
		serve(t, table(t, instance("a", "10.0.0.1", "50/5", "OK")), Options{}): {record(1, "a")},
	}

	for c, want := range cases {
		_, records, err := c.resolver().LookupSRV(t.Context(), "db", "tcp", "autopilot.")
		require.NoError(t, err)
		var got []string
		for _, r := range records {
			got = append(got, fmt.Sprintf("%d %d %d %s", r.Priority, r.Weight, r.Port, r.Target))
		}
		assert.ElementsMatch(t, want, got)
	}

	t.Run("dig", func(t *testing.T) {
		if _, err := exec.LookPath("dig"); err != nil {
			t.Skip("dig is not installed")
		}
		for c, want := range cases {
			host, port, _ := net.SplitHostPort(c.address)
			out, err := exec.CommandContext(t.Context(), "dig", "-r", "@"+host, "-p", port, "+short", "+timeout=30", service, "SRV").Output()
			require.NoError(t, err)
			assert.ElementsMatch(t, want, strings.Split(strings.TrimSpace(string(out)), "\n"))
		}
	})
}

// firsts counts the first answers to n queries.
func firsts(r *responder, n int, qtype uint16) map[string]int {
	counts, query := map[string]int{}, question(service, qtype)
	for range n {
		counts[dns.Field(r.reply(query, false).Answer[0], 1)]++
	}
	return counts
}

func TestFirstAddressesFollowTheWeights(t *testing.T) {
	for qtype, prefix := range map[uint16]string{dns.TypeA: "10.0.0.", dns.TypeAAAA: "fd00::"} {
		source := table(t, instance("a", prefix+"1", "10/1", route.Passing), instance("b", prefix+"2", "20/2", route.Warning),
			instance("c", prefix+"3", "10/1", route.Passing), instance("zero", prefix+"4", "50/0", route.Warning))
		counts := firsts(seeded(source, Options{}), 22000, qtype)
		t.Log(counts)
		assert.Len(t, counts, 3)
		for last, want := range map[string]int{"1": 10000, "2": 2000, "3": 10000} {
			assert.InDelta(t, want, counts[prefix+last], 220, last) // three standard deviations of a and c
		}
		assert.Len(t, seeded(source, Options{}).reply(question(service, qtype), false).Answer, 4)

		limited := seeded(source, Options{ARecordLimit: 2}).reply(question(service, qtype), false)
		assert.Len(t, limited.Answer, 2)
		assert.False(t, limited.Truncated, "a limit is no reason to ask again")
	}

	zeros := table(t, instance("a", "10.0.0.1", "9/0", route.Warning), instance("b", "10.0.0.2", "1/0", route.Warning))
	assert.InDelta(t, 500, firsts(seeded(zeros, Options{}), 1000, dns.TypeA)["10.0.0.1"], 50)
}

func TestHostNameComesBeforeAnAddressOfWeightZero(t *testing.T) {
	source := table(t, instance("a", "10.0.0.1", "9/0", route.Warning), instance("b", "b.node.example.test", "9/0", route.Passing))
	assert.Equal(t, "NOERROR, 10.9.0.2", serve(t, source, Options{Resolver: outside(t).resolver()}).ask(service, dns.TypeA))
}

func TestInstancesAtOneAddressAreOneRecordWithAllTheirWeight(t *testing.T) {
	source := table(t, instance("a", "10.0.0.1", "1/1", route.Passing), instance("b", "::ffff:10.0.0.1", "2/1", route.Passing),
		instance("c", "10.0.0.2", "1/1", route.Passing))
	assert.Equal(t, "NOERROR, 10.0.0.1, 10.0.0.2", serve(t, source, Options{}).ask(service, dns.TypeA))
	assert.InDelta(t, 3000, firsts(seeded(source, Options{}), 4000, dns.TypeA)["10.0.0.1"], 85)

	source = table(t, instance("a", "db.test", "40000/1", route.Passing), instance("b", "DB.test.", "40000/1", route.Passing))
	assert.Equal(t, "NOERROR, 1 65535 80 db.test.", serve(t, source, Options{}).ask(service, dns.TypeSRV))
}
