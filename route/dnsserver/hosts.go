package dnsserver

import (
	"context"
	"errors"
	"maps"
	"net"
	"strings"
	"sync"
	"time"
)

const (
	// maxHosts is how many of a name's hosts one answer has the addresses of.
	maxHosts = 8
	// lookupTimeout is below the 5 s after which most clients ask again.
	lookupTimeout = 2 * time.Second
	// A host's addresses are looked up again after refreshAfter, and serve meanwhile, up to dropAfter.
	refreshAfter, dropAfter = 5 * time.Second, time.Minute
)

// hosts resolves the host names of instances. A service's name cannot be an alias for one, as a name
// with a CNAME may have no SRV records (RFC 2181, section 10.1). However many queries come, each
// host has one look-up at a time, and one in refreshAfter.
type hosts struct {
	open     context.Context
	resolver *net.Resolver
	now      func() time.Time

	mu     sync.Mutex
	known  map[string]*host
	pruned time.Time
}

type host struct {
	ready   chan struct{} // closed when the first look-up has ended
	looking bool
	tried   time.Time

	ips   []net.IP // of 4 or 16 bytes
	err   error
	found time.Time
}

// start returns a function that waits for the addresses of a host. One that does not exist has none.
func (h *hosts) start(name string) (wait func() ([]net.IP, error)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.now()
	idle := func(_ string, e *host) bool { return !e.looking && now.Sub(e.tried) > dropAfter }
	if now.Sub(h.pruned) > dropAfter {
		maps.DeleteFunc(h.known, idle)
		h.pruned = now
	}
	e := h.known[name]
	if e == nil || idle(name, e) {
		e = &host{ready: make(chan struct{})}
		h.known[name] = e
	}
	if !e.looking && now.Sub(e.tried) > refreshAfter {
		e.looking = true
		go h.lookUp(name, e)
	}
	return func() ([]net.IP, error) {
		<-e.ready
		h.mu.Lock()
		defer h.mu.Unlock()
		return e.ips, e.err
	}
}

func (h *hosts) lookUp(name string, e *host) {
	ctx, cancel := context.WithTimeout(h.open, lookupTimeout)
	defer cancel()
	// Without the final dot, it means what it does to a program on this machine that dials it.
	addresses, err := h.resolver.LookupNetIP(ctx, "ip", strings.TrimSuffix(name, "."))
	if failure := new(net.DNSError); errors.As(err, &failure) && failure.IsNotFound {
		err = nil
	}
	var ips []net.IP
	for _, address := range addresses {
		ips = append(ips, address.Unmap().AsSlice())
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	if e.tried.IsZero() {
		close(e.ready)
	}
	e.looking, e.tried = false, h.now()
	if err == nil {
		e.ips, e.err, e.found = ips, nil, e.tried
	} else if e.tried.Sub(e.found) > dropAfter {
		e.ips, e.err = nil, err
	}
}
