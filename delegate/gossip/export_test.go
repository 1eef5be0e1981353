package gossip

// Awaiting reports whether this server takes no call from raft yet.
func (g *Gossip) Awaiting() bool { return g.door.discovery.Awaiting() }

// IsNew reports whether this server has neither state nor an identity.
func (g *Gossip) IsNew() bool { return g.door.discovery.IsNew() }
