package gossip

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/serf/serf"

	"github.com/autopilot/autopilot/internal/signal"
)

// advertisedIP returns the IP that Options.Advertise stands for, and the host name if it is one.
func (g *Gossip) advertisedIP() (ip netip.Addr, name string, err error) {
	host := g.options.Advertise
	if a, err := netip.ParseAddrPort(host + ":0"); err == nil { // IPv4, or IPv6 in brackets
		return a.Addr().Unmap(), "", nil
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip.Unmap(), "", nil
	}
	if strings.ContainsAny(host, ":[]") {
		return ip, "", fmt.Errorf("it must be a host name or an IP address without a port, not %q", host)
	}
	ips, err := g.resolveName(g.life, "ip", host)
	if err != nil {
		return ip, "", err
	}
	return ips[max(0, slices.IndexFunc(ips, netip.Addr.Is4))], host, nil
}

// resolveName returns at least one IP, or an error.
func (g *Gossip) resolveName(ctx context.Context, network, name string) (ips []netip.Addr, err error) {
	answers, err := g.lookup(ctx, network, name)
	if err != nil {
		return nil, err
	}
	for _, ip := range answers {
		if !ip.Unmap().IsUnspecified() {
			ips = append(ips, ip.Unmap())
		}
	}
	if len(ips) == 0 {
		return nil, fmt.Errorf("%q has no address that others can reach", name)
	}
	return ips, nil
}

// missesBeforeMove is how many answers in a row must lack the advertised IP. One is too few, as a name
// server may give only some of a name's addresses at a time.
const missesBeforeMove = 3

// followName moves this server when its name no longer has the IP that it advertises. DNS often lags
// behind a restart. Whether an IP is local tells nothing, as it may be a NAT's.
func (g *Gossip) followName(name string, bind netip.AddrPort, ip netip.Addr) {
	// Asked for both families, a resolver hides that the query for one has failed.
	network := "ip6"
	if ip.Is4() {
		network = "ip4"
	}
	for misses := 0; signal.Sleep(g.life, g.reconnectInterval) && !g.left.Load(); {
		ctx, cancel := context.WithTimeout(g.life, 10*time.Second)
		ips, err := g.resolveName(ctx, network, name)
		cancel()
		switch {
		case err != nil:
			g.options.Logger.Debug("could not resolve the host to advertise", "host", name, "error", err)
		case slices.Contains(ips, ip):
			misses = 0
		default:
			misses++
		}
		if misses < missesBeforeMove {
			continue
		}
		misses, ip = 0, ips[max(0, slices.Index(ips, bind.Addr()))]
		g.options.Logger.Info("the host to advertise has another address, so gossip restarts", "host", name, "address", ip)
		for {
			err := g.move(bind, ip)
			if err == nil {
				break
			}
			g.options.Logger.Error("could not restart gossip", "error", err)
			signal.Sleep(g.life, g.reconnectInterval)
		}
	}
}

// move restarts serf to advertise another IP, as memberlist keeps the one that it began with. It does
// nothing after Leave or Close. The old name must fail and not leave, or a leader that heard of the
// leave first would prune this server.
func (g *Gossip) move(bind netip.AddrPort, ip netip.Addr) error {
	g.joining.Lock()
	defer g.joining.Unlock()
	g.updating.Lock()
	defer g.updating.Unlock()
	g.closing.Lock()
	defer g.closing.Unlock()
	if g.left.Load() || g.life.Err() != nil {
		return nil
	}
	old := g.serf.Load()
	g.synced.Store(false)
	if err := old.Shutdown(); err != nil {
		return err
	}
	// Of two records that are not alive the later counts. A twin that started since stays the younger.
	g.started = g.started.Add(time.Millisecond)
	conf, err := g.serfConfig(bind, netip.AddrPortFrom(ip, bind.Port()))
	if err != nil {
		return err
	}
	next, err := newInstance(conf)
	if err != nil {
		return err
	}
	next.previousName, next.previousPeers = old.name, g.addressesToRejoin(old)
	g.serf.Store(next)
	g.rejoin.Store(true)
	g.refresh()
	return nil
}

// addressesToRejoin includes those of failed members: at a wrong IP a server gets no answer to its pings.
func (g *Gossip) addressesToRejoin(old *instance) (addresses []string) {
	for _, m := range old.Members() {
		if m.Status != serf.StatusLeft && m.Name != old.name && m.Name != old.previousName && !g.filter.foreign(clusterTagsIn(m.Tags)) {
			addresses = append(addresses, addressOf(m))
		}
	}
	if len(addresses) == 0 {
		return old.previousPeers
	}
	return addresses
}
