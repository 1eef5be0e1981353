package scenario_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	metrics "github.com/hashicorp/go-metrics/compat"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

// polled runs a test with a Monitor that tells of no stall, so that the proof is all there is.
func polled(t *testing.T, o cluster.Options, test func(*testing.T, *cluster.Cluster)) {
	var running atomic.Pointer[cluster.Cluster]
	o.Pipes, o.Monitor = true, func(*cluster.Node) autopilot.Monitor {
		return monitor.Poll(func(_ context.Context, member raft.Server) (autopilot.Stats, error) {
			c := running.Load()
			if c == nil {
				return autopilot.Stats{}, raft.ErrRaftShutdown
			}
			r := c.Node(member.ID).Raft
			return autopilot.Stats{Term: r.CurrentTerm(), LastIndex: r.LastIndex()}, nil
		})
	}
	virtual(t, o, func(t *testing.T, c *cluster.Cluster) {
		running.Store(c)
		c.Wait(time.Minute, allStable)
		lead(t, c, "a")
		test(t, c)
	})
}

func TestNoProofIsWrittenWhileTheLastIsUncommitted(t *testing.T) {
	polled(t, cluster.Options{Servers: five}, func(t *testing.T, c *cluster.Cluster) {
		last := c.Leader().Raft.LastIndex()
		c.HangDisk("b", "c", "d")
		prefer(c, "e")
		time.Sleep(time.Minute)
		assert.Equal(t, last+1, c.Leader().Raft.LastIndex())

		c.MendDisk()
		c.Wait(2*time.Minute, func(s autopilot.State) bool { return s.Leader == "e" })
	})
}

func TestHeldStepAsksForProofsLessAndLessOften(t *testing.T) {
	polled(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		c.HangDisk("b")
		prefer(c, "b")
		proofsIn := func(d time.Duration) uint64 {
			last := c.Leader().Raft.LastIndex()
			time.Sleep(d)
			return c.Leader().Raft.LastIndex() - last
		}
		early, late := proofsIn(2*time.Minute), proofsIn(2*time.Minute)
		assert.Less(t, late, early)
		assert.InDelta(t, 4, late, 2)
		assert.Contains(t, holdOf(c.State(), "b", autopilot.RuleLiveQuorum).Reason, "b has not stored the entry")

		c.MendDisk("b")
		c.Wait(2*time.Minute, func(s autopilot.State) bool { return s.Leader == "b" })
	})
}

// Each change of the successor reads the Delegate again, and the proof lapses meanwhile.
func TestSlowDiskAndSlowDelegateDoNotKeepADrainingLeaderChoosing(t *testing.T) {
	var takes atomic.Int64
	piped(t, cluster.Options{Servers: five, Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate {
		return delegate{List: l, servers: func(ctx context.Context) ([]autopilot.Server, error) {
			time.Sleep(time.Duration(takes.Load()))
			return l.KnownServers(ctx)
		}}
	}}, nil, func(_ *testing.T, c *cluster.Cluster) {
		takes.Store(int64(400 * time.Millisecond))
		defer time.Sleep(time.Second)
		defer takes.Store(0)
		c.SlowDisk(200*time.Millisecond, "b")
		drain(c, "a")
		c.Wait(5*time.Second, ledByAnother)
	})
}

func TestRequestThatRaftHasIsNotReportedAsHeld(t *testing.T) {
	giveUp := func() {}
	piped(t, cluster.Options{Servers: five, BeforeChange: func(cluster.Change) { giveUp() }}, nil, func(t *testing.T, c *cluster.Cluster) {
		c.SlowDisk(200 * time.Millisecond) // so that it is held for its proof first
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		giveUp = func() { time.AfterFunc(100*time.Millisecond, cancel) }
		err := c.Leader().Autopilot.Remove(ctx, "e")
		require.ErrorIs(t, err, context.Canceled)
		assert.False(t, errors.As(err, new(autopilot.Hold)), err)
		c.Wait(10*time.Second, gone("e"))
	})
}

// A dawdler holds raft's loop up just after it has sent out an entry.
type dawdler struct{ metrics.BlackholeSink }

func (*dawdler) AddSampleWithLabels(key []string, _ float32, _ []metrics.Label) {
	if key[len(key)-1] == "dispatchLog" {
		time.Sleep(time.Millisecond)
	}
}

// The test is not parallel, as raft's metrics are global.
func TestPromotionCommitsThoughRaftMissesTheNewVotersAcknowledgement(t *testing.T) {
	use := func(sink metrics.MetricSink) {
		_, err := metrics.NewGlobal(&metrics.Config{FilterDefault: true, TimerGranularity: time.Millisecond}, sink)
		require.NoError(t, err)
	}
	use(new(dawdler))
	defer use(new(metrics.BlackholeSink))
	virtual(t, cluster.Options{}, func(t *testing.T, c *cluster.Cluster) {
		lead(t, c, "a")
		standby(c, "d")
		c.Slow("b", 5*time.Millisecond)
		c.Kill("c") // too late to be missed, so that the four voters need d
		pause(c, false)
		c.Wait(time.Second, is("d", voting))
		promotion := c.Leader().Raft.LastIndex()
		time.Sleep(2 * time.Second)
		assert.GreaterOrEqual(t, c.Leader().Raft.CommitIndex(), promotion)
	})
}
