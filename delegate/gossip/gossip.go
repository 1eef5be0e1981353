// Package gossip is an autopilot.Delegate for servers that find each other, with hashicorp/serf.
//
// Each server announces its own record. One that stops answering is failed, and is pruned after
// DeadServerThreshold; one that calls Leave has left, and is pruned at once.
package gossip

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/hashicorp/serf/serf"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// Options describe this server's part in the gossip.
type Options struct {
	// Self is this server's record, with its raft address. Its Status is ignored. All of it must fit
	// in 512 bytes, and no tag may begin with "ap.".
	Self autopilot.Server
	// Bind is the host and port to listen on, for both TCP and UDP. Port 0 picks a free one.
	Bind string
	// Advertise is the host that others reach this server at, if not the one in Bind. A name is
	// resolved once.
	Advertise string
	// Join has the gossip addresses of other servers; this one's own does no harm. Names are resolved
	// at each try, and tries go on for as long as this server runs.
	Join []string
	// Key encrypts the gossip and keeps out whoever lacks it. It has 16, 24 or 32 bytes.
	Key []byte
	// Store has the Config. Without one, the default is used.
	Store autopilot.ConfigStore
	// Alone reports whether this server is the whole cluster, and so has nobody to sync with.
	// Without it, a server gives no list until it has met another.
	Alone func() bool
	// Logger gets serf's log too. The default logs nothing.
	Logger hclog.Logger
	// Tune changes serf's configuration, whose timing suits a LAN.
	Tune func(*serf.Config)
}

// Gossip is this server's view of the others. It is also a raft.ServerAddressProvider, with which a
// cluster elects a leader even when every server has restarted at a new address.
type Gossip struct {
	options Options
	serf    *serf.Serf
	changed signal.Signal
	synced  atomic.Bool
	left    atomic.Bool
	closed  chan struct{}
	close   func() error

	joining  sync.Mutex // a join that ends after Leave would announce this server as back
	updating sync.Mutex // one announcement at a time; it guards options.Self
	started  time.Time

	mu      sync.RWMutex
	members map[string]*member // by serf name
	byID    map[raft.ServerID]*member
}

// Start begins to gossip. It returns at once, and joins in the background.
func Start(o Options) (*Gossip, error) {
	if o.Store == nil {
		o.Store = autopilot.MemoryStore(autopilot.DefaultConfig())
	}
	if o.Logger == nil {
		o.Logger = hclog.NewNullLogger()
	}
	o.Self.Tags = maps.Clone(o.Self.Tags)
	g := &Gossip{options: o, started: time.Now(), closed: make(chan struct{})}
	events := make(chan serf.Event, 64)
	conf, err := g.serfConfig(events)
	if err == nil {
		g.serf, err = serf.Create(conf)
	}
	if err != nil {
		return nil, fmt.Errorf("gossip: %w", err)
	}
	g.close = sync.OnceValue(func() error {
		defer close(g.closed)
		return g.serf.Shutdown()
	})
	g.refresh()
	go g.watch(events)
	go g.keepJoining()
	return g, nil
}

func (g *Gossip) serfConfig(events chan serf.Event) (*serf.Config, error) {
	o := &g.options
	tags, err := encode(o.Self, g.started)
	if err != nil {
		return nil, err
	}
	for _, address := range o.Join {
		if _, _, err := net.SplitHostPort(address); err != nil {
			return nil, fmt.Errorf("the address to join: %w", err)
		}
	}
	bind, err := resolve(o.Bind)
	if err != nil {
		return nil, fmt.Errorf("the address to bind: %w", err)
	}
	advertise := bind
	if o.Advertise != "" {
		if advertise, err = resolve(net.JoinHostPort(o.Advertise, fmt.Sprint(bind.Port()))); err != nil {
			return nil, fmt.Errorf("the host to advertise: %w", err)
		}
	}
	if advertise.Addr().IsUnspecified() {
		return nil, fmt.Errorf("%q is every interface, so a host to advertise is needed", o.Bind)
	}

	conf := serf.DefaultConfig()
	// Serf takes a known name at a new address for a conflict, so a server that moves gets a new name.
	conf.NodeName = fmt.Sprintf("%s@%s", o.Self.ID, advertise)
	if bind.Port() == 0 {
		conf.NodeName += "-" + rand.Text()[:6]
	}
	conf.Tags, conf.EventCh = tags, events
	conf.EnableNameConflictResolution, conf.DisableCoordinates = false, true
	conf.ReconnectInterval = 5 * time.Second
	conf.Logger = o.Logger.StandardLogger(&hclog.StandardLoggerOptions{InferLevels: true})
	m := conf.MemberlistConfig
	m.BindAddr, m.BindPort = bind.Addr().String(), int(bind.Port())
	m.AdvertiseAddr, m.AdvertisePort = advertise.Addr().String(), int(advertise.Port())
	m.SecretKey, m.Logger = o.Key, conf.Logger
	if o.Tune != nil {
		o.Tune(conf)
	}
	return conf, nil
}

