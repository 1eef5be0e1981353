// Package gossip is an autopilot.Delegate for servers that find each other, with hashicorp/serf.
//
// Each server announces its own record. One that stops answering is failed, and is pruned after
// DeadServerThreshold; one that calls Leave has left, and is pruned at once.
//
// With [New] and [Gossip.Start] the cluster also gets an identity, which keeps other clusters out.
package gossip

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/memberlist"
	"github.com/hashicorp/raft"
	"github.com/hashicorp/serf/serf"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/monitor"
)

// Options describe this server's part in the gossip.
type Options struct {
	// Self is this server's record, with its raft address. Its Status is ignored. All of it must fit
	// in 512 bytes, and no tag may begin with "ap.".
	Self autopilot.Server
	// Bind is the host and port to listen on, for both TCP and UDP. Port 0 picks a free one.
	Bind string
	// Advertise is the host that others reach this server at, if not the one in Bind. It has no port,
	// and an IPv6 address may be in brackets. A name is resolved again every five seconds. Once it has
	// lost the IP in use, serf is restarted to advertise another.
	Advertise string
	// Join has the gossip addresses of other servers; this one's own does no harm. Names are resolved
	// at each try, and tries go on for as long as this server runs.
	Join []string
	// Key encrypts the gossip and keeps out whoever lacks it. It has 16, 24 or 32 bytes.
	Key []byte
	// OtherKeys are accepted too, so that Key can be changed one server at a time.
	OtherKeys [][]byte
	// Store has the Config. Without one, the default is used.
	Store autopilot.ConfigStore
	// Alone reports whether this server is the whole cluster, and so has nobody to sync with.
	// Without it, a server gives no list until it has met another.
	Alone func() bool
	// Logger gets serf's log too. The default logs nothing.
	Logger hclog.Logger
	// Tune changes serf's configuration, whose timing suits a LAN. It is called again whenever serf is
	// restarted for Advertise, so a transport that it sets must be a new one each time.
	Tune func(*serf.Config)
}

// Validate returns the error that [Gossip.Start] would give for a bad Join, Self or key. It opens no socket.
func (o Options) Validate() error {
	if err := o.checkJoinAndKeys(); err != nil {
		return err
	}
	_, err := tagsWithIdentity(o.Self, time.Now(), clusterTags{})
	return err
}

func (o Options) checkJoinAndKeys() error {
	for _, address := range o.Join {
		if _, _, err := net.SplitHostPort(address); err != nil {
			return fmt.Errorf("the address to join: %w", err)
		}
	}
	if len(o.Key) > 0 {
		if err := memberlist.ValidateKey(o.Key); err != nil {
			return fmt.Errorf("the key: %w", err)
		}
	}
	for _, key := range o.OtherKeys {
		if err := memberlist.ValidateKey(key); err != nil {
			return fmt.Errorf("the other keys: %w", err)
		}
	}
	return nil
}

// Gossip is this server's view of the others. It is also a raft.ServerAddressProvider, with which a
// cluster elects a leader even when every server has restarted at a new address.
type Gossip struct {
	options Options
	id      raft.ServerID
	monitor *monitor.Monitor                // nil without an identity
	local   atomic.Pointer[autopilot.Local] // nil until Attach
	serf    atomic.Pointer[instance]
	events  chan serf.Event
	running atomic.Bool
	changed signal.Signal
	synced  atomic.Bool
	left    atomic.Bool
	rejoin  atomic.Bool     // it has moved, or has found its cluster, which refused it before
	life    context.Context // ends with Close
	end     context.CancelFunc
	filter  mergeFilter
	lookup  func(ctx context.Context, network, host string) ([]netip.Addr, error)
	// answerWait is how long a new server waits for all the addresses that it asks, as one may be silent.
	answerWait time.Duration
	// reconnectInterval is serf's, as it was tuned.
	reconnectInterval time.Duration

	identifying sync.Mutex // Bootstrap against learning an identity
	joining     sync.Mutex // a join that ends after Leave would announce this server as back
	updating    sync.Mutex // one announcement at a time; it guards options.Self, started and announced
	closing     sync.Mutex // Close against a move
	started     time.Time
	announced   clusterTags

	mu      sync.RWMutex
	members map[string]*member // by serf name
	byID    map[raft.ServerID]*member
	pruned  map[raft.ServerID]bool // those of raft's members that gossip has not heard of
}

// Start begins to gossip, without an identity. It returns at once, and joins in the background.
func Start(o Options) (*Gossip, error) {
	g := New(o)
	if err := g.start(); err != nil {
		return nil, err
	}
	return g, nil
}

