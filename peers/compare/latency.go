package main

import (
	"log"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/program"
	"github.com/autopilot/autopilot/testing/cluster"
)

type measure func(*cluster.Cluster, manager) time.Duration

var latencies = [...]struct {
	name    string
	target  time.Duration
	measure measure
}{
	{"join to voter, beyond the stabilization time", 250 * time.Millisecond, func(c *cluster.Cluster, m manager) time.Duration {
		return timed(func() { m.join("new") }, func() bool { return suffrage(c, "new") == autopilot.Voter }) - stabilization
	}},
	{"kill to unhealthy, threshold 200 ms", threshold + 50*time.Millisecond, func(c *cluster.Cluster, m manager) time.Duration {
		id := c.Followers()[0]
		timed(func() {}, func() bool { return m.healthy(id) })
		return timed(func() { m.kill(id) }, func() bool { return !m.healthy(id) })
	}},
	{"due for removal to removed", 50 * time.Millisecond, func(c *cluster.Cluster, _ manager) time.Duration {
		id := c.Followers()[0]
		c.Kill(id)
		return timed(func() { c.List.SetStatus(autopilot.StatusLeft, id) }, func() bool { return suffrage(c, id) == autopilot.NonMember })
	}},
}

func suffrage(c *cluster.Cluster, id raft.ServerID) autopilot.Suffrage {
	members := c.Leader().Raft.GetConfiguration().Configuration().Servers
	switch i := slices.IndexFunc(members, func(m raft.Server) bool { return m.ID == id }); {
	case i < 0:
		return autopilot.NonMember
	case members[i].Suffrage == raft.Voter:
		return autopilot.Voter
	default:
		return autopilot.NonVoter
	}
}

// timed returns the time from a cause to its effect, to within a millisecond or two.
func timed(cause func(), effect func() bool) time.Duration {
	start := time.Now()
	for cause(); !effect(); time.Sleep(time.Millisecond) {
		if time.Since(start) > 30*time.Second {
			log.Fatal("a trial did not end")
		}
	}
	return time.Since(start)
}

// trial measures once in real time, on a cluster of four of its own.
func trial(start contender, measure measure, delay time.Duration) time.Duration {
	p := new(program.TB)
	defer p.Close()
	c, m := manage(p, start, "a", "b", "c", "d")
	time.Sleep(2*stabilization + delay) // the peer skips stabilization while it is new
	return measure(c, m)
}
