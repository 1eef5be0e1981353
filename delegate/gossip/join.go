package gossip

import (
	"context"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/serf/serf"
)

// keepJoining tries every second while this server knows no other or has no cluster, and then now and
// again, so that groups that formed apart or gave each other up find together.
func (g *Gossip) keepJoining() {
	const soon, later = time.Second, 30 * time.Second
	j := &joiner{Gossip: g, offers: map[string][]string{}}
	var last, reconnected time.Time
	for !g.left.Load() {
		changed, peers := g.changed.Next(), g.peers()
		isNew, _ := g.filter.state()
		rejoin := g.rejoin.Swap(false)
		if since := time.Since(last); rejoin || since >= later || since >= soon && (isNew || len(peers) == 0) {
			last = time.Now()
			if isNew {
				j.askForIdentity(slices.Concat(g.options.Join, peers))
			} else {
				j.joinAll(g.options.Join)
				if rejoin || len(peers) == 0 { // Join may be empty, and the others know only the old IP
					j.joinAll(g.serf.Load().previousPeers)
				}
			}
		}
		if !isNew && time.Since(reconnected) >= g.reconnectInterval {
			reconnected = time.Now()
			j.joinAll(g.failedWithSlash(peers))
		}
		// Joining may have reached only this server, and news of a peer is not yet all that it knows.
		if !g.synced.Load() {
			for _, peer := range peers[:min(3, len(peers))] {
				go j.once("sync "+peer, func() { g.syncWith(peer) })
			}
		}
		select {
		case <-changed:
		case <-time.After(soon):
		case <-g.life.Done():
			return
		}
	}
}

// failedWithSlash returns the addresses of the failed members that serf cannot reconnect to, as their names
// have a slash. The last release gives such names, and so may Tune.
func (g *Gossip) failedWithSlash(peers []string) (addresses []string) {
	for _, m := range g.serf.Load().Members() {
		a := addressOf(m)
		if m.Status == serf.StatusFailed && strings.Contains(m.Name, "/") && !slices.Contains(peers, a) {
			addresses = append(addresses, a)
		}
	}
	return addresses
}

// A joiner calls all addresses at once, as serf would wait ten seconds for each that is silent.
type joiner struct {
	*Gossip
	busy   sync.Map // of the calls that are under way
	own    sync.Map // of whether a name to join led only to this server
	failed sync.Map // of the addresses whose failure has been logged

	offersMu       sync.Mutex
	offers         map[string][]string // the identities found at an address
	loggedConflict string
}

func (j *joiner) once(call string, f func()) {
	if _, busy := j.busy.LoadOrStore(call, true); !busy {
		defer j.busy.Delete(call)
		f()
	}
}

// joinAll returns a channel that is closed when all the calls that it began have ended.
func (j *joiner) joinAll(names []string) <-chan struct{} {
	var calls sync.WaitGroup
	for _, name := range names {
		calls.Go(func() {
			j.once("resolve "+name, func() {
				for _, address := range j.lookUp(name) {
					calls.Go(func() { j.once(address, func() { j.join(address) }) })
				}
			})
		})
	}
	done := make(chan struct{})
	go func() { calls.Wait(); close(done) }()
	return done
}

func (j *joiner) lookUp(name string) (addresses []string) {
	if strings.Contains(name, "/") { // memberlist's form with a member's name
		return []string{name}
	}
	ctx, cancel := context.WithTimeout(j.life, 10*time.Second)
	defer cancel()
	host, port, _ := net.SplitHostPort(name) // Start has checked it
	ips, err := net.DefaultResolver.LookupHost(ctx, host)
	if err != nil && j.life.Err() == nil {
		j.options.Logger.Warn("could not resolve an address to join", "address", name, "error", err)
	}
	self, others := false, false
	for _, ip := range ips {
		address := net.JoinHostPort(ip, port)
		if address == j.Addr() {
			self = true
			continue
		}
		addresses = append(addresses, address)
		// A name such as localhost may have this server's other family of addresses too.
		others = others || strings.Contains(ip, ":") == strings.HasPrefix(j.Addr(), "[")
	}
	j.own.Store(name, self && !others)
	return addresses
}

// join goes past serf, which would queue a message each time, even with nobody to send it to.
func (j *joiner) join(address string) {
	if j.left.Load() || j.life.Err() != nil {
		return
	}
	_, err := j.serf.Load().Memberlist().Join([]string{address})
	if identities, found := offeredIn(err); found {
		j.offersMu.Lock()
		defer j.offersMu.Unlock()
		j.offers[address] = identities
	} else if err != nil && len(j.peers()) == 0 {
		if _, logged := j.failed.LoadOrStore(address, true); !logged {
			j.options.Logger.Warn("cannot join yet; the server there is down, runs no gossip, or has another key", "address", address, "error", err)
		}
	}
}

// askForIdentity joins, and has the filter learn from the answers unless they disagree.
func (j *joiner) askForIdentity(names []string) {
	select {
	case <-j.joinAll(names):
	case <-time.After(j.answerWait): // a later answer counts in the next round
	}
	j.filter.setJoinsOnlyItself(!slices.ContainsFunc(j.options.Join, func(name string) bool { own, _ := j.own.Load(name); return own != true }))
	j.offersMu.Lock()
	defer j.offersMu.Unlock()
	defer clear(j.offers)
	identities := slices.Compact(slices.Sorted(slices.Values(slices.Concat(slices.Collect(maps.Values(j.offers))...))))
	switch found := strings.Join(identities, ", "); {
	case len(j.offers) == 0:
	case len(identities) <= 1:
		j.filter.learn(found)
	case found != j.loggedConflict:
		j.loggedConflict = found
		j.options.Logger.Warn("the addresses to join lead to several clusters, so this server joins none", "identities", j.offers)
	}
}

// syncWith exchanges whole lists with a peer, and then tells the others that any earlier leave is over.
func (g *Gossip) syncWith(peer string) {
	if n, _ := g.serf.Load().Memberlist().Join([]string{peer}); n == 0 { // it is tried again
		return
	}
	g.joining.Lock()
	defer g.joining.Unlock()
	if g.synced.Load() || g.left.Load() {
		return
	}
	if n, _ := g.serf.Load().Join([]string{peer}, true); n > 0 {
		g.refresh()
		g.synced.Store(true)
		g.changed.Raise()
	}
}

// peers returns the gossip addresses of the others that are alive, in no order.
func (g *Gossip) peers() (addresses []string) {
	s := g.serf.Load()
	for _, m := range s.Members() {
		if a := addressOf(m); m.Status == serf.StatusAlive && a != s.addr && m.Name != s.previousName && !g.filter.foreign(clusterTagsIn(m.Tags)) {
			addresses = append(addresses, a)
		}
	}
	return addresses
}
