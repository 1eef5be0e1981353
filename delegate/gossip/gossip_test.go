package gossip_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/hashicorp/serf/serf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/gossip"
	"github.com/autopilot/autopilot/internal/testkit/ports"
)

var (
	_ autopilot.Notifier         = (*gossip.Gossip)(nil)
	_ raft.ServerAddressProvider = (*gossip.Gossip)(nil)
)

var free = ports.Range{First: 24000}

func quick(c *serf.Config) {
	m := c.MemberlistConfig
	m.ProbeInterval, m.ProbeTimeout, m.GossipInterval = 300*time.Millisecond, 150*time.Millisecond, 20*time.Millisecond
	c.LeavePropagateDelay = 100 * time.Millisecond
}

func options(id raft.ServerID, join ...*gossip.Gossip) gossip.Options {
	o := gossip.Options{Self: autopilot.Server{ID: id, Address: raft.ServerAddress(id + ":8300")}, Bind: free.Next(), Tune: quick}
	for _, g := range join {
		o.Join = append(o.Join, g.Addr())
	}
	return o
}

func start(t *testing.T, o gossip.Options) *gossip.Gossip {
	t.Helper()
	g, err := gossip.Start(o)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, g.Close()) })
	return g
}

// lists waits until g's list reads as want, such as "a alive, b 1.2.0 failed". A version tells apart the
// processes of one server.
func lists(t *testing.T, g *gossip.Gossip, want string) {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.Equal(t, want, list(t, g)) }, 30*time.Second, 10*time.Millisecond)
}

func list(t require.TestingT, g *gossip.Gossip) string {
	servers, err := g.KnownServers(context.Background())
	require.NoError(t, err)
	var got []string
	for _, s := range servers {
		got = append(got, fmt.Sprint(strings.TrimSpace(fmt.Sprint(s.ID, " ", s.Version)), " ", s.Status))
	}
	return strings.Join(got, ", ")
}

// addressWhile returns a server's address at a time when g's list reads as want. A list can change
// back, as a process that was taken for failed may have refuted that before it ended.
func addressWhile(t *testing.T, g *gossip.Gossip, id raft.ServerID, want string) raft.ServerAddress {
	t.Helper()
	for {
		lists(t, g, want)
		before := list(t, g)
		address, err := g.ServerAddr(id)
		if before == want && list(t, g) == want {
			require.NoError(t, err)
			return address
		}
	}
}

func TestRecordsTravelWhole(t *testing.T) {
	t.Parallel()
	a := start(t, options("a"))
	o := options("b", a)
	o.Self.Version, o.Self.ReadReplica, o.Self.LeaderPriority, o.Self.Tags = "1.2.0", true, -3, map[string]string{"zone": "é"}
	b := start(t, o)
	lists(t, a, "a alive, b 1.2.0 alive")
	want := o.Self
	want.Status = autopilot.StatusAlive
	got, _ := a.Server("b")
	assert.Equal(t, want, got)

	changed := a.Changed()
	require.NoError(t, b.Update(drain))
	<-changed
	require.Eventually(t, func() bool { s, _ := a.Server("b"); return s.Drain }, 30*time.Second, 10*time.Millisecond)

	require.ErrorContains(t, b.Update(func(s *autopilot.Server) { s.ID = "c" }), "cannot change its ID")
	require.ErrorContains(t, b.Update(func(s *autopilot.Server) { s.Tags["big"] = strings.Repeat("x", 512) }), "512")
	got, _ = b.Server("b")
	assert.Equal(t, want.Tags, got.Tags)
}

func TestLeavingIsNotFailing(t *testing.T) {
	t.Parallel()
	a := start(t, options("a"))
	b, c := start(t, options("b", a)), start(t, options("c", a))
	lists(t, a, "a alive, b alive, c alive")
	require.ErrorContains(t, a.RemoveFailedServer(t.Context(), autopilot.Server{ID: "c"}), "alive in the gossip")

	require.NoError(t, b.Leave())
	_, err := b.KnownServers(t.Context())
	require.ErrorContains(t, err, "no longer gossiping")
	require.NoError(t, c.Close())
	lists(t, a, "a alive, b left, c failed")

	require.NoError(t, a.RemoveFailedServer(t.Context(), autopilot.Server{ID: "c"}))
	lists(t, a, "a alive, b left")
	start(t, options("c", a))
	lists(t, a, "a alive, b left, c alive")
}

// reserve returns an address that refuses to talk until it is given up.
func reserve(t *testing.T) (address string, giveUp func()) {
	l, err := net.Listen("tcp", free.Next())
	require.NoError(t, err)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			conn.Close()
		}
	}()
	t.Cleanup(func() { l.Close() })
	return l.Addr().String(), func() { l.Close() }
}

func TestNoListUntilJoinedAndSynced(t *testing.T) {
	t.Parallel()
	seed, giveUp := reserve(t)
	own, giveUpOwn := reserve(t)
	o := options("b")
	o.Bind, o.Join = own, []string{own, seed} // joining itself proves nothing
	giveUpOwn()
	b := start(t, o)
	assert.Never(t, func() bool { _, err := b.KnownServers(t.Context()); return err == nil }, 1500*time.Millisecond, 10*time.Millisecond)

	giveUp()
	o = options("a")
	o.Bind = seed
	start(t, o)
	lists(t, b, "a alive, b alive")

	o = options("only")
	o.Alone = func() bool { return true }
	lists(t, start(t, o), "only alive")
}

