package main

import (
	"net"
	"net/rpc"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	peer "github.com/hashicorp/raft-autopilot"

	"github.com/autopilot/autopilot/internal/testkit/cpu"
)

// A statsService is what an application adds to each server for the peer's FetchServerStats.
type statsService struct{}

func (statsService) Get(_ struct{}, stats *peer.ServerStats) error { //nolint:unparam // net/rpc requires the error.
	*stats = peer.ServerStats{LastContact: replyInterval, LastTerm: stillTerm, LastIndex: stillIndex}
	return nil
}

// costOfStats returns the CPU time in which a follower finds its answer. Only raft's Stats has the last term, so Consul
// calls that, and it formats the whole configuration.
func costOfStats(servers int) (time.Duration, error) {
	conf, store, snapshots := raft.DefaultConfig(), raft.NewInmemStore(), raft.NewInmemSnapshotStore()
	conf.LocalID, conf.Logger = "no member, so that it stays still", hclog.NewNullLogger()
	_, transport := raft.NewInmemTransport("")
	if err := raft.BootstrapCluster(conf, store, store, snapshots, transport, raft.Configuration{Servers: newStillApp(servers).members}); err != nil {
		return 0, err
	}
	r, err := raft.NewRaft(conf, new(raft.MockFSM), store, store, snapshots, transport)
	if err != nil {
		return 0, err
	}
	calls, before := 500_000/max(servers, 50), cpu.Used()
	for range calls {
		r.Stats()
	}
	return (cpu.Used() - before) / time.Duration(calls), r.Shutdown().Error()
}

// costOfFetch returns the CPU time of one call for statistics, at both its ends. It is a kind figure: the calls
// follow each other on one loopback connection without TLS, and the answer is ready.
func costOfFetch() (time.Duration, error) {
	const calls = 20000
	server := rpc.NewServer()
	if err := server.RegisterName("Stats", statsService{}); err != nil {
		return 0, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			server.ServeConn(conn)
		}
	}()
	client, err := rpc.Dial("tcp", listener.Addr().String())
	if err != nil {
		return 0, err
	}
	defer client.Close()

	before := cpu.Used()
	for range calls {
		if err := client.Call("Stats.Get", struct{}{}, new(peer.ServerStats)); err != nil {
			return 0, err
		}
	}
	return (cpu.Used() - before) / calls, nil
}
