package dnsserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/installed"
	"github.com/autopilot/autopilot/route"
)

// outside serves the hosts a, b and six, under node.example.test.
func outside(t *testing.T) client {
	return serve(t, table(t, instance("a", "10.9.0.1", "", route.Passing), instance("b", "10.9.0.2", "", route.Passing),
		instance("six", "fd00::6", "", route.Passing)), Options{Domain: "example.test"})
}

func onHosts(t *testing.T, hostsAndWeights ...string) *route.Table {
	var instances []route.Instance
	for _, text := range hostsAndWeights {
		name, weights, _ := strings.Cut(text, " ")
		instances = append(instances, instance(name, name+".node.example.test", weights, route.Passing))
	}
	return table(t, instances...)
}

func TestAServiceOnHostNamesHasTheirAddresses(t *testing.T) {
	o := Options{Resolver: outside(t).resolver()}
	c := serve(t, onHosts(t, "a", "b", "six", "missing"), o)
	assert.Equal(t, "NOERROR, 10.9.0.1, 10.9.0.2", c.ask(service, dns.TypeA))
	assert.Equal(t, "NOERROR, fd00::6", c.ask(service, dns.TypeAAAA))
	assert.Equal(t, "NOERROR, SOA", serve(t, onHosts(t, "a"), o).ask(service, dns.TypeAAAA))
	assert.InDelta(t, 3000, firsts(seeded(onHosts(t, "a 3/1", "b 1/1"), o), 4000, dns.TypeA)["10.9.0.1"], 85)
}

func TestAHostNameInTheDomainNeedsNoResolver(t *testing.T) {
	target := instance("n", "10.0.0.7", "", route.Passing)
	target.Service = "other"
	source := table(t, target, instance("a", "n.node.autopilot", "", route.Passing), instance("loop", service, "", route.Passing))
	assert.Equal(t, "NOERROR, 10.0.0.7", serve(t, source, Options{}).ask(service, dns.TypeA))
}

func TestAddressesOutlastAResolverThatFailsForAMinute(t *testing.T) {
	var dials, seconds atomic.Int64
	resolver := outside(t).resolver()
	dial := resolver.Dial
	resolver.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		if seconds.Load() > 0 {
			return nil, errors.New("unreachable")
		}
		return dial(ctx, network, address)
	}
	r := seeded(onHosts(t, "a"), Options{Resolver: resolver})
	r.hosts.now = func() time.Time { return time.Unix(seconds.Load(), 0) }
	ask := func() *dns.Msg { return r.reply(question(service, dns.TypeA), false) }

	require.Len(t, ask().Answer, 1)
	first := dials.Load()
	require.Len(t, ask().Answer, 1)
	assert.Equal(t, first, dials.Load())

	seconds.Store(30)
	require.Len(t, ask().Answer, 1)
	require.Eventually(t, func() bool { return dials.Load() > first }, time.Minute, time.Millisecond)
	require.Len(t, ask().Answer, 1)
	require.Eventually(t, func() bool { seconds.Add(10); return ask().Rcode == dns.RcodeServerFailure }, time.Minute, time.Millisecond)
	assert.Greater(t, seconds.Load(), int64(60))
}

func TestATCPConnectionCarriesAnyNumberOfQueries(t *testing.T) {
	conn := serve(t, table(t, many(1, 2)...), Options{}).dial("tcp")
	for i := range 300 {
		require.NoError(t, conn.WriteMsg(question(service, dns.TypeA)), i)
		_, err := conn.ReadMsg()
		require.NoError(t, err, i)
	}
}

// unbound refuses every name but those of the two servers, so it asks no other.
const unboundConfig = `server:
  interface: 127.0.0.1@%s
  username: ""
  chroot: ""
  pidfile: ""
  use-syslog: no
  do-ip6: no
  outgoing-interface: 127.0.0.1
  do-not-query-localhost: no
  module-config: iterator
  cache-min-ttl: 30
  local-zone: . refuse
  local-zone: autopilot. transparent
  local-zone: test. nodefault
  local-zone: example.test. transparent
forward-zone:
  name: .
  forward-addr: %[3]s
stub-zone:
  name: autopilot.
  stub-addr: %[2]s
stub-zone:
  name: example.test.
  stub-addr: %[3]s
`

func TestHostNamesBehindUnbound(t *testing.T) {
	unbound, hosts := installed.Program(t, "unbound"), outside(t)
	ours := serve(t, onHosts(t, "a", "b"), Options{Resolver: hosts.resolver(), TTL: 30 * time.Second})
	port, config := installed.FreePorts(t, 1)[0], filepath.Join(t.TempDir(), "unbound.conf")
	at := strings.NewReplacer(":", "@").Replace
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, unboundConfig, port, at(ours.address), at(hosts.address)), 0o600))
	installed.Start(t, exec.Command(unbound, "-d", "-c", config))
	behind := client{t, "127.0.0.1:" + port}
	require.Eventually(t, func() bool {
		_, err := dns.Exchange(question("autopilot.", dns.TypeSOA), behind.address)
		return err == nil
	}, 30*time.Second, 20*time.Millisecond)

	for range 2 { // the second time from its cache
		addresses, err := behind.resolver().LookupHost(t.Context(), service)
		require.NoError(t, err)
		_, records, err := behind.resolver().LookupSRV(t.Context(), "", "", service)
		require.NoError(t, err)
		require.Len(t, records, 2)
		assert.ElementsMatch(t, []string{"10.9.0.1", "10.9.0.2"}, addresses)
		assert.ElementsMatch(t, []string{"a.node.example.test.", "b.node.example.test."}, []string{records[0].Target, records[1].Target})

		addresses, err = behind.resolver().LookupHost(t.Context(), "a.node.autopilot.")
		require.NoError(t, err)
		assert.Equal(t, []string{"10.9.0.1"}, addresses)
	}
}
