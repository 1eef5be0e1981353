package gossip_test

import (
	"context"
	"encoding/json"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/memberlist"
	"github.com/hashicorp/raft"
	"github.com/hashicorp/serf/serf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/gossip"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/testkit/output"
	"github.com/autopilot/autopilot/monitor"
)

// A node gossips with an identity. It has no raft until withRaft.
type node struct {
	*gossip.Gossip
	id        raft.ServerID
	mon       *monitor.Monitor
	store     *raft.InmemStore
	logs      raft.LogStore
	transport *raft.InmemTransport
}

// What a node may have on its disk, besides an identity.
const blank, unnamed, unsure = "", "state from before identities", "a provisional identity"

func startNode(t *testing.T, disk string, o gossip.Options) *node {
	t.Helper()
	n := newNode(t, disk, o)
	n.start(t)
	return n
}

func newNode(t *testing.T, disk string, o gossip.Options) *node {
	t.Helper()
	n := &node{Gossip: gossip.New(o), id: o.Self.ID, store: raft.NewInmemStore()}
	_, n.transport = raft.NewInmemTransport(o.Self.Address)
	n.mon = monitor.Wrap(n.transport)
	if disk != blank {
		require.NoError(t, n.store.SetUint64([]byte("CurrentTerm"), 5))
	}
	if disk == unsure {
		require.NoError(t, n.store.Set([]byte("autopilot-history"), []byte(`{"identity":"unsure","provisional":true}`)))
	}
	var err error
	n.logs, err = n.mon.WatchDisk(n.store, n.store)
	require.NoError(t, err)
	if disk != blank && disk != unnamed && disk != unsure {
		require.NoError(t, n.mon.SetIdentity(disk))
	}
	return n
}

func (n *node) start(t *testing.T) {
	t.Helper()
	require.NoError(t, n.Start(n.mon))
	t.Cleanup(func() { assert.NoError(t, n.Close()) })
}

// Record returns what the Monitor has stored.
func (n *node) Record() (r metadata.Record) {
	text, _ := n.store.Get([]byte("autopilot-history"))
	_ = json.Unmarshal(text, &r) // there may be none
	return r
}

func (n *node) withRaft(t *testing.T) *raft.Raft {
	c := raft.DefaultConfig()
	c.LocalID, c.Logger = n.id, hclog.NewNullLogger()
	r, err := raft.NewRaft(c, new(raft.MockFSM), n.logs, n.store, raft.NewInmemSnapshotStore(), n.mon.Transport())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.Shutdown().Error()) })
	return r
}

func eventually(t *testing.T, what string, met func() bool) {
	t.Helper()
	require.Eventually(t, met, 30*time.Second, 10*time.Millisecond, what)
}

func (n *node) learns(t *testing.T, identity string) {
	t.Helper()
	eventually(t, "it has "+identity, func() bool { return n.Record().Name == identity && !n.AwaitingIdentity() })
}

func (n *node) seesStranger(t *testing.T, identity string) {
	t.Helper()
	eventually(t, "a stranger", func() bool { s := n.mon.Standing().Strangers; return len(s) > 0 && s[0].Identity == identity })
}

func (n *node) knows(id raft.ServerID) bool { _, known := n.Server(id); return known }

func TestNewcomerLearnsOnlyWhereItWasToldToJoin(t *testing.T) {
	t.Parallel()
	seed, giveUp := reserve(t)
	o := options("b")
	o.Join = []string{seed}
	b := startNode(t, blank, o)
	stranger, plain := startNode(t, "theirs", options("x", b.Gossip)), start(t, options("y", b.Gossip))
	lists(t, plain, "b alive, y alive") // it has called, and cannot know better
	assert.Never(t, func() bool { return !b.AwaitingIdentity() || b.knows("x") || b.knows("y") || stranger.knows("b") }, 1200*time.Millisecond, 10*time.Millisecond)
	require.NoError(t, plain.Close())

	giveUp()
	o = options("a")
	o.Bind = seed
	a := startNode(t, "ours", o)
	b.learns(t, "ours")
	lists(t, a.Gossip, "a alive, b alive")
	b.seesStranger(t, "theirs")
	stranger.seesStranger(t, "ours")
	assert.False(t, b.knows("x") || stranger.knows("b"))
}

