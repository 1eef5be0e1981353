package switching

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/compat"
)

type statistics = map[raft.ServerID]*autopilot.ServerStats

// readings has what both libraries must make of the answers of raft and of the delegate, and how
// often they may ask.
func readings() []scenario {
	return slices.Concat(figures(), narrowRafts, callCounts(), promotionTimes())
}

// figures edits the statistics, and wants the healthy servers in the States of the leader and of a follower.
func figures() (all []scenario) {
	each := func(edit func(*autopilot.ServerStats)) func(statistics) {
		return func(all statistics) {
			for _, s := range all {
				edit(s)
			}
		}
	}
	for _, c := range []struct {
		name, on, want string
		edit           func(statistics)
	}{
		{"all are zero", "b", "[]", each(func(s *autopilot.ServerStats) { *s = autopilot.ServerStats{} })},
		{"no term", "b", "[]", each(func(s *autopilot.ServerStats) { s.LastTerm = 0 })},
		{"no index", "b", "[]", each(func(s *autopilot.ServerStats) { s.LastIndex = 0 })},
		{"the leader's are zero", "b", "[]", func(all statistics) { all["a"] = new(autopilot.ServerStats) }},
		{"the leader's are missing", "b", "[]", func(all statistics) { delete(all, "a") }},
		{"a follower's are zero", "b", "[a b]", func(all statistics) { all["c"] = new(autopilot.ServerStats) }},
		{"a follower's are zero", "a", "[a b]", func(all statistics) { all["c"] = new(autopilot.ServerStats) }},
	} {
		all = append(all, scenario{fmt.Sprintf("statistics on %s: %s", c.on, c.name), c.want, func(t *testing.T) string {
			p := boot(t, "abc")
			p.editStats = c.edit
			return healthy(p.pilot(raft.ServerID(c.on)).ComputeState(t.Context()))
		}})
	}
	return append(all, scenario{"ComputeState without a configuration", "no State, true", func(t *testing.T) string {
		p := boot(t, "abc")
		p.unreadable = errUnreadable
		s, err := p.pilot("a").ComputeState(t.Context())
		return fmt.Sprintf("%s, %t", healthy(s, err), errors.Is(err, errUnreadable))
	}}, scenario{"Start without a configuration", "took 0s, 0 updates, healthy=false, then [a b c]", func(t *testing.T) string {
		p := boot(t, "abc")
		p.unreadable = errUnreadable
		began, pilot := time.Now(), p.start("a")
		took := time.Since(began)
		time.Sleep(15 * time.Second)
		out := fmt.Sprintf("took %s, %s updates, healthy=%t", took, show(p, &p.updates), pilot.GetState().Healthy)
		p.change(func() { p.unreadable = nil })
		time.Sleep(3 * time.Second)
		return out + ", then " + healthy(pilot.GetState(), nil)
	}})
}

func healthy(s *autopilot.State, err error) string {
	if err != nil {
		return "no State"
	}
	return fmt.Sprint(slices.DeleteFunc(slices.Sorted(maps.Keys(s.Servers)), func(id raft.ServerID) bool { return !s.Servers[id].Health.Healthy }))
}

// A narrowRaft has only the methods of the interface, and one of raft's Stats.
type narrowRaft struct {
	autopilot.Raft
	key string
}

func (r narrowRaft) Stats() map[string]string { return map[string]string{r.key: r.Raft.Stats()[r.key]} }

func (p *program) narrowPilot(id raft.ServerID, key string) *autopilot.Autopilot {
	d := &delegate{program: p, self: id}
	p.pilots[id] = autopilot.New(narrowRaft{p.nodes.Node(id).Raft, key}, d, autopilot.WithLogger(hclog.NewNullLogger()))
	return p.pilots[id]
}

var narrowRafts = []scenario{
	{"only last_log_term: ComputeState", "[a b c] [a b c]", func(t *testing.T) string {
		p := boot(t, "abc")
		return healthy(p.narrowPilot("a", "last_log_term").ComputeState(t.Context())) + " " +
			healthy(p.narrowPilot("b", "last_log_term").ComputeState(t.Context()))
	}},
	{"no term in Stats", "no State", func(t *testing.T) string {
		return healthy(boot(t, "abc").narrowPilot("a", "state").ComputeState(t.Context()))
	}},
	{"only last_log_term: join, fail and leave", "abcd, abd, <nil>, ab", func(t *testing.T) string {
		p := boot(t, "abc")
		pilot := p.narrowPilot("a", "last_log_term")
		pilot.Start(t.Context())
		p.join("d")
		joined := p.after(25 * time.Second)
		p.fail("c")
		pruned := p.after(25 * time.Second)
		left, _ := p.callLocked(func() error { return pilot.RemoveServer("d") })
		return fmt.Sprintf("%s, %s, %s", joined, pruned, left)
	}},
}