func TestServerIsFoundAtANewAddressOnceItsOldProcessIsGone(t *testing.T) {
	t.Parallel()
	a := start(t, options("a"))
	process := func(version string, address raft.ServerAddress) *gossip.Gossip {
		o := options("b", a)
		o.Self.Version, o.Self.Address = version, address
		return start(t, o)
	}
	require.NoError(t, process("1.0.0", "b:8300").Close())
	b := process("2.0.0", "b:8300")
	lists(t, b, "a alive, b 2.0.0 alive")

	time.Sleep(2 * time.Millisecond) // start times have a resolution of one
	process("3.0.0", "another:8300")
	// Both run, so the autopilot holds b.
	assert.EqualValues(t, "b:8300", addressWhile(t, a, "b", "a alive, b 3.0.0 alive, b 2.0.0 alive"))

	require.NoError(t, b.Close())
	assert.EqualValues(t, "another:8300", addressWhile(t, a, "b", "a alive, b 3.0.0 alive"))
}

func TestKeyKeepsStrangersOut(t *testing.T) {
	t.Parallel()
	keyed := func(o gossip.Options, key string) gossip.Options { o.Key = []byte(key); return o }
	a := start(t, keyed(options("a"), "0123456789abcdef"))
	stranger, plain := start(t, keyed(options("x", a), "fedcba9876543210")), start(t, options("y", a))
	start(t, keyed(options("b", a), "0123456789abcdef"))
	lists(t, a, "a alive, b alive")
	assert.Never(t, func() bool {
		return slices.ContainsFunc([]*gossip.Gossip{stranger, plain}, func(g *gossip.Gossip) bool { _, known := g.Server("a"); return known })
	}, time.Second, 10*time.Millisecond)
}

func TestMalformedTagsAffectThatMemberAlone(t *testing.T) {
	t.Parallel()
	a := start(t, options("a"))
	raw := func(name string, tags map[string]string) *serf.Serf {
		c := serf.DefaultConfig()
		quick(c)
		c.NodeName, c.Tags, c.Logger = name, tags, log.New(io.Discard, "", 0)
		c.MemberlistConfig.BindAddr, c.MemberlistConfig.BindPort, c.MemberlistConfig.Logger = "127.0.0.1", 0, c.Logger
		s, err := serf.Create(c)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, s.Shutdown()) })
		_, err = s.Join([]string{a.Addr()}, true)
		require.NoError(t, err)
		return s
	}
	raw("no tags", nil)
	raw("no address", map[string]string{"ap.id": "x"})
	raw("bad flag", map[string]string{"ap.id": "y", "ap.raft": "y:1", "ap.replica": "maybe"})
	spoilt := raw("good at first", map[string]string{"ap.id": "z", "ap.raft": "z:1", "ap.replica": "1", "ap.later": "skipped"})
	lists(t, a, "a alive, z alive")

	eventually(t, "serf has sent the change", func() bool { // it may drop one, as publish explains
		return spoilt.SetTags(map[string]string{"ap.id": "z", "ap.raft": "z:2", "ap.priority": "high"}) == nil
	})
	start(t, options("b", a))
	lists(t, a, "a alive, b alive, z alive")
	z, _ := a.Server("z")
	assert.Equal(t, autopilot.Server{ID: "z", Address: "z:1", Status: autopilot.StatusAlive, ReadReplica: true}, z)
}

func TestBadOptionsAreNamed(t *testing.T) {
	for want, spoil := range map[string]func(*gossip.Options){
		"has no ID":                     func(o *gossip.Options) { o.Self.ID = "" },
		"reserved":                      func(o *gossip.Options) { o.Self.Tags = map[string]string{"ap.id": "x"} },
		"the address to bind":           func(o *gossip.Options) { o.Bind = "" },
		"the address to join":           func(o *gossip.Options) { o.Join = []string{"127.0.0.1"} },
		"a host to advertise is needed": func(o *gossip.Options) { o.Bind = "0.0.0.0:0" },
		"key size":                      func(o *gossip.Options) { o.Key = []byte("short") },
	} {
		o := options("a")
		spoil(&o)
		_, err := gossip.Start(o)
		assert.ErrorContains(t, err, want)
	}
}

func TestAdvertiseTakesAnIPv6AddressWithOrWithoutBrackets(t *testing.T) {
	t.Parallel()
	for _, host := range []string{"::1", "[::1]"} {
		o := options("a")
		o.Advertise = host
		assert.Equal(t, strings.Replace(o.Bind, "127.0.0.1", "[::1]", 1), start(t, o).Addr())
	}
	for _, host := range []string{"[::1]:8301", "127.0.0.1:8301", "localhost:8301", "[::1", "[localhost]", "[127.0.0.1]", "[]"} {
		o := options("a")
		o.Advertise = host
		_, err := gossip.Start(o)
		assert.ErrorContains(t, err, fmt.Sprintf("a host name or an IP address without a port, not %q", host))
	}
}

func Example() {
	// Pass a to autopilot.New, and to raft's transport as its ServerAddressProvider.
	a, err := gossip.Start(gossip.Options{Self: autopilot.Server{ID: "a", Address: "127.0.0.1:8300"}, Bind: "127.0.0.1:0"})
	if err != nil {
		panic(err)
	}
	defer a.Close()
	b, err := gossip.Start(gossip.Options{
		Self: autopilot.Server{ID: "b", Address: "127.0.0.1:8301", Tags: map[string]string{"zone": "west"}},
		Bind: "127.0.0.1:0", Join: []string{a.Addr()},
	})
	if err != nil {
		panic(err)
	}
	defer b.Close()

	for {
		changed := a.Changed()
		if s, known := a.Server("b"); known {
			fmt.Println(s.ID, "is", s.Status, "in", s.Tags["zone"])
			return
		}
		<-changed
	}
	// Output: b is alive in west
}
