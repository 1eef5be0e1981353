package cluster

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
)

// A port is a loopback listener that lasts as long as the cluster, so that no other program takes
// the address while its node is down.
type port struct {
	listener net.Listener
	owner    atomic.Pointer[socket]
	done     chan struct{}
}

func listen() (*port, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, fmt.Errorf("listening on loopback: %w", err)
	}
	p := &port{listener: listener, done: make(chan struct{})}
	p.open().sever()
	go p.accept()
	return p, nil
}

func (p *port) accept() {
	defer close(p.done)
	for {
		conn, err := p.listener.Accept()
		if err != nil {
			return
		}
		p.owner.Load().offer(conn)
	}
}

func (p *port) close() {
	_ = p.listener.Close() // nothing is left to do about an error
	<-p.done
}

// open gives the port to a new process.
func (p *port) open() *socket {
	s := newSocket(p.listener.Addr(), func(life context.Context, to raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
		return (&net.Dialer{Timeout: timeout}).DialContext(life, "tcp", string(to))
	})
	p.owner.Store(s)
	return s
}