// New returns a Gossip that is silent until its Start, and can be given to raft's transport before.
func New(o Options) *Gossip {
	if o.Store == nil {
		o.Store = autopilot.MemoryStore(autopilot.DefaultConfig())
	}
	if o.Logger == nil {
		o.Logger = hclog.NewNullLogger()
	}
	o.Self.Tags = maps.Clone(o.Self.Tags)
	g := &Gossip{options: o, id: o.Self.ID, started: time.Now(), pruned: map[raft.ServerID]bool{}}
	g.events = make(chan serf.Event, 64)
	g.lookup = net.DefaultResolver.LookupNetIP
	g.life, g.end = context.WithCancel(context.Background())
	return g
}

// Start begins to gossip, and sees to it that the cluster has an identity, which mon stores and enforces.
// Call it once, after mon.WatchDisk and before raft.NewRaft. It returns at once, and joins in the background.
//
// A server that has no state and others to join takes no call from raft until it has learnt their identity.
// A cluster that has none gets one from its leader. A server that finds itself at a new address calls no
// member until it has met it by gossip, so that a copy of a cluster leaves the original alone.
func (g *Gossip) Start(mon *monitor.Monitor) error {
	switch {
	case g.running.Load() || g.life.Err() != nil:
		return errors.New("gossip: it has been started already")
	case mon == nil:
		return errors.New("gossip: Start needs a Monitor whose WatchDisk has been called, to store the cluster's identity")
	}
	discovery, err := mon.Discovery(raft.Server{ID: g.id, Address: g.options.Self.Address})
	if err != nil {
		return fmt.Errorf("gossip: %w", err)
	}
	g.monitor, g.filter.discovery = mon, discovery
	return g.start()
}

// Attach implements autopilot.Attacher.
func (g *Gossip) Attach(local autopilot.Local) error {
	g.local.Store(&local)
	return nil
}

var errNotStarted = errors.New("gossip: it has not been started")

// checkGossiping says why this server is not, if it is not.
func (g *Gossip) checkGossiping() error {
	if !g.running.Load() {
		return errNotStarted
	}
	if state := g.serf.Load().State(); state != serf.SerfAlive {
		return fmt.Errorf("gossip: this server is no longer gossiping (%s)", state)
	}
	return nil
}

func (g *Gossip) start() error {
	if err := g.startSerf(); err != nil {
		return fmt.Errorf("gossip: %w", err)
	}
	g.running.Store(true)
	g.refresh()
	go g.watch()
	go g.keepJoining()
	if g.monitor != nil {
		go g.keepReportingAlive()
		go g.keepAnnouncing()
	}
	return nil
}

func (g *Gossip) startSerf() error {
	o := &g.options
	if err := o.checkJoinAndKeys(); err != nil {
		return err
	}
	bind, err := resolve(o.Bind)
	if err != nil {
		return fmt.Errorf("the address to bind: %w", err)
	}
	ip, name := bind.Addr(), ""
	if o.Advertise != "" {
		ip, name, err = g.advertisedIP()
		if err != nil {
			return fmt.Errorf("the host to advertise: %w", err)
		}
	}
	if ip.IsUnspecified() {
		return fmt.Errorf("%q is every interface, so a host to advertise is needed", o.Bind)
	}
	advertise := netip.AddrPortFrom(ip, bind.Port())
	if g.monitor != nil {
		told := slices.ContainsFunc(o.Join, func(a string) bool { return a != advertise.String() && a != bind.String() })
		g.filter.start(told)
		g.announced = g.filter.clusterTags()
	}

	conf, err := g.serfConfig(bind, advertise)
	if err != nil {
		return err
	}
	g.reconnectInterval = conf.ReconnectInterval
	g.answerWait = max(500*time.Millisecond, conf.MemberlistConfig.ProbeTimeout)
	first, err := newInstance(conf)
	if err != nil {
		return err
	}
	g.serf.Store(first)
	if name != "" {
		port := cmp.Or(bind.Port(), uint16(conf.MemberlistConfig.BindPort)) // the one that memberlist has picked
		go g.followName(name, netip.AddrPortFrom(bind.Addr(), port), ip)
	}
	return nil
}

// An instance is one run of serf. A server begins another when the IP of its name changes.
type instance struct {
	*serf.Serf
	name string
	addr string // serf forgets it some time after Leave

	// Of the instance before, if any:
	previousName  string
	previousPeers []string
}

func newInstance(conf *serf.Config) (*instance, error) {
	s, err := serf.Create(conf)
	if err != nil {
		return nil, err
	}
	return &instance{Serf: s, name: conf.NodeName, addr: addressOf(s.LocalMember())}, nil
}

