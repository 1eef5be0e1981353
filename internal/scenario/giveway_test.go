package scenario_test

import (
	"bytes"
	"context"
	"io"
	"runtime"
	"testing"
	"time"

	"github.com/hashicorp/go-msgpack/v2/codec"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func ledByAnother(s autopilot.State) bool { return s.Leader != "a" }

func resignHold(s autopilot.State) autopilot.Hold {
	for _, h := range s.Holds {
		if h.Action == autopilot.ActionResign {
			return h
		}
	}
	return autopilot.Hold{}
}

func resignIsHeld(s autopilot.State) bool { return resignHold(s).Rule != "" }

var leaderFaults = map[string]func(*cluster.Cluster){
	"its disk hangs":  func(c *cluster.Cluster) { c.HangDisk("a") },
	"its disk crawls": func(c *cluster.Cluster) { c.SlowDisk(time.Minute, "a") },
	"its FSM sticks":  func(c *cluster.Cluster) { c.StickFSM("a") },
	"its FSM lags":    func(c *cluster.Cluster) { c.SlowFSM(3*time.Second, "a") },
}

func TestAilingLeaderGivesWay(t *testing.T) {
	for name, fault := range leaderFaults {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var log logBook
			piped(t, cluster.Options{Logger: log.logger()}, nil, func(t *testing.T, c *cluster.Cluster) {
				cl, term := newClient(t, c), c.State().Term
				time.Sleep(time.Second)
				fault(c)
				time.Sleep(stall)
				assert.Equal(t, term, c.State().Term, "not before StallThreshold")
				time.Sleep(long(2 * time.Minute))

				t.Log("writes stopped for", cl.outage())
				assert.LessOrEqual(t, cl.outage(), 15*time.Second)
				assert.True(t, ledByAnother(c.State()))
				assert.Equal(t, 1, log.count("step: action=resign id=a")+log.count(`reason="the leader's FSM has had a backlog`))
			})
		})
	}
}

// An application may well read its Config and its list from the FSM, or under the lock of a write.
func TestLeaderGivesWayThoughItsDelegateIsStuckToo(t *testing.T) {
	for name, fault := range leaderFaults {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			stuck := make(chan struct{})
			wait := func(ctx context.Context) {
				select {
				case <-stuck:
					<-ctx.Done()
				default:
				}
			}
			piped(t, cluster.Options{Delegate: func(n *cluster.Node, l *cluster.List) autopilot.Delegate {
				if n.ID != "a" {
					return l
				}
				return delegate{List: l, config: func(ctx context.Context) (autopilot.Config, error) {
					wait(ctx)
					return l.Config(ctx)
				}, servers: func(ctx context.Context) ([]autopilot.Server, error) {
					wait(ctx)
					return l.KnownServers(ctx)
				}}
			}}, nil, func(t *testing.T, c *cluster.Cluster) {
				cl := newClient(t, c)
				close(stuck)
				fault(c)
				time.Sleep(time.Minute)
				assert.LessOrEqual(t, cl.outage(), 15*time.Second)
			})
		})
	}
}

