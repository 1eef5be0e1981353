package gossip

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/metadata"
)

// Bootstrap is raft's BootstrapCluster for a cluster that has its identity from the first moment. Only
// the first of the voters acts, once it has met the others, and they learn the rest from it. So every
// server may call this at every start, with the same list.
//
// It returns raft.ErrCantBootstrap if this server has state or has found a cluster that has an identity,
// and ctx's error if that ends first.
func (g *Gossip) Bootstrap(ctx context.Context, r *raft.Raft, voters ...raft.Server) error {
	switch {
	case !g.running.Load() || g.monitor == nil:
		return errors.New("gossip: Bootstrap needs a Gossip from New, whose Start has been called")
	case len(voters) == 0:
		return errors.New("gossip: Bootstrap needs the first voters")
	case voters[0].ID != g.id:
		return nil
	}
	for {
		changed := g.changed.Next()
		if done, err := g.tryBootstrap(r, voters); done {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return fmt.Errorf("gossip: waiting to meet the first voters: %w", context.Cause(ctx))
		case <-g.life.Done():
			return errors.New("gossip: it has been closed")
		}
	}
}

func (g *Gossip) tryBootstrap(r *raft.Raft, voters []raft.Server) (done bool, err error) {
	g.identifying.Lock()
	defer g.identifying.Unlock()
	discovery := g.filter.discovery
	isNew, firstSeen := g.filter.state()
	if !discovery.IsNew() || firstSeen != "" {
		return true, raft.ErrCantBootstrap
	}
	unmet := func(s raft.Server) bool { _, met := g.Server(s.ID); return !met }
	if slices.ContainsFunc(voters, unmet) || discovery.AwaitingIdentity() && !g.synced.Load() {
		return false, nil
	}
	// No leader must get between the two writes. After a crash between them, the first leader makes an identity.
	defer discovery.SetAwaitingIdentity(discovery.AwaitingIdentity())
	discovery.SetAwaitingIdentity(true)
	if err := r.BootstrapCluster(raft.Configuration{Servers: voters}).Error(); err != nil {
		return true, err
	}
	// Beside servers that do not wait for this one's identity, another might lead first, and make its own.
	if isNew {
		err = discovery.Learn(metadata.RandomName())
	}
	return true, err
}

// keepAnnouncing stores the identity that gossip has brought, and announces the one that is stored.
func (g *Gossip) keepAnnouncing() {
	for logged := ""; ; {
		stored, heard := g.monitor.StandingChanged(), g.filter.changed.Next()
		g.identifying.Lock()
		err := g.filter.storeIdentity()
		now := g.filter.clusterTags()
		g.identifying.Unlock()
		g.refresh()
		var again <-chan time.Time
		if err != nil {
			g.options.Logger.Error("could not store the cluster's identity", "error", err)
			again = time.After(time.Second)
		} else if now.stage == stageNew { // nothing tells of a call of raft's own BootstrapCluster
			again = time.After(250 * time.Millisecond)
		}
		if now.cluster != logged {
			logged = now.cluster
			g.options.Logger.Info("this server's cluster has an identity", "identity", logged)
		}
		g.announce(now)
		select {
		case <-stored:
		case <-heard:
		case <-again:
		case <-g.life.Done():
			return
		}
	}
}
