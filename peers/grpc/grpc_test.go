// Package grpc_test runs the monitor's stories on Jille/raft-grpc-transport.
package grpc_test

import (
	"context"
	"net"
	"testing"
	"time"

	transport "github.com/Jille/raft-grpc-transport"
	"github.com/hashicorp/raft"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/autopilot/autopilot/internal/testkit/stories"
)

func TestStories(t *testing.T) { stories.Run(t, overGRPC) }

// served is a transport with the gRPC server that feeds it.
type served struct {
	raft.Transport
	raft.WithPreVote
	manager *transport.Manager
	server  *grpc.Server
}

func (s served) Close() error {
	defer s.server.Stop()
	return s.manager.Close()
}

func overGRPC(stream raft.StreamLayer) raft.Transport {
	manager := transport.New(raft.ServerAddress(stream.Addr().String()), []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(_ context.Context, address string) (net.Conn, error) {
			return stream.Dial(raft.ServerAddress(address), time.Second)
		}),
		// By default gRPC waits up to two minutes before it dials a server again.
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 2, MaxDelay: time.Second}, MinConnectTimeout: time.Second}),
	})
	server := grpc.NewServer()
	manager.Register(server)
	go func() { _ = server.Serve(stream) }() // it ends with the node
	inner := manager.Transport()
	return served{inner, inner.(raft.WithPreVote), manager, server}
}