func (g *Gossip) serfConfig(bind, advertise netip.AddrPort) (_ *serf.Config, err error) {
	o := &g.options
	conf := serf.DefaultConfig()
	// Serf takes a known name at a new address for a conflict, so a server that moves gets a new name.
	// It reconnects to "name/address", which memberlist cuts at the first slash.
	conf.NodeName = fmt.Sprintf("%s@%s", strings.ReplaceAll(string(o.Self.ID), "/", "%2F"), advertise)
	if bind.Port() == 0 {
		conf.NodeName += "-" + rand.Text()[:6]
	}
	conf.EventCh = g.events
	conf.EnableNameConflictResolution, conf.DisableCoordinates = false, true
	conf.ReconnectInterval = 5 * time.Second
	conf.Logger = serfLogger(o.Logger)
	m := conf.MemberlistConfig
	m.BindAddr, m.BindPort = bind.Addr().String(), int(bind.Port())
	m.AdvertiseAddr, m.AdvertisePort = advertise.Addr().String(), int(advertise.Port())
	m.SecretKey, m.Logger = o.Key, conf.Logger
	if len(o.OtherKeys) > 0 {
		m.Keyring, err = memberlist.NewKeyring(o.OtherKeys, o.Key)
		if err != nil {
			return nil, fmt.Errorf("the other keys: %w", err)
		}
	}
	conf.Tags, err = g.tags(o.Self, g.announced)
	if err != nil {
		return nil, err
	}
	if o.Tune != nil {
		o.Tune(conf)
	}
	if g.monitor != nil {
		conf.Merge = &mergeDelegate{mergeFilter: &g.filter, next: conf.Merge, self: conf.NodeName}
	}
	guardRestart(conf)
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
func (g *Gossip) watch() {
	outdated := make(chan struct{}, 1)
	defer close(outdated)
	go func() {
		for range outdated {
			g.refresh()
		}
	}()
	for {
		select {
		case <-g.events:
			if len(outdated) == 0 {
				outdated <- struct{}{}
			}
		case <-g.life.Done():
			return
		}
	}
}

func addressOf(m serf.Member) string { return net.JoinHostPort(m.Addr.String(), fmt.Sprint(m.Port)) }

// Addr returns the address that others can join, once it has been started. It follows a name in Advertise.
func (g *Gossip) Addr() string {
	if !g.running.Load() {
		return ""
	}
	return g.serf.Load().addr
}

// Leave tells the others that this server is going for good, so that it is pruned at once. Keep
// raft running until it has been, and do not let it lead: it has no list any more. For a restart, call only Close.
func (g *Gossip) Leave() error {
	if !g.running.Load() {
		return errNotStarted
	}
	g.left.Store(true)
	g.joining.Lock()
	defer g.joining.Unlock()
	if err := g.serf.Load().Leave(); err != nil {
		return fmt.Errorf("gossip: leaving: %w", err)
	}
	// The goodbye went by UDP. Exchanging lists with a few peers delivers it for certain.
	peers := g.peers()
	if _, err := g.serf.Load().Memberlist().Join(peers[:min(3, len(peers))]); err != nil {
		return fmt.Errorf("gossip: no other server has confirmed the leave: %w", err)
	}
	return nil
}

// Close stops gossiping without a goodbye. The others find this server failed until it is back.
func (g *Gossip) Close() error {
	g.closing.Lock()
	defer g.closing.Unlock()
	defer g.end()
	if !g.running.Load() {
		return nil
	}
	return g.serf.Load().Shutdown()
}

// Config implements autopilot.Delegate.
func (g *Gossip) Config(ctx context.Context) (autopilot.Config, error) {
	c, _, err := g.options.Store.Load(ctx)
	return c, err
}

// Changed implements autopilot.Notifier.
func (g *Gossip) Changed() <-chan struct{} { return g.changed.Next() }

func serfLogger(to hclog.Logger) *log.Logger {
	return log.New(serfLog{to, to.StandardWriter(&hclog.StandardLoggerOptions{InferLevels: true})}, "", 0)
}

// A serfLog keeps serf's lines plain text. They have the names that other members chose, and hclog
// escapes only the values of a message.
type serfLog struct {
	logger  hclog.Logger
	leveled io.Writer
}

// routine has what serf warns of at every join or restart.
var routine = []string{notYetPrefix, "serf: Shutdown without a Leave", "memberlist: Refuting an alive message"}

func (l serfLog) Write(line []byte) (int, error) {
	var text strings.Builder
	for _, r := range strings.TrimRight(string(line), " \t\n") {
		if strconv.IsGraphic(r) {
			text.WriteRune(r)
		} else {
			text.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	if slices.ContainsFunc(routine, func(words string) bool { return strings.Contains(text.String(), words) }) {
		l.logger.Debug(text.String())
		return len(line), nil
	}
	_, err := io.WriteString(l.leveled, text.String())
	return len(line), err
}
