package main

import (
	"net"
	"net/rpc"
	"time"

	peer "github.com/hashicorp/raft-autopilot"

	"github.com/autopilot/autopilot/internal/testkit/cpu"
)

// A statsService is what an application adds to each server for the peer's FetchServerStats.
type statsService struct{}

func (statsService) Get(_ struct{}, stats *peer.ServerStats) error { //nolint:unparam // net/rpc requires the error.
	*stats = peer.ServerStats{LastContact: replyInterval, LastTerm: stillTerm, LastIndex: stillIndex}
	return nil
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
