package gossip

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/history"
)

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

// An allegiance is what a server announces of its cluster. A released server announces nothing, and
// nor does one whose cluster has no final identity yet.
type allegiance struct {
	cluster, stage string
	formerly       string // while the cluster is being renamed
}

// shares reports whether two servers have a name in common.
func (a allegiance) shares(b allegiance) bool {
	own := history.Identity{Name: a.cluster, Formerly: a.formerly}
	return a.cluster != "" && b.cluster != "" && !own.Refuses(history.Identity{Name: b.cluster, Formerly: b.formerly})
}

const (
	// stageNew is that of a server with no state, which belongs to no cluster yet.
	stageNew = "new"
	// stageFounding is that of a server that has bootstrapped a cluster, until its first voters have met.
	stageFounding = "founding"
)

func allegianceIn(tags map[string]string) allegiance {
	a := allegiance{tags[tagCluster], tags[tagStage], tags[tagFormerly]}
	if history.CheckName(a.cluster) != nil {
		a.cluster = ""
	}
	return a
}

// tags returns what to announce. A server that has no identity yet leaves room for one.
func (g *Gossip) tags(s autopilot.Server, a allegiance) (map[string]string, error) {
	tags, err := encode(s, g.started)
	if err != nil || g.monitor == nil {
		return tags, err
	}
	tags[tagCluster], tags[tagStage] = cmp.Or(a.cluster, history.NewName()), stageFounding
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