func resolve(address string) (netip.AddrPort, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return netip.AddrPort{}, err
	}
	a, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return netip.AddrPort{}, err
	}
	ip := netip.IPv4Unspecified()
	if a.IP != nil {
		ip = a.AddrPort().Addr().Unmap()
	}
	return netip.AddrPortFrom(ip, a.AddrPort().Port()), nil
}

// watch never waits for serf's list, as serf locks that while it sends an event.
func (g *Gossip) watch(events <-chan serf.Event) {
	outdated := make(chan struct{}, 1)
	defer close(outdated)
	go func() {
		for range outdated {
			g.refresh()
		}
	}()
	for {
		select {
		case <-events:
			if len(outdated) == 0 {
				outdated <- struct{}{}
			}
		case <-g.closed:
			return
		}
	}
}

// keepJoining tries every second while this server knows no other, and then now and again, so that
// groups that formed apart or gave each other up find together.
func (g *Gossip) keepJoining() {
	const soon, later = time.Second, 30 * time.Second
	for last := (time.Time{}); !g.left.Load(); {
		changed := g.changed.Next()
		if since := time.Since(last); since >= later || since >= soon && len(g.peers()) == 0 {
			last = time.Now()
			g.join(g.options.Join)
		}
		// Joining may have reached only this server, and news of a peer is not yet all that it knows.
		if !g.synced.Load() && g.join(g.peers()) {
			g.refresh()
			g.synced.Store(true)
			g.changed.Raise()
		}
		select {
		case <-changed:
		case <-time.After(soon):
		case <-g.closed:
			return
		}
	}
}

// join reports whether it exchanged its whole list with any of the addresses.
func (g *Gossip) join(addresses []string) bool {
	g.joining.Lock()
	defer g.joining.Unlock()
	if len(addresses) == 0 || g.left.Load() {
		return false
	}
	n, err := g.serf.Join(addresses, true)
	if err != nil {
		g.options.Logger.Debug("could not join", "addresses", addresses, "error", err)
	}
	return n > 0
}

// peers returns the gossip addresses of the others that are alive.
func (g *Gossip) peers() (addresses []string) {
	for _, m := range g.serf.Members() {
		if a := addressOf(m); m.Status == serf.StatusAlive && a != g.Addr() {
			addresses = append(addresses, a)
		}
	}
	return addresses
}

func addressOf(m serf.Member) string { return net.JoinHostPort(m.Addr.String(), fmt.Sprint(m.Port)) }

// Addr returns the address that others can join.
func (g *Gossip) Addr() string { return addressOf(g.serf.LocalMember()) }

// Update changes this server's record, to drain it or set a tag, and announces it. Its ID stays.
func (g *Gossip) Update(edit func(*autopilot.Server)) error {
	g.updating.Lock()
	defer g.updating.Unlock()
	self := g.options.Self
	self.Tags = map[string]string{}
	maps.Copy(self.Tags, g.options.Self.Tags)
	edit(&self)
	if self.ID != g.options.Self.ID {
		return errors.New("gossip: a server cannot change its ID")
	}
	tags, err := encode(self, g.started)
	if err == nil {
		err = g.serf.SetTags(tags)
	}
	if err != nil {
		return fmt.Errorf("gossip: %w", err)
	}
	g.options.Self = self
	g.refresh()
	return nil
}

// Leave tells the others that this server is going for good, so that it is pruned at once. Keep
// raft running until it has been, and do not let it lead: it has no list any more. For a restart, call only Close.
func (g *Gossip) Leave() error {
	g.left.Store(true)
	g.joining.Lock()
	defer g.joining.Unlock()
	if err := g.serf.Leave(); err != nil {
		return fmt.Errorf("gossip: leaving: %w", err)
	}
	// The goodbye went by UDP. Exchanging lists with a few peers delivers it for certain.
	peers := g.peers()
	if _, err := g.serf.Memberlist().Join(peers[:min(3, len(peers))]); err != nil {
		return fmt.Errorf("gossip: no other server has confirmed the leave: %w", err)
	}
	return nil
}

// Close stops gossiping without a goodbye. The others find this server failed until it is back.
func (g *Gossip) Close() error { return g.close() }

// Config implements autopilot.Delegate.
func (g *Gossip) Config(ctx context.Context) (autopilot.Config, error) {
	c, _, err := g.options.Store.Load(ctx)
	return c, err
}

// Changed implements autopilot.Notifier.
func (g *Gossip) Changed() <-chan struct{} { return g.changed.Next() }
