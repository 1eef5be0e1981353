// Package dnsserver answers DNS queries with the instances of a [route.Source], over UDP and TCP,
// so that clients in any language reach healthy servers by weight.
//
//	server, err := dnsserver.Listen("127.0.0.1:8600", feed, dnsserver.Options{})
//	go server.Run(ctx)
//
// The names are Consul's, under the domain "autopilot" by default, and match in any letter case:
//
//	[TAG.]SERVICE.service.autopilot    SRV, A, AAAA
//	_SERVICE._TAG[.service].autopilot  the same; _tcp means no tag
//	NODE.node.autopilot                A, AAAA
//
// SRV records carry the weights. A and AAAA records cannot, so their order is drawn by weight for
// each query, and clients that take the first follow the weights too. When an answer does not fit,
// the records that are kept are drawn in the same way.
//
// The server is authoritative and looks up no name but those of its instances: have your resolver forward the domain to it. It
// answers SERVFAIL while the Source fails, so that resolvers try another server. route/README.md
// has the details.
package dnsserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"

	"github.com/autopilot/autopilot/route"
	"github.com/autopilot/autopilot/route/internal/hostname"
)

// Options shape the answers. The zero value is ready to use.
type Options struct {
	// Domain has up to 100 characters. The default is "autopilot".
	Domain string
	// OnlyPassing leaves out the instances that are warning, or whose status is not understood.
	OnlyPassing bool
	// ARecordLimit caps the records of an A or AAAA answer, never of an SRV answer. With 1, even
	// clients that sort addresses follow the weights. The default is no limit.
	ARecordLimit int
	// TTL is how long an answer may be cached, an empty one too, in whole seconds. The default is
	// not at all. Clients behind one cache share one draw for that long.
	TTL time.Duration
	// Resolver finds the addresses of instances that have host names, for A and AAAA queries of a
	// service. The default is the system's.
	Resolver *net.Resolver
}

// maxDomain leaves room in 512 bytes for the longest question with an SOA.
const maxDomain = 100

func (o Options) validate() error {
	switch {
	case !hostname.Valid(o.Domain) || len(strings.TrimSuffix(o.Domain, ".")) > maxDomain:
		return fmt.Errorf("the Domain must be a host name of up to %d characters, not %q", maxDomain, o.Domain)
	case o.ARecordLimit < 0:
		return fmt.Errorf("ARecordLimit must not be negative, and is %d", o.ARecordLimit)
	case o.TTL < 0 || o.TTL%time.Second != 0 || o.TTL > math.MaxInt32*time.Second: // RFC 2181, section 8
		return fmt.Errorf("the TTL must be a whole number of seconds from 0 to %d, not %s", math.MaxInt32, o.TTL)
	}
	return nil
}

// A Server has one port, for both UDP and TCP.
type Server struct {
	handler dns.Handler
	udp     net.PacketConn
	tcp     net.Listener

	ran    atomic.Bool
	open   context.Context // ends with Close
	cancel context.CancelFunc
}

// Listen opens a host and port, where port 0 picks a free one. Queries wait until Run.
func Listen(address string, source route.Source, o Options) (*Server, error) {
	if source == nil {
		return nil, errors.New("dnsserver: the Source is nil")
	}
	o.Domain = cmp.Or(o.Domain, "autopilot")
	if err := o.validate(); err != nil {
		return nil, fmt.Errorf("dnsserver: %w", err)
	}
	udp, tcp, err := listenBoth(address)
	if err != nil {
		return nil, fmt.Errorf("dnsserver: %w", err)
	}
	s := &Server{udp: udp, tcp: tcp}
	s.open, s.cancel = context.WithCancel(context.Background())
	s.handler = newResponder(s.open, source, o)
	return s, nil
}

// Addr returns the host and port that the server listens on.
func (s *Server) Addr() string { return s.tcp.Addr().String() }

// Run answers queries until ctx ends or Close is called, and then returns nil. It returns an error
// if a socket fails. Either way the Server is then closed, and cannot run again.
func (s *Server) Run(ctx context.Context) error {
	if !s.ran.CompareAndSwap(false, true) {
		return errors.New("dnsserver: Run has been called already")
	}
	failed := make(chan error, 2)
	var serving sync.WaitGroup
	defer serving.Wait()
	defer s.Close()
	for _, half := range []*dns.Server{
		{Handler: s.handler, PacketConn: s.udp, UDPSize: maxUDPSize},
		{Handler: s.handler, Listener: listener{s.tcp, s.open}, MaxTCPQueries: -1}, // resolvers keep a connection, with queries in flight
	} {
		serving.Go(func() { failed <- half.ActivateAndServe() })
	}
	select {
	case err := <-failed:
		if s.open.Err() == nil {
			return fmt.Errorf("dnsserver: %w", err)
		}
	case <-ctx.Done():
	}
	return nil
}

// Close frees the port and ends Run. It is needed only if Run may never be called.
func (s *Server) Close() error {
	s.cancel()
	var errs []error
	for _, err := range []error{s.udp.Close(), s.tcp.Close()} {
		if !errors.Is(err, net.ErrClosed) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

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
