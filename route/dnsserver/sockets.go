package dnsserver

import (
	"context"
	"net"
	"time"
)

// listenBoth opens one port for UDP and TCP, as a client that is told to retry over TCP needs.
func listenBoth(address string) (net.PacketConn, net.Listener, error) {
	want, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, nil, err
	}
	for try := 1; ; try++ {
		tcp, err := net.ListenTCP("tcp", want)
		if err != nil {
			return nil, nil, err
		}
		udp, err := net.ListenUDP("udp", &net.UDPAddr{IP: want.IP, Zone: want.Zone, Port: tcp.Addr().(*net.TCPAddr).Port})
		if err == nil {
			return udp, tcp, nil
		}
		tcp.Close()
		if want.Port != 0 || try == 20 { // a port that was free for TCP may be taken for UDP
			return nil, nil, err
		}
	}
}

// A listener hands out connections that end when the server is closed.
type listener struct {
	net.Listener
	open context.Context
}

func (l listener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &conn{c, context.AfterFunc(l.open, func() { c.Close() })}, nil
}

// A conn gives up on a client that does not read. Package dns has a WriteTimeout, but never applies it.
type conn struct {
	net.Conn
	release func() bool
}

const writeTimeout = 10 * time.Second

func (c *conn) Write(b []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(writeTimeout)); err != nil {
		return 0, err
	}
	n, err := c.Conn.Write(b)
	if err != nil {
		c.Close() // after half an answer, the client could not find the next
	}
	return n, err
}

func (c *conn) Close() error {
	c.release()
	return c.Conn.Close()
}
