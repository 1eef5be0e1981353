package switching

import (
	"context"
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

// ordinary has what both libraries must do alike. The waits allow for the slower of the two.
var ordinary = []scenario{
	{"join", "abc+d, abcd, 4 voters", func(t *testing.T) string {
		p := boot(t, "abc")
		pilot := p.settle()
		p.join("d")
		p.launch("e")
		p.list("e") // and nobody adds it
		early, late := p.after(5*time.Second), p.after(25*time.Second)
		require.NoError(t, pilot.AddServer(&pilot.GetState().Servers["d"].Server), "adding it again changes nothing")
		n, err := pilot.NumVoters()
		require.NoError(t, err)
		return fmt.Sprintf("%s, %s, %d voters", early, late, n)
	}},
	{"fail", "abcd, released [e]", func(t *testing.T) string {
		p := boot(t, "abcde")
		p.settle()
		p.fail("e")
		return p.after(25*time.Second) + ", released " + show(p, &p.released)
	}},
	{"fail at MinQuorum, then replace", "abc, abd", func(t *testing.T) string {
		p := boot(t, "abc")
		p.settle()
		p.fail("c")
		held := p.after(25 * time.Second)
		p.join("d")
		return held + ", " + p.after(45*time.Second)
	}},
	{"fail without cleanup", "abcde, released []", func(t *testing.T) string {
		p := boot(t, "abcde")
		p.config.CleanupDeadServers = false
		p.settle()
		p.fail("e")
		return p.after(25*time.Second) + ", released " + show(p, &p.released)
	}},
	{"leave", "abcde, abcd, abc, released [e]", func(t *testing.T) string {
		p := boot(t, "abcdef")
		pilot := p.settle()
		require.NoError(t, pilot.RemoveServer("f"))
		require.NoError(t, pilot.RemoveServer("f"))
		byHand := p.after(0)
		p.mark("e", autopilot.NodeLeft)
		left := p.after(25 * time.Second)
		p.forget("d")
		return fmt.Sprintf("%s, %s, %s, released %s", byHand, left, p.after(35*time.Second), show(p, &p.released))
	}},
	{"zone promoter", "abc+de map[:[e] x:[a] y:[b] z:[c d]] d:zone-standby@z e:replica@, abd+ce, abd+e, b leads", func(t *testing.T) string {
		p := boot(t, "abc")
		place := func(letters, zone string) {
			p.edit(letters, func(s *autopilot.Server) { s.Meta = map[string]string{"zone": zone} })
		}
		p.config.Ext = zoneConfig{tag: "zone", keep: "c"}
		place("a", "x")
		place("b", "y")
		place("c", "z")
		pilot := p.settle(autopilot.WithPromoter(zonePromoter{}))
		p.join("de")
		place("d", "z")
		out := p.after(25 * time.Second)
		s := pilot.GetState()
		out += fmt.Sprint(" ", s.Ext)
		for _, id := range ids("de") {
			out += fmt.Sprintf(" %s:%s@%s", id, s.Servers[id].Server.NodeType, s.Servers[id].Server.Ext)
		}
		p.fail("c")
		out += ", " + p.after(35*time.Second)
		p.change(func() { p.config.Ext = zoneConfig{tag: "zone"} })
		out += ", " + p.after(25*time.Second)
		p.change(func() { p.config.Ext = zoneConfig{tag: "zone", leader: "b"} })
		time.Sleep(15 * time.Second)
		return fmt.Sprintf("%s, %s leads", out, p.nodes.Leader().ID)
	}},
	{"reconciliation disabled", "false abcde+f healthy=false, true abcdf", func(t *testing.T) string {
		p := boot(t, "abcde")
		pilot := p.settle(autopilot.WithReconciliationDisabled())
		p.join("f")
		p.fail("e")
		pilot.RemoveDeadServers()
		out := fmt.Sprintf("%t %s healthy=%t", pilot.ReconciliationEnabled(), p.after(25*time.Second), pilot.GetState().Healthy)
		pilot.EnableReconciliation()
		return fmt.Sprintf("%s, %t %s", out, pilot.ReconciliationEnabled(), p.after(25*time.Second))
	}},
	{"stop and start", "running/3, not-running/0, abc+d, running/4, abcd, not-running/0", func(t *testing.T) string {
		p := boot(t, "abc")
		pilot := p.settle()
		var out []string
		look := func() {
			status, _ := pilot.IsRunning()
			out = append(out, fmt.Sprintf("%s/%d", status, len(pilot.GetState().Servers)))
		}
		pilot.Start(t.Context())
		look()
		<-pilot.Stop()
		<-pilot.Stop()
		look()
		p.join("d")
		out = append(out, p.after(25*time.Second))
		ctx, cancel := context.WithCancel(t.Context())
		pilot.Start(ctx)
		look()
		out = append(out, p.after(25*time.Second))
		_, done := pilot.IsRunning()
		cancel()
		<-done
		look()
		return strings.Join(out, ", ")
	}},
	{"state", "a [a b c d e] healthy=false tolerance=0 a=node-a/leader/alive/voter/true b=node-b/voter/alive/voter/true " +
		"c=node-c/voter/alive/voter/true d=node-d/voter/failed/voter/false e=node-e/voter/left/voter/false, alike on a follower, 10 updates",
		func(t *testing.T) string {
			p := boot(t, "abcde")
			p.config.CleanupDeadServers = false
			follower := p.start("b", autopilot.WithReconciliationDisabled())
			pilot := p.settle()
			p.fail("d")
			p.forget("e")
			time.Sleep(4 * time.Second)
			out := describe(pilot.GetState())
			computed, err := pilot.ComputeState(t.Context())
			require.NoError(t, err)
			require.Equal(t, out, describe(computed))
			if describe(follower.GetState()) == out {
				out += ", alike on a follower"
			}
			<-follower.Stop()
			p.change(func() { p.updates = 0 })
			time.Sleep(20 * time.Second)
			return fmt.Sprintf("%s, %s updates", out, show(p, &p.updates))
		}},
	{"helpers", "[l v u n m s], potential [leader staging voter], stable true false false, 1m0s, app.autopilot", func(*testing.T) string {
		now := time.Now()
		at := func(state autopilot.RaftState, healthy bool, age time.Duration) *autopilot.ServerState {
			return &autopilot.ServerState{State: state, Health: autopilot.ServerHealth{Healthy: healthy, StableSince: now.Add(-age)}}
		}
		s := &autopilot.State{Servers: map[raft.ServerID]*autopilot.ServerState{
			"l": at(autopilot.RaftLeader, false, 0), "v": at(autopilot.RaftVoter, true, 0), "u": at(autopilot.RaftVoter, false, time.Hour),
			"n": at(autopilot.RaftNonVoter, true, time.Minute), "m": at(autopilot.RaftNonVoter, true, 0), "s": at(autopilot.RaftStaging, false, 0),
		}}
		order := slices.Sorted(maps.Keys(s.Servers))
		autopilot.SortServers(order, s)
		potential := slices.DeleteFunc(
			[]autopilot.RaftState{autopilot.RaftLeader, autopilot.RaftNonVoter, autopilot.RaftNone, autopilot.RaftStaging, autopilot.RaftVoter},
			func(s autopilot.RaftState) bool { return !s.IsPotentialVoter() })
		stable := func(id raft.ServerID) bool { return s.Servers[id].Health.IsStable(now, time.Minute) }
		log := &namedLogger{Logger: hclog.NewNullLogger(), name: "app"}
		autopilot.New(nil, nil, autopilot.WithLogger(log))
		return fmt.Sprintf("%s, potential %s, stable %t %t %t, %s, %s", order, potential, stable("n"), stable("m"), stable("u"),
			s.ServerStabilizationTime(&autopilot.Config{ServerStabilizationTime: time.Minute}), log.name)
	}},
}

func describe(s *autopilot.State) string {
	out := fmt.Sprintf("%s %s healthy=%t tolerance=%d", s.Leader, s.Voters, s.Healthy, s.FailureTolerance)
	for _, id := range slices.Sorted(maps.Keys(s.Servers)) {
		srv := s.Servers[id]
		out += fmt.Sprintf(" %s=%s/%s/%s/%s/%t", id, srv.Server.Name, srv.State, srv.Server.NodeStatus, srv.Server.NodeType, srv.Health.Healthy)
	}
	return out
}

type namedLogger struct {
	hclog.Logger
	name string
}

func (l *namedLogger) Named(name string) hclog.Logger {
	l.name += "." + name
	return l
}
