// Demo starts real raft nodes on loopback TCP and shows their autopilot at work. The indented
// lines come from the autopilot's own events. It exits 0 if all went as told.
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/program"
	"github.com/autopilot/autopilot/internal/testkit/served"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func main() {
	stay := flag.Bool("stay", false, "keep the cluster up at the end, and serve its status page")
	flag.Parse()
	p := new(program.TB)
	defer p.Close()
	api := demo(p, os.Stdout)
	if *stay {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		invite(os.Stdout, api)
		<-ctx.Done()
	}
}

func invite(out io.Writer, api operator.Client) {
	_, _ = fmt.Fprintf(out, "\nThe status page is at %s/ui until you press Ctrl-C. For the command line:\n\n"+
		"  export AUTOPILOT_ADDR=%[1]s AUTOPILOT_TOKEN=%s\n  go run ./cmd/autopilot why e\n  go run ./cmd/autopilot history\n", api.URL, api.Token)
}

// demo returns a client of the cluster's operator API.
func demo(t cluster.TB, out io.Writer) operator.Client {
	n := &narrator{t: t, out: out, start: time.Now()}
	n.say("Server a starts alone. The waits are cut to a second or two, and MinQuorum is 3.")
	c := cluster.Start(t, cluster.Options{
		TCP:     true,
		Servers: cluster.Servers("a"),
		Config: func(c *autopilot.Config) {
			c.ServerStabilizationTime, c.StaleGrace, c.DeadServerThreshold = time.Second, time.Second, 2*time.Second
		},
	})
	n.pilot = c.Leader().Autopilot
	token := rand.Text()
	api := served.Serve(t, c, operator.Options{Authorize: operator.TokenForChanges(token)}) // from the start, for the history
	n.until(voters("a"))

	n.say("Servers b and c are listed.")
	api.Start(c.Add(autopilot.Server{ID: "b"}))
	api.Start(c.Add(autopilot.Server{ID: "c"}))
	n.until(voters("a", "b", "c"))

	n.say("Server c is killed, and d is listed to replace it.")
	c.Kill("c")
	api.Start(c.Add(autopilot.Server{ID: "d"}))
	n.until(voters("a", "b", "d"))

	n.say("Server e is listed too.")
	api.Start(c.Add(autopilot.Server{ID: "e"}))
	n.until(voters("a", "b", "d", "e"))

	n.say("The list loses b, which is still running.")
	c.List.Drop("b")
	n.until(voters("a", "d", "e"))

	n.say("Server e is killed, and nothing replaces it.")
	c.Kill("e")
	n.until(func(s autopilot.State) bool {
		return slices.ContainsFunc(s.Holds, func(h autopilot.Hold) bool { return h.ID == "e" && h.Rule == autopilot.RuleMinQuorum })
	})

	members := c.Leader().Raft.GetConfiguration().Configuration().Servers
	if err := c.Apply([]byte("still writing")); err != nil || len(members) != 3 {
		t.Fatalf("raft has the members %v, and a write gave the error %v", members, err)
	}
	n.say("Raft has kept its three voters, and still takes writes.")
	return operator.Client{URL: api.Of("a").URL, Token: token}
}

// voters is the condition that these servers vote, and that there are no others.
func voters(ids ...raft.ServerID) func(autopilot.State) bool {
	return func(s autopilot.State) bool {
		return slices.Equal(s.With(autopilot.Voter), ids) && len(s.Servers) == len(ids) && s.Healthy
	}
}

// A narrator prints what is new in each State.
type narrator struct {
	t     cluster.TB
	out   io.Writer
	start time.Time
	pilot *autopilot.Autopilot
	last  autopilot.State
}

func (n *narrator) say(text string) { _, _ = fmt.Fprintf(n.out, "\n%s\n", text) }

func (n *narrator) event(what, why string) {
	_, _ = fmt.Fprintf(n.out, "  %4.1fs  %-16s %s\n", time.Since(n.start).Seconds(), what, why)
}

// until narrates until the State meets a condition.
func (n *narrator) until(met func(autopilot.State) bool) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	for s, err := range n.pilot.Subscribe(ctx) {
		if err != nil {
			continue
		}
		n.tell(s)
		n.last = s
		if met(s) {
			n.event("=", fmt.Sprintf("voters %s, failure tolerance %d", strings.Trim(fmt.Sprint(s.With(autopilot.Voter)), "[]"), s.FailureTolerance))
			return
		}
	}
	n.t.Fatalf("the cluster did not get there; its last State was %+v", n.last)
}

func (n *narrator) tell(s autopilot.State) {
	for _, step := range s.Steps[len(n.last.Steps):] {
		n.event(fmt.Sprintf("%s %s", step.Action, step.ID), step.Reason)
	}
	for _, srv := range s.Servers {
		if was, _ := n.last.Server(srv.ID); was.Healthy && !srv.Healthy {
			n.event(fmt.Sprintf("unhealthy %s", srv.ID), srv.Reason)
		}
	}
	for _, h := range s.Holds {
		known := slices.ContainsFunc(n.last.Holds, func(old autopilot.Hold) bool { return old.ID == h.ID && old.Reason == h.Reason })
		// A joiner is briefly held for not having replied yet, which is not worth a line.
		if !known && (h.Rule != autopilot.RuleNotStable || !h.Until.IsZero()) {
			n.event(fmt.Sprintf("hold %s %s", h.Action, h.ID), fmt.Sprintf("[%s] %s", h.Rule, h.Reason))
		}
	}
}
