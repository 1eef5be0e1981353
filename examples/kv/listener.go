package main

import (
	"cmp"
	"fmt"
	"net"
	"time"

	"github.com/hashicorp/raft"
)

// A listener gives as its address the one that others reach it at. It is also a raft.StreamLayer:
// raft's own for TCP cannot advertise a host name.
type listener struct {
	net.Listener
	advertised address
}

type address string

func (address) Network() string  { return "tcp" }
func (a address) String() string { return string(a) }

func listen(flag, bind, advertise string) (*listener, error) {
	l, err := net.Listen("tcp", bind)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	bound := l.Addr().(*net.TCPAddr)
	if bound.IP.IsUnspecified() && advertise == "" {
		l.Close()
		return nil, fmt.Errorf("%s %s is every interface, so --advertise is needed", flag, bind)
	}
	return &listener{l, address(net.JoinHostPort(cmp.Or(advertise, bound.IP.String()), fmt.Sprint(bound.Port)))}, nil
}

func (l *listener) Addr() net.Addr { return l.advertised }

func (*listener) Dial(to raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	return net.DialTimeout("tcp", string(to), timeout)
}
