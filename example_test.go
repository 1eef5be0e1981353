package autopilot_test

import (
	"context"
	"fmt"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/monitor"
)

// members is the smallest Delegate: a fixed list.
type members []autopilot.Server

func (members) Config(context.Context) (autopilot.Config, error) {
	return autopilot.DefaultConfig(), nil
}
func (m members) KnownServers(context.Context) ([]autopilot.Server, error) { return m, nil }
func (members) RemoveFailedServer(context.Context, autopilot.Server) error { return nil }

// The smallest complete embedding.
func Example() {
	_, transport := raft.NewInmemTransport("a:8300")
	mon := monitor.Wrap(transport)
	mon.InMemory() // stores on a disk need WatchDisk
	r := newRaft("a", mon.Transport())
	defer r.Shutdown()

	pilot, err := autopilot.New(r, members{
		{ID: "a", Address: "a:8300", Status: autopilot.StatusAlive},
		{ID: "b", Address: "b:8300", Status: autopilot.StatusAlive},
	}, mon)
	if err != nil {
		panic(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go pilot.Run(ctx)

	for state, err := range pilot.Subscribe(ctx) {
		if err == nil && len(state.Steps) > 0 {
			step := state.Steps[0]
			fmt.Println(step.Action, step.ID, "because", step.Reason)
			break
		}
	}
	// Output: add b because it is listed and not yet a member
}

// newRaft is ordinary raft set-up: one server that bootstraps itself.
func newRaft(id raft.ServerID, transport raft.Transport) *raft.Raft {
	conf, store := raft.DefaultConfig(), raft.NewInmemStore()
	conf.LocalID, conf.Logger = id, hclog.NewNullLogger()
	r, err := raft.NewRaft(conf, new(raft.MockFSM), store, store, raft.NewInmemSnapshotStore(), transport)
	if err == nil {
		err = r.BootstrapCluster(raft.Configuration{Servers: []raft.Server{{ID: id, Address: transport.LocalAddr()}}}).Error()
	}
	if err != nil {
		panic(err)
	}
	return r
}

func ExampleForecast() {
	state := autopilot.State{Time: time.Now(), Leader: "a", Config: autopilot.DefaultConfig()}
	for _, id := range []raft.ServerID{"a", "b", "c", "d"} {
		state.Servers = append(state.Servers, autopilot.ServerState{
			Server:   autopilot.Server{ID: id, Address: raft.ServerAddress(id + ":8300")},
			Suffrage: autopilot.Voter, Answering: true,
		})
	}

	outlook, err := autopilot.Forecast(state, nil, "d") // what if d stops?
	if err != nil {
		panic(err)
	}
	for _, step := range outlook.Steps {
		fmt.Println(step.Action, step.ID, "in", step.Time.Sub(outlook.Start))
	}
	// Output:
	// demote d in 0s
	// remove d in 5m0s
}
