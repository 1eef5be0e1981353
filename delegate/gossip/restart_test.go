package gossip_test

import (
	"errors"
	"io"
	"log"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/hashicorp/serf/serf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// netTransport returns the transport that memberlist would make, for a test to wrap.
func netTransport(t *testing.T, c *memberlist.Config) *memberlist.NetTransport {
	transport, err := memberlist.NewNetTransport(&memberlist.NetTransportConfig{BindAddrs: []string{c.BindAddr}, BindPort: c.BindPort, Logger: log.Default()})
	require.NoError(t, err)
	return transport
}

// A lateStart has memberlist announce its server just as it is taking in news of the process before.
type lateStart struct {
	*memberlist.NetTransport
	name  string
	asked atomic.Int32
	once  sync.Once
	heard chan struct{}
}

// FinalAdvertiseAddr is called once before memberlist listens, and once before it announces.
func (l *lateStart) FinalAdvertiseAddr(ip string, port int) (net.IP, int, error) {
	if l.asked.Add(1) == 2 {
		<-l.heard
	}
	return l.NetTransport.FinalAdvertiseAddr(ip, port)
}

func (l *lateStart) NotifyMerge(members []*serf.Member) error {
	if members[0].Name == l.name {
		l.once.Do(func() {
			close(l.heard)
			time.Sleep(100 * time.Millisecond)
		})
	}
	return nil
}

func TestRestartedServerDoesNotTakeItsOldRecordForItsOwn(t *testing.T) {
	t.Parallel()
	o := options("a")
	o.Tune = func(c *serf.Config) {
		quick(c)
		c.MemberlistConfig.ProbeInterval, c.MemberlistConfig.PushPullInterval = time.Hour, 20*time.Millisecond
	}
	a := start(t, o)
	o = options("b", a)
	o.Self.Version = "1.0.0"
	b := start(t, o)
	lists(t, a, "a alive, b 1.0.0 alive")
	require.NoError(t, b.Close())

	o.Self.Version = "2.0.0"
	o.Tune = func(c *serf.Config) {
		quick(c)
		late := &lateStart{NetTransport: netTransport(t, c.MemberlistConfig), name: c.NodeName, heard: make(chan struct{})}
		c.MemberlistConfig.Transport, c.Merge = late, late
	}
	own, _ := start(t, o).Server("b")
	assert.Equal(t, "2.0.0", own.Version)
	eventually(t, "the other has the new record", func() bool { s, _ := a.Server("b"); return s.Version == "2.0.0" })
}

type refusal struct{ name string }

func (r refusal) NotifyAlive(n *memberlist.Node) error {
	if strings.HasPrefix(n.Name, r.name+"@") {
		return errors.New("not welcome")
	}
	return nil
}

func TestApplicationsDelegateForMemberlistIsStillAsked(t *testing.T) {
	t.Parallel()
	o := options("a")
	o.Tune = func(c *serf.Config) { quick(c); c.MemberlistConfig.Alive = refusal{"b"} }
	a := start(t, o)
	b := start(t, options("b", a))
	lists(t, b, "a alive, b alive")
	start(t, options("c", a))
	lists(t, a, "a alive, c alive")
}

// reconnecting has a server call those that have failed at once.
func reconnecting(c *serf.Config) {
	quick(c)
	c.ReconnectInterval = 50 * time.Millisecond
	c.MemberlistConfig.GossipToTheDeadTime = time.Nanosecond // or gossip would find them too
}

// unescaped names a server as releases did that kept the slashes of its ID.
func unescaped(c *serf.Config) {
	reconnecting(c)
	c.NodeName = strings.ReplaceAll(c.NodeName, "%2F", "/")
}

func TestServerWithASlashInItsIDIsFoundAfterARestart(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct{ before, after func(*serf.Config) }{
		"today's":     {reconnecting, reconnecting},
		"released":    {unescaped, unescaped},
		"upgraded":    {unescaped, reconnecting},
		"rolled back": {reconnecting, unescaped},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := options("b")
			o.Tune = reconnecting
			b := start(t, o)
			o = options("eu/west/a", b)
			o.Tune = tt.before
			a := start(t, o)
			lists(t, b, "b alive, eu/west/a alive")
			require.NoError(t, a.Close())
			lists(t, b, "b alive, eu/west/a failed")

			o.Join, o.Tune, o.Self.Version = nil, tt.after, "2.0.0" // so b must call it
			lists(t, start(t, o), "b alive, eu/west/a 2.0.0 alive")
			lists(t, b, "b alive, eu/west/a 2.0.0 alive")
		})
	}
}

// A released server has only serf's own way to reconnect.
func TestSerfAloneFindsAServerWithASlashInItsID(t *testing.T) {
	t.Parallel()
	o := options("eu/a")
	a := start(t, o)
	c := serf.DefaultConfig()
	reconnecting(c)
	c.NodeName, c.Logger = "b", log.New(io.Discard, "", 0)
	c.Tags = map[string]string{"ap.id": "b", "ap.raft": "b:8300"}
	c.MemberlistConfig.BindAddr, c.MemberlistConfig.BindPort, c.MemberlistConfig.Logger = "127.0.0.1", 0, c.Logger
	b, err := serf.Create(c)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, b.Shutdown()) })
	_, err = b.Join([]string{a.Addr()}, true)
	require.NoError(t, err)
	require.NoError(t, a.Close())
	eventually(t, "it has failed", func() bool {
		return slices.ContainsFunc(b.Members(), func(m serf.Member) bool { return m.Status == serf.StatusFailed })
	})
	lists(t, start(t, o), "b alive, eu/a alive")
}
