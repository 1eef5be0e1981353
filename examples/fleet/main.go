// Fleet runs 50 raft groups on 9 hosts in 3 zones, under writes, with a fleet.Controller. It loses a
// host, drains one and adds one, and shows the load each time it has settled. It exits 0 if no
// acknowledged write was lost. The application's side, the fleet.Backend, is in internal/minifleet.
package main

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/minifleet"
	"github.com/autopilot/autopilot/internal/testkit/program"
	"github.com/autopilot/autopilot/placement"
	"github.com/autopilot/autopilot/placement/fleet"
	"github.com/autopilot/autopilot/testing/cluster"
)

func main() {
	p := new(program.TB)
	defer p.Close()
	story(p, os.Stdout)
}

const interval = 200 * time.Millisecond

// host is in the zone that its ID begins with.
func host(id string) placement.Host {
	return placement.Host{ID: id, Tags: map[string]string{"zone": id[:1]}}
}

func story(t cluster.TB, out io.Writer) {
	config := autopilot.DefaultConfig()
	config.ServerStabilizationTime = 500 * time.Millisecond
	n := narrator{t: t, out: out, system: minifleet.Start(t, config)}
	for _, node := range n.system.Control.Nodes() {
		c, _ := n.system.RunController(node.Raft, n.system.Backend(node), fleet.Options{Interval: interval, DownWait: 2 * time.Second, MaxMovesPerHost: 8})
		n.controllers = append(n.controllers, c)
	}

	n.tell("50 shards ask for 3 members each, in different zones. The waits are cut to a second or two.", func() {
		for _, id := range strings.Fields("a1 a2 a3 b1 b2 b3 c1 c2 c3") {
			n.system.SetHost(host(id))
		}
		for i := range 50 {
			id := fmt.Sprintf("shard-%02d", i)
			n.system.SetShard(id, map[string]string{"placement:member": "3", "placement:vary": "zone"})
			n.system.Write(250*time.Millisecond, id)
		}
	})
	n.tell("Host a1 is lost for good.", func() {
		n.system.Power("a1", false)
		n.system.Unlist("a1")
		n.lost = "a1"
	})
	n.tell("Host b1 is drained.", func() {
		b1 := host("b1")
		b1.Drain = true
		n.system.SetHost(b1)
	})
	n.tell("Host c4 is added.", func() { n.system.SetHost(host("c4")) })
	n.printf("\nAll %d acknowledged writes are there.\n", n.system.CheckWrites())
}

type narrator struct {
	t           cluster.TB
	out         io.Writer
	system      *minifleet.System
	controllers []*fleet.Controller
	lost        string
}

func (n *narrator) printf(format string, args ...any) { _, _ = fmt.Fprintf(n.out, format, args...) }

// tell makes a change, follows the Controller until it has nothing left to do, and draws the load.
func (n *narrator) tell(what string, change func()) {
	n.printf("\n%s\n", what)
	began := time.Now()
	change()
	for tick := 1; ; tick++ {
		time.Sleep(interval)
		s, known := n.progress()
		if known && s.Settled() && tick > 3 { // by then a pass has seen the change
			break
		}
		if time.Since(began) > 2*time.Minute {
			n.t.Fatalf("the fleet has not settled: %+v", s)
		}
		if known && tick%5 == 0 {
			n.printf("  %4.1fs  %2d shards moving, %2d waiting, %2d held\n", time.Since(began).Seconds(), len(s.Moving), len(s.Waiting), len(s.Holds))
		}
	}
	n.printf("  %4.1fs  settled; █ leads, ░ follows\n", time.Since(began).Seconds())
	for _, l := range slices.DeleteFunc(n.system.Loads(), func(l minifleet.Load) bool { return l.Host == n.lost }) {
		n.printf("    %s %2d %s%s\n", l.Host, len(l.Replicas), strings.Repeat("█", l.Leaders), strings.Repeat("░", len(l.Replicas)-l.Leaders))
	}
}

func (n *narrator) progress() (fleet.Progress, bool) {
	for _, c := range n.controllers {
		if s, err := c.Progress(); err == nil {
			return s, true
		}
	}
	return fleet.Progress{}, false
}
