package node

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// A port is where a server meets the others. Raft, HTTP and gossip share it, each in its own protocol, and the
// first byte of a connection tells which that is. So a server that sends plain speaks to a plain raft program.
type port struct {
	listener net.Listener
	packets  *net.UDPConn // nil unless gossip is here
	address  string       // at which the others reach it
	log      *slog.Logger

	tls                      *tls.Config // nil if nothing is encrypted
	acceptsPlain, sendsPlain bool

	raft, http, gossip *lane
	datagrams          chan *memberlist.Packet

	life   context.Context
	end    context.CancelFunc
	work   sync.WaitGroup
	warned atomic.Int64 // when a refusal was last logged, in Unix seconds
}

// greetingTimeout is how long a caller may take to say what it speaks.
const greetingTimeout = 10 * time.Second

func listen(ctx context.Context, o *Options) (*port, error) {
	config, err := tlsOf(o)
	if err != nil {
		return nil, badOption("Secret", "%w", err)
	}
	p := &port{
		log: o.Logger, tls: config, acceptsPlain: config == nil || o.Insecure, sendsPlain: config == nil || o.SendPlain,
		datagrams: make(chan *memberlist.Packet),
	}
	field, bind := "Address", cmp.Or(o.Bind, o.Address)
	if o.Bind != "" {
		field = "Bind"
	}
	for _, a := range [][2]string{{field, bind}, {"GossipAddress", o.GossipAddress}} {
		if err := p.checkExposure(o, a[1]); err != nil {
			return nil, badOption(a[0], "%w", err)
		}
	}
	if o.gossips() {
		if _, err := net.DefaultResolver.LookupHost(ctx, hostOf(o.Address)); err != nil {
			return nil, badOption("Address", "%w", err)
		}
	}
	if err := p.open(bind, o.gossips() && o.GossipAddress == ""); err != nil {
		return nil, badOption(field, "%w", err)
	}
	host, number, _ := net.SplitHostPort(o.Address)
	if number == "0" {
		number = strconv.Itoa(p.bound().Port)
	}
	p.address = net.JoinHostPort(host, number)
	p.life, p.end = context.WithCancel(context.Background())
	p.raft, p.http, p.gossip = p.newLane(), p.newLane(), p.newLane()
	p.work.Go(p.accept)
	if p.packets != nil {
		p.work.Go(p.receive)
	}
	return p, nil
}

func (p *port) checkExposure(o *Options, bind string) error {
	if bind == "" || p.tls != nil || o.Insecure {
		return nil
	}
	a, err := net.ResolveTCPAddr("tcp", bind)
	if err == nil && !a.IP.IsLoopback() {
		return fmt.Errorf("whoever reaches %s could read and change all data; set a Secret or TLS, or else Insecure", bind)
	}
	return err
}

func (p *port) open(bind string, withUDP bool) (err error) {
	for range 10 { // a TCP port that the system has picked may be taken for UDP
		if p.listener, err = net.Listen("tcp", bind); err != nil || !withUDP {
			return err
		}
		if p.packets, err = net.ListenUDP("udp", &net.UDPAddr{IP: p.bound().IP, Port: p.bound().Port, Zone: p.bound().Zone}); err == nil {
			return nil
		}
		p.listener.Close()
	}
	return err
}

func (p *port) bound() *net.TCPAddr { return p.listener.Addr().(*net.TCPAddr) }

// close also ends every connection, which raft's transport does not.
func (p *port) close() {
	p.end()
	p.listener.Close()
	if p.packets != nil {
		p.packets.Close()
	}
	p.work.Wait()
}

// A conn is a connection that ends with the port.
type conn struct {
	net.Conn
	raw       net.Conn
	unread    io.Reader // what has been looked at, and then the rest
	encrypted bool
	release   func() bool
}

func (p *port) track(raw net.Conn) *conn {
	return &conn{Conn: raw, raw: raw, unread: raw, release: context.AfterFunc(p.life, func() { raw.Close() })}
}

func (c *conn) Read(b []byte) (int, error) { return c.unread.Read(b) }

// Close sends no TLS alert, which could wait for a peer that hangs. All three protocols know where a message ends.
func (c *conn) Close() error {
	c.release()
	return c.raw.Close()
}

func (c *conn) peek() (byte, error) {
	first := make([]byte, 1)
	_, err := io.ReadFull(c, first)
	c.unread = io.MultiReader(bytes.NewReader(first), c.unread)
	return first[0], err
}

// over returns the connection that runs inside TLS on this one.
func (c *conn) over(t *tls.Conn) *conn {
	return &conn{Conn: t, raw: c.raw, unread: t, encrypted: true, release: c.release}
}

func (p *port) accept() {
	for p.life.Err() == nil {
		raw, err := p.listener.Accept()
		if err != nil {
			signal.Sleep(p.life, 50*time.Millisecond) // as when there are no file descriptors left
			continue
		}
		p.work.Go(func() {
			c := p.track(raw)
			if err := p.admit(c); err != nil {
				c.Close()
				p.logRefusal(raw.RemoteAddr(), err)
			}
		})
	}
}

