package gossip

import (
	"context"
	"net/netip"
)

// SetLookup replaces the resolver of Options.Advertise. Call it before Start.
func (g *Gossip) SetLookup(lookup func(ctx context.Context, network, host string) ([]netip.Addr, error)) {
	g.lookup = lookup
}

// StartWithoutIdentity is the function Start, for a Gossip from New.
func (g *Gossip) StartWithoutIdentity() error { return g.start() }

// AwaitingIdentity reports whether this server takes no call from raft yet.
func (g *Gossip) AwaitingIdentity() bool { return g.filter.discovery.AwaitingIdentity() }

// IsNew reports whether this server has neither state nor an identity.
func (g *Gossip) IsNew() bool { return g.filter.discovery.IsNew() }
