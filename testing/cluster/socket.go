package cluster

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// A socket is one node's raft.StreamLayer. Its connections end with the node, as a process's would.
type socket struct {
	addr     net.Addr
	dial     dialer
	accepted chan net.Conn
	life     context.Context
	sever    context.CancelFunc
}

type dialer func(life context.Context, to raft.ServerAddress, timeout time.Duration) (net.Conn, error)

func newSocket(addr net.Addr, dial dialer) *socket {
	s := &socket{addr: addr, dial: dial, accepted: make(chan net.Conn)}
	s.life, s.sever = context.WithCancel(context.Background())
	return s
}

// offer hands an incoming connection to the node, or closes it if the node is down.
func (s *socket) offer(conn net.Conn) {
	select {
	case s.accepted <- s.own(conn):
	case <-s.life.Done():
	}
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
	conn, err := s.dial(s.life, address, timeout)
	if err != nil {
		return nil, err
	}
	return s.own(conn), nil
}

func (s *socket) Addr() net.Addr { return s.addr }

func (s *socket) Close() error {
	s.sever()
	return nil
}