func TestLeaderThatMayNotGiveWaySaysWhy(t *testing.T) {
	for name, tc := range map[string]struct {
		options cluster.Options
		fault   func(*cluster.Cluster)
		rule    autopilot.Rule
		reason  string
	}{
		"paused, with a disk that hangs": {
			fault: func(c *cluster.Cluster) { pause(c, true); c.HangDisk("a") }, rule: autopilot.RulePaused,
		},
		"paused, with a stuck FSM": {
			fault: func(c *cluster.Cluster) { pause(c, true); c.StickFSM("a") }, rule: autopilot.RulePaused, reason: "FSM",
		},
		"turned off": {
			options: cluster.Options{Autopilot: []autopilot.Option{autopilot.WithoutGivingWay()}},
			fault:   func(c *cluster.Cluster) { c.HangDisk("a") }, rule: autopilot.RuleLeader, reason: "turned giving way off",
		},
		"without WatchDisk": {
			options: cluster.Options{UnwatchedDisks: true},
			fault:   func(c *cluster.Cluster) { c.HangDisk("a") }, rule: autopilot.RuleLeader, reason: "only when WatchDisk shows",
		},
		"another disk hangs too": {
			fault: func(c *cluster.Cluster) { c.HangDisk("a", "b") }, rule: autopilot.RuleLiveQuorum, reason: "only 1 of 3 voters",
		},
		"another disk stays full": {
			fault: func(c *cluster.Cluster) { c.FillDisk("b"); time.Sleep(time.Second); c.HangDisk("a") },
			rule:  autopilot.RuleLiveQuorum, reason: "only 1 of 3 voters",
		},
		"the other disks crawl": {
			fault: func(c *cluster.Cluster) { c.HangDisk("a"); c.SlowDisk(time.Second, "b", "c") },
			rule:  autopilot.RuleLiveQuorum, reason: "only 0 of 3 voters",
		},
		"a voter is down": {
			fault: func(c *cluster.Cluster) { c.Kill("c"); c.StickFSM("a") }, rule: autopilot.RuleLiveQuorum, reason: "no majority",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			piped(t, tc.options, nil, func(t *testing.T, c *cluster.Cluster) {
				newClient(t, c)
				term := c.State().Term
				tc.fault(c)
				time.Sleep(30 * time.Second)

				s := c.State()
				assert.Equal(t, term, s.Term)
				assert.False(t, s.Healthy)
				assert.NotEmpty(t, server(s, "a").Reason)
				require.Len(t, s.Holds, 1)
				assert.Equal(t, tc.rule, s.Holds[0].Rule)
				assert.Contains(t, s.Holds[0].Reason, tc.reason)
			})
		})
	}
}

func TestLeaderInMemoryGoesSilentWhenItsFSMBlocksRaft(t *testing.T) {
	piped(t, cluster.Options{SetUp: func(_ raft.ServerID, w *cluster.Wiring) error {
		wrap(w)
		w.Monitor.InMemory()
		return nil
	}}, nil, func(t *testing.T, c *cluster.Cluster) {
		c.StickFSM("a")
		for range 200 { // each is a batch of its own
			go c.Node("a").Raft.Apply(nil, time.Second)
			time.Sleep(time.Millisecond)
		}
		c.Wait(15*time.Second, ledByAnother)
		steps := c.Node("a").Autopilot.Steps()
		assert.Contains(t, steps[len(steps)-1].Reason, "its FSM has blocked raft's loop")
	})
}

// Each round of raft's loop takes so long that a proof lapses before the FSMs have got to it.
func TestLeaderWhoseDiskIsTooSlowForATransferGoesSilent(t *testing.T) {
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		newClient(t, c)
		c.SlowDisk(4*time.Second, "a")
		c.Wait(time.Minute, ledByAnother)
	})
}

func TestSilentLeaderSpeaksAgainIfNobodyIsElected(t *testing.T) {
	var log logBook
	piped(t, cluster.Options{Logger: log.logger()}, nil, func(t *testing.T, c *cluster.Cluster) {
		newClient(t, c)
		c.Cut("b", "c") // each hears a, and they cannot elect one of themselves
		c.Cut("c", "b")
		c.HangDisk("a")
		s := c.Wait(time.Minute, func(s autopilot.State) bool { return resignHold(s).Until.After(s.Time) })
		assert.Equal(t, autopilot.ActionResign, s.Steps[len(s.Steps)-1].Action)

		c.Wait(30*time.Second, func(s autopilot.State) bool { return is("b", silent)(s) })
		c.Wait(30*time.Second, func(s autopilot.State) bool { return !is("b", silent)(s) && !is("c", silent)(s) })
		c.MendDisk("a")
		c.Wait(30*time.Second, func(s autopilot.State) bool { return s.Healthy })
		assert.NoError(t, c.Apply([]byte("x")))
		assert.Equal(t, 1, log.count("step: action=resign id=a"))
	})
}