func (p *port) admit(c *conn) error {
	const tlsHandshake, encryptedGossip, lastRaftCall = 22, 10, 4
	_ = c.SetDeadline(time.Now().Add(greetingTimeout)) // a read tells of a closed connection
	first, err := c.peek()
	switch {
	case err != nil:
		return err
	case first == tlsHandshake && p.tls == nil:
		return errors.New("it is encrypted, and this server has no secret")
	case first == tlsHandshake:
		server := tls.Server(c, p.tls)
		if err := server.Handshake(); err != nil {
			return fmt.Errorf("it may have another secret or certificate: %w", err)
		}
		c = c.over(server)
		_ = c.SetDeadline(time.Time{})
		if first, err = c.peek(); err != nil {
			return err
		}
	case !p.acceptsPlain && first != encryptedGossip: // which memberlist checks with its own key
		return errors.New("it is not encrypted")
	}
	_ = c.SetDeadline(time.Time{})
	switch {
	case first <= lastRaftCall:
		return p.raft.deliver(c)
	case 'A' <= first && first <= 'Z':
		return p.http.deliver(c)
	case p.packets != nil: // memberlist begins with the mark for compression or encryption
		return p.gossip.deliver(c)
	default:
		return errors.New("it is neither raft nor HTTP, and gossip is not on this port")
	}
}

// logRefusal is sparing, as a server with the wrong secret calls many times a second.
func (p *port) logRefusal(from net.Addr, err error) {
	if errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) {
		return
	}
	if now, last := time.Now().Unix(), p.warned.Load(); now-last >= 10 && p.warned.CompareAndSwap(last, now) {
		p.log.Warn("refusing a connection", "from", from.String(), "reason", err)
	}
}

func (p *port) dial(ctx context.Context, address string) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.life, cancel)()
	raw, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c := p.track(raw)
	if p.sendsPlain {
		return c, nil
	}
	config := p.tls
	if config.ServerName == "" {
		config = config.Clone()
		config.ServerName = hostOf(address)
	}
	client := tls.Client(c, config)
	if err := client.HandshakeContext(ctx); err != nil {
		c.Close()
		return nil, fmt.Errorf("%s may have another secret or certificate, or none: %w", address, err)
	}
	return c.over(client), nil
}

// A lane is one protocol's share of the port. It is a net.Listener and a raft.StreamLayer.
type lane struct {
	port  *port
	conns chan net.Conn
	life  context.Context
	end   context.CancelFunc
}

func (p *port) newLane() *lane {
	l := &lane{port: p, conns: make(chan net.Conn)}
	l.life, l.end = context.WithCancel(p.life)
	return l
}

// deliver does not wait for long, as a lane has no reader while the server starts, or beside another transport.
func (l *lane) deliver(c net.Conn) error {
	select {
	case l.conns <- c:
		return nil
	case <-l.life.Done():
	case <-time.After(time.Second):
	}
	return net.ErrClosed
}

func (l *lane) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.life.Done():
		return nil, net.ErrClosed
	}
}

func (l *lane) Close() error {
	l.end()
	return nil
}

func (l *lane) Addr() net.Addr { return namedAddress(l.port.address) }

func (l *lane) Dial(to raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(l.life, cmp.Or(timeout, greetingTimeout))
	defer cancel()
	return l.port.dial(ctx, string(to))
}

// A namedAddress may have a host name, which a net.TCPAddr cannot.
type namedAddress string

func (namedAddress) Network() string  { return "tcp" }
func (a namedAddress) String() string { return string(a) }

func (p *port) receive() {
	for buffer := make([]byte, 1<<16); p.life.Err() == nil; {
		n, from, err := p.packets.ReadFrom(buffer)
		if err != nil || n == 0 {
			continue
		}
		select {
		case p.datagrams <- &memberlist.Packet{Buf: bytes.Clone(buffer[:n]), From: from, Timestamp: time.Now()}:
		case <-p.life.Done():
		}
	}
}

// gossipTransport is the port as a memberlist.Transport. The sockets outlast it, as gossip may restart.
type gossipTransport struct{ *port }

func (gossipTransport) FinalAdvertiseAddr(ip string, port int) (net.IP, int, error) {
	a, err := netip.ParseAddr(ip)
	return a.AsSlice(), port, err
}

func (t gossipTransport) WriteTo(b []byte, address string) (time.Time, error) {
	to, err := netip.ParseAddrPort(address)
	if err == nil {
		_, err = t.packets.WriteToUDPAddrPort(b, to)
	}
	return time.Now(), err
}

func (t gossipTransport) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	// Gossip calls IP addresses, which a certificate may not name, and has its own encryption.
	ctx, cancel := context.WithTimeout(t.life, timeout)
	defer cancel()
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}

func (t gossipTransport) PacketCh() <-chan *memberlist.Packet { return t.datagrams }
func (t gossipTransport) StreamCh() <-chan net.Conn           { return t.gossip.conns }
func (gossipTransport) Shutdown() error                       { return nil }
