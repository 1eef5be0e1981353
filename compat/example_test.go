package autopilot_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	autopilot "github.com/autopilot/autopilot/compat"
)

// inProcess is the delegate of a cluster whose servers share one process.
type inProcess map[raft.ServerID]*raft.Raft

func (inProcess) AutopilotConfig() *autopilot.Config {
	return &autopilot.Config{MinQuorum: 2, LastContactThreshold: 10 * time.Second, MaxTrailingLogs: 250}
}

func (c inProcess) KnownServers() map[raft.ServerID]*autopilot.Server {
	known := map[raft.ServerID]*autopilot.Server{}
	for id := range c {
		known[id] = &autopilot.Server{ID: id, NodeStatus: autopilot.NodeAlive}
	}
	return known
}

func (c inProcess) FetchServerStats(context.Context, map[raft.ServerID]*autopilot.Server) map[raft.ServerID]*autopilot.ServerStats {
	stats := map[raft.ServerID]*autopilot.ServerStats{}
	for id, r := range c { // an application would make an RPC
		stats[id] = &autopilot.ServerStats{LastContact: time.Since(r.LastContact()), LastTerm: r.CurrentTerm(), LastIndex: r.LastIndex()}
	}
	return stats
}

func (inProcess) NotifyState(*autopilot.State)         {}
func (inProcess) RemoveFailedServer(*autopilot.Server) {}

func Example() {
	nodes := startRaft() // a leads a cluster of one, and b waits to be added
	pilot := autopilot.New(nodes["a"], nodes,
		autopilot.WithUpdateInterval(250*time.Millisecond), autopilot.WithLogger(hclog.NewNullLogger()))
	pilot.Start(context.Background())

	if err := pilot.AddServer(&autopilot.Server{ID: "b", Address: "b"}); err != nil {
		log.Fatal(err)
	}
	for len(pilot.GetState().Voters) < 2 {
		time.Sleep(10 * time.Millisecond)
	}
	fmt.Println("voters:", pilot.GetState().Voters)

	var hold core.Hold
	if errors.As(pilot.AddServer(&autopilot.Server{ID: "c", Address: "a"}), &hold) {
		fmt.Println("c stays out:", hold.Reason)
	}

	<-pilot.Stop()
	for _, r := range nodes {
		_ = r.Shutdown().Error()
	}
	// Output:
	// voters: [a b]
	// c stays out: a has the address a, and cannot be removed: it answers; correct the address, or call RemoveServer for it first
}

func startRaft() inProcess {
	_, a := raft.NewInmemTransportWithTimeout("a", time.Minute)
	_, b := raft.NewInmemTransportWithTimeout("b", time.Minute)
	a.Connect("b", b)
	b.Connect("a", a)
	nodes := inProcess{}
	for id, transport := range map[raft.ServerID]raft.Transport{"a": a, "b": b} {
		conf, store := raft.DefaultConfig(), raft.NewInmemStore()
		conf.LocalID, conf.Logger = id, hclog.NewNullLogger()
		conf.HeartbeatTimeout, conf.ElectionTimeout, conf.LeaderLeaseTimeout = time.Minute, time.Minute, time.Minute
		r, err := raft.NewRaft(conf, new(raft.MockFSM), store, store, raft.NewInmemSnapshotStore(), transport)
		if err != nil {
			log.Fatal(err)
		}
		nodes[id] = r
	}
	if err := nodes["a"].BootstrapCluster(raft.Configuration{Servers: []raft.Server{{ID: "a", Address: "a"}}}).Error(); err != nil {
		log.Fatal(err)
	}
	// The long timeouts keep a in the lead on a busy machine. This spares the wait for its election.
	now := &raft.TimeoutNowRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}}
	if err := b.TimeoutNow("a", "a", now, new(raft.TimeoutNowResponse)); err != nil {
		log.Fatal(err)
	}
	<-nodes["a"].LeaderCh()
	return nodes
}
