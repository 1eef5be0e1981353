package switching

import (
	"fmt"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/compat"
)

// faults has what goes wrong with raft-autopilot v0.3.0, and what must happen instead.
var faults = []scenario{
	{"1a unlisted live voters, MinQuorum 5", "abcde", func(t *testing.T) string {
		p := boot(t, "abcde")
		p.config.MinQuorum = 5
		p.settle()
		p.forget("de")
		return p.after(45 * time.Second)
	}},
	{"1b only the leader and two non-voters listed", "abc+de", func(t *testing.T) string {
		p := boot(t, "abc")
		pilot := p.start("a", autopilot.WithPromoter(new(neverPromotes)))
		p.join("de")
		p.forget("bc")
		pilot.RemoveDeadServers()
		return p.after(45 * time.Second)
	}},
	{"2 a live stale voter beside two dead ones", "abc", func(t *testing.T) string {
		p := boot(t, "abcde")
		p.settle()
		p.fail("de")
		p.forget("c")
		return p.after(45 * time.Second)
	}},
	{"3 the leader is not in its own list", "abcde, a is up", func(t *testing.T) string {
		p := boot(t, "abcde")
		p.settle()
		p.change(func() { p.unaware = "a" })
		out := p.after(45 * time.Second)
		if p.nodes.Node("a").Raft.State() == raft.Shutdown {
			return out + ", a has shut down"
		}
		return out + ", a is up"
	}},
	{"4a added before it is listed", "abc+d, abcd", func(t *testing.T) string {
		p := boot(t, "abc")
		require.NoError(t, p.settle().AddServer(p.launch("d")))
		unlisted := p.after(20 * time.Second)
		p.list("d")
		return unlisted + ", " + p.after(25*time.Second)
	}},
	{"4b a live voter with status unknown", "abcde", func(t *testing.T) string {
		p := boot(t, "abcde")
		p.settle()
		p.mark("e", autopilot.NodeUnknown)
		return p.after(45 * time.Second)
	}},
	{"5 a failed voter without a NodeType", "abcd", func(t *testing.T) string {
		p := boot(t, "abcde")
		p.edit("abcde", func(s *autopilot.Server) { s.NodeType = "" })
		p.settle()
		p.fail("e")
		return p.after(25 * time.Second)
	}},
	{"6a a joiner that flaps", "abc+d, StableSince is recent", func(t *testing.T) string {
		p := boot(t, "abc")
		pilot := p.settle()
		p.join("d")
		for range 4 {
			p.change(func() { p.cutOff = "d" })
			time.Sleep(4 * time.Second)
			p.change(func() { p.cutOff = "" })
			time.Sleep(6 * time.Second)
		}
		if time.Since(pilot.GetServerHealth("d").StableSince) > 6*time.Second {
			return p.after(0) + ", StableSince is old"
		}
		return p.after(0) + ", StableSince is recent"
	}},
	{"6b a joiner under a new leader", "abc+d, abcd", func(t *testing.T) string {
		p := boot(t, "abc")
		p.config.ServerStabilizationTime = 30 * time.Second
		p.start("a")
		p.join("d")
		return p.after(25*time.Second) + ", " + p.after(20*time.Second)
	}},
	{"7 a dead joiner without statistics", "abc+d, healthy=false", func(t *testing.T) string {
		p := boot(t, "abc")
		pilot := p.settle()
		p.join("d")
		time.Sleep(6 * time.Second)
		p.nodes.Kill("d")
		return fmt.Sprintf("%s, healthy=%t", p.after(25*time.Second), pilot.GetServerHealth("d").Healthy)
	}},
	{"8 a dead non-voter listed as alive", "abc+d", func(t *testing.T) string {
		p := boot(t, "abc")
		pilot := p.settle()
		d := p.launch("d")
		p.nodes.Kill("d")
		p.list("d")
		require.NoError(t, pilot.AddServer(d))
		p.fail("c")
		return p.after(25 * time.Second)
	}},
	{"9a AddServer at a live voter's address", "refused=true, abcde", func(t *testing.T) string { return addAtAddressOf(t, "b") }},
	{"9b AddServer at the leader's address", "refused=true, abcde", func(t *testing.T) string { return addAtAddressOf(t, "a") }},
	{deadlocks, "3 servers", func(t *testing.T) string {
		p := boot(t, "abc")
		seen := make(chan int, 100)
		p.notified = func(pilot *autopilot.Autopilot) { seen <- len(pilot.GetState().Servers) }
		p.start("a")
		return fmt.Sprint(<-seen, " servers")
	}},
	{"11 the order of promotions", "[d e f g h]", func(t *testing.T) string {
		p := boot(t, "abc")
		pilot := p.start("a", autopilot.WithReconciliationDisabled())
		p.join("gdhfe")
		time.Sleep(15 * time.Second)
		pilot.EnableReconciliation()
		time.Sleep(15 * time.Second)
		return show(p, &p.promoted)
	}},
	{"12 a future that never resolves", "Stop finishes", func(t *testing.T) string {
		p := boot(t, "abc")
		p.hang = true
		pilot := p.start("a")
		p.join("d")
		for show(p, &p.promoted) == "[]" {
			time.Sleep(time.Second)
		}
		select {
		case <-pilot.Stop():
			return "Stop finishes"
		case <-time.After(time.Second):
			return "Stop hangs"
		}
	}},
}

const deadlocks = "10 GetState inside NotifyState"

func addAtAddressOf(t *testing.T, id raft.ServerID) string {
	p := boot(t, "abcde")
	err := p.settle().AddServer(&autopilot.Server{ID: "x", Address: p.nodes.Node(id).Address})
	return fmt.Sprintf("refused=%t, %s", err != nil, p.after(5*time.Second))
}

type neverPromotes struct{ autopilot.StablePromoter }

func (*neverPromotes) CalculatePromotionsAndDemotions(*autopilot.Config, *autopilot.State) autopilot.RaftChanges {
	return autopilot.RaftChanges{}
}
