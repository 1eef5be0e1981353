// Joins adds the autopilot to a running cluster that has no list of servers, and has one that is
// read-only. store.go is the one value that its FSM must keep. docs/membership.md has the steps.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

func main() {
	if err := run(os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	// Roll it out paused. These servers share one process, so they can share the Config unreplicated.
	config := autopilot.DefaultConfig()
	config.Paused, config.ServerStabilizationTime = true, time.Second
	config.DeadServerThreshold, config.DeadReplicaThreshold = time.Hour, time.Second
	settings := autopilot.MemoryStore(config)
	servers, err := startServers(ctx, settings, "a", "b", "c", "d", "e", "f")
	defer servers.stop()
	if err != nil {
		return err
	}
	leader := servers["a"]
	show := func(when string, members, voters int) error {
		for s, err := range leader.pilot.Subscribe(ctx) {
			if err == nil && s.Healthy && len(s.Servers) == members && len(s.With(autopilot.Voter)) == voters {
				_, err = fmt.Fprintf(out, "%s: voters %s, read replicas %s\n", when, s.With(autopilot.Voter), s.With(autopilot.NonVoter))
				return err
			}
		}
		return ctx.Err()
	}

	// The program has made its cluster with raft's own calls.
	if err := leader.raft.BootstrapCluster(raft.Configuration{Servers: []raft.Server{{ID: "a", Address: "a"}}}).Error(); err != nil {
		return err
	}
	<-leader.raft.LeaderCh()
	if err := errors.Join(
		leader.raft.AddVoter("b", "b", 0, 0).Error(), leader.raft.AddVoter("c", "c", 0, 0).Error(),
		leader.raft.AddNonvoter("d", "d", 0, 0).Error(), show("adopted", 4, 3),
	); err != nil {
		return err
	}

	// Read what the autopilot would do, and resume it.
	outlook, err := leader.pilot.Forecast()
	if err != nil {
		return err
	}
	if len(outlook.Steps) > 0 {
		return fmt.Errorf("it would take the steps %v", outlook.Steps)
	}
	config, index, _ := settings.Load(ctx) // a MemoryStore does not fail
	config.Paused = false
	_, _ = settings.CompareAndSet(ctx, config, index)

	// From now on, the program's handler for joins makes this call.
	if err := errors.Join(
		leader.members.Join(ctx, leader.pilot, autopilot.Server{ID: "e", Address: "e"}),
		leader.members.Join(ctx, leader.pilot, autopilot.Server{ID: "f", Address: "f", ReadReplica: true}),
		show("e and f have joined", 6, 4),
	); err != nil {
		return err
	}

	servers["d"].raft.Shutdown()
	return show("d has died", 5, 4)
}
