package gossip_test

import (
	"errors"
	"log"
	"net"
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
