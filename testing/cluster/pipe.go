package cluster

import (
	"bytes"
	"context"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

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