// A farAway transport takes a second to reach one address.
type farAway struct {
	*memberlist.NetTransport
	address string
}

func (f farAway) DialAddressTimeout(a memberlist.Address, timeout time.Duration) (net.Conn, error) {
	if a.Addr == f.address {
		time.Sleep(time.Second)
	}
	return f.NetTransport.DialAddressTimeout(a, timeout)
}

func TestNewcomerJoinsNeitherOfTwoClusters(t *testing.T) {
	t.Parallel()
	a, x := startNode(t, "ours", options("a")), startNode(t, "theirs", options("x"))
	var log output.Buffer
	o := options("b", a.Gossip, x.Gossip)
	o.Logger = hclog.New(&hclog.LoggerOptions{Output: &log})
	o.Tune = func(c *serf.Config) {
		quick(c)
		m := c.MemberlistConfig
		m.ProbeInterval, m.ProbeTimeout, m.Transport = time.Hour, time.Minute, farAway{netTransport(t, m), x.Addr()}
	}
	b := startNode(t, blank, o)
	eventually(t, "it says why", func() bool { return strings.Contains(log.String(), "lead to several clusters") })
	require.True(t, b.AwaitingIdentity())
	require.NoError(t, x.Close())
	b.learns(t, "ours")
}

func TestHavingNoIdentityIsNoMismatch(t *testing.T) {
	t.Parallel()
	plain := start(t, options("a"))
	b := startNode(t, blank, options("b", plain))
	b.learns(t, "")
	c := startNode(t, unsure, options("c", plain))
	d := startNode(t, "ours", options("d", c.Gossip))
	for _, g := range []*gossip.Gossip{plain, b.Gossip, c.Gossip, d.Gossip} {
		lists(t, g, "a alive, b alive, c alive, d alive")
	}
	b.learns(t, "ours")
	assert.Equal(t, "unsure", c.Record().Name, "one that has state takes an identity only from its leader")
	assert.Empty(t, d.mon.Standing().Strangers)
}

func TestServerWithoutAnIdentityIsNoBridge(t *testing.T) {
	t.Parallel()
	a := startNode(t, "ours", options("a"))
	between := startNode(t, unnamed, options("b", a.Gossip))
	lists(t, between.Gossip, "a alive, b alive")
	x := startNode(t, "theirs", options("x", between.Gossip))
	x.seesStranger(t, "ours")
	between.seesStranger(t, "theirs")
	assert.False(t, x.knows("a") || x.knows("b") || between.knows("x") || a.knows("x"))

	// A server without an identity takes in both clusters, and neither takes in the other from it.
	plain := start(t, options("c", a.Gossip, x.Gossip))
	eventually(t, "it has both", func() bool { _, ours := plain.Server("a"); _, theirs := plain.Server("x"); return ours && theirs })
	late := startNode(t, "ours", options("d", plain))
	lists(t, late.Gossip, "a alive, b alive, c alive, d alive")
	assert.False(t, x.knows("a") || x.knows("d") || a.knows("x"))
}

func TestStrangerWithAMembersIDAndAddressIsNotThatMember(t *testing.T) {
	t.Parallel()
	address, giveUp := reserve(t)
	giveUp()
	slow := options("a")
	slow.Tune = func(c *serf.Config) { quick(c); c.MemberlistConfig.ProbeInterval = time.Hour } // it misses nobody
	a := startNode(t, "ours", slow)
	o := options("b", a.Gossip)
	o.Bind = address
	for _, step := range [][2]string{{"ours", "alive"}, {"theirs", "failed"}, {"ours", "alive"}} {
		time.Sleep(2 * time.Millisecond) // start times have a resolution of one
		b := startNode(t, step[0], o)
		lists(t, a.Gossip, "a alive, b "+step[1])
		require.NoError(t, b.Close())
	}
}

