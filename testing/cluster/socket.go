package cluster

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// A socket is one node's raft.StreamLayer. Its connections end with the node, as a process's would.
type socket struct {
	addr     net.Addr
	dial     dialer
	accepted chan net.Conn
	life     context.Context
	closeAll context.CancelFunc
}

type dialer func(life context.Context, to raft.ServerAddress, timeout time.Duration) (net.Conn, error)

func newSocket(addr net.Addr, dial dialer) *socket {
	s := &socket{addr: addr, dial: dial, accepted: make(chan net.Conn)}
	s.life, s.closeAll = context.WithCancel(context.Background())
	return s
}

// offer hands an incoming connection to the node, or closes it if the node is down.
func (s *socket) offer(conn net.Conn) {
	select {
	case s.accepted <- s.track(conn):
	case <-s.life.Done():
	}
}

func (s *socket) track(conn net.Conn) net.Conn {
	closeOnce := sync.OnceValue(conn.Close)
	return trackedConn{conn, closeOnce, context.AfterFunc(s.life, func() { _ = closeOnce() })}
}

type trackedConn struct {
	net.Conn
	close   func() error
	untrack func() bool
}

func (c trackedConn) Close() error {
	c.untrack()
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
	return s.track(conn), nil
}

func (s *socket) Addr() net.Addr { return s.addr }

func (s *socket) Close() error {
	s.closeAll()
	return nil
}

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
	p.open().closeAll()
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

// openPipes returns a socket whose connections are pipes to the other nodes of the network.
func (n *network) openPipes(local raft.ServerAddress) *socket {
	return newSocket(pipeAddr(local), func(_ context.Context, remote raft.ServerAddress, _ time.Duration) (net.Conn, error) {
		n.mu.Lock()
		peer := n.links[remote]
		n.mu.Unlock()
		if peer == nil {
			return nil, errDown
		}
		there, back := newStream(), newStream()
		peer.socket.offer(&pipe{in: there, out: back, local: pipeAddr(remote), remote: pipeAddr(local)})
		return &pipe{in: back, out: there, local: pipeAddr(local), remote: pipeAddr(remote)}, nil
	})
}

type pipeAddr string

func (pipeAddr) Network() string  { return "pipe" }
func (a pipeAddr) String() string { return string(a) }

// A pipe is one end of a connection in memory. As on a socket, and unlike on a net.Pipe, a write does
// not wait for the reader: raft's pipeline sends a request before it has read the last reply.
type pipe struct {
	in, out       *stream
	local, remote pipeAddr
}

func (p *pipe) Read(b []byte) (int, error)       { return p.in.read(b) }
func (p *pipe) Write(b []byte) (int, error)      { return p.out.write(b) }
func (p *pipe) LocalAddr() net.Addr              { return p.local }
func (p *pipe) RemoteAddr() net.Addr             { return p.remote }
func (p *pipe) SetDeadline(t time.Time) error    { return p.SetReadDeadline(t) }
func (p *pipe) SetWriteDeadline(time.Time) error { return nil }

func (p *pipe) SetReadDeadline(t time.Time) error {
	p.in.change(func() { p.in.deadline = t })
	return nil
}

// Close leaves what was written for the other end to read.
func (p *pipe) Close() error {
	p.in.change(func() { p.in.closed, p.in.unread = true, bytes.Buffer{} })
	p.out.change(func() { p.out.closed = true })
	return nil
}

// A stream is one direction of a pipe. It has one reader at a time.
type stream struct {
	changed chan struct{}

	mu       sync.Mutex
	unread   bytes.Buffer
	deadline time.Time
	closed   bool
}

func newStream() *stream { return &stream{changed: make(chan struct{}, 1)} }

func (s *stream) change(edit func()) {
	s.mu.Lock()
	edit()
	s.mu.Unlock()
	signal.Poke(s.changed)
}

func (s *stream) write(b []byte) (n int, err error) {
	s.change(func() {
		if s.closed {
			err = io.ErrClosedPipe
		} else {
			n, err = s.unread.Write(b)
		}
	})
	return n, err
}

func (s *stream) read(b []byte) (int, error) {
	for {
		s.mu.Lock()
		n, err := s.unread.Read(b)
		closed, deadline := s.closed, s.deadline
		s.mu.Unlock()
		if err == nil || closed {
			return n, err
		}
		if deadline.IsZero() {
			<-s.changed
			continue
		}
		timer := time.NewTimer(time.Until(deadline))
		select {
		case <-s.changed:
			timer.Stop()
		case <-timer.C:
			return 0, os.ErrDeadlineExceeded
		}
	}
}