// callCounts allows as many calls of KnownServers and AutopilotConfig in a minute as raft-autopilot makes,
// with a non-voter in the cluster.
func callCounts() (all []scenario) {
	for _, c := range []struct {
		update, reconcile time.Duration
		disabled          bool
		lists, configs    int
	}{
		{2 * time.Second, 10 * time.Second, false, 36, 66},
		{2 * time.Second, 10 * time.Second, true, 30, 30},
		{100 * time.Millisecond, 300 * time.Millisecond, false, 800, 1800},
		{time.Second, time.Second, false, 120, 420},
		{5 * time.Second, time.Second, false, 72, 372},
	} {
		for _, id := range ids("ab") {
			name := fmt.Sprintf("calls on %s, updating every %s, reconciling every %s, disabled=%t", id, c.update, c.reconcile, c.disabled)
			all = append(all, scenario{name, "within", func(t *testing.T) string {
				p := boot(t, "abc")
				p.asking()
				p.config.ServerStabilizationTime = time.Hour
				p.pilot("a")
				p.join("d")
				pilot := p.start(id, autopilot.WithUpdateInterval(c.update), autopilot.WithReconcileInterval(c.reconcile))
				if c.disabled {
					pilot.DisableReconciliation()
				}
				time.Sleep(10050 * time.Millisecond)
				p.change(func() { p.lists, p.configs = 0, 0 })
				time.Sleep(time.Minute)
				lists, configs, verdict := read(p, &p.lists), read(p, &p.configs), "within"
				if lists > c.lists || configs > c.configs {
					verdict = "too many"
				}
				return fmt.Sprintf("%s | %d lists, %d Configs", verdict, lists, configs)
			}})
		}
	}
	return all
}

// reserveless promotes servers of a type that it does not call a potential voter.
type reserveless struct{ autopilot.StablePromoter }

func (*reserveless) IsPotentialVoter(autopilot.NodeType) bool { return false }

// promotionTimes shows how long a joiner waits for its vote, at four times between two updates.
func promotionTimes() (all []scenario) {
	for kind, use := range map[string]func(*program){"asking": (*program).asking, "reporting": (*program).reporting} {
		for name, promoter := range map[string]autopilot.Promoter{"default": autopilot.DefaultPromoter(), "reserveless": new(reserveless)} {
			all = append(all, scenario{fmt.Sprintf("time to promotion, %s Promoter, %s", name, kind), "abcdefg", func(t *testing.T) string {
				p := bootWith(t, "abc", raft.DefaultConfig().CommitTimeout, false)
				require.NoError(t, p.nodes.Leader().Raft.RemoveServer("nobody", 0, 0).Error()) // so that every FSM has had an entry
				use(p)
				p.settle(autopilot.WithPromoter(promoter))
				var times []string
				for _, id := range ids("defg") {
					p.join(string(id))
					took := p.until(func() bool { return !strings.Contains(p.after(0), "+") })
					times = append(times, took.String())
					time.Sleep(30500*time.Millisecond - took)
				}
				return fmt.Sprintf("%s | took %s", p.after(0), times)
			}})
		}
	}
	return all
}

// differences has what compat/README.md lists as other in compat, with compat's outcome and the peer's.
var differences = []struct {
	scenario
	peer string
}{
	{scenario{"the leader's own statistics are bad", "[a b c]", func(t *testing.T) string {
		p := boot(t, "abc")
		p.cutOff = "a"
		return healthy(p.pilot("a").ComputeState(t.Context()))
	}}, "[b c]"},
	{scenario{"the leader's own statistics are missing", "[a b c]", func(t *testing.T) string {
		p := boot(t, "abc")
		p.editStats = func(all statistics) { delete(all, "a") }
		return healthy(p.pilot("a").ComputeState(t.Context()))
	}}, "[b c]"},
	{scenario{"IsLeader names another than raft does", "a", func(t *testing.T) string {
		p := boot(t, "abc")
		p.calledLeader = "b"
		return string(p.settle().GetState().Leader)
	}}, "b"},
	{scenario{"the configuration can no longer be read", "[a b c] after 0 updates, then []", func(t *testing.T) string {
		p := boot(t, "abc")
		pilot := p.settle()
		p.change(func() { p.unreadable, p.updates = errUnreadable, 0 })
		time.Sleep(2 * time.Second)
		out := fmt.Sprintf("%s after %s updates", healthy(pilot.GetState(), nil), show(p, &p.updates))
		time.Sleep(3 * time.Second)
		return out + ", then " + healthy(pilot.GetState(), nil)
	}}, "[a b c] after 0 updates, then [a b c]"},
}
