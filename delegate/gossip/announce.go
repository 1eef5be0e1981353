package gossip

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/hashicorp/raft"
	"github.com/hashicorp/serf/serf"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/metadata"
)

// Update changes this server's record, to drain it or set a tag, and announces it. Its ID stays.
// After an error the record is as it was.
func (g *Gossip) Update(edit func(*autopilot.Server)) error {
	g.updating.Lock()
	defer g.updating.Unlock()
	// Memberlist panics at a change to a server that has left, once it has forgotten that server.
	if err := g.checkGossiping(); err != nil {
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

func (g *Gossip) announce(a clusterTags) {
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
		if tries == 3 || g.checkGossiping() != nil {
			return err
		}
	}
}

// A record travels as serf tags: these, and the application's own as they are. Tags with the prefix
// that are not known here are skipped, so a later release can add some.
const (
	prefix         = "ap."
	tagID          = prefix + "id"
	tagAddress     = prefix + "raft"
	tagStarted     = prefix + "started" // Unix milliseconds
	tagVersion     = prefix + "version"
	tagReadReplica = prefix + "replica"
	tagDrain       = prefix + "drain"
	tagPriority    = prefix + "priority"
	tagCluster     = prefix + "cluster"
	tagFormerly    = prefix + "formerly"
	tagStage       = prefix + "stage"
)

// clusterTags are what a server announces of its cluster. One that was started without a Monitor announces
// nothing, and nor does one whose cluster has no final identity yet.
type clusterTags struct {
	cluster, stage string
	formerly       string // while the cluster is being renamed
}

// shares reports whether two servers have a name in common.
func (a clusterTags) shares(b clusterTags) bool {
	own := metadata.Identity{Name: a.cluster, Formerly: a.formerly}
	return a.cluster != "" && b.cluster != "" && !own.Refuses(metadata.Identity{Name: b.cluster, Formerly: b.formerly})
}

const (
	// stageNew is that of a server with no state, which belongs to no cluster yet.
	stageNew = "new"
	// stageFounding is that of a server that has bootstrapped a cluster, until its first voters have met.
	stageFounding = "founding"
)

func clusterTagsIn(tags map[string]string) clusterTags {
	a := clusterTags{tags[tagCluster], tags[tagStage], tags[tagFormerly]}
	if metadata.CheckName(a.cluster) != nil {
		a.cluster = ""
	}
	return a
}

// tags returns what to announce.
func (g *Gossip) tags(s autopilot.Server, a clusterTags) (map[string]string, error) {
	if g.monitor == nil {
		return encode(s, g.started)
	}
	return tagsWithIdentity(s, g.started, a)
}

// tagsWithIdentity leaves room for an identity, if the server has none yet.
func tagsWithIdentity(s autopilot.Server, started time.Time, a clusterTags) (map[string]string, error) {
	tags, err := encode(s, started)
	if err != nil {
		return nil, err
	}
	tags[tagCluster], tags[tagStage] = cmp.Or(a.cluster, metadata.RandomName()), stageFounding
	if a.formerly != "" {
		tags[tagFormerly] = a.formerly
	}
	size := 4 // serf's mark, and msgpack's for the map
	for key, value := range tags {
		size += packedSize(key) + packedSize(value)
	}
	if size > memberlist.MetaMaxSize {
		return nil, fmt.Errorf("with the cluster's identity this server's record has %d bytes, and the limit is %d", size, memberlist.MetaMaxSize)
	}
	for key, value := range map[string]string{tagCluster: a.cluster, tagStage: a.stage} {
		tags[key] = value
		if value == "" {
			delete(tags, key)
		}
	}
	return tags, nil
}

func packedSize(text string) int {
	if len(text) < 32 {
		return 1 + len(text)
	}
	return 3 + len(text)
}

func encode(s autopilot.Server, started time.Time) (map[string]string, error) {
	if err := s.Validate(); err != nil {
		return nil, err
	}
	tags := map[string]string{tagID: string(s.ID), tagAddress: string(s.Address), tagStarted: fmt.Sprint(started.UnixMilli())}
	for key, value := range s.Tags {
		if strings.HasPrefix(key, prefix) {
			return nil, fmt.Errorf("the tag %q begins with %q, which is reserved", key, prefix)
		}
		tags[key] = value
	}
	if s.Version != "" {
		tags[tagVersion] = s.Version
	}
	if s.ReadReplica {
		tags[tagReadReplica] = "1"
	}
	if s.Drain {
		tags[tagDrain] = "1"
	}
	if s.LeaderPriority != 0 {
		tags[tagPriority] = fmt.Sprint(s.LeaderPriority)
	}
	return tags, nil
}

func decode(tags map[string]string) (s autopilot.Server, started time.Time, err error) {
	s = autopilot.Server{ID: raft.ServerID(tags[tagID]), Address: raft.ServerAddress(tags[tagAddress]), Version: tags[tagVersion]}
	if err := s.Validate(); err != nil {
		return s, started, err
	}
	number := func(key string) int64 {
		n, parseErr := strconv.ParseInt(cmp.Or(tags[key], "0"), 10, 64)
		if parseErr != nil {
			err = fmt.Errorf("the tag %s is %q, which is no number", key, tags[key])
		}
		return n
	}
	s.ReadReplica, s.Drain, s.LeaderPriority = number(tagReadReplica) != 0, number(tagDrain) != 0, int(number(tagPriority))
	started = time.UnixMilli(number(tagStarted))
	for key, value := range tags {
		if !strings.HasPrefix(key, prefix) {
			if s.Tags == nil {
				s.Tags = map[string]string{}
			}
			s.Tags[key] = value
		}
	}
	return s, started, err
}