func TestEveryFirstVoterMayCallBootstrap(t *testing.T) {
	t.Parallel()
	voters := []raft.Server{{ID: "a", Address: "a:8300"}, {ID: "b", Address: "b:8300"}}
	a := startNode(t, blank, options("a"))
	r := a.withRaft(t)
	early, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, a.Bootstrap(early, r, voters...), context.DeadlineExceeded)

	b := startNode(t, blank, options("b", a.Gossip))
	require.NoError(t, b.Bootstrap(t.Context(), b.withRaft(t), voters...))
	require.True(t, b.AwaitingIdentity() && b.IsNew())
	require.NoError(t, a.Bootstrap(t.Context(), r, voters...))
	require.True(t, a.Record().Final())
	b.learns(t, a.Record().Name)
	require.ErrorIs(t, a.Bootstrap(t.Context(), r, voters...), raft.ErrCantBootstrap)

	require.NoError(t, a.Close())
	wiped := startNode(t, blank, options("a", b.Gossip))
	require.ErrorIs(t, wiped.Bootstrap(t.Context(), wiped.withRaft(t), voters[0]), raft.ErrCantBootstrap)
	wiped.learns(t, b.Record().Name)
}

// This is also what a crash between Bootstrap's two writes leaves.
func TestClusterThatRaftBootstrapsGetsAnIdentityFromItsLeader(t *testing.T) {
	t.Parallel()
	a := startNode(t, blank, options("a"))
	b := startNode(t, blank, options("b", a.Gossip))
	a.transport.Connect("b:8300", b.transport)
	b.transport.Connect("a:8300", a.transport)
	for _, n := range []*node{a, b} {
		r := n.withRaft(t)
		pilot, err := autopilot.New(r, n.Gossip, n.mon)
		require.NoError(t, err)
		go pilot.Run(t.Context())
		if n == a {
			require.NoError(t, r.BootstrapCluster(raft.Configuration{Servers: []raft.Server{{ID: "a", Address: "a:8300"}, {ID: "b", Address: "b:8300"}}}).Error())
		}
	}
	eventually(t, "one final identity", func() bool { return a.Record().Final() && a.Record().Identity == b.Record().Identity })
	startNode(t, blank, options("c", b.Gossip)).learns(t, a.Record().Name)
}

func TestMisuseOfNewIsNamed(t *testing.T) {
	o := options("a")
	o.Self.Tags = map[string]string{"big": strings.Repeat("x", 430)}
	start(t, o) // it fits without an identity
	g := gossip.New(o)
	_, err := g.KnownServers(t.Context())
	for _, err := range []error{err, g.Leave(), g.Update(func(*autopilot.Server) {})} {
		require.ErrorContains(t, err, "not been started")
	}
	require.ErrorContains(t, g.Bootstrap(t.Context(), nil), "Start has been called")
	_, transport := raft.NewInmemTransport("a")
	mon, store := monitor.Wrap(transport), raft.NewInmemStore()
	require.ErrorContains(t, g.Start(mon), "WatchDisk")
	_, err = mon.WatchDisk(store, store)
	require.NoError(t, err)
	require.ErrorContains(t, g.Start(mon), "the limit is 512")
	require.NoError(t, g.Close())
}

func TestWipedSeedThatJoinsOnlyItselfIsTakenBack(t *testing.T) {
	t.Parallel()
	own, giveUp := reserve(t)
	o := options("a")
	o.Bind, o.Join = own, []string{strings.Replace(own, "127.0.0.1", "localhost", 1)}
	giveUp()
	seed := startNode(t, blank, o)
	b := startNode(t, "ours", options("b", seed.Gossip))
	seed.learns(t, "ours")
	lists(t, b.Gossip, "a alive, b alive")
}

func TestServersOfEitherNameGossipDuringARename(t *testing.T) {
	t.Parallel()
	renamed := func(o gossip.Options) *node {
		n := newNode(t, "old", o)
		require.NoError(t, n.mon.Rename("old", "new"))
		n.start(t)
		return n
	}
	for _, name := range []string{"old", "new"} {
		a := startNode(t, name, options("a"))
		b := renamed(options("b", a.Gossip))
		c := startNode(t, name, options("c", b.Gossip))
		for _, n := range []*node{a, b, c} {
			lists(t, n.Gossip, "a alive, b alive, c alive")
			assert.Empty(t, n.mon.Standing().Strangers)
		}
	}
}
