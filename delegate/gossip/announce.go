package gossip

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/hashicorp/serf/serf"

	"github.com/autopilot/autopilot"
)

// Update changes this server's record, to drain it or set a tag, and announces it. Its ID stays.
// After an error the record is as it was.
func (g *Gossip) Update(edit func(*autopilot.Server)) error {
	g.updating.Lock()
	defer g.updating.Unlock()
	// Memberlist panics at a change to a server that has left, once it has forgotten that server.
	if err := g.gossiping(); err != nil {
		return err
	}
	self := g.options.Self
	self.Tags = map[string]string{}
	maps.Copy(self.Tags, g.options.Self.Tags)
	edit(&self)
	if self.ID != g.options.Self.ID {
		return errors.New("gossip: a server cannot change its ID")
	}
	if err := g.publish(self); err != nil {
		return fmt.Errorf("gossip: %w", err)
	}
	g.options.Self = self
	g.refresh()
	return nil
}

func (g *Gossip) announce(a allegiance) {
	g.updating.Lock()
	defer g.updating.Unlock()
	if a == g.announced || g.left.Load() || g.life.Err() != nil {
		return
	}
	wasNew := g.announced.stage == stageNew
	g.announced = a
	if err := g.publish(g.options.Self); err != nil && g.life.Err() == nil {
		g.options.Logger.Warn("announcing the cluster's identity", "error", err)
	}
	if wasNew {
		g.rejoin.Store(true)
		g.changed.Raise()
	}
}

// publish makes self this server's entry in serf, from which it spreads. Serf times out both when
// the broadcast is slow, and when it has dropped the change to refute a rumour just then, so only
// the entry tells which it was.
func (g *Gossip) publish(self autopilot.Server) error {
	tags, err := g.tags(self, g.announced)
	if err != nil {
		return err
	}
	s := g.serf.Load()
	for tries := 1; ; tries++ {
		err = s.SetTags(tags)
		if err == nil {
			return nil
		}
		if slices.ContainsFunc(s.Members(), func(m serf.Member) bool { return m.Name == s.name && maps.Equal(m.Tags, tags) }) {
			if g.life.Err() == nil {
				g.options.Logger.Warn("this server's record has changed, but is slow to spread", "error", err)
			}
			return nil
		}
		if tries == 3 || g.gossiping() != nil {
			return err
		}
	}
}
