package gossip_test

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/serf/serf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/output"
)

// A dropper has memberlist drop changes of its own server's tags, as it does one that coincides
// with refuting a rumour. A test cannot time that.
type dropper struct {
	name  string
	drops atomic.Int32
}

func (d *dropper) tune(c *serf.Config) {
	quick(c)
	d.name, c.Merge, c.BroadcastTimeout = c.NodeName, d, 100*time.Millisecond
}

func (d *dropper) NotifyMerge(members []*serf.Member) error {
	m := members[0]
	if changed := m.Tags["ap.drain"] != "" || m.Tags["ap.cluster"] != ""; m.Name == d.name && changed && d.drops.Add(-1) >= 0 {
		return errors.New("dropped")
	}
	return nil
}

func drain(s *autopilot.Server) { s.Drain = true }

func TestUpdateReportsWhetherItTookEffect(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		drops  int32
		gossip time.Duration
		fails  bool
	}{
		"its broadcast is slow": {gossip: time.Hour},
		"it is dropped once":    {gossip: 20 * time.Millisecond, drops: 1},
		"it is always dropped":  {gossip: 20 * time.Millisecond, drops: 1000, fails: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a := start(t, options("a"))
			o, d := options("b", a), new(dropper)
			d.drops.Store(tt.drops)
			o.Tune = func(c *serf.Config) {
				d.tune(c)
				m := c.MemberlistConfig
				m.GossipInterval, m.ProbeInterval, m.PushPullInterval = tt.gossip, time.Hour, 100*time.Millisecond
			}
			b := start(t, o)
			lists(t, b, "a alive, b alive")

			err := b.Update(drain)
			require.Equal(t, tt.fails, err != nil, "the error is %v", err)
			require.NoError(t, b.Update(func(s *autopilot.Server) { s.Version = "2.0.0" }))
			lists(t, a, "a alive, b 2.0.0 alive")
			got, _ := a.Server("b")
			assert.Equal(t, !tt.fails, got.Drain)
		})
	}
}

func TestNewcomerListsItselfBeforeItHasAnnouncedItsIdentity(t *testing.T) {
	t.Parallel()
	a := startNode(t, "ours", options("a"))
	o, d := options("b", a.Gossip), new(dropper)
	d.drops.Store(1 << 30)
	o.Tune = func(c *serf.Config) { c.NodeName = "named by the application"; d.tune(c) }
	b := startNode(t, blank, o)
	b.learns(t, "ours")
	startNode(t, "ours", options("c", a.Gossip, b.Gossip))
	lists(t, b.Gossip, "a alive, b alive, c alive")
}

func TestIdentityIsAnnouncedAgainWhenSerfDropsIt(t *testing.T) {
	t.Parallel()
	a := startNode(t, unnamed, options("a"))
	o, d := options("b", a.Gossip), new(dropper)
	d.drops.Store(1)
	o.Tune = d.tune
	b := startNode(t, unnamed, o)
	lists(t, b.Gossip, "a alive, b alive")

	require.NoError(t, b.mon.SetIdentity("ours"))
	startNode(t, blank, options("c", b.Gossip)).learns(t, "ours")
}

func TestServerThatLeftOutlivesSerfsMemoryOfIt(t *testing.T) {
	t.Parallel()
	a := start(t, options("a"))
	var log output.Buffer
	o := options("b", a)
	o.Logger = hclog.New(&hclog.LoggerOptions{Output: &log})
	o.Tune = func(c *serf.Config) {
		quick(c)
		c.TombstoneTimeout, c.ReapInterval, c.BroadcastTimeout = time.Millisecond, 10*time.Millisecond, 100*time.Millisecond
	}
	b := start(t, o)
	lists(t, b, "a alive, b alive")

	require.NoError(t, b.Leave())
	eventually(t, "serf forgets it", func() bool { return strings.Contains(log.String(), "EventMemberReap: b@") })
	assert.Equal(t, o.Bind, b.Addr())
	assert.ErrorContains(t, b.Update(drain), "no longer gossiping")
}
