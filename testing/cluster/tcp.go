package cluster

import (
	"context"
	"fmt"
	"net"
	"sync"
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
		s := p.owner.Load()
		select {
		case s.accepted <- s.own(conn):
		case <-s.life.Done():
		}
	}
}

func (p *port) close() {
	_ = p.listener.Close() // nothing is left to do about an error
	<-p.done
}

// open gives the port to a new process.
func (p *port) open() *socket {
	s := &socket{port: p, accepted: make(chan net.Conn)}
	s.life, s.sever = context.WithCancel(context.Background())
	p.owner.Store(s)
	return s
}

// A socket is one node's raft.StreamLayer. Its connections end with the node, as a process's would.
type socket struct {
	port     *port
	accepted chan net.Conn
	life     context.Context
	sever    context.CancelFunc
}

func (s *socket) own(conn net.Conn) net.Conn {
	closeOnce := sync.OnceValue(conn.Close)
	return owned{conn, closeOnce, context.AfterFunc(s.life, func() { _ = closeOnce() })}
}

type owned struct {
	net.Conn
	close  func() error
	disown func() bool
}

func (c owned) Close() error {
	c.disown()
	return c.close()
}

func (s *socket) Accept() (net.Conn, error) {
	select {
	case conn := <-s.accepted:
		return conn, nil
	case <-s.life.Done():
		return nil, net.ErrClosed
	}
}

func (s *socket) Dial(address raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: timeout}).DialContext(s.life, "tcp", string(address))
	if err != nil {
		return nil, err
	}
	return s.own(conn), nil
}

func (s *socket) Addr() net.Addr { return s.port.listener.Addr() }

func (s *socket) Close() error {
	s.sever()
	return nil
}
