package gossip_test

import (
	"net"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/hashicorp/serf/serf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/gossip"
	"github.com/autopilot/autopilot/internal/testkit/output"
)

func TestSilentAddressDelaysNoOther(t *testing.T) {
	t.Parallel()
	silent, err := net.Listen("tcp", "127.0.0.1:0") // it never accepts
	require.NoError(t, err)
	defer silent.Close()
	o := options("b", start(t, options("a")))
	o.Join = append([]string{silent.Addr().String()}, o.Join...)
	o.Tune = func(c *serf.Config) { quick(c); c.MemberlistConfig.TCPTimeout = time.Hour }
	lists(t, start(t, o), "a alive, b alive")
}

func TestLoneServerThatJoinsItselfQueuesNothing(t *testing.T) {
	t.Parallel()
	own, giveUp := reserve(t)
	var log output.Buffer
	o := options("a")
	o.Bind, o.Join, o.Logger = own, []string{own, "a/" + own}, hclog.New(&hclog.LoggerOptions{Output: &log, Level: hclog.Debug})
	o.Tune = func(c *serf.Config) { c.QueueCheckInterval, c.QueueDepthWarning = 10*time.Millisecond, 1 }
	giveUp()
	start(t, o)
	eventually(t, "two rounds", func() bool { return strings.Count(log.String(), "Initiating push/pull") >= 3 })
	assert.NotContains(t, log.String(), "queue depth")
}

func TestKeyIsChangedOneServerAtATime(t *testing.T) {
	t.Parallel()
	old, next := []byte("0123456789abcdef"), []byte("fedcba9876543210")
	keyed := func(o gossip.Options, keys ...[]byte) gossip.Options {
		o.Key, o.OtherKeys = keys[0], keys[1:]
		return o
	}
	a := start(t, keyed(options("a"), old))
	b := start(t, keyed(options("b", a), old))
	meets := func(g *gossip.Gossip, id raft.ServerID) {
		eventually(t, "they meet", func() bool {
			_, err := g.KnownServers(t.Context())
			_, known := g.Server(id)
			return known && err == nil
		})
	}
	for _, keys := range [][][]byte{{old, next}, {next, old}, {next}} {
		require.NoError(t, a.Close())
		a = start(t, keyed(options("a", b), keys...))
		meets(a, "b")
		require.NoError(t, b.Close())
		b = start(t, keyed(options("b", a), keys...))
		meets(b, "a")
	}
	start(t, keyed(options("x", a), old))
	assert.Never(t, func() bool { _, known := a.Server("x"); return known }, 300*time.Millisecond, 10*time.Millisecond)

	_, err := gossip.Start(keyed(options("y"), old, []byte("short")))
	require.ErrorContains(t, err, "the other keys")
}

func TestOtherMembersNamesStayTextInTheLog(t *testing.T) {
	t.Parallel()
	var log output.Buffer
	o := options("a")
	o.Logger = hclog.New(&hclog.LoggerOptions{Output: &log})
	start(t, options("é\x1b[2J\n\u009bb", start(t, o)))
	eventually(t, "the join is logged", func() bool { return strings.Count(log.String(), "EventMemberJoin") == 2 })
	assert.Contains(t, log.String(), `[INFO]  serf: EventMemberJoin: é\x1b[2J\n\u009bb@`)
	assert.NotContains(t, log.String(), "\x1b")
}

func TestMemberThatGossipDoesNotKnowIsFailed(t *testing.T) {
	t.Parallel()
	t.Run("its failure was seen", func(t *testing.T) { forgetMember(t, func(*serf.Config) {}) })
	t.Run("it was forgotten first", func(t *testing.T) {
		forgetMember(t, func(c *serf.Config) {
			events, next := make(chan serf.Event, 1024), c.EventCh
			c.EventCh = events
			go func() {
				for {
					select {
					case e := <-events:
						if e.EventType() != serf.EventMemberFailed {
							next <- e
						}
					case <-t.Context().Done():
						return
					}
				}
			}()
		})
	})
}

// inRaft is a server whose raft has these members.
type inRaft struct {
	autopilot.Local
	members []raft.Server
}

func (r inRaft) Members() []raft.Server { return r.members }

func forgetMember(t *testing.T, tune func(*serf.Config)) {
	t.Parallel()
	var log output.Buffer
	o := options("a")
	o.Logger = hclog.New(&hclog.LoggerOptions{Output: &log})
	o.Tune = func(c *serf.Config) {
		quick(c)
		c.ReapInterval, c.ReconnectTimeout = 50*time.Millisecond, time.Millisecond
		tune(c)
	}
	a := start(t, o)
	require.NoError(t, a.Attach(inRaft{members: []raft.Server{{ID: "a", Address: "a:8300"}, {ID: "b", Address: "b:8300"}, {ID: "late", Address: "late:8300"}}}))
	o = options("b", a)
	o.Self.Tags = map[string]string{"zone": "west"}
	b := start(t, o)
	lists(t, a, "a alive, b alive, late failed")

	require.NoError(t, b.Close())
	eventually(t, "serf forgets it", func() bool { return strings.Contains(log.String(), "EventMemberReap: b@") })
	require.NoError(t, a.Update(func(*autopilot.Server) {})) // which reads serf's list again
	lists(t, a, "a alive, b failed, late failed")
	record, _ := a.Server("b")
	assert.Equal(t, o.Self.Tags, record.Tags)

	for _, id := range []raft.ServerID{"b", "late"} {
		require.NoError(t, a.RemoveFailedServer(t.Context(), autopilot.Server{ID: id}))
	}
	require.NoError(t, a.Update(func(*autopilot.Server) {}))
	lists(t, a, "a alive")
	start(t, options("late", a))
	lists(t, a, "a alive, late alive")
}