func TestLeadershipDoesNotGoRoundWhereWhoeverLeadsIsSlow(t *testing.T) {
	t.Parallel()
	piped(t, cluster.Options{}, nil, func(t *testing.T, c *cluster.Cluster) {
		newClient(t, c)
		changes := since(c)
		for range 240 {
			leader := c.Leader().ID
			c.MendFSM(c.Followers()...)
			c.SlowFSM(600*time.Millisecond, leader)
			time.Sleep(time.Second)
		}
		assert.LessOrEqual(t, len(changes()), 3, "each server gives way at most once")
		assert.Contains(t, resignHold(c.Wait(time.Minute, resignIsHeld)).Reason, "within the last ten minutes")
	})
}

// restore has the leader restore a snapshot of a MockFSM, as an operator would from a backup.
func restore(t *testing.T, c *cluster.Cluster) {
	var backup bytes.Buffer
	require.NoError(t, codec.NewEncoder(&backup, new(codec.MsgpackHandle)).Encode([][]byte{[]byte("restored")}))
	meta := &raft.SnapshotMeta{Version: raft.SnapshotVersionMax, Index: 10_000, Term: 1, Size: int64(backup.Len())}
	require.NoError(t, c.Leader().Raft.Restore(meta, io.NopCloser(&backup), 0))
}

func TestRestoreMovesNoVoteAndNoLeadership(t *testing.T) {
	for name, takes := range map[string]map[raft.ServerID]time.Duration{
		"at once":                     {},
		"the standby is done first":   {"b": 1500 * time.Millisecond, "c": time.Second},
		"the leader's own takes ages": {"a": 30 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := threeOfMany
			o.FSM = func(id raft.ServerID) raft.FSM { return &gatedFSM{restore: takes[id]} }
			piped(t, o, standbyD, func(t *testing.T, c *cluster.Cluster) {
				newClient(t, c)
				changes, term := since(c), c.State().Term
				for range 3 {
					restore(t, c)
					time.Sleep(30 * time.Second)
				}
				assert.Empty(t, changes())
				assert.Equal(t, term, c.State().Term)
				assert.True(t, c.State().Healthy)
			})
		})
	}
}

// Raft writes a later term to its disk before it stops sending heartbeats in its own.
func TestLeaderThatHangsAsItStepsDownLetsAnotherBeElected(t *testing.T) {
	for name, tc := range map[string]struct {
		unmanaged []raft.ServerID
		observers int
	}{
		"at once":                               {},
		"a while after raft forgets its leader": {observers: 100}, // raft calls them and the autopilot's in any order
		"where Run does not see it":             {unmanaged: []raft.ServerID{"a"}},
	} {
		t.Run(name, func(t *testing.T) {
			virtual(t, cluster.Options{Pipes: true, Unmanaged: tc.unmanaged}, func(t *testing.T, c *cluster.Cluster) {
				a, b := c.Node("a"), c.Node("b")
				if leader := c.Leader(); leader != a {
					require.NoError(t, leader.Autopilot.Transfer(t.Context(), "a"))
				}
				require.NoError(t, c.Apply([]byte("x")))
				time.Sleep(time.Second) // for the write to reach every server
				for range tc.observers {
					a.Raft.RegisterObserver(raft.NewObserver(nil, false, func(*raft.Observation) bool {
						runtime.Gosched() // a sleep, under raft's lock, would stop virtual time
						return false
					}))
				}
				c.Cut("b", "c") // so that b asks a for its vote, and loses
				c.HangDisk("a")
				a.Raft.LeadershipTransferToServer(b.ID, b.Address)
				time.Sleep(3 * time.Second)
				require.Equal(t, raft.Follower, a.Raft.State())
				c.Uncut("b", "c")

				c.Wait(10*time.Second, ledByAnother)
				assert.NoError(t, c.Apply([]byte("x")))
			})
		})
	}
}
