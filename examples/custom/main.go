// Custom runs four raft servers in one process with a hand-written Delegate (inventory.go) and a
// Promoter that changes only who may vote (promoter.go). docs/extending.md walks through both.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	inv := &inventory{config: autopilot.DefaultConfig()}
	inv.config.ServerStabilizationTime = time.Second

	var first *autopilot.Autopilot
	for _, m := range []struct{ name, disk string }{{"a", "ssd"}, {"b", "ssd"}, {"c", "hdd"}, {"d", "ssd"}} {
		transport, err := raft.NewTCPTransportWithLogger("127.0.0.1:0", nil, 3, 10*time.Second, hclog.NewNullLogger())
		if err != nil {
			return err
		}
		mon := monitor.Wrap(transport)
		mon.InMemory() // stores on a disk need WatchDisk
		r, err := newRaft(m.name, mon.Transport(), first == nil)
		if err != nil {
			return err
		}
		defer r.Shutdown()

		pilot, err := autopilot.New(r, inv, mon, autopilot.WithPromoter(ssdVoters{}))
		if err != nil {
			return err
		}
		go pilot.Run(ctx)
		inv.put(m.name, machine{address: string(transport.LocalAddr()), disk: m.disk})
		if first == nil {
			first = pilot
		}
	}

	for state, err := range first.Subscribe(ctx) {
		if err == nil && len(state.With(autopilot.Voter)) == 3 {
			for _, s := range state.Servers {
				fmt.Printf("%s is a %s of the type %s\n", s.ID, s.Suffrage, s.NodeType)
			}
			return nil
		}
	}
	return errors.New("the cluster did not reach three voters")
}

// newRaft is ordinary raft set-up.
func newRaft(name string, transport raft.Transport, bootstrap bool) (*raft.Raft, error) {
	conf, store := raft.DefaultConfig(), raft.NewInmemStore()
	conf.LocalID, conf.Logger = raft.ServerID(name), hclog.NewNullLogger()
	r, err := raft.NewRaft(conf, new(raft.MockFSM), store, store, raft.NewInmemSnapshotStore(), transport)
	if err != nil || !bootstrap {
		return r, err
	}
	self := raft.Server{ID: conf.LocalID, Address: transport.LocalAddr()}
	return r, r.BootstrapCluster(raft.Configuration{Servers: []raft.Server{self}}).Error()
}
